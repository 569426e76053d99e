"""`gguf edit`."""

from typing import Annotated

from typer import Option

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.report import shell_path
from ggufkit.cli.terminal import show, show_json, showing_events


def edit(
    file: options.File,
    vocab_from: Annotated[
        str, Option(metavar="MODEL", help="Take the vocabulary and chat template of this model.")
    ],
    output: Annotated[str, Option("-o", "--output", metavar="OUT", help="The new file.")],
    vocab_type: options.VocabType = None,
    pre: options.Pre = None,
    allow_mismatch: options.AllowMismatch = False,
    revision: options.Revision = None,
    base: options.Base = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Replace a file's vocabulary, and copy its tensors untouched.

    \b
    Example:
      gguf edit broken.gguf --vocab-from kfkas/Llama-2-ko-7b-Chat -o repaired.gguf
    """
    with showing_events(quiet) as on_event:
        path = ggufkit.edit_file(
            file,
            output,
            vocab_from=vocab_from,
            vocabulary=ggufkit.VocabOptions(vocab_type, pre, allow_mismatch),
            revision=revision,
            base=base,
            force=force,
            on_event=on_event,
        )
    if as_json:
        show_json({"path": path})
    else:
        show(
            f"Wrote {path}",
            "",
            "Check it:",
            f"  gguf verify {shell_path(path)} --source {shell_path(vocab_from)}",
        )
