"""Planning a draft for each quantized text model: its type, calibration and options."""

from dataclasses import replace

from ggufkit.convert.options import MTP
from ggufkit.families import network_of
from ggufkit.format.metadata import EFFORT_KEY, Metadata, string
from ggufkit.format.model import Model
from ggufkit.imatrix.matching import importance_for
from ggufkit.pipeline.drafts import draft_data
from ggufkit.pipeline.other_files import output_beside
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize.job import QuantizePlan
from ggufkit.pipeline.target import Target
from ggufkit.quantize.codecs.registry import CODECS
from ggufkit.quantize.plan.file_plan import FilePlan, plan_file
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.plan.overrides import Overrides, TypeRule
from ggufkit.quantize.plan.presets import PRESETS, Preset
from ggufkit.runtime.progress import Reporter

_SAFE_PRESET = PRESETS["Q4_K_M"]  # in place of one that needs an imatrix


def divide_overrides(overrides: Overrides, text: Model, draft: Model | None) -> tuple[Overrides, Overrides]:
    """The text model's and the draft's. A rule that matches in neither is the first's to report."""

    def matches(rule: TypeRule, model: Model) -> bool:
        return any(rule[0].search(name) for name, tensor in model.tensors.items() if is_quantizable(tensor))

    theirs = [rule for rule in overrides.rules if draft and matches(rule, draft)]
    ours = [rule for rule in overrides.rules if rule not in theirs or matches(rule, text)]
    keys = Metadata({key: value for key, value in overrides.keys.items() if not key.endswith(".block_count")})
    return replace(overrides, rules=ours), replace(overrides, rules=theirs, keys=keys)


def plan_drafts(text: QuantizePlan, part: Model, overrides: Overrides, reporter: Reporter) -> QuantizePlan:
    """A draft takes its model's preset. For a target size, that is the best one that fits the model."""
    # A cache would not notice that the text model, and so the draft's input, has changed.
    job = replace(text.job, options=replace(text.job.options, cache_dir=None), is_batch=False)
    data = draft_data(text.data) if text.data and text.measures else None
    uses_gptq = bool(data) and text.job.targets[0].uses_gptq
    plan = QuantizePlan(job, part, None, [], overrides.keys, None, data, uses_gptq, text.scheduler, None)
    is_weighted = _is_weighted(text, part, reporter)
    imatrix = text.data.empty_imatrix if text.data else text.imatrix
    outputs = []
    for model in text.outputs:
        skips = model.target.skips_calibration
        file = _plan_file(part, model.plan.preset, overrides, is_weighted and not skips, reporter)
        target = Target(file.preset, "best" if uses_gptq and not skips else "fast", skips_calibration=skips)
        if file.preset.is_quantized:
            file = file.with_keys({EFFORT_KEY: string(target.effort)} | overrides.keys)
        # So that its size shows whether a file that is there may be the same.
        if imatrix and is_weighted and not skips:
            file = plan.with_provenance(file, imatrix, 0)
        outputs.append(OutputJob(part, target, file, output_beside(MTP, part, "", model.output)))
    return replace(plan, outputs=outputs, shares_imatrix=is_weighted and not data)


def _is_weighted(text: QuantizePlan, part: Model, reporter: Reporter) -> bool:
    matrices = network_of(part).layer_matrices
    names = [name for name in matrices if is_quantizable(matrices[name]) and text.job.options.selects(name)]
    if not (names and text.imatrix):
        return bool(names and text.data)
    if not (has_entries := importance_for(text.imatrix, part).keys() >= set(names)):
        reporter.note(
            "The importance matrix lacks the prediction layer, so the draft is quantized without it. "
            "`gguf imatrix` on the checkpoint gives one that has it."
        )
    return has_entries


def _plan_file(
    part: Model, preset: Preset, overrides: Overrides, is_weighted: bool, reporter: Reporter
) -> FilePlan:
    """What there is to say about the options was said for the text model."""
    if not is_weighted and preset.needs_imatrix:
        reporter.note(
            f"The draft for {preset.name} is {_SAFE_PRESET.name}, which needs no importance matrix."
        )
        preset = _SAFE_PRESET
    rules = [rule for rule in overrides.rules if is_weighted or not CODECS[rule[1]].needs_imatrix]
    return plan_file(part, preset, replace(overrides, rules=rules), is_weighted, Reporter())
