"""Typed metadata values. llama.cpp's loader wants exact types, so each value carries its own."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, TypeVar, cast

import numpy as np
from gguf import GGUFValueType as ValueType

from ggufkit.runtime.errors import GgufkitError, UsageError

__all__ = ["Metadata", "Value", "ValueType"]

Plain = TypeVar("Plain", int, float, bool, str)

# These are both struct formats and numpy types.
NUMBER_FORMATS = {
    ValueType.UINT8: "<B",
    ValueType.INT8: "<b",
    ValueType.UINT16: "<H",
    ValueType.INT16: "<h",
    ValueType.UINT32: "<I",
    ValueType.INT32: "<i",
    ValueType.UINT64: "<Q",
    ValueType.INT64: "<q",
    ValueType.FLOAT32: "<f",
    ValueType.FLOAT64: "<d",
    ValueType.BOOL: "<?",
}
EFFORT_KEY = "ggufkit.effort"
MEASURED_TYPES_KEY = "ggufkit.measured_types"  # the types are not those of general.file_type's preset
FINGERPRINT_KEY = "ggufkit.imatrix.model_fingerprint"
IMATRIX_PREFIX = "quantize.imatrix."
LENGTH = struct.Struct("<Q")
# As in llama.cpp's KEY=TYPE:VALUE.
NAMED_TYPES = {
    "int": ValueType.UINT32,
    "float": ValueType.FLOAT32,
    "bool": ValueType.BOOL,
    "str": ValueType.STRING,
}


def decode_string(data: bytes) -> str:
    """llama.cpp allows bytes that are not UTF-8; surrogate escapes carry them through unchanged."""
    return data.decode("utf-8", "surrogateescape")


def encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return LENGTH.pack(len(data)) + data


class StoredStrings(Sequence[str]):
    """A string array as the file holds it, decoded on first use: most jobs only count or copy it."""

    def __init__(self, encoded: bytes, count: int) -> None:
        self.encoded = encoded
        self._count = count

    @staticmethod
    def size_at(data: Any, start: int, count: int) -> int:
        """The bytes that the strings from `start` take, or more than `data` has if it ends too early."""
        length_at, end = LENGTH.unpack_from, start
        try:
            for _ in range(count):  # the hot loop of reading a header
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end += LENGTH.size
        return end - start

    @cached_property
    def _strings(self) -> list[str]:
        return list(self)

    def __iter__(self) -> Iterator[str]:
        encoded, length_at, end = self.encoded, LENGTH.unpack_from, 0
        for _ in range(self._count):
            start = end + LENGTH.size
            end = start + length_at(encoded, end)[0]
            yield decode_string(encoded[start:end])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._strings[index]


@dataclass(frozen=True, eq=False)
class Value:
    """One metadata value. An array's `data` is a numpy array, or a sequence of strings or of arrays."""

    type: ValueType
    data: Any
    item_type: ValueType | None = None

    @property
    def type_name(self) -> str:
        return self.type.name if self.item_type is None else f"{self.item_type.name}[]"

    def plain(self) -> Any:
        """The value as Python numbers, strings and lists."""
        if self.item_type is None:
            return self.data
        if self.item_type is ValueType.ARRAY:
            return [item.plain() for item in self.data]
        return self.data.tolist() if isinstance(self.data, np.ndarray) else list(self.data)

    def encode(self) -> bytes:
        """As a file holds it, after its type."""
        if self.type is ValueType.STRING:
            return encode_string(self.data)
        if self.item_type is None:
            return struct.pack(NUMBER_FORMATS[self.type], self.data)
        if isinstance(self.data, StoredStrings):
            items = self.data.encoded
        elif self.item_type in NUMBER_FORMATS:
            items = np.asarray(self.data, NUMBER_FORMATS[self.item_type]).tobytes()
        elif self.item_type is ValueType.STRING:
            items = b"".join(map(encode_string, self.data))
        else:
            items = b"".join(item.encode() for item in self.data)
        return struct.pack("<IQ", self.item_type, len(self.data)) + items

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and (self.type_name, self.plain()) == (other.type_name, other.plain())


def u32(number: int) -> Value:
    return Value(ValueType.UINT32, int(number))


def i32(number: int) -> Value:
    return Value(ValueType.INT32, int(number))


def f32(number: float) -> Value:
    # Rounded now, so that a model behaves the same before and after it is written.
    return Value(ValueType.FLOAT32, float(np.float32(number)))


def boolean(flag: bool) -> Value:
    return Value(ValueType.BOOL, bool(flag))


def string(text: str) -> Value:
    return Value(ValueType.STRING, text)


def strings(texts: Iterable[str]) -> Value:
    return Value(ValueType.ARRAY, list(texts), ValueType.STRING)


def numbers(item_type: ValueType, items: Any) -> Value:
    return Value(ValueType.ARRAY, np.asarray(items, NUMBER_FORMATS[item_type]), item_type)


def parse_scalar(key: str, text: str, kind: ValueType) -> Value:
    """What a user typed for that key, as a value that the type can hold."""
    if kind is ValueType.STRING:
        return string(text)
    layout = NUMBER_FORMATS[kind]
    try:
        if kind is ValueType.BOOL:
            return boolean(["false", "true"].index(text.strip().lower()) == 1)
        number = float(text) if kind in (ValueType.FLOAT32, ValueType.FLOAT64) else int(text)
        if not math.isfinite(number):
            raise ValueError(text)
        return Value(kind, struct.unpack(layout, struct.pack(layout, number))[0])
    except (ValueError, OverflowError, struct.error) as error:
        raise UsageError(f"For {key}, {text!r} is not a valid {kind.name}.") from error


class Metadata(dict[str, Value]):
    """Ordered keys, with getters that turn an absent or mistyped key into a clear error."""

    def scalar(self, key: str, kind: type[Plain], default: Plain | EllipsisType = ...) -> Plain:
        """A number, flag or string. Without a default, the key must be there."""
        if key not in self and default is not ...:
            return default
        value = self[key]
        if type(value.data) is not kind:
            raise GgufkitError(f"The key {key} is {value.type_name}, where one {kind.__name__} is needed.")
        return value.data

    def optional(self, key: str, kind: type[Plain]) -> Plain | None:
        return self.scalar(key, kind) if key in self else None

    def array(self, key: str, item_type: ValueType) -> Sequence[Any]:
        value = self[key]
        if value.item_type is not item_type:
            raise GgufkitError(f"The key {key} is {value.type_name}, where {item_type.name}[] is needed.")
        return cast(Sequence[Any], value.data)

    def __missing__(self, key: str) -> Value:
        raise GgufkitError(f"The file has no {key} key.")
