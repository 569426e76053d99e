"""The principal components of a matrix's inputs, from one pass and in little memory.

They are those of the correlations, so that a few large columns do not take them all.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.batch import Tokens
from ggufkit.engine.device import Device
from ggufkit.engine.low_precision import LowPrecision
from ggufkit.engine.network import Network, head_name
from ggufkit.engine.runner import Addition
from ggufkit.runtime.group import ALONE, Group
from ggufkit.storage.store import Store

_KEY = "components/"
_RANK = 64
_COLUMNS_PER_COMPONENT = 4  # at least, or making up for them would cost more than it gains
_SPARE = 16  # components that are followed beyond those, in case they turn out stronger
_FIRST_ITERATIONS = 3
_FAINT = 0.1  # of the median column's energy, which is added to each
# Other text has other correlations, so they are shrunk: by a constant, and by a number of tokens over all.
_DAMPING = (0.3, 1024)
ENOUGH_TOKENS = 1 << 15


def _rank_for(width: int) -> int:
    return min(_RANK, width // _COLUMNS_PER_COMPONENT)


class _Sums(NamedTuple):
    squares: Tensor  # of each column, without the first tokens
    first: Tensor  # the sum of the sequences' first tokens, which are attention sinks
    firsts: Tensor  # how many those are


class _Sample(NamedTuple):
    """One batch's inputs. Any thread may make it, and leaves little to the one that takes them in order."""

    rows: LowPrecision  # all of about one length, so that no token decides the directions
    columns: LowPrecision  # their transpose
    units: Tensor  # that those columns are in, or else rounding would lose the faint ones
    sums: _Sums
    tokens: int

    @classmethod
    def of(cls, x: Tensor, tokens: Tokens, device: Device) -> "_Sample":
        sequences, is_first = torch.split(x, list(tokens.counts)), tokens.unpad(tokens.positions) == 0
        squares = reduce(torch.add, (device.column_squares(rows[1:]) for rows in sequences))
        sums = _Sums(squares, torch.cat([rows[:1] for rows in sequences]).sum(0), is_first.sum())
        units = _energies(squares).sqrt()
        rows = x * _reciprocal(units)
        lengths = torch.linalg.vector_norm(rows, dim=1).masked_fill_(is_first, 0)
        rows.mul_((lengths.square().mean().sqrt() * _reciprocal(lengths))[:, None])
        return cls(LowPrecision.of(rows, device), LowPrecision.of(rows.T, device), units, sums, len(x))

    def along(self, directions: Tensor) -> Tensor:
        """rows · directionsᵀ"""
        return self.rows.matmul(LowPrecision.of(directions * self.units, self.rows.device))

    def combined(self, shares: Tensor) -> Tensor:
        """shares · rows"""
        return LowPrecision.of(shares, self.rows.device).matmul(self.columns).mul_(self.units)


class _Components:
    """A subspace iteration that takes one step with each batch. Its result stands for the earlier ones."""

    def __init__(self, device: Device, ranks: int) -> None:
        self._device, self._enough = device, ENOUGH_TOKENS // ranks
        self._found: tuple[Tensor, _Sums] | None = None  # a few rows that stand for all so far
        self._tokens = 0

    @property
    def is_full(self) -> bool:
        return self._tokens >= self._enough

    def add(self, sample: _Sample) -> None:
        if not self.is_full:
            self._found = self._device.retrying(lambda: self._with(sample))
            self._tokens += sample.tokens

    def sketch(self) -> "_Sketch":
        assert self._found, "after a batch"
        parts = self._found[0], *self._found[1]
        rows, squares, first, firsts = (part.cpu().double().numpy() for part in parts)
        return _Sketch(rows, squares, first, firsts, self._tokens)

    def _with(self, sample: _Sample) -> tuple[Tensor, _Sums]:
        device, width = self._device, len(sample.units)
        earlier, sums = sample.units.new_zeros(0, width), sample.sums
        if self._found:
            earlier, sums = self._found[0], _Sums(*map(torch.add, self._found[1], sums))
        found, inverse = earlier, _reciprocal(_energies(sums.squares))
        if missing := min(_rank_for(width) + _SPARE - len(earlier), sample.tokens):
            first_rows = sample.combined(torch.eye(missing, sample.tokens, device=device.place))
            found = torch.cat([earlier, first_rows])
        for _ in range(1 if self._found else _FIRST_ITERATIONS):
            directions = found * inverse
            products = torch.cat([device.matmul(earlier, directions), sample.along(directions)])
            shares = device.orthonormal(products.nan_to_num(0, 0, 0)).T
            found = sample.combined(shares[:, len(earlier) :])
            found += device.matmul(shares[:, : len(earlier)], earlier.T)
        return found, sums


