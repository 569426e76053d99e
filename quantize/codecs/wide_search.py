"""A wider and much slower search for the scales of rows that are far from Gaussian.

The usual candidates are few, and suit weights that form a bell around zero, as nearly all trained ones do.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import Weighting
from ggufkit.simd import LANES

_BATCH_WEIGHTS = 1 << 16  # small, because a wide search holds its rows in many forms

# The scales that one search found, each as [block or sub-block, row], and their errors as [column, row].
Attempt = tuple[Sequence[Floats], Floats]


def non_gaussian_rows(rows: Floats) -> NDArray[np.intp]:
    from ggufkit.quantize.codecs.kernels.distribution import mark_non_gaussian  # imports Numba

    marks = np.empty(len(rows), np.uint8)
    mark_non_gaussian(rows, marks)
    return marks.nonzero()[0]


def refit_non_gaussian(
    rows: Floats,
    scales: Sequence[Floats],
    attempts: Callable[[Floats], Iterator[Attempt]],
    weighting: Weighting,
    sub_block_count: int,
) -> NDArray[np.intp]:
    """Give each block of such a row the `scales` of the attempt with the least error. Returns those rows."""
    if not len(found := non_gaussian_rows(rows)):
        return found
    importance = weighting.within_blocks()
    block_count = len(weighting.sub_blocks) // sub_block_count
    batch = LANES * max(1, _BATCH_WEIGHTS // (LANES * rows.shape[1]))
    for start in range(0, len(found), batch):
        chosen, least = found[start : start + batch], None
        for tried, errors in attempts(rows[chosen]):
            squares = np.square(errors, dtype=np.float64, order="C") * importance[:, None]
            loss = squares.reshape(block_count, -1, errors.shape[1]).sum(axis=1)[:, : len(chosen)]
            is_better = np.ones(loss.shape, bool) if least is None else loss < least
            for kept, new in zip(scales, tried, strict=True):
                where = is_better.repeat(len(kept) // block_count, axis=0)
                kept[:, chosen] = np.where(where, new[:, : len(chosen)], kept[:, chosen])
            least = loss if least is None else np.minimum(least, loss)
    return found
