"""How much an error in each matrix moves the model's output, from one backward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.backward import Backward, Gradient
from ggufkit.engine.batch import Chunks
from ggufkit.engine.components import ComponentSums
from ggufkit.engine.device import CPU, Device
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.format.model import Floats, TensorInfo
from ggufkit.quantize.gptq.yaqa import GradientHessians, HessianCollector
from ggufkit.runtime.errors import BrokenModelError
from ggufkit.runtime.group import Group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

_TOKENS = 64 * 512  # twice as many would lower the loss by one percent


@dataclass
class Sensitivity:
    """An error e in column j of a typical row adds columns[j] × e² to the KL divergence, over all rows.

    `rows` says how that is shared among them. `first_token` is how much more the output for a chunk's
    first token counts than another's, since it is the attention sink.
    """

    columns: np.ndarray  # [expert, column]
    rows: np.ndarray  # [expert, row]
    squares: np.ndarray  # [expert, column]: of the inputs, as an imatrix sums them
    counts: np.ndarray  # [expert]: tokens
    first_token: float = 0.0

    @classmethod
    def empty(cls, tensor: TensorInfo, experts: int = 1) -> "Sensitivity":
        columns, squares = np.zeros((2, experts, tensor.row_length))
        return cls(
            columns, np.zeros((experts, tensor.row_count // experts)), squares, np.zeros(experts, np.int64)
        )

    def importance(self) -> Floats:
        """The columns, as the plain encoders take an imatrix."""
        return np.asarray(self.columns / self.columns.max().clip(min=1e-300), np.float32)


@dataclass(frozen=True)
class Measurements:
    """All that `measure_sensitivities` has stored."""

    arrays: Mapping[str, np.ndarray]

    @property
    def hessians(self) -> GradientHessians:
        return GradientHessians(self.arrays)

    @cached_property
    def sensitivities(self) -> dict[str, Sensitivity]:
        names = sorted(key.split("/", 2)[2] for key in self.arrays if key.startswith("sensitivity/columns/"))
        found = {name: _stored(self.arrays, name) for name in names}
        for sums in found.values():
            sums.columns = sums.columns / (2 * int(self.arrays["predictions"]))
            sums.first_token = sums.first_token / total if (total := sums.rows.sum()) else 1.0
        return found


def sample_and_rest(chunks: Chunks) -> list[list[Sequence[int]]]:
    """The chunks that the backward pass takes, spread over the text without a period, and the others."""
    order = np.random.default_rng(0).permutation(len(chunks))
    count = max(1, int((np.cumsum([len(chunks[index]) for index in order]) <= _TOKENS).sum()))
    return [[chunks[index] for index in sorted(part)] for part in (order[:count], order[count:])]


def measure_sensitivities(
    network: Network,
    chunks: Chunks,
    machine: Machine,
    store: Store,
    reporter: Reporter,
    *,
    hessians: bool,
    for_allocation: bool,
) -> Store:
    """Gives the part of the store that `Measurements` reads. `hessians` also sums those that GPTQ needs."""
    found, work = store.part("found"), store.part("backward")
    for _ in store.steps_left(1):
        with machine.workers(machine.threads) as pool:
            backward = Backward(network, chunks, machine, pool, work)
            collector = HessianCollector(network, pool, machine, found, for_allocation)
            components = ComponentSums(network, machine.device, machine.group)
            for step in backward.run(partial(reporter.task, "Measuring sensitivities")):
                sums = _StepSums(network, machine.device)
                for gradient in (gradient for gradients in step for gradient in gradients):
                    sums.add(gradient)
                    if not gradient.is_lookup:
                        measure = partial(components.measure, gradient.name, gradient.x, gradient.tokens)
                        machine.device.retrying(measure)()
                    if hessians:
                        collector.add(gradient)
                sums.add_to(found, machine.group)
                components.move_to(found)
                collector.end_step()
            collector.end()
        found["predictions"] = np.array(backward.predictions)
        work.clear()
    return found


def _stored(arrays: Mapping[str, np.ndarray], name: str) -> Sensitivity:
    parts: list[Any] = [arrays[f"sensitivity/{field.name}/{name}"][()] for field in fields(Sensitivity)]
    return Sensitivity(*parts)


class _StepSums:
    """One step's part of the sensitivities, which is summed on the device."""

    def __init__(self, network: Network, device: Device) -> None:
        self._network = network
        self._device = device
        self._found: dict[str, Sensitivity] = {}
        self._sums: dict[tuple[str, int], Tensor] = {}

    def add(self, gradient: Gradient) -> None:
        name, expert, network = gradient.name, gradient.expert, self._network
        if name not in self._found:
            self._found[name] = Sensitivity.empty(network.model.tensors[name], network.experts(name))
        if gradient.is_lookup:  # in main memory, where the ids are
            grad = self._device.retrying(gradient.grad_output.cpu)
            self._found[name].columns[0] += CPU.column_squares(grad).numpy()
            np.add.at(self._found[name].rows[0], gradient.x.numpy(), CPU.column_squares(grad.T).numpy())
            return
        self._found[name].counts[expert] += len(gradient.x)
        total = self._sums.get((name, expert), 0)
        self._sums[name, expert] = self._device.retrying(lambda: total + self._terms(gradient))

    def _terms(self, gradient: Gradient) -> Tensor:
        """Its columns, squares, rows and first token, one after another."""
        device = self._device
        tokens = gradient.tokens
        energies = self._device.column_squares(gradient.grad_output.T)
        columns = device.matmul(torch.stack([energies, torch.ones_like(energies)]), gradient.x.square().T)
        firsts = energies * tokens.unpad((tokens.positions == 0) * tokens.lengths)
        terms = [*columns, device.column_squares(gradient.grad_output), firsts.sum(0, keepdim=True)]
        return torch.cat(terms).to(device.widest_float)

    def add_to(self, store: Store, group: Group) -> None:
        for (name, expert), total in self._sums.items():
            found, terms = self._found[name], total.cpu().numpy()
            found.columns[expert] += terms[: (width := found.columns.shape[1])]
            found.squares[expert] += terms[width : 2 * width]
            found.rows[expert] += terms[2 * width : -1]
            found.first_token += float(terms[-1])
        own = {
            (name, field.name): np.asarray(getattr(found, field.name))
            for name, found in self._found.items()
            for field in fields(found)
        }
        for (name, part), values in group.all_reduce(own).items():
            if part != "first_token" and not np.isfinite(values).all():
                raise BrokenModelError(
                    f"The values around {name} became NaN or infinite during calibration.",
                    "A weight is broken: `gguf convert` or `gguf verify` names the tensor.",
                )
            key = f"sensitivity/{part}/{name}"
            store[key] = np.asarray(values + store.get(key, 0))
