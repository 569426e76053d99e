"""Quantizing that measures the model first: best effort, and types chosen for a target size."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ggufkit.api.calibration import Prepared
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Floats
from ggufkit.format.writer import Writer, content_of
from ggufkit.forward.backward import Backward
from ggufkit.forward.cpu import chunk_workers, compact_type, multiplies_bytes
from ggufkit.imatrix.collect import collect, estimate_seconds
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.matrix import Entry, Imatrix
from ggufkit.imatrix.provenance import CALIBRATED, provenance_keys
from ggufkit.quantize.allocation import allocate
from ggufkit.quantize.compensation.gradients import GradientHessians, Gradients
from ggufkit.quantize.compensation.sequence import Compensation, report_thin_text
from ggufkit.quantize.pipeline import PlanWriter
from ggufkit.quantize.plan import Plan
from ggufkit.quantize.recipe import is_quantizable
from ggufkit.quantize.sensitivity import Sensitivity, measure_sensitivities, sample_and_rest, shelve, shelved
from ggufkit.quantize.target import Target
from ggufkit.runtime.cache import digest_of, keep_arrays, kept_arrays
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
    work_dir: Path
    cache_dir: Path | None
    threads: int
    reporter: Reporter

    def _with_provenance(self, plan: Plan, entries: int = 0) -> Plan:
        """The keys take the same room whatever is counted, so sizes are known before any work."""
        matrix = Imatrix({}, self.text.datasets, len(self.text.chunks), self.text.chunk_size)
        return plan.with_keys(provenance_keys(matrix, CALIBRATED, entries) | self.user_keys)

    def run(self, plan: Plan, output: Output | None) -> Plan:
        """Without an output, it stops once the types are chosen."""
        plan = self._with_provenance(plan)
        if self.target:
            self.target.require_reachable(plan)
        self._announce()
        if output is None and self.target is None:
            return plan
        with chunk_workers(self.threads, self.threads) as pool, self._measurements(pool) as arrays:
            sensitivities, gradients = shelved(arrays), Gradients(arrays)
            plan = self._with_provenance(plan, len(_measured_names(plan) & sensitivities.keys()))
            if self.target:
                share_left = gradients.share_left if self.compensates else lambda name: 1.0
                plan = allocate(plan, self.target, sensitivities, share_left, pool, self.reporter)
                plan = plan.with_keys(self.user_keys)
            if output:
                self._write(plan, output, sensitivities, gradients, pool)
        return plan

    def _announce(self) -> None:
        settings, chunks, threads = self.text.settings, self.text.chunks, self.threads
        sample, rest = sample_and_rest(chunks)
        seconds = _BACKWARD_COST * estimate_seconds(settings, sample, threads, compact_type())
        if self.compensates:
            seconds += _COMPENSATION_COST * estimate_seconds(settings, chunks, threads, compact_type())
            report_thin_text(settings, sum(map(len, chunks)), self.reporter)
        else:
            seconds += estimate_seconds(settings, rest, threads)
        self.reporter.note(
            f"{'Best effort' if self.compensates else 'Calibration'} on {self.text.description} "
            f"is estimated to take {human_duration(seconds)} on {plural(threads, 'thread')}."
        )

    @contextmanager
    def _measurements(self, pool: Executor) -> Iterator[Mapping[str, np.ndarray]]:
        """All that the backward pass gives. What goes to the cache is enough for any effort and target."""
        settings, (sample, _) = self.text.settings, sample_and_rest(self.text.chunks)
        cached = self.cache_dir and self.cache_dir / f"sensitivities-{self._digest(sample)}.npz"
        if cached and cached.exists():
            self.reporter.note(f"The model's sensitivities are read from {cached}, which shortens that.")
            with kept_arrays(cached) as arrays:
                yield arrays
            return
        with Shelf(self.work_dir) as shelf:
            matrices = {name for name, tensor in settings.model.tensors.items() if is_quantizable(tensor)}
            listener = GradientHessians(settings.model, matrices, pool, shelf, bool(self.target or cached))
            with Shelf(self.work_dir) as states:
                backward = Backward(settings, self.text.graph, pool, self.threads, states)
                heard = listener if self.compensates or cached else None
                shelve(measure_sensitivities(backward, sample, self.reporter, heard), shelf)
            if cached:
                keep_arrays(shelf, cached)
            yield shelf

    def _digest(self, sample: Sequence[Sequence[int]]) -> str:
        def inputs() -> Iterator[bytes | memoryview]:
            yield repr((sample, self.threads, compact_type(), multiplies_bytes(), torch.__version__)).encode()
            yield from content_of(self.text.settings.model)

        return digest_of(inputs())

    def _write(
        self,
        plan: Plan,
        output: Output,
        sensitivities: Mapping[str, Sensitivity],
        gradients: Gradients,
        pool: Executor,
    ) -> None:
        settings, graph, chunks = self.text.settings, self.text.graph, self.text.chunks
        with Writer(output, plan.layout) as file:
            writer = PlanWriter(plan, file)
            if self.compensates:
                compensation = Compensation(writer, sensitivities, gradients, pool, self.threads)
                with Shelf(self.work_dir) as shelf:
                    compensation.run(settings, graph, chunks, shelf, self.reporter)
                report_coverage(compensation.expert_tokens, self.reporter)
                importance = {name: found.importance() for name, found in sensitivities.items()}
            else:
                importance = self._plain_importance(sensitivities)
            writer.finish(importance, self.threads, self.reporter, "Writing")

    def _plain_importance(self, sensitivities: Mapping[str, Sensitivity]) -> dict[str, Floats]:
        entries = {name: Entry(found.squares, found.counts) for name, found in sensitivities.items()}
        if rest := sample_and_rest(self.text.chunks)[1]:
            more = collect(self.text.settings, self.text.graph, rest, self.threads, False, self.reporter)
            for name in more.keys() & entries.keys():
                entries[name] = entries[name].plus(more[name])
        report_coverage({name: entry.counts for name, entry in entries.items()}, self.reporter)
        return {
            name: _blend(found.importance(), entries[name].means())
            if found.counts.any()
            else found.importance()
            for name, found in sensitivities.items()
        }


def _measured_names(plan: Plan) -> set[str]:
    return {choice.source.name for choice in plan.choices if choice.is_quantized or choice.is_free}


def _blend(*importances: Floats) -> Floats:
    """Gradients know which tokens matter, and the importance matrix has seen all of the text."""
    shares = [values / values.sum(axis=1, keepdims=True).clip(min=1e-30) for values in importances]
    return np.asarray(np.sum(shares, axis=0), np.float32)
