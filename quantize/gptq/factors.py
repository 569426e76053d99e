"""A Hessian, factorised into the order and the feedback with which to round."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from ggufkit.engine.device import CPU, Device
from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.blocks import BlockCodec, rounding_loss
from ggufkit.quantize.gptq.mirror import Mirror, device_for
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
    def of(cls, codec: BlockCodec) -> "Grouping":
        return cls(codec.sub_block_length, codec.run_length)


UNGROUPED = Grouping()


@dataclass(frozen=True)
class Factor:
    """The damped Hessian, in `order`, is feedbackᵀ · diag(costs) · feedback. The last is rounded first."""

    order: np.ndarray
    feedback: Floats  # upper triangular, with ones on the diagonal
    costs: Floats
    share_left: float = 1.0  # of the loss that plain rounding has
    hessian: Floats | None = None  # damped and in `order`, up to a factor, if it is worth a second sweep
    device: Device = CPU  # of the large products with it

    @cached_property
    def feedback_mirror(self) -> Mirror:
        return Mirror(self.feedback, self.device)

    @cached_property
    def hessian_mirror(self) -> Mirror:
        assert self.hessian is not None, "only for a second sweep"
        return Mirror(self.hessian, self.device)

    def solve(self, rows: Floats) -> Floats:
        """rows · H⁻¹, in the columns' own order."""
        return self.device.retrying(partial(self._solve, rows))

    def _solve(self, rows: Floats) -> Floats:
        upper = self.feedback_mirror.on_device()
        given = rows, self.costs, self.order, np.argsort(self.order)
        x, costs, order, places = (self.device.upload(torch.from_numpy(values)) for values in given)
        x = torch.linalg.solve_triangular(upper, x[:, order], upper=True, left=False, unitriangular=True)
        x = torch.linalg.solve_triangular(upper.T, x / costs, upper=False, left=False, unitriangular=True)
        return self.device.download(x[:, places])


def _rising_order(diagonal: Floats, grouping: Grouping) -> np.ndarray:
    """The costliest columns are rounded first, while most others can still make up for them."""
    runs = diagonal.reshape(-1, grouping.length // grouping.run, grouping.run).sum(axis=2)
    within = np.argsort(runs, axis=1, kind="stable") + runs.shape[1] * np.arange(len(runs))[:, None]
    order = within[np.argsort(runs.sum(axis=1), kind="stable")]
    return np.asarray((order[..., None] * grouping.run + np.arange(grouping.run)).reshape(-1))


def no_feedback(costs: Floats) -> Factor:
    return Factor(np.arange(len(costs)), np.eye(len(costs), dtype=np.float32), costs)


def factorise_columns(
    hessian: Floats, tokens: int, grouping: Grouping = UNGROUPED, device: Device = CPU
) -> Factor:
    damping = _COLUMN_DAMPING[0] + _COLUMN_DAMPING[1] * len(hessian) / tokens
    return factorise(hessian, damping, grouping, device)


def factorise_rows(hessian: Floats, tokens: int, device: Device = CPU) -> Factor:
    return factorise(hessian, _ROW_DAMPING[0] + _ROW_DAMPING[1] * len(hessian) / tokens, UNGROUPED, device)


def factorise(hessian: Floats, damping: float, grouping: Grouping, device: Device) -> Factor:
    """If it cannot be factorised, there is no feedback."""
    size, diagonal = len(hessian), hessian.diagonal()
    if not np.isfinite(diagonal).all() or not diagonal.max() > 0:
        return no_feedback(np.ones(size, np.float32))
    # The median stands in for columns that this text hardly excites, and other text may.
    floor = max(damping * np.median(diagonal), 1e-10 * diagonal.max(), 1e-30)
    diagonal = (diagonal * (1 + damping) + floor).astype(np.float32)
    order = _rising_order(diagonal, grouping)
    spread, device = np.sqrt(diagonal[order]), device_for(size, device)
    cholesky = _cholesky if device is CPU else partial(_cholesky_on, device)
    matrix, whole, has_failed = device.retrying(partial(cholesky, hessian, order, spread))
    if has_failed or not np.isfinite(matrix.diagonal()).all():
        return no_feedback(diagonal)
    roots = matrix.diagonal() * spread
    # Unlike numpy, torch uses all cores.
    torch.from_numpy(matrix).mul_(torch.from_numpy(spread)).div_(torch.from_numpy(roots)[:, None])
    costs = roots * roots
    # A row has a scale of its own, and a column shares one with its group.
    loss = np.sum if grouping == UNGROUPED else rounding_loss
    share_left = min(1, float(loss(costs) / loss(diagonal[order])))
    return Factor(order, matrix, costs, share_left, whole if share_left < _WEAK else None, device)


def _cholesky(hessian: Floats, order: np.ndarray, spread: Floats) -> tuple[Floats, Floats, bool]:
    """The upper factor of the correlations, the damped Hessian up to a factor, and whether that failed.

    With a unit diagonal, float32 copes with columns a million times larger than their neighbours.
    """
    matrix = np.empty_like(hessian)
    for place, column in enumerate(order):
        matrix[place] = hessian[column][order] / (spread * spread[place])
    np.fill_diagonal(matrix, 1)
    whole = matrix * (relative := spread / spread.max())
    whole *= relative[:, None]
    columnwise, failure = torch.from_numpy(matrix).T, torch.zeros((), dtype=torch.int32)
    torch.linalg.cholesky_ex(columnwise, out=(columnwise, failure))
    return matrix, whole, bool(failure)


def _cholesky_on(
    gpu: Device, hessian: Floats, order: np.ndarray, spread: Floats
) -> tuple[Floats, Floats, bool]:
    """The same, where copies cost less than a loop over the rows."""
    places, sizes = (gpu.upload(torch.from_numpy(values)) for values in (order, spread))
    matrix = gpu.upload(torch.from_numpy(hessian)).index_select(0, places).index_select(1, places)
    matrix.div_(sizes).div_(sizes[:, None]).diagonal().fill_(1)
    relative = sizes / sizes.max()
    whole = gpu.download((matrix * relative).mul_(relative[:, None]))
    lower, failure = torch.linalg.cholesky_ex(matrix)
    return gpu.download(lower.T.contiguous()), whole, bool(failure)
