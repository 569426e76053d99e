"""The codec of palettes: each weight is an index into a float16 table, which eight rows share."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep
from ggufkit.quantize.codecs.kernels import HALF_MAX

GROUP = 8  # output channels
_LEAST_IMPORTANCE = 1e-6  # of the largest
_FITTED_AT_ONCE = 1 << 20  # weights


class Palettized(NamedTuple):
    tables: NDArray[np.float16]  # [group, entry]
    codes: Bytes  # [row, column]

    @classmethod
    def unpack(cls, data: Bytes, bits: int) -> Self:
        """From packed rows that start at a group."""
        size = 2 << bits
        return cls(np.ascontiguousarray(data[::GROUP, :size]).view(np.float16), data[:, size:])

    def values(self) -> NDArray[np.float16]:
        return self.tables[np.arange(len(self.codes))[:, None] // GROUP, self.codes]


@dataclass(eq=False)
class PaletteCodec(BlockCodec):
    """GPTQ takes rows in any order, so `for_matrix` fits the tables first, and each row carries its own."""

    bits: int
    tables: Floats | None = None  # [row, entry]

    max_magnitude = HALF_MAX

    @classmethod
    def of(cls, bits: int) -> Self:
        return cls(sub_block_length=1, sub_block_count=1, scale_limit=0, bits=bits)

    def for_matrix(self, weights: Floats, importance: Floats | None) -> "PaletteCodec":
        importance = np.ones(weights.shape[1], np.float32) if importance is None else importance
        importance = np.asarray(
            (importance / max(importance.max(), 1e-30)).clip(min=_LEAST_IMPORTANCE), np.float32
        )
        step = GROUP * max(1, _FITTED_AT_ONCE // (GROUP * weights.shape[1]))
        parts = [
            self._k_means(weights[start : start + step], importance) for start in range(0, len(weights), step)
        ]
        return replace(self, tables=np.concatenate(parts).repeat(GROUP, axis=0)[: len(weights)])

    def for_rows(self, places: slice | np.ndarray) -> "PaletteCodec":
        return self if self.tables is None else replace(self, tables=self.tables[places])

    def fit(self, rows: Floats, importance: Floats | None) -> Blocks:
        tables = self.for_matrix(rows, importance).tables if self.tables is None else self.tables
        assert tables is not None
        return _PaletteBlocks(rows, tables)

    def _k_means(self, rows: Floats, importance: Floats) -> Floats:
        from ggufkit.coreml.kernels.k_means import fit_tables  # imports Numba

        whole = np.pad(rows.clip(-HALF_MAX, HALF_MAX), ((0, -len(rows) % GROUP), (0, 0)), "edge")
        groups = whole.reshape(-1, GROUP * rows.shape[1])
        order, tables = groups.argsort(axis=1), np.empty((len(groups), 1 << self.bits), np.float32)
        fit_tables(np.take_along_axis(groups, order, 1), np.tile(importance, GROUP)[order], tables)
        return tables.astype(np.float16).astype(np.float32)


@dataclass
class _PaletteBlocks(Blocks):
    rows: Floats
    tables: Floats
    codes: Bytes = field(init=False)

    def round(self) -> None:
        self._round(self.rows)

    def _round(self, rows: Floats) -> None:
        from ggufkit.coreml.kernels.rounding import round_rows  # imports Numba

        self.codes = np.empty(rows.shape, np.uint8)
        round_rows(np.ascontiguousarray(rows), self.tables, self.codes)

    def round_with_feedback(self, sweep: Sweep) -> None:
        from ggufkit.coreml.kernels.rounding import round_panel  # imports Numba

        tables = np.pad(self.tables, ((0, sweep.problem.weights.shape[1] - len(self.rows)), (0, 0)), "edge")
        for panel in sweep.panels():
            weights = sweep.problem.weights[panel.columns]
            round_panel(weights, panel.targets, panel.feedback, tables, errors := np.empty_like(weights))
            sweep.settle(panel, errors)
        self._round(sweep.values(len(self.rows)))

    def values(self, count: int) -> Floats:
        return np.take_along_axis(self.tables[:count], self.codes[:count], axis=1)

    def pack(self) -> Bytes:
        return np.hstack([self.tables.astype(np.float16).view(np.uint8), self.codes])
