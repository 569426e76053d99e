"""Quantizing that measures each tensor's sensitivity first: best effort, and types chosen for a size."""

import secrets
from dataclasses import replace
from functools import partial

from ggufkit.format.metadata import EFFORT_KEY, MEASURED_TYPES_KEY, string
from ggufkit.format.writer import Writer
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize.job import Publish, QuantizePlan
from ggufkit.pipeline.quantize.measured_schedule import schedule_run
from ggufkit.pipeline.quantize.measuring import Passes, Shared
from ggufkit.pipeline.results import Estimate, QualityCheck
from ggufkit.pipeline.shards import report_split
from ggufkit.pipeline.working_data import resumable_data, temporary_data
from ggufkit.quantize.gptq.sequential import report_thin_text, run_gptq
from ggufkit.quantize.importance import Importances
from ggufkit.quantize.plan.allocation import allocate
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.writing import PlanWriter, write_plans
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.cache import cache_key
from ggufkit.storage.output import Output
from ggufkit.storage.store import Store


def preview(plan: QuantizePlan, reporter: Reporter) -> tuple[list[OutputJob], Estimate]:
    run = _Run(plan, reporter)
    if not run.passes.chooses_types:
        return run.jobs, run.schedule.estimate
    with temporary_data(run.schedule, reporter) as store:
        shared = Shared(run.passes, run.schedule.machine, store, reporter)
        jobs = [replace(job, plan=run.choose_types(job, shared)) for job in run.jobs]
    for job in jobs:
        report_split(job.plan.layout, job.output, reporter)
    return jobs, run.schedule.estimate


def execute(plan: QuantizePlan, publish: Publish, reporter: Reporter) -> list[OutputJob]:
    run, outputs = _Run(plan, reporter), []
    with resumable_data(run.schedule, plan.part, run.identity, run.max_size, reporter) as store:
        shared = Shared(run.passes, run.schedule.machine, store, reporter)
        for number, (job, baseline) in enumerate(zip(run.jobs, run.baselines, strict=True), 1):
            if plan.job.is_batch:
                reporter.note(f"File {number} of {len(run.jobs)}: {job.output.path}")
            work = store.part(f"file {_identity(job)}")
            outputs.append(written := run.write(job, baseline, shared, work))
            publish([written])
            work.clear()
            if job.target.has_size:
                report_split(written.plan.layout, job.output, reporter)
    return outputs


class _Run:
    """A file that scores clearly worse on the held-out text is replaced by its baseline, a plain preset."""

    def __init__(self, plan: QuantizePlan, reporter: Reporter) -> None:
        self.plan, self.reporter = plan, reporter
        self.passes = passes = Passes.of(plan)
        imatrix = passes.data.empty_imatrix
        self.jobs = [replace(job, plan=plan.with_provenance(job.plan, imatrix, 0)) for job in plan.outputs]
        self.baselines = [
            job.target.baseline(job.part, job.plan.without_key(MEASURED_TYPES_KEY)) for job in self.jobs
        ]
        self.max_size = max(job.max_size for job in self.jobs)
        # Finished files count, so that the same command finds its working data after some of them.
        asked = [job for job in (*plan.finished, *plan.outputs) if job.target.measures]
        self.identity = passes.data.chunks, passes.needs_hessians, sorted(map(_identity, asked))
        first = min(job.output.path for job in asked)
        self.schedule = schedule_run(passes, self.baselines, self.max_size, first, plan.scheduler)
        if passes.uses_gptq and plan.part.purpose not in ("projector", "draft"):
            report_thin_text(passes.data.network, sum(map(len, passes.data.chunks)), reporter)

    def choose_types(self, job: OutputJob, shared: Shared) -> FilePlan:
        names = {choice.source.name for choice in job.plan.choices if choice.is_quantized or choice.is_free}
        entries = len(names & shared.measurements.sensitivities.keys())
        plan = self.plan.with_provenance(job.plan, self.passes.data.empty_imatrix, entries)
        if not (limit := job.target.size_for(job.part)):
            return plan
        chosen = allocate(plan, limit, shared.options_for(plan.free_tensors), self.reporter)
        # All take rank 0's types, since another's header or cache may tip a choice.
        firsts = shared.machine.group.on_first(lambda: [(each.type, each.reason) for each in chosen.choices])
        pairs = zip(chosen.choices, firsts, strict=True)
        choices = tuple(replace(choice, type=kind, reason=reason) for choice, (kind, reason) in pairs)
        return replace(chosen, choices=choices).with_keys(self.plan.user_keys)

    def write(self, job: OutputJob, baseline: FilePlan | None, shared: Shared, store: Store) -> OutputJob:
        """Ranks other than 0 read GPTQ's results back from a file that never gets its name."""
        chosen, group = self.choose_types(job, shared), shared.machine.group
        unnamed = Output(self.schedule.folder / secrets.token_hex(8))
        with Writer(job.output if group.is_first else unnamed, chosen.layout) as file:
            writer = PlanWriter(chosen, file)
            if self.passes.uses_gptq:
                self._run_gptq(writer, shared, store)
            finish = partial(self._finish, writer, file, baseline, shared, shared.importance)
            check, is_kept = group.on_first(finish)
        if is_kept or baseline is None:
            return replace(job, plan=chosen, check=check)
        # The measured file is gone by now, so the disk never holds both. Its name has its label.
        plain = self._write_baseline(job, baseline.labelled(chosen.preset), shared)
        return replace(job, plan=plain, check=check)

    def _run_gptq(self, writer: PlanWriter, shared: Shared, store: Store) -> None:
        machine, reporter, data = shared.machine, self.reporter, self.passes.data
        tokens = run_gptq(data.network, data.chunks, writer, shared.measurements, machine, store, reporter)
        report_coverage(tokens, reporter)

    def _finish(
        self, writer: PlanWriter, file: Writer, baseline: FilePlan | None, shared: Shared, rest: Importances
    ) -> tuple[QualityCheck | None, bool]:
        """The plain encoders take whatever tensors GPTQ has left. Also gives whether the file is kept."""
        writer.encode_rest(rest, shared.machine.ahead, self.reporter, "Writing")
        check = shared.checker.compare(file, baseline, shared.sample_imatrix)
        if is_kept := baseline is None or not check or check.delivered == "measured":
            writer.commit()
        return check, is_kept

    def _write_baseline(self, job: OutputJob, baseline: FilePlan, shared: Shared) -> FilePlan:
        """The file that fast effort makes of the same text."""
        imatrix, threads = shared.whole_imatrix, shared.machine.ahead
        baseline = baseline.with_keys({EFFORT_KEY: string("fast")})
        entries = len(imatrix.keys() & shared.network.layer_matrices.keys())
        baseline = self.plan.with_provenance(baseline, self.passes.all_data.empty_imatrix, entries)
        plans, group = [(baseline, job.output)], shared.machine.group
        group.on_first(lambda: write_plans(plans, imatrix, threads, self.reporter, "Writing the preset"))
        return baseline


def _identity(job: OutputJob) -> str:
    """All that an output's working data depends on, but for the model and the text."""
    plan = job.plan
    types = [(choice.type, choice.is_free) for choice in plan.choices]
    return cache_key([repr((job.target, types, plan.split, plan.layout.file_size)).encode()])