class _Sketch(NamedTuple):
    """Rows that stand for so many tokens, with their `_Sums`, in main memory."""

    rows: np.ndarray
    squares: np.ndarray
    first: np.ndarray
    firsts: np.ndarray
    tokens: int

    def plus(self, other: "_Sketch") -> "_Sketch":
        return _Sketch(np.vstack([self.rows, other.rows]), *map(operator.add, self[1:], other[1:]))

    def components(self, with_sink: bool) -> np.ndarray:
        """[1 + rank, column]: the attention sink, and then the strongest first.

        Each entry's square is the share of that column's energy that the component is trusted to explain.
        """
        rows, squares, first, firsts, tokens = self
        sink = first / np.sqrt(firsts.clip(min=1))
        energies = squares + np.square(sink)
        scales = np.where(energies > 0, energies + _FAINT * np.median(energies), np.inf) ** -0.5
        if not np.isfinite(rows := rows * scales).all():  # whoever sums the squares names the cause
            return np.zeros((1, len(squares)), np.float16)
        strongest = np.linalg.eigh(rows @ rows.T)[1].T[::-1][: _rank_for(len(squares))] @ rows
        strongest /= np.linalg.norm(strongest, axis=0).clip(min=1)
        trust = 1 / (1 + _DAMPING[0] + _DAMPING[1] / tokens)
        return np.asarray(np.vstack([sink * scales * with_sink, strongest]) * trust**0.5, np.float16)


def _energies(squares: Tensor) -> Tensor:
    return squares + _FAINT * squares.median()


def _reciprocal(x: Tensor) -> Tensor:
    return (1 / x).nan_to_num(0, 0)


class ComponentSums:
    """The components of the matrices that are running. Experts' would be too many and too noisy."""

    def __init__(self, network: Network, device: Device, ranks: Group = ALONE) -> None:
        groups = [group for stage in network.layer_stages for group in stage.groups]
        self._groups = {group[0]: group for group in groups if not network.roles[group[0]].is_stack}
        if head := head_name(network.model):
            self._groups[head] = (head,)
        self._head, self._device, self._ranks = head, device, ranks
        self._open = defaultdict[str, _Components](partial(_Components, device, ranks.size))

    def measure(self, name: str, x: Tensor, tokens: Tokens) -> Addition:
        """As an `Observer` does."""
        if name not in self._groups or (name in self._open and self._open[name].is_full):
            return lambda: None
        sample = _Sample.of(x, tokens, self._device)
        return lambda: self._open[name].add(sample)

    def move_to(self, store: Store) -> None:
        """Those of all ranks' inputs together."""
        found = self._ranks.all_gather({first: each.sketch() for first, each in self._open.items()})
        for first in dict.fromkeys(first for sketches in found for first in sketches):
            whole = reduce(_Sketch.plus, (sketches[first] for sketches in found if first in sketches))
            result = whole.components(with_sink=first != self._head)  # whose logits are never sampled
            store.update((_KEY + name, result) for name in self._groups[first])
        self._open.clear()


def stored_components(arrays: Mapping[str, np.ndarray], name: str) -> Callable[[], np.ndarray] | None:
    """They are read each time that they are needed, since together they would grow with the depth."""
    return partial(arrays.__getitem__, _KEY + name) if _KEY + name in arrays else None
