"""`gguf verify`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.coreml import CORE_ML, after_checks
from ggufkit.cli.options import option
from ggufkit.cli.report import PURPOSE_NOTES
from ggufkit.cli.terminal import columns, finite_or_null, printable, show, show_json, showing_events

_COLOURS = {"passed": "green", "warning": "yellow", "failed": "red", "not run": "bright_black"}


def verify(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A GGUF file, the first shard of a set, or a Core ML folder."),
    ],
    source: Annotated[
        str | None, option("MODEL", "Compare tokens, tensors and logits with this model.")
    ] = None,
    llama_cpp: Annotated[str | None, option("DIR", "llama.cpp's programs. [default: from the PATH]")] = None,
    tensors: Annotated[bool, option("--tensors", "With --source, list every tensor's error.")] = False,
    family: options.Family = None,
    revision: options.Revision = None,
    base: options.Base = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Check that a GGUF file is sound, and matches its source. Exits with 1 if a check fails.

    \b
    Example:
      gguf verify SmolLM2-135M-Instruct-Q4_K_M.gguf --source HuggingFaceTB/SmolLM2-135M-Instruct
    """
    with showing_events(quiet) as on_event:
        result = ggufkit.verify_file(
            file,
            source=source,
            llama_cpp=llama_cpp,
            config=ggufkit.ConfigOptions(family=family),
            revision=revision,
            base=base,
            threads=threads,
            on_event=on_event,
        )
    if as_json:
        errors = finite_or_null(result.tensor_errors.items())
        show_json({"passed": result.passed} | asdict(result) | {"tensor_errors": errors})
    else:
        _show_checks(result, tensors)
    raise typer.Exit(0 if result.passed else 1)


def _show_checks(result: "ggufkit.Verification", tensors: bool) -> None:
    show(str(result.path))
    width = max(len(check.name) for check in result.checks)
    for check in result.checks:
        status = typer.style(check.status.ljust(7), fg=_COLOURS[check.status], bold=check.status == "failed")
        detail = ("\n" + " " * (width + 13)).join(map(printable, check.detail.split("\n")))
        typer.echo(f"  {status}  {check.name.ljust(width)}  {detail}".rstrip())
    if tensors and result.tensor_errors:
        rows = [(name, f"{error:.3%}") for name, error in result.tensor_errors.items()]
        show("", "Relative error of each tensor", *columns(rows, right=[1]))
    counts = Counter[str](check.status for check in result.checks)
    totals = ", ".join(f"{counts[status]} {status}" for status in _COLOURS if counts[status])
    show("", totals.replace("warning", "with a warning"))
    if result.purpose == CORE_ML:
        show("", *after_checks(result))
    if result.purpose in PURPOSE_NOTES:
        show(PURPOSE_NOTES[result.purpose])
