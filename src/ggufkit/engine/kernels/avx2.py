"""The product of two matrices of integer panels with AVX2."""

import numpy as np
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import dot_rows
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, splat, store

_CACHED_BYTES = 128 << 10  # of the right side's tiles, which stay in the L2 cache while the left's pass
# The sums of six rows fill the registers.
_five_int16, _six_int16, _five_int8, _six_int8 = (dot_rows(n, int8) for int8 in (False, True) for n in (5, 6))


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
    starts: NDArray[np.int32],
    first: int,
    stop: int,
    out: Floats,
) -> None:
    """Fills the columns of `out` that the right side's panels from `first` to `stop` give."""
    blocks, panels, words, _ = left.shape
    size, width = words * LANES, out.shape[1]
    in_int8 = len(starts) > 0
    group = _CACHED_BYTES // (4 * size)
    for start in range(first, stop, group):
        for block in range(blocks):
            for panel in range(panels):
                ours = block * panels + panel
                for other in range(start, min(start + group, stop)):
                    theirs = block * right.shape[1] + other
                    scales, at = load(right_scales, theirs * LANES), (panel * width + other) * LANES
                    sides = left, ours * size, right, theirs * size, starts, theirs * LANES, words
                    six = _six_int8(*sides) if in_int8 else _six_int16(*sides)
                    _add_rows(six, left_scales, ours * LANES, scales, out, at, block)
                    for row in range(6, LANES, 5):
                        sides = left, ours * size + row, right, theirs * size, starts, theirs * LANES, words
                        five = _five_int8(*sides) if in_int8 else _five_int16(*sides)
                        _add_rows(five, left_scales, ours * LANES + row, scales, out, at + row * width, block)
