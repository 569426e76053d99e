"""What the searches share.

A search works on a tile: one block of each of 16 rows, transposed so that a vector lane is a row.
Every sum and maximum then runs down a lane, and all lanes share each column's importance.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper
from ggufkit.simd.lanes import Lanes, load, magnitude, maximum, minimum, where

# No type can store more, and squares of this much still fit in float32.
_WEIGHT_LIMIT = np.float32(1e9)


@helper
def load_tile(rows: Floats, first_row: int, first_column: int, length: int, tile: Floats) -> None:
    """Lanes past the last row repeat it."""
    for lane in range(LANES):
        row = np.uintp(min(first_row + lane, len(rows) - 1))
        for column in range(length):
            # Unsigned indexes spare Numba's test for negative ones.
            tile[np.uintp(column * LANES + lane)] = rows[row, np.uintp(first_column + column)]
    for index in range(length * LANES):
        tile[index] = min(max(tile[index], -_WEIGHT_LIMIT), _WEIGHT_LIMIT)


@helper
def clamp(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(x, low), high)


@helper
def reciprocal(x: Lanes) -> Lanes:
    """1/x, or 0 where that could overflow."""
    return where(magnitude(x) > 1e-30, 1.0 / x, 0.0)


@helper
def fed_back(target: Lanes, errors: Floats, feedback: Floats, column: int, start: int, stop: int) -> Lanes:
    """A column's target, with its share of the errors of the columns from `start` to `stop`."""
    for done in range(start, stop):
        target = target + load(errors, done * LANES) * feedback[np.uintp(column), np.uintp(done)]
    return target


@helper
def nearest_level(x: Lanes, levels: Floats, boundaries: Floats) -> Lanes:
    """The one of 16 unevenly spaced `levels` whose span between `boundaries` holds x."""
    level = where(x > boundaries[0], levels[1], levels[0])
    for index in range(1, 15):
        level = where(x > boundaries[index], levels[index + 1], level)
    return level
