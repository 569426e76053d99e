"""Converting a checkpoint: writing each of its parts with one type for every matrix."""

from collections.abc import Sequence
from dataclasses import replace

from ggufkit.convert.options import MMPROJ, TEXT
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model
from ggufkit.pipeline.other_files import (
    output_alone,
    output_beside,
    output_of,
    plan_part,
    require_distinct,
    sixteen_bit,
)
from ggufkit.pipeline.outputs import OutputJob, describe_set, write_outputs
from ggufkit.pipeline.preflight import check_before_writing
from ggufkit.pipeline.results import ModelFile
from ggufkit.pipeline.shards import UNSPLIT_ADAPTER, report_split, require_room_for_keys, require_splittable
from ggufkit.pipeline.source import open_parts
from ggufkit.pipeline.specs import Compute, Destination, Source
from ggufkit.pipeline.target import Target
from ggufkit.quantize.plan.file_plan import FilePlan, report_fallbacks
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import Preset
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import OutputSet


def plan_convert(
    source: Source, preset: Preset | None, destination: Destination, reporter: Reporter
) -> list[OutputJob]:
    """The text model comes first. Without a preset, a part takes the 16-bit type that it is stored in."""
    parts, jobs = open_parts(source, reporter, takes_adapters=True), []
    if TEXT in source.parts.names:
        jobs.append(_plan_text(parts[TEXT], source, preset, destination, reporter))
    elif len(source.parts.names) > 1 and not destination.is_folder:
        raise UsageError("--mmproj and --mtp write a file each.", "Give a folder with -o.")
    for name in (name for name in source.parts.names if name != TEXT and name in parts):
        part, is_beside = parts[name], TEXT in source.parts.names
        # A projector is quantized only where that was asked for it.
        own = None if name == MMPROJ and is_beside and preset and preset.is_quantized else preset
        plan = _plan_file(part, own, reporter)
        if is_beside:
            output = output_beside(name, part, plan.preset.name, jobs[0].output)
        else:
            output = output_alone(name, part, plan.preset.name, destination)
        jobs.append(OutputJob(part, Target(plan.preset), plan, output))
    require_distinct(job.output for job in jobs)
    return jobs


def preview(jobs: Sequence[OutputJob]) -> ModelFile:
    return describe_set(jobs[0], jobs[1:], written=False)


def execute(jobs: Sequence[OutputJob], compute: Compute, reporter: Reporter) -> ModelFile:
    for job in jobs:
        job.require_writable()
    with OutputSet() as together:
        for job in reversed(jobs):  # the small ones first, since an earlier file may be in their way
            write_outputs([job.joining(together)], {}, compute.threads, reporter, "Converting")
        together.publish()
    return describe_set(jobs[0], jobs[1:], written=True, kept=together.kept)


def _plan_text(
    part: Model, source: Source, preset: Preset | None, destination: Destination, reporter: Reporter
) -> OutputJob:
    if part.purpose == "adapter":
        return _plan_adapter(part, preset, destination, reporter)
    part = check_before_writing(part, source.vocabulary, Metadata(), reporter)
    require_splittable(part, destination.split)
    plan = replace(_plan_file(part, preset, reporter), split=destination.split)
    require_room_for_keys(plan.layout)
    output = output_of(part, "vocab" if source.vocab_only else plan.preset.name, destination)
    report_split(plan.layout, output, reporter)
    return OutputJob(part, Target(plan.preset), plan, output)


def _plan_adapter(
    adapter: Model, preset: Preset | None, destination: Destination, reporter: Reporter
) -> OutputJob:
    """Its name ends as the GGUF naming convention has it, so it never replaces the merged model."""
    if destination.split:
        raise UsageError(UNSPLIT_ADAPTER)
    plan = _plan_file(adapter, preset, reporter)
    label = f"{plan.preset.name}-LoRA" if destination.is_folder else plan.preset.name
    return OutputJob(adapter, Target(plan.preset), plan, destination.output_for(adapter, label))


def _plan_file(part: Model, preset: Preset | None, reporter: Reporter) -> FilePlan:
    plan = plan_part(part, preset or sixteen_bit(part), Overrides(pure=True), False, reporter)
    report_fallbacks([plan], reporter)
    return plan
