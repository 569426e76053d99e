"""Outputs that appear whole or not at all."""

import os
import secrets
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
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
            free = shutil.disk_usage(folder).free
        if free < size:
            raise GgufkitError(
                f"{self.path} needs {human_size(size)}, and its disk has {human_size(free)} free."
            )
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


class PendingFile:
    """A temporary file beside the output, which takes its name on `commit` and is otherwise removed."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._target = output.path.resolve()
        self.path = self._target.with_name(f".{self._target.name[:50]}.{secrets.token_hex(4)}.partial")
        self._lock = threading.Lock()
        with file_errors("write", output.path):
            self._file = self.path.open("xb", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write from any thread."""
        rest = memoryview(data)
        with self._lock, file_errors("write", self._output.path):
            self._file.seek(offset)
            while rest:
                rest = rest[self._file.write(rest[:_PIECE_BYTES]) :]

    def commit(self) -> None:
        with file_errors("write", self._output.path):
            if self._target.exists():
                # A power cut after the rename must not leave less than the file that was there.
                os.fsync(self._file.fileno())
            self._file.close()
            self._output.check_replaceable()
            self.path.replace(self._target)

    def discard(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)
