"""Matrices in main memory, where the codecs round, with copies on a GPU for the large products."""

import threading

import torch
from torch import Tensor

from ggufkit.engine.device import CPU, Device, Resident
from ggufkit.format.model import Floats

_HESSIAN_COPIES = 3  # while it is factorised
_SHARE_OF_VRAM = 1 / 8


def device_for(width: int, device: Device) -> Device:
    """Where a Hessian is factorised and used. Free memory does not decide, since the result depends on it."""
    return device if _HESSIAN_COPIES * 4 * width**2 <= _SHARE_OF_VRAM * device.memory else CPU


class Mirror:
    """Its copy stays on a GPU as Hessians do. Once it is offloaded, rows are uploaded for each product."""

    def __init__(self, values: Floats, device: Device) -> None:
        self.values, self.device = values, device
        self._copy: Tensor | None = None
        self._stale: list[slice] = []
        self._lock = threading.Lock()

    def changed(self, rows: slice) -> None:
        """Call it after writing to those of `values`."""
        if self._copy is not None:
            self._stale.append(rows)

    def offload(self) -> None:
        self._copy = None

    def on_device(self, *part: slice) -> Tensor:
        """Only within `retrying` or `concurrently`."""
        if not self.device.keeps(Resident.HESSIANS):
            return self.device.upload(torch.from_numpy(self.values[part[:1]]))[(slice(None), *part[1:])]
        with self._lock:
            if self._copy is None:
                self._copy, self._stale = self.device.upload(torch.from_numpy(self.values)), []
                self.device.holders[Resident.HESSIANS].add(self)
            for stale in self._stale:
                self._copy[stale].copy_(torch.from_numpy(self.values[stale]))
            self._stale = []
            return self._copy[part]

    def combined(self, factors: Floats, rows: slice = slice(None)) -> Floats:
        """factors · values[rows]"""
        if (device := self.device) is CPU:
            return factors @ self.values[rows]
        return device.concurrently(
            lambda: device.download(device.upload(torch.from_numpy(factors)) @ self.on_device(rows))
        )

    def times(self, other: "Mirror", rows: slice, columns: slice) -> Floats:
        """values[rows, columns] · other[columns]"""
        if self.device is CPU or columns.start == columns.stop:
            return self.values[rows, columns] @ other.values[columns]
        return self.device.concurrently(
            lambda: (self.on_device(rows, columns) @ other.on_device(columns)).cpu().numpy()
        )
