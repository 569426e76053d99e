"""The Hessians that only a backward pass can give: those of each matrix's rows, and of an embedding."""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Executor

import torch
from torch import Tensor

from ggufkit.format.model import Model
from ggufkit.forward.backward import Use
from ggufkit.forward.cpu import halved, widened
from ggufkit.quantize.compensation.factors import Factor, factorise_columns, factorise_rows
from ggufkit.quantize.moments import Moments
from ggufkit.quantize.recipe import Role
from ggufkit.runtime.shelf import Shelf

BAND = 2048  # rows further apart are treated as unrelated, which bounds time and space


def _tempered(gradient: Tensor) -> Tensor:
    """A few tokens have huge gradients. A Hessian that counts them less holds better on other text."""
    lengths = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
    tempered: Tensor = gradient * (lengths + 0.03 * lengths.mean() + 1e-30).rsqrt()
    return tempered


class GradientHessians:
    """Listens to the backward pass. Each step's row Hessians then wait on the shelf.

    With `for_allocation`, it also estimates what share of each matrix's error compensation will leave.
    """

    def __init__(
        self, model: Model, names: Collection[str], pool: Executor, shelf: Shelf, for_allocation: bool
    ) -> None:
        self._model = model
        self._names = names
        self._pool = pool
        self._shelf = shelf
        self._for_allocation = for_allocation
        self._rows = defaultdict[tuple[str, int], Moments](lambda: Moments(pool))
        self._inputs = defaultdict[str, Moments](lambda: Moments(pool))
        self._tokens: dict[str, int] = {}
        self.embeddings = defaultdict[str, Moments](lambda: Moments(pool))
        self._left: dict[str, float] = {}

    def add(self, use: Use) -> None:
        if use.name not in self._names:
            return
        role = Role.of(use.name)
        if use.is_lookup:
            self.embeddings[use.name].add(use.gradient)
            return
        if role is Role.EMBEDDING:  # as the output head: both roles' losses add up
            self.embeddings[use.name].add(use.x * use.gradient.norm(dim=1, keepdim=True))
            return
        if self._for_allocation and use.expert == 0:
            self._inputs[use.name].add(use.x[:, :BAND] * use.gradient.norm(dim=1, keepdim=True) ** 0.75)
        if role is not Role.OUTPUT and self._model.tensors[use.name].matrix_count == 1:
            for band, gradient in enumerate(_tempered(use.gradient).split(BAND, dim=1)):
                self._rows[use.name, band * BAND].add(gradient)

    def end_step(self) -> None:
        for (name, first_row), moments in self._rows.items():
            self._shelf.put((name, first_row), halved(torch.from_numpy(moments.total())))
            self._tokens[name] = moments.tokens
        inputs = [(name, moments.total(), moments.tokens) for name, moments in self._inputs.items()]
        self._rows.clear()
        self._inputs.clear()

        def left(index: int) -> float:
            name, hessian, tokens = inputs[index]
            rows = self.row_factor(name, 0)
            return factorise_columns(hessian, tokens, 1).share_left * (rows.share_left if rows else 1)

        self._left.update(
            zip((name for name, _, _ in inputs), self._pool.map(left, range(len(inputs))), strict=True)
        )

    def row_factor(self, name: str, first_row: int) -> Factor | None:
        if (name, first_row) not in self._shelf:
            return None
        return factorise_rows(widened(self._shelf.get((name, first_row))).numpy(), self._tokens[name])

    def share_left(self, name: str) -> float:
        if name in self.embeddings:
            moments = self.embeddings[name]
            return factorise_columns(moments.total(), moments.tokens, 1).share_left
        return self._left.get(name, 1.0)
