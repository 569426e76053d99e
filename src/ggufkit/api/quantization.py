"""Quantizing a model, with an importance matrix that is given or computed on the way."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.api.aim import Aim
from ggufkit.api.calibration import Calibration, CalibrationRun
from ggufkit.api.naming import Destination
from ggufkit.api.opening import StrPath, open_model
from ggufkit.api.resources import Resources
from ggufkit.api.results import ModelFile, describe_plan
from ggufkit.format.metadata import string
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.files import read_imatrix
from ggufkit.imatrix.matching import check_belongs, importance_for
from ggufkit.imatrix.matrix import Imatrix
from ggufkit.imatrix.provenance import CALIBRATED, provenance_keys
from ggufkit.quantize.overrides import Overrides, parse_key_overrides, parse_type_rule
from ggufkit.quantize.pipeline import Importance, write_plan
from ggufkit.quantize.plan import EFFORT_KEY, Plan, make_plan, report_fallbacks
from ggufkit.quantize.presets import find_tensor_type
from ggufkit.runtime.errors import GgufkitError, file_errors, listing
from ggufkit.runtime.output import Output, PendingFile
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.runtime.text import read_text
from ggufkit.runtime.threads import thread_count
from ggufkit.runtime.units import plural
from ggufkit.vocab.options import VocabOptions

_LAYER_TENSOR = re.compile(r"(^|\.)blk\.")


def quantize_model(
    model: StrPath,
    file_type: str | None = None,
    output: StrPath | None = None,
    *,
    imatrix: StrPath | None = None,
    calibrate: bool | Calibration = False,
    effort: str = "fast",
    target_size: int | str | None = None,
    target_bpw: float | None = None,
    save_plan: StrPath | None = None,
    work_dir: StrPath | None = None,
    cache_dir: StrPath | None = None,
    allow_other_imatrix: bool = False,
    include_weights: Sequence[str] = (),
    exclude_weights: Sequence[str] = (),
    pure: bool = False,
    tensor_types: Sequence[str] = (),
    tensor_type_files: Sequence[StrPath] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    leave_output_tensor: bool = False,
    allow_requantize: bool = False,
    override_kv: Sequence[str] = (),
    vocabulary: VocabOptions | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    device: str = "auto",
    dry_run: bool = False,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> ModelFile:
    """Write `model` in a preset such as "Q4_K_M". llama-quantize's options mean what they mean there.

    Effort "best" compensates rounding errors. A target, in bytes, as "4.5G" or in bits a weight, bounds
    the whole file and has each tensor's type chosen by measurement. Both imply `calibrate`.
    """
    reporter, threads = Reporter(on_event), thread_count(threads)
    resources = Resources(reporter, threads, max_memory, device, work_dir)
    aim = Aim.of(file_type, effort, target_size, target_bpw)
    aim.refuse_conflicts(imatrix=bool(imatrix), selects=bool(include_weights or exclude_weights), pure=pure)
    preset, calibrate = aim.preset, calibrate or aim.measures
    weighted = bool(imatrix or calibrate)
    if imatrix and calibrate:
        raise GgufkitError(
            "--imatrix and --calibrate cannot be used together.",
            "To add text to a matrix, use `gguf imatrix --in-file`.",
            usage=True,
        )
    if include_weights and exclude_weights:
        raise GgufkitError("--include-weights and --exclude-weights cannot be used together.", usage=True)
    if preset.name == "Q2_K_S" and not weighted and not dry_run:
        raise GgufkitError("Q2_K_S needs an importance matrix.", "Add --calibrate, or --imatrix FILE.")
    filed_rules = [
        rule for file in tensor_type_files for rule in read_text(Path(file).expanduser(), reporter).split()
    ]
    overrides = Overrides(
        pure=pure,
        rules=[parse_type_rule(rule) for rule in (*tensor_types, *filed_rules)],
        output_type=find_tensor_type(output_tensor_type) if output_tensor_type else None,
        embedding_type=find_tensor_type(token_embedding_type) if token_embedding_type else None,
        leave_output=leave_output_tensor,
        allow_requantize=allow_requantize,
    )
    options = calibrate if isinstance(calibrate, Calibration) else Calibration()
    inputs = [model, *options.files, *tensor_type_files, *([imatrix] if imatrix else [])]
    destination = Destination(output, inputs, force, dry_run)
    plan_file = (
        Output(Path(save_plan).expanduser(), [Path(p).expanduser() for p in inputs], force)
        if save_plan
        else None
    )
    if plan_file:
        plan_file.check()
    matrix = read_imatrix(Path(imatrix).expanduser()) if imatrix else None
    run = CalibrationRun(options, reporter) if calibrate else None

    source = open_model(model, reporter, revision=revision, base=base, vocabulary=vocabulary)
    if matrix and imatrix:
        check_belongs(matrix, Path(imatrix), source, allow_other_imatrix)
    overrides = replace(overrides, keys=parse_key_overrides(override_kv, source.metadata))
    plan = make_plan(source, preset, overrides, weighted, reporter)
    if preset.is_quantized:
        plan = plan.with_keys({EFFORT_KEY: string(aim.effort)} | overrides.keys)
    if not (target := aim.target(source)):
        report_fallbacks(plan.choices, reporter)
    file = destination.output(source, aim.label(source), aim.room(source, plan))
    if plan_file:
        plan_file = _apart_from(plan_file, file)

    if run and aim.measures:
        text = run.prepare(source, whole_shipped_text=aim.compensates)

        from ggufkit.api.measured import MeasuredRun  # imports torch

        cache = _folder(cache_dir) if cache_dir else None
        measured = MeasuredRun(text, aim.compensates, target, overrides.keys, cache, resources)
        plan = measured.run(plan, file, dry_run)
    else:
        if run:
            from ggufkit.api.collecting import collected

            with collected(run.prepare(source), resources, file.path, dry_run=dry_run) as matrix:
                pass
        if matrix:
            matrix = _selected(matrix, include_weights, exclude_weights)
            keys = provenance_keys(matrix, str(imatrix or CALIBRATED), len(matrix.entries))
            plan = plan.with_keys(keys | overrides.keys)
        if not dry_run:
            importance = importance_for(matrix, source) if matrix else {}
            if matrix and not include_weights and not exclude_weights:
                report_coverage(matrix.token_counts, reporter)
                _warn_of_unweighted(plan, importance, reporter)
            write_plan(plan, importance, file, threads, reporter, f"Quantizing to {preset.name}")
    if plan_file:
        with PendingFile(plan_file) as pending:
            pending.write_at(0, plan.as_rules().encode())
            pending.commit()
    return describe_plan(plan, file.path, written=not dry_run)


def _folder(name: StrPath) -> Path:
    folder = Path(name).expanduser()
    with file_errors("keep working data in", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _apart_from(plan_file: Output, file: Output) -> Output:
    if plan_file.path.resolve() == file.path.resolve():
        raise GgufkitError(f"--save-plan and the output are both {file.path}.", usage=True)
    plan_file = replace(plan_file, inputs=file.inputs)
    plan_file.check()
    return plan_file


def _selected(matrix: Imatrix, include: Sequence[str], exclude: Sequence[str]) -> Imatrix:
    entries = {
        name: entry
        for name, entry in matrix.entries.items()
        if (not include or any(part in name for part in include))
        and not any(part in name for part in exclude)
    }
    if matrix.entries and not entries:
        option = "--include-weights" if include else "--exclude-weights"
        raise GgufkitError(
            f"{option} {listing([*include, *exclude])} leaves no entry of the importance matrix."
        )
    return replace(matrix, entries=entries)


def _warn_of_unweighted(plan: Plan, importance: Importance, reporter: Reporter) -> None:
    names = [choice.source.name for choice in plan.choices if choice.is_quantized]
    if unweighted := [name for name in names if name not in importance and _LAYER_TENSOR.search(name)]:
        reporter.warn(
            f"The importance matrix has no entry for {plural(len(unweighted), 'tensor')}, "
            f"which will be quantized without one: {listing(unweighted)}."
        )
