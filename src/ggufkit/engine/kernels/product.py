"""The product of two matrices of int16 panels."""

import numpy as np
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import dot_rows
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, splat, store

_CACHED_BYTES = 128 << 10  # of the right side's tiles, which stay in the L2 cache while the left's pass
_five_rows, _six_rows = dot_rows(5), dot_rows(6)  # the sums of six fill the registers


@helper
def _add_rows(
    sums: tuple[Lanes, ...], row_scales: Floats, row: int, scales: Lanes, out: Floats, at: int, block: int
) -> None:
    for index in range(len(sums)):
        place = at + index * out.shape[1]
        earlier = load(out, place) if block else splat(0.0)
        store(out, place, sums[index] * scales * row_scales[np.uintp(row + index)] + earlier)


@kernel
def multiply(
    left: NDArray[np.int32],
    left_scales: Floats,
    right: NDArray[np.int32],
    right_scales: Floats,
    first: int,
    stop: int,
    out: Floats,
) -> None:
    """Fills the columns of `out` that the right side's panels from `first` to `stop` give."""
    blocks, panels, pairs, _ = left.shape
    size, width = pairs * LANES, out.shape[1]
    group = _CACHED_BYTES // (4 * size)
    for start in range(first, stop, group):
        for block in range(blocks):
            for panel in range(panels):
                ours = block * panels + panel
                for other in range(start, min(start + group, stop)):
                    theirs = block * right.shape[1] + other
                    scales, at = load(right_scales, theirs * LANES), (panel * width + other) * LANES
                    six = _six_rows(left, ours * size, right, theirs * size, pairs)
                    _add_rows(six, left_scales, ours * LANES, scales, out, at, block)
                    for row in range(6, LANES, 5):
                        five = _five_rows(left, ours * size + row, right, theirs * size, pairs)
                        _add_rows(five, left_scales, ours * LANES + row, scales, out, at + row * width, block)
