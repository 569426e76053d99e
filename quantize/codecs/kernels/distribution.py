"""Finding the rows whose weights do not form a bell around zero."""

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import kernel
from ggufkit.simd.lanes import load, splat, total, where

_MOST_CORRELATION = 0.3  # between neighbours, which any offset of a row or of its sub-blocks gives
_LEAST_KURTOSIS = 2.2  # a normal distribution has 3, a uniform one 1.8, and a constant 1
_MOST_KURTOSIS = 100  # outliers that leave the other sub-blocks of their block only coarse scales
_LEAST_DENSITY = 0.3


@kernel
def mark_non_gaussian(rows: Floats, marks: Bytes) -> None:
    """Mark the rows that are offset, flat or sparse, or have far outliers. Zeros need no search."""
    row_length = rows.shape[1]
    count = row_length - LANES  # the last weight has no neighbour, so its vector is left out
    for row in range(len(rows)):
        squares = fourths = neighbours = nonzero = splat(0.0)
        for at in range(row * row_length, row * row_length + count, LANES):
            x = load(rows, at)
            square = x * x
            squares, fourths = squares + square, fourths + square * square
            neighbours, nonzero = neighbours + x * load(rows, at + 1), nonzero + where(square > 0.0, 1.0, 0.0)
        energy = np.float64(total(squares))
        kurtosis = np.float64(total(fourths)) * count / (energy * energy)
        marks[row] = kurtosis > 0 and (
            np.float64(total(neighbours)) > _MOST_CORRELATION * energy
            or not _LEAST_KURTOSIS <= kurtosis <= _MOST_KURTOSIS
            or np.float64(total(nonzero)) < _LEAST_DENSITY * count
        )
