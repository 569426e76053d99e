"""The values that each block type can store, and the candidates that its scale search tries."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gguf.quants import IQ4_NL

from ggufkit.format.model import Floats, TensorType

HALF_MAX = 65504.0


@dataclass(frozen=True)
class Grid:
    """A weight is stored as step × level − offset, with one step and offset for each group.

    In a block of one group those are float16 values. In a block of several they are integer
    multiples, up to `scale_limit`, of the block's float16 units.
    """

    levels: Floats
    group_length: int
    group_count: int
    scale_limit: int
    candidates: Floats

    @property
    def has_offset(self) -> bool:
        return bool(self.levels[0] == 0)

    @cached_property
    def boundaries(self) -> Floats:
        """Midpoints of uneven levels. Empty for even ones, where plain rounding does."""
        even = (np.diff(self.levels) == 1).all()
        return np.empty(0, np.float32) if even else (self.levels[1:] + self.levels[:-1]) / np.float32(2)

    @property
    def reach(self) -> float:
        """The largest magnitude that can be stored with either sign."""
        return HALF_MAX * max(self.scale_limit, 1) * (1 if self.has_offset else -float(self.levels[0]))


def _grid(levels: Iterable[int], groups: tuple[int, int], scale_limit: int, candidates: object) -> Grid:
    return Grid(np.array(list(levels), np.float32), *groups, scale_limit, np.array(candidates, np.float32))


def _insets(low: float, high: float, count: int) -> list[tuple[float, float]]:
    """Candidates with an offset: how many steps inside a group's extremes its lowest and highest level lie."""
    choices = np.linspace(low, high, count)
    return [(bottom, top) for bottom in choices for top in choices]


def _peaks(usual: float, *spans: tuple[float, float, int]) -> list[float]:
    """Candidates without one: the level on which a group's largest weight falls. `usual` also sets the unit."""
    return [usual, *(level for span in spans for level in np.linspace(*span))]


GRIDS = {
    TensorType.Q4_1: _grid(range(16), (32, 1), 0, _insets(-0.3, 0.5, 3)),
    TensorType.Q5_1: _grid(range(32), (32, 1), 0, _insets(-0.3, 0.5, 3)),
    TensorType.Q2_K: _grid(range(4), (16, 16), 15, _insets(0, 0.5, 3)),
    TensorType.Q4_K: _grid(range(16), (32, 8), 63, _insets(-0.3, 0.5, 3)),
    TensorType.Q5_K: _grid(range(32), (32, 8), 63, _insets(-0.3, 0.5, 3)),
    TensorType.Q4_0: _grid(range(-8, 8), (32, 1), 0, _peaks(-8, (-9, -7, 6))),
    TensorType.Q5_0: _grid(range(-16, 16), (32, 1), 0, _peaks(-16, (-17, -14, 8))),
    TensorType.Q8_0: _grid(range(-127, 128), (32, 1), 0, _peaks(-127, (-126, -124, 3))),
    TensorType.Q3_K: _grid(range(-4, 4), (16, 16), 32, _peaks(-4, (-5, -3, 6))),
    TensorType.Q6_K: _grid(range(-32, 32), (16, 16), 128, _peaks(-31.5, (-32.5, -28, 10))),
    TensorType.IQ4_NL: _grid(IQ4_NL.kvalues, (32, 1), 0, _peaks(-127, (-140, -110, 4), (100, 125, 4))),
    TensorType.IQ4_XS: _grid(IQ4_NL.kvalues, (32, 8), 32, _peaks(-127, (-140, -110, 4), (100, 125, 4))),
}
