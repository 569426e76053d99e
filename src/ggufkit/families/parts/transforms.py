"""Lazy rearrangements of a checkpoint's tensors into what llama.cpp expects. None reads before it is asked to."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ggufkit.format.model import Bytes, Floats, Tensor, TensorType
from ggufkit.forward.settings import Settings
from ggufkit.runtime.errors import GgufkitError


def pair_halves(tensor: Tensor, settings: Settings) -> Tensor:
    """transformers rotates output i of a head with output i + half; llama.cpp's Llama rotates neighbours."""
    head = settings.head_length

    def read_bias(start: int, stop: int) -> Bytes:
        values = tensor.read(start, stop).reshape(-1, 2, head // 2, tensor.row_bytes // tensor.row_length)
        return values.swapaxes(1, 2).reshape(1, -1)

    def read_rows(start: int, stop: int) -> Bytes:
        first, last = start - start % head, stop + -stop % head
        rows = tensor.read(first, last).reshape(-1, 2, head // 2, tensor.row_bytes)
        return rows.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

    return replace(tensor, read=read_bias if len(tensor.shape) == 1 else read_rows)


def computed(tensor: Tensor, function: Callable[[Floats], np.ndarray] = lambda values: values) -> Tensor:
    """A function of each row's values, as F32."""

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(function(tensor.values(start, stop)), np.float32).view(np.uint8)

    return replace(tensor, type=TensorType.F32, read=read)


def plus_one(tensor: Tensor, settings: Settings) -> Tensor:
    """Some families store a norm's scale as its distance from one."""
    return computed(tensor, lambda values: values + 1)


def joined(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """The rows of equally shaped parts, one part after another."""
    first = parts[0]
    for part in parts:
        if part.shape != first.shape:
            raise GgufkitError(f"{part.name} has the shape {list(part.shape[::-1])}, unlike {first.name}.")
    if any(part.type is not first.type for part in parts):
        return joined([computed(part) for part in parts], shape)
    rows = first.row_count

    def read(start: int, stop: int) -> Bytes:
        pieces = [
            parts[index].read(max(start - index * rows, 0), min(stop - index * rows, rows))
            for index in range(start // rows, -(-stop // rows))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor(first.name, shape, first.type, read)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Parts along a new outermost dimension, as llama.cpp holds experts."""
    return joined(parts, (*parts[0].shape, len(parts)))


def row_slice(tensor: Tensor, first: int, count: int) -> Tensor:
    """`count` rows of a matrix, from `first`."""
    return replace(
        tensor,
        shape=(tensor.row_length, count),
        read=lambda start, stop: tensor.read(first + start, first + stop),
    )


def transposed(tensor: Tensor, settings: Settings | None = None) -> Tensor:
    """A matrix that is stored as [input, output]. Each read passes over all of it, a piece at a time."""

    def read(start: int, stop: int) -> Bytes:
        item = np.dtype(f"u{tensor.row_bytes // tensor.row_length}")
        rows = np.empty((stop - start, tensor.row_count), item)
        for first, last in tensor.row_ranges(1 << 20):
            rows[:, first:last] = np.ascontiguousarray(tensor.read(first, last)).view(item)[:, start:stop].T
        return rows.view(np.uint8)

    return replace(tensor, shape=tensor.shape[::-1], read=read)
