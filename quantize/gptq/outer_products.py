"""Sums of outer products over tokens, which is what Hessians are."""

from concurrent.futures import Executor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.device import CPU, Device, Resident
from ggufkit.engine.low_precision import LowPrecision
from ggufkit.format.model import Floats

TOKENS_AT_ONCE = 2048  # enough that the matmul takes far longer than adding it to the sum


class OuterProducts:
    """Σ a ⊗ b, on a GPU while it fits. Without b it is Σ a ⊗ a, of which only half is computed."""

    def __init__(self, pool: Executor, device: Device = CPU) -> None:
        self._device = device
        self._pool = pool
        self._waiting: list[tuple[Tensor, ...]] = []
        self._sum = torch.empty(0)
        self._is_symmetric = False
        self.tokens = 0
        device.holders[Resident.HESSIANS].add(self)

    def add(self, *sides: Tensor) -> None:
        """Each side is [tokens, values]."""
        if not sides[0].is_cpu:  # offloading a slice would need a copy, just when there is no room for one
            sides = self._device.retrying(lambda: tuple(side.contiguous() for side in sides))
        self._waiting.append(sides)
        self.tokens += len(sides[0])
        if sum(len(waiting[0]) for waiting in self._waiting) >= min(TOKENS_AT_ONCE, 2 * sides[-1].shape[1]):
            self._flush()
        if not self._device.keeps(Resident.HESSIANS):
            self.offload()

    def total(self) -> Floats:
        self._flush()
        return self._device.retrying(self._whole)

    def _whole(self) -> Floats:
        total, side = self._sum, self._device.tile
        for start in range(0, len(total) * self._is_symmetric, side):
            total[:start, start : start + side] = total[start : start + side, :start].T
        return self._device.download(total)

    def offload(self) -> None:
        self._sum = self._sum.cpu()
        self._waiting = [tuple(side.cpu() for side in sides) for sides in self._waiting]

    def _zeros(self, *shape: int) -> Tensor:
        if self._device.keeps(Resident.HESSIANS):
            return torch.zeros(shape, device=self._device.place)
        return torch.from_numpy(np.zeros(shape, np.float32))  # whose pages are not touched yet

    def _strip(self, side: int, start: int) -> LowPrecision:
        device = self._device
        parts = [device.upload(sides[side][:, start : start + device.tile]) for sides in self._waiting]
        return LowPrecision.of(torch.cat(parts).T, device)

    def _flush(self) -> None:
        if not self._waiting:
            return
        device, tile, widths = self._device, self._device.tile, [side.shape[1] for side in self._waiting[0]]
        self._is_symmetric = len(widths) == 1
        if not self._sum.numel():
            self._sum = device.retrying(partial(self._zeros, widths[0], widths[-1]))
        strips = [
            list(device.map(self._pool, partial(self._strip, side), range(0, width, tile), width))
            for side, width in enumerate(widths)
        ]
        self._waiting = []

        def add_tile(place: tuple[int, ...]) -> None:
            row, column = place
            product = strips[0][row].matmul(strips[-1][column]).to(self._sum.device)
            self._sum[row * tile :][:tile, column * tile :][:, :tile].add_(product)

        places = np.ndindex(len(strips[0]), len(strips[-1]))
        needed = [place for place in places if place[0] >= place[1] or not self._is_symmetric]
        list(device.map(self._pool, add_tile, needed, len(needed)))
