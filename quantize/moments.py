"""Sums of outer products over tokens."""

from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from ggufkit.format.model import Floats
from ggufkit.forward.cpu import compact_type, multiply

_TOKENS_AT_ONCE = 2048  # enough that the product takes far longer than adding it to the sum
_STRIP = 512


class Moments:
    """Σ a ⊗ b. Without b it is Σ a ⊗ a, of which only half is computed."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._waiting: list[list[Tensor]] = []
        self._sum = torch.empty(0)
        self._is_symmetric = False
        self.tokens = 0

    def add(self, *sides: Tensor) -> None:
        """Each side is [tokens, values]."""
        self._waiting.append([side.to(compact_type()) for side in sides])
        self.tokens += len(sides[0])
        if sum(len(waiting[0]) for waiting in self._waiting) >= min(_TOKENS_AT_ONCE, sides[-1].shape[1]):
            self._flush()

    def total(self) -> Floats:
        self._flush()
        for start in range(0, len(self._sum) * self._is_symmetric, _STRIP):
            self._sum[:start, start : start + _STRIP] = self._sum[start : start + _STRIP, :start].T
        return self._sum.numpy()

    def _flush(self) -> None:
        if not self._waiting:
            return
        sides = [torch.cat(side) for side in zip(*self._waiting, strict=True)]
        self._waiting, self._is_symmetric = [], len(sides) == 1
        left, right = sides[0], sides[-1]
        if not self._sum.numel():
            self._sum = torch.from_numpy(np.zeros((left.shape[1], right.shape[1]), np.float32))

        def add_strip(start: int) -> None:
            rows = slice(start, start + _STRIP)
            columns = slice(rows.stop if self._is_symmetric else None)
            with np.errstate(all="ignore"):
                self._sum[rows, columns] += multiply(left[:, rows].T, right[:, columns].T)

        list(self._pool.map(add_strip, reversed(range(0, left.shape[1], _STRIP))))
