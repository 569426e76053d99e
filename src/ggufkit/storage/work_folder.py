"""The hidden folder of one run's working data: finding an earlier run's, and leaving none behind."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ggufkit.runtime.errors import BrokenModelError, GgufkitError, file_errors
from ggufkit.runtime.group import ALONE, Group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import INDEX, ArrayFolder, Store, array_files

_PREFIX = ".ggufkit-"
_LOCK = "lock"


def _remove_if_idle(folder: Path) -> None:
    if folder.is_symlink() or not array_files(folder):  # not ours, or its run is only starting
        return
    with suppress(Timeout, OSError, NotImplementedError):
        with FileLock(folder / _LOCK, timeout=0):
            (folder / INDEX).unlink(missing_ok=True)
        shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, group: Group) -> Iterator[ArrayFolder]:
    """The folder is removed at the end, unless it has a saved state."""
    for other in folder.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it may be another user's
            if other != folder and not (other / INDEX).exists():
                _remove_if_idle(other)
    group.barrier()  # another rank may be clearing this one's folder
    with file_errors("keep working data in", folder.parent):
        folder.mkdir(0o700, exist_ok=True)  # it holds the text's token ids, and its parent may be public
        try:
            held = FileLock(folder / _LOCK, timeout=0).acquire()
        except Timeout:
            raise GgufkitError(f"Another run of this command is working in {folder}.") from None
    try:
        with held:
            yield ArrayFolder(folder)
    finally:
        if not (folder / INDEX).exists():
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def temporary_store(parent: Path, group: Group = ALONE) -> Iterator[Store]:
    """For work that is not resumed."""
    with _locked(parent / f"{_PREFIX}{secrets.token_hex(8)}", group) as arrays:
        yield Store(arrays)


@contextmanager
def resumable_store(
    parent: Path, output: Path, key: str, reporter: Reporter, group: Group = ALONE
) -> Iterator[Store]:
    """Holds what an interrupted run with the same output and the same `cache_key` had saved.

    Each rank has a folder, and they save by a two-phase commit, so that all go on from the same step.
    """
    stem = f"{_PREFIX}{hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:8]}-"
    folder = parent / (f"{stem}{key}" if group.is_first else f"{stem}{key}-{group.rank}")
    with _locked(folder, group) as arrays:
        saved = (index.parent for index in parent.glob(f"{stem}*/{INDEX}"))
        others = [other for other in saved if not other.name.startswith(stem + key)]
        arrays.catch_up(group.all_gather(arrays.generation()))
        had_state, is_sound = (folder / INDEX).exists(), arrays.load()
        found = set(group.all_gather(is_sound and arrays.generation()))
        if is_sound and len(found) == 1:
            reporter.note(f"Resuming the interrupted run whose state is in {folder}.")
        elif any(found):
            reporter.note("Starting again: not every rank has the state of the interrupted run.")
            (folder / INDEX).unlink(missing_ok=True)
            arrays.load()
        elif had_state:
            reporter.warn(f"The state that an interrupted run left in {folder} is damaged. Starting again.")
            (folder / INDEX).unlink()
        elif others:
            reporter.note(f"Starting again: the run that left {others[0]} had other inputs or options.")
        arrays.remove_unsaved()
        run, saves = group.on_first(lambda: secrets.token_hex(8)), count()

        def save() -> None:
            arrays.prepare(f"{run} {next(saves)}")
            group.barrier()
            arrays.commit()

        try:
            yield Store(arrays, save)
            group.barrier()  # until rank 0 has written the output
        except BaseException as error:
            if isinstance(error, BrokenModelError):
                (folder / INDEX).unlink(missing_ok=True)
            elif (folder / INDEX).exists():
                reporter.note(f"The same command will continue from here. Its state is in {folder}.")
            raise
        (folder / INDEX).unlink(missing_ok=True)
    for other in others:
        _remove_if_idle(other)
