"""Code that is generated for one codebook, and compares all its entries in integers.

A coarse pass in 16 bits gives the least cost, which is all that the search for a scale needs. A fine pass in
32 bits tells the entry too: its costs stand above tags, which add up to the entry's number.
"""

from collections.abc import Iterator
from functools import cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ggufkit.quantize.codecs.kernels import RUN
from ggufkit.simd import LANES
from ggufkit.simd.jit import callback
from ggufkit.simd.lanes import ROUNDER, address, align_stack, shuffled
from ggufkit.simd.min_plus import least_sum
from ggufkit.simd.registers import Vector, call_llvm, register_lanes

# Where each vector is in the memory that a pass is given. COST goes in as an upper bound, if there is one.
STEP, SHIFT, COST, NUMBER, WORKING_FLOATS = range(0, 5 * LANES, LANES)

_MOST_COST = 2**16 - 1
_RANGE = _MOST_COST - 2 * RUN  # leaves room for each place's rounding
_TAG_BITS = 13  # eight costs can be added above them
_TINY = 1e-30
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_PASS = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer()] * 3)


class _Problem(NamedTuple):
    levels: list[float]
    entries: list[str]  # the ranks of their levels. The first entry has only the lowest.
    step: Vector
    targets: list[Vector]
    roots: list[Vector]  # of the importances

    def errors(self, place: int, factor: Vector) -> Iterator[Vector]:
        target, step = self.targets[place] * factor, self.step * factor
        return (target - step * level for level in self.levels)

    def first_cost(self) -> Vector:
        errors = [(x - self.step * self.levels[0]) * root for x, root in zip(*self[3:], strict=True)]
        return reduce(add, (error * error for error in errors), self.step.like(_TINY))


def _integers(count: int, value: int | None = None) -> Any:
    kind = ir.VectorType(_INT, count)
    return kind if value is None else kind([value] * count)


def _rounded(cost: Vector) -> Any:
    """The cost is in the low 16 bits."""
    capped = (cost + ROUNDER).at_most(ROUNDER + _MOST_COST).value
    return cost.builder.bitcast(capped, _integers(capped.type.count))


def _as_floats(builder: Any, integers: Any) -> Vector:
    return Vector(builder, builder.sitofp(integers, ir.VectorType(_FLOAT, integers.type.count)))


def _coarse(builder: Any, problem: _Problem, memory: Any) -> None:
    half, unit = LANES // 2, problem.first_cost() * (1 / _RANGE)
    mask, shift, scale = _integers(half, _MOST_COST), _integers(half, 16), unit.like(1) / unit.apply("sqrt")

    def narrowed(error: Vector) -> Any:  # each word holds two lanes that are eight apart
        bits = _rounded(error * error)
        low, high = (shuffled(builder, bits, bits, range(first, first + half)) for first in (0, half))
        words = builder.or_(builder.and_(low, mask), builder.shl(high, shift))
        return builder.bitcast(words, ir.VectorType(ir.IntType(16), LANES))

    costs = [list(map(narrowed, problem.errors(at, root * scale))) for at, root in enumerate(problem.roots)]
    least = least_sum(problem.entries, costs, *(partial(call_llvm, builder, f) for f in ("uadd.sat", "umin")))
    words = builder.bitcast(least, _integers(half))
    lanes = shuffled(builder, builder.and_(words, mask), builder.lshr(words, shift), range(LANES))
    (_as_floats(builder, lanes) * unit).store(memory, COST)


def _fine(builder: Any, problem: _Problem, memory: Any) -> None:
    """Less what every entry must pay, and in a range that ends at the bound, no column drowns the others."""
    count, first = problem.step.value.type.count, problem.first_cost()
    squares = [[error * error for error in problem.errors(at, root)] for at, root in enumerate(problem.roots)]
    least = [reduce(Vector.at_most, each) for each in squares]
    floor, bound = reduce(add, least), Vector.load(builder, memory, COST, count).at_most(first)
    unit = ((bound - floor).at_least(0) + first * (RUN / _RANGE)) * (1 / _RANGE)
    scale, shift = unit.like(1) / unit.at_least(_TINY), _integers(count, _TAG_BITS)

    def tagged(place: int, rank: int) -> Any:
        excess = (squares[place][rank] - least[place]).at_least(0)  # a fused multiply-add could leave less
        cost = builder.shl(_rounded(excess * scale), shift)
        return builder.or_(cost, _integers(count, rank * len(problem.levels) ** (len(least) - 1 - place)))

    costs = [[tagged(place, rank) for rank in range(len(problem.levels))] for place in range(len(least))]
    found = least_sum(problem.entries, costs, builder.add, partial(call_llvm, builder, "umin"))
    (_as_floats(builder, builder.lshr(found, shift)) * unit + floor).store(memory, COST)
    _as_floats(builder, builder.and_(found, _integers(count, 2**_TAG_BITS - 1))).store(memory, NUMBER)


def _type_pass(typing: Any, targets: Any, roots: Any, memory: Any, codebook: Any, is_fine: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        levels, entries = (part.split() for part in codebook.literal_value.split(":"))
        count, places = register_lanes(context) if is_fine.literal_value else LANES, range(len(entries[0]))
        align_stack(builder.function)
        with cgutils.for_range_slice(builder, *map(cgutils.intp_t, (0, LANES, count))) as (lane, _):
            targets, memory = builder.gep(values[0], [lane]), builder.gep(values[2], [lane])
            step, shift = (Vector.load(builder, memory, at, count) for at in (STEP, SHIFT))
            shifted = [Vector.load(builder, targets, place * LANES, count) - shift for place in places]
            roots = [Vector.repeat(builder, values[1], place, count) for place in places]
            problem = _Problem(list(map(float, levels)), entries, step, shifted, roots)
            (_fine if is_fine.literal_value else _coarse)(builder, problem, memory)

    return types.void(targets, roots, memory, codebook, is_fine), generate


_pass = intrinsic(prefer_literal=True)(_type_pass)


@cache
def compiled_pass(codebook: str, is_fine: bool) -> Any:
    """`codebook` lists the levels, and after a colon the entries. Its `address` is for `run_pass`."""

    def compare(targets: Any, roots: Any, memory: Any) -> None:
        _pass(targets, roots, memory, codebook, is_fine)

    return callback(compare, types.void(*[types.CPointer(types.float32)] * 3), f"{codebook} {is_fine}")


def _type_run_pass(
    typing: Any, targets: Any, target_at: Any, roots: Any, root_at: Any, memory: Any, at: Any, function: Any
) -> Any:
    """Each of the three arrays is followed by a flat position in it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        starts = [address(context, builder, signature, values, _FLOAT, argument) for argument in (0, 2, 4)]
        builder.call(builder.inttoptr(values[6], _PASS.as_pointer()), starts)

    return types.void(targets, types.intp, roots, types.intp, memory, types.intp, types.uintp), generate


run_pass = intrinsic(_type_run_pass)
