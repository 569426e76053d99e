"""The positional GGUF writer: every offset is fixed first, so rows may arrive in any order."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from ggufkit.format.header import MAGIC, aligned, read_header
from ggufkit.format.metadata import (
    LENGTH,
    NUMBER_FORMATS,
    Metadata,
    StoredStrings,
    Value,
    ValueType,
    encode_string,
)
from ggufkit.format.model import Bytes, Model, Tensor, TensorInfo, file_tensor
from ggufkit.format.reader import join_shards
from ggufkit.format.rules import container_problems
from ggufkit.runtime.errors import GgufkitError, listing, problems_error
from ggufkit.runtime.output import Output, PendingFile

_VERSION = 3
_COPY_WEIGHTS = 1 << 22


def _encode_value(value: Value) -> bytes:
    if value.type is ValueType.STRING:
        return encode_string(value.data)
    if value.item_type is None:
        return struct.pack(NUMBER_FORMATS[value.type], value.data)
    if isinstance(value.data, StoredStrings):
        items = value.data.encoded
    elif value.item_type is ValueType.STRING:
        items = b"".join(map(encode_string, value.data))
    elif value.item_type is ValueType.ARRAY:
        items = b"".join(map(_encode_value, value.data))
    else:
        items = np.asarray(value.data, NUMBER_FORMATS[value.item_type]).tobytes()
    return struct.pack("<IQ", value.item_type, len(value.data)) + items


def _encode_entry(key: str, value: Value) -> bytes:
    try:
        return encode_string(key) + struct.pack("<I", value.type) + _encode_value(value)
    except (struct.error, OverflowError, UnicodeError) as error:
        raise GgufkitError(f"The value of {key} cannot be stored as {value.type_name}: {error}.") from error


class Layout:
    """Where everything goes in a file. Alignment is always 32: llama.cpp mishandles any other."""

    def __init__(self, metadata: Metadata, tensors: Iterable[TensorInfo]) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        entries = [_encode_entry(key, value) for key, value in metadata.items() if key != "general.alignment"]
        parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(self.tensors), len(entries)), *entries]
        offsets, data_size = {}, 0
        for name, tensor in self.tensors.items():
            parts += [
                encode_string(name),
                struct.pack("<I", len(tensor.shape)),
                *map(LENGTH.pack, tensor.shape),
            ]
            parts.append(struct.pack("<IQ", tensor.type, data_size))
            offsets[name] = data_size
            data_size += aligned(tensor.byte_count)
        header = b"".join(parts)
        self.header = header.ljust(aligned(len(header)), b"\0")
        self.positions = {name: len(self.header) + offset for name, offset in offsets.items()}
        self.file_size = len(self.header) + data_size


class Writer:
    """Fills a temporary file, which takes the output's name only if `commit` finds it whole and sound."""

    def __init__(self, output: Output, layout: Layout) -> None:
        output.check(layout.file_size)
        self._output = output
        self._layout = layout
        self._written: dict[str, list[tuple[int, int]]] = {name: [] for name in layout.tensors}
        self._file = PendingFile(output)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.discard()

    def put(self, name: str, first_row: int, rows: Bytes) -> None:
        """Store rows of a tensor, from any thread."""
        tensor = self._layout.tensors[name]
        stop = first_row + len(rows)
        if (
            rows.shape[1:] != (tensor.row_bytes,)
            or rows.itemsize != 1
            or not 0 <= first_row < stop <= tensor.row_count
        ):
            raise ValueError(f"{rows.shape} bytes at row {first_row} do not fit {tensor}")
        position = self._layout.positions[name] + first_row * tensor.row_bytes
        self._file.write_at(position, np.ascontiguousarray(rows).reshape(-1).data)
        self._written[name].append((first_row, stop))

    def written(self, name: str) -> Tensor:
        """A finished tensor, as the file holds it."""
        return file_tensor(self._layout.tensors[name], self._file.path, self._layout.positions[name])

    def commit(self, check: Callable[[Model], list[str]] = lambda model: []) -> None:
        """Read the file back, and rename it unless the loader's rules or `check` find a problem."""
        if unfinished := [name for name in self._written if not self._is_whole(name)]:
            raise GgufkitError(
                f"{self._output.path} was not written: rows are missing from {listing(unfinished)}."
            )
        for name, tensor in self._layout.tensors.items():
            padding = bytes(aligned(tensor.byte_count) - tensor.byte_count)
            self._file.write_at(self._layout.positions[name] + tensor.byte_count, padding)
        # The header goes last, so that what a killed run leaves is not a GGUF file.
        self._file.write_at(0, self._layout.header)
        header = read_header(self._file.path)
        if problems := container_problems(header) + check(join_shards([header])):
            raise problems_error(
                f"{self._output.path} was not written, because it failed its check", problems
            )
        self._file.commit()

    def _is_whole(self, name: str) -> bool:
        reached, tensor = 0, self._layout.tensors[name]
        for start, stop in sorted(self._written[name]):
            if start <= reached:
                reached = max(reached, stop)
        return reached == tensor.row_count or not tensor.weight_count


def write_unchanged(
    model: Model,
    output: Output,
    check: Callable[[Model], list[str]] = lambda model: [],
    advance: Callable[[int], None] = lambda size: None,
) -> None:
    """Write a model with every tensor as it is stored. `advance` is told of the bytes copied."""

    def problems(written: Model) -> list[str]:
        changed = [
            name for name, tensor in model.tensors.items() if not _same_ends(tensor, written.tensors[name])
        ]
        return check(written) + [f"{name} does not read back as it was copied" for name in changed[:5]]

    with Writer(output, Layout(model.metadata, model.tensors.values())) as writer:
        for name, tensor in model.tensors.items():
            for start, stop in tensor.row_ranges(_COPY_WEIGHTS):
                writer.put(name, start, tensor.read(start, stop))
                advance((stop - start) * tensor.row_bytes)
        writer.commit(problems)


def content_of(model: Model) -> Iterator[bytes | memoryview]:
    """Every byte of a model, whatever files it comes from."""
    yield Layout(model.metadata, model.tensors.values()).header
    for tensor in model.tensors.values():
        for start, stop in tensor.row_ranges(_COPY_WEIGHTS):
            yield np.ascontiguousarray(tensor.read(start, stop)).data


def _same_ends(source: Tensor, copy: Tensor) -> bool:
    rows = (0, source.row_count - 1) if source.weight_count else ()
    return all(np.array_equal(source.read(row, row + 1), copy.read(row, row + 1)) for row in rows)
