"""Quantizing a model in the order that it runs, each matrix calibrated on the quantized ones before it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby, islice
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ggufkit.engine.activations import ActivationStore
from ggufkit.engine.batch import Chunks
from ggufkit.engine.cpu import all_threads
from ggufkit.engine.device import CPU, Bits, Device
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network, Stage
from ggufkit.engine.weights import load
from ggufkit.format.model import Floats, Tensor
from ggufkit.quantize.codecs.blocks import BlockCodec, shifted
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.gptq.factors import Factor, Grouping, Hessian, factorise_columns, no_feedback
from ggufkit.quantize.gptq.inputs import LayerInputs, Statistics
from ggufkit.quantize.gptq.mirror import device_for
from ggufkit.quantize.gptq.rounding import round_matrix
from ggufkit.quantize.gptq.yaqa import ROW_BLOCK
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.sensitivity import Measurements
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order
from ggufkit.storage.store import Store

_ENOUGH_TOKENS_PER_COLUMN = 4
_CHECKED_ROWS = 2
_MOST_BITS_FOR_INT8 = 5.2  # for each weight of the file
_CORRECTION = 0.5  # how far weights move toward those that would undo the errors of earlier layers


class GptqWriter(Protocol):
    """Takes the rounded matrices. A tensor is waiting until it is closed."""

    @property
    def bits_per_weight(self) -> float: ...

    def codec(self, name: str) -> BlockCodec | None:
        """None for a tensor that is not waiting to be quantized."""

    def check_range(self, name: str, peak: float) -> None: ...

    def put(self, name: str, start: int, encoded: QuantizedTensor) -> None: ...

    def close(self, name: str) -> Tensor:
        """Gives the tensor as it was rounded."""


def forward_bits(bits_per_weight: float, device: Device) -> Bits:
    """The correction fits the difference between two models, so int8 must be far finer than the file is."""
    return device.calibration_bits if bits_per_weight <= _MOST_BITS_FOR_INT8 else 16


def run_gptq(
    network: Network,
    chunks: Chunks,
    writer: GptqWriter,
    measurements: Measurements,
    machine: Machine,
    store: Store,
    reporter: Reporter,
) -> Mapping[str, np.ndarray]:
    """Gives `writer` each matrix that the forward pass uses. Returns how many tokens each expert saw."""
    with (
        machine.workers(machine.threads) as pool,
        ThreadPoolExecutor(machine.ahead, "", torch.set_num_threads, (1,)) as blocks,
    ):
        activations = ActivationStore(store, machine.device, machine.group)
        bits = forward_bits(writer.bits_per_weight, machine.device)
        inputs = LayerInputs(network, chunks, machine, pool, activations, bits)
        gptq = _Gptq(network, writer, measurements, inputs, machine, pool, blocks, store)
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


class _Block(NamedTuple):
    """Rows of one expert, which no other rows affect."""

    source: Tensor
    expert: int
    rows: slice
    first: int  # among all the tensor's rows


_Job = list[_Block]  # of one expert


def _jobs(sources: Sequence[Tensor], experts: int, ranks: int) -> list[_Job]:
    """A block each, unless there are experts enough for all ranks. Then only one factorises each Hessian."""
    jobs, counts = [], [source.row_count // experts for source in sources]
    for expert in range(experts):
        blocks = [
            _Block(source, expert, slice(start, min(start + ROW_BLOCK, count)), expert * count + start)
            for source, count in zip(sources, counts, strict=True)
            for start in range(0, count, ROW_BLOCK)
        ]
        jobs += [blocks] if experts >= ranks > 1 else [[block] for block in blocks]
    return jobs


@dataclass(frozen=True)
class _Gptq:
    network: Network
    writer: GptqWriter
    measurements: Measurements
    inputs: LayerInputs
    machine: Machine
    pool: Executor
    blocks: Executor  # each of whose threads gives `pool` the work of one block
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
        return set(filter(self.writer.codec, self.measurements.sensitivities))

    def _codec(self, block: _Block) -> BlockCodec:
        codec = self.writer.codec(block.source.name)
        assert codec, "only waiting tensors have blocks"
        return codec

    def _quantize(self, names: Sequence[str], statistics: Statistics) -> None:
        """Matrices that share an input. Each rank rounds some of their rows, and gets them all."""
        self.inputs.release()
        group, counts = self.machine.group, np.zeros(self.network.experts(names[0]), np.int64)
        counts[list(statistics.hessians)] = [hessian.tokens for hessian in statistics.hessians.values()]
        sources = [self.network.model.tensors[name] for name in names]
        jobs = _jobs(sources, len(counts), group.size)
        rounded = group.joined(self._round_jobs(group.share(jobs), statistics), len(jobs))
        for job, pieces in zip(jobs, rounded, strict=True):
            for block, quantized in zip(job, pieces, strict=True):
                self.writer.put(name := block.source.name, block.first, quantized)
                self.store[f"rounded/{name}/{block.first}"] = quantized.data
                self.store[f"intended/{name}/{block.first}"] = quantized.intended
        self.store[f"tokens/{names[0]}"] = counts
        for name in names:
            self.inputs.weights.substitute(self.writer.close(name))

    def _round_jobs(self, jobs: Sequence[_Job], statistics: Statistics) -> Iterator[list[QuantizedTensor]]:
        """Once a GPU does the large products, one block has too little work for many cores."""
        source = jobs[0][0].source

        def tasks() -> Iterator[tuple[_Block, Factor]]:
            for expert, blocks in groupby(chain.from_iterable(jobs), lambda block: block.expert):
                factor = cache(partial(self._factor, statistics.hessians.pop(expert, None), source))
                for block in blocks:
                    yield block, factor(Grouping.of(self._codec(block)))

        is_serial = device_for(source.row_length, self.machine.device) is CPU
        threads = -(-self.machine.threads // (1 if is_serial else sum(map(len, jobs))))
        work = partial(self._round, statistics, threads)
        done = (
            map(work, tasks()) if is_serial else in_order(self.blocks, work, tasks(), self.machine.ahead - 1)
        )
        for job in jobs:
            yield list(islice(done, len(job)))

    def _round(self, statistics: Statistics, threads: int, task: tuple[_Block, Factor]) -> QuantizedTensor:
        (source, _, rows, first), columns = task
        codec = self._codec(task[0])
        weights = load(source.rows(first, first + rows.stop - rows.start)).numpy()
        self.writer.check_range(source.name, float(np.abs(weights).max()))
        weights = self._corrected(weights, rows, columns, statistics)
        row_factor = self.measurements.hessians.row_factor(source.name, rows.start, self.machine.device)
        quantized = round_matrix(weights, codec, columns, row_factor, self.pool, threads)
        return QuantizedTensor(quantized.data, quantized.intended[:_CHECKED_ROWS].copy())

    def _corrected(self, weights: Floats, rows: slice, columns: Factor, statistics: Statistics) -> Floats:
        """As in Qronos: toward the weights that give the reference's output from the quantized input."""
        if (error := statistics.error) is None:
            return weights
        missing = error.values[rows] if statistics.error_is_output else error.combined(weights)
        pieces = np.array_split(missing, self.machine.threads if columns.device is CPU else 1)
        shifts = self.pool.map(columns.solve, pieces)
        return shifted(weights, _CORRECTION * np.concatenate(list(shifts)))

    def _factor(self, hessian: Hessian | None, tensor: Tensor, grouping: Grouping) -> Factor:
        if hessian is None:  # an expert that no token reached
            return no_feedback(np.ones(tensor.row_length, np.float32))
        with all_threads(self.machine.threads):
            return factorise_columns(*hessian, grouping, self.machine.device)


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
