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
    unrolled = 4 if in_int8 else 1  # a tile's words are a multiple of four, but int16 would get slower

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, starts = (start_of(context, builder, signature, values, at) for at in (0, 2, 4))
        words, step = values[6], builder.mul(values[7], cgutils.intp_t(LANES))
        first = [load_at(builder, starts, at, _WORDS) if in_int8 else _WORDS(None) for at in (0, step)]
        sums = [[cgutils.alloca_once_value(builder, start) for start in first] for _ in range(_ROWS)]

        def add_word(offset: Any) -> None:
            ours, theirs = builder.gep(left, [offset]), builder.gep(right, [offset])
            panels = [load_at(builder, theirs, at, _WORDS) for at in (0, builder.mul(step, words))]
            for row in range(_ROWS):
                word = builder.insert_element(_WORDS(None), load_at(builder, ours, row, _INT), _INT(0))
                word = shuffled(builder, word, word, [0] * LANES)
                for total, panel in zip(sums[row], panels, strict=True):
                    added = _add_products(context, builder, builder.load(total), word, panel, in_int8)
                    builder.store(added, total)

        with cgutils.for_range(builder, builder.udiv(words, cgutils.intp_t(unrolled))) as loop:
            offset = builder.mul(loop.index, cgutils.intp_t(unrolled * LANES))
            for index in range(unrolled):
                add_word(builder.add(offset, cgutils.intp_t(index * LANES)))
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


_Side = tuple[NDArray[np.int32], Floats, int]  # the values, their scales and a panel


@helper
def _add_rows(
    sums: tuple[Lanes, ...], row_scales: Floats, row: int, first: Lanes, second: Lanes, pair: Floats
) -> None:
    for index in range(_ROWS):
        at, scale = 2 * index * LANES, row_scales[np.uintp(row + index)]
        store(pair, at, sums[2 * index] * first * scale + load(pair, at))
        store(pair, at + LANES, sums[2 * index + 1] * second * scale + load(pair, at + LANES))


@helper
def _multiply_pair(ours: _Side, theirs: _Side, starts: NDArray[np.int32], step: int, pair: Floats) -> None:
    """A panel times two others. In the kernel itself, each tuple of arrays would count their references."""
    (left, left_scales, panel), (right, right_scales, other) = ours, theirs
    blocks, _, words, _ = left.shape
    size = words * LANES
    for at in range(0, len(pair), LANES):
        store(pair, at, splat(0.0))
    for block in range(blocks):
        a, b = panel * blocks + block, other * blocks + block
        for row in range(0, LANES, _ROWS):  # the second half finds its tiles in the L1 cache
            sides = left, a * size + row, right, b * size, starts, b * LANES, words, step
            sums = _dot_int8(*sides) if len(starts) else _dot_int16(*sides)
            scales = load(right_scales, b * LANES), load(right_scales, (b + step) * LANES)
            _add_rows(sums, left_scales, a * LANES + row, *scales, pair[2 * row * LANES :])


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
    memory = np.empty((2 * LANES + 1) * LANES, np.float32)
    pair = memory[-np.intp(memory.ctypes.data) // 4 % LANES :][: 2 * LANES * LANES]  # aligned to a cache line
    group = 2 * max(1, _CACHED_BYTES // (8 * words * LANES * blocks))
    for start in range(first, stop, group):
        for panel in range(panels):
            for other in range(start, min(start + group, stop), 2):
                is_pair = other + 1 < stop  # the last of an odd count is taken twice
                ours, theirs = (left, left_scales, panel), (right, right_scales, other)
                _multiply_pair(ours, theirs, starts, is_pair * blocks, pair)
                for row in range(LANES):
                    at = (panel * LANES + row) * out.shape[1] + other * LANES
                    store(out, at, load(pair, 2 * row * LANES))
                    store(out, at + is_pair * LANES, load(pair, (2 * row + 1) * LANES))
