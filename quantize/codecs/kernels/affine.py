"""The scale search for types that store a weight as step × code − offset."""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.scales import change_d, given_or, storable, to_d, to_half
from ggufkit.quantize.codecs.kernels.tiles import clamp, load_tile, reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, maximum, minimum, rint, splat, store, where
from ggufkit.simd.memory import aligned
from ggufkit.simd.registers import Vector, column_sums

# Where each of a trial's vectors is: those that `_code_terms` takes, its sums, and the step.
_INVERSE, _SHIFT, _LOW, _HIGH, _Q1, _QQ, _QX, _STEP, _TRIAL = range(0, 9 * LANES, LANES)


@helper
def _centre(tile: Floats, importance: Floats, start: int, stop: int) -> tuple[Lanes, Lanes, Lanes]:
    """Subtract a sub-block's weighted mean in place. Gives that mean, and the extremes before."""
    mean, low, high = splat(0.0), splat(np.inf), splat(-np.inf)
    for column in range(start, stop):
        x = load(tile, column * LANES)
        mean, low, high = mean + x * importance[np.uintp(column)], minimum(x, low), maximum(x, high)
    for column in range(start, stop):
        store(tile, column * LANES, load(tile, column * LANES) - mean)
    return mean, low, high


def _code_terms(x: Vector, w: Vector, inverse: Vector, shift: Vector, *ends: Vector) -> list[Vector]:
    q = (x * inverse + shift).apply("rint").at_least(ends[0]).at_most(ends[1])
    wq = q * w
    return [wq, wq * q, wq * x]


_code_sums = column_sums(_code_terms, 4, _TRIAL)


@helper
def _put_trial(trials: Floats, at: int, step: Lanes, depth: Lanes, top: int) -> None:
    """For a centred sub-block whose code 0 lies `depth` below its mean.

    Codes are summed relative to the mean's own, or one very important column would drown the rest in float32.
    """
    inverse = reciprocal(step)
    middle = clamp(rint(depth * inverse), 0.0, top)
    store(trials, at + _INVERSE, inverse)
    store(trials, at + _SHIFT, depth * inverse - middle)
    store(trials, at + _LOW, 0.0 - middle)
    store(trials, at + _HIGH, top - middle)
    store(trials, at + _STEP, step)


@helper
def _moments(trials: Floats, at: int) -> tuple[Lanes, Lanes, Lanes]:
    """The codes' weighted mean, their variance, and their covariance with the weights."""
    q1 = load(trials, at + _Q1)
    return q1 - load(trials, at + _LOW), load(trials, at + _QQ) - q1 * q1, load(trials, at + _QX)


@helper
def _error(step: Lanes, depth: Lanes, mean_code: Lanes, variance: Lanes, covariance: Lanes) -> Lanes:
    """The weighted squared error of those codes under any step and depth, less a constant."""
    bias = step * mean_code - depth
    return step * (step * variance - covariance - covariance) + bias * bias


