"""Rounding to a table of 16 unevenly spaced levels."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ggufkit.simd import LANES
from ggufkit.simd.lanes import lanes_type, shuffled
from ggufkit.simd.registers import Vector, register_lanes

_INDEXES = ir.VectorType(ir.IntType(32), LANES)


def _by_bisection(builder: Any, x: Any, levels: Any, boundaries: Any) -> Any:
    """An AVX-512 register holds a whole table, and one instruction looks up in it."""
    signature = ir.FunctionType(x.type, [x.type, _INDEXES])
    look_up = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.permvar.sf.512")
    low, high = (Vector.load(builder, boundaries, start, 8).value for start in (0, 7))  # there are only 15
    table, index = shuffled(builder, low, high, [*range(8), *range(9, 16), 15]), _INDEXES(None)
    for step in (8, 4, 2, 1):
        middles = shuffled(builder, table, table, [(lane + step - 1) % LANES for lane in range(LANES)])
        is_above = builder.fcmp_ordered(">", x, builder.call(look_up, [middles, index]))
        index = builder.select(is_above, builder.or_(index, _INDEXES([step] * LANES)), index)
    return builder.call(look_up, [Vector.load(builder, levels, 0, LANES).value, index])


def _by_comparing_all(builder: Any, x: Any, levels: Any, boundaries: Any) -> Any:
    level = Vector.repeat(builder, levels, 0, LANES).value
    for index in range(15):
        is_above = builder.fcmp_ordered(">", x, Vector.repeat(builder, boundaries, index, LANES).value)
        level = builder.select(is_above, Vector.repeat(builder, levels, index + 1, LANES).value, level)
    return level


def _type_nearest_level(typing: Any, x: Any, levels: Any, boundaries: Any) -> Any:
    """The one of the `levels` whose span between `boundaries` holds x. Both are contiguous float32."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tables = (context.make_array(signature.args[n])(context, builder, values[n]).data for n in (1, 2))
        emit = _by_bisection if register_lanes(context) == LANES else _by_comparing_all
        return emit(builder, values[0], *tables)

    return lanes_type(x, levels, boundaries), generate


nearest_level = intrinsic(_type_nearest_level)
