"""Rounding a float32 matrix to int16 panels. A tile is a block of a panel, and a vector lane is a row."""

import numpy as np
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import store_pairs, transpose_8x8
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import load, magnitude, maximum, splat, square_root, store

_LARGEST = 32767.0
# No dot product exceeds the product of two norms. This is √2³¹, less room for what rounding adds.
_LONGEST = 46300.0
_LEAST_PEAK = 1e-30  # its reciprocal can still be multiplied by `_LARGEST`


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
def _round_tile(tile: Floats, values: NDArray[np.int32], scales: Floats, place: int) -> None:
    """Each row is scaled up until its peak fills an int16, or its norm could overflow an int32 sum."""
    pairs = values.shape[2]
    even = odd = splat(_LEAST_PEAK)
    for at in range(0, 2 * pairs * LANES, 2 * LANES):
        even, odd = maximum(magnitude(load(tile, at)), even), maximum(magnitude(load(tile, at + LANES)), odd)
    peak = maximum(even, odd)
    factor = _LARGEST / peak
    even = odd = splat(0.0)
    for at in range(0, 2 * pairs * LANES, 2 * LANES):
        first, second = load(tile, at) * factor, load(tile, at + LANES) * factor
        even, odd = even + first * first, odd + second * second
    # A NaN or an infinity has made the sum NaN, and in this order `maximum` passes that on to the scale.
    factor = factor / maximum(1.0, square_root(even + odd) / _LONGEST)
    store(scales, place * LANES, 1.0 / factor)
    for pair in range(pairs):
        first, second = load(tile, 2 * pair * LANES), load(tile, (2 * pair + 1) * LANES)
        store_pairs(values, (place * pairs + pair) * LANES, first * factor, second * factor)


@kernel
def pack(
    source: Floats,
    shape: tuple[int, int],
    strides: tuple[int, int],
    corner: tuple[int, int],
    values: NDArray[np.int32],
    scales: Floats,
    tile: Floats,
) -> None:
    """`source` is flat, and one of its `strides` is 1. `corner` is the panel and block where it belongs."""
    length = 2 * values.shape[2]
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
            place = (corner[1] + column // length) * values.shape[1] + corner[0] + row // LANES
            _round_tile(tile, values, scales, place)
