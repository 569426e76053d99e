"""The product of two matrices of integer panels with AVX-512 VNNI, which sums in int32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import emit_prefetch, load_at, prefetch
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import load, shuffled, splat, store
from ggufkit.simd.memory import aligned
from ggufkit.simd.registers import Vector

# Rows of the left side, against panels of the right. Loads limit the speed, so the sums fill the registers.
_ROWS, _PANELS = 8, 3
_CACHED_BYTES = 400 << 10  # of the right side's panels, which stay in the L2 cache while the left's pass
_NEAR, _FAR = 8 * LANES, 128 * LANES  # words ahead that are fetched into the L1 and the L2 cache
_INT = ir.IntType(32)
_WORDS, _FLOATS = ir.VectorType(_INT, LANES), ir.VectorType(ir.FloatType(), LANES)


def _add_products(context: Any, builder: Any, total: Any, a: Any, b: Any, in_int8: bool) -> Any:
    """vpdpwssd, or vpdpbusd, whose first side is unsigned.

    The second form is for a Numba that was told to compile for another processor.
    """
    if "+avx512vnni" in context.codegen().magic_tuple()[-1]:
        name = f"llvm.x86.avx512.{'vpdpbusd' if in_int8 else 'vpdpwssd'}.512"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORDS, [_WORDS] * 3), name)
        return builder.call(function, [total, a, b])
    each = 4 if in_int8 else 2
    narrow, wide = (ir.VectorType(ir.IntType(bits), each * LANES) for bits in (32 // each, 32))
    a, b = builder.bitcast(a, narrow), builder.bitcast(b, narrow)
    products = builder.mul((builder.zext if in_int8 else builder.sext)(a, wide), builder.sext(b, wide))
    for first in range(each):
        total = builder.add(total, shuffled(builder, products, products, range(first, wide.count, each)))
    return total


def _dot_rows(
    context: Any, builder: Any, left: Any, rights: list[Any], starts: list[Any], words: Any, in_int8: bool
) -> list[list[Any]]:
    """Emits the sums [row][panel] over one tile of each side."""
    sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in range(_ROWS)]
    unrolled = 2 if in_int8 else 1  # or else LLVM splits each vpdpwssd into two instructions
    with cgutils.for_range(builder, builder.udiv(words, cgutils.intp_t(unrolled))) as loop:
        offset = builder.mul(loop.index, cgutils.intp_t(unrolled * LANES))
        ours, *theirs = (builder.gep(side, [offset]) for side in (left, *rights))
        emit_prefetch(builder, ours, _FAR, cache=2)
        for at in range(0, unrolled * LANES, LANES):
            for side in (ours, *theirs):
                emit_prefetch(builder, side, at + _NEAR, cache=1)
            panels = [load_at(builder, side, at, _WORDS) for side in theirs]
            for row in range(_ROWS):
                word = builder.insert_element(_WORDS(None), load_at(builder, ours, at + row, _INT), _INT(0))
                word = shuffled(builder, word, word, [0] * LANES)
                for total, panel in zip(sums[row], panels, strict=True):
                    added = _add_products(context, builder, builder.load(total), word, panel, in_int8)
                    builder.store(added, total)
    return [[builder.load(total) for total in row] for row in sums]


def _add_rows(in_int8: bool) -> Any:
    """A function that adds to `sums` the scaled products of some rows of a tile with several other tiles."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        left, left_scales, right, right_scales, starts, sums = (
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args[:6], values, strict=False)
        )
        (words, row, tile), others = values[6:9], cgutils.unpack_tuple(builder, values[9])

        def at(start: Any, index: Any, size: Any = 1) -> Any:
            size = cgutils.intp_t(size) if isinstance(size, int) else size
            return builder.gep(start, [builder.mul(builder.mul(index, size), cgutils.intp_t(LANES))])

        first = [load_at(builder, at(starts, n), 0, _WORDS) if in_int8 else _WORDS(None) for n in others]
        ours, theirs = builder.gep(at(left, tile, words), [row]), [at(right, n, words) for n in others]
        products = _dot_rows(context, builder, ours, theirs, first, words, in_int8)
        scales = [Vector.load(builder, at(right_scales, n), 0, LANES) for n in others]
        row_scales, sums = builder.gep(at(left_scales, tile), [row]), at(sums, row, _PANELS)
        for index, panel in np.ndindex(_ROWS, _PANELS):
            product = Vector(builder, builder.sitofp(products[index][panel], _FLOATS)) * scales[panel]
            product *= Vector.repeat(builder, row_scales, index, LANES)
            place = (index * _PANELS + panel) * LANES
            (product + Vector.load(builder, sums, place, LANES)).store(sums, place)

    def typer(
        typing: Any,
        left: Any,
        left_scales: Any,
        right: Any,
        right_scales: Any,
        starts: Any,
        sums: Any,
        words: Any,
        row: Any,
        tile: Any,
        others: Any,
    ) -> Any:
        arrays, index = (left, left_scales, right, right_scales, starts, sums), types.intp
        return types.void(*arrays, index, index, index, types.UniTuple(index, _PANELS)), generate

    return intrinsic(typer)


_add_int16, _add_int8 = _add_rows(False), _add_rows(True)


@helper
def _multiply_panel(
    left: NDArray[np.int32],
    left_scales: Floats,
    right: NDArray[np.int32],
    right_scales: Floats,
    starts: NDArray[np.int32],
    sums: Floats,
    panel: int,
    others: tuple[int, int, int],
) -> None:
    """In the kernel itself, a tuple of arrays would count their references."""
    (blocks, _, words, _), arrays = left.shape, (left, left_scales, right, right_scales, starts, sums)
    for at in range(0, len(sums), LANES):
        store(sums, at, splat(0.0))
    for block in range(blocks):
        tiles = others[0] * blocks + block, others[1] * blocks + block, others[2] * blocks + block
        for row in range(0, LANES, _ROWS):  # the second half finds its tiles in the L1 cache
            if len(starts):
                _add_int8(*arrays, words, row, panel * blocks + block, tiles)
            else:
                _add_int16(*arrays, words, row, panel * blocks + block, tiles)


@kernel
def multiply(
    left: NDArray[np.int32],
    left_scales: Floats,
    right: NDArray[np.int32],
    right_scales: Floats,
    starts: NDArray[np.int32],
    first: int,
    stop: int,
    out: Floats,
) -> None:
    """Fills the columns of `out` that the right side's panels from `first` to `stop` give."""
    blocks, panels, words, _ = left.shape
    sums = aligned(_PANELS * LANES * LANES)
    group = _PANELS * max(1, _CACHED_BYTES // (4 * _PANELS * words * LANES * blocks))
    for start in range(first, stop, group):
        for panel in range(panels):
            corner = panel * LANES * out.shape[1]
            for other in range(start, min(start + group, stop), _PANELS):
                others = other, min(other + 1, stop - 1), min(other + 2, stop - 1)  # the last may be repeated
                for row in range(LANES):
                    for each in others:
                        prefetch(out, corner + row * out.shape[1] + each * LANES)
                _multiply_panel(left, left_scales, right, right_scales, starts, sums, panel, others)
                for row in range(LANES):
                    for index, each in enumerate(others):
                        place = corner + row * out.shape[1] + each * LANES
                        store(out, place, load(sums, (row * _PANELS + index) * LANES))
