"""GPTQ for scalar types, where each candidate scale is scored by the rounding that it really gives.

With the Hessian as L·D·Lᵀ, a row's loss is Σⱼ Dⱼ (eⱼ + Σₖ₌ⱼ₊₁ Lₖⱼ eₖ)², where e is weight minus stored value.
So columns are rounded from the last to the first, each toward its weight plus that sum.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.scales import storable
from ggufkit.quantize.codecs.kernels.tiles import (
    feed_back,
    nearest_level,
    raised_code,
    reciprocal,
    store_tile,
)
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import ROUNDER, Lanes, load, maximum, minimum, splat, store, where

_GROUP = 4  # trials that are rounded together
# Where each of a trial's vectors is kept, and how many floats they take.
_STEP, _INVERSE, _OFFSET, _LOSS, _TRIAL = range(0, 5 * LANES, LANES)


@helper
def _storable(value: Lanes, d: Lanes, low: int, high: int) -> Lanes:
    return storable(value, d, reciprocal(d), low, high)


@helper
def _round_sub_block(
    tiles: tuple[Floats, Floats],
    feedback: Floats,
    costs: Floats,
    span: tuple[int, int],
    grid: tuple[Floats, Floats],
    trials: Floats,
    errors: Floats,
) -> None:
    """Round with each of four trials' scales, and add to their losses. `errors` are [place, trial, lane].

    The tiles hold weights and targets. One trial alone would wait for each of its sums.
    """
    (weights, targets), (start, stop), (levels, boundaries) = tiles, span, grid
    low, high, factors = levels[0], levels[len(levels) - 1], feedback[start:stop, start:stop]
    for place in range(stop - start - 1, -1, -1):
        a = b = c = d = load(targets, (start + place) * LANES)
        for done in range(stop - start - 1, place, -1):
            at, factor = done * _GROUP * LANES, factors[np.uintp(place), np.uintp(done)]
            a, b = a + load(errors, at) * factor, b + load(errors, at + LANES) * factor
            c, d = c + load(errors, at + 2 * LANES) * factor, d + load(errors, at + 3 * LANES) * factor
        weight, cost = load(weights, (start + place) * LANES), costs[np.uintp(start + place)]
        for trial in range(_GROUP):
            at, target = trial * _TRIAL, a
            a, b, c = b, c, d
            offset, inverse = load(trials, at + _OFFSET), load(trials, at + _INVERSE)
            if len(boundaries):
                level = nearest_level((target + offset) * inverse, levels, boundaries)
            else:
                level = raised_code(target + offset, inverse, low, high) - ROUNDER
            value = level * load(trials, at + _STEP) - offset
            store(errors, (place * _GROUP + trial) * LANES, weight - value)
            store(trials, at + _LOSS, load(trials, at + _LOSS) + (target - value) * (target - value) * cost)


@kernel
def round_panel(
    weights: Floats,
    targets: Floats,
    feedback: Floats,
    costs: Floats,
    levels: Floats,
    boundaries: Floats,
    candidates: Floats,
    scale_limit: int,
    ds: Floats,
    dmins: Floats,
    steps: Floats,
    offsets: Floats,
    errors: Floats,
) -> None:
    """Round whole sub-blocks. Arrays are [column, row] or [sub-block, row], with rows in whole tiles.

    `targets` already hold the feedback of the columns after the panel, `feedback` is the panel's part
    of Lᵀ and `costs` its part of D. `steps` and `offsets` hold a first candidate, and then the best.
    """
    columns, stride = weights.shape
    length, top, has_offset = columns // len(steps), len(levels) - 1, levels[0] == 0
    memory = np.empty((3, columns * LANES), np.float32)
    tiles, kept = (memory[0], memory[1]), memory[2]
    trials, tried = np.empty(_GROUP * _TRIAL, np.float32), np.empty(length * _GROUP * LANES, np.float32)
    for row in range(0, stride, LANES):
        for column in range(columns):
            store(tiles[0], column * LANES, load(weights, column * stride + row))
            store(tiles[1], column * LANES, load(targets, column * stride + row))
        for sub in range(len(steps) - 1, -1, -1):
            start, stop, at = sub * length, (sub + 1) * length, sub * stride + row
            sub_targets, low, high = tiles[1][start * LANES :], splat(np.inf), splat(-np.inf)
            feed_back(sub_targets, sub_targets, kept, feedback, (start, stop), (stop, columns))
            for place in range(length):
                target = load(sub_targets, place * LANES)
                low, high = minimum(target, low), maximum(target, high)
            peak, d, dmin = where(high + low > 0.0, high, low), load(ds, at), load(dmins, at)
            # An integer min has no sign. With a negative d, the codes run down from the highest target.
            floor = minimum(low, 0.0 if scale_limit else np.inf)
            low, high = where(d < 0.0, maximum(high, 0.0), floor), where(d < 0.0, low, high)
            step, offset = load(steps, at), load(offsets, at)
            best_step, best_offset, least = step, offset, splat(np.inf)
            # The last group rounds with the winner, to leave its errors.
            for first in range(0, len(candidates) + 1 + _GROUP, _GROUP):
                for trial in range(_GROUP):
                    index = min(first + trial, len(candidates)) - 1
                    if first > len(candidates):
                        step, offset = best_step, best_offset
                    elif index >= 0 and has_offset:
                        below, above = candidates[index, 0], candidates[index, 1]
                        step = _storable((high - low) * (1 / (top + below + above)), d, 0, scale_limit)
                        offset = _storable(step * -below - low, dmin, 0, scale_limit)
                    elif index >= 0:
                        step = peak * (1 / candidates[index, 0])
                        step = _storable(step, d, -scale_limit, scale_limit - (scale_limit > 0))
                    store(trials, trial * _TRIAL + _STEP, step)
                    store(trials, trial * _TRIAL + _INVERSE, reciprocal(step))
                    store(trials, trial * _TRIAL + _OFFSET, offset)
                    store(trials, trial * _TRIAL + _LOSS, splat(0.0))
                _round_sub_block(tiles, feedback, costs, (start, stop), (levels, boundaries), trials, tried)
                for trial in range(_GROUP):
                    loss = load(trials, trial * _TRIAL + _LOSS)
                    better, least = loss < least, minimum(loss, least)
                    best_step = where(better, load(trials, trial * _TRIAL + _STEP), best_step)
                    best_offset = where(better, load(trials, trial * _TRIAL + _OFFSET), best_offset)
            for place in range(length):
                store(kept, (start + place) * LANES, load(tried, place * _GROUP * LANES))
            store(steps, at, best_step)
            store(offsets, at, best_offset)
        store_tile(kept, errors, 0, columns, row)
