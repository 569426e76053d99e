"""Takes each step over all chunks before the next, so only one step's weights are ever in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from ggufkit.forward.chunk import Chunk
from ggufkit.forward.cpu import chunk_workers
from ggufkit.forward.graph import Graph, Stage
from ggufkit.forward.products import Products
from ggufkit.forward.settings import Settings
from ggufkit.forward.weights import Weights
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.threads import in_order


@dataclass(frozen=True)
class Measurement:
    name: str
    expert: int
    tokens: int
    statistic: np.ndarray


class Observer(Protocol):
    """Gathers a statistic of the inputs of matrix products."""

    def measure(self, x: Tensor) -> np.ndarray:
        """The statistic of one chunk's input, [tokens, columns]. Called on worker threads."""

    def add(self, measurement: Measurement) -> None:
        """Called in the order of the chunks, so sums do not depend on which worker finished first."""


def require_all_read(weights: Weights, graph: Graph) -> None:
    if unread := sorted(name for name in weights.unread if not name.startswith(graph.not_in_body)):
        raise GgufkitError(f"The model has tensors that its forward pass never reads: {listing(unread)}.")


class Runner:
    def __init__(self, settings: Settings, graph: Graph, threads: int) -> None:
        self._graph = graph
        self._stages = list(graph.body(settings))
        self._head = Stage(graph.head, "", settings)
        self._threads = threads
        self._weights = Weights(settings.model)

    @property
    def layer_steps(self) -> int:
        """How often `final_states` advances for each chunk."""
        return sum(bool(stage.prefix) for stage in self._stages)

    def final_states(
        self,
        chunks: Sequence[Sequence[int]],
        observer: Observer | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> list[Tensor]:
        """The head's input for each chunk of token ids. Chunks share no context."""
        return self._run(self._stages, chunks, observer, advance)

    def head(self, state: Tensor) -> Tensor:
        """The logits for some rows of a final state. The head's weights stay loaded."""
        return Chunk(state, {}).after(self._head, Products(self._weights)).state

    def outputs(
        self, chunks: Sequence[Sequence[int]], advance: Callable[[int], None] | None = None
    ) -> list[np.ndarray]:
        """The head's output for each chunk: a language model's logits, [tokens, vocabulary].

        An encoder-decoder has rows for the decoder's tokens only, and an embedding model's are pooled.
        """
        return [state.numpy() for state in self._run([*self._stages, self._head], chunks, None, advance)]

    def _run(
        self,
        stages: Sequence[Stage],
        token_ids: Sequence[Sequence[int]],
        observer: Observer | None,
        advance: Callable[[int], None] | None,
    ) -> list[Tensor]:
        chunks = [Chunk.of(ids) for ids in token_ids]
        with chunk_workers(self._threads, len(chunks)) as pool:
            for stage in stages:
                steps = in_order(pool, partial(self._step, stage, observer), chunks, ahead=2 * self._threads)
                for index, (chunk, measurements) in enumerate(steps):
                    chunks[index] = chunk
                    if observer:
                        for measurement in measurements:
                            observer.add(measurement)
                    if advance and stage.prefix:
                        advance(1)
                self._weights.release()
        require_all_read(self._weights, self._graph)
        return [chunk.state for chunk in chunks]

    def _step(self, stage: Stage, observer: Observer | None, chunk: Chunk) -> tuple[Chunk, list[Measurement]]:
        measurements = []

        def tap(name: str, expert: int, x: Tensor) -> None:
            if observer:
                measurements.append(Measurement(name, expert, len(x), observer.measure(x)))

        return chunk.after(stage, Products(self._weights, tap)), measurements
