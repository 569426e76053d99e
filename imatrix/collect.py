"""Running calibration text through a model and summing what each matrix sees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ggufkit.format.model import Model
from ggufkit.forward.cpu import product_rate
from ggufkit.forward.graph import Graph
from ggufkit.forward.runner import Measurement, Runner
from ggufkit.forward.settings import Settings
from ggufkit.imatrix.matrix import Entry
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter

_OUTPUT = "output.weight"
_SHARE_OF_TIME_IN_PRODUCTS = 0.85


class _SquareSums:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.entries: dict[str, Entry] = {}

    def measure(self, x: Tensor) -> np.ndarray:
        values = x.numpy()
        return np.asarray(np.einsum("tc,tc->c", values, values))

    def add(self, measurement: Measurement) -> None:
        name = measurement.name
        if not np.isfinite(measurement.statistic).all():
            raise GgufkitError(
                f"The input of {name} became NaN or infinite during calibration.",
                "A weight before it is broken: `gguf convert` or `gguf verify` names the tensor.",
            )
        if name not in self.entries:
            tensor = self._model.tensors[name]
            self.entries[name] = Entry(
                np.zeros((tensor.matrix_count, tensor.row_length)), np.zeros(tensor.matrix_count, np.int64)
            )
        self.entries[name].sums[measurement.expert] += measurement.statistic
        self.entries[name].counts[measurement.expert] += measurement.tokens


def estimate_seconds(
    settings: Settings, chunks: Sequence[Sequence[int]], threads: int, kind: torch.dtype = torch.float32
) -> float:
    share_of_experts = settings.experts_used / settings.experts if settings.experts else 1
    weights = sum(
        tensor.weight_count * (share_of_experts if tensor.matrix_count > 1 else 1)
        for name, tensor in settings.model.tensors.items()
        if "blk." in name
    )
    attention = 2 * settings.layers * settings.q_width
    operations = sum(2 * len(chunk) * (weights + attention * len(chunk)) for chunk in chunks)
    if settings.model.purpose == "encoder-decoder":
        operations /= 2  # each token passes through one of the two stacks
    return operations / (product_rate(threads, kind) * _SHARE_OF_TIME_IN_PRODUCTS)


def collect(
    settings: Settings,
    graph: Graph,
    chunks: Sequence[Sequence[int]],
    threads: int,
    process_output: bool,
    reporter: Reporter,
) -> dict[str, Entry]:
    runner, sums = Runner(settings, graph, threads), _SquareSums(settings.model)
    states = runner.final_states(chunks, sums, reporter.task("Calibrating", runner.layer_steps * len(chunks)))
    # Only the head's input is needed, so the head itself never runs.
    if process_output and _OUTPUT in settings.model.tensors:
        for state in states:
            sums.add(Measurement(_OUTPUT, 0, len(state), sums.measure(state)))
    return {name: entry for name, entry in sums.entries.items() if "blk." in name or name == _OUTPUT}
