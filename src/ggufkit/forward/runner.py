"""Takes each step over all chunks before the next, so only one step's weights are ever in memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ggufkit.format.model import Model
from ggufkit.forward.cpu import chunk_workers
from ggufkit.forward.graph import Graph, Step
from ggufkit.forward.ops import Ops
from ggufkit.forward.settings import read_settings
from ggufkit.forward.weights import Weights
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.threads import in_order

_HEAD_PREFIX = "output."


class Observer(Protocol):
    """Gathers a statistic of the inputs of matrix products."""

    def measure(self, x: Tensor) -> np.ndarray:
        """The statistic of one chunk's input, [tokens, columns]. Called on worker threads."""

    def add(self, name: str, statistic: np.ndarray, tokens: int) -> None:
        """Called in the order of the chunks, so sums do not depend on which worker finished first."""


class Runner:
    def __init__(self, model: Model, graph: Graph, threads: int) -> None:
        self.settings = read_settings(model)
        self._graph = graph
        self._threads = threads
        self._weights = Weights(model)

    @property
    def layer_steps(self) -> int:
        """How often `final_states` advances for each chunk."""
        return self.settings.layers * len(self._graph.layer)

    def final_states(
        self,
        chunks: Sequence[Sequence[int]],
        observer: Observer | None = None,
        advance: Callable[[int], None] = lambda amount: None,
    ) -> list[Tensor]:
        """The head's input for each chunk of token ids. Chunks share no context."""
        states = [torch.tensor(chunk, dtype=torch.int64) for chunk in chunks]
        with chunk_workers(self._threads, len(chunks)) as pool:
            for prefix, step in self._graph.body(self.settings.layers):
                for index, state in enumerate(self._take_step(pool, prefix, step, states, observer)):
                    states[index] = state
                    if prefix:
                        advance(1)
        if unread := sorted(name for name in self._weights.unread if not name.startswith(_HEAD_PREFIX)):
            raise GgufkitError(f"The model has tensors that its forward pass never reads: {listing(unread)}.")
        return states

    def logits(self, chunks: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """[tokens, vocabulary] for each chunk."""
        states = self.final_states(chunks)
        with chunk_workers(self._threads, len(chunks)) as pool:
            return [logits.numpy() for logits in self._take_step(pool, "", self._graph.head, states, None)]

    def _take_step(
        self, pool: Executor, prefix: str, step: Step, states: list[Tensor], observer: Observer | None
    ) -> Iterator[Tensor]:
        work = partial(self._step_one_chunk, prefix, step, observer)
        for state, measured in in_order(pool, work, states, ahead=2 * self._threads):
            if observer:
                for name, statistic, tokens in measured:
                    observer.add(name, statistic, tokens)
            yield state
        self._weights.release()

    def _step_one_chunk(
        self, prefix: str, step: Step, observer: Observer | None, state: Tensor
    ) -> tuple[Tensor, list[tuple[str, np.ndarray, int]]]:
        measured: list[tuple[str, np.ndarray, int]] = []

        def tap(name: str, x: Tensor) -> None:
            if observer:
                measured.append((name, observer.measure(x), len(x)))

        with np.errstate(all="ignore"):  # callers judge results that are not finite
            return step(Ops(self._weights, self.settings, prefix, tap), state), measured
