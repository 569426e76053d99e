"""`gguf imatrix`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.options import Repeated, option
from ggufkit.cli.report import estimate_lines, shell_path
from ggufkit.cli.terminal import show, show_json, showing_events
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.units import plural

_LLAMA_CPP_OUTPUT = "imatrix.gguf"


def imatrix(
    model: Annotated[str | None, Argument(metavar="MODEL", help=options.MODEL_HELP)] = None,
    flagged_model: Annotated[str | None, Option("-m", "--model", hidden=True)] = None,
    files: options.TextFiles = None,
    output: options.OutputPath = None,
    chunk_size: options.ChunkSize = 512,
    images: options.Images = None,
    no_mmproj: Annotated[bool, option("--no-mmproj", "Leave out the images in records.")] = False,
    chunks: options.Chunks = None,
    from_chunk: Annotated[int, option("N", "Skip this many chunks.")] = 0,
    output_format: Annotated[str, option("FORMAT", "gguf, or dat for the legacy format.")] = "gguf",
    in_files: Annotated[
        Repeated, option("--in-file FILE", "An imatrix to add; repeatable. Without text, only merge.")
    ] = None,
    process_output: Annotated[bool, option("--process-output", "Collect output.weight too.")] = False,
    parse_special: options.ParseSpecial = False,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    allow_other_imatrix: options.AllowOtherImatrix = False,
    vocab_type: options.VocabType = None,
    pre: options.Pre = None,
    allow_mismatch: options.AllowMismatch = False,
    ignore_custom_code: options.IgnoreCustomCode = False,
    family: options.Family = None,
    revision: options.Revision = None,
    stream: options.Stream = False,
    base: options.Base = None,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    device: options.Device = "auto",
    work_dir: options.WorkDir = None,
    dry_run: options.DryRun = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Compute an importance matrix (imatrix) over calibration text.

    \b
    Example:
      gguf imatrix HuggingFaceTB/SmolLM2-135M-Instruct -f text.txt -o imatrix.gguf
    """
    if model and flagged_model:
        raise UsageError(f"Two models were given: {model} and {flagged_model}.")
    if flagged_model and not output:
        output = _LLAMA_CPP_OUTPUT  # the rest of a pasted script looks for this name
    model = model or flagged_model
    # llama-imatrix also takes a list with commas.
    earlier = [
        name for given in in_files or () for name in ([given] if Path(given).exists() else given.split(","))
    ]
    calibration = ggufkit.Calibration(
        files=files or (),
        chunks=chunks,
        from_chunk=from_chunk,
        chunk_size=chunk_size,
        parse_special=parse_special,
        encoding=encoding,
        columns=columns,
        images=images or (),
    )
    with showing_events(quiet) as on_event:
        result = ggufkit.compute_imatrix(
            model,
            output,
            calibration=calibration,
            in_files=earlier,
            output_format=output_format,
            mmproj=not no_mmproj,
            process_output=process_output,
            allow_other_imatrix=allow_other_imatrix,
            vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
            config=ggufkit.ConfigOptions(ignore_custom_code=ignore_custom_code, family=family),
            revision=revision,
            stream=stream,
            base=base,
            threads=threads,
            max_memory=max_memory,
            device=device,
            work_dir=work_dir,
            dry_run=dry_run,
            force=force,
            on_event=on_event,
        )
    if as_json:
        show_json(result)
        return
    sources = ", ".join(result.datasets) or "unnamed text"
    text = f"{plural(result.chunks, 'chunk')} of {result.chunk_size:,} tokens from {sources}"
    if not result.written:
        show(f"Would write {result.path}", f"  {text}", *estimate_lines(result.estimate))
        return
    show(f"Wrote {result.path}", f"  {result.entries:,} entries, {text}", "", "Quantize with it:")
    show(f"  gguf quantize {shell_path(model or 'MODEL')} Q4_K_M --imatrix {shell_path(result.path)}")
