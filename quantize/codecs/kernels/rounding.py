"""Rounding weights to the levels that their scales define."""

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.kernels.tiles import raised_code, reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import kernel
from ggufkit.simd.lanes import ROUNDER, load, splat, store, total
from ggufkit.simd.levels import nearest_level
from ggufkit.simd.memory import aligned


@kernel
def round_to_levels(
    rows: Floats, steps: Floats, offsets: Floats, levels: Floats, boundaries: Floats, codes: Bytes
) -> None:
    """Give each weight the index of its nearest level. `steps` and `offsets` are [sub-block, row]."""
    (count, stride), row_length = steps.shape, rows.shape[1]
    low, high, is_long = levels[0], levels[len(levels) - 1], row_length > count * LANES
    indexes, scales = np.empty(len(levels), np.float32), aligned(2 * count * LANES).reshape(2, -1)
    for index in range(len(levels)):
        indexes[index] = index
    inverses, tile_offsets = scales[0], scales[1]
    for first in range(0, len(rows), LANES):
        for sub in range(count):
            store(inverses, sub * LANES, reciprocal(load(steps, sub * stride + first)))
            store(tile_offsets, sub * LANES, load(offsets, sub * stride + first))
        for row in range(first, min(first + LANES, len(rows))):
            for vector in range(row_length // LANES):  # a sub-block is one vector long, or two
                at, own = (
                    row * row_length + vector * LANES,
                    np.uintp((vector >> is_long) * LANES + row - first),
                )
                x = load(rows, at) + tile_offsets[own]
                if len(boundaries):
                    store(codes, at, nearest_level(x * inverses[own], indexes, boundaries))
                else:
                    store(codes, at, raised_code(x, inverses[own], low, high) - (ROUNDER + low))


@kernel
def scale_levels(
    codes: Bytes, steps: Floats, offsets: Floats, levels: Floats, is_even: bool, values: Floats
) -> None:
    """What the first rows of codes stand for. `steps` and `offsets` are [sub-block, row]."""
    row_length = codes.shape[1]
    low, is_long = levels[0], row_length > len(steps) * LANES
    for row in range(len(values)):
        for column in range(0 if is_even else row_length):
            values[row, column] = levels[codes[row, column]]
        for vector in range(row_length // LANES):
            at, sub = row * row_length + vector * LANES, np.uintp(vector >> is_long)
            level = load(codes, at) + low if is_even else load(values, at)
            store(values, at, level * steps[sub, row] - offsets[sub, row])


@kernel
def sum_squares(rows: Floats, importance: Floats, sums: Floats) -> None:
    """Each block's weighted squares, as [row, block]."""
    length = rows.shape[1] // sums.shape[1]
    for row in range(len(rows)):
        for block in range(sums.shape[1]):
            squares = splat(0.0)
            for column in range(block * length, (block + 1) * length, LANES):
                x = load(rows, row * rows.shape[1] + column)
                squares = squares + x * load(importance, column) * x
            sums[row, block] = total(squares)
