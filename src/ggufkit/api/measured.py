"""Quantizing that measures the model first: best effort, and types chosen for a target size."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufkit.api.calibration import Prepared
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Floats
from ggufkit.format.writer import Writer
from ggufkit.forward.backward import Backward
from ggufkit.forward.cpu import chunk_workers, compact_type
from ggufkit.imatrix.collect import collect, estimate_seconds
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.matrix import Imatrix
from ggufkit.imatrix.provenance import CALIBRATED, provenance_keys
from ggufkit.quantize.allocation import allocate
from ggufkit.quantize.compensation.gradients import GradientHessians
from ggufkit.quantize.compensation.sequence import Compensation, report_thin_text
from ggufkit.quantize.pipeline import PlanWriter
from ggufkit.quantize.plan import Plan
from ggufkit.quantize.sensitivity import Sensitivity, measure_sensitivities, measured_chunks
from ggufkit.quantize.target import Target
from ggufkit.runtime.output import Output
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.shelf import Shelf
from ggufkit.runtime.units import human_duration, plural

# The time of each pass, in forward passes over its chunks.
_BACKWARD_COST = 5
_COMPENSATION_COST = 6


@dataclass(frozen=True)
class MeasuredRun:
    text: Prepared
    compensates: bool
    target: Target | None
    user_keys: Metadata
    threads: int
    reporter: Reporter

    def _with_provenance(self, plan: Plan, entries: int = 0) -> Plan:
        """The keys take the same room whatever is counted, so sizes are known before any work."""
        matrix = Imatrix({}, self.text.datasets, len(self.text.chunks), self.text.chunk_size)
        return plan.with_keys(provenance_keys(matrix, CALIBRATED, entries) | self.user_keys)

    def run(self, plan: Plan, output: Output | None, work_dir: Path) -> Plan:
        """Without an output, it stops once the types are chosen."""
        plan = self._with_provenance(plan)
        if self.target:
            self.target.require_reachable(plan)
        self._announce()
        if output is None and self.target is None:
            return plan
        settings, graph, sample = self.text.settings, self.text.graph, measured_chunks(self.text.chunks)
        names = {choice.source.name for choice in plan.choices if choice.is_quantized or choice.is_free}
        with chunk_workers(self.threads, self.threads) as pool, Shelf(work_dir) as shelf:
            gradients = GradientHessians(settings.model, names, pool, shelf, self.target is not None)
            with Shelf(work_dir) as states:
                backward = Backward(settings, graph, pool, self.threads, states)
                sensitivities = measure_sensitivities(
                    backward, sample, self.reporter, gradients if self.compensates else None
                )
            plan = self._with_provenance(plan, len(names & sensitivities.keys()))
            if self.target:
                plan = allocate(plan, self.target, sensitivities, gradients.share_left, pool, self.reporter)
                plan = plan.with_keys(self.user_keys)
            if output:
                self._write(plan, output, sensitivities, gradients, pool)
        return plan

    def _announce(self) -> None:
        settings, chunks, threads = self.text.settings, self.text.chunks, self.threads
        seconds = _BACKWARD_COST * estimate_seconds(
            settings, measured_chunks(chunks), threads, compact_type()
        )
        if self.compensates:
            seconds += _COMPENSATION_COST * estimate_seconds(settings, chunks, threads, compact_type())
            report_thin_text(settings, sum(map(len, chunks)), self.reporter)
        else:
            seconds += estimate_seconds(settings, chunks, threads)
        self.reporter.note(
            f"{'Best effort' if self.compensates else 'Calibration'} on {self.text.description} "
            f"is estimated to take {human_duration(seconds)} on {plural(threads, 'thread')}."
        )

    def _write(
        self,
        plan: Plan,
        output: Output,
        sensitivities: Mapping[str, Sensitivity],
        gradients: GradientHessians,
        pool: Executor,
    ) -> None:
        settings, graph, chunks = self.text.settings, self.text.graph, self.text.chunks
        importance = {name: found.importance() for name, found in sensitivities.items()}
        with Writer(output, plan.layout) as file:
            writer = PlanWriter(plan, file)
            if self.compensates:
                compensation = Compensation(writer, sensitivities, gradients, pool, self.threads)
                compensation.run(settings, graph, chunks, self.reporter)
                report_coverage(compensation.expert_tokens, self.reporter)
            else:
                entries = collect(settings, graph, chunks, self.threads, False, self.reporter)
                report_coverage({name: entry.counts for name, entry in entries.items()}, self.reporter)
                for name in entries.keys() & importance.keys():
                    importance[name] = _blend(importance[name], entries[name].means())
            writer.finish(importance, self.threads, self.reporter, "Writing")


def _blend(*importances: Floats) -> Floats:
    """Gradients know which tokens matter, and the importance matrix has seen all of the text."""
    shares = [values / values.sum(axis=1, keepdims=True).clip(min=1e-30) for values in importances]
    return np.asarray(np.sum(shares, axis=0), np.float32)
