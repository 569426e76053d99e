"""Fitting work into a limit on memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

_MARGIN = 1.1  # for the error of a footprint


class Library(Enum):
    """What a process grows by, for good, once it really uses one."""

    TORCH = 64 << 20  # the pages of its kernels, beyond those that importing it reads
    # With these three, what a first run's compiling leaves behind.
    NUMBA = 160 << 20  # itself, with the kernels of matmuls or of one encoder
    ENCODERS = 50 << 20
    GPTQ = 70 << 20


@dataclass(frozen=True)
class Footprint:
    """The bytes that one pass needs. Its weights may take anything from `least_weights` to `most_weights`."""

    fixed: int
    each_job: int = 0
    least_weights: int = 0
    most_weights: int = 0
    disk: int = 0
    most_jobs: int | None = None
    disk_if_partial: int = 0  # more, if its weights get less than their most
    libraries: tuple[Library, ...] = ()

    def peak(self, jobs: int, weight_room: float = 0) -> int:
        weights = min(max(weight_room, self.least_weights), self.most_weights)
        return self.fixed + min(jobs, self.most_jobs or jobs) * self.each_job + int(weights)

    def without_disk(self) -> "Footprint":
        """Where partial loading's files take memory too, it may cost more than it saves."""
        if self.disk_if_partial > self.most_weights - self.least_weights:
            return replace(self, least_weights=self.most_weights, disk_if_partial=0)
        return replace(self, fixed=self.fixed + self.disk_if_partial, disk_if_partial=0)


@dataclass(frozen=True)
class Fit:
    jobs: int  # at once
    weight_room: float
    peak: int


def with_libraries(passes: Sequence[Footprint], grown: int = 0) -> Iterator[Footprint]:
    """A library counts from its first pass on, less what earlier work has `grown` the process by."""
    used: set[Library] = set()
    for footprint in passes:
        used.update(footprint.libraries)
        more = max(0, sum(library.value for library in used) - grown)
        yield replace(footprint, fixed=footprint.fixed + more, libraries=())


def least_limit(passes: Sequence[Footprint], resident: int) -> int:
    return math.ceil(_MARGIN * (resident + max(footprint.peak(1) for footprint in passes)))


def fit(passes: Sequence[Footprint], resident: int, threads: int, limit: int) -> Fit | None:
    """For passes that run one after another. Idle cores cost more time than holding few weights does."""
    room = limit / _MARGIN - resident
    for jobs in range(threads, 0, -1):
        if all(footprint.peak(jobs) <= room for footprint in passes):
            weight_room = min(
                (
                    min(footprint.most_weights, room - footprint.peak(jobs) + footprint.least_weights)
                    for footprint in passes
                    if footprint.most_weights
                ),
                default=math.inf,
            )
            peak = max(footprint.peak(jobs, weight_room) for footprint in passes)
            return Fit(jobs, weight_room, resident + peak)
    return None
