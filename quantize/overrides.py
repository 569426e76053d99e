"""The user's departures from a preset, in llama-quantize's syntax."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggufkit.format.metadata import NUMBER_FORMATS, Metadata, Value, ValueType
from ggufkit.format.model import TensorType
from ggufkit.quantize.presets import find_tensor_type
from ggufkit.runtime.errors import GgufkitError

_FLAGS = {"true": True, "false": False}
_KINDS = {
    "int": (ValueType.UINT32, int),
    "float": (ValueType.FLOAT32, float),
    "bool": (ValueType.BOOL, lambda text: _FLAGS[text.lower()]),
    "str": (ValueType.STRING, str),
}


@dataclass(frozen=True)
class TypeRule:
    """Tensors whose name holds a match of `pattern` take `type`."""

    pattern: re.Pattern[str]
    type: TensorType


@dataclass(frozen=True)
class Overrides:
    pure: bool = False
    rules: Sequence[TypeRule] = ()
    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    leave_output: bool = False
    allow_requantize: bool = False
    keys: Metadata = field(default_factory=Metadata)


def parse_type_rule(text: str) -> TypeRule:
    pattern, _, type_name = text.rpartition("=")
    if not pattern:
        raise GgufkitError(
            f"The tensor type rule {text!r} is not PATTERN=TYPE.", "For example: attn_v=q8_0", usage=True
        )
    try:
        return TypeRule(re.compile(pattern.strip(), re.I), find_tensor_type(type_name))
    except re.error as error:
        raise GgufkitError(f"{pattern!r} is not a regular expression: {error}.", usage=True) from error


def parse_key_overrides(texts: Sequence[str], existing: Metadata) -> Metadata:
    """KEY=TYPE:VALUE. An integer is u32, as the loader wants, unless the key already has another width."""
    keys = Metadata()
    for text in texts:
        key, _, typed = text.partition("=")
        kind, colon, value = typed.partition(":")
        if not key or not colon or kind.lower() not in _KINDS:
            hint = f"TYPE is one of {', '.join(_KINDS)}. For example: general.name=str:My-Model"
            raise GgufkitError(f"The override {text!r} is not KEY=TYPE:VALUE.", hint, usage=True)
        value_type, parse = _KINDS[kind.lower()]
        if value_type is ValueType.UINT32 and key in existing and type(existing[key].data) is int:
            value_type = existing[key].type
        try:
            keys[key] = Value(value_type, parse(value))  # type: ignore[operator]
            if value_type in NUMBER_FORMATS:
                struct.pack(NUMBER_FORMATS[value_type], keys[key].data)
        except (ValueError, KeyError, OverflowError, struct.error) as error:
            raise GgufkitError(
                f"In the override of {key}, {value!r} is not a valid {value_type.name}.", usage=True
            ) from error
    return keys
