"""Matmuls in int16 or int8, of which a CPU does two or four times as many products at once as of float32.

Each row has a scale for each block of columns. A block's products are summed exactly, in integers, and the
blocks in float32 and in order. So a row's result depends neither on other rows nor on the threads.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufkit.engine import processor
from ggufkit.format.model import Floats
from ggufkit.simd import LANES

_LONGEST_BLOCK = 256  # a panel's block from each side then fits in the L1 cache
_CACHE_LINE = 64
_PIECE_WEIGHTS = 1 << 19
_LEAST_SHARE = 1 << 24  # products that are worth waking a thread for


@dataclass(frozen=True)
class IntegerMatrix:
    """In panels of 16 rows, in the order that the kernel reads them. It can be either side of a matmul."""

    shape: tuple[int, int]
    dtype: torch.dtype
    # [blocks, panels, words of two or four columns, rows of a panel]. For VNNI a panel's blocks lie together.
    values: NDArray[np.int32]
    scales: Floats  # [blocks × panels × rows of a panel]
    starts: NDArray[np.int32]  # in int8, the same: what cancels the offset that makes the other side unsigned

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype) -> Self:
        """A transposed view or a slice is read in place."""
        packed = cls._empty(matrix.shape[0], matrix.shape[1], dtype)
        packed._fill(matrix, 0, 0)
        return packed

    @classmethod
    def read(
        cls, shape: tuple[int, int], rows: Callable[[int, int], Tensor], dtype: torch.dtype, transposed: bool
    ) -> Self:
        """From `rows(start, stop)` of a matrix of that shape, which is never whole in float32."""
        packed = cls._empty(*(shape[::-1] if transposed else shape), dtype)
        unit = packed._block_length if transposed else LANES
        step = unit * max(1, _PIECE_WEIGHTS // (unit * shape[1]))
        for start in range(0, shape[0], step):
            piece = rows(start, min(start + step, shape[0]))
            if transposed:
                packed._fill(piece.T, 0, start // unit)
            else:
                packed._fill(piece, start // unit, 0)
        return packed

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.starts.nbytes

    def matmul(self, other: "IntegerMatrix") -> Tensor:
        """self · otherᵀ as float32. A NaN or an infinity makes NaN of all that its row is part of."""
        from ggufkit.engine.kernels import avx2, packing, vnni  # imports Numba

        assert self.dtype == other.dtype
        if self.shape[1] != other.shape[1]:
            raise ValueError(f"Rows of {self.shape[1]} and {other.shape[1]} values cannot be multiplied.")
        panels, left = other.values.shape[1], self.values
        multiply = vnni.multiply if processor.has_vnni() else avx2.multiply
        if self.dtype == torch.int8:
            offset = packing.LARGEST_FOR_VNNI if processor.has_vnni() else packing.LARGEST_INT8
            left = (left.view(np.uint8) + np.uint8(offset)).view(np.int32)
        out = aligned((left.shape[1] * LANES, panels * LANES), np.float32)

        def work(first: int, stop: int) -> None:
            multiply(left, self.scales, other.values, other.scales, other.starts, first, stop, out)

        _in_shares(work, panels, out.size * self.shape[1] // _LEAST_SHARE)
        return torch.from_numpy(out[: self.shape[0], : other.shape[0]]).contiguous()

    @classmethod
    def _empty(cls, rows: int, columns: int, dtype: torch.dtype) -> Self:
        blocks, panels = math.ceil(columns / _LONGEST_BLOCK), math.ceil(rows / LANES)
        words = math.ceil(columns / (blocks * LANES)) * LANES * dtype.itemsize // 4
        values, count = aligned((blocks, panels, words, LANES), np.int32), blocks * panels * LANES
        starts = np.empty(count * (dtype == torch.int8), np.int32)
        return cls((rows, columns), dtype, values, np.empty(count, np.float32), starts)

    @property
    def _block_length(self) -> int:
        return 4 * int(self.values.shape[2]) // self.dtype.itemsize

    def _fill(self, part: Tensor, panel: int, block: int) -> None:
        from ggufkit.engine.kernels.packing import pack  # imports Numba

        if not part.numel():
            return
        part = part.detach().float()
        part = part if 1 in part.stride() else part.contiguous()
        (rows, columns), (down, across) = part.shape, part.stride()
        flat = part.as_strided([(rows - 1) * down + (columns - 1) * across + 1], [1]).numpy()
        tile = aligned((self._block_length * LANES,), np.float32)
        arrays = self.values, self.scales, self.starts
        pack(flat, (rows, columns), (down, across), (panel, block), *arrays, tile, processor.has_vnni())


Matrix = Tensor | IntegerMatrix


def matmul(x: Tensor, weight: IntegerMatrix) -> Tensor:
    """x · weightᵀ as float32."""
    return IntegerMatrix.of(x, weight.dtype).matmul(weight)


def aligned(shape: tuple[int, ...], kind: type[np.int32 | np.float32]) -> NDArray[Any]:
    """A vector that straddles two cache lines takes two loads."""
    whole = np.empty(math.prod(shape) + _CACHE_LINE // 4, kind)
    start = -whole.ctypes.data % _CACHE_LINE // 4
    return whole[start : start + math.prod(shape)].reshape(shape)


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each has its own."""
    return ThreadPoolExecutor(os.cpu_count())


def _in_shares(work: Callable[[int, int], None], count: int, most_shares: int) -> None:
    """A worker has several of torch's threads when there are fewer batches than cores."""
    shares = max(1, min(torch.get_num_threads(), most_shares))
    edges = [count * share // shares for share in range(shares + 1)]
    others = [_helpers(os.getpid()).submit(work, *edges[share : share + 2]) for share in range(1, shares)]
    work(*edges[:2])
    for other in others:
        other.result()
