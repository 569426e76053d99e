"""The codec of the types that round each weight on its own: legacy quants, K-quants, IQ4 and MXFP4."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep, Weighting, by_row, nearest_half
from ggufkit.quantize.codecs.kernels import HALF_MAX
from ggufkit.quantize.codecs.layouts import Parts, ScalarFields, side_by_side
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
        self, rows: Floats, weighting: Weighting, is_wide: bool = False, start: np.ndarray | None = None
    ) -> Scales:
        """`start` may give d and dmin, as [2, block, row]. Otherwise the first candidate sets them."""
        from ggufkit.quantize.codecs.kernels.affine import fit_affine  # imports Numba
        from ggufkit.quantize.codecs.kernels.symmetric import fit_symmetric

        candidates = self.wide_candidates if is_wide else self.candidates
        padded = len(rows) + -len(rows) % LANES
        steps, offsets = np.zeros((2, len(weighting.sub_blocks), padded), np.float32)
        d, dmin = np.zeros((2, len(steps) // self.sub_block_count, padded), np.float32)
        if start is not None:
            d[:, : len(rows)], dmin[:, : len(rows)] = start
        given = rows, *weighting, self.sub_block_count, self.scale_limit
        if self.has_offset:
            fit_affine(*given, len(self.levels) - 1, candidates, is_wide, steps, offsets, d, dmin)
        else:
            fit_symmetric(*given, self.levels, self.boundaries, candidates, is_wide, steps, d)
        if self.scale_limit in (FLOAT16, POWER_OF_TWO):
            d, dmin = steps, offsets
        return Scales(steps, offsets, d, dmin)

    def _attempts(self, weighting: Weighting, rows: Floats) -> Iterator[Attempt]:
        for scales in (self._search(rows, weighting), *self._wide_searches(rows, weighting)):
            blocks = ScalarBlocks(self, rows, scales)
            blocks.round()
            yield scales, (blocks.values(len(rows)) - rows).T

    def _wide_searches(self, rows: Floats, weighting: Weighting) -> Iterator[Scales]:
        """Such rows are few, so their searches share tiles."""
        starts, count = self._wide_starts(rows, weighting), len(rows)
        together = np.concatenate([rows * np.float32(sign) for sign, _ in starts])
        found = self._search(together, weighting, True, np.concatenate([each for _, each in starts], axis=2))
        lanes = np.minimum(np.arange(count + -count % LANES), count - 1)
        for index, (sign, _) in enumerate(starts):
            yield Scales(*(values.take(index * count + lanes, axis=1) * np.float32(sign) for values in found))

    def _wide_starts(self, rows: Floats, weighting: Weighting) -> list[tuple[int, np.ndarray]]:
        """Each search's sign for the rows, and its first d and dmin unless they are zero."""
        limit, usual = (
            self.scale_limit,
            np.zeros((2, len(weighting.sub_blocks) // self.sub_block_count, len(rows))),
        )
        if limit == FLOAT16:
            return [(1, usual)]
        # Some start from the steps that the sub-blocks would take if each were a block of its own.
        free = replace(self, sub_block_count=1, scale_limit=FLOAT16)._search(rows, weighting, is_wide=True)
        steps, offsets = (x[:, : len(rows)].reshape(-1, self.sub_block_count, len(rows)) for x in free[:2])
        largest = np.take_along_axis(steps, np.abs(steps).argmax(axis=1, keepdims=True), axis=1)[:, 0]
        both, alone = np.stack([largest, offsets.max(axis=1).clip(min=0)]), np.stack([largest, 0 * largest])
        if not self.has_offset:
            return [(1, usual), *((1, alone / scale) for scale in (-limit, 1 - limit, limit - 1))]
        # With positive d and dmin, code 0 is at most zero, so positive weights waste the lower codes.
        return [(1, usual), (-1, usual), (1, both / limit), (1, both / (limit - 1)), (1, alone / limit)]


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
        from ggufkit.quantize.codecs.kernels.feedback import round_span  # imports Numba

        codec, scales, length = self.codec, self.scales, self.codec.sub_block_length
        sub_blocks, costs = sweep.order[::length] // length, sweep.problem.costs / sweep.problem.costs.max()
        blocks = sub_blocks // codec.sub_block_count
        ordered = scales.steps[sub_blocks], scales.offsets[sub_blocks], scales.d[blocks], scales.dmin[blocks]
        search = codec.levels, codec.boundaries, codec.gptq_candidates, codec.scale_limit
        for span in sweep.spans:
            round_span(sweep.problem, span, costs, search, ordered)
        scales.steps[sub_blocks], scales.offsets[sub_blocks] = ordered[:2]
        self._round(sweep.values(len(self.rows)))  # the kernel leaves errors, not codes

    def values(self, count: int) -> Floats:
        from ggufkit.quantize.codecs.kernels.rounding import scale_levels  # imports Numba

        codec, values = self.codec, np.empty_like(self.rows[:count], order="C")
        scale_levels(self.codes, *self.scales[:2], codec.levels, not len(codec.boundaries), values)
        return values

    def rescale(self, gains: Floats) -> None:
        steps, offsets, d, dmin = self.scales
        for values, old in ((steps, d), (offsets, dmin)):
            new = nearest_half(old * gains)
            values[:] = _multiples(values, old) * new.repeat(self.codec.sub_block_count, axis=0)
            old[:] = new

    def pack(self) -> Bytes:
        from ggufkit.quantize.codecs.kernels.fields import float16_bits, integer_scales  # imports Numba

        codec, (steps, offsets, d, dmin), row_count = self.codec, self.scales, len(self.rows)

        def halves(values: Floats) -> Bytes:
            float16_bits(values, bits := np.empty((row_count, len(values)), np.uint16))
            return bits.reshape(-1, 1).view(np.uint8)

        def exponents(values: Floats) -> Bytes:
            return np.asarray((by_row(values, row_count).reshape(-1, 1).view(np.uint32) >> 23) + 1, np.uint8)

        def multiples(values: Floats, of: Floats) -> Bytes:
            integer_scales(values, of, integers := np.empty((row_count, len(values)), np.int8))
            return integers.reshape(-1, codec.sub_block_count).view(np.uint8)

        has_scales, absent = codec.sub_block_count > 1, np.empty(0, np.uint8)
        fields = ScalarFields(
            codes=self.codes.reshape(-1, codec.sub_block_length * codec.sub_block_count),
            d=exponents(d) if codec.scale_limit == POWER_OF_TWO else halves(d),
            dmin=halves(dmin) if codec.has_offset else absent,
            scales=multiples(steps, of=d) if has_scales else absent,
            mins=multiples(offsets, of=dmin) if has_scales and codec.has_offset else absent,
        )
        return side_by_side(codec.layout(fields)).reshape(row_count, -1)


def _multiples(values: Floats, of: Floats) -> Floats:
    """The integer scales or mins, [sub-block, row], given each block's d or dmin."""
    ratios = values.reshape(len(of), -1, of.shape[1]) / np.where(of == 0, 1, of)[:, None]
    return np.asarray(np.rint(ratios, out=ratios)).reshape(values.shape)
