"""Encoding rows in a block type, in three separable stages: fit scales, round to codes, pack."""

from dataclasses import dataclass

import numpy as np

from ggufkit.format.model import Bytes, Floats, TensorType
from ggufkit.quantize.grids import GRIDS, POWER_OF_TWO, Grid
from ggufkit.quantize.kernels.affine import fit_affine
from ggufkit.quantize.kernels.lanes import LANES
from ggufkit.quantize.kernels.rounding import round_to_grid
from ggufkit.quantize.kernels.symmetric import fit_symmetric
from ggufkit.quantize.packing import Fields, pack

# A column that calibration never excited may still matter on other text.
_LEAST_IMPORTANCE = 1e-6


@dataclass(frozen=True)
class Scales:
    """Exactly storable values, as [group, row] and [block, row]. Rows are padded to whole tiles."""

    steps: Floats
    offsets: Floats
    units: Floats
    offset_units: Floats


def _shares(importance: np.ndarray, length: int) -> Floats:
    """Each value's share of its run of `length`, which keeps the kernels' sums in range."""
    runs = importance.reshape(-1, length)
    runs = np.maximum(runs, _LEAST_IMPORTANCE * runs.max(axis=1, keepdims=True).clip(min=1e-100))
    return np.asarray(runs / runs.sum(axis=1, keepdims=True), np.float32).reshape(-1)


def importance_shares(
    importance: Floats | None, width: int, group_length: int, group_count: int
) -> tuple[Floats, Floats]:
    """Each column's share of its group, and each group's of its block."""
    columns = np.ones(width) if importance is None else importance.astype(np.float64)
    return _shares(columns, group_length), _shares(columns.reshape(-1, group_length).sum(axis=1), group_count)


def fit_scales(rows: Floats, grid: Grid, importance: Floats | None) -> Scales:
    """Minimise Σ importance × error², with one importance for each column."""
    columns, groups = importance_shares(importance, rows.shape[1], grid.group_length, grid.group_count)
    given = rows, columns, groups, grid.group_count, grid.scale_limit
    padded_rows = len(rows) + -len(rows) % LANES
    steps, offsets = np.zeros((2, len(groups), padded_rows), np.float32)
    units, offset_units = np.zeros((2, len(groups) // grid.group_count, padded_rows), np.float32)
    if grid.has_offset:
        fit_affine(*given, len(grid.levels) - 1, grid.candidates, steps, offsets, units, offset_units)
    else:
        fit_symmetric(*given, grid.levels, grid.boundaries, grid.candidates, steps, units)
    return (
        Scales(steps, offsets, units, offset_units)
        if grid.scale_limit > 0
        else Scales(steps, offsets, steps, offsets)
    )


def round_rows(rows: Floats, grid: Grid, scales: Scales) -> Bytes:
    codes = np.empty(rows.shape, np.uint8)
    round_to_grid(rows, scales.steps, scales.offsets, grid.levels, grid.boundaries, codes)
    return codes


def grid_values(codes: Bytes, grid: Grid, scales: Scales) -> Floats:
    """What the first `len(codes)` rows are meant to decode to."""
    steps, offsets = (values.T[: len(codes), :, None] for values in (scales.steps, scales.offsets))
    levels = grid.levels[codes].reshape(len(codes), -1, grid.group_length)
    return np.asarray(levels * steps - offsets).reshape(codes.shape)


def pack_rows(codes: Bytes, tensor_type: TensorType, scales: Scales) -> Bytes:
    grid, row_count = GRIDS[tensor_type], len(codes)

    def halves(units: Floats) -> Bytes:
        return units[:, :row_count].T.astype(np.float16, order="C").reshape(-1, 1).view(np.uint8)

    def exponents(units: Floats) -> Bytes:
        return np.asarray((units[:, :row_count].T.reshape(-1, 1).view(np.uint32) >> 23) + 1, np.uint8)

    def multiples(values: Floats, units: Floats) -> Bytes:
        ratios = (
            values.reshape(len(units), grid.group_count, -1)
            / np.where(units == 0, np.float32(1), units)[:, None]
        )
        integers = np.rint(ratios).astype(np.int8).transpose(2, 0, 1)[:row_count]
        return np.asarray(integers).reshape(-1, grid.group_count).view(np.uint8)

    fields = Fields(
        codes=codes.reshape(-1, grid.group_length * grid.group_count),
        d=exponents(scales.units) if grid.scale_limit == POWER_OF_TWO else halves(scales.units),
        dmin=halves(scales.offset_units),
        scales=multiples(scales.steps, scales.units),
        mins=multiples(scales.offsets, scales.offset_units),
    )
    return pack(tensor_type, fields).reshape(row_count, -1)
