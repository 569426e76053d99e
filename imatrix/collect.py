"""Running calibration text through a model and summing what each matrix sees."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ggufkit.format.model import Model
from ggufkit.forward.cpu import product_rate
from ggufkit.forward.graph import Graph
from ggufkit.forward.runner import Runner
from ggufkit.forward.settings import read_settings
from ggufkit.imatrix.matrix import Entry
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter

_OUTPUT = "output.weight"
_SHARE_OF_TIME_IN_PRODUCTS = 0.85


class _SquareSums:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def measure(self, x: Tensor) -> np.ndarray:
        values = x.numpy()
        return np.asarray(np.einsum("tc,tc->c", values, values))

    def add(self, name: str, statistic: np.ndarray, tokens: int) -> None:
        if not np.isfinite(statistic).all():
            raise GgufkitError(
                f"The input of {name} became NaN or infinite during calibration.",
                "A weight before it is broken: `gguf convert` or `gguf verify` names the tensor.",
            )
        if name not in self.entries:
            self.entries[name] = Entry(np.zeros((1, len(statistic))), np.zeros(1, np.int64))
        self.entries[name].sums[0] += statistic
        self.entries[name].counts[0] += tokens


def estimate_seconds(model: Model, chunks: Sequence[Sequence[int]], threads: int) -> float:
    settings = read_settings(model)
    weights = sum(tensor.weight_count for name, tensor in model.tensors.items() if name.startswith("blk."))
    attention = 2 * settings.layers * settings.q_width
    operations = sum(2 * len(chunk) * (weights + attention * len(chunk)) for chunk in chunks)
    return operations / (product_rate(threads) * _SHARE_OF_TIME_IN_PRODUCTS)


def collect(
    model: Model,
    graph: Graph,
    chunks: Sequence[Sequence[int]],
    threads: int,
    process_output: bool,
    reporter: Reporter,
) -> dict[str, Entry]:
    runner, sums = Runner(model, graph, threads), _SquareSums()
    states = runner.final_states(chunks, sums, reporter.task("Calibrating", runner.layer_steps * len(chunks)))
    # Only the head's input is needed, so the head itself never runs.
    if process_output and _OUTPUT in model.tensors:
        for state in states:
            sums.add(_OUTPUT, sums.measure(state), len(state))
    return sums.entries
