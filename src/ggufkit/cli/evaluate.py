"""`gguf eval`."""

import math
import textwrap
from typing import Annotated

import typer
from typer import Argument

import ggufkit
from ggufkit.cli import options, terminal
from ggufkit.cli.options import Repeated, option
from ggufkit.cli.terminal import show, show_json, showing_events
from ggufkit.runtime.units import human_size, plural

_HEADINGS = ("file", "size", "bpw", "KL divergence", "99th pct", "perplexity", "same top")


def evaluate(
    files: Annotated[list[str], Argument(metavar="FILE...", help="GGUF files: paths, or owner/repo:TYPE.")],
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
        show_table = _show_table if result.metric == "KL divergence" else _show_retrieval_table
        show_table(result, [file for file in files if file not in result.skipped])
        if result.plot:
            show(f"Wrote {result.plot}")
    raise typer.Exit(0 if all(file.finite for file in result.files) else 1)


def _show_retrieval_table(result: "ggufkit.Evaluation", names: list[str]) -> None:
    from ggufkit.pipeline.score_table import score_table

    table = score_table(result)
    rows = [(*_HEADINGS[:3], *table.headings)]
    rows += [
        (*_facts(name, file), *cells)
        for name, file, cells in zip(names, result.files, table.rows, strict=True)
    ]
    show(
        *terminal.columns(rows, right=range(1, len(rows[0])), indent=""),
        "",
        f"Reference: {result.reference}",
        f"Scored {plural(result.tokens, 'token')} of {', '.join(result.datasets)}.",
        *textwrap.wrap(table.meaning, 100),
    )


def _show_table(result: "ggufkit.Evaluation", names: list[str]) -> None:
    # One number of decimals lines the column up, and the best file still gets three digits.
    least = min((file.divergence for file in result.files if file.divergence), default=1.0)
    decimals = min(max(2 - math.floor(math.log10(least)), 4), 7)
    rows = [
        _HEADINGS,
        *(_row(name, file, decimals) for name, file in zip(names, result.files, strict=True)),
        ("reference", "", "", "", "", _perplexity(result.reference_perplexity or 0), ""),
    ]
    show(
        *terminal.columns(rows, right=range(1, len(_HEADINGS)), indent=""),
        "",
        f"Reference: {result.reference}",
        f"Scored {plural(result.tokens, 'token')} in {plural(result.chunks, 'chunk')} of "
        f"{', '.join(result.datasets)}. KL divergence is in nats, +/- its standard error.",
    )


def _facts(name: str, file: "ggufkit.FileScore") -> tuple[str, ...]:
    return name, human_size(file.size), f"{file.bits_per_weight:.2f}"


def _row(name: str, file: "ggufkit.FileScore", decimals: int) -> tuple[str, ...]:
    facts = _facts(name, file)
    if file.perplexity is None:
        return *facts, "not finite", "-", "-", "-"
    return (
        *facts,
        f"{file.divergence:.{decimals}f} +/- {file.standard_error:.{decimals}f}",
        f"{file.percentile_99:.{decimals - 1}f}",
        _perplexity(file.perplexity),
        f"{file.top_agreement:.1%}",
    )


def _perplexity(value: float) -> str:
    return f"{value:.3f}" if value < 1e6 else f"{value:.2e}"
