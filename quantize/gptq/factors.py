"""A Hessian, factorised into the order and the feedback with which to round."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ggufkit.format.model import Floats, TensorType
from ggufkit.quantize.codecs.blocks import rounding_loss
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.gptq.outer_products import OuterProducts
from ggufkit.runtime.group import Group, Key

# Damping, as a share of each diagonal entry: a constant, and a multiple of width / tokens. A Hessian from a
# little text fits that text too well, and the 0.01 that is usual elsewhere does harm on other domains.
_COLUMN_DAMPING = (0.15, 1.5)
_ROW_DAMPING = (0.3, 4.0)
_WEAK = 0.98  # of the loss. If GPTQ leaves more than this, coordinate descent would gain nothing either


class Hessian(NamedTuple):
    sums: Floats
    tokens: int


def hessians_of(sums: Mapping[Key, OuterProducts], group: Group) -> dict[Key, Hessian]:
    """Over the tokens of all ranks, for each key that any has tokens for."""
    own = {key: each for key, each in sums.items() if each.tokens}
    totals = group.all_reduce({key: each.total() for key, each in own.items()})
    tokens = group.all_gather({key: each.tokens for key, each in own.items()})
    return {key: Hessian(total, sum(each.get(key, 0) for each in tokens)) for key, total in totals.items()}


class Grouping(NamedTuple):
    """A group's columns are rounded one after another, and those of each run in it keep their order."""

    length: int = 1
    run: int = 1

    @classmethod
    def of(cls, kind: TensorType) -> "Grouping":
        return cls(BLOCK_CODECS[kind].sub_block_length, BLOCK_CODECS[kind].run_length)


UNGROUPED = Grouping()


@dataclass(frozen=True)
class Factor:
    """The damped Hessian, in `order`, is feedbackᵀ · diag(costs) · feedback. The last is rounded first."""

    order: np.ndarray
    feedback: Floats  # upper triangular, with ones on the diagonal
    costs: Floats
    share_left: float = 1.0  # of the loss that plain rounding has
    hessian: Floats | None = None  # damped and in `order`, up to a factor, if it is worth a second sweep

    def solve(self, rows: Floats) -> Floats:
        """rows · H⁻¹, in the columns' own order."""
        upper, x = torch.from_numpy(self.feedback), torch.from_numpy(rows[:, self.order])
        x = torch.linalg.solve_triangular(upper, x, upper=True, left=False, unitriangular=True)
        x = torch.linalg.solve_triangular(
            upper.T, x / torch.from_numpy(self.costs), upper=False, left=False, unitriangular=True
        )
        return np.asarray(x.numpy()[:, np.argsort(self.order)])


def _rising_order(diagonal: Floats, grouping: Grouping) -> np.ndarray:
    """The costliest columns are rounded first, while most others can still make up for them."""
    runs = diagonal.reshape(-1, grouping.length // grouping.run, grouping.run).sum(axis=2)
    within = np.argsort(runs, axis=1, kind="stable") + runs.shape[1] * np.arange(len(runs))[:, None]
    order = within[np.argsort(runs.sum(axis=1), kind="stable")]
    return np.asarray((order[..., None] * grouping.run + np.arange(grouping.run)).reshape(-1))


def no_feedback(costs: Floats) -> Factor:
    return Factor(np.arange(len(costs)), np.eye(len(costs), dtype=np.float32), costs)


def factorise_columns(hessian: Floats, tokens: int, grouping: Grouping = UNGROUPED) -> Factor:
    return factorise(hessian, _COLUMN_DAMPING[0] + _COLUMN_DAMPING[1] * len(hessian) / tokens, grouping)


def factorise_rows(hessian: Floats, tokens: int) -> Factor:
    return factorise(hessian, _ROW_DAMPING[0] + _ROW_DAMPING[1] * len(hessian) / tokens)


def factorise(hessian: Floats, damping: float, grouping: Grouping = UNGROUPED) -> Factor:
    """If it cannot be factorised, there is no feedback."""
    size, diagonal = len(hessian), hessian.diagonal()
    if not np.isfinite(diagonal).all() or not diagonal.max() > 0:
        return no_feedback(np.ones(size, np.float32))
    # The median stands in for columns that this text hardly excites, and other text may.
    floor = max(damping * np.median(diagonal), 1e-10 * diagonal.max(), 1e-30)
    diagonal = (diagonal * (1 + damping) + floor).astype(np.float32)
    order = _rising_order(diagonal, grouping)
    # With a unit diagonal, float32 copes with columns a million times larger than their neighbours.
    spread, matrix = np.sqrt(diagonal[order]), np.empty_like(hessian)
    for place, column in enumerate(order):
        matrix[place] = hessian[column][order] / (spread * spread[place])
    np.fill_diagonal(matrix, 1)
    whole = matrix * (relative := spread / spread.max())
    whole *= relative[:, None]
    columnwise, failure = torch.from_numpy(matrix).T, torch.zeros((), dtype=torch.int32)
    torch.linalg.cholesky_ex(columnwise, out=(columnwise, failure))
    if failure or not np.isfinite(matrix.diagonal()).all():
        return no_feedback(diagonal)
    matrix *= spread
    roots = matrix.diagonal().copy()
    matrix /= roots[:, None]
    costs = roots * roots
    # A row has a scale of its own, and a column shares one with its group.
    loss = np.sum if grouping is UNGROUPED else rounding_loss
    share_left = min(1, float(loss(costs) / loss(diagonal[order])))
    return Factor(order, matrix, costs, share_left, whole if share_left < _WEAK else None)
