"""The scale search for types that store a weight as step × level."""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.scales import change_d, given_or, storable, to_d, to_half
from ggufkit.quantize.codecs.kernels.tiles import load_tile, raised_code, reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import ROUNDER, Lanes, load, maximum, minimum, splat, store, where
from ggufkit.simd.levels import nearest_level
from ggufkit.simd.memory import aligned
from ggufkit.simd.registers import Vector, column_sums

# Where each of a trial's vectors is: those that `_even_terms` takes, Σ w·q·x and Σ w·q², and the step's share
# of the peak.
_INVERSE, _LOW, _HIGH, _QX, _QQ, _SHARE, _TRIAL = range(0, 7 * LANES, LANES)


@helper
def _signed_peak(values: Floats, first: int, count: int) -> Lanes:
    low = high = splat(0.0)
    for index in range(first, first + count):
        x = load(values, index * LANES)
        low, high = minimum(low, x), maximum(high, x)
    return where(high + low > 0.0, high, low)


@helper
def _storable(step: Lanes, d: Lanes, inverse_d: Lanes, scale_limit: int) -> Lanes:
    return storable(step, d, inverse_d, -scale_limit, scale_limit - (scale_limit > 0))


@helper
def _level(x: Lanes, inverse: Lanes, levels: Floats, boundaries: Floats) -> Lanes:
    if len(boundaries):
        return nearest_level(x * inverse, levels, boundaries)
    return raised_code(x, inverse, levels[0], levels[len(levels) - 1]) - ROUNDER


@helper
def _error_sums(
    tile: Floats, importance: Floats, start: int, stop: int, step: Lanes, levels: Floats, boundaries: Floats
) -> tuple[Lanes, Lanes, Lanes]:
    """Round a sub-block with this step, and give Σ w·q·e, Σ w·q² and Σ w·e², where e is the error."""
    inverse, qe, qq, ee = reciprocal(step), splat(0.0), splat(0.0), splat(0.0)
    for column in range(start, stop):
        x, weight = load(tile, column * LANES), importance[np.uintp(column)]
        q = _level(x, inverse, levels, boundaries)
        wq, e = q * weight, x - q * step
        qe, qq, ee = qe + wq * e, qq + wq * q, ee + e * e * weight
    return qe, qq, ee


def _even_terms(x: Vector, w: Vector, inverse: Vector, low: Vector, high: Vector) -> list[Vector]:
    q = (x * inverse + ROUNDER).at_least(low).at_most(high) - ROUNDER
    wq = q * w
    return [wq * x, wq * q]


_even_sums = column_sums(_even_terms, 3, _TRIAL)


@helper
def _uneven_sums(
    tile: Floats, weights: Floats, start: int, stop: int, trials: Floats, levels: Floats, boundaries: Floats
) -> None:
    for at in range(0, len(trials), _TRIAL):
        inverse, qx, qq = load(trials, at + _INVERSE), splat(0.0), splat(0.0)
        for column in range(start, stop):
            x = load(tile, column * LANES)
            q = nearest_level(x * inverse, levels, boundaries)
            wq = q * weights[np.uintp(column)]
            qx, qq = qx + wq * x, qq + wq * q
        store(trials, at + _QX, qx)
        store(trials, at + _QQ, qq)


@kernel
def fit_symmetric(
    rows: Floats,
    importance: Floats,
    sub_importance: Floats,
    sub_count: int,
    scale_limit: int,
    levels: Floats,
    boundaries: Floats,
    peak_levels: Floats,
    is_wide: bool,
    steps: Floats,
    ds: Floats,
) -> None:
    """Fill `steps` [sub-block, row] and `ds` [block, row]. A d that is not zero is the one to start from.

    Each candidate puts the sub-block's largest weight on one of `peak_levels`. One rounding gives the
    sums from which both the least-squares step and its error follow, and that error is taken after
    the step is made storable, so the winner is the best in the file and not only in theory. A wide
    search sums the errors themselves, which float32 would otherwise lose beside the weights of a close fit.
    """
    sub_length, stride = rows.shape[1] // len(steps), steps.shape[1]
    length = sub_length * sub_count
    tile = aligned(length * LANES)
    peaks = aligned(sub_count * LANES)
    trials = aligned(len(peak_levels) * _TRIAL)
    for index in range(len(peak_levels)):
        store(trials, index * _TRIAL + _LOW, splat(ROUNDER + levels[0]))
        store(trials, index * _TRIAL + _HIGH, splat(ROUNDER + levels[-1]))
        store(trials, index * _TRIAL + _SHARE, splat(1 / peak_levels[index]))
    for row in range(0, len(rows), LANES):
        for block in range(len(ds)):
            load_tile(rows, row, block * length, length, tile)
            weights = importance[block * length :]
            for sub in range(sub_count):
                store(peaks, sub * LANES, _signed_peak(tile, sub * sub_length, sub_length))
            # The largest sub-block takes the most negative integer scale, which has no positive twin.
            d = to_d(_signed_peak(peaks, 0, sub_count) / (peak_levels[0] * -max(scale_limit, 1)))
            d = given_or(ds, block * stride + row, d)
            inverse_d = reciprocal(d)
            block_qx = block_qq = splat(0.0)
            for sub in range(sub_count):
                start, peak = sub * sub_length, load(peaks, sub * LANES)
                stop, best_gain = start + sub_length, splat(-np.inf if is_wide else 0.0)
                best_step = best_qx = best_qq = splat(0.0)
                # In separate loops, no candidate waits for the divisions of the one before it.
                for at in range(0, 0 if is_wide else len(trials), _TRIAL):
                    step = _storable(peak * load(trials, at + _SHARE), d, inverse_d, scale_limit)
                    store(trials, at + _INVERSE, reciprocal(step))
                if len(boundaries) and not is_wide:
                    _uneven_sums(tile, weights, start, stop, trials, levels, boundaries)
                elif not is_wide:
                    _even_sums(tile, start * LANES, weights, start, trials, 0, sub_length, len(peak_levels))
                for at in range(0, len(trials), _TRIAL):
                    if is_wide:
                        first = _storable(peak * load(trials, at + _SHARE), d, inverse_d, scale_limit)
                        qe, qq, ee = _error_sums(tile, weights, start, stop, first, levels, boundaries)
                        qx, step = qe + first * qq, first + qe * reciprocal(qq)
                        step = _storable(step, d, inverse_d, scale_limit)
                        gain = (step - first) * (qe + qe - (step - first) * qq) - ee
                    else:
                        qx, qq = load(trials, at + _QX), load(trials, at + _QQ)
                        step = _storable(qx * reciprocal(qq), d, inverse_d, scale_limit)
                        gain = step * (qx + qx - step * qq)
                    better = gain > best_gain
                    best_step, best_gain = where(better, step, best_step), where(better, gain, best_gain)
                    best_qx, best_qq = where(better, qx, best_qx), where(better, qq, best_qq)
                store(steps, (block * sub_count + sub) * stride + row, best_step)
                scale, share = best_step * inverse_d, sub_importance[block * sub_count + sub]
                block_qx = block_qx + scale * best_qx * share
                block_qq = block_qq + scale * scale * best_qq * share
            if scale_limit > 0:  # the least-squares d for the integer scales and codes that were chosen
                change_d(steps, ds, block, row, d, to_half(block_qx * reciprocal(block_qq)))
