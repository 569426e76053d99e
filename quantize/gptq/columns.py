"""GPTQ on rows that do not affect each other, and the coordinate descent that follows it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggufkit.engine.device import CPU
from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, Blocks, Sweep, by_column
from ggufkit.quantize.codecs.kernels.sweep import Problem, Span
from ggufkit.quantize.gptq.factors import Factor
from ggufkit.quantize.gptq.mirror import Mirror
from ggufkit.simd import LANES

_PANEL = 128  # GPTQ's lazy batch: the codec feeds errors back within it, and a matrix product beyond it
_GPU_SPAN = 8 * _PANEL  # a round trip for each panel would cost more than the codec's own products do


class _Ldl(NamedTuple):
    """One panel's part of a `Problem`, or all of theirs. Without `from_others`, that is the identity."""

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
        return _Ldl(feedback, costs, from_others)


class Gptq:
    """Rounds columns from the last to the first, each making up for the errors of those already rounded."""

    def __init__(self, codec: BlockCodec, columns: Factor) -> None:
        self._codec, self._factor = codec, columns
        panels = [slice(max(stop - _PANEL, 0), stop) for stop in range(len(columns.costs), 0, -_PANEL)][::-1]
        run, hessian = self._codec.run_length, columns.hessian
        self._first = _stacked([_given_earlier(columns, panel).in_runs(run) for panel in panels])
        self._again = None
        if hessian is not None:
            self._again = _stacked([_given_others(hessian, panel).in_runs(run) for panel in panels])

    @property
    def can_refine(self) -> bool:
        return self._again is not None

    def round(self, rows: Floats, places: slice | np.ndarray = slice(None)) -> Blocks:
        """`places` are those of the rows in their matrix."""
        order, rows = self._factor.order, self._storable(rows)
        blocks = self._codec.for_rows(places).fit(rows, self._first.costs[np.argsort(order)])
        self._sweep(blocks, self._first, self._factor.feedback_mirror, rows, None)
        return blocks

    def refine(self, blocks: Blocks, rows: Floats) -> None:
        """One sweep, which rounds each panel again with all the others fixed.

        No row's loss rises, but for the cross terms within a codebook's run, which its search leaves out.
        """
        assert self._again, "only if it `can_refine`"
        rows = self._storable(rows)
        self._sweep(blocks, self._again, self._factor.hessian_mirror, rows, rows - blocks.values(len(rows)))

    def _sweep(self, blocks: Blocks, ldl: _Ldl, coupling: Mirror, rows: Floats, old: Floats | None) -> None:
        """`old` has the errors of an earlier one."""
        weights = by_column(rows)[order := self._factor.order]
        errors = np.empty_like(weights) if old is None else by_column(old)[order]
        changes = np.empty((weights.shape[1] // LANES, len(weights) * LANES), np.float32)
        from_others = ldl.feedback[:0] if ldl.from_others is None else ldl.from_others
        given = coupling.values, ldl.feedback, from_others, ldl.costs
        problem = Problem(weights, errors, changes, *given, is_first=old is None)
        blocks.round_with_feedback(Sweep(order, problem, _spans(problem, coupling)))

    def _storable(self, rows: Floats) -> Floats:
        return np.ascontiguousarray(rows.clip(-self._codec.max_magnitude, self._codec.max_magnitude))


def _spans(problem: Problem, coupling: Mirror) -> Iterator[Span]:
    """At first, only the columns after a span have errors."""
    width, errors = len(problem.errors), Mirror(problem.errors, coupling.device)
    length = _PANEL if coupling.device is CPU else _GPU_SPAN
    for stop in range(width, 0, -length):
        span = slice(max(stop - length, 0), stop)
        yield Span(span.start, stop, coupling.times(errors, span, slice(stop * problem.is_first, width)))
        errors.changed(span)


def _stacked(panels: list[_Ldl]) -> _Ldl:
    """The first panel may be narrower than the others."""

    def stack(parts: list[Floats]) -> Floats:
        first = np.pad(parts[0], ((0, 0), (0, _PANEL - len(parts[0]))))
        return np.concatenate([first, *parts[1:]])

    from_others = [ldl.from_others for ldl in panels if ldl.from_others is not None]
    feedback, costs = stack([ldl.feedback for ldl in panels]), np.concatenate([ldl.costs for ldl in panels])
    return _Ldl(feedback, costs, stack(from_others) if from_others else None)


def _given_earlier(factor: Factor, panel: slice) -> _Ldl:
    return _Ldl(factor.feedback[panel, panel], factor.costs[panel])


def _given_others(hessian: Floats, panel: slice) -> _Ldl:
    lower = np.linalg.cholesky(hessian[panel, panel].astype(np.float64))
    roots = lower.diagonal()[:, None]
    parts = lower.T / roots, np.square(roots[:, 0]), np.linalg.inv(lower) / roots
    return _Ldl(*(np.ascontiguousarray(part, np.float32) for part in parts))
