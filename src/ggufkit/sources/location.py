"""Resolving what the user calls MODEL: a GGUF file or a checkpoint, here or on the Hub."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.format.reader import SHARD_NAME
from ggufkit.runtime.errors import GgufkitError, file_errors, listing
from ggufkit.runtime.progress import Reporter

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".dat", ".imatrix", ".safetensors", ".json", ".bin")
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".pt", ".pth")


@dataclass(frozen=True)
class Repository:
    """A checkpoint's folder. For one on the Hub, it holds only the files fetched so far."""

    folder: Path
    reporter: Reporter
    hub_id: str | None = None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        folder = self.folder.resolve()
        if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
            return folder.parents[1].name.rpartition("--")[2]  # the Hub's cache names the folder by commit
        return folder.name

    def fetch(self, patterns: Sequence[str]) -> None:
        if self.hub_id:
            from ggufkit.sources.hub import download

            # The folder is named by its commit, so a push meanwhile cannot mix two revisions.
            download(self.hub_id, patterns, self.folder.name, self.reporter)

    def fetch_named(self, names: Sequence[str]) -> None:
        self.fetch([glob.escape(name) for name in names])


def locate(
    model: str | os.PathLike[str], reporter: Reporter, revision: str | None = None
) -> Path | Repository:
    """The path of a GGUF file, or a checkpoint whose configuration is at hand."""
    path = Path(model).expanduser()
    with file_errors("read", path):
        is_folder, exists = path.is_dir(), path.exists()
    if is_folder:
        return Repository(path, reporter)
    if exists and path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        raise GgufkitError(
            f"{path} is not a GGUF file, but may be part of a checkpoint.", "Pass its folder instead."
        )
    if exists:
        return path
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not hub_id or path.suffix.lower() in _FILE_SUFFIXES:
        raise GgufkitError(f"{path} does not exist: there is no such file or folder.")
    from ggufkit.sources.hub import download

    repository, tag = hub_id["repository"], hub_id["tag"]
    if not tag:
        return Repository(download(repository, ["*config.json"], revision, reporter), reporter, repository)
    any_case = "".join(
        f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in tag
    )
    patterns = [f"*[-._]{any_case}.gguf", f"*[-._]{any_case}-?????-of-?????.gguf"]
    return _tagged_file(download(repository, patterns, revision, reporter), patterns, f"{model}")


def _tagged_file(folder: Path, patterns: Sequence[str], label: str) -> Path:
    found = [
        path
        for pattern in patterns
        for path in sorted(folder.rglob(pattern))
        if not path.name.startswith("mmproj")
        and ((shard := SHARD_NAME.fullmatch(path.name)) is None or int(shard["number"]) == 1)
    ]
    if not found:
        raise GgufkitError(f"{label} matches no GGUF file of that repository.")
    if len(found) > 1:
        raise GgufkitError(
            f"{label} matches several files: {listing(list(map(str, found)))}.", "Pass one of these paths."
        )
    return found[0]
