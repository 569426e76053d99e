"""Float tensors that are computed from others, or rearranged, as their rows are read."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np
from gguf import quants

from ggufkit.format.model import Bytes, Floats, Tensor, TensorInfo, TensorType
from ggufkit.runtime.errors import GgufkitError

_BAND_BYTES = 32 << 20
_PIECE_WEIGHTS = 1 << 18  # small enough to be transposed within the processor's cache
_COMPARED_WEIGHTS = 1 << 22
_REMOTE_READS = 16  # at once
_band_lock = threading.RLock()  # one transposed matrix may be made from another


def computed_tensor(info: TensorInfo, rows: Callable[[int, int], Floats]) -> Tensor:
    """Its rows are rounded to its type, to nearest even as in torch."""

    def read(start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):  # values that are not finite are refused when they are written
            values = np.ascontiguousarray(rows(start, stop), np.float32)
            return quants.quantize(values, info.type).view(np.uint8)

    return Tensor(info.name, info.shape, info.type, read)


def computed(tensor: Tensor, function: Callable[[Floats], np.ndarray] = lambda values: values) -> Tensor:
    """A function of each row's values, as F32."""
    return computed_tensor(replace(tensor, type=TensorType.F32), lambda *rows: function(tensor.values(*rows)))


def cast(tensor: Tensor, kind: TensorType) -> Tensor:
    return tensor if tensor.type is kind else computed_tensor(replace(tensor, type=kind), tensor.values)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first.values(*rows), second.values(*rows))
        for rows in first.row_ranges(_COMPARED_WEIGHTS)
    )


def alike(parts: Sequence[Tensor], kind: TensorType) -> list[Tensor]:
    """The parts in that type. They must have one shape."""
    for part in parts:
        if part.shape != parts[0].shape:
            raise GgufkitError(f"{part.name} has the shape {list(part.shape[::-1])}, unlike {parts[0].name}.")
    return [cast(part, kind) for part in parts]


def joined(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """The rows of equally shaped parts, one part after another. Mixed types become F32."""
    first, rows = parts[0], parts[0].row_count
    kind = first.type if all(part.type is first.type for part in parts) else TensorType.F32
    parts = alike(parts, kind)

    def read(start: int, stop: int) -> Bytes:
        firsts = range(start - start % rows, stop, rows)
        pieces = [parts[n // rows].read(max(start - n, 0), min(stop - n, rows)) for n in firsts]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor(first.name, shape, kind, read)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Parts along a new outermost dimension, as llama.cpp holds experts."""
    return joined(parts, (*parts[0].shape, len(parts)))


def alternate_rows(tensor: Tensor, first: int) -> Tensor:
    """Every second row of each matrix, from row `first`, which is 0 or 1."""
    if len(tensor.shape) < 2 or tensor.shape[1] % 2:
        return tensor  # for the check of shapes to report
    return replace(
        tensor,
        shape=(tensor.row_length, tensor.shape[1] // 2, *tensor.shape[2:]),
        read=lambda start, stop: np.ascontiguousarray(tensor.read(2 * start, 2 * stop)[first::2]),
    )


def reordered_rows(tensor: Tensor, order: np.ndarray) -> Tensor:
    """Row i is the stored row `order[i]`. Rows that stay neighbours are read together."""

    def read_run(run: np.ndarray) -> Bytes:
        return tensor.read(int(run[0]), int(run[-1]) + 1)

    def read(start: int, stop: int) -> Bytes:
        wanted = order[start:stop]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        if not tensor.is_remote or len(runs) == 1:
            return np.concatenate(list(map(read_run, runs)))
        with ThreadPoolExecutor(_REMOTE_READS) as pool:
            return np.concatenate(list(pool.map(read_run, runs)))

    return replace(tensor, read=read)


def reordered_columns(tensor: Tensor, order: np.ndarray) -> Tensor:
    """Column i is the stored column `order[i]`. Columns that `order` lacks are dropped."""

    def read(start: int, stop: int) -> Bytes:
        return elements(tensor, start, stop).take(order, axis=1).view(np.uint8)

    return replace(tensor, read=read, shape=(len(order), *tensor.shape[1:]))


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same values in shorter rows, whose length divides that of the stored ones."""
    parts = tensor.row_length // shape[0]

    def read(start: int, stop: int) -> Bytes:
        first = start // parts
        rows = tensor.read(first, -(-stop // parts)).reshape(-1, tensor.row_bytes // parts)
        return rows[start - first * parts : stop - first * parts]

    return replace(tensor, shape=shape, read=read)


def elements(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """Rows of floats as whole numbers of the same size, since numpy has no bfloat16."""
    return np.ascontiguousarray(tensor.read(start, stop)).view(f"u{tensor.row_bytes // tensor.row_length}")


def transposed(tensor: Tensor) -> Tensor:
    """A matrix, or each of a stack, that is stored as [input, output].

    A few rows of the result cost a pass over the whole matrix, so a band of them is transposed at once.
    """
    if len(tensor.shape) < 2 or not tensor.weight_count:
        return tensor  # for the check of shapes to report
    outputs, inputs, *stack = tensor.shape
    band_rows = max(1, _BAND_BYTES * outputs // (inputs * tensor.row_bytes))

    def read(start: int, stop: int) -> Bytes:
        pieces = []
        while start < stop:
            matrix, row = divmod(start, outputs)
            first = row - row % band_rows
            with _band_lock:
                band = _band(tensor, matrix, first, min(first + band_rows, outputs))
            pieces.append(band[row - first :][: stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    return replace(tensor, shape=(inputs, outputs, *stack), read=read, is_read_whole=True)


@lru_cache(maxsize=2)
def _band(tensor: Tensor, matrix: int, first: int, last: int) -> Bytes:
    inputs, step = tensor.shape[1], max(1, _PIECE_WEIGHTS // tensor.row_length)
    band = np.empty((last - first, inputs), f"u{tensor.row_bytes // tensor.row_length}")
    for start in range(0, inputs, step):
        stop = min(start + step, inputs)
        rows = elements(tensor, matrix * inputs + start, matrix * inputs + stop)
        band[:, start:stop] = rows[:, first:last].T
    return band.view(np.uint8)
