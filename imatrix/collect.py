"""Running calibration text through a model and summing the squares of each matrix's inputs."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.batch import Chunks
from ggufkit.engine.device import CPU, Device
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Network
from ggufkit.engine.runner import Runner, run_head
from ggufkit.engine.spans import draft_chunk
from ggufkit.engine.weights import Weights
from ggufkit.imatrix.coverage import report_idle_layers
from ggufkit.imatrix.statistics import Entry, require_storable
from ggufkit.runtime.errors import BrokenModelError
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
) -> dict[str, Entry]:
    """The layers' entries, in the model's order. `process_output` adds that of a head that is not tied.

    Those of a `draft` follow. It runs on the hidden states that this pass leaves.
    """
    stages = len(network.layer_stages) + (len(draft.layer_stages) if draft else 0)
    advance = reporter.task("Calibrating", stages * len(chunks))

    def run(part: Network, chunks: Chunks, work: str) -> Iterator[Tensor]:
        sums = _SquareSums(part, machine.device, store)
        return Runner(part, machine).final_states(chunks, store.part(work), sums, advance)

    final: Iterable[Tensor] = run(network.without_final_norm if draft else network, chunks, "forward")
    if draft:
        states = store.part("states")
        states.update((f"{index}", hidden.numpy()) for index, hidden in enumerate(final))
        reads = [partial(states.__getitem__, f"{index}") for index in range(len(chunks))]
        run(draft, list(map(draft_chunk, chunks, reads)), "draft")
        matmuls, norm = Matmuls(Weights(network, CPU)), network.stages[-1]
        final = (run_head(network, torch.from_numpy(read()), matmuls, norm) for read in reads)
    wanted = set(network.layer_matrices)
    for head in network.head.matrices if process_output else ():  # its input is enough, so it never runs
        sums = _SquareSums(network, CPU, store)
        for hidden in final:
            sums.add(head.name, 0, len(hidden), sums.measure(hidden))
        sums.end_layer()
        wanted.add(head.name)
    names = [
        *(name for name in network.model.tensors if name in wanted),
        *(draft.layer_matrices if draft else ()),
    ]
    if not draft:
        report_idle_layers(network, reporter)
    return {n: Entry(store[f"sums/{n}"], store[f"counts/{n}"]) for n in names if f"sums/{n}" in store}


class _SquareSums:
    """Sums on the device, and stores each layer's entries when it ends."""

    def __init__(self, network: Network, device: Device, store: Store) -> None:
        self._network = network
        self._device = device
        self._store = store
        self._open: dict[str, tuple[Tensor, np.ndarray]] = {}

    def measure(self, x: Tensor) -> Tensor:
        return self._device.column_squares(x)

    def add(self, name: str, expert: int, tokens: int, statistic: Tensor) -> None:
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
        for name, (on_device, counts) in self._open.items():
            if not np.isfinite(sums := on_device.cpu().double().numpy()).all():
                raise BrokenModelError(
                    f"The input of {name} became NaN or infinite during calibration.",
                    "A weight before it is broken: `gguf convert` or `gguf verify` names the tensor.",
                )
            require_storable(name, sums)
            self._store[f"sums/{name}"], self._store[f"counts/{name}"] = sums, counts
        self._open.clear()
