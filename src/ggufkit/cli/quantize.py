"""`gguf quantize`."""

import re
from typing import Annotated

from typer import Argument, Option

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.report import report_model
from ggufkit.cli.terminal import showing_events
from ggufkit.runtime.errors import GgufkitError

_LOOKS_LIKE_A_TYPE = re.compile(r"\d+|([IT]?Q\d|B?F\d\d|[A-Z]{2}FP4)[\w,]*|COPY", re.I)
_EXAMPLE = "For example: gguf quantize MODEL Q4_K_M"


def _read_positionals(words: list[str], has_target: bool) -> tuple[str | None, str | None, int | None]:
    """llama-quantize's [OUT] TYPE [THREADS]. With a target size, TYPE may be left out."""
    from ggufkit.quantize.presets import names_a_preset

    if has_target and len(words) < 2 and not any(map(_LOOKS_LIKE_A_TYPE.fullmatch, words)):
        return words[0] if words else None, None, None
    has_output = len(words) > 1 and (names_a_preset(words[1]) or not words[1].isdecimal())
    if has_output and _LOOKS_LIKE_A_TYPE.fullmatch(words[0]):
        has_output = len(words) == 3
    output, rest = (words[0], words[1:]) if has_output else (None, words)
    if not rest or rest[0].lower().endswith(".gguf"):
        raise GgufkitError("The type to quantize to is missing.", _EXAMPLE, usage=True)
    if len(rest) > 2 or not all(word.isdecimal() for word in rest[1:]):
        raise GgufkitError(
            f"After MODEL come [OUT] TYPE [THREADS], not: {' '.join(words)}", _EXAMPLE, usage=True
        )
    return output, rest[0], int(rest[1]) if rest[1:] else None


def quantize(
    model: options.Model,
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[OUT] TYPE [THREADS]",
            help="TYPE is Q2_K, Q2_K_S, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, Q6_K, IQ4_XS, IQ4_NL, "
            "Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, F16, BF16 or F32. It is optional with a target.",
            show_default=False,
        ),
    ] = None,
    output: options.OutputPath = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Compute an importance matrix first.")] = False,
    effort: Annotated[
        str, Option(metavar="fast|best", help="best compensates rounding errors, and implies --calibrate.")
    ] = "fast",
    target_size: Annotated[
        str | None, Option(metavar="SIZE", help="Choose types by measurement to fit 500M, 4.5G or 4GiB.")
    ] = None,
    target_bpw: Annotated[
        float | None, Option(metavar="N", help="The same, in bits a weight of the whole file.")
    ] = None,
    save_plan: Annotated[
        str | None, Option(metavar="FILE", help="Save the types, for --tensor-type-file.")
    ] = None,
    work_dir: Annotated[
        str | None, Option(metavar="DIR", help="Where working data waits. [default: beside the output]")
    ] = None,
    cache_dir: Annotated[
        str | None, Option(metavar="DIR", help="Keep the measured sensitivities here for later runs.")
    ] = None,
    files: options.TextFiles = None,
    chunks: options.Chunks = None,
    chunk_size: options.ChunkSize = 512,
    parse_special: options.ParseSpecial = False,
    encoding: options.Encoding = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="Use this importance matrix.")] = None,
    allow_other_imatrix: options.AllowOtherImatrix = False,
    include_weights: Annotated[
        list[str] | None, Option(metavar="PART", help="Use the matrix only for names with this part.")
    ] = None,
    exclude_weights: Annotated[
        list[str] | None, Option(metavar="PART", help="Do not use it for names with this part.")
    ] = None,
    pure: Annotated[bool, Option("--pure", help="Give every tensor the base type, with no mix.")] = False,
    tensor_type: Annotated[
        list[str] | None, Option(metavar="REGEX=TYPE", help="The type of matching tensors; repeatable.")
    ] = None,
    tensor_type_file: Annotated[
        list[str] | None, Option(metavar="FILE", help="A file of such rules.")
    ] = None,
    output_tensor_type: Annotated[
        str | None, Option(metavar="TYPE", help="The type of output.weight.")
    ] = None,
    token_embedding_type: Annotated[
        str | None, Option(metavar="TYPE", help="The type of the token embedding.")
    ] = None,
    leave_output_tensor: Annotated[
        bool, Option("--leave-output-tensor", help="Keep output.weight as it is.")
    ] = False,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Accept a model that is already quantized.")
    ] = False,
    override_kv: Annotated[
        list[str] | None, Option(metavar="KEY=TYPE:VALUE", help="Set a key; TYPE is int, float, bool or str.")
    ] = None,
    split_max_size: options.SplitMaxSize = None,
    keep_split: Annotated[bool, Option("--keep-split", help="Write the same shards as MODEL has.")] = False,
    vocab_type: options.VocabType = None,
    pre: options.Pre = None,
    allow_mismatch: options.AllowMismatch = False,
    revision: options.Revision = None,
    base: options.Base = None,
    threads: options.Threads = None,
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
    """
    has_target = target_size is not None or target_bpw is not None
    positional_output, file_type, positional_threads = _read_positionals(words or [], has_target)
    output = options.one_output(positional_output, output)
    calibration = ggufkit.Calibration(
        files=files or (),
        chunks=chunks,
        chunk_size=chunk_size,
        parse_special=parse_special,
        encoding=encoding,
    )
    calibrate = calibrate or bool(files)
    implied = has_target or effort.lower() != "fast"
    if not calibrate and not implied and calibration != ggufkit.Calibration():
        raise GgufkitError(
            "--chunks, -c, --parse-special and --encoding apply to calibration.",
            "Add --calibrate.",
            usage=True,
        )
    with showing_events(quiet) as on_event:
        result = ggufkit.quantize_model(
            model,
            file_type,
            output,
            imatrix=imatrix,
            calibrate=calibration if calibrate or implied else False,
            effort=effort,
            target_size=target_size,
            target_bpw=target_bpw,
            save_plan=save_plan,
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
            split_max_size=split_max_size,
            keep_split=keep_split,
            vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
            revision=revision,
            base=base,
            threads=threads or positional_threads,
            dry_run=dry_run,
            force=force,
            on_event=on_event,
        )
    report_model(result, as_json)
