"""Running calibration text through a model and summing the squares of each matrix's inputs."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.batch import Chunks, Tokens
from ggufkit.engine.components import ComponentSums, stored_components
from ggufkit.engine.device import CPU, Bits, Device
from ggufkit.engine.footprint import IMATRIX_BITS
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Network, head_name
from ggufkit.engine.runner import Addition, Runner, run_head
from ggufkit.engine.spans import draft_chunk
from ggufkit.engine.weights import Weights
from ggufkit.imatrix.coverage import report_idle_layers
from ggufkit.imatrix.statistics import Entry, require_storable
from ggufkit.runtime.errors import BrokenModelError
from ggufkit.runtime.group import Group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store


def collect(
    network: Network,
    chunks: Chunks,
    machine: Machine,
    store: Store,
    process_output: bool,
    reporter: Reporter,
    draft: Network | None = None,
    with_components: bool = False,
    bits: Bits = IMATRIX_BITS,
) -> dict[str, Entry]:
    """The layers' entries, in the model's order. `process_output` adds that of a head that is not tied.

    Those of a `draft` follow. It runs on the hidden states that this pass leaves. `with_components` adds the
    entry of any head, and the principal components, which are read from the store when they are needed.
    Each rank runs its share of the chunks, and gets the entries of them all.
    """
    chunks = machine.group.share(chunks)
    stages = len(network.layer_stages) + (len(draft.layer_stages) if draft else 0)
    advance = reporter.task("Calibrating", stages * len(chunks))

    def run(part: Network, chunks: Chunks, work: str) -> Iterator[Tensor]:
        sums = _Sums(part, machine.device, machine.group, store, with_components)
        return Runner(part, machine, bits).final_states(chunks, store.part(work), sums, advance)

    final: Iterable[Tensor] = run(network.without_final_norm if draft else network, chunks, "forward")
    if draft:
        states = store.part("states")
        states.update((f"{index}", hidden.numpy()) for index, hidden in enumerate(final))
        reads = [partial(states.__getitem__, f"{index}") for index in range(len(chunks))]
        run(draft, list(map(draft_chunk, chunks, reads)), "draft")
        matmuls, norm = Matmuls(Weights(network, CPU)), network.stages[-1]
        final = (run_head(network, torch.from_numpy(read()), matmuls, norm) for read in reads)
    wanted = set(network.layer_matrices)
    heads = [head.name for head in network.head.matrices] if process_output else []
    heads += [own] if with_components and (own := head_name(network.model)) and own not in heads else []
    for head in heads:  # its input is enough, so it never runs
        sums = _Sums(network, CPU, machine.group, store, with_components)
        with machine.workers(machine.threads):  # which keeps this thread to one core, as a worker is
            for hidden in final:
                sums.measure(head, 0, hidden, Tokens.of([range(len(hidden))], CPU))()
            sums.end_layer()
        wanted.add(head)
    names = [
        *(name for name in network.model.tensors if name in wanted),
        *(draft.layer_matrices if draft else ()),
    ]
    if not draft:
        report_idle_layers(network, reporter)
    return {name: _entry(store, name) for name in names if f"sums/{name}" in store}


def _entry(store: Store, name: str) -> Entry:
    return Entry(store[f"sums/{name}"], store[f"counts/{name}"], stored_components(store, name))


class _Sums:
    """Sums on the device, and stores each layer's entries when it ends."""

    def __init__(
        self, network: Network, device: Device, group: Group, store: Store, with_components: bool
    ) -> None:
        self._network = network
        self._device = device
        self._group = group
        self._store = store
        self._open: dict[str, tuple[Tensor, np.ndarray]] = {}
        self._components = ComponentSums(network, device, group) if with_components else None

    def measure(self, name: str, expert: int, x: Tensor, tokens: Tokens) -> Addition:
        squares = self._device.column_squares(x)
        more = self._components.measure(name, x, tokens) if self._components else None
        return partial(self._add, name, expert, len(x), squares, more)

    def _add(self, name: str, expert: int, tokens: int, statistic: Tensor, more: Addition | None) -> None:
        if more:
            more()
        if name not in self._open:
            experts, device = self._network.experts(name), self._device
            zeros = device.retrying(
                lambda: statistic.new_zeros(experts, len(statistic), dtype=device.widest_float)
            )
            self._open[name] = zeros, np.zeros(experts, np.int64)
        sums, counts = self._open[name]
        sums[expert].add_(statistic)
        counts[expert] += tokens

    def end_layer(self) -> None:
        own = self._open.items()
        squares = self._group.all_reduce({name: sums.cpu().double().numpy() for name, (sums, _) in own})
        counts = self._group.all_reduce({name: tokens for name, (_, tokens) in own})
        for name, sums in squares.items():
            if not np.isfinite(sums).all():
                raise BrokenModelError(
                    f"The input of {name} became NaN or infinite during calibration.",
                    "A weight before it is broken: `gguf convert` or `gguf verify` names the tensor.",
                )
            require_storable(name, sums)
            self._store[f"sums/{name}"], self._store[f"counts/{name}"] = sums, counts[name]
        if self._components:
            self._components.move_to(self._store)
        self._open.clear()
