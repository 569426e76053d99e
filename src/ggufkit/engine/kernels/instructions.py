"""The vector instructions of the integer matmuls, which LLVM would not find from plain loops.

An int32 holds the int16 values of two neighbouring columns, or the int8 values of four.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ggufkit.simd import LANES
from ggufkit.simd.lanes import lanes_type, shuffled

_WIDTH = 8  # of an AVX2 register, in int32 or float32 values
_INT = ir.IntType(32)
_PAIRS, _SHORTS = ir.VectorType(_INT, _WIDTH), ir.VectorType(ir.IntType(16), 2 * _WIDTH)
_BYTES, _FLOATS = ir.VectorType(ir.IntType(8), 4 * _WIDTH), ir.VectorType(ir.FloatType(), _WIDTH)


def start_of(context: Any, builder: Any, signature: Any, values: Any, argument: int) -> Any:
    """The address in that argument, an array, of the flat position that the next one gives."""
    array = context.make_array(signature.args[argument])(context, builder, values[argument])
    return builder.gep(array.data, [values[argument + 1]])


def _at(builder: Any, start: Any, offset: Any, kind: Any) -> Any:
    offset = cgutils.intp_t(offset) if isinstance(offset, int) else offset
    return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())


def load_at(builder: Any, start: Any, offset: Any, kind: Any) -> Any:
    return builder.load(_at(builder, start, offset, kind), align=4, typ=kind)


def emit_prefetch(builder: Any, start: Any, offset: int, cache: int) -> None:
    """Into the L1 or the L2 cache. It does no harm beyond an array's end."""
    place = _at(builder, start, offset, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [place.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [place, _INT(0), _INT(4 - cache), _INT(1)])  # to read, the locality, and data


def _type_prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Starts to fetch what is at flat position `index` into the L2 cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_prefetch(builder, start_of(context, builder, signature, values, 0), 0, cache=2)

    return types.void(array, types.intp), generate


prefetch = intrinsic(_type_prefetch)


def _dot_pairs(context: Any, builder: Any, a: Any, b: Any, in_int8: bool) -> Any:
    """vpmaddwd, or vpmaddubsw, whose first side is unsigned.

    The second form is for a Numba that was told to compile for another processor.
    """
    narrow, wide, name = (_BYTES, _SHORTS, "pmadd.ub.sw") if in_int8 else (_SHORTS, _PAIRS, "pmadd.wd")
    a, b = builder.bitcast(a, narrow), builder.bitcast(b, narrow)
    if "+avx2" in context.codegen().magic_tuple()[-1]:
        kind = ir.FunctionType(wide, [narrow, narrow])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}"), [a, b]
        )
    both = ir.VectorType(wide.element, narrow.count)
    products = builder.mul((builder.zext if in_int8 else builder.sext)(a, both), builder.sext(b, both))
    return builder.add(*(shuffled(builder, products, products, range(n, narrow.count, 2)) for n in (0, 1)))


def dot_rows(rows: int, in_int8: bool) -> Any:
    """A function that gives the dot products of so many rows of one panel with all rows of another.

    In int8 each has two sums in int16, which begin at its start. They may wrap around on the way.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, starts = (
            start_of(context, builder, signature, values, argument) for argument in (0, 2, 4)
        )
        first = [load_at(builder, starts, at, _SHORTS) if in_int8 else _PAIRS(None) for at in (0, _WIDTH)]
        sums = [[cgutils.alloca_once_value(builder, start) for start in first] for _ in range(rows)]
        with cgutils.for_range(builder, values[6]) as loop:
            offset = builder.mul(loop.index, cgutils.intp_t(LANES))
            ours, theirs = builder.gep(left, [offset]), builder.gep(right, [offset])
            halves = [load_at(builder, theirs, at, _PAIRS) for at in (0, _WIDTH)]
            for row in range(rows):
                word = builder.insert_element(
                    _PAIRS(ir.Undefined), load_at(builder, ours, row, _INT), _INT(0)
                )
                word = shuffled(builder, word, word, [0] * _WIDTH)
                for total, half in zip(sums[row], halves, strict=True):
                    product = _dot_pairs(context, builder, word, half, in_int8)
                    builder.store(builder.add(builder.load(total), product), total)

        def finished(total: Any) -> Any:
            total = builder.load(total)
            if in_int8:
                total = _dot_pairs(context, builder, total, _SHORTS([1] * _SHORTS.count), False)
            return builder.sitofp(total, _FLOATS)

        joined = [shuffled(builder, finished(low), finished(high), range(LANES)) for low, high in sums]
        return context.make_tuple(builder, signature.return_type, joined)

    def typer(
        typing: Any,
        left: Any,
        left_at: Any,
        right: Any,
        right_at: Any,
        starts: Any,
        start_at: Any,
        words: Any,
    ) -> Any:
        index = types.intp
        return types.UniTuple(lanes_type, rows)(left, index, right, index, starts, index, index), generate

    return intrinsic(typer)


def _type_store_pairs(typing: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Rounds two vectors, and puts pairs of their low 16 bits at flat position `index` of an int32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # Adding 1.5 × 2²³ leaves the nearest integer in the low bits, and unlike a cast is defined for NaN.
        integers = ir.VectorType(_INT, LANES)
        low, high = (
            builder.bitcast(builder.fadd(x, x.type([1.5 * 2**23] * LANES)), integers) for x in values[2:]
        )
        low, high = builder.and_(low, integers([0xFFFF] * LANES)), builder.shl(high, integers([16] * LANES))
        place = _at(builder, start_of(context, builder, signature, values, 0), 0, integers)
        builder.store(builder.or_(low, high), place, align=4)

    return types.void(array, types.intp, lanes_type, lanes_type), generate


store_pairs = intrinsic(_type_store_pairs)
