"""Quantizing a model in the order that it runs, each matrix calibrated on the quantized ones before it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean

import numpy as np
import torch

from ggufkit.engine.activations import ActivationStore
from ggufkit.engine.batch import Chunks
from ggufkit.engine.cpu import all_threads
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network, Stage
from ggufkit.engine.weights import load
from ggufkit.format.model import Floats, Tensor
from ggufkit.quantize.codecs.blocks import shifted
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.encoding import check_range
from ggufkit.quantize.gptq.factors import Factor, Grouping, Hessian, factorise_columns, no_feedback
from ggufkit.quantize.gptq.inputs import LayerInputs, Statistics
from ggufkit.quantize.gptq.rounding import round_matrix
from ggufkit.quantize.gptq.yaqa import ROW_BLOCK
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.sensitivity import Measurements
from ggufkit.quantize.writing import PlanWriter
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

_ENOUGH_TOKENS_PER_COLUMN = 4
_CHECKED_ROWS = 2
_CORRECTION = 0.5  # how far weights move toward those that would undo the errors of earlier layers


def run_gptq(
    network: Network,
    chunks: Chunks,
    writer: PlanWriter,
    measurements: Measurements,
    machine: Machine,
    store: Store,
    reporter: Reporter,
) -> Mapping[str, np.ndarray]:
    """Gives `writer` each matrix that the forward pass uses. Returns how many tokens each expert saw."""
    with machine.workers(machine.threads) as pool:
        activations = ActivationStore(store, machine.device)
        inputs = LayerInputs(network, chunks, machine, pool, activations)
        gptq = _Gptq(network, writer, measurements, inputs, machine, pool, store)
        gptq.write_finished()
        stages = [*network.stages, network.head]
        advance = reporter.task("Running GPTQ", len(stages))
        advance(activations.steps_done("gptq"))
        for index in activations.steps_left("gptq", len(stages)):
            if index == 0:
                gptq.quantize_embeddings()
            gptq.quantize_stage(stages[index])
            advance(1)
    return store.part("tokens")


@dataclass(frozen=True)
class _Gptq:
    network: Network
    writer: PlanWriter
    measurements: Measurements
    inputs: LayerInputs
    machine: Machine
    pool: Executor
    store: Store

    def write_finished(self) -> None:
        """What an interrupted run had quantized."""
        pieces = [key.rsplit("/", 1) for key in self.store.part("rounded")]
        for name, row in pieces:
            parts = (self.store[f"{kind}/{name}/{row}"] for kind in ("rounded", "intended"))
            self.writer.put(name, int(row), QuantizedTensor(*parts))
        for name in {name for name, _ in pieces}:
            self.inputs.weights.substitute(self.writer.close(name))

    def quantize_embeddings(self) -> None:
        for name in sorted(self._waiting()):
            if hessian := self.measurements.hessians.embedding(name):
                self._quantize([name], Statistics({0: hessian}))

    def quantize_stage(self, stage: Stage) -> None:
        waiting, is_head = self._waiting(), stage is self.network.head
        groups = [names for group in stage.groups if (names := [name for name in group if name in waiting])]
        for names in groups:
            first_token = (
                1 if is_head else fmean(self.measurements.sensitivities[n].first_token for n in names)
            )
            is_last = names is groups[-1] and not is_head
            self._quantize(names, self.inputs.measure(stage, names[0], first_token, is_last))
        if not is_head:
            self.inputs.advance(stage)

    def _waiting(self) -> set[str]:
        waiting = self.writer.waiting
        return {
            name for name in waiting if waiting[name].is_quantized and name in self.measurements.sensitivities
        }

    def _quantize(self, names: Sequence[str], statistics: Statistics) -> None:
        """Matrices that share an input."""
        self.inputs.release()
        choices = [self.writer.waiting[name] for name in names]
        counts = np.zeros(self.network.experts(names[0]), np.int64)
        for expert in range(len(counts)):
            hessian = statistics.hessians.pop(expert, None)
            counts[expert] = hessian.tokens if hessian else 0
            factor = cache(partial(self._factor, hessian, choices[0].source))
            for choice in choices:
                self._round(choice.source, expert, factor(Grouping.of(choice.type)), statistics)
        self.store[f"tokens/{names[0]}"] = counts
        for name in names:
            self.inputs.weights.substitute(self.writer.close(name))

    def _round(self, source: Tensor, expert: int, columns: Factor, statistics: Statistics) -> None:
        kind = self.writer.waiting[source.name].type
        count = source.row_count // self.network.experts(source.name)
        for start in range(0, count, ROW_BLOCK):
            rows, first = slice(start, min(start + ROW_BLOCK, count)), expert * count + start
            weights = load(source.rows(first, expert * count + rows.stop)).numpy()
            check_range(source.name, float(np.abs(weights).max()), kind)
            weights = self._corrected(weights, rows, columns, statistics)
            row_factor = self.measurements.hessians.row_factor(source.name, start)
            quantized = round_matrix(weights, kind, columns, row_factor, self.pool, self.machine.threads)
            self.writer.put(source.name, first, quantized)
            self.store[f"rounded/{source.name}/{first}"] = quantized.data
            self.store[f"intended/{source.name}/{first}"] = quantized.intended[:_CHECKED_ROWS]

    def _corrected(self, weights: Floats, rows: slice, columns: Factor, statistics: Statistics) -> Floats:
        """As in Qronos: toward the weights that give the reference's output from the quantized input."""
        if (error := statistics.error) is None:
            return weights
        device = self.machine.device

        def output_error() -> Floats:
            x, weight = (device.upload(torch.from_numpy(matrix)) for matrix in (weights, error.T))
            return device.matmul(x, weight).cpu().numpy()

        missing = error[rows] if statistics.error_is_output else device.retrying(output_error)
        shifts = self.pool.map(columns.solve, np.array_split(missing, self.machine.threads))
        return shifted(weights, _CORRECTION * np.concatenate(list(shifts)))

    def _factor(self, hessian: Hessian | None, tensor: Tensor, grouping: Grouping) -> Factor:
        if hessian is None:  # an expert that no token reached
            return no_feedback(np.ones(tensor.row_length, np.float32))
        with all_threads(self.machine.threads):
            return factorise_columns(*hessian, grouping)


def report_thin_text(network: Network, tokens: int, reporter: Reporter) -> None:
    def wanted(tensor: Tensor) -> float:
        sharing = network.experts(tensor.name) / network.experts_used(tensor.name)
        return _ENOUGH_TOKENS_PER_COLUMN * tensor.row_length * sharing

    matrices = [tensor for tensor in network.model.tensors.values() if is_quantizable(tensor)]
    if tokens < wanted(widest := max(matrices, key=wanted)):
        reporter.note(
            f"More text would help: {tokens:,} tokens are few for {widest.name}, "
            f"so its Hessian is damped more. About {round(wanted(widest)):,} would do."
        )
