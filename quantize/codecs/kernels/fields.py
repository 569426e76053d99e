"""Scales as a block stores them. They come as [block or sub-block, row], and go out with the row first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels import HALF_LEAST
from ggufkit.quantize.codecs.kernels.casts import BIAS
from ggufkit.quantize.codecs.kernels.tiles import reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import load, rint, store


@helper
def _put_rows(tile: NDArray[Any], first: int, rows: NDArray[Any]) -> None:
    for lane in range(min(LANES, len(rows) - first)):
        row = rows[first + lane]
        for column in range(len(row)):
            row[np.uintp(column)] = tile[np.uintp(column * LANES + lane)]


@kernel
def float16_bits(values: Floats, bits: NDArray[np.uint16]) -> None:
    """A float16 must hold each value exactly. NumPy's own cast is several times as slow."""
    flat = values.reshape(-1)
    halves, tile = np.empty(len(flat), np.uint16), np.empty(len(values) * LANES, np.uint16)
    for at in range(len(flat)):
        x = np.float32(flat[at])
        wide = x.view(np.int32)
        normal = np.int32(np.int32(wide & 0x7FFFFFFF) >> 13) - (BIAS << 10)
        subnormal = np.int32(np.float32(abs(x) * np.float32(1 / HALF_LEAST)))
        halves[at] = (normal if normal >= 0x400 else subnormal) | wide >> 16 & 0x8000
    for first in range(0, len(bits), LANES):
        for block in range(len(values)):
            for lane in range(LANES):
                tile[np.uintp(block * LANES + lane)] = halves[
                    np.uintp(block * values.shape[1] + first + lane)
                ]
        _put_rows(tile, first, bits)


@kernel
def integer_scales(values: Floats, ds: Floats, scales: NDArray[np.int8]) -> None:
    """The multiple that each sub-block's step or offset is of its block's d or dmin."""
    sub_count, stride = len(values) // len(ds), values.shape[1]
    floats, tile = np.empty(len(values) * LANES, np.float32), np.empty(len(values) * LANES, np.int8)
    for first in range(0, len(scales), LANES):
        for block in range(len(ds)):
            inverse = reciprocal(load(ds, block * stride + first))
            for sub in range(block * sub_count, (block + 1) * sub_count):
                store(floats, sub * LANES, rint(load(values, sub * stride + first) * inverse))
        for at in range(len(tile)):
            tile[at] = np.int32(floats[at])
        _put_rows(tile, first, scales)
