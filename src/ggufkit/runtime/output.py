"""Outputs that appear whole or not at all."""

import os
import secrets
import shutil
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.units import human_size

# Linux caches a larger write in large runs of free memory, which can take several times as long to get.
_PIECE_BYTES = 1 << 18


@dataclass(frozen=True)
class Output:
    """A path to write, with the files that writing it must not destroy."""

    path: Path
    inputs: Sequence[Path] = ()
    overwrite: bool = False

    def check(self, size: int = 0) -> None:
        """Raise now for whatever would stop a file of `size` bytes at the end of the work."""
        with file_errors("write", self.path):
            self.check_replaceable()
            folder = self.path.resolve().parent
            if not folder.is_dir():
                raise GgufkitError(
                    f"Cannot write {self.path}: there is no folder {folder}.", "Create it first."
                )
        require_room(self.path, size)
        # Permission bits do not tell: the file system may be read-only.
        PendingFile(self).discard()

    def check_replaceable(self) -> None:
        if not self.path.exists():
            return
        if any(source.exists() and self.path.samefile(source) for source in self.inputs):
            raise GgufkitError(f"The output {self.path} is also an input.", "Choose another name with -o.")
        if not self.path.is_file():
            raise GgufkitError(
                f"The output {self.path} is not a regular file.", "Choose another name with -o."
            )
        if not self.overwrite:
            raise GgufkitError(
                f"{self.path} already exists.", "Pass --force to replace it, or -o for another name."
            )


def require_room(path: Path, size: int) -> None:
    """`path` is a file to be written, or a folder to be filled."""
    with file_errors("write", path):
        free = shutil.disk_usage(path if path.is_dir() else path.resolve().parent).free
    if free < size:
        raise GgufkitError(f"{path} needs {human_size(size)}, and its disk has {human_size(free)} free.")


def _hidden_beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.{suffix}")


class PendingFile:
    """A temporary file beside the output, which takes its name on `commit` and is otherwise removed."""

    def __init__(self, output: Output, keep_open: bool = True) -> None:
        self.output = output
        self.target = output.path.resolve()
        self.path = _hidden_beside(self.target, "partial")
        self._lock = threading.Lock()
        with file_errors("write", output.path):
            self._file = self.path.open("xb", buffering=0)
        if not keep_open:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def _opened(self) -> AbstractContextManager[FileIO]:
        return self.path.open("r+b", buffering=0) if self._file.closed else nullcontext(self._file)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write from any thread."""
        rest = memoryview(data)
        with self._lock, file_errors("write", self.output.path), self._opened() as file:
            file.seek(offset)
            while rest:
                rest = rest[file.write(rest[:_PIECE_BYTES]) :]

    def close(self, replaces: bool) -> None:
        with file_errors("write", self.output.path):
            if replaces:
                # A power cut after the rename must not leave less than the file that was there.
                with self._opened() as file:
                    os.fsync(file.fileno())
            self._file.close()

    def commit(self) -> None:
        with file_errors("write", self.output.path):
            self.close(self.target.exists())
            self.output.check_replaceable()
            self.path.replace(self.target)

    def discard(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


def write_whole(output: Output, data: bytes) -> None:
    with PendingFile(output) as pending:
        pending.write_at(0, data)
        pending.commit()


def commit_together(files: Sequence[PendingFile], stale: Sequence[Output]) -> None:
    """Give all the files their names and remove the stale ones, or leave everything as it was.

    The first name is the first to go and the last to return, so not even a kill leaves a mixed set to open.
    """
    if len(files) == 1 and not stale:
        files[0].commit()
        return
    with file_errors("write", files[0].output.path):
        replaced = [file.target for file in files if file.target.exists()] + [old.path for old in stale]
        for file in files:
            file.close(bool(replaced))
        for output in (*(file.output for file in files), *stale):
            output.check_replaceable()
        aside = {path: _hidden_beside(path, "earlier") for path in replaced}
        _rename_all([*aside.items(), *((file.path, file.target) for file in reversed(files))])
        for path in aside.values():
            path.unlink()


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))  # noted first, because Ctrl-C may come just after the rename
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise
