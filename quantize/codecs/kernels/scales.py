"""Turning scales into values that a block can store."""

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels import HALF_LEAST, HALF_MAX
from ggufkit.quantize.codecs.kernels.tiles import clamp, reciprocal
from ggufkit.simd.jit import helper
from ggufkit.simd.lanes import (
    ROUNDER,
    Lanes,
    load,
    magnitude,
    maximum,
    power_of_two_below,
    rint,
    store,
    where,
)

_HALF_LEAST_NORMAL = 2.0**-14


@helper
def to_half(x: Lanes) -> Lanes:
    """The nearest finite float16."""
    x = clamp(x, -HALF_MAX, HALF_MAX)
    rounder = maximum(power_of_two_below(x), _HALF_LEAST_NORMAL) * (ROUNDER * 2.0**-10)
    return x + rounder - rounder


@helper
def to_d(x: Lanes) -> Lanes:
    """A float16 of about x, to be multiplied by a block's integer scales.

    The smallest float16 values are far apart, so there it rounds away from zero: the largest
    sub-block must still reach its weights.
    """
    padding = where(x < 0.0, -0.49 * HALF_LEAST, 0.49 * HALF_LEAST)
    return to_half(x + padding)


@helper
def given_or(ds: Floats, at: int, usual: Lanes) -> Lanes:
    given = load(ds, at)
    return where(magnitude(given) > 0.0, to_d(given), usual)


@helper
def change_d(values: Floats, ds: Floats, block: int, row: int, old: Lanes, new: Lanes) -> None:
    """Record a block's d or dmin, and move its sub-blocks' values to the same multiples of it."""
    sub_count, stride, inverse_old = len(values) // len(ds), values.shape[1], reciprocal(old)
    store(ds, block * stride + row, new)
    for sub in range(block * sub_count, (block + 1) * sub_count):
        at = sub * stride + row
        store(values, at, rint(load(values, at) * inverse_old) * new)


@helper
def storable(value: Lanes, d: Lanes, inverse_d: Lanes, low: int, high: int) -> Lanes:
    """A multiple of `d` up to `high`. If `high` is 0 it is any float16, and below that a power of two."""
    if high == 0:
        return to_half(value)
    if high < 0:
        return power_of_two_below(value * 2**0.5)
    return d * clamp(rint(value * inverse_d), low, high)
