"""Carrying out a plan of any number of outputs, or saying what it would give."""

from collections.abc import Sequence

from ggufkit.convert.options import MTP
from ggufkit.pipeline.other_files import output_beside
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize import fast
from ggufkit.pipeline.quantize.job import Publish, QuantizePlan
from ggufkit.pipeline.results import Estimate, ModelFile
from ggufkit.pipeline.upstream import inputs_of
from ggufkit.quantize.plan.file_plan import require_imatrix_where_needed
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import OutputSet, write_whole


def preview(plan: QuantizePlan, reporter: Reporter) -> tuple[list[ModelFile], Estimate]:
    """Every file, the other parts' too. A target size is measured, for its types are known no other way."""
    jobs, estimate = list[OutputJob](), Estimate(0, 0, 0)
    for group in (group for part in plan.parts for group in part.groups if group.has_work):
        outputs, more = _preview_part(group, group.reporting_to(reporter))
        jobs, estimate = jobs + outputs, estimate.then(more)
        _save_rules(group, outputs)
    return [job.describe(written=False) for job in _as_planned(plan, jobs)], estimate


def execute(plan: QuantizePlan, reporter: Reporter) -> list[ModelFile]:
    """Every file. The other parts' wait for a text model, and take their names with it."""
    current_group().on_first(lambda: _check_outputs(plan))
    jobs = []
    with OutputSet() as together:
        *others, text = plan.joining(together).parts
        for part in (part for part in others if not part.shares_imatrix):
            jobs += _write_part(part, lambda _: None, part.reporting_to(reporter))
        jobs += _write_part(text, _publisher(text, together), reporter)
        together.publish()
    jobs = _as_planned(plan, jobs)
    _save_rules(plan, jobs)
    return [job.describe(written=job.output.path not in together.kept) for job in jobs]


def _check_outputs(plan: QuantizePlan) -> None:
    for group in (group for part in plan.parts for group in part.groups):
        for job in group.outputs:
            require_imatrix_where_needed(job.plan, group.is_weighted)
            job.require_writable()


def _as_planned(plan: QuantizePlan, jobs: Sequence[OutputJob]) -> list[OutputJob]:
    by_path = {job.output.path: job for job in jobs}
    return [by_path[job.output.path] for part in plan.parts for job in part.outputs]


def _publisher(text: QuantizePlan, together: OutputSet) -> Publish:
    """A measured run finishes one model at a time, and the later ones' drafts go on waiting."""
    drafts = {job.output.path: output_beside(MTP, job.part, "", job.output).path for job in text.outputs}

    def publish(finished: Sequence[OutputJob]) -> None:
        for job in finished:
            del drafts[job.output.path]
        together.publish(but=drafts.values())

    return publish


def _preview_part(plan: QuantizePlan, reporter: Reporter) -> tuple[list[OutputJob], Estimate]:
    before = Estimate(0, 0, 0)
    if plan.data and plan.data.upstream:
        before = plan.data.upstream.schedule(plan.scheduler, plan.first_path).estimate
    if not plan.measures:
        outputs, estimate = fast.preview(plan)
        return outputs, before.then(estimate)
    from ggufkit.pipeline.quantize import measured  # imports torch

    runs = plan.data if any(job.target.has_size for job in plan.outputs) else None
    with inputs_of(runs, plan.scheduler, plan.first_path, reporter):
        outputs, estimate = measured.preview(plan, reporter)
    return outputs, before.then(estimate)


def _write_part(plan: QuantizePlan, publish: Publish, reporter: Reporter) -> list[OutputJob]:
    return [job for group in plan.groups if group.has_work for job in _write_group(group, publish, reporter)]


def _write_group(plan: QuantizePlan, publish: Publish, reporter: Reporter) -> list[OutputJob]:
    with inputs_of(plan.data, plan.scheduler, plan.first_path, reporter):
        if not plan.measures:
            return fast.execute(plan, publish, reporter)
        from ggufkit.pipeline.quantize import measured

        return measured.execute(plan, publish, reporter)


def _save_rules(plan: QuantizePlan, outputs: Sequence[OutputJob]) -> None:
    if plan.rules_output and current_group().is_first:
        write_whole(plan.rules_output, outputs[-1].plan.as_rules().encode())
