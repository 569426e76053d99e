"""A backward pass, one step at a time, whose gradients measure the effect of an error on the output.

The output is pushed in a random direction that has the covariance of its Fisher information. The mean
square of (gradient · error) at any place is then twice the KL divergence that a small error there causes.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufkit.forward.chunk import Chunk
from ggufkit.forward.cpu import halved, multiplies_bytes, multiply, widened
from ggufkit.forward.graph import Graph, Stage
from ggufkit.forward.products import Products
from ggufkit.forward.rough import Rough
from ggufkit.forward.runner import require_all_read
from ggufkit.forward.settings import Settings
from ggufkit.forward.weights import Weights
from ggufkit.runtime.shelf import Shelf
from ggufkit.runtime.threads import in_order

_LOGITS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Use:
    """One use of a matrix on some tokens. For a lookup in an embedding, `x` holds the row numbers."""

    name: str
    expert: int
    x: Tensor
    gradient: Tensor  # at the output

    @property
    def is_lookup(self) -> bool:
        return not self.x.is_floating_point()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pass_back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.pass_back = pass_back
        return multiply(x.detach(), weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pass_back(gradients[0]), None, None


class _Differentiated(Products):
    """With `transposed`, which gives a matrix by name and expert, gradients are passed back roughly."""

    def __init__(self, weights: Weights, transposed: Callable[[str, int | None], Rough] | None) -> None:
        super().__init__(weights)
        self._transposed = transposed
        self.uses: list[Use] = []

    def _seer(self, name: str, expert: int, x: Tensor) -> Callable[[Tensor], None]:
        return lambda gradient: self.uses.append(Use(name, expert, x, gradient))

    def linear(self, name: str, expert: int | None, x: Tensor) -> Tensor:
        weight, see = self.weights.matrix(name, expert), self._seer(name, expert or 0, x.detach())

        def pass_back(gradient: Tensor) -> Tensor:
            see(gradient)
            if self._transposed:
                return Rough.of(gradient).times(self._transposed(name, expert))
            return multiply(gradient, weight.T)

        output: Tensor = _Product.apply(x, weight, pass_back)  # type: ignore[no-untyped-call]
        return output

    def embed(self, name: str, ids: Tensor) -> Tensor:
        rows = super().embed(name, ids).requires_grad_()
        rows.register_hook(self._seer(name, 0, ids))  # type: ignore[no-untyped-call]
        return rows


def _signs(like: Tensor, random: np.random.Generator) -> Tensor:
    bits = np.unpackbits(np.frombuffer(random.bytes(like.numel() // 8 + 1), np.uint8))[: like.numel()]
    return torch.from_numpy(bits).reshape(like.shape).float().mul_(2).sub_(1)


def _push(output: Tensor, is_embedding: bool, random: np.random.Generator) -> Tensor:
    """Sampling a label gives the same covariance, but a rare label then outweighs a whole chunk."""
    if is_embedding:
        return _signs(output, random).div_(output.norm(dim=-1, keepdim=True).clamp(min=1e-20))
    probabilities = output.softmax(-1).clamp_(min=1e-20)  # products of smaller ones are slow denormals
    noise = _signs(output, random).mul_(probabilities.sqrt())
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point())


class Backward:
    """Each step's inputs wait on `shelf`, and the step is run again when its turn comes."""

    def __init__(self, settings: Settings, graph: Graph, pool: Executor, ahead: int, shelf: Shelf) -> None:
        self._settings = settings
        self._graph = graph
        self._pool = pool
        self._ahead = ahead
        self._shelf = shelf
        self._weights = Weights(settings.model, compact=True)
        self.model = settings.model
        self.predictions = 0  # how many outputs the gradients are summed over

    def run(
        self, token_ids: Sequence[Sequence[int]], start_task: Callable[[int], Callable[[int], None]]
    ) -> Iterator[Iterator[list[Use]]]:
        """For each step from the head down, the uses of matrices in it, a few tokens at a time."""
        stages, chunks = list(self._graph.body(self._settings)), [Chunk.of(ids) for ids in token_ids]
        advance = start_task(4 * len(stages) * len(chunks))
        entries = []  # each step's chunks, without the states that the shelf holds
        for depth, stage in enumerate(stages):
            entries.append([self._shelve(f"{depth}/{index}", chunk) for index, chunk in enumerate(chunks)])
            step = partial(Chunk.after, stage=stage, products=Products(self._weights))
            for index, chunk in enumerate(in_order(self._pool, step, chunks, self._ahead)):
                chunks[index] = chunk
                advance(1)
            self._weights.release()
        require_all_read(self._weights, self._graph)

        # From here on, the chunks hold gradients: of the state, and of what steps have left for later ones.
        yield self._head(chunks)
        for depth, stage in reversed(list(enumerate(stages))):
            self._weights.release()
            yield self._step(stage, depth, entries.pop(), chunks, advance)
        self._weights.release()

    def _shelve(self, key: str, chunk: Chunk) -> Chunk:
        if not chunk.state.is_floating_point():
            return chunk
        self._shelf[key] = halved(chunk.state)
        return replace(chunk, state=torch.empty(0))

    def _head(self, chunks: list[Chunk]) -> Iterator[list[Use]]:
        stage = Stage(self._graph.head, "", self._settings)
        is_embedding = self._settings.model.purpose == "embedding"

        def differentiate(job: tuple[int, int, Tensor]) -> tuple[int, list[Use]]:
            index, part, rows = job
            # Most of a logit gradient's values are too small beside its largest to survive 8 bits.
            products, state = _Differentiated(self._weights, None), _leaf(rows.clone())
            output = Chunk(state, {}).after(stage, products).state
            push = _push(output.detach(), is_embedding, np.random.default_rng([index, part]))
            rows.copy_(torch.autograd.grad(output, state, push)[0])
            return len(output), products.uses

        at_once = 1 << 30 if is_embedding else max(64, _LOGITS_AT_ONCE // self._settings.vocabulary)
        jobs = [
            (index, part, rows)
            for index, chunk in enumerate(chunks)
            for part, rows in enumerate(torch.split(chunk.state, at_once))
        ]
        chunks[:] = [Chunk(chunk.state, {}) for chunk in chunks]
        for count, uses in in_order(self._pool, differentiate, jobs, self._ahead):
            self.predictions += count
            yield uses

    def _step(
        self,
        stage: Stage,
        depth: int,
        entries: list[Chunk],
        gradients: list[Chunk],
        advance: Callable[[int], None],
    ) -> Iterator[list[Use]]:
        @cache
        def transposed(name: str, expert: int | None) -> Rough:
            return Rough.of(self._weights.matrix(name, expert).T)

        def differentiate(index: int) -> list[Use]:
            entry, later = entries[index], gradients[index]
            products = _Differentiated(self._weights, transposed if multiplies_bytes() else None)
            state = widened(self._shelf[f"{depth}/{index}"]) if depth else entry.state
            before = Chunk(_leaf(state), {key: _leaf(value) for key, value in entry.carried.items()})
            after = before.after(stage, products)
            torch.autograd.backward(
                [after.state, *(after.carried[key] for key in later.carried)],
                [later.state, *later.carried.values()],
            )
            carried = {key: value.grad for key, value in before.carried.items() if value.grad is not None}
            gradients[index] = Chunk(state if before.state.grad is None else before.state.grad, carried)
            return products.uses

        for uses in in_order(self._pool, differentiate, range(len(entries)), self._ahead):
            advance(3)
            yield uses
