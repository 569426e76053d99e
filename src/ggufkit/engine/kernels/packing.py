"""Rounding a float32 matrix to integer panels. A tile is a block of a panel, and a vector lane is a row."""

import math

import numpy as np
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import store_pairs
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, magnitude, maximum, rint, splat, square_root, store, where
from ggufkit.simd.transpose import transpose_8x8

_LARGEST_INT16 = 32767.0
# vpmaddubsw saturates unless two products fit in an int16, and one side has this much added: 2 × 180 × 90.
LARGEST_INT8, LARGEST_FOR_VNNI = 90.0, 127.0
# No dot product exceeds the product of two norms. These are √2³¹ and √2¹⁵, less room for what rounding adds.
_LONGEST_INT16, _LONGEST_INT8 = 46300.0, 175.0
_SIGNS = np.where(np.arange(256) ** 3 % 257 < 128, np.float32(1), np.float32(-1))
_LEAST_PEAK = 1e-30  # its reciprocal can still be multiplied by `_LARGEST_INT16`


@helper
def _load_rows(source: Floats, start: int, stride: int, rows: int, columns: int, tile: Floats) -> None:
    whole = columns // 8 * 8 if rows == LANES else 0
    for lane in range(0, LANES, 8):
        for column in range(0, whole, 8):
            transpose_8x8(source, start + lane * stride + column, tile, column * LANES + lane, stride)
    for column in range(whole, columns):
        for lane in range(rows):
            tile[column * LANES + lane] = source[start + lane * stride + column]


@helper
def _load_columns(source: Floats, start: int, stride: int, rows: int, columns: int, tile: Floats) -> None:
    for column in range(columns):
        if rows == LANES:
            store(tile, column * LANES, load(source, start + column * stride))
        else:
            for lane in range(rows):
                tile[column * LANES + lane] = source[start + column * stride + lane]


@helper
def _rotate(tile: Floats) -> float:
    """A randomized Hadamard transform, which spreads an outlier over the block. Gives its gain in length.

    Both sides of a matmul get the same one, so their dot products stay.
    """
    for column in range(len(tile) // LANES):
        store(tile, column * LANES, load(tile, column * LANES) * _SIGNS[column])
    step = LANES
    while len(tile) % (2 * step) == 0:
        for start in range(0, len(tile), 2 * step):
            for at in range(start, start + step, LANES):
                first, second = load(tile, at), load(tile, at + step)
                store(tile, at, first + second)
                store(tile, at + step, first - second)
        step *= 2
    return math.sqrt(step / LANES)


@helper
def _factor(tile: Floats, in_int8: bool, for_vnni: bool) -> Lanes:
    """Each row is scaled up until its peak is the largest value, or its norm could overflow a sum."""
    even = odd = splat(_LEAST_PEAK)
    for at in range(0, len(tile), 2 * LANES):
        even, odd = maximum(magnitude(load(tile, at)), even), maximum(magnitude(load(tile, at + LANES)), odd)
    largest = (LARGEST_FOR_VNNI if for_vnni else LARGEST_INT8) if in_int8 else _LARGEST_INT16
    factor = largest / maximum(even, odd)
    low = high = splat(0.0)  # in int8, the first and the last two of every four columns have their own sums
    for at in range(0, len(tile), 4 * LANES):
        a, b = load(tile, at) * factor, load(tile, at + LANES) * factor
        c, d = load(tile, at + 2 * LANES) * factor, load(tile, at + 3 * LANES) * factor
        low, high = low + (a * a + b * b), high + (c * c + d * d)
    # A NaN or an infinity has made a sum NaN, and in this order `maximum` passes that on to the scale.
    if in_int8 and for_vnni:
        return factor + 0.0 * (low + high)
    if in_int8:
        return factor / maximum(1.0, square_root(maximum(low, high) + 0.0 * low) / _LONGEST_INT8)
    return factor / maximum(1.0, square_root(low + high) / _LONGEST_INT16)


@helper
def _round_to_int16(tile: Floats, factor: Lanes, values: NDArray[np.int32], place: int) -> None:
    words = values.shape[2]
    for word in range(words):
        first, second = load(tile, 2 * word * LANES), load(tile, (2 * word + 1) * LANES)
        store_pairs(values, (place * words + word) * LANES, first * factor, second * factor)


@helper
def _two_bytes(tile: Floats, at: int, factor: Lanes) -> tuple[Lanes, Lanes]:
    """Two columns' int8 values as one int16, and their sum."""
    first, second = rint(load(tile, at) * factor), rint(load(tile, at + LANES) * factor)
    return where(first < 0.0, first + 256.0, first) + 256.0 * second, first + second


@helper
def _round_to_int8(
    tile: Floats,
    factor: Lanes,
    values: NDArray[np.int32],
    starts: NDArray[np.int32],
    place: int,
    for_vnni: bool,
) -> None:
    words = values.shape[2]
    low_sum = high_sum = splat(0.0)
    for word in range(words):
        low, low_more = _two_bytes(tile, 4 * word * LANES, factor)
        high, high_more = _two_bytes(tile, (4 * word + 2) * LANES, factor)
        store_pairs(values, (place * words + word) * LANES, low, high)
        low_sum, high_sum = low_sum + low_more, high_sum + high_more
    if for_vnni:  # one int32, as its two halves
        start = -LARGEST_FOR_VNNI * (low_sum + high_sum)
        upper = rint((start - 32767.5) / 65536.0)
        store_pairs(starts, place * LANES, start - 65536.0 * upper, upper)
    else:
        store_pairs(starts, place * LANES, -LARGEST_INT8 * low_sum, -LARGEST_INT8 * high_sum)


@kernel
def pack(
    source: Floats,
    shape: tuple[int, int],
    strides: tuple[int, int],
    corner: tuple[int, int],
    values: NDArray[np.int32],
    scales: Floats,
    starts: NDArray[np.int32],
    tile: Floats,
    for_vnni: bool,
) -> None:
    """`source` is flat, and one of its `strides` is 1. `corner` is the panel and block where it belongs."""
    length, in_int8 = len(tile) // LANES, len(starts) > 0
    for column in range(0, shape[1], length):
        for row in range(0, shape[0], LANES):
            rows, columns = min(LANES, shape[0] - row), min(length, shape[1] - column)
            for empty in range(columns if rows == LANES else 0, length):
                store(tile, empty * LANES, splat(0.0))
            start = row * strides[0] + column * strides[1]
            if strides[1] == 1:
                _load_rows(source, start, strides[0], rows, columns, tile)
            else:
                _load_columns(source, start, strides[1], rows, columns, tile)
            panel, block = corner[0] + row // LANES, corner[1] + column // length
            place = panel * values.shape[0] + block if for_vnni else block * values.shape[1] + panel
            gain = _rotate(tile) if in_int8 else 1.0
            factor = _factor(tile, in_int8, for_vnni)
            store(scales, place * LANES, 1.0 / factor / gain)
            if in_int8:
                _round_to_int8(tile, factor, values, starts, place, for_vnni)
            else:
                _round_to_int16(tile, factor, values, place)
