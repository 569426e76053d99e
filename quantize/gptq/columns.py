"""GPTQ on rows that do not affect each other, and the coordinate descent that follows it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggufkit.engine.device import CPU
from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Panel, Sweep, by_column
from ggufkit.quantize.gptq.factors import Factor
from ggufkit.quantize.gptq.mirror import Mirror

_PANEL = 128  # GPTQ's lazy batch: the codec feeds errors back within it, and a matrix product beyond it
_SPAN = 8 * _PANEL  # a GPU multiplies only beyond it, since a round trip for each panel would cost more


@dataclass(frozen=True)
class _Ldl:
    """A panel's loss is Σ costs × (feedback · its errors + from_others · what the others couple into it)².

    Without `from_others`, that comes in as it is.
    """

    columns: slice
    feedback: Floats
    costs: Floats
    from_others: Floats | None = None

    def in_runs(self, length: int) -> "_Ldl":
        """Columns that are rounded together pass no errors to each other.

        The inverse of their diagonal block takes that part out of the feedback, as in a block LDL.
        """
        if length == 1:
            return self
        size = len(self.costs)
        runs = np.arange(size).reshape(-1, length)
        within = self.feedback[runs[:, :, None], runs[:, None, :]]
        costs = np.einsum("oi,oij->oj", self.costs[runs], np.square(within)).reshape(-1)
        inverses = np.asarray(np.linalg.inv(within), np.float32)
        from_others = np.eye(size, dtype=np.float32) if self.from_others is None else self.from_others
        feedback, from_others = (
            (inverses @ x[runs]).reshape(size, size) for x in (self.feedback, from_others)
        )
        return _Ldl(self.columns, feedback, costs, from_others)

    def panel(self, weights: Floats, coupled: Floats) -> Panel:
        shifts = coupled if self.from_others is None else self.from_others @ coupled
        return Panel(self.columns, weights[self.columns] + shifts, self.feedback)

    def panel_again(self, weights: Floats, errors: Floats, coupled: Floats) -> Panel:
        """Here the panel's own errors are among those that are `coupled` into it."""
        from ggufkit.quantize.codecs.kernels.panels import aim_again  # imports Numba

        assert self.from_others is not None
        targets, losses = np.empty_like(coupled), np.empty(coupled.shape[1], np.float32)
        own = weights[self.columns], errors[self.columns]
        aim_again(*own, coupled, self.from_others, self.feedback, self.costs, targets, losses)
        return Panel(self.columns, targets, self.feedback, losses)


class Gptq:
    """Rounds columns from the last to the first, each making up for the errors of those already rounded."""

    def __init__(self, codec: BlockCodec, columns: Factor) -> None:
        self._codec, self._factor = codec, columns
        panels = [slice(max(stop - _PANEL, 0), stop) for stop in range(len(columns.costs), 0, -_PANEL)]
        run, hessian = self._codec.run_length, columns.hessian
        self._first = [_given_earlier(columns, panel).in_runs(run) for panel in panels]
        self._again = [] if hessian is None else [_given_others(hessian, p).in_runs(run) for p in panels]

    @property
    def can_refine(self) -> bool:
        return bool(self._again)

    def round(self, rows: Floats, places: slice | np.ndarray = slice(None)) -> Blocks:
        """`places` are those of the rows in their matrix."""
        order, rows, costs = self._factor.order, self._storable(rows), _costs(self._first)
        blocks, weights = (
            self._codec.for_rows(places).fit(rows, costs[np.argsort(order)]),
            by_column(rows)[order],
        )
        errors = np.empty_like(weights)
        each = _coupled(self._first, self._factor.feedback_mirror, errors, is_first=True)
        panels = (ldl.panel(weights, coupled) for ldl, coupled in each)
        blocks.round_with_feedback(Sweep(order, costs, weights, errors, panels))
        return blocks

    def refine(self, blocks: Blocks, rows: Floats) -> None:
        """One sweep, which rounds each panel again with all the others fixed.

        No row's loss rises, but for the cross terms within a codebook's run, which its search leaves out.
        """
        order, rows = self._factor.order, self._storable(rows)
        weights, errors = by_column(rows)[order], by_column(rows - blocks.values(len(rows)))[order]
        each = _coupled(self._again, self._factor.hessian_mirror, errors, is_first=False)
        panels = (ldl.panel_again(weights, errors, coupled) for ldl, coupled in each)
        blocks.round_with_feedback(Sweep(order, _costs(self._again), weights, errors, panels))

    def _storable(self, rows: Floats) -> Floats:
        return np.ascontiguousarray(rows.clip(-self._codec.max_magnitude, self._codec.max_magnitude))


def _coupled(
    panels: list[_Ldl], coupling: Mirror, errors: Floats, is_first: bool
) -> Iterator[tuple[_Ldl, Floats]]:
    """Each panel, with its rows of coupling · errors. At first, only the columns after it have errors."""
    width, mirror = len(errors), Mirror(errors, coupling.device)
    length = width if coupling.device is CPU else _SPAN

    def product(panel: slice, span: slice, beyond: Floats | None) -> Floats:
        within = slice(panel.stop, span.stop) if is_first else span
        near = coupling.values[panel, within] @ errors[within]
        return near if beyond is None else near + beyond[panel.start - span.start : panel.stop - span.start]

    for stop in range(width, 0, -length):
        span = slice(max(stop - length, 0), stop)
        sides = slice(stop, width), slice(0, 0 if is_first else span.start)
        others = [side for side in sides if side.start < side.stop]
        beyond = coupling.times(mirror, span, others) if others else None
        for ldl in (ldl for ldl in panels if span.start <= ldl.columns.start < stop):
            yield ldl, product(ldl.columns, span, beyond)
        mirror.changed(span)


def _costs(panels: list[_Ldl]) -> Floats:
    return np.concatenate([ldl.costs for ldl in reversed(panels)])


def _given_earlier(factor: Factor, panel: slice) -> _Ldl:
    return _Ldl(panel, factor.feedback[panel, panel].copy(), factor.costs[panel])


def _given_others(hessian: Floats, panel: slice) -> _Ldl:
    lower = np.linalg.cholesky(hessian[panel, panel].astype(np.float64))
    roots = lower.diagonal()[:, None]
    parts = lower.T / roots, np.square(roots[:, 0]), np.linalg.inv(lower) / roots
    return _Ldl(panel, *(np.ascontiguousarray(part, np.float32) for part in parts))
