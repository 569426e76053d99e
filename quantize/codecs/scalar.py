"""The codec of the types that round each weight on its own: legacy quants, K-quants, IQ4 and MXFP4."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep, Weighting
from ggufkit.quantize.codecs.kernels import HALF_MAX
from ggufkit.quantize.codecs.layouts import Parts, ScalarFields
from ggufkit.quantize.codecs.wide_search import Attempt, refit_non_gaussian
from ggufkit.simd import LANES

# In place of a scale limit, for blocks without sub-blocks: the step is a float16, or a power of two.
FLOAT16, POWER_OF_TWO = 0, -1


def insets(first: float, low: float, high: float, count: int) -> Floats:
    """Candidates with an offset: how many steps inside a sub-block's extremes its end levels lie."""
    choices = np.linspace(low, high, count)
    return np.array([(first, first), *((bottom, top) for bottom in choices for top in choices)], np.float32)


def peaks(first: float, *spans: tuple[float, float, int]) -> Floats:
    """Candidates without an offset: the level on which a sub-block's largest weight falls."""
    return np.array([first, *(level for span in spans for level in np.linspace(*span))], np.float32)


class Scales(NamedTuple):
    """Values that can be stored exactly. Rows are padded to whole tiles."""

    steps: Floats  # [sub-block, row]: a multiple of d
    offsets: Floats  # [sub-block, row]: a multiple of dmin
    d: Floats  # [block, row]
    dmin: Floats  # [block, row]


