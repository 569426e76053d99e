"""The codec of IQ1, IQ2 and IQ3, which store each 4 or 8 weights as one entry of a fixed codebook."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep, by_column
from ggufkit.quantize.codecs.kernels import HALF_LEAST, HALF_MAX, RUN
from ggufkit.quantize.codecs.layouts import CodebookFields, Parts
from ggufkit.quantize.codecs.wide_search import Attempt, refit_non_gaussian

# What the search adds to a guessed scale. Trying all 16 scales would lower the error by a few percent more.
_SCALE_CHANGES = (0, -2, 2, -4, 4)
_GPTQ_SCALE_CHANGES = (*_SCALE_CHANGES, 6, -8, 10)
_WIDE_FACTORS = (1, 0.7, 1.25, 1.6)  # of the guessed d, for rows that are far from Gaussian
_HEADROOM = 1.2  # the largest sub-block may want more than its guess
# One important column should not set a guess alone, so importances take a power, and a part is spread evenly.
_IMPORTANCE_POWER, _EVEN_PART = 0.75, 0.1


class Signs(Enum):
    NONE = auto()  # the entries themselves are signed
    FREE = auto()
    EVEN = auto()  # seven of eight are stored, and the last makes the number of negative ones even


@dataclass(eq=False)
class CodebookCodec(BlockCodec):
    """A weight is stored as d × scale × sign × (level + delta), where the scale is odd.

    An entry gives the levels. A sub-block takes one row of `deltas`, and each entry one value of that row.
    """

    layout: Callable[[CodebookFields], Parts]
    decoder: Any  # the gguf package's class, whose `grid` is the codebook
    divisor: int  # of the levels in that grid
    signs: Signs
    typical_level: float  # where a sub-block's typical magnitude falls with the best scale, as measured
    deltas: tuple[tuple[float, ...], ...] = ((0,),)
    needs_imatrix: bool = True

    run_length = RUN
    weights_per_second = 2e7

    def __post_init__(self) -> None:
        self.max_magnitude = HALF_MAX * self.scale_limit * self.typical_level

    @cached_property
    def entries(self) -> Floats:
        """The levels, as [code, place]."""
        self.decoder.init_grid()
        return np.array(self.decoder.grid.reshape(self.decoder.grid_shape) / self.divisor, np.float32)

    def fit(self, rows: Floats, importance: Floats | None) -> Blocks:
        """The scales are only a guess, which rounding improves on."""
        blocks, weighting = self._guess(rows, importance), self.weighting(importance, rows.shape[1])
        attempts = partial(self._attempts, importance)
        refit_non_gaussian(rows, (blocks.d, blocks.scales), attempts, weighting, self.sub_block_count)
        return blocks

    def _guess(self, rows: Floats, importance: Floats | None) -> "CodebookBlocks":
        """Scales follow each sub-block's 4-norm, because large weights are at risk of being clipped."""
        weights, length, count = by_column(rows), self.sub_block_length, self.sub_block_count
        softened = None if importance is None else importance**_IMPORTANCE_POWER
        columns = self.weighting(softened, len(weights)).columns * (1 - _EVEN_PART) + _EVEN_PART / length
        steps = _sums(columns, np.square(np.square(weights)), length) ** 0.25 / np.float32(self.typical_level)
        largest = steps.reshape(-1, count, steps.shape[1]).max(axis=1)
        d = _to_half(largest * (_HEADROOM / self.scale_limit) + 0.5 * HALF_LEAST).repeat(count, axis=0)
        scales = 2 * np.floor(steps / (2 * d.clip(min=HALF_LEAST))) + 1
        codes = np.zeros((len(weights) // self.entries.shape[1], weights.shape[1]), np.float32)
        return CodebookBlocks(self, len(rows), importance, weights, d, scales, np.zeros_like(weights), codes)

    def _attempts(self, importance: Floats | None, rows: Floats) -> Iterator[Attempt]:
        # The last factor puts equal weights on the lowest level, where every codebook has an entry for them.
        for factor in (*_WIDE_FACTORS, self.typical_level / self.entries[self.entries > 0].min()):
            blocks = self._guess(rows, importance)
            blocks.d = _to_half(blocks.d * factor)
            blocks.round()
            yield (blocks.d, blocks.scales), blocks.values(blocks.weights.shape[1]).T - blocks.weights


@dataclass
class CodebookBlocks(Blocks):
    """Rows are padded to whole tiles."""

    codec: CodebookCodec
    row_count: int
    importance: Floats | None
    weights: Floats  # [column, row]
    d: Floats  # [sub-block, row]: the same throughout a block
    scales: Floats  # [sub-block, row]
    levels: Floats  # [column, row]: with their signs and deltas
    codes: Floats  # [entry, row]

    def round(self) -> None:
        codec, weights, scales, levels = self.codec, self.weights, self.scales, self.levels
        columns, sub_blocks = codec.weighting(self.importance, len(weights))
        search, no_feedback = _search(codec, _SCALE_CHANGES), np.empty((0, 0), np.float32)
        search(weights, weights, no_feedback, columns, self.d, scales, levels, self.codes)
        # The least-squares d for the scales and entries that were chosen.
        length, count = codec.sub_block_length, codec.sub_block_count
        products = _sums(sub_blocks, scales * _sums(columns, levels * weights, length), count)
        squares = _sums(sub_blocks, np.square(scales) * _sums(columns, np.square(levels), length), count)
        self.d = _to_half(products / squares).repeat(count, axis=0)

    def round_with_feedback(self, sweep: Sweep) -> None:
        codec, search = self.codec, _search(self.codec, _GPTQ_SCALE_CHANGES)
        length, entry_length = codec.sub_block_length, codec.entries.shape[1]
        costs = codec.weighting(sweep.costs, len(sweep.costs)).columns
        for panel in sweep.panels:
            columns, weights = sweep.order[panel.columns], sweep.weights[panel.columns]
            sub_blocks, entries = columns[::length] // length, columns[::entry_length] // entry_length
            kept = (self.scales, sub_blocks), (self.levels, columns), (self.codes, entries)
            d, (scales, levels, codes) = self.d[sub_blocks], (array[part] for array, part in kept)
            search(weights, panel.targets, panel.feedback, costs[panel.columns], d, scales, levels, codes)
            is_better = sweep.settle(panel, weights - levels * (d * scales).repeat(length, axis=0))
            for (array, part), new in zip(kept, (scales, levels, codes), strict=True):
                array[part] = np.where(is_better, new, array[part])

    def values(self, count: int) -> Floats:
        steps = (self.d[:, :count] * self.scales[:, :count]).repeat(self.codec.sub_block_length, axis=0)
        return np.asarray((self.levels[:, :count] * steps).T)

    def pack(self) -> Bytes:
        d, first_levels = self.d[:: self.codec.sub_block_count], self.levels[:: self.codec.entries.shape[1]]

        def by_block(values: np.ndarray, dtype: type) -> np.ndarray:
            by_row: np.ndarray = np.ascontiguousarray(values[:, : self.row_count].astype(dtype).T)
            return by_row.reshape(self.row_count * len(d), -1)

        fields = CodebookFields(
            d=by_block(d, np.float16).view(np.uint16),
            scales=by_block(self.scales, np.uint8) >> 1,
            codes=by_block(self.codes, np.uint16),
            signs=np.packbits(by_block(self.levels < 0, np.uint8), axis=1, bitorder="little"),
            delta_signs=by_block(first_levels < np.rint(first_levels), np.uint16),
        )
        parts = [part.view(np.uint8) for part in self.codec.layout(fields)]
        return np.concatenate(parts, axis=1).reshape(self.row_count, -1)


@cache
def _search(codec: CodebookCodec, scale_changes: tuple[int, ...]) -> Callable[..., None]:
    """The kernel `search_entries`, given its first argument."""
    from ggufkit.quantize.codecs.kernels.codebook import Search, search_entries  # imports Numba
    from ggufkit.quantize.codecs.kernels.nearest_entry import index_entries

    search = Search(
        index_entries(codec.entries),
        codec.signs is not Signs.NONE,
        codec.signs is Signs.EVEN,
        np.array(codec.deltas, np.float32),
        codec.scale_limit,
        np.array(scale_changes, np.float32),
    )
    return partial(search_entries, search)


def _sums(importance: Floats, values: Floats, length: int) -> Floats:
    """Weighted sums over each `length` rows of `values`."""
    runs = values.reshape(-1, length, values.shape[1])
    return np.asarray(np.einsum("gc,gcr->gr", importance.reshape(-1, length), runs))


def _to_half(d: Floats) -> Floats:
    return d.clip(0, HALF_MAX).astype(np.float16).astype(np.float32)
