"""`gguf eval`."""

from typing import Annotated

import typer
from typer import Argument

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.options import Repeated, option
from ggufkit.cli.terminal import show, show_json, showing_events


def evaluate(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="GGUF files (paths or owner/repo:TYPE), or Core ML folders."),
    ],
    reference: Annotated[str, option("MODEL", f"What they were made from. {options.MODEL_HELP}")],
    texts: Annotated[
        Repeated,
        option("-f --file TEXT", "Text or a dataset to score; repeatable. [default: a shipped text]"),
    ] = None,
    chunks: Annotated[int | None, option("N", "Chunks to use. [default: all]")] = None,
    chunk_size: options.ChunkSize = 512,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    plot: Annotated[
        str | None, option("-o --plot OUT.png", "Plot the error against size: PNG, SVG or PDF.")
    ] = None,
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
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Score files against the model that they were made from.

    The score is KL divergence, or cosine for an embedding model, or rank agreement for a reranker.

    \b
    Example:
      gguf eval SmolLM2-135M-Instruct-Q*.gguf --reference HuggingFaceTB/SmolLM2-135M-Instruct
    """
    with showing_events(quiet) as on_event:
        result = ggufkit.evaluate_files(
            files,
            reference,
            texts=texts or (),
            chunks=chunks,
            chunk_size=chunk_size,
            encoding=encoding,
            columns=columns,
            plot=plot,
            vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
            config=ggufkit.ConfigOptions(ignore_custom_code=ignore_custom_code, family=family),
            revision=revision,
            stream=stream,
            base=base,
            threads=threads,
            max_memory=max_memory,
            device=device,
            work_dir=work_dir,
            force=force,
            on_event=on_event,
        )
    if as_json:
        show_json(result)
    else:
        from ggufkit.cli.scores import show_scores  # imports numpy

        show_scores(result, [file for file in files if file not in result.skipped])
        if result.plot:
            show(f"Wrote {result.plot}")
    raise typer.Exit(0 if all(file.finite for file in result.files) else 1)
