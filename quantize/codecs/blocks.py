"""What the codecs of all block types share. They encode in three stages: fit the scales, round, pack.

A block has a float16 scale `d`. In a super-block of 256 weights, each sub-block also has an integer scale
that multiplies `d`. A block of 32 weights counts here as its own single sub-block.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.codec import Codec, QuantizedTensor
from ggufkit.quantize.codecs.kernels import HALF_MAX
from ggufkit.quantize.codecs.kernels.sweep import Problem, Span
from ggufkit.simd import LANES

# A column that calibration never excited may still matter on other text.
_LEAST_IMPORTANCE = 1e-6
USUAL_SUB_BLOCK = 32  # for predictions that are made before a type is chosen
_LONGEST_SHIFT = 0.5  # of the row that it is added to
_RESTORED_SHARE = 0.7  # of the norm that a block has lost. All of it suits some models, and half others
_MOST_GAIN = 1.15


class Weighting(NamedTuple):
    """Importances as the kernels take them, normalised so that their sums stay in range."""

    columns: Floats  # these sum to one in each sub-block
    sub_blocks: Floats  # and these in each block

    def within_blocks(self) -> Floats:
        """The columns' importances, summing to one in each block."""
        return self.columns * self.sub_blocks.repeat(len(self.columns) // len(self.sub_blocks))


class Panel(NamedTuple):
    """Some columns of a sweep, the targets to round them toward, and the feedback among them."""

    columns: slice
    targets: Floats
    feedback: Floats
    losses: Floats  # of each row, if the columns have been rounded before
    span: Span


class Sweep(NamedTuple):
    """GPTQ's pass over some rows, whose columns are in `order`.

    The codec must finish a span or `settle` a panel before it takes the next, which depends on its errors.
    """

    order: np.ndarray
    problem: Problem
    spans: Iterator[Span]

    def panels(self) -> Iterator[Panel]:
        from ggufkit.quantize.codecs.kernels.panels import aim  # imports Numba

        problem, length = self.problem, self.problem.feedback.shape[1]
        for span in self.spans:
            for stop in range(span.stop, span.start, -length):
                columns = slice(max(stop - length, span.start), stop)
                targets, losses = np.empty_like(problem.weights[columns]), np.empty_like(problem.weights[0])
                aim(problem, span, columns.start, targets, losses)
                yield Panel(columns, targets, problem.feedback[columns], losses, span)

    def settle(self, panel: Panel, errors: Floats) -> None:
        """Takes the panel's new errors, in the rows where they lower the loss."""
        from ggufkit.quantize.codecs.kernels.panels import settle  # imports Numba

        tried = np.ascontiguousarray(errors, np.float32)
        settle(self.problem, panel.span, panel.columns.start, panel.targets, tried, panel.losses)

    def values(self, count: int) -> Floats:
        """What the first `count` rows were rounded to, with the columns in their own order."""
        return by_row((self.problem.weights - self.problem.errors)[np.argsort(self.order)], count)


class Blocks(ABC):
    """Rows with fitted scales. Round them in one of the two ways, then pack them."""

    @abstractmethod
    def round(self) -> None:
        """Round to the nearest values that can be stored."""

    @abstractmethod
    def round_with_feedback(self, sweep: Sweep) -> None:
        """Each block keeps its `d`, and each sub-block takes the scale that suits its targets."""

    @abstractmethod
    def pack(self) -> Bytes:
        """The rows as the file stores them."""

    @abstractmethod
    def values(self, count: int) -> Floats:
        """What the first `count` rows are meant to decode to."""

    def rescale(self, gains: Floats) -> None:
        """Multiply each rounded block, [block, row]. Only a type that `restores_norms` needs it."""
        raise NotImplementedError


@dataclass(eq=False)
class BlockCodec(Codec, ABC):
    sub_block_length: int
    sub_block_count: int
    scale_limit: int  # the largest integer scale of a sub-block
    # Least squares shrink the weights, at two bits by several percent, which adds up over the layers.
    restores_norms: bool = field(default=False, kw_only=True)

    run_length: ClassVar[int] = 1  # how many neighbouring weights must be rounded together

    @abstractmethod
    def fit(self, rows: Floats, importance: Floats | None) -> Blocks:
        """Choose scales that minimise Σ importance × error², with one importance for each column.

        The rows are contiguous, and within `max_magnitude`.
        """

    def for_matrix(self, weights: Floats, importance: Floats | None) -> "BlockCodec":
        """With whatever several rows share fitted to them all, before GPTQ takes some `for_rows`."""
        return self

    def for_rows(self, places: slice | np.ndarray) -> "BlockCodec":
        return self

    def rounded(self, rows: Floats, importance: Floats | None) -> Blocks:
        """Without error feedback."""
        blocks = self.fit(rows, importance)
        blocks.round()
        if self.restores_norms:
            blocks.rescale(self._gains(rows, blocks.values(len(rows)), importance))
        return blocks

    def encode(self, rows: Floats, importance: Floats | None, sample_rows: int) -> QuantizedTensor:
        """The rows, with the intended values of the first `sample_rows`."""
        blocks = self.rounded(rows, importance)
        return QuantizedTensor(blocks.pack(), blocks.values(min(sample_rows, len(rows))))

    def _gains(self, rows: Floats, rounded: Floats, importance: Floats | None) -> Floats:
        from ggufkit.quantize.codecs.kernels.rounding import sum_squares  # imports Numba

        weights = self.weighting(importance, rows.shape[1]).within_blocks()
        block_count = len(weights) // (self.sub_block_length * self.sub_block_count)
        wanted, found = np.empty((2, len(rows), block_count), np.float32)
        sum_squares(rows, weights, wanted)
        sum_squares(np.ascontiguousarray(rounded), weights, found)
        with np.errstate(all="ignore"):
            gains = np.nan_to_num((wanted / found) ** (_RESTORED_SHARE / 2), nan=1)
        return by_column(gains.clip(1, _MOST_GAIN))

    def weighting(self, importance: Floats | None, row_length: int) -> Weighting:
        columns = np.ones(row_length) if importance is None else importance.astype(np.float64)
        return _weighting(columns.tobytes(), self.sub_block_length, self.sub_block_count)


@lru_cache(32)  # all jobs of a tensor ask for the same, or for those of its panels
def _weighting(importance: bytes, sub_block_length: int, sub_block_count: int) -> Weighting:
    columns = np.frombuffer(importance).reshape(-1, sub_block_length)
    sub_blocks = columns.sum(axis=1).reshape(-1, sub_block_count)
    return Weighting(_normalised(columns), _normalised(sub_blocks))


def _normalised(runs: np.ndarray) -> Floats:
    runs = np.maximum(runs, _LEAST_IMPORTANCE * runs.max(axis=1, keepdims=True).clip(min=1e-100))
    return np.asarray(runs / runs.sum(axis=1, keepdims=True), np.float32).reshape(-1)


def nearest_half(d: Floats) -> Floats:
    return d.clip(-HALF_MAX, HALF_MAX).astype(np.float16).astype(np.float32)


def shifted(weights: Floats, shift: Floats) -> Floats:
    """A correction is meant to be small. A dead or faint row that it would swamp stays as it is."""
    with np.errstate(all="ignore"):
        # Not `vecdot`, which holds Python's lock for a few hundred rows.
        shifts, sizes = (np.einsum("rc,rc->r", rows, rows) for rows in (shift, weights))
        is_small = shifts <= _LONGEST_SHIFT**2 * sizes
        result = np.add(weights, shift, dtype=weights.dtype, order="C")
    result[~is_small] = weights[~is_small]
    return np.asarray(result)


def rounding_loss(importance: np.ndarray) -> float:
    """What errors of one step cost, but for those that a sub-block's scale is chosen to avoid.

    The search puts a column that outweighs its neighbours on a level. The power is fitted to real matrices.
    """
    count = -(-len(importance) // USUAL_SUB_BLOCK)
    runs = np.resize(importance.astype(np.float64), (count, USUAL_SUB_BLOCK))
    return float((runs * (1 - runs / runs.sum(axis=1, keepdims=True)) ** 4).sum())


def by_column(rows: Floats) -> Floats:
    """The rows as [column, row]. The last is repeated to fill its tile."""
    from ggufkit.quantize.codecs.kernels.tiles import transpose  # imports Numba

    columns = np.empty((rows.shape[1], len(rows) + -len(rows) % LANES), np.float32)
    transpose(np.require(rows, np.float32, ("C", "W")), columns)
    return columns


def by_row(columns: Floats, count: int) -> Floats:
    """The first `count` rows of [column, row]."""
    return by_column(columns[:, : count + -count % LANES])[:count, : len(columns)]
