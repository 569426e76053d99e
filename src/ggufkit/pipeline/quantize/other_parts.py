"""Planning the files that go beside a quantized text model."""

from collections.abc import Mapping
from dataclasses import replace

from ggufkit.convert.options import MMPROJ, MTP
from ggufkit.format.metadata import EFFORT_KEY, Metadata, string
from ggufkit.format.model import Model
from ggufkit.imatrix.matching import CALIBRATED, provenance_keys
from ggufkit.pipeline.fitting import planned_model
from ggufkit.pipeline.other_files import output_beside, plan_part, require_distinct, sixteen_bit
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize.drafts import plan_drafts
from ggufkit.pipeline.quantize.job import QuantizePlan
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.target import Target
from ggufkit.quantize.codecs.registry import CODECS
from ggufkit.quantize.plan.file_plan import report_fallbacks
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import COPY, Preset, find_preset
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size


def projector_preset(options: Quantization) -> Preset | None:
    if options.mmproj_type is None:
        return None
    preset = find_preset(options.mmproj_type)
    if preset is COPY or preset.name == "MXFP4_MOE":
        raise UsageError(f"A projector cannot be {preset.name}.", "Choose a type such as Q8_0 or F16.")
    return preset


def plan_other_parts(
    text: QuantizePlan, parts: Mapping[str, Model], for_draft: Overrides, reporter: Reporter
) -> list[QuantizePlan]:
    plans = []
    if MMPROJ in parts:
        plans.append(_plan_projector(text, parts[MMPROJ], reporter))
    if MTP in parts:
        plans.append(plan_drafts(text, parts[MTP], for_draft, reporter))
    others = [job.output for plan in plans for job in plan.outputs]
    require_distinct([*others, *filter(None, [text.outputs[0].output, text.rules_output])] if plans else [])
    if (target := text.job.targets[0]).gpu and MTP in parts:
        reporter.note("The draft is optional, so no VRAM is left for it.")
    elif plans and target.has_size and not target.gpu:
        names = " or ".join(map(_described, plans))
        reporter.note(f"The target is for the text model alone. It does not count {names}.")
    return plans


def _described(plan: QuantizePlan) -> str:
    job, *more = plan.outputs
    return "the drafts" if more else f"{job.output.path.name} ({human_size(job.max_size)})"


def planned_projector(part: Model, options: Quantization) -> Model:
    """With the types that it will be written in, which calibration does not change."""
    preset = projector_preset(options) or sixteen_bit(part)
    overrides = Overrides(pure=True, allow_requantize=options.allow_requantize)
    return planned_model(plan_part(part, preset, overrides, True, Reporter()))


def _plan_projector(text: QuantizePlan, part: Model, reporter: Reporter) -> QuantizePlan:
    """One for all types."""
    preset = projector_preset(text.job.options) or sixteen_bit(part)
    data = text.data.upstream.data if text.data and text.data.upstream and preset.is_quantized else None
    if not data and CODECS[preset.base].needs_imatrix:
        raise UsageError(f"A projector in {preset.name} needs calibration.", "Give images with --images.")
    target = Target(preset, "best" if data else "fast")
    name = Metadata({key: value for key, value in text.user_keys.items() if key == "general.name"})
    overrides = Overrides(pure=True, allow_requantize=text.job.options.allow_requantize, keys=name)
    plan = plan_part(part, preset, overrides, bool(data), reporter)
    report_fallbacks([plan], reporter)
    if data:
        # With all of its keys, its size shows whether a file that is there may be the same.
        plan = plan.with_keys(
            {EFFORT_KEY: string(target.effort)} | provenance_keys(data.empty_imatrix, CALIBRATED, 0)
        )
    job = OutputJob(part, target, plan, output_beside(MMPROJ, part, preset.name, text.outputs[0].output))
    options = Quantization(cache_dir=text.job.options.cache_dir)  # the user's rules are for the text model
    own = replace(text.job, targets=[target], options=options, is_batch=False)
    return QuantizePlan(own, part, None, [job], Metadata(), None, data, bool(data), text.scheduler, None)
