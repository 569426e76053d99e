"""`gguf quantize`."""

import re
from typing import Annotated, Any

from typer import Argument, Exit

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.options import Repeated, option
from ggufkit.cli.report import report_batch, report_model
from ggufkit.cli.terminal import showing_events
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.lists import is_list

_LOOKS_LIKE_A_TYPE = re.compile(r"\d+(,[\w,]*)?|((UD-)?[IT]?Q\d|B?F\d\d|[A-Z]{2}FP4)[\w,]*|COPY", re.I)
_LOOKS_LIKE_A_SIZE = re.compile(r"([\d.]*([KMGT]I?B|(?<=\d)[KMGT])|\d*\.\d+)(,.*)?", re.I)
_EXAMPLE = "For example: gguf quantize MODEL Q4_K_M"


def quantize(
    model: options.Model,
    words: Annotated[
        Repeated,
        Argument(
            metavar="[OUT] TYPE[,TYPE...] [THREADS]",
            help="TYPE is Q2_K, Q2_K_S, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, Q6_K, IQ1_S/M, IQ2_XXS/XS/S/M, "
            "IQ3_XXS/XS/S/M, IQ4_XS/NL, Q4_0/1, Q5_0/1, Q8_0, MXFP4_MOE, F16, BF16, F32 or COPY. "
            "It is optional with a target.",
        ),
    ] = None,
    output: options.OutputPath = None,
    calibrate: Annotated[bool, option("--calibrate", "Compute an imatrix first.")] = False,
    effort: Annotated[str, option("fast|best", "best rounds with GPTQ, and implies --calibrate.")] = "fast",
    target_size: Annotated[
        str | None,
        option(
            "SIZE[,SIZE...]",
            "Choose types by measurement to fit 500M, 4.5G, 4GiB or the size of a preset such as Q4_K_M. "
            "A list shares one calibration.",
        ),
    ] = None,
    target_bpw: Annotated[
        str | None, option("N[,N...]", "The same, in bits per weight (bpw) of the whole file.")
    ] = None,
    vram: Annotated[
        str | None,
        option("SIZE[,SIZE...]", "The same, to run wholly on a GPU of 8GiB or 24GiB. Needs --ctx."),
    ] = None,
    context: Annotated[
        int | None,
        option(
            "--ctx N",
            "With --vram, the context to run at: 16k, or 0 for the trained one.",
            parser=options.token_count,
        ),
    ] = None,
    cache_type: options.CacheType = "f16",
    flash_attn: options.FlashAttention = True,
    slots: options.Slots = 1,
    save_plan: Annotated[str | None, option("FILE", "Save the types, for --tensor-type-file.")] = None,
    work_dir: options.WorkDir = None,
    cache_dir: Annotated[
        str | None, option("DIR", "Keep the measured sensitivities here for later runs.")
    ] = None,
    files: options.TextFiles = None,
    only_my_text: Annotated[
        bool,
        option(
            "--only-my-text",
            "At best effort or with a target, do not mix the shipped text into a short or narrow -f.",
        ),
    ] = False,
    images: options.Images = None,
    chunks: options.Chunks = None,
    chunk_size: options.ChunkSize = 512,
    parse_special: options.ParseSpecial = False,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    imatrix: Annotated[str | None, option("FILE", "Use this imatrix.")] = None,
    allow_other_imatrix: options.AllowOtherImatrix = False,
    include_weights: Annotated[
        Repeated, option("PART", "Use the imatrix only for names with this part.")
    ] = None,
    exclude_weights: Annotated[Repeated, option("PART", "Do not use it for names with this part.")] = None,
    pure: Annotated[bool, option("--pure", "Give every tensor the base type, with no mix.")] = False,
    tensor_type: Annotated[
        Repeated, option("REGEX=TYPE", "The type of matching tensors; repeatable.")
    ] = None,
    tensor_type_file: Annotated[Repeated, option("FILE", "A file of such rules.")] = None,
    output_tensor_type: Annotated[str | None, option("TYPE", "The type of output.weight.")] = None,
    token_embedding_type: Annotated[str | None, option("TYPE", "The type of the token embedding.")] = None,
    leave_output_tensor: Annotated[
        bool, option("--leave-output-tensor", "Keep output.weight as it is.")
    ] = False,
    allow_requantize: Annotated[
        bool, option("--allow-requantize", "Accept a model that is already quantized.")
    ] = False,
    override_kv: Annotated[
        Repeated, option("KEY=TYPE:VALUE", "Set a key; TYPE is int, float, bool or str.")
    ] = None,
    no_mmproj: Annotated[bool, option("--no-mmproj", "Write no projector beside the model.")] = False,
    mmproj_type: Annotated[str | None, option("TYPE", "The projector's type. [default: 16 bits]")] = None,
    no_mtp: Annotated[bool, option("--no-mtp", "Write no draft file of the prediction layers.")] = False,
    split_max_size: options.SplitMaxSize = None,
    keep_split: Annotated[bool, option("--keep-split", "Write the same shards as MODEL has.")] = False,
    card: Annotated[bool, option("--card", "Score the files, and write a model card and a plot.")] = False,
    eval_file: Annotated[
        Repeated, option("TEXT", "Text that the model card scores. [default: a shipped text]")
    ] = None,
    eval_chunks: Annotated[int | None, option("N", "Chunks of it. [default: all]")] = None,
    repo: Annotated[str | None, option("OWNER/NAME", "The repository that the card's commands name.")] = None,
    model_name: options.ModelName = None,
    vocab_type: options.VocabType = None,
    pre: options.Pre = None,
    allow_mismatch: options.AllowMismatch = False,
    keep_context_length: options.KeepContextLength = False,
    ignore_custom_code: options.IgnoreCustomCode = False,
    family: options.Family = None,
    revision: options.Revision = None,
    stream: options.Stream = False,
    base: options.Base = None,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    device: options.Device = "auto",
    dry_run: options.DryRun = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a checkpoint or a GGUF file.

    \b
    Examples:
      gguf quantize HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M --calibrate
      gguf quantize HuggingFaceTB/SmolLM2-135M-Instruct --effort best --target-size 100M
      gguf quantize HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M,Q6_K,Q8_0 --calibrate --card -o out/
      gguf quantize HuggingFaceTB/SmolLM2-135M-Instruct --target-size 80M,Q4_K_M,Q6_K --card -o out/
      gguf quantize Qwen/Qwen3.5-4B --vram 4GiB --ctx 16k
    """
    targets = target_size, target_bpw, vram
    has_target = any(target is not None for target in targets)
    positional_output, file_type, positional_threads = _read_positionals(words or [], has_target)
    output = options.one_output(positional_output, output)
    calibration = ggufkit.Calibration(
        files=files or (),
        chunks=chunks,
        chunk_size=chunk_size,
        parse_special=parse_special,
        encoding=encoding,
        columns=columns,
        images=images or (),
        only_my_text=only_my_text,
    )
    calibrate = calibrate or bool(files or images)
    implied = has_target or effort.lower() != "fast"
    if not calibrate and not implied and calibration != ggufkit.Calibration():
        raise UsageError(
            "--chunks, -c, --parse-special, --encoding and --columns apply to calibration.",
            "Add --calibrate.",
        )
    shared: dict[str, Any] = dict(  # noqa: C408 (they are keyword arguments)
        imatrix=imatrix,
        calibrate=calibration if calibrate or implied else False,
        effort=effort,
        target_size=target_size,
        target_bpw=target_bpw,
        vram=vram,
        context=context,
        cache_type=cache_type,
        flash_attention=flash_attn,
        slots=slots,
        work_dir=work_dir,
        cache_dir=cache_dir,
        allow_other_imatrix=allow_other_imatrix,
        include_weights=include_weights or (),
        exclude_weights=exclude_weights or (),
        pure=pure,
        tensor_types=tensor_type or (),
        tensor_type_files=tensor_type_file or (),
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
        leave_output_tensor=leave_output_tensor,
        allow_requantize=allow_requantize,
        override_kv=override_kv or (),
        mmproj=not no_mmproj,
        mmproj_type=mmproj_type,
        mtp=not no_mtp,
        split_max_size=split_max_size,
        keep_split=keep_split,
        model_name=model_name,
        vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
        config=ggufkit.ConfigOptions(keep_context_length, ignore_custom_code, family=family),
        revision=revision,
        stream=stream,
        base=base,
        threads=threads or positional_threads,
        max_memory=max_memory,
        device=device,
        dry_run=dry_run,
        force=force,
    )
    has_list = "," in (file_type or "") or any(map(is_list, targets))
    if not has_list and not (card or eval_file or eval_chunks is not None or repo is not None):
        with showing_events(quiet) as on_event:
            result = ggufkit.quantize_model(
                model, file_type, output, save_plan=save_plan, on_event=on_event, **shared
            )
        report_model(result, dry_run, as_json)
        return
    if save_plan:
        raise UsageError("--save-plan cannot be used with a list of types or targets, or with --card.")
    types = [name for name in (file_type or "").split(",") if name.strip()]
    shared |= {"card": card, "eval_texts": eval_file or (), "eval_chunks": eval_chunks, "repo": repo}
    with showing_events(quiet) as on_event:
        batch = ggufkit.quantize_many(model, types, output, on_event=on_event, **shared)
    report_batch(batch, dry_run, as_json)
    if batch.evaluation and not all(score.finite for score in batch.evaluation.files):
        raise Exit(1)


def _read_positionals(words: list[str], has_target: bool) -> tuple[str | None, str | None, int | None]:
    """llama-quantize's [OUT] TYPE [THREADS]. With a target size, TYPE may be left out."""
    from ggufkit.quantize.plan.presets import names_a_preset

    if has_target and (stray := next(filter(_LOOKS_LIKE_A_SIZE.fullmatch, words), None)):
        hint = "Separate the targets with commas, as in 1G,1.5G. For an output of that name, use -o."
        raise UsageError(f"{stray} looks like a target, but belongs to no option.", hint)
    if has_target and len(words) < 2 and not any(map(_LOOKS_LIKE_A_TYPE.fullmatch, words)):
        return words[0] if words else None, None, None
    has_output = len(words) > 1 and (names_a_preset(words[1]) or not words[1].isdecimal())
    if has_output and _LOOKS_LIKE_A_TYPE.fullmatch(words[0]):
        has_output = len(words) == 3
    output, rest = (words[0], words[1:]) if has_output else (None, words)
    if not rest or rest[0].lower().endswith(".gguf"):
        raise UsageError("The type to quantize to is missing.", _EXAMPLE)
    if len(rest) > 2 or not all(word.isdecimal() for word in rest[1:]):
        raise UsageError(f"After MODEL come [OUT] TYPE [THREADS], not: {' '.join(words)}", _EXAMPLE)
    return output, rest[0], int(rest[1]) if rest[1:] else None
