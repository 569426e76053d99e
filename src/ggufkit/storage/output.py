"""Outputs that appear whole or not at all."""

import filecmp
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.group import current_group
from ggufkit.runtime.units import human_size
from ggufkit.storage.reserve import reserve_blocks
from ggufkit.storage.staging import Staging, clear_abandoned

# Linux caches a larger write in large runs of free memory, which can take several times as long to get.
# Pieces that start at multiples of their size each fill one run.
_PIECE_BYTES = 1 << 18
_OPEN_FILES = 8  # a process may hold as few as 256, and may write many sets at once


@dataclass(frozen=True)
class Output:
    """A path to write, with the files that writing it must not destroy.

    `before_rename` is given the temporary file for each final path, once all are whole and checked.
    With `keeps_identical`, a file that is there is in the way only if it has other bytes.
    """

    path: Path
    inputs: Sequence[Path] = ()
    overwrite: bool = False
    before_rename: Callable[[Mapping[Path, Path]], None] | None = None
    keeps_identical: bool = False
    member_of: "OutputSet | None" = None

    def check(self, size: int = 0) -> None:
        """Raise now for whatever would stop a file of `size` bytes at the end of the work."""
        if not current_group().is_first:  # only rank 0 writes outputs
            return
        with file_errors("write", self.path):
            clear_abandoned(folder := self.path.resolve().parent)
            may_be_identical = (
                self.keeps_identical and self.path.is_file() and size in (0, self.path.stat().st_size)
            )
            replace(self, overwrite=self.overwrite or may_be_identical).check_replaceable()
            if os.name == "nt" and self.path.exists():
                self.path.open("r+b").close()  # a file that another program has open cannot be replaced there
            if not folder.is_dir():
                raise GgufkitError(
                    f"Cannot write {self.path}: there is no folder {folder}.", "Create it first."
                )
        require_room(self.path, size)
        # Permission bits do not tell: the file system may be read-only.
        PendingFiles(self).close()

    def check_replaceable(self) -> None:
        if not self.path.exists():
            return
        rename = "Choose another name with -o."
        if any(source.exists() and self.path.samefile(source) for source in self.inputs):
            raise GgufkitError(f"The output {self.path} is also an input.", rename)
        if not self.path.is_file():
            raise GgufkitError(f"The output {self.path} is not a regular file.", rename)
        if self.keeps_identical and not self.overwrite:
            raise GgufkitError(
                f"{self.path} already exists, and differs from the one that this run writes.",
                "--force replaces it, for every model that uses it. To keep both, give another folder with "
                "-o, or another name with --model-name.",
            )
        if not self.overwrite:
            raise GgufkitError(
                f"{self.path} already exists.", "Pass --force to replace it, or -o for another name."
            )


@contextmanager
def created_folder(folder: Path) -> Iterator[None]:
    """A run that fails before it has written anything leaves no new folder."""
    with file_errors("write in", folder):
        missing = [
            path for path in (folder, *folder.parents) if current_group().is_first and not path.is_dir()
        ]
        if missing:
            folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


def require_room(path: Path, size: int) -> None:
    """`path` is a file to be written, or a folder to be filled."""
    with file_errors("write", path):
        free = shutil.disk_usage(path if path.is_dir() else path.resolve().parent).free
    if free < size:
        raise GgufkitError(f"{path} needs {human_size(size)}, and its disk has {human_size(free)} free.")