@helper
def _search_sub_block(
    tile: Floats,
    importance: Floats,
    start: int,
    stop: int,
    extent: tuple[Lanes, Lanes, Lanes],
    d_and_dmin: tuple[Lanes, Lanes],
    scale_limit: int,
    top: int,
    insets: Floats,
    is_wide: bool,
    trials: Floats,
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """The best storable step and offset of a centred sub-block, and the moments of its codes."""
    mean, low, plain = extent
    d, dmin = d_and_dmin
    inverse_d, inverse_dmin = reciprocal(d), reciprocal(dmin)
    best_step = best_offset = best_code = best_variance = best_covariance = splat(0.0)
    least_error = splat(np.inf)
    # In separate loops, no candidate waits for the divisions of the one before it.
    for index in range(len(insets)):
        below, above, at = insets[index, 0], insets[index, 1], index * _TRIAL
        step = storable(plain * (1 - (below + above) * (1 / top)), d, inverse_d, 0, scale_limit)
        offset = storable(plain * -below - low, dmin, inverse_dmin, 0, scale_limit)
        if is_wide:  # the offset may be far from the one that was asked for
            step = storable((low + plain * top + offset) * (1 / (top + above)), d, inverse_d, 0, scale_limit)
        _put_trial(trials, at, step, mean + offset, top)
    _code_sums(tile, start * LANES, importance, start, trials, 0, stop - start, len(insets))
    for at in range(0, len(trials), _TRIAL):
        code, variance, covariance = _moments(trials, at)
        fitted = where(variance > 1e-12, covariance / variance, load(trials, at + _STEP))
        if is_wide:  # the least-squares step for an offset that can be stored
            offset = storable(fitted * code - mean, dmin, inverse_dmin, 0, scale_limit)
            fitted = (covariance + code * (mean + offset)) * reciprocal(variance + code * code)
        # Of the two storable steps around the least-squares one, either may suit the offsets better.
        for side in (-0.5, 0.5):
            step = storable(fitted + d * side, d, inverse_d, 0, scale_limit)
            offset = storable(step * code - mean, dmin, inverse_dmin, 0, scale_limit)
            error = _error(step, mean + offset, code, variance, covariance)
            better, least_error = error < least_error, minimum(error, least_error)
            best_step, best_offset = where(better, step, best_step), where(better, offset, best_offset)
            best_code, best_variance = where(better, code, best_code), where(better, variance, best_variance)
            best_covariance = where(better, covariance, best_covariance)
    return best_step, best_offset, best_code, best_variance, best_covariance


@helper
def _refit_d_and_dmin(
    sums: tuple[Lanes, Lanes, Lanes, Lanes, Lanes], d: Lanes, dmin: Lanes
) -> tuple[Lanes, Lanes]:
    """The least-squares d and dmin for integer scales a and mins b, from the normal equations' sums."""
    aa, ab, bb, a_pull, b_pull = sums
    # A little damping keeps the change small where d and dmin do the same work, or one does none.
    aa, bb = aa * 1.001 + 1e-9, bb * 1.001 + 1e-9
    new_d = to_half(d + (a_pull * bb + b_pull * ab) * reciprocal(aa * bb - ab * ab))
    return new_d, to_half(dmin + (b_pull + (new_d - d) * ab) * reciprocal(bb))


@kernel
def fit_affine(
    rows: Floats,
    importance: Floats,
    sub_importance: Floats,
    sub_count: int,
    scale_limit: int,
    top: int,
    insets: Floats,
    is_wide: bool,
    steps: Floats,
    offsets: Floats,
    ds: Floats,
    dmins: Floats,
) -> None:
    """Fill `steps` and `offsets` [sub-block, row], and `ds` and `dmins` [block, row].

    Codes run from 0 to `top`. A d or dmin that is not zero is the one to start from. A wide search takes
    more care over sub-blocks whose offset is large beside their step, or is held at zero.
    """
    sub_length, stride = rows.shape[1] // len(steps), steps.shape[1]
    length = sub_length * sub_count
    tile = aligned(length * LANES)
    extents, trials = aligned(3 * sub_count * LANES).reshape(3, -1), aligned(len(insets) * _TRIAL)
    means, lows, plain_steps = extents[0], extents[1], extents[2]
    for row in range(0, len(rows), LANES):
        for block in range(len(ds)):
            load_tile(rows, row, block * length, length, tile)
            weights = importance[block * length :]
            widest = deepest = splat(0.0)
            for sub in range(sub_count):
                mean, low, high = _centre(tile, weights, sub * sub_length, (sub + 1) * sub_length)
                low = minimum(low, 0.0 if scale_limit else np.inf)  # an integer offset has no sign
                plain = (high - low) * (1 / top)
                store(means, sub * LANES, mean)
                store(lows, sub * LANES, low)
                store(plain_steps, sub * LANES, plain)
                widest, deepest = maximum(plain, widest), maximum(plain * -insets[0, 0] - low, deepest)
            per_scale = 1 / scale_limit if scale_limit else 0.0
            d = to_d(widest * (1 - (insets[0, 0] + insets[0, 1]) / top) * per_scale)
            dmin = to_d(deepest * per_scale)
            d = given_or(ds, block * stride + row, d)
            dmin = given_or(dmins, block * stride + row, dmin)
            aa = ab = bb = a_pull = b_pull = splat(0.0)
            first = block * sub_count
            for sub in range(sub_count):
                start, stop, at = sub * sub_length, (sub + 1) * sub_length, sub * LANES
                mean = load(means, at)
                extent = mean, load(lows, at), load(plain_steps, at)
                step, offset, code, variance, covariance = _search_sub_block(
                    tile, weights, start, stop, extent, (d, dmin), scale_limit, top, insets, is_wide, trials
                )
                store(steps, (first + sub) * stride + row, step)
                store(offsets, (first + sub) * stride + row, offset)
                a, b = step * reciprocal(d), offset * reciprocal(dmin)
                share, bias = sub_importance[first + sub], step * code - offset - mean
                aa = aa + a * a * (variance + code * code) * share
                ab = ab + a * b * code * share
                bb = bb + b * b * share
                a_pull = a_pull + a * (covariance - step * variance - bias * code) * share
                b_pull = b_pull + b * bias * share
            if scale_limit:
                new_d, new_dmin = _refit_d_and_dmin((aa, ab, bb, a_pull, b_pull), d, dmin)
                change_d(steps, ds, block, row, d, new_d)
                change_d(offsets, dmins, block, row, dmin, new_dmin)