@dataclass(eq=False)
class ScalarCodec(BlockCodec):
    """A weight is stored as step × level − offset, with one step and offset for each sub-block."""

    layout: Callable[[ScalarFields], Parts]
    levels: Floats
    candidates: Floats  # what the search for a sub-block's step and offset tries

    def __post_init__(self) -> None:
        self.has_offset = bool(self.levels[0] == 0)
        largest_level = 1 if self.has_offset else -float(self.levels[0])
        self.max_magnitude = HALF_MAX * max(self.scale_limit, 1) * largest_level
        # The midpoints between uneven levels. Even levels need none, because plain rounding finds them.
        is_even = (np.diff(self.levels) == 1).all()
        self.boundaries = np.empty(0, np.float32) if is_even else (self.levels[1:] + self.levels[:-1]) / 2

    @cached_property
    def gptq_candidates(self) -> Floats:
        """A longer list, as [candidate, 1 or 2]."""
        if self.has_offset:
            top = len(self.levels) - 1
            return insets(0, -0.1 - top / 40, 0.7 + top / 60, 7)[1:]
        if self.scale_limit == POWER_OF_TWO:
            return self.candidates[:, None]
        spans = [(end * 0.76, end * (1.05 + 2 / len(self.levels)), 20) for end in self.levels[[0, -1]]]
        return peaks(0, *spans)[1:, None]

    @cached_property
    def wide_candidates(self) -> Floats:
        """For rows that are far from Gaussian, where the best end levels may be more than a step away."""
        if self.has_offset:
            more = [(below, above) for below in (-1, -0.4, 0, 0.4) for above in np.linspace(-1.2, 1, 12)]
            return np.array([self.candidates[0], *more], np.float32)
        ends = zip(self.levels[[0, -1]], 1.25 * np.diff(self.levels)[[0, -1]], strict=True)
        count = 81 if self.scale_limit == FLOAT16 else 21  # a float16 step is finer
        return peaks(self.candidates[0], *((end - margin, end + margin, count) for end, margin in ends))

    def fit(self, rows: Floats, importance: Floats | None) -> Blocks:
        weighting = self.weighting(importance, rows.shape[1])
        scales = self._search(rows, weighting)
        if self.scale_limit != POWER_OF_TWO:  # for which the usual search has tried all that could serve
            attempts = partial(self._attempts, weighting)
            refit_non_gaussian(rows, scales, attempts, weighting, self.sub_block_count)
        return ScalarBlocks(self, rows, scales)

    def _search(
        self, rows: Floats, weighting: Weighting, is_wide: bool = False, start: Sequence[np.ndarray] = ()
    ) -> Scales:
        """`start` may give d, and then dmin. Otherwise the first candidate sets them."""
        from ggufkit.quantize.codecs.kernels.affine import fit_affine  # imports Numba
        from ggufkit.quantize.codecs.kernels.symmetric import fit_symmetric

        candidates = self.wide_candidates if is_wide else self.candidates
        padded = len(rows) + -len(rows) % LANES
        steps, offsets = np.zeros((2, len(weighting.sub_blocks), padded), np.float32)
        d, dmin = np.zeros((2, len(steps) // self.sub_block_count, padded), np.float32)
        for array, values in zip((d, dmin), start, strict=False):
            array[:] = values
        given = rows, *weighting, self.sub_block_count, self.scale_limit
        if self.has_offset:
            fit_affine(*given, len(self.levels) - 1, candidates, is_wide, steps, offsets, d, dmin)
        else:
            fit_symmetric(*given, self.levels, self.boundaries, candidates, is_wide, steps, d)
        if self.scale_limit in (FLOAT16, POWER_OF_TWO):
            d, dmin = steps, offsets
        return Scales(steps, offsets, d, dmin)

    def _attempts(self, weighting: Weighting, rows: Floats) -> Iterator[Attempt]:
        for scales in self._wide_searches(rows, weighting):
            blocks = ScalarBlocks(self, rows, scales)
            blocks.round()
            yield scales, (blocks.values(len(rows)) - rows).T

    def _wide_searches(self, rows: Floats, weighting: Weighting) -> Iterator[Scales]:
        search, limit = partial(self._search, weighting=weighting, is_wide=True), self.scale_limit
        yield self._search(rows, weighting)
        yield search(rows)
        if limit == FLOAT16:
            return
        if self.has_offset:
            # With positive d and dmin, code 0 is at most zero, so positive weights waste the lower codes.
            yield Scales(*(-values for values in search(-rows)))
        # The rest start from the steps that the sub-blocks would take if each were a block of its own.
        free = replace(self, sub_block_count=1, scale_limit=FLOAT16)._search(rows, weighting, is_wide=True)
        steps = free.steps.reshape(-1, self.sub_block_count, free.steps.shape[1])
        largest = np.take_along_axis(steps, np.abs(steps).argmax(axis=1, keepdims=True), axis=1)[:, 0]
        if self.has_offset:
            deepest = free.offsets.reshape(steps.shape).max(axis=1).clip(min=0)
            for scale in (limit, limit - 1):
                yield search(rows, start=(largest / scale, deepest / scale))
            yield search(rows, start=(largest / limit,))
        else:
            for scale in (-limit, 1 - limit, limit - 1):
                yield search(rows, start=(largest / scale,))


@dataclass
class ScalarBlocks(Blocks):
    codec: ScalarCodec
    rows: Floats
    scales: Scales
    codes: Bytes = field(init=False)  # the index of each weight's level

    def round(self) -> None:
        self._round(self.rows)

    def _round(self, rows: Floats) -> None:
        from ggufkit.quantize.codecs.kernels.rounding import round_to_levels  # imports Numba

        codec, scales, self.codes = self.codec, self.scales, np.empty(rows.shape, np.uint8)
        round_to_levels(rows, scales.steps, scales.offsets, codec.levels, codec.boundaries, self.codes)

    def round_with_feedback(self, sweep: Sweep) -> None:
        from ggufkit.quantize.codecs.kernels.feedback import round_panel  # imports Numba

        codec, scales, length = self.codec, self.scales, self.codec.sub_block_length
        sub_blocks, costs = sweep.order[::length] // length, sweep.costs / sweep.costs.max()
        blocks = sub_blocks // codec.sub_block_count
        d, dmin = scales.d[blocks], scales.dmin[blocks]
        steps, offsets = scales.steps[sub_blocks], scales.offsets[sub_blocks]
        search = codec.levels, codec.boundaries, codec.gptq_candidates, codec.scale_limit
        for panel in sweep.panels:
            part, weights = (
                slice(panel.columns.start // length, panel.columns.stop // length),
                sweep.weights[panel.columns],
            )
            tried, errors = (steps[part].copy(), offsets[part].copy()), np.empty_like(weights)
            problem = weights, panel.targets, panel.feedback, costs[panel.columns]
            round_panel(*problem, *search, d[part], dmin[part], *tried, errors)
            is_better = sweep.settle(panel, errors)
            for kept, new in zip((steps, offsets), tried, strict=True):
                np.copyto(kept[part], new, where=is_better)
        scales.steps[sub_blocks], scales.offsets[sub_blocks] = steps, offsets
        # The kernel leaves errors, not codes. Weights less their errors are the values that it chose.
        values = (sweep.weights - sweep.errors)[np.argsort(sweep.order), : len(self.rows)]
        self._round(np.ascontiguousarray(values.T))

    def values(self, count: int) -> Floats:
        steps, offsets = (values.T[:count, :, None] for values in (self.scales.steps, self.scales.offsets))
        levels = self.codec.levels[self.codes[:count]]
        values = levels.reshape(count, steps.shape[1], self.codec.sub_block_length) * steps - offsets
        return np.asarray(values).reshape(levels.shape)

    def pack(self) -> Bytes:
        codec, (steps, offsets, d, dmin), row_count = self.codec, self.scales, len(self.rows)

        def halves(values: Floats) -> Bytes:
            return values[:, :row_count].T.astype(np.float16, order="C").reshape(-1, 1).view(np.uint8)

        def exponents(values: Floats) -> Bytes:
            return np.asarray((values[:, :row_count].T.reshape(-1, 1).view(np.uint32) >> 23) + 1, np.uint8)

        def multiples(values: Floats, of: Floats) -> Bytes:
            ratios = values.reshape(len(of), codec.sub_block_count, -1) / np.where(of == 0, 1, of)[:, None]
            integers = np.rint(ratios).astype(np.int8).transpose(2, 0, 1)[:row_count]
            return np.asarray(integers).reshape(-1, codec.sub_block_count).view(np.uint8)

        fields = ScalarFields(
            codes=self.codes.reshape(-1, codec.sub_block_length * codec.sub_block_count),
            d=exponents(d) if codec.scale_limit == POWER_OF_TWO else halves(d),
            dmin=halves(dmin),
            scales=multiples(steps, of=d),
            mins=multiples(offsets, of=dmin),
        )
        return np.concatenate(codec.layout(fields), axis=1).reshape(row_count, -1)
