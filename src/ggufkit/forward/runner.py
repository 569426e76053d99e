"""Takes each step over all chunks before the next, so only one step's weights are ever in memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ggufkit.forward.cpu import chunk_workers
from ggufkit.forward.graph import Graph, Stage
from ggufkit.forward.ops import Ops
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


@dataclass
class _Chunk:
    state: Tensor
    carried: dict[str, Tensor]


class Runner:
    def __init__(self, settings: Settings, graph: Graph, threads: int) -> None:
        self._stages = list(graph.body(settings))
        self._head = Stage(graph.head, "", settings)
        self._not_in_body = graph.not_in_body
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
        chunks = [
            _Chunk(ids, {"ids": ids})
            for ids in (torch.tensor(chunk, dtype=torch.int64) for chunk in token_ids)
        ]
        with chunk_workers(self._threads, len(chunks)) as pool:
            for stage in stages:
                self._take_step(pool, stage, chunks, observer, advance if stage.prefix else None)
        if unread := sorted(name for name in self._weights.unread if not name.startswith(self._not_in_body)):
            raise GgufkitError(f"The model has tensors that its forward pass never reads: {listing(unread)}.")
        return [chunk.state for chunk in chunks]

    def _take_step(
        self,
        pool: Executor,
        stage: Stage,
        chunks: list[_Chunk],
        observer: Observer | None,
        advance: Callable[[int], None] | None,
    ) -> None:
        for measurements in in_order(
            pool, partial(self._step_one, stage, observer), chunks, ahead=2 * self._threads
        ):
            if observer:
                for measurement in measurements:
                    observer.add(measurement)
            if advance:
                advance(1)
        self._weights.release()

    def _step_one(self, stage: Stage, observer: Observer | None, chunk: _Chunk) -> list[Measurement]:
        measurements = []

        def tap(name: str, expert: int, x: Tensor) -> None:
            if observer:
                measurements.append(Measurement(name, expert, len(x), observer.measure(x)))

        with np.errstate(all="ignore"):  # callers judge results that are not finite
            chunk.state = stage.step(
                Ops(self._weights, stage.settings, stage.prefix, tap, chunk.carried), chunk.state
            )
        return measurements
