"""GPTQ for scalar types, where each candidate scale is scored by the rounding that it really gives.

With the Hessian as L·D·Lᵀ, a row's loss is Σⱼ Dⱼ (eⱼ + Σₖ₌ⱼ₊₁ Lₖⱼ eₖ)², where e is weight minus stored value.
So columns are rounded from the last to the first, each toward its weight plus that sum.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.panels import PANEL_TILES, aim_tile, read_tile, settle_tile, tile_size
from ggufkit.quantize.codecs.kernels.scales import storable
from ggufkit.quantize.codecs.kernels.sweep import Problem, Span
from ggufkit.quantize.codecs.kernels.tiles import (
    feed_back,
    raised_code,
    reciprocal,
)
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import ROUNDER, Lanes, load, maximum, minimum, splat, store, where
from ggufkit.simd.levels import nearest_level
from ggufkit.simd.memory import aligned

_GROUP = 4  # trials that are rounded together
# Where each of a trial's vectors is kept, and how many floats they take.
_STEP, _INVERSE, _OFFSET, _LOSS, _TRIAL = range(0, 5 * LANES, LANES)

_Group = tuple[Lanes, Lanes, Lanes, Lanes]  # a vector for each trial
_Search = tuple[Floats, Floats, Floats, int]  # levels, their boundaries, candidates and the scale limit
_Scales = tuple[Floats, Floats, Floats, Floats]  # each [sub-block, row]: steps, offsets, d and dmin


@helper
def _storable(value: Lanes, d: Lanes, low: int, high: int) -> Lanes:
    return storable(value, d, reciprocal(d), low, high)


@helper
def _trials_of(values: Floats, at: int, stride: int) -> _Group:
    return (
        load(values, at),
        load(values, at + stride),
        load(values, at + 2 * stride),
        load(values, at + 3 * stride),
    )


@helper
def _plus(sums: _Group, errors: _Group, factor: float) -> _Group:
    (a, b, c, d), (e, f, g, h) = sums, errors
    return a + e * factor, b + f * factor, c + g * factor, d + h * factor


@helper
def _round_column(
    targets: _Group, weight: Lanes, cost: float, grid: tuple[Floats, Floats], trials: Floats, errors: Floats
) -> None:
    (a, b, c, d), (levels, boundaries) = targets, grid
    for trial in range(_GROUP):
        at, target = trial * _TRIAL, a
        a, b, c = b, c, d
        offset, inverse = load(trials, at + _OFFSET), load(trials, at + _INVERSE)
        if len(boundaries):
            level = nearest_level((target + offset) * inverse, levels, boundaries)
        else:
            level = raised_code(target + offset, inverse, levels[0], levels[len(levels) - 1]) - ROUNDER
        value = level * load(trials, at + _STEP) - offset
        store(errors, trial * LANES, weight - value)
        store(trials, at + _LOSS, load(trials, at + _LOSS) + (target - value) * (target - value) * cost)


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
    (weights, targets), (start, stop), size = tiles, span, _GROUP * LANES
    for last in range(stop - 1, start, -2):  # two columns share the loads of the errors before them
        to_a, to_b = feedback[np.uintp(last)], feedback[np.uintp(last - 1)]
        a, b = _trials_of(targets, last * LANES, 0), _trials_of(targets, (last - 1) * LANES, 0)
        for done in range(stop - 1, last, -1):
            made = _trials_of(errors, (done - start) * size, LANES)
            a, b = _plus(a, made, to_a[np.uintp(done)]), _plus(b, made, to_b[np.uintp(done)])
        at = (last - start) * size
        _round_column(a, load(weights, last * LANES), costs[np.uintp(last)], grid, trials, errors[at:])
        b = _plus(b, _trials_of(errors, at, LANES), to_b[np.uintp(last)])
        _round_column(
            b, load(weights, (last - 1) * LANES), costs[np.uintp(last - 1)], grid, trials, errors[at - size :]
        )


@helper
def _round_panel(
    tiles: tuple[Floats, Floats],
    feedback: Floats,
    costs: Floats,
    search: _Search,
    scales: _Scales,
    sub_blocks: tuple[int, int],
    work: Floats,
) -> None:
    """One tile's weights toward its targets. `sub_blocks` has their length, and the first one's place.

    `feedback` is the panel's part of Lᵀ and `costs` its part of D. `scales` hold a first candidate.
    `work` begins with the errors, steps and offsets that it chooses.
    """
    (levels, boundaries, candidates, scale_limit), (steps, offsets, ds, dmins) = search, scales
    (length, first_at), kept, best, trials, tried = sub_blocks, work[0], work[1:3], work[3], work[4]
    columns, stride, top, has_offset = len(costs), steps.shape[1], len(levels) - 1, levels[0] == 0
    for sub in range(columns // length - 1, -1, -1):
        start, stop, at = sub * length, (sub + 1) * length, first_at + sub * stride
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
        store(best[0], sub * LANES, best_step)
        store(best[1], sub * LANES, best_offset)


@kernel
def round_span(problem: Problem, span: Span, costs: Floats, search: _Search, scales: _Scales) -> None:
    """Rounds its panels, and updates the steps and offsets. `costs` are the problem's, normalised."""
    (columns, stride), size = problem.weights.shape, tile_size(problem)
    length, panel = columns // len(scales[0]), problem.feedback.shape[1]
    tiles, weights = aligned(PANEL_TILES * size).reshape(PANEL_TILES, -1), aligned(size)
    work = aligned(5 * max(size, _GROUP * max(_TRIAL, length * LANES))).reshape(5, -1)
    for stop in range(span.stop, span.start, -panel):
        start = max(stop - panel, span.start)
        for row in range(0, stride, LANES):
            first, loss = start // length * stride + row, aim_tile(problem, span, start, stop, row, tiles)
            read_tile(problem.weights, start, stop, row, weights)
            for at in range(0, (stop - start) * LANES, LANES):  # rounding feeds errors back into its copy
                store(tiles[2], at, load(tiles[0], at))
            feedback, panel_costs = problem.feedback[start:stop], costs[start:stop]
            _round_panel((weights, tiles[2]), feedback, panel_costs, search, scales, (length, first), work)
            gain = settle_tile(problem, span, start, stop, row, tiles, work[0], loss)
            for kind in range(2):
                for sub in range((stop - start) // length):
                    at, new = first + sub * stride, load(work[1 + kind], sub * LANES)
                    store(scales[kind], at, where(gain > 0.0, new, load(scales[kind], at)))
