"""The forward pass. Each step runs over all batches before the next, so few weights are ever loaded."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np
from torch import Tensor

from ggufkit.engine.activations import HIDDEN, ActivationStore
from ggufkit.engine.batch import Batch, Chunks, Tokens, batched
from ggufkit.engine.device import CPU, Bits
from ggufkit.engine.footprint import batch_tokens
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Network, Stage
from ggufkit.engine.ops import run_stage
from ggufkit.engine.partial_loading import NotLoadedError, PartialLoad, PartialMatmuls
from ggufkit.engine.weights import Weights
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.storage.store import Store

Advance = Callable[[int], None]
Addition = Callable[[], None]


class Observer(Protocol):
    """Gathers statistics of the inputs of matmuls."""

    def measure(self, name: str, expert: int, x: Tensor, tokens: Tokens) -> Addition:
        """Called on worker threads with one batch's input, [tokens, columns].

        The additions are made in the order of the batches, so sums do not depend on which worker was first.
        """

    def end_layer(self) -> None:
        """Called before the store is saved."""


def make_batches(network: Network, chunks: Chunks, machine: Machine) -> list[Batch]:
    """A rank may have no chunks."""
    device = machine.device
    groups = batched(chunks, batch_tokens(network, chunks, device)) if chunks else []
    return [device.retrying(partial(Batch.of, group, network, device)) for group in groups]


def run_head(network: Network, hidden: Tensor, matmuls: Matmuls, stage: Stage | None = None) -> Tensor:
    """On some rows of one sequence's final hidden states. `stage` is another step that needs no context."""
    tokens = Tokens.of([range(len(hidden))], matmuls.weights.device)
    batch = Batch((tokens,) * len(network.graph.stacks))
    return run_stage(stage or network.head, batch, {HIDDEN: hidden[None]}, matmuls)[HIDDEN].squeeze(0)


class Runner:
    def __init__(self, network: Network, machine: Machine, bits: Bits = 32) -> None:
        self._network = network
        self._machine = machine
        self._weights = Weights(network, machine.device, bits, machine.weight_room, machine.ahead)

    def final_states(
        self,
        chunks: Chunks,
        store: Store,
        observer: Observer | None = None,
        advance: Advance = lambda _: None,
    ) -> Iterator[Tensor]:
        """Runs all layers, and gives each chunk's input of the head, in main memory.

        Chunks share no context. `advance` counts each chunk once for each of the network's `layer_stages`.
        """
        device, batches = self._machine.device, make_batches(self._network, chunks, self._machine)
        activations = ActivationStore(store, device, self._machine.group)
        self.run(batches, activations, observer, advance)
        activations.flush()
        stored = ActivationStore(store, CPU)
        each = (batch.stacks[-1].sequences(stored.tensor(f"{index}")) for index, batch in enumerate(batches))
        return chain.from_iterable(each)

    def head(self, hidden: Tensor) -> Tensor:
        """The logits for some rows of `final_states`, in main memory. The head's weights stay loaded."""
        device, matmuls = self._machine.device, Matmuls(self._weights)
        return device.retrying(lambda: run_head(self._network, device.upload(hidden), matmuls).cpu())

    def outputs(self, chunks: Chunks, advance: Advance = lambda _: None) -> list[np.ndarray]:
        """The head's output for each of a few chunks: a language model's logits, [tokens, vocabulary].

        An encoder-decoder has rows for the decoder's tokens only, and an embedding model's are pooled.
        """
        states = self.final_states(chunks, Store(), advance=advance)
        with self._machine.workers(len(chunks)) as pool:
            return [output.numpy() for output in self._machine.map(pool, self.head, states)]

    def run(
        self,
        batches: Sequence[Batch],
        activations: ActivationStore,
        observer: Observer | None,
        advance: Advance,
        before_stage: Callable[[Stage], None] = lambda stage: None,
    ) -> None:
        """Leaves each batch's activations under its index. Skips the layers that an earlier run finished."""
        blocks, weights, done = self._network.blocks, self._weights, activations.steps_done("forward")
        advance(sum(map(len, batches)) * sum(len(block) for block in blocks[:done] if block[0].prefix))
        with self._machine.workers(len(batches)) as pool, ThreadPoolExecutor(1) as reader:
            for index in activations.steps_left("forward", len(blocks)):
                weights.upload(blocks[index])
                prefetch = reader.submit(weights.prefetch, [*blocks, []][index + 1])
                for stage in blocks[index]:
                    before_stage(stage)
                    self._run_stage(stage, batches, activations, observer, advance, pool)
                weights.release(prefetch.result())
                if observer:
                    observer.end_layer()

    def _run_stage(
        self,
        stage: Stage,
        batches: Sequence[Batch],
        activations: ActivationStore,
        observer: Observer | None,
        advance: Advance,
        pool: Executor,
    ) -> None:
        device, room, weights = self._machine.device, self._machine.weight_room, self._weights

        def run_batch(load: PartialLoad | None, index: int) -> list[Addition]:
            measured, before, done = [], activations.get(f"{index}"), activations.get(f"partial {index}")

            def hook(name: str, expert: int, x: Tensor, tokens: Tokens) -> None:
                if observer:
                    measured.append(observer.measure(name, expert, x, tokens))

            matmuls = PartialMatmuls(weights, hook, load, done) if load else Matmuls(weights, hook)
            try:
                activations.put(f"{index}", run_stage(stage, batches[index], before, matmuls), before)
                activations.put(f"partial {index}", {})
            except NotLoadedError as stopped:
                activations.put(f"partial {index}", stopped.done, done)
            return measured

        is_partial = not weights.are_resident and stage.prefix and weights.bytes_of([stage]) > room
        is_done = not batches
        while not is_done:
            load = PartialLoad(room) if is_partial else None
            results = device.map(pool, partial(run_batch, load), range(len(batches)), 2 * self._machine.ahead)
            for batch, measured in zip(batches, results, strict=True):
                for add in measured:
                    add()
                if is_done := load is None or load.is_last:
                    advance(len(batch) if stage.prefix else 0)
            if not weights.are_resident:
                weights.release()
                return_freed_memory()
