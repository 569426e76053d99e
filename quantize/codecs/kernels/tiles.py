"""What the searches share.

A search works on a tile: one block of each of 16 rows, transposed so that a vector lane is a row.
Every sum and maximum then runs down a lane, and all lanes share each column's importance.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import (
    ROUNDER,
    Lanes,
    load,
    magnitude,
    maximum,
    minimum,
    store,
    where,
)
from ggufkit.simd.memory import aligned
from ggufkit.simd.transpose import transpose_8x8

_BAND = 256  # columns that are transposed at once


@helper
def load_tile(rows: Floats, first_row: int, first_column: int, length: int, tile: Floats) -> None:
    """Lanes past the last row repeat it."""
    stride, done = rows.shape[1], length // 8 * 8 if first_row + LANES <= len(rows) else 0
    for lane in range(0, LANES, 8):
        start = (first_row + lane) * stride + first_column
        for column in range(0, done, 8):
            transpose_8x8(rows, start + column, tile, column * LANES + lane, stride)
    for column in range(done, length):
        for lane in range(LANES):
            # Unsigned indexes spare Numba's test for negative ones.
            row = np.uintp(min(first_row + lane, len(rows) - 1))
            tile[np.uintp(column * LANES + lane)] = rows[row, np.uintp(first_column + column)]


@helper
def store_tile(tile: Floats, columns: Floats, first_column: int, length: int, first_row: int) -> None:
    """Into an array of [column, row]."""
    for column in range(length):
        store(columns, (first_column + column) * columns.shape[1] + first_row, load(tile, column * LANES))


@kernel
def transpose(rows: Floats, columns: Floats) -> None:
    """`columns` has room for whole tiles of rows."""
    tile = aligned(_BAND * LANES)
    for column in range(0, len(columns), _BAND):
        length = min(_BAND, len(columns) - column)
        for row in range(0, len(rows), LANES):
            load_tile(rows, row, column, length, tile)
            store_tile(tile, columns, column, length, row)


@helper
def clamp(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(x, low), high)


@helper
def raised_code(x: Lanes, inverse: Lanes, low: float, high: float) -> Lanes:
    """`ROUNDER` plus the integer from `low` to `high` that is nearest to x × inverse."""
    return clamp(x * inverse + ROUNDER, ROUNDER + low, ROUNDER + high)


@helper
def reciprocal(x: Lanes) -> Lanes:
    """1/x, or 0 where that could overflow."""
    return where(magnitude(x) > 1e-30, 1.0 / x, 0.0)


@helper
def feed_back(
    given: Floats,
    targets: Floats,
    errors: Floats,
    feedback: Floats,
    columns: tuple[int, int],
    done: tuple[int, int],
) -> None:
    """Add shares of the errors of the columns `done` to the targets of `columns`, which start the tiles.

    The tiles must have room for whole fours of columns.
    """
    last = len(feedback) - 1
    for column in range(columns[0], columns[1], 4):  # four sums at once hide each one's latency
        at = (column - columns[0]) * LANES
        a, b = load(given, at), load(given, at + LANES)
        c, d = load(given, at + 2 * LANES), load(given, at + 3 * LANES)
        to_a, to_b, to_c, to_d = (
            feedback[column],
            feedback[min(column + 1, last)],
            feedback[min(column + 2, last)],
            feedback[min(column + 3, last)],
        )
        for index in range(done[0], done[1]):
            error, other = load(errors, index * LANES), np.uintp(index)
            a, b = a + error * to_a[other], b + error * to_b[other]
            c, d = c + error * to_c[other], d + error * to_d[other]
        store(targets, at, a)
        store(targets, at + LANES, b)
        store(targets, at + 2 * LANES, c)
        store(targets, at + 3 * LANES, d)
