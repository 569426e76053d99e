"""Quantizing that measures each tensor's sensitivity first: best effort, and types chosen for a size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ggufkit.engine.batch import Chunks
from ggufkit.engine.footprint import estimate_seconds, forward_footprint, imatrix_bytes
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.format.digest import ContentDigest
from ggufkit.format.metadata import EFFORT_KEY, string
from ggufkit.format.model import Floats
from ggufkit.format.writer import Writer
from ggufkit.imatrix.collect import collect
from ggufkit.imatrix.coverage import report_coverage, report_idle_layers
from ggufkit.imatrix.statistics import Entry
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize.job import QuantizePlan
from ggufkit.pipeline.quantize.quality_check import hold_out
from ggufkit.pipeline.results import Estimate
from ggufkit.pipeline.scheduler import Schedule, Scheduler, existing_folder
from ggufkit.pipeline.shards import report_split
from ggufkit.pipeline.working_data import numerics_of, resumable_data, temporary_data
from ggufkit.quantize.gptq.footprint import backward_footprints, gptq_footprint
from ggufkit.quantize.gptq.sequential import report_thin_text, run_gptq
from ggufkit.quantize.plan.allocation import allocate
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.plan.target import best_preset_within
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities, sample_and_rest
from ggufkit.quantize.writing import JOB_WEIGHTS, Importance, PlanWriter, write_plans, writing_footprint
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.cache import cache_key, read_cache, write_cache
from ggufkit.storage.staging import Staging
from ggufkit.storage.store import Store

# The time of each pass, in forward passes over its chunks: some in float32, and some in low precision.
_BACKWARD_COST = (1.0, 5.0)
_GPTQ_COST = (2.2, 2.0)


def preview(plan: QuantizePlan, reporter: Reporter) -> tuple[list[OutputJob], Estimate]:
    outputs, estimate = [], Estimate(0, 0, 0)
    for run in _runs(plan, plan.job.options.cache_dir, reporter):
        outputs.append(run.preview())
        estimate = estimate.then(run.schedule.estimate)
    return outputs, estimate


def execute(plan: QuantizePlan, publish: Callable[[], None], reporter: Reporter) -> list[OutputJob]:
    outputs, cache_dir = [], plan.job.options.cache_dir
    with ExitStack() as cleanup:
        if not cache_dir and len(plan.outputs) > 1:  # so that they share one backward pass
            folder = existing_folder(plan.scheduler.work_folder(plan.outputs[0].output.path))
            cache_dir = cleanup.enter_context(Staging(folder)).path
        for run in _runs(plan, cache_dir, reporter):
            outputs.append(job := run.write(publish))
            if job.target.has_size:
                report_split(job.plan.layout, job.output, reporter)
    return outputs


def _runs(plan: QuantizePlan, cache_dir: str | Path | None, reporter: Reporter) -> Iterator["_Run"]:
    """One at a time, so that each is scheduled on top of what the earlier ones have left in memory."""
    for number, job in enumerate(plan.outputs, 1):
        if plan.job.is_batch:
            reporter.note(f"File {number} of {len(plan.outputs)}: {job.output.path}")
        yield _Run(plan, job, existing_folder(cache_dir) if cache_dir else None, reporter)


class _Run:
    """For one output. If it scores clearly worse on `held_out`, the plain preset `baseline` replaces it."""

    def __init__(self, plan: QuantizePlan, job: OutputJob, cache: Path | None, reporter: Reporter) -> None:
        assert plan.data, "a target that measures implies calibration"
        self.plan, self.cache, self.reporter = plan, cache, reporter
        self.all_data, self.network = plan.data, plan.data.network
        self.held_out, self.data = hold_out(plan.data)
        self.sample, self.rest = sample_and_rest(self.data.chunks)
        self.job = job = replace(job, plan=plan.with_provenance(job.plan, self.data.empty_imatrix, 0))
        self.limit, self.uses_gptq = job.target.size_for(job.part), job.target.uses_gptq
        self.needs_hessians = self.uses_gptq or bool(cache)  # a cache serves any effort and size
        if self.limit:
            self.limit.require_reachable(job.plan)
        self.baseline = best_preset_within(job.plan, self.limit.size) if self.limit else job.plan
        self.schedule = self._schedule(plan.scheduler)
        self.machine = self.schedule.machine
        if self.uses_gptq and job.part.purpose not in ("projector", "draft"):
            report_thin_text(self.network, sum(map(len, self.data.chunks)), reporter)

    def preview(self) -> OutputJob:
        if not self.limit:
            return self.job
        with temporary_data(self.schedule) as store:
            chosen = self._choose_types(self._measure(store))
        report_split(chosen.layout, self.job.output, self.reporter)
        return replace(self.job, plan=chosen)

    def write(self, publish: Callable[[], None]) -> OutputJob:
        job, plan, reporter = self.job, self.job.plan, self.reporter
        types = [(choice.type, choice.is_free) for choice in plan.choices]
        options = self.data.chunks, job.target, self.needs_hessians, types, plan.split, plan.layout.file_size
        with resumable_data(self.schedule, job.part, options, job.max_size, reporter) as store:
            measurements = self._measure(store)
            chosen = self._choose_types(measurements)
            # A saved step could be taken up for another model, so a resumed run starts the check again.
            unsaved = replace(store.part("check"), save=lambda: None)
            with Writer(job.output, chosen.layout) as file:
                writer = PlanWriter(chosen, file)
                self._encode(measurements, writer, store.part("rest"))
                imatrix = _imatrix_of(measurements, self.network)
                check = self.held_out.compare(file, self.baseline, imatrix, self.machine, unsaved, reporter)
                if self.baseline is None or not check or check.delivered == "measured":
                    writer.commit()
                    publish()
                    return replace(job, plan=chosen, check=check)
            # The measured file is gone by now, so the disk never holds both. Its name has its label.
            baseline = self._write_baseline(self.baseline.labelled(chosen.preset), unsaved)
            publish()
            return replace(job, plan=baseline, check=check)

    def _schedule(self, scheduler: Scheduler) -> Schedule:
        network, chunks, device = self.network, self.data.chunks, scheduler.device
        size = self.limit.size if self.limit else self.job.plan.layout.file_size
        head, layers = backward_footprints(network, self.sample, device, self.needs_hessians)
        later = [gptq_footprint(network, chunks, device, size)] if self.uses_gptq else []
        later += [forward_footprint(network, chunks, device), writing_footprint(network.model)]
        checking = self.held_out.footprints(device)
        held = 3 * imatrix_bytes(network)
        passes = [head, layers, *(replace(each, fixed=each.fixed + held) for each in later + checking)]
        work = f"{'Best effort' if self.uses_gptq else 'Calibration'} on {self.data.description}"
        disk = layers.disk + later[0].disk + sum(each.disk for each in checking[:1])
        return scheduler.schedule(work, passes, self._seconds, disk, self.job.output.path)

    def _seconds(self, machine: Machine) -> float:
        def passes_over(chunks: Chunks, cost: tuple[float, float]) -> float:
            one = partial(estimate_seconds, self.network, chunks, machine)
            return cost[0] * one() + cost[1] * one(low_precision=True)

        seconds = passes_over(self.sample, _BACKWARD_COST) + self.held_out.seconds(self.baseline, machine)
        if self.uses_gptq:
            return seconds + passes_over(self.data.chunks, _GPTQ_COST)
        return seconds + estimate_seconds(self.network, self.rest, machine)

    def _measure(self, store: Store) -> Measurements:
        """The backward pass, or its results from the cache."""
        network, sample, machine, reporter = self.network, self.sample, self.machine, self.reporter
        cached = None
        if self.cache:
            content = ContentDigest(network.model, JOB_WEIGHTS).digest(machine.threads)
            key = cache_key([repr((sample, numerics_of(machine))).encode(), content])
            if arrays := read_cache(cached := self.cache / f"sensitivities-{key}"):
                reporter.note(f"The model's sensitivities are read from {cached}, which shortens that.")
                return Measurements(arrays)
        allocates = bool(self.limit or cached)
        work = store.part(f"measuring {allocates}")
        arrays = measure_sensitivities(
            network, sample, machine, work, reporter, hessians=self.needs_hessians, for_allocation=allocates
        )
        if cached:
            write_cache(arrays, cached)
        return Measurements(arrays)

    def _choose_types(self, measurements: Measurements) -> FilePlan:
        plan, sensitivities = self.job.plan, measurements.sensitivities
        report_idle_layers(self.network, self.reporter)
        names = {choice.source.name for choice in plan.choices if choice.is_quantized or choice.is_free}
        plan = self.plan.with_provenance(plan, self.data.empty_imatrix, len(names & sensitivities.keys()))
        if not self.limit:
            return plan
        share_left = measurements.hessians.share_left if self.uses_gptq else lambda name: 1.0
        with self.machine.workers(self.machine.threads) as pool:
            chosen = allocate(plan, self.limit, sensitivities, share_left, pool, self.reporter)
        return chosen.with_keys(self.plan.user_keys)

    def _encode(self, measurements: Measurements, writer: PlanWriter, store: Store) -> None:
        """With GPTQ at best effort. The plain encoders take whatever tensors are left."""
        machine, reporter, sensitivities = self.machine, self.reporter, measurements.sensitivities
        importance = {name: found.importance() for name, found in sensitivities.items()}
        if self.uses_gptq:
            tokens = run_gptq(self.network, self.data.chunks, writer, measurements, machine, store, reporter)
            report_coverage(tokens, reporter)
        else:
            # Gradients know which tokens matter, and the imatrix has seen all of the text.
            entries = {name: Entry(found.squares, found.counts) for name, found in sensitivities.items()}
            if self.rest:
                more = collect(self.network, self.rest, machine, store, False, reporter)
                entries |= {name: entries[name].plus(more[name]) for name in more.keys() & entries.keys()}
            report_coverage({name: entry.counts for name, entry in entries.items()}, reporter)
            for name in (name for name, found in sensitivities.items() if found.counts.any()):
                importance[name] = _blend(importance[name], entries[name].means())
        writer.encode_rest(importance, machine.ahead, reporter, "Writing")

    def _write_baseline(self, baseline: FilePlan, store: Store) -> FilePlan:
        """The file that fast effort makes of the same text."""
        machine, reporter = self.machine, self.reporter
        entries = collect(self.network, self.all_data.chunks, machine, store, False, reporter)
        baseline = baseline.with_keys({EFFORT_KEY: string("fast")})
        baseline = self.plan.with_provenance(baseline, self.all_data.empty_imatrix, len(entries))
        importance = {name: entry.means() for name, entry in entries.items()}
        write_plans([(baseline, self.job.output)], importance, machine.ahead, reporter, "Writing the preset")
        return baseline


def _blend(*importances: Floats) -> Floats:
    shares = [values / values.sum(axis=1, keepdims=True).clip(min=1e-30) for values in importances]
    return np.asarray(np.sum(shares, axis=0), np.float32)


def _imatrix_of(measurements: Measurements, network: Network) -> Importance:
    """What `--calibrate` gives the encoders, from the backward pass's chunks. No gradient enters it."""
    return {
        name: Entry(found.squares, found.counts).means()
        for name, found in measurements.sensitivities.items()
        if name in network.layer_matrices and found.counts.any()
    }
