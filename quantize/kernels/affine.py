"""The scale search for types that store a weight as step × code − offset."""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.kernels.jit import helper, kernel
from ggufkit.quantize.kernels.lanes import (
    LANES,
    Lanes,
    floor,
    load,
    maximum,
    minimum,
    rint,
    splat,
    store,
    where,
)
from ggufkit.quantize.kernels.tiles import clamp, load_tile, reciprocal, to_half, to_unit


@helper
def _centre(tile: Floats, importance: Floats, start: int, stop: int) -> tuple[Lanes, Lanes, Lanes]:
    """Subtract a group's weighted mean in place. Gives that mean, and the extremes before."""
    mean, low, high = splat(0.0), splat(np.inf), splat(-np.inf)
    for column in range(start, stop):
        x = load(tile, column * LANES)
        mean, low, high = mean + x * importance[np.uintp(column)], minimum(x, low), maximum(x, high)
    for column in range(start, stop):
        store(tile, column * LANES, load(tile, column * LANES) - mean)
    return mean, low, high


@helper
def _moments(
    tile: Floats, importance: Floats, start: int, stop: int, step: Lanes, reach: Lanes, top: int
) -> tuple[Lanes, Lanes, Lanes]:
    """Round a centred group whose code 0 lies `reach` below its mean.

    Gives the codes' weighted mean, their variance, and their covariance with the weights. Codes are
    summed relative to the mean's own, or one very important column would drown the rest in float32.
    """
    inverse = reciprocal(step)
    middle = clamp(rint(reach * inverse), 0.0, top)
    shift, low, high = reach * inverse - middle, 0.0 - middle, top - middle
    q1, qq, qx = splat(0.0), splat(0.0), splat(0.0)
    for column in range(start, stop):
        x = load(tile, column * LANES)
        q = clamp(rint(x * inverse + shift), low, high)
        wq = q * importance[np.uintp(column)]
        q1, qq, qx = q1 + wq, qq + wq * q, qx + wq * x
    return q1 + middle, qq - q1 * q1, qx


@helper
def _error(step: Lanes, reach: Lanes, mean_code: Lanes, variance: Lanes, covariance: Lanes) -> Lanes:
    """The weighted squared error of those codes under any step and reach, less a constant."""
    bias = step * mean_code - reach
    return step * (step * variance - covariance - covariance) + bias * bias


@helper
def _storable(value: Lanes, unit: Lanes, scale_limit: int) -> Lanes:
    if scale_limit == 0:
        return to_half(value)
    return unit * clamp(rint(value * reciprocal(unit)), 0.0, scale_limit)


@kernel
def fit_affine(
    rows: Floats,
    importance: Floats,
    group_length: int,
    group_count: int,
    scale_limit: int,
    top: int,
    insets: Floats,
    polish: int,
    steps: Floats,
    offsets: Floats,
    units: Floats,
    offset_units: Floats,
) -> None:
    length, stride = group_length * group_count, steps.shape[1]
    tile = np.empty(length * LANES, np.float32)
    means = np.empty(group_count * LANES, np.float32)
    mean_codes = np.empty(group_count * LANES, np.float32)
    least_offset = np.float32(0.0 if scale_limit else -np.inf)
    for row in range(0, len(rows), LANES):
        for block in range(rows.shape[1] // length):
            load_tile(rows, row, block * length, length, tile)
            weights = importance[block * length :]
            largest_step, largest_offset = splat(0.0), splat(0.0)
            for group in range(group_count):
                start, stop = group * group_length, (group + 1) * group_length
                mean, low, high = _centre(tile, weights, start, stop)
                low = minimum(low, -least_offset)
                plain = (high - low) * (1 / top)
                best_step, best_reach, best_code, best_error = plain, mean - low, splat(0.0), splat(np.inf)
                for index in range(len(insets) + polish):
                    step, reach = best_step, best_reach
                    if index < len(insets):
                        step = plain * (1 - (insets[index, 0] + insets[index, 1]) / top)
                        reach = mean - low - plain * insets[index, 0]
                    code, variance, covariance = _moments(tile, weights, start, stop, step, reach, top)
                    step = where(variance > 1e-12, maximum(covariance / variance, 0.0), step)
                    reach = maximum(step * code, mean + least_offset)
                    error = _error(step, reach, code, variance, covariance)
                    better = error < best_error
                    best_step, best_reach = where(better, step, best_step), where(better, reach, best_reach)
                    best_code, best_error = where(better, code, best_code), minimum(error, best_error)
                at = (block * group_count + group) * stride + row
                store(steps, at, best_step)
                store(offsets, at, best_reach - mean)
                store(means, group * LANES, mean)
                store(mean_codes, group * LANES, best_code)
                largest_step, largest_offset = (
                    maximum(best_step, largest_step),
                    maximum(best_reach - mean, largest_offset),
                )
            unit, offset_unit = (
                to_unit(largest_step / max(scale_limit, 1)),
                to_unit(largest_offset / max(scale_limit, 1)),
            )
            store(units, block * stride + row, unit)
            store(offset_units, block * stride + row, offset_unit)
            for group in range(group_count):
                start, stop = group * group_length, (group + 1) * group_length
                at = (block * group_count + group) * stride + row
                ideal_step, ideal_offset = load(steps, at), load(offsets, at)
                mean, ideal_code = load(means, group * LANES), load(mean_codes, group * LANES)
                best_step, best_offset, best_error = splat(0.0), splat(0.0), splat(np.inf)
                for corner in range(4 if scale_limit else 1):
                    step = _storable(
                        ideal_step + unit * ((corner >> 1) - 0.5 if scale_limit else 0), unit, scale_limit
                    )
                    offset = ideal_offset + (step - ideal_step) * ideal_code
                    offset = _storable(
                        offset + offset_unit * ((corner & 1) - 0.5 if scale_limit else 0),
                        offset_unit,
                        scale_limit,
                    )
                    code, variance, covariance = _moments(
                        tile, weights, start, stop, step, offset + mean, top
                    )
                    error = _error(step, offset + mean, code, variance, covariance)
                    step2 = _storable(
                        (covariance + code * (offset + mean)) * reciprocal(variance + code * code),
                        unit,
                        scale_limit,
                    )
                    offset2 = _storable(step2 * code - mean, offset_unit, scale_limit)
                    error2 = _error(step2, offset2 + mean, code, variance, covariance)
                    b = error2 < error
                    step, offset, error = (
                        where(b, step2, step),
                        where(b, offset2, offset),
                        minimum(error2, error),
                    )
                    better = error < best_error
                    best_step, best_offset = (
                        where(better, step, best_step),
                        where(better, offset, best_offset),
                    )
                    best_error = minimum(error, best_error)
                store(steps, at, best_step)
                store(offsets, at, best_offset)
