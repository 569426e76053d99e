"""The `gguf` command: a thin shell over the public functions, and the only code that prints."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from ggufkit.cli.convert import convert
from ggufkit.cli.coreml import coreml
from ggufkit.cli.edit import edit
from ggufkit.cli.evaluate import evaluate
from ggufkit.cli.imatrix import imatrix
from ggufkit.cli.inspect import inspect
from ggufkit.cli.modelfile import modelfile
from ggufkit.cli.quantize import quantize
from ggufkit.cli.ranked_command import RankedCommand
from ggufkit.cli.ranks import is_rank, run_as_rank
from ggufkit.cli.split import merge, split
from ggufkit.cli.terminal import show_message
from ggufkit.cli.tokenize import tokenize
from ggufkit.cli.verify import verify
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS = quantize, convert, imatrix, inspect, verify, evaluate, modelfile, tokenize, edit, split, merge
for command in (*_COMMANDS, coreml):
    app.command("eval" if command is evaluate else None, cls=RankedCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ggufkit {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Convert, calibrate and quantize language models into GGUF files for llama.cpp.

    \b
    Example:
      gguf quantize HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M --calibrate
    """


def _show_error(message: str) -> None:
    show_message("error", message)


def run(arguments: list[str], show_error: Callable[[str], None] = _show_error) -> int:
    """Run one command line, and give its exit status."""

    def fail(message: str, status: int = 1) -> int:
        show_error(message)
        return status

    try:
        app(arguments, prog_name="gguf")
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except GgufkitError as error:
        return fail(error.for_command_line, 2 if error.usage else 1)
    except OSError as error:
        return fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for running out of memory.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        return fail("The machine ran out of memory.\nGive a lower --max-memory, or fewer --threads.")
    return 0


def main() -> None:
    # Unwinding, as Ctrl-C does, removes the temporary file.
    for ending in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a model's script
    # Imports and vocabularies make a million small objects that live to the end. Walking them gains nothing.
    gc.set_threshold(200_000)
    status = run_as_rank(partial(run, sys.argv[1:])) if is_rank() else run(sys.argv[1:])
    if status > 128:  # all is tidied, and Python's own exit would wait for a download to end
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)
