"""How much memory this process has, and how much it could have."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For versions 2 and 1 of Linux's control groups: the folder, the limit, and memory.stat's unreclaimable use.
_GROUPS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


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
        for kind, limit, use in (known for known in _GROUPS if known[0] in controllers.split(",")):
            for folder in (root / "sys/fs/cgroup" / kind / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):  # no such group here, or a limit of "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(counts[use])


def reachable_bytes() -> int:
    """The resident size that this process could grow to."""
    return resident_bytes() + min([int(psutil.virtual_memory().available), *container_room()])
