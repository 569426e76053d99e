"""The functions that take any form of MODEL, but for those of `quantize`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufkit.api.errors import keyword_errors
from ggufkit.convert.options import ConfigOptions, Parts
from ggufkit.coreml.layout import is_anemll_folder
from ggufkit.imatrix.formats import DEFAULT_CHUNK_SIZE
from ggufkit.pipeline.live_model import prepared
from ggufkit.pipeline.results import Evaluation, ImatrixFile, ModelFile, Verification
from ggufkit.pipeline.specs import Calibration, Compute, Destination, ModelSource, Source, StrPath
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.storage.output import Output
from ggufkit.vocab.options import VocabOptions

if TYPE_CHECKING:
    from ggufkit.pipeline.evaluate import OtherFormat

_OUTTYPES = ("auto", "f32", "f16", "bf16", "q8_0")


@keyword_errors()
def convert_model(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    outtype: str = "auto",
    vocab_only: bool = False,
    mmproj: bool | None = None,
    mtp: bool | None = None,
    adapter: bool = False,
    model_name: str | None = None,
    split_max_size: int | str | None = None,
    split_max_tensors: int | None = None,
    no_tensor_first_split: bool = False,
    vocabulary: VocabOptions | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    stream: bool = False,
    base: StrPath | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> ModelFile:
    """Write `model`, a checkpoint folder, Hub id or GGUF file, as f32, f16, bf16 or q8_0.

    "auto" is bf16 for a bfloat16 checkpoint and f16 for any other. `output` may be a folder.
    A projector and a draft are written beside it. `mmproj` or `mtp` is True for that alone, or False.
    A LoRA adapter is merged into its base, or with `adapter` written as a file for llama.cpp's --lora.
    With `stream`, weights on the Hub are read by range requests, and no copy of them is kept.
    """
    from ggufkit.pipeline.convert import execute, plan_convert, preview
    from ggufkit.quantize.plan.presets import PRESETS

    if outtype.lower() not in _OUTTYPES:
        hint = f"Choose one of {', '.join(_OUTTYPES)}. `gguf quantize` writes the smaller types."
        raise UsageError(f"Unknown output type {outtype!r}.", hint)
    preset = None if outtype.lower() == "auto" else PRESETS[outtype.upper()]
    if (parts := Parts.of(mmproj, mtp)).required and vocab_only:
        raise UsageError(f"--vocab-only and --{parts.required[0]} cannot be used together.")
    if adapter and (vocab_only or parts.required):
        raise UsageError(f"--adapter and --{(*parts.required, 'vocab-only')[0]} cannot be used together.")
    reporter, compute = Reporter(on_event), Compute.of(threads)
    given = Source(
        model, tokenizer, revision, base, vocabulary, config, model_name, vocab_only, parts, adapter
    )
    with prepared(replace(given, headers_only=dry_run, stream=stream), compute, reporter) as source:
        destination = Destination.of(
            output, [source.model], force, split_max_size, split_max_tensors, no_tensor_first_split
        )
        if dry_run:
            return preview(plan_convert(source, preset, destination, reporter))
        with destination.checked():
            return execute(plan_convert(source, preset, destination, reporter), compute, reporter)


@keyword_errors()
def compute_imatrix(
    model: ModelSource | None,
    output: StrPath | None = None,
    *,
    calibration: Calibration | None = None,
    in_files: Sequence[StrPath] = (),
    output_format: str = "gguf",
    process_output: bool = False,
    mmproj: bool = True,
    allow_other_imatrix: bool = False,
    vocabulary: VocabOptions | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    stream: bool = False,
    base: StrPath | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    device: str = "auto",
    work_dir: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> ImatrixFile:
    """Calibrate `model`, add the imatrices in `in_files`, and write the sum as "gguf" or "dat".

    With `in_files` and no text or chunks asked for, the files are only merged, and `model` may be None.
    """
    from ggufkit.pipeline.imatrix import ImatrixJob, execute, plan_imatrix, preview

    output_format, text = output_format.lower(), Calibration.of(calibration)
    if output_format not in ("gguf", "dat"):
        raise UsageError(f"Unknown output format {output_format!r}.", "Choose gguf or dat.")
    reporter, compute = Reporter(on_event), Compute.of(threads, max_memory, device, work_dir)
    given = Source(
        model, tokenizer, revision, base, vocabulary, config, parts=Parts.of(None if mmproj else False, None)
    )
    with prepared(replace(given, headers_only=dry_run, stream=stream), compute, reporter) as source:
        earlier = [user_path(file) for file in in_files]
        destination = Destination.of(output, [source.model, *text.paths, *earlier], force)
        job = ImatrixJob(
            source, text, compute, destination, earlier, output_format, process_output, allow_other_imatrix
        )
        if model is None and job.calibrates:
            hint = "For example: gguf imatrix model.gguf -f text.txt"
            raise UsageError("There is no model to calibrate.", hint)
        if dry_run:
            return preview(plan_imatrix(job, reporter))
        with destination.checked():
            return execute(plan_imatrix(job, reporter), reporter)


@keyword_errors()
def evaluate_files(
    files: Sequence[StrPath],
    reference: ModelSource,
    *,
    texts: Sequence[StrPath | Iterable[Any]] = (),
    strings: Iterable[Any] = (),
    chunks: int | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    encoding: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    plot: StrPath | None = None,
    vocabulary: VocabOptions | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    stream: bool = False,
    base: StrPath | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    device: str = "auto",
    work_dir: StrPath | None = None,
    force: bool = False,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> Evaluation:
    """Score GGUF files against `reference`, on the files `texts` and on `strings`, or on a shipped text.

    `texts`, `strings` and `columns` are as in `Calibration`. `vocabulary`, `config`, `revision` and `base`
    apply to the reference. Importance matrices and projectors among the files are left out.
    """
    from ggufkit.pipeline.evaluate import evaluate

    if isinstance(files, str | Path) or isinstance(texts, str | Path):
        raise UsageError("`files` and `texts` are lists of paths, not one path.")
    if not files:
        raise UsageError("There is no file to evaluate.")
    text = Calibration(
        files=texts, strings=strings, chunks=chunks, chunk_size=chunk_size, encoding=encoding, columns=columns
    )
    reporter, compute = Reporter(on_event), Compute.of(threads, max_memory, device, work_dir)
    given = Source(reference, tokenizer, revision, base, vocabulary, config, stream=stream)
    with prepared(given, compute, reporter) as source:
        inputs = [*map(user_path, (*files, source.model)), *text.paths]
        output = None if plot is None else Output(user_path(plot), inputs, force)
        return evaluate(list(map(_scorable, files)), source, text, compute, output, reporter)


def _scorable(file: StrPath) -> "StrPath | OtherFormat":
    if not is_anemll_folder(folder := user_path(file)):
        return file
    from ggufkit.coreml.reading import folder_to_score

    return folder_to_score(folder, str(file))


@keyword_errors()
def verify_file(
    file: StrPath,
    *,
    source: ModelSource | None = None,
    llama_cpp: StrPath | None = None,
    config: ConfigOptions | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    threads: int | None = None,
    tokenizer: object = None,
    on_event: EventCallback | None = None,
) -> Verification:
    """Check a file by itself, against any `source`, and in the llama.cpp of `llama_cpp` or the PATH."""
    from ggufkit.pipeline.verify import verify

    reporter, compute = Reporter(on_event), Compute.of(threads)
    given = Source(source, tokenizer, revision, base, config=config)
    if is_anemll_folder(folder := user_path(file)):
        from ggufkit.coreml.reading import verify_folder

        with prepared(given, compute, reporter) as opened:
            return verify_folder(folder, opened, compute, reporter)
    with prepared(given, compute, reporter, needs_files=True) as saved:  # transformers loads its own copy
        return verify(file, saved, user_path(llama_cpp) if llama_cpp else None, compute, reporter)