class PendingFile:
    """A temporary file for an output."""

    def __init__(self, output: Output, path: Path, keep_open: bool) -> None:
        self.output = output
        self.path = path
        self._lock = threading.Lock()
        self._file = path.open("xb", buffering=0)
        if not keep_open:
            self._file.close()

    def _opened(self) -> AbstractContextManager[FileIO]:
        return self.path.open("r+b", buffering=0) if self._file.closed else nullcontext(self._file)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write from any thread."""
        rest = memoryview(data)
        with self._lock, file_errors("write", self.output.path), self._opened() as file:
            file.seek(offset)
            while rest:
                written = file.write(rest[: _PIECE_BYTES - offset % _PIECE_BYTES])
                rest, offset = rest[written:], offset + written

    def reserve(self, size: int) -> None:
        with file_errors("write", self.output.path), self._opened() as file:
            reserve_blocks(file.fileno(), size)

    def flush_to_disk(self) -> None:
        with self._opened() as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._file.close()


class PendingFiles(AbstractContextManager["PendingFiles"]):
    """Temporary files for outputs in one folder. They take their names on `commit`, or are removed."""

    def __init__(self, *outputs: Output) -> None:
        self._first = outputs[0]
        # A single file is written through a link. A set's shards must stay together.
        self._targets = [self._first.path.resolve()] if len(outputs) == 1 else [each.path for each in outputs]
        self._find_stale: Callable[[], Sequence[Output]] = tuple
        self.files: list[PendingFile] = []
        with ExitStack() as cleanup, file_errors("write", self._first.path):
            self.staging = cleanup.enter_context(Staging(self._targets[0].absolute().parent))
            for index, output in enumerate(outputs):
                self.files.append(PendingFile(output, self.staging.path / str(index), index < _OPEN_FILES))
                cleanup.callback(self.files[-1].close)
            self._cleanup = cleanup.pop_all()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def commit(self, find_stale: Callable[[], Sequence[Output]] = tuple) -> None:
        """`find_stale` gives the other files that these replace. The member of a set waits for the rest."""
        first, together, self._find_stale = self._first, self._first.member_of, find_stale
        with file_errors("write", first.path):
            replaces = find_stale() or any(target.exists() for target in self._targets)
            for file in self.files:
                if replaces:  # a power cut after the rename must not leave less than was there
                    file.flush_to_disk()
                file.close()
            if first.before_rename:
                first.before_rename({file.output.path: file.path for file in self.files})
            if (
                first.keeps_identical
                and first.path.is_file()
                and filecmp.cmp(first.path, self.files[0].path, False)
            ):
                if together:
                    together.kept.add(first.path)
            elif together:
                self.checked_stale()
                together.waiting.append(self)
                together.enter_context(self._cleanup.pop_all())
            else:
                self.staging.publish(self.names, self.checked_stale)

    @property
    def names(self) -> dict[Path, str]:
        return {file.path: target.name for file, target in zip(self.files, self._targets, strict=True)}

    def checked_stale(self) -> list[Path]:
        stale = self._find_stale()
        for output in (*(file.output for file in self.files), *stale):
            output.check_replaceable()
        # A link may have led the file to another folder, where it replaces nothing else.
        return [output.path for output in stale if output.path.parent.samefile(self.staging.path.parent)]


class OutputSet(ExitStack):
    """Outputs that are written one after another, and take their names together or not at all."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[PendingFiles] = []
        self.kept: set[Path] = set()  # those that were there already, with the same bytes

    def publish(self, but: Collection[Path] = ()) -> None:
        """Those that have been committed so far. Only a link can have led some to another folder."""
        by_folder: dict[Path, list[PendingFiles]] = {}
        for pending in [each for each in reversed(self.waiting) if each.files[0].output.path not in but]:
            self.waiting.remove(pending)
            by_folder.setdefault(pending.staging.path.parent.resolve(), []).append(pending)
        for folder, members in by_folder.items():
            with file_errors("write in", folder):
                _publish_together(members)


def _publish_together(members: Sequence[PendingFiles]) -> None:
    """From one staging folder, whose journal lets the next run finish the renames after a kill."""
    staging, names = members[0].staging, {}
    for index, member in enumerate(members):
        for path, name in member.names.items():
            names[path.replace(staging.path / f"{index}-{path.name}")] = name
    staging.publish(names, lambda: [path for member in members for path in member.checked_stale()])


def write_whole(output: Output, data: bytes, check: Callable[[Path], None] = lambda written: None) -> None:
    """`check` is given the temporary file, and may refuse it."""
    with PendingFiles(output) as pending:
        pending.files[0].write_at(0, data)
        check(pending.files[0].path)
        pending.commit()
