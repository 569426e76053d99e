"""Telling a folder on a disk from one whose files take memory."""

import os
import tempfile
from pathlib import Path

import psutil

from ggufkit.runtime.group import current_group

_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs", "rootfs"}


def is_in_memory(folder: Path) -> bool:
    real = folder.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[place] for place in (real, *real.parents) if place in mounts), "")
    return kind in _MEMORY_FILE_SYSTEMS


def disk_folder(wanted: Path | None = None) -> Path:
    """`wanted` or the temporary folder if it is on a disk, else a usual place that is, if there is one."""
    temporary = Path(tempfile.gettempdir())
    if wanted and not current_group().is_first and not os.access(wanted, os.W_OK | os.X_OK):
        wanted = None  # only rank 0's machine need have the output's folder
    if not is_in_memory(first := wanted or temporary):
        return first
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (pathlib's raises for a user without a home)
    others = temporary, Path("/var/tmp"), Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache"), home
    return next(
        (place for place in others if os.access(place, os.W_OK | os.X_OK) and not is_in_memory(place)), first
    )
