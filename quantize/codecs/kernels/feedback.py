"""GPTQ for scalar types, where each candidate scale is scored by the rounding that it really gives.

With the Hessian as L·D·Lᵀ, a row's loss is Σⱼ Dⱼ (eⱼ + Σₖ₌ⱼ₊₁ Lₖⱼ eₖ)², where e is weight minus stored value.
So columns are rounded from the last to the first, each toward its weight plus that sum.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.scales import storable
from ggufkit.quantize.codecs.kernels.tiles import clamp, fed_back, nearest_level, reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, maximum, minimum, rint, splat, store, where


@helper
def _storable(value: Lanes, d: Lanes, low: int, high: int) -> Lanes:
    return storable(value, d, reciprocal(d), low, high)


@helper
def _round_sub_block(
    tiles: tuple[Floats, Floats, Floats],
    feedback: Floats,
    costs: Floats,
    span: tuple[int, int],
    scale: tuple[Lanes, Lanes],
    grid: tuple[Floats, Floats],
) -> Lanes:
    """Fill the sub-block's errors, and give its loss. The tiles hold weights, targets and errors."""
    weights, targets, errors = tiles
    (start, stop), (step, offset), (levels, boundaries) = span, scale, grid
    inverse, low, high, loss = reciprocal(step), levels[0], levels[len(levels) - 1], splat(0.0)
    for column in range(stop - 1, start - 1, -1):
        target, factors = load(targets, column * LANES), feedback[np.uintp(column)]
        for done in range(stop - 1, column, -1):
            target = target + load(errors, done * LANES) * factors[np.uintp(done)]
        x = (target + offset) * inverse
        level = nearest_level(x, levels, boundaries) if len(boundaries) else clamp(rint(x), low, high)
        value = level * step - offset
        store(errors, column * LANES, load(weights, column * LANES) - value)
        loss = loss + (target - value) * (target - value) * costs[np.uintp(column)]
    return loss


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
    tiles = memory[0], memory[1], memory[2]
    for row in range(0, stride, LANES):
        for column in range(columns):
            store(tiles[0], column * LANES, load(weights, column * stride + row))
            store(tiles[1], column * LANES, load(targets, column * stride + row))
        for sub in range(len(steps) - 1, -1, -1):
            start, stop, at = sub * length, (sub + 1) * length, sub * stride + row
            low, high = splat(np.inf), splat(-np.inf)
            for column in range(start, stop):
                target = fed_back(load(tiles[1], column * LANES), tiles[2], feedback, column, stop, columns)
                store(tiles[1], column * LANES, target)
                low, high = minimum(target, low), maximum(target, high)
            peak, d, dmin = where(high + low > 0.0, high, low), load(ds, at), load(dmins, at)
            # An integer min has no sign. With a negative d, the codes run down from the highest target.
            floor = minimum(low, 0.0 if scale_limit else np.inf)
            low, high = where(d < 0.0, maximum(high, 0.0), floor), where(d < 0.0, low, high)
            step, offset = load(steps, at), load(offsets, at)
            best_step, best_offset, least = step, offset, splat(np.inf)
            # The last trial rounds with the winner, to leave its errors.
            for trial in range(len(candidates) + 2):
                if trial > len(candidates):
                    step, offset = best_step, best_offset
                elif trial and has_offset:
                    below, above = candidates[trial - 1, 0], candidates[trial - 1, 1]
                    step = _storable((high - low) * (1 / (top + below + above)), d, 0, scale_limit)
                    offset = _storable(step * -below - low, dmin, 0, scale_limit)
                elif trial:
                    step = peak * (1 / candidates[trial - 1, 0])
                    step = _storable(step, d, -scale_limit, scale_limit - (scale_limit > 0))
                loss = _round_sub_block(
                    tiles, feedback, costs, (start, stop), (step, offset), (levels, boundaries)
                )
                best_step = where(loss < least, step, best_step)
                best_offset = where(loss < least, offset, best_offset)
                least = minimum(loss, least)
            store(steps, at, best_step)
            store(offsets, at, best_offset)
        for column in range(columns):
            store(errors, column * stride + row, load(tiles[2], column * LANES))
