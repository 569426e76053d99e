"""Users' text and JSON files, however they were saved."""

import json
from pathlib import Path
from typing import Any

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.progress import Reporter

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """Raise if the file that begins with `start` is what a clone without Git LFS leaves."""
    if start.startswith(_LFS_POINTER):
        raise GgufkitError(
            f"{path} is a Git LFS pointer ({path.stat().st_size} bytes), not the file itself.",
            "Run `git lfs pull` in that folder, or pass the Hugging Face id instead.",
        )


def read_bytes(path: Path) -> bytes:
    with file_errors("read", path):
        data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    return data


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise GgufkitError(f"{path} is not valid JSON: {error}.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise GgufkitError(f"{path} should hold a JSON object, in braces.")
    return document


def read_text(path: Path, reporter: Reporter, encoding: str | None = None) -> str:
    """The file's text, without a byte order mark and with every line ending as LF."""
    import chardet

    data = read_bytes(path)
    if encoding is None:
        if not (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]):
            raise GgufkitError(f"{path} does not look like text in any encoding.", "Save it as UTF-8.")
        if not encoding.lower().startswith(("utf-8", "ascii")):
            reporter.note(
                f"{path} was read as {encoding.lower()}. If it is not, give --encoding or save it as UTF-8."
            )
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise GgufkitError(f"There is no text encoding named {encoding}.", usage=True) from error
    except UnicodeError as error:
        raise GgufkitError(f"{path} is not {encoding} text: {error}.") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
