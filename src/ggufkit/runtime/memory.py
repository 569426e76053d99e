"""How much memory this process has, and how much it could have."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ggufkit.runtime.group import current_group

# For versions 2 and 1 of Linux's control groups: the folder, the limit, and memory.stat's unreclaimable use.
_GROUPS = (
    ("", "memory.max", "anon", "shmem"),
    ("memory", "memory.limit_in_bytes", "total_rss", "total_shmem"),
)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FRUGAL_THRESHOLD = 256 << 10
_USUAL_THRESHOLD = 32 << 20  # where glibc's own adjustment ends


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    """The most that this process has ever had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # where getrusage starts from the size of the parent process
        with suppress(OSError, IndexError):
            return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _set_threshold(size: int) -> None:
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_MMAP_THRESHOLD, size)
        set_option(_M_TRIM_THRESHOLD, 2 * size)


@contextmanager
def frugal_allocation() -> Iterator[None]:
    """Each array goes back to the system as it is freed, so the process holds only what is in use.

    Otherwise glibc keeps freed arrays of up to 32 MiB for each thread, which saves page faults.
    """
    _set_threshold(_FRUGAL_THRESHOLD)
    try:
        return_freed_memory()
        yield
    finally:
        _set_threshold(_USUAL_THRESHOLD)


def return_freed_memory() -> None:
    """glibc keeps the holes between live arrays, and a long run's heap would grow with every step."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def container_room(root: Path = Path("/")) -> Iterator[int]:
    """What is left under each limit on this process's control group and on those above it."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for kind, limit, use, files in (known for known in _GROUPS if known[0] in controllers.split(",")):
            for folder in (root / "sys/fs/cgroup" / kind / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):  # no such group here, or a limit of "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(counts[use]) - int(counts.get(files, 0))


def reachable_bytes() -> int:
    """The resident size that this process could grow to. The ranks on a machine divide what is free."""
    free = min([int(psutil.virtual_memory().available), *container_room()])
    return resident_bytes() + free // current_group().sharing_memory
