"""What comes before and after a codec rounds a panel in a sweep of coordinate descent.

As numpy operations these would take Python's lock twenty times a panel, which many cores would queue for.
Arrays are [column, row], with rows in whole tiles.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.tiles import feed_back
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, splat, store, where

_AT_ONCE = 4  # columns, in `feed_back`


@helper
def _add_feedback(sums: Floats, errors: Floats, feedback: Floats) -> None:
    """sums += feedback · errors, for tiles and an upper triangular matrix."""
    for column in range(0, len(feedback), _AT_ONCE):
        part = sums[column * LANES :]
        feed_back(part, part, errors, feedback, (column, column + _AT_ONCE), (column, len(feedback)))


@helper
def _loss(residuals: Floats, costs: Floats) -> Lanes:
    loss = splat(0.0)
    for column in range(len(costs)):
        residual = load(residuals, column * LANES)
        loss = loss + residual * residual * costs[column]
    return loss


@kernel
def aim_again(
    weights: Floats,
    errors: Floats,
    coupled: Floats,
    from_coupled: Floats,
    feedback: Floats,
    costs: Floats,
    targets: Floats,
    losses: Floats,
) -> None:
    """The targets of a panel that has `errors` now, and each row's loss with those.

    `coupled` is the panel's part of the Hessian times all errors, its own included.
    """
    columns, stride = weights.shape
    memory = np.zeros((3, (columns + _AT_ONCE) * LANES), np.float32)
    zeros, given, shifts = memory[0], memory[1], memory[2]
    for row in range(0, stride, LANES):
        for column in range(columns):
            store(given, column * LANES, load(coupled, column * stride + row))
        feed_back(zeros, shifts, given, from_coupled, (0, columns), (0, columns))
        store(losses, row, _loss(shifts, costs))
        for column in range(columns):
            store(given, column * LANES, load(errors, column * stride + row) * -1.0)
        _add_feedback(shifts, given, feedback)
        for column in range(columns):
            at = column * stride + row
            store(targets, at, load(weights, at) + load(shifts, column * LANES))


@kernel
def keep_better(
    weights: Floats,
    targets: Floats,
    feedback: Floats,
    costs: Floats,
    tried: Floats,
    errors: Floats,
    gains: Floats,
) -> None:
    """Puts the `tried` errors into `errors` where they gain. `gains` come in as the rows' present losses."""
    columns, stride = weights.shape
    memory = np.zeros((2, (columns + _AT_ONCE) * LANES), np.float32)
    given, residuals = memory[0], memory[1]
    for row in range(0, stride, LANES):
        for column in range(columns):
            at = column * stride + row
            store(given, column * LANES, load(tried, at))
            store(residuals, column * LANES, load(targets, at) - load(weights, at))
        _add_feedback(residuals, given, feedback)
        gain = load(gains, row) - _loss(residuals, costs)
        store(gains, row, gain)
        for at in range(row, columns * stride, stride):
            store(errors, at, where(gain > 0.0, load(tried, at), load(errors, at)))
