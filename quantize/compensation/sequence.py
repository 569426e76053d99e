"""Quantizing a model in the order that it runs, each matrix calibrated on the quantized ones before it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import fmean

import numpy as np

from ggufkit.format.model import Floats, Tensor
from ggufkit.forward.cpu import all_threads
from ggufkit.forward.graph import Graph, Stage
from ggufkit.forward.settings import Settings
from ggufkit.forward.weights import load
from ggufkit.quantize.compensation.factors import Factor, Hessian, factorise_columns, no_feedback
from ggufkit.quantize.compensation.gradients import BAND, Gradients
from ggufkit.quantize.compensation.rounding import round_matrix
from ggufkit.quantize.compensation.streams import Group, Statistics, Streams
from ggufkit.quantize.encoding import check_range
from ggufkit.quantize.grids import GRIDS
from ggufkit.quantize.pipeline import PlanWriter
from ggufkit.quantize.recipe import is_quantizable
from ggufkit.quantize.sensitivity import Sensitivity
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.shelf import Shelf

_HEAD = "output.weight"
_ENOUGH_TOKENS_A_COLUMN = 4
_PULL = 0.5  # how far weights move toward those that would undo the errors of earlier layers

Pull = Callable[[Floats, slice], Floats]  # for some weights and their rows: Σ missing output ⊗ input


@dataclass(frozen=True)
class Compensation:
    writer: PlanWriter
    sensitivities: Mapping[str, Sensitivity]
    gradients: Gradients
    pool: Executor
    threads: int
    expert_tokens: dict[str, np.ndarray] = field(default_factory=dict)

    def run(
        self,
        settings: Settings,
        graph: Graph,
        chunks: Sequence[Sequence[int]],
        shelf: Shelf,
        reporter: Reporter,
    ) -> None:
        streams = Streams(settings.model, chunks, self.pool, self.threads, shelf)
        stages = list(graph.body(settings))
        advance = reporter.task("Compensating", len(stages) + 1)
        for name in sorted(self._waiting()):
            if hessian := self.gradients.embedding(name):
                self._round_group(Group((name,)), Statistics({0: hessian}, None), streams)
        for stage in stages:
            groups = streams.groups(stage, self._waiting())
            for group in groups:
                first_token = fmean(self.sensitivities[name].first_token for name in group.names)
                self._round_group(
                    group, streams.measure(stage, group, first_token, group is groups[-1]), streams
                )
            streams.move_on(stage)
            advance(1)
        if _HEAD in self._waiting():
            group, stage = Group((_HEAD,)), Stage(graph.head, "", settings)
            self._round_group(group, streams.measure(stage, group, 1, False), streams)
        advance(1)

    def _waiting(self) -> set[str]:
        waiting = self.writer.waiting
        return {name for name in waiting if waiting[name].is_quantized and name in self.sensitivities}

    def _round_group(self, group: Group, statistics: Statistics, streams: Streams) -> None:
        streams.release()
        choices, pull = [self.writer.waiting[name] for name in group.names], _pull(group, statistics)
        counts = self.expert_tokens[group.names[0]] = np.zeros(choices[0].source.matrix_count, np.int64)
        for expert in range(len(counts)):
            hessian = statistics.hessians.pop(expert, None)
            counts[expert] = hessian.tokens if hessian else 0
            factor = cache(partial(self._factor, hessian, choices[0].source))
            for choice in choices:
                self._round(choice.source, expert, factor(GRIDS[choice.type].group_length), pull)
        for name in group.names:
            streams.weights.substitute(self.writer.close(name))

    def _round(self, source: Tensor, expert: int, columns: Factor, pull: Pull | None) -> None:
        kind, count = self.writer.waiting[source.name].type, source.row_count // source.matrix_count
        for start in range(0, count, BAND):
            rows = slice(start, min(start + BAND, count))
            weights = load(source.rows(expert * count + start, expert * count + rows.stop)).numpy()
            check_range(source.name, float(np.abs(weights).max()), kind)
            if pull:
                shift = np.concatenate(
                    list(self.pool.map(columns.solve, np.array_split(pull(weights, rows), self.threads)))
                )
                weights += _PULL * shift if np.isfinite(shift).all() else 0
            row_factor = self.gradients.row_factor(source.name, start)
            encoded = round_matrix(weights, kind, columns, row_factor, self.pool, self.threads)
            self.writer.put(source.name, expert * count + start, encoded)

    def _factor(self, hessian: Hessian | None, tensor: Tensor, group_length: int) -> Factor:
        if hessian is None:  # an expert that no token reached
            return no_feedback(np.ones(tensor.row_length, np.float32))
        with all_threads(self.threads):
            return factorise_columns(*hessian, group_length)


def _pull(group: Group, statistics: Statistics) -> Pull | None:
    if (drift := statistics.drift) is None:
        return None
    return (lambda weights, rows: drift[rows]) if group.ends_step else (lambda weights, rows: weights @ drift)


def report_thin_text(settings: Settings, tokens: int, reporter: Reporter) -> None:
    def wanted(tensor: Tensor) -> float:
        sharing = tensor.matrix_count / settings.experts_used if tensor.matrix_count > 1 else 1
        return _ENOUGH_TOKENS_A_COLUMN * tensor.row_length * sharing

    matrices = [tensor for tensor in settings.model.tensors.values() if is_quantizable(tensor)]
    if tokens < wanted(widest := max(matrices, key=wanted)):
        reporter.note(
            f"More text would help: {tokens:,} tokens are few for {widest.name}, "
            f"so its compensation is held back. About {round(wanted(widest)):,} would do."
        )
