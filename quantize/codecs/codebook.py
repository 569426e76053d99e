"""The codec of IQ1, IQ2 and IQ3, which store each 4 or 8 weights as one entry of a fixed codebook."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep, by_column, by_row, nearest_half
from ggufkit.quantize.codecs.kernels import HALF_LEAST, HALF_MAX, RUN
from ggufkit.quantize.codecs.layouts import CodebookFields, Parts, side_by_side
from ggufkit.quantize.codecs.wide_search import Attempt, refit_non_gaussian
from ggufkit.simd import LANES

if TYPE_CHECKING:
    from ggufkit.quantize.codecs.kernels.codebook import Search

_SCALE_CHANGES = (0, -2, 2, -4, 4, -6, 6, -8, 8)  # what the search adds to a guessed scale
_GPTQ_SCALE_CHANGES, _GPTQ_SHORTLIST = (*_SCALE_CHANGES, 10), 6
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
    shortlist: int = 5  # how many scales get a search of the codebook, except in GPTQ

    run_length = RUN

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
        found = refit_non_gaussian(rows, (blocks.d, blocks.scales), attempts, weighting, self.sub_block_count)
        blocks.trusted[found] = 1
        return blocks

    def _guess(self, rows: Floats, importance: Floats | None) -> "CodebookBlocks":
        """Scales follow each sub-block's 4-norm, because large weights are at risk of being clipped."""
        weights, length, count = by_column(rows), self.sub_block_length, self.sub_block_count
        softened = None if importance is None else importance**_IMPORTANCE_POWER
        columns = self.weighting(softened, len(weights)).columns * (1 - _EVEN_PART) + _EVEN_PART / length
        norms = np.sqrt(np.sqrt(_sums(columns, weights, weights, length, are_squared=True)))
        steps = norms / np.float32(self.typical_level)
        largest = steps.reshape(-1, count, steps.shape[1]).max(axis=1)
        d = _to_half(largest * (_HEADROOM / self.scale_limit) + 0.5 * HALF_LEAST).repeat(count, axis=0)
        scales = 2 * np.floor(steps / (2 * d.clip(min=HALF_LEAST))) + 1
        codes = np.zeros((len(weights) // self.entries.shape[1], weights.shape[1]), np.float32)
        levels, trusted = np.empty_like(weights), np.zeros_like(weights[0])
        return CodebookBlocks(self, len(rows), importance, weights, d, scales, levels, codes, trusted)

    def _attempts(self, importance: Floats | None, rows: Floats) -> Iterator[Attempt]:
        # The last factor puts equal weights on the lowest level, where every codebook has an entry for them.
        for factor in (*_WIDE_FACTORS, self.typical_level / self.entries[self.entries > 0].min()):
            blocks = self._guess(rows, importance)
            blocks.d = _to_half(blocks.d * factor)
            blocks.round(is_wide=True)
            yield (blocks.d, blocks.scales), (blocks.values(len(rows)) - rows).T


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
    trusted: Floats  # [row]: 1 where the scales come from a wide search

    def round(self, is_wide: bool = False) -> None:
        from ggufkit.quantize.codecs.kernels.codebook import search_entries  # imports Numba

        codec, weights, scales, levels = self.codec, self.weights, self.scales, self.levels
        columns, sub_blocks = codec.weighting(self.importance, len(weights))
        search = _search(codec, _SCALE_CHANGES, None if is_wide else codec.shortlist)
        search_entries(
            search,
            weights,
            weights,
            np.empty((0, 0), np.float32),
            columns,
            self.trusted,
            self.d,
            scales,
            levels,
            self.codes,
        )
        # The least-squares d for the scales and entries that were chosen.
        length, count = codec.sub_block_length, codec.sub_block_count
        products = _sums(sub_blocks, scales, _sums(columns, levels, weights, length), count)
        squares = _sums(sub_blocks, np.square(scales), _sums(columns, levels, levels, length), count)
        self.d = _to_half(products / squares).repeat(count, axis=0)

    def round_with_feedback(self, sweep: Sweep) -> None:
        from ggufkit.quantize.codecs.kernels.codebook_feedback import round_span  # imports Numba

        codec, order = self.codec, sweep.order
        search = _search(codec, _GPTQ_SCALE_CHANGES, _GPTQ_SHORTLIST)
        length, entry_length = codec.sub_block_length, codec.entries.shape[1]
        costs = codec.weighting(sweep.problem.costs, len(order)).columns
        sub_blocks, entries = order[::length] // length, order[::entry_length] // entry_length
        d, found = self.d[sub_blocks], (self.scales[sub_blocks], self.levels[order], self.codes[entries])
        for span in sweep.spans:
            round_span(search, sweep.problem, span, costs, self.trusted, d, found)
        self.scales[sub_blocks], self.levels[order], self.codes[entries] = found

    def values(self, count: int) -> Floats:
        tiles = slice(count + -count % LANES)
        steps, levels = self.d[:, None, tiles] * self.scales[:, None, tiles], self.levels[:, tiles]
        values = levels.reshape(len(steps), self.codec.sub_block_length, steps.shape[2]) * steps
        return by_row(values.reshape(levels.shape), count)

    def rescale(self, gains: Floats) -> None:
        count = self.codec.sub_block_count
        self.d = _to_half(self.d[::count] * gains).repeat(count, axis=0)

    def pack(self) -> Bytes:
        codec, d, absent = self.codec, self.d[:: self.codec.sub_block_count], np.empty(0, np.uint16)

        def by_block(values: np.ndarray, dtype: type) -> np.ndarray:
            return (
                by_row(values, self.row_count).astype(dtype, order="C").reshape(self.row_count * len(d), -1)
            )

        signs, delta_signs = absent.view(np.uint8), absent
        if codec.signs is Signs.NONE:
            first_levels = self.levels[:: codec.entries.shape[1]]
            delta_signs = by_block(first_levels < np.rint(first_levels), np.uint16)
        else:
            runs = (self.levels < 0).view(np.uint8).reshape(-1, RUN, self.levels.shape[1])
            signs = by_block(
                reduce(np.add, (runs[:, place] * (1 << place) for place in range(RUN))), np.uint8
            )
        halves, scales = by_block(d, np.float16).view(np.uint16), by_block(self.scales, np.uint8) >> 1
        fields = CodebookFields(by_block(self.codes, np.uint16), halves, scales, signs, delta_signs)
        return side_by_side(codec.layout(fields)).reshape(self.row_count, -1)


@cache
def _search(codec: CodebookCodec, scale_changes: tuple[int, ...], trials: int | None) -> "Search":
    """Without `trials` it tries every candidate."""
    from ggufkit.quantize.codecs.kernels.codebook import Search  # imports Numba
    from ggufkit.quantize.codecs.kernels.nearest_entry import index_entries

    return Search(
        index_entries(codec.entries),
        codec.signs is not Signs.NONE,
        codec.signs is Signs.EVEN,
        np.array(codec.deltas, np.float32),
        codec.scale_limit,
        np.array(scale_changes, np.float32),
        trials or len(scale_changes) * len(codec.deltas),
    )


def _sums(importance: Floats, a: Floats, b: Floats, length: int, are_squared: bool = False) -> Floats:
    """Weighted sums of the products, or of their squares, over each `length` rows of `a` and `b`."""
    from ggufkit.quantize.codecs.kernels.codebook import sum_products  # imports Numba

    sums = np.zeros((len(a) // length, a.shape[1]), np.float32)
    sum_products(importance, a, b, are_squared, sums)
    return sums


def _to_half(d: Floats) -> Floats:
    return nearest_half(d.clip(min=0))
