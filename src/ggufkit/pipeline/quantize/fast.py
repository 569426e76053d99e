"""Fast effort: presets, weighted by an imatrix if there is one, all written in one pass over the model."""

import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.formats import read_imatrix, write_imatrix
from ggufkit.imatrix.prediction import own_entries
from ggufkit.imatrix.priors import columns_for, with_head
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.imatrix import collected, schedule_collection
from ggufkit.pipeline.outputs import OutputJob, write_outputs
from ggufkit.pipeline.quantize.job import Publish, QuantizePlan
from ggufkit.pipeline.results import Estimate
from ggufkit.pipeline.scheduler import Schedule
from ggufkit.quantize.codecs.timing import encoding_seconds
from ggufkit.quantize.importance import Importance, Importances
from ggufkit.quantize.writing import writing_footprint
from ggufkit.runtime.errors import listing
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural

# An imatrix may come with a file of any architecture, so no family says which tensors are in layers.
_LAYER_TENSOR = re.compile(r"(^|\.)blk\.")
_STARTING_SECONDS = 1.5  # of imports, and of checking the header


def preview(plan: QuantizePlan) -> tuple[list[OutputJob], Estimate]:
    schedule = _schedule_calibration(plan)
    estimate = schedule.estimate if schedule else Estimate(0, 0, 0)
    if not plan.outputs:
        return [], estimate
    threads, peak = _threads_and_peak(plan, schedule)
    outputs, _ = _with_imatrix(plan, plan.data.empty_imatrix if plan.data else plan.imatrix)
    seconds = 0 if schedule else _STARTING_SECONDS + _encoding_seconds(plan) / threads
    return outputs, estimate.then(Estimate(seconds, peak, 0))


def execute(plan: QuantizePlan, publish: Publish, reporter: Reporter) -> list[OutputJob]:
    """The drafts that share the imatrix come first. Ranks beside the first only calibrate."""
    schedule, imatrix = _schedule_calibration(plan), plan.imatrix
    with ExitStack() as resumable:
        if plan.data and schedule:
            size = sum(
                max((job.max_size for job in part.outputs), default=0) for part in (*plan.sharing, plan)
            )
            imatrix = resumable.enter_context(
                collected(plan.data, schedule, reporter, output_size=size, for_quantizing=True)
            )
        if not current_group().is_first:
            return [job for part in (*plan.sharing, plan) for job in part.outputs]
        if imatrix and plan.data and plan.imatrix_output:
            write_imatrix(imatrix, plan.imatrix_output, legacy=False)
            resumable.close()  # this run goes on from that file, as a later one would
            saved = read_imatrix(plan.imatrix_output.path)
            imatrix = replace(imatrix, entries=saved.entries, head=saved.head)
        written = []
        for part in (part for part in (*plan.sharing, plan) if part.outputs):
            told = reporter if part is plan else part.reporting_to(reporter)
            threads, _ = _threads_and_peak(part, schedule)
            outputs, own = _with_imatrix(part, imatrix)
            write_outputs(outputs, _importance(part, own, told) if own else {}, threads, told, "Quantizing")
            written += outputs
        publish(plan.outputs)
    return written


def _schedule_calibration(plan: QuantizePlan) -> Schedule | None:
    if not plan.data:
        return None
    later, encoding = [writing_footprint(plan.part)], partial(_encoding_seconds, plan)
    return schedule_collection(plan.data, plan.scheduler, plan.first_path, later, encoding)


def _encoding_seconds(plan: QuantizePlan) -> float:
    """A tensor is encoded once for all files that give it one type."""
    entries = plan.imatrix.entries.values() if plan.imatrix else ()
    has_components = bool(plan.data) or any(entry.components for entry in entries)
    targets = {choice.target for job in plan.outputs for choice in job.plan.choices}
    return sum(encoding_seconds(target, has_components) for target in targets)


def _threads_and_peak(plan: QuantizePlan, calibration: Schedule | None) -> tuple[int, int]:
    if calibration:  # it allows for the writing too
        return calibration.machine.ahead, calibration.estimate.memory
    fit = plan.scheduler.fit(writing_footprint(plan.part, len(plan.outputs)))
    return fit.jobs, fit.peak


def _with_imatrix(plan: QuantizePlan, imatrix: Imatrix | None) -> tuple[list[OutputJob], Imatrix | None]:
    """The outputs with keys that record the imatrix, and the part of it that the options select."""
    if not imatrix:
        return list(plan.outputs), None
    own = own_entries(imatrix.entries, plan.part)
    entries = {name: entry for name, entry in own.items() if plan.job.options.selects(name)}
    jobs = [replace(job, plan=plan.with_provenance(job.plan, imatrix, len(entries))) for job in plan.outputs]
    return jobs, replace(imatrix, entries=entries)


def _importance(plan: QuantizePlan, imatrix: Imatrix, reporter: Reporter) -> Importances:
    whole, selects = with_head(imatrix, plan.part), plan.job.options.selects
    components = {name: entry.components for name, entry in whole.entries.items()}
    found = columns_for(whole, plan.part)
    importance = {name: Importance(found[name], components.get(name)) for name in filter(selects, found)}
    if plan.job.options.selects_weights:  # then entries are missing on purpose
        return importance
    report_coverage(imatrix.token_counts, reporter)
    for job in plan.outputs:
        names = [choice.source.name for choice in job.plan.choices if choice.is_quantized]
        if missing := [name for name in names if name not in importance and _LAYER_TENSOR.search(name)]:
            reporter.warn(
                f"The importance matrix has no entry for {plural(len(missing), 'tensor')}, "
                f"which will be quantized without one: {listing(missing)}."
            )
    return importance
