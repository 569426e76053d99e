"""The product of two matrices of integer panels with AVX-512 VNNI, which sums in int32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ggufkit.engine.kernels.instructions import load_at, start_of
from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, lanes_type, load, shuffled, splat, store

_ROWS = 8  # of the left side, against two panels of the right: sixteen sums hide an instruction's latency
_CACHED_BYTES = 512 << 10  # of the right side's panels, which stay in the L2 cache while the left's pass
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


def _dot_rows(in_int8: bool) -> Any:
    """A function that gives the dot products of eight rows with two panels, the second `step` tiles on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, starts = (start_of(context, builder, signature, values, at) for at in (0, 2, 4))
        words, step = values[6], builder.mul(values[7], cgutils.intp_t(LANES))
        first = [load_at(builder, starts, at, _WORDS) if in_int8 else _WORDS(None) for at in (0, step)]
        sums = [[cgutils.alloca_once_value(builder, start) for start in first] for _ in range(_ROWS)]
        with cgutils.for_range(builder, words) as loop:
            offset = builder.mul(loop.index, cgutils.intp_t(LANES))
            ours, theirs = builder.gep(left, [offset]), builder.gep(right, [offset])
            panels = [load_at(builder, theirs, at, _WORDS) for at in (0, builder.mul(step, words))]
            for row in range(_ROWS):
                word = builder.insert_element(_WORDS(None), load_at(builder, ours, row, _INT), _INT(0))
                word = shuffled(builder, word, word, [0] * LANES)
                for total, panel in zip(sums[row], panels, strict=True):
                    added = _add_products(context, builder, builder.load(total), word, panel, in_int8)
                    builder.store(added, total)
        floats = [builder.sitofp(builder.load(total), _FLOATS) for pair in sums for total in pair]
        return context.make_tuple(builder, signature.return_type, floats)

    def typer(
        typing: Any, left: Any, a: Any, right: Any, b: Any, starts: Any, c: Any, words: Any, step: Any
    ) -> Any:
        index = types.intp
        result = types.UniTuple(lanes_type, 2 * _ROWS)
        return result(left, index, right, index, starts, index, index, index), generate

    return intrinsic(typer)


_dot_int16, _dot_int8 = _dot_rows(False), _dot_rows(True)


@helper
def _add_block(
    sums: tuple[Lanes, ...], row_scales: Floats, row: int, first: Lanes, second: Lanes, tile: Floats
) -> None:
    for index in range(_ROWS):
        at, scale = 2 * index * LANES, row_scales[np.uintp(row + index)]
        store(tile, at, sums[2 * index] * first * scale + load(tile, at))
        store(tile, at + LANES, sums[2 * index + 1] * second * scale + load(tile, at + LANES))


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
    size, width = words * LANES, out.shape[1]
    tile = np.empty(2 * _ROWS * LANES, np.float32)
    group = 2 * max(1, _CACHED_BYTES // (8 * size * blocks))
    for start in range(first, stop, group):
        for panel in range(panels):
            for other in range(start, min(start + group, stop), 2):
                is_pair = other + 1 < stop  # the last of an odd count is taken twice
                step = is_pair * blocks
                for row in range(0, LANES, _ROWS):
                    for at in range(0, len(tile), LANES):
                        store(tile, at, splat(0.0))
                    for block in range(blocks):
                        ours, theirs = panel * blocks + block, other * blocks + block
                        sides = left, ours * size + row, right, theirs * size, starts, theirs * LANES
                        sums = (
                            _dot_int8(*sides, words, step) if len(starts) else _dot_int16(*sides, words, step)
                        )
                        scales = (
                            load(right_scales, theirs * LANES),
                            load(right_scales, (theirs + step) * LANES),
                        )
                        _add_block(sums, left_scales, ours * LANES + row, *scales, tile)
                    for index in range(_ROWS):
                        at = (panel * LANES + row + index) * width + other * LANES
                        store(out, at, load(tile, 2 * index * LANES))
                        store(out, at + is_pair * LANES, load(tile, (2 * index + 1) * LANES))
