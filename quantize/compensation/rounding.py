"""Rounding one matrix to minimise trace(G · E · H · Eᵀ), for its error E and its two Hessians.

H, of the columns, comes from the matrix's inputs. G, of the rows, comes from the gradients at its outputs.
"""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from ggufkit.format.model import Bytes, Floats, TensorType
from ggufkit.quantize import blocks
from ggufkit.quantize.compensation.factors import Factor
from ggufkit.quantize.encoding import Encoded
from ggufkit.quantize.grids import GRIDS, Grid
from ggufkit.quantize.kernels.feedback import round_panel
from ggufkit.quantize.kernels.lanes import LANES

_PANEL = 128  # columns whose feedback the kernel handles; the rest is a matrix product
_UNRELATED_ROWS = 128
_TURNS = 16


def round_against(rows: Floats, kind: TensorType, columns: Factor) -> Encoded:
    """Rows that do not affect each other."""
    grid, order = GRIDS[kind], columns.order
    places = np.argsort(order)
    rows = np.ascontiguousarray(rows.clip(-grid.reach, grid.reach))
    scales = blocks.fit_scales(rows, grid, columns.costs[places])
    errors = _feed_back(np.pad(rows, ((0, -len(rows) % LANES), (0, 0))).T[order], grid, columns, scales)
    codes = blocks.round_rows(rows - errors[places, : len(rows)].T, grid, scales)
    return Encoded(blocks.pack_rows(codes, kind, scales), blocks.grid_values(codes, grid, scales))


def _feed_back(weights: Floats, grid: Grid, columns: Factor, scales: blocks.Scales) -> Floats:
    """The errors of `weights`, [column in order, row]. The blocks keep their units; groups get new scales."""
    groups, weights = columns.order[:: grid.group_length] // grid.group_length, np.ascontiguousarray(weights)
    steps, offsets = scales.steps[groups], scales.offsets[groups]
    units, offset_units = (
        values[groups // grid.group_count] for values in (scales.units, scales.offset_units)
    )
    errors, costs = np.empty_like(weights), columns.costs / columns.costs.max()
    for stop in range(len(weights), 0, -_PANEL):
        panel = slice(max(stop - _PANEL, 0), stop)
        part = slice(panel.start // grid.group_length, stop // grid.group_length)
        round_panel(
            weights[panel],
            weights[panel] + columns.feedback[panel, stop:] @ errors[stop:],
            np.ascontiguousarray(columns.feedback[panel, panel]),
            costs[panel],
            grid.levels,
            grid.boundaries,
            grid.fine_candidates,
            grid.scale_limit,
            units[part],
            offset_units[part],
            steps[part],
            offsets[part],
            errors[panel],
        )
    scales.steps[groups], scales.offsets[groups] = steps, offsets
    return errors


def round_matrix(
    weights: Floats, kind: TensorType, columns: Factor, rows: Factor | None, pool: Executor, threads: int
) -> Encoded:
    """Rows take turns, and those of each turn aim to cancel the errors of the turns before."""
    if rows is None:
        parts = np.split(weights, range(_UNRELATED_ROWS, len(weights), _UNRELATED_ROWS))
        done = list(pool.map(partial(round_against, kind=kind, columns=columns), parts))
        return Encoded(np.concatenate([piece.data for piece in done]), done[0].intended)
    weights = weights[rows.order]
    errors, pieces = np.empty_like(weights), list[Bytes]()
    at_once = LANES * -(-len(weights) // (LANES * _TURNS))
    share = LANES * -(-at_once // (LANES * threads))
    for stop in range(len(weights), 0, -at_once):
        turn = slice(max(stop - at_once, 0), stop)
        shares = np.linalg.solve(rows.feedback[turn, turn], rows.feedback[turn, stop:])

        def round_part(first: int, turn: slice = turn, shares: Floats = shares) -> Encoded:
            part = slice(first, first + share)
            return round_against(weights[turn][part] + shares[part] @ errors[turn.stop :], kind, columns)

        done = list(pool.map(round_part, range(0, stop - turn.start, share)))
        errors[turn] = weights[turn] - np.concatenate([piece.intended for piece in done])
        pieces[:0] = [piece.data for piece in done]
    places = np.argsort(rows.order)
    return Encoded(np.concatenate(pieces)[places], (weights - errors)[places])
