"""Transposing in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ggufkit.simd import LANES
from ggufkit.simd.lanes import address, shuffled

_FLOAT = ir.FloatType()
_FOUR, _EIGHT = ir.VectorType(_FLOAT, 4), ir.VectorType(_FLOAT, 8)
_INTERLEAVED = 0, 8, 1, 9, 4, 12, 5, 13  # as vunpcklps takes them from two registers


def _type_transpose(typing: Any, source: Any, index: Any, tile: Any, tile_index: Any, stride: Any) -> Any:
    """Copies 8 columns of 8 rows, which are `stride` apart, to 8 lanes of 8 vectors in the tile."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def at(start: Any, offset: int, kind: Any) -> Any:
            return builder.bitcast(builder.gep(start, [cgutils.intp_t(offset)]), kind.as_pointer())

        first, target = (
            address(context, builder, signature, values, _FLOAT, argument) for argument in (0, 2)
        )
        starts = [builder.gep(first, [builder.mul(values[4], cgutils.intp_t(row))]) for row in range(8)]
        for column in (0, 4):  # shuffles are fast within the halves of a register, so loads fill those
            parts = [builder.load(at(start, column, _FOUR), align=4, typ=_FOUR) for start in starts]
            rows = [shuffled(builder, parts[row], parts[row + 4], range(8)) for row in range(4)]
            for _ in range(2):
                rows = [
                    shuffled(builder, rows[row], rows[row + 2], (n + shift for n in _INTERLEAVED))
                    for row in (0, 1)
                    for shift in (0, 2)
                ]
            for offset, vector in enumerate(rows):
                builder.store(vector, at(target, (column + offset) * LANES, _EIGHT), align=4)

    return types.void(source, types.intp, tile, types.intp, types.intp), generate


transpose_8x8 = intrinsic(_type_transpose)
