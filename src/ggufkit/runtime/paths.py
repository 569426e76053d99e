"""Paths as users type them, and their names as metadata holds them."""

import os
from pathlib import Path, PureWindowsPath


def user_path(given: str | os.PathLike[str]) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a name such as ~draft.gguf."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def base_name(path: str) -> str:
    """Without folders, by either kind of slash, and as valid UTF-8 whatever bytes the name has."""
    return PureWindowsPath(path).name.encode("utf-8", "surrogateescape").decode(errors="replace")
