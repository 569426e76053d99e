"""Straight-line vector code, written as Python that runs while a kernel is compiled.

This is for the innermost loops. Where 16 lanes take two registers, LLVM keeps some running sums in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ggufkit.simd import LANES
from ggufkit.simd.lanes import address, shuffled

_FLOAT = ir.FloatType()
_MOST_SUMS = 3


def register_lanes(context: Any) -> int:
    """Arm's registers hold four floats, but it has enough of them to use two at a time."""
    return LANES if "+avx512f" in context.codegen().magic_tuple()[-1] else LANES // 2


@dataclass(frozen=True)
class Vector:
    """Floats in generated code. Each operation emits its instruction, and takes plain numbers too."""

    builder: Any
    value: Any

    @classmethod
    def load(cls, builder: Any, start: Any, offset: int, count: int) -> "Vector":
        kind = ir.VectorType(_FLOAT, count)
        return cls(builder, builder.load(_at(builder, start, offset, kind), align=4, typ=kind))

    @classmethod
    def repeat(cls, builder: Any, start: Any, offset: int, count: int) -> "Vector":
        single = cls.load(builder, start, offset, 1).value
        return cls(builder, shuffled(builder, single, single, [0] * count))

    def store(self, start: Any, offset: int) -> None:
        self.builder.store(self.value, _at(self.builder, start, offset, self.value.type), align=4)

    def like(self, other: "Vector | float") -> "Vector":
        kind = self.value.type
        return other if isinstance(other, Vector) else Vector(self.builder, kind([float(other)] * kind.count))

    def _binary(self, instruction: str, other: "Vector | float") -> "Vector":
        emit = getattr(self.builder, instruction)
        return Vector(self.builder, emit(self.value, self.like(other).value, flags=["contract"]))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._binary("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._binary("fsub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._binary("fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._binary("fdiv", other)

    def _chosen(self, sign: str, other: "Vector | float") -> "Vector":
        pair = self.value, self.like(other).value
        return Vector(self.builder, self.builder.select(self.builder.fcmp_ordered(sign, *pair), *pair))

    def at_most(self, other: "Vector | float") -> "Vector":
        """NaN gives the other, as it does in `at_least`."""
        return self._chosen("<", other)

    def at_least(self, other: "Vector | float") -> "Vector":
        return self._chosen(">", other)

    def apply(self, name: str) -> "Vector":
        """One of LLVM's functions, such as rint or sqrt."""
        return Vector(self.builder, call_llvm(self.builder, name, self.value))


def call_llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), vectors)


def _at(builder: Any, start: Any, offset: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(start, [cgutils.intp_t(offset)]), kind.as_pointer())


def column_sums(terms: Callable[..., Sequence[Vector]], given: int, size: int) -> Any:
    """A compiled function that sums `terms(column, importance, *vectors)` down a tile, for several trials.

    A trial is `size` floats: the `given` vectors, the sums, and any others. The function takes the tile, the
    importances and the trials, each followed by a flat position, then an even length and the trials' count.
    """

    def emit(builder: Any, width: int, tile: Any, weights: Any, trials: Any, length: Any, count: Any) -> None:
        with (
            _steps(builder, count, 1) as (trial, _),
            _steps(builder, cgutils.intp_t(LANES), width) as (lane, _),
        ):
            own = builder.gep(trials, [builder.add(builder.mul(trial, cgutils.intp_t(size)), lane)])
            vectors = [Vector.load(builder, own, index * LANES, width) for index in range(given)]
            zero = vectors[0].like(0).value
            # Even and odd columns have sums of their own, so that neither waits for the other.
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(_MOST_SUMS)] for _ in range(2)]
            with _steps(builder, length, 2) as (column, _):
                start = builder.gep(tile, [builder.add(builder.mul(column, cgutils.intp_t(LANES)), lane)])
                for odd, totals in enumerate(sums):
                    weight = Vector.repeat(builder, builder.gep(weights, [column]), odd, width)
                    added = terms(Vector.load(builder, start, odd * LANES, width), weight, *vectors)
                    for total, term in zip(totals, added, strict=False):
                        builder.store((term + Vector(builder, builder.load(total))).value, total)
            for index in range(len(added)):
                total = builder.fadd(*(builder.load(totals[index]) for totals in sums))
                Vector(builder, total).store(own, (given + index) * LANES)
        builder.ret_void()

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = [
            *(address(context, builder, signature, values, _FLOAT, at) for at in (0, 2, 4)),
            *values[6:],
        ]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        # A function of its own has all the registers to itself.
        function = ir.Function(builder.module, kind, builder.module.get_unique_name(terms.__name__))
        function.linkage = "internal"
        function.attributes.add("noinline")
        emit(ir.IRBuilder(function.append_basic_block()), register_lanes(context), *function.args)
        builder.call(function, arguments)

    def typer(
        typing: Any, tile: Any, a: Any, weights: Any, b: Any, trials: Any, c: Any, d: Any, e: Any
    ) -> Any:
        return types.void(tile, types.intp, weights, types.intp, trials, *[types.intp] * 3), generate

    return intrinsic(typer)


def _steps(builder: Any, stop: Any, step: int) -> Any:
    return cgutils.for_range_slice(builder, cgutils.intp_t(0), stop, cgutils.intp_t(step))
