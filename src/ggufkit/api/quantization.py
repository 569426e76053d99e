"""Quantizing a model, with an importance matrix that is given or computed on the way."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.api.calibration import Calibration, CalibrationRun
from ggufkit.api.naming import Destination
from ggufkit.api.opening import StrPath, open_model
from ggufkit.api.results import ModelFile, describe_plan
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.files import read_imatrix
from ggufkit.imatrix.matching import check_belongs, importance_for
from ggufkit.imatrix.matrix import Imatrix
from ggufkit.imatrix.provenance import provenance_keys
from ggufkit.quantize.overrides import Overrides, parse_key_overrides, parse_type_rule
from ggufkit.quantize.pipeline import Importance, write_plan
from ggufkit.quantize.plan import Plan, make_plan
from ggufkit.quantize.presets import find_preset, find_tensor_type
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.runtime.text import read_text
from ggufkit.runtime.threads import thread_count
from ggufkit.runtime.units import plural
from ggufkit.vocab.options import VocabOptions

_CALIBRATED = "computed by ggufkit"  # stands where a matrix's file name would
_LAYER_TENSOR = re.compile(r"(^|\.)blk\.")


def quantize_model(
    model: StrPath,
    file_type: str,
    output: StrPath | None = None,
    *,
    imatrix: StrPath | None = None,
    calibrate: bool | Calibration = False,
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
    dry_run: bool = False,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> ModelFile:
    """Write `model` in a preset such as "Q4_K_M". llama-quantize's options mean what they mean there."""
    reporter, threads, preset = Reporter(on_event), thread_count(threads), find_preset(file_type)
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
    matrix = read_imatrix(Path(imatrix).expanduser()) if imatrix else None
    run = CalibrationRun(options, threads, reporter) if calibrate else None

    source = open_model(model, reporter, revision=revision, base=base, vocabulary=vocabulary)
    if matrix and imatrix:
        check_belongs(matrix, Path(imatrix), source, allow_other_imatrix)
    overrides = replace(overrides, keys=parse_key_overrides(override_kv, source.metadata))
    plan = make_plan(source, preset, overrides, weighted, reporter)
    target = destination.output(source, preset.name, plan.layout.file_size)

    if run:
        matrix = run.run(source, dry_run=dry_run)
    if matrix:
        matrix = _selected(matrix, include_weights, exclude_weights)
        plan = plan.with_keys(provenance_keys(matrix, str(imatrix or _CALIBRATED)) | overrides.keys)
    if not dry_run:
        importance = importance_for(matrix, source) if matrix else {}
        if matrix and not include_weights and not exclude_weights:
            report_coverage(matrix, reporter)
            _warn_of_unweighted(plan, importance, reporter)
        write_plan(plan, importance, target, threads, reporter, f"Quantizing to {preset.name}")
    return describe_plan(plan, target.path, written=not dry_run)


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
