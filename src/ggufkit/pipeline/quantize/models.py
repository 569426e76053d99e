"""Planning the text model's file for each target: its size, its types so far, and its name."""

from collections.abc import Sequence
from dataclasses import replace

from ggufkit.format.metadata import EFFORT_KEY, MEASURED_TYPES_KEY, boolean, string
from ggufkit.format.model import FLOAT_TYPES, INTEGER_TYPES, Model, TensorType
from ggufkit.pipeline.other_files import output_of, plan_part
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.shards import report_split, require_room_for_keys
from ggufkit.pipeline.specs import Destination
from ggufkit.pipeline.target import Target
from ggufkit.quantize.plan.file_plan import refuse_requantizing, report_fallbacks
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.runtime.progress import Reporter

_DIGITS, _ALL_DIGITS = 4, 15  # of a size in a name


def plan_outputs(
    part: Model,
    targets: Sequence[Target],
    overrides: Overrides,
    weighted: bool,
    where: Destination,
    reporter: Reporter,
) -> list[OutputJob]:
    """Targets that come to the same file are one output."""
    settled: dict[Target, Overrides] = {}
    for target in targets:
        settled.setdefault(*_settled(part, target, overrides, where, reporter, len(targets) > 1))

    def plan_all(digits: Sequence[int]) -> list[OutputJob]:
        pairs = zip(settled.items(), digits, strict=True)
        return [_plan_output(part, *each, weighted, where, count, reporter) for each, count in pairs]

    outputs = plan_all([_DIGITS] * len(settled))
    if len(set(paths := [job.output.path for job in outputs])) < len(paths):
        outputs = plan_all([_DIGITS if paths.count(path) == 1 else _ALL_DIGITS for path in paths])
    report_fallbacks([job.plan for job in outputs if not job.target.has_size], reporter)
    return outputs


def _settled(
    part: Model, target: Target, overrides: Overrides, where: Destination, reporter: Reporter, is_list: bool
) -> tuple[Target, Overrides]:
    """The target with its size in bytes, or else the plain type that meets it, and the overrides for that."""
    if (plain := target.as_plain_preset(part, overrides)) and not _is_quantized(part):
        reporter.note(
            f"At the size of {plain.preset.name}, choosing types gains nothing. "
            f"That file is plain {plain.preset.name}, without calibration."
        )
        return plain, overrides
    target = target.sized(part, overrides)
    if own_type := target.met_as_stored(part, overrides, where.split):
        which = "some of the targets" if is_list else "the target"
        what = "their one file" if is_list else "it"
        reporter.note(f"The model meets {which} as it is, so {what} is neither calibrated nor quantized.")
        return own_type, Overrides(keys=overrides.keys)
    if target.bpw is not None and (limit := target.size_for(part)):
        target = replace(target, size=limit.size, bpw=None)
    return target, overrides


def _is_quantized(part: Model) -> bool:
    return any(
        tensor.type not in (*FLOAT_TYPES, *INTEGER_TYPES, TensorType.MXFP4)
        for tensor in part.tensors.values()
    )


def _plan_output(
    part: Model,
    target: Target,
    overrides: Overrides,
    weighted: bool,
    where: Destination,
    digits: int,
    reporter: Reporter,
) -> OutputJob:
    has_imatrix = (weighted and not target.skips_calibration) or target.preset.needs_imatrix
    plan = replace(plan_part(part, target.preset, overrides, has_imatrix, reporter), split=where.split)
    if target.preset.is_quantized:
        plan = plan.with_keys({EFFORT_KEY: string(target.effort)} | overrides.keys)
    plan, label = target.labelled(part, plan, digits)
    if target.has_size:
        refuse_requantizing(plan.free_tensors, overrides)
        plan = plan.with_keys({MEASURED_TYPES_KEY: boolean(True)})
    plan = plan.with_keys(overrides.keys)
    require_room_for_keys(plan.layout)
    output = output_of(part, label, where)
    if not target.has_size:  # else the shards are not known yet
        report_split(plan.layout, output, reporter)
    return OutputJob(part, target, plan, output)
