"""`quantize_model` and `quantize_many`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

from ggufkit.api.errors import keyword_errors
from ggufkit.convert.options import ConfigOptions
from ggufkit.pipeline.live_model import prepared
from ggufkit.pipeline.quantize import run
from ggufkit.pipeline.quantize.job import QuantizeJob
from ggufkit.pipeline.quantize.plan import plan_quantize
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.results import Batch, ModelFile
from ggufkit.pipeline.specs import Calibration, Compute, Destination, ModelSource, Source, StrPath
from ggufkit.pipeline.target_options import read_targets
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.progress import EventCallback, Reporter, each_note_once
from ggufkit.storage.output import created_folder
from ggufkit.vocab.options import VocabOptions

Spec = TypeVar("Spec")


@keyword_errors()
def quantize_model(
    model: ModelSource,
    file_type: str | None = None,
    output: StrPath | None = None,
    *,
    imatrix: StrPath | None = None,
    calibrate: bool | Calibration | StrPath | Iterable[Any] = False,
    effort: str = "fast",
    target_size: int | str | None = None,
    target_bpw: float | str | None = None,
    vram: int | str | None = None,
    context: int | str | None = None,
    cache_type: str = "f16",
    flash_attention: bool = True,
    slots: int = 1,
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
    mmproj: bool = True,
    mmproj_type: str | None = None,
    mtp: bool = True,
    split_max_size: int | str | None = None,
    keep_split: bool = False,
    model_name: str | None = None,
    vocabulary: VocabOptions | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    stream: bool = False,
    base: StrPath | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    device: str = "auto",
    dry_run: bool = False,
    force: bool = False,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> ModelFile:
    """Write `model` in a preset such as "Q4_K_M". llama-quantize's options mean what they mean there.

    Effort "best" rounds with GPTQ. A target, in bytes, as "4.5G", as a preset's size or in bits per weight,
    bounds the sum of all shards and has each tensor's type chosen by measurement. Both imply `calibrate`.
    With either, the shipped text is mixed into a short or narrow one: see `Calibration.only_my_text`.
    `vram` with `context` is a target too: the best file that `inspect_file` says fits.
    A projector, in 16 bits or in `mmproj_type`, and a draft are written beside it.
    With `stream`, weights on the Hub are read by range requests, and no copy of them is kept.
    """
    if not isinstance(file_type, str | None) or "," in (file_type or ""):
        raise UsageError(
            f"`quantize_model` takes the name of one type, not {file_type!r}.",
            "`quantize_many` takes a list of types.",
        )
    options = Quantization(
        imatrix=imatrix,
        calibrate=calibrate,
        effort=effort,
        target_size=target_size,
        target_bpw=target_bpw,
        vram=vram,
        context=context,
        cache_type=cache_type,
        flash_attention=flash_attention,
        slots=slots,
        save_plan=save_plan,
        cache_dir=cache_dir,
        allow_other_imatrix=allow_other_imatrix,
        include_weights=include_weights,
        exclude_weights=exclude_weights,
        pure=pure,
        tensor_types=tensor_types,
        tensor_type_files=tensor_type_files,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        leave_output_tensor=leave_output_tensor,
        allow_requantize=allow_requantize,
        override_kv=override_kv,
        mmproj=mmproj,
        mmproj_type=mmproj_type,
        mtp=mtp,
    )
    reporter, compute = Reporter(on_event), Compute.of(threads, max_memory, device, work_dir)
    given = Source(model, tokenizer, revision, base, vocabulary, config, model_name, parts=options.parts)
    with prepared(replace(given, stream=stream), compute, reporter) as source:
        targets = read_targets([file_type], options, str(source.model))
        if len(targets) > 1:
            raise UsageError("`quantize_model` takes one target.", "`quantize_many` takes a list of them.")
        inputs = [source.model, *options.paths]
        destination = Destination.of(output, inputs, force, split_max_size, keep_split=keep_split)
        job = QuantizeJob(source, targets, options, compute, destination)
        if dry_run:
            files, estimate = run.preview(plan_quantize(_for_dry_run(job), reporter), reporter)
            return replace(files[-1], estimate=estimate, other_files=tuple(files[:-1]))
        job.require_imatrix()
        with destination.checked():
            *others, file = run.execute(plan_quantize(job, reporter), reporter)
        return replace(file, other_files=tuple(others))


_SHARED_KEYWORDS = signature(quantize_model).parameters.keys() - {"file_type", "save_plan"}


@keyword_errors(quantize_model)
def quantize_many(
    model: ModelSource,
    file_types: Sequence[str],
    output: StrPath | None = None,
    *,
    card: bool = False,
    eval_texts: Sequence[StrPath] = (),
    eval_chunks: int | None = None,
    repo: str | None = None,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
    **options: Any,
) -> Batch:
    """Write `model` in each of `file_types`, into the folder `output`, skipping those that are finished.

    `options` are those of `quantize_model`, but for `save_plan`. A target may be a list, for a file of each
    size, and `file_types` may then be empty. `card` scores the files, on `eval_texts` or on the shipped
    evaluation text, and writes README.md and a plot beside them. Its commands name the repository `repo`.
    """
    if isinstance(file_types, str) or isinstance(eval_texts, str | Path):
        raise UsageError("`file_types` and `eval_texts` are lists, not one item.")
    if not card and (eval_texts or eval_chunks is not None or repo is not None):
        raise UsageError("--eval-file, --eval-chunks and --repo apply to the card.", "Add --card.")
    if unknown := options.keys() - _SHARED_KEYWORDS:
        raise TypeError(f"quantize_many() got an unexpected keyword argument {min(unknown)!r}")

    from ggufkit.pipeline.quantize import batch  # imports what a card needs

    reporter, compute = Reporter(each_note_once(on_event)), _spec(Compute.of, options)
    quantization = _spec(Quantization, options)
    card_text = Calibration(files=eval_texts, chunks=eval_chunks) if card else None
    given = replace(_spec(Source, options, model, tokenizer), parts=quantization.parts)
    with prepared(given, compute, reporter) as source:
        targets = read_targets(list(file_types or ()), quantization, str(source.model))
        inputs = [source.model, *quantization.paths, *(card_text.paths if card_text else ())]
        destination = _for_several(_spec(Destination.of, options, output, inputs), len(targets))
        job = QuantizeJob(source, targets, quantization, compute, destination, is_batch=True)
        if options.get("dry_run"):
            return batch.preview(batch.plan_batch(_for_dry_run(job), card_text, repo, reporter), reporter)
        job.require_imatrix()
        with created_folder(destination.path if destination.is_folder else destination.path.parent):
            return batch.execute(batch.plan_batch(job, card_text, repo, reporter), reporter)


def _for_dry_run(job: QuantizeJob) -> QuantizeJob:
    """Only the types for a size take the weights to know."""
    measures = any(target.has_size for target in job.targets)
    return replace(job, source=replace(job.source, headers_only=not measures))


def _spec(build: Callable[..., Spec], options: Mapping[str, Any], *leading: Any) -> Spec:
    """From those of the keywords that the spec has a name for."""
    return build(*leading, **{name: options[name] for name in signature(build).parameters if name in options})


def _for_several(destination: Destination, count: int) -> Destination:
    """A name is a folder's unless it ends in .gguf or is a pattern."""
    path = destination.path
    if destination.is_folder or (path.suffix.lower() != ".gguf" and "{" not in path.name):
        return replace(destination, is_folder=True)
    if count > 1 and "{" not in path.name:
        hint = "Give a folder with -o, or put {FTYPE} in the name."
        raise UsageError(f"{count} files cannot all be written to {path}.", hint)
    return destination
