"""Planning a quantization: opening its inputs, and fixing each output's name and types."""

import re
from dataclasses import replace
from pathlib import Path

from ggufkit.convert.options import MMPROJ, MTP, TEXT
from ggufkit.format.digest import ContentDigest
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model
from ggufkit.format.shards import SHARD_NAME, prefix_of
from ggufkit.imatrix.formats import read_imatrix
from ggufkit.imatrix.matching import check_belongs
from ggufkit.imatrix.prediction import prediction_prefixes
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.agreement import require_same_inputs
from ggufkit.pipeline.calibration import open_corpus
from ggufkit.pipeline.drafts import with_draft
from ggufkit.pipeline.images import calibration_data, parts_for
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.preflight import check_before_writing
from ggufkit.pipeline.quantize.drafts import divide_overrides
from ggufkit.pipeline.quantize.job import QuantizeJob, QuantizePlan
from ggufkit.pipeline.quantize.models import ModelPlanner
from ggufkit.pipeline.quantize.other_parts import plan_other_parts, projector_preset
from ggufkit.pipeline.quantize.vram import projector_bytes
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.scheduler import Scheduler
from ggufkit.pipeline.shards import kept_split, require_splittable
from ggufkit.pipeline.source import is_from_gguf, open_parts
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.plan.overrides import Overrides, parse_key_overrides, parse_type_rule
from ggufkit.quantize.plan.presets import find_tensor_type
from ggufkit.quantize.writing import JOB_WEIGHTS
from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.runtime.group import current_group
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_text
from ggufkit.storage.output import Output

_COMMENT = re.compile(r"(?<!\S)#.*")


def plan_quantize(job: QuantizeJob, reporter: Reporter) -> QuantizePlan:
    """Small inputs are read first, because the model may be a long download."""
    options, targets, destination = job.options, job.targets, job.destination
    scheduler = Scheduler(job.compute, reporter)
    if options.save_plan:
        Output(user_path(options.save_plan), destination.inputs, destination.force).check()
    overrides = _read_overrides(options, reporter)
    imatrix = read_imatrix(user_path(options.imatrix)) if options.imatrix else None
    corpus = open_corpus(options.calibration, reporter) if job.calibrates else None
    projector_preset(options)
    source = replace(job.source, parts=parts_for(corpus, job.source.parts)) if corpus else job.source
    parts = open_parts(source, reporter)
    part, keys = _checked(parts.pop(TEXT), job, imatrix, reporter)
    # Every later read of the model feeds this hash, which spares a second pass over it.
    content = ContentDigest(part, JOB_WEIGHTS) if job.is_batch else None
    part, overrides = content.model if content else part, replace(overrides, keys=keys)
    overrides, for_draft = divide_overrides(overrides, part, parts.get(MTP))
    if destination.keep_split:
        destination = replace(destination, split=kept_split(part, reporter))
    require_splittable(part, destination.split)
    others = dict(parts)
    if MMPROJ in job.source.parts.declined or (is_from_gguf(part) and not options.mmproj_type):
        others.pop(MMPROJ, None)  # it was opened only to encode images
    weighted, projector = bool(imatrix or corpus), projector_bytes(job, part, others, reporter)
    outputs = ModelPlanner(part, overrides, weighted, destination, projector, reporter).outputs(targets)
    if all(output.target.skips_calibration for output in outputs):
        corpus = None
    rules = _rules_output(user_path(options.save_plan), outputs[0]) if options.save_plan else None
    uses_gptq, measures = targets[0].uses_gptq, any(output.target.measures for output in outputs)
    data = None
    if corpus:
        data = calibration_data(
            corpus, part, parts.get(MMPROJ), scheduler, best_effort=uses_gptq, measures=measures
        )
        data = with_draft(data, parts.get(MTP))
    plan = QuantizePlan(job, part, content, outputs, keys, imatrix, data, measures, scheduler, rules)
    _require_reachable(plan)
    plan = replace(plan, others=plan_other_parts(plan, others, for_draft, reporter))
    require_same_inputs([part, *parts.values()], data, job.compute.threads)
    current_group().require_same(lambda: {"other types to write": _planned_work(plan)})
    return plan


def _planned_work(plan: QuantizePlan) -> list[object]:
    types = [
        (
            job.target.preset.name,
            job.target.measures,
            [(each.type, each.is_free) for each in job.plan.choices],
        )
        for part in plan.parts
        for job in part.outputs
    ]
    return [plan.job.is_batch, *types]


def _require_reachable(plan: QuantizePlan) -> None:
    for job in plan.outputs:
        if plan.data and (limit := job.target.size_for(job.part)):
            limit.require_reachable(plan.with_provenance(job.plan, plan.data.empty_imatrix, 0))


def _checked(
    part: Model, job: QuantizeJob, imatrix: Imatrix | None, reporter: Reporter
) -> tuple[Model, Metadata]:
    """The text model, checked against the options, and the keys of --override-kv."""
    options = job.options
    if options.mmproj_type and part.purpose == "projector":
        raise UsageError("--mmproj-type is for a projector beside a text model.", "This one takes TYPE.")
    if imatrix and options.imatrix:
        if part.purpose == "draft" and not prediction_prefixes(imatrix.entries):
            raise GgufkitError(
                f"The importance matrix {options.imatrix} lacks the prediction layer of this draft.",
                "`gguf imatrix` on the checkpoint gives one that has it.",
            )
        check_belongs(imatrix, Path(options.imatrix), part, options.allow_other_imatrix)
    names = [name for name, tensor in part.tensors.items() if is_quantizable(tensor)]
    if options.selects_weights and not any(map(options.selects, names)):
        option = "--include-weights" if options.include_weights else "--exclude-weights"
        patterns = listing([*options.include_weights, *options.exclude_weights])
        raise GgufkitError(f"{option} {patterns} leaves no entry of the importance matrix.")
    keys = parse_key_overrides(options.override_kv, part.metadata)
    return check_before_writing(part, job.source.vocabulary, keys, reporter), keys


def _read_overrides(options: Quantization, reporter: Reporter) -> Overrides:
    """Without the keys, whose types depend on the model."""
    rules = list(options.tensor_types)
    for path in map(user_path, options.tensor_type_files):
        rules += (listed := _COMMENT.sub("", read_text(path, reporter)).split())
        if not listed:
            reporter.warn(f"{path} is empty, so it sets no tensor's type.")
    output, embedding = options.output_tensor_type, options.token_embedding_type
    return Overrides(
        pure=options.pure,
        rules=[parse_type_rule(rule) for rule in rules],
        output_type=find_tensor_type(output) if output else None,
        embedding_type=find_tensor_type(embedding) if embedding else None,
        leave_output=options.leave_output_tensor,
        allow_requantize=options.allow_requantize,
    )


def _rules_output(given: Path, job: OutputJob) -> Output:
    model, path = job.output.path, given.resolve()
    shard = SHARD_NAME.fullmatch(path.name) if job.plan.split else None
    is_shard = shard and path.with_name(shard["prefix"]) == model.parent.resolve() / prefix_of(model)
    if is_shard or path == model.resolve():
        raise UsageError(f"--save-plan and the output are both {given}.")
    output = replace(job.output, path=given)
    output.check()
    return output
