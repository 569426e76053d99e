"""Fitting each stage of a job into the memory that it may use, and saying what the stage will take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.pipeline.results import Estimate
from ggufkit.pipeline.specs import Compute, StrPath
from ggufkit.runtime.budget import Fit, Footprint, fit, least_limit, with_libraries
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.memory import peak_bytes, reachable_bytes, resident_bytes, return_freed_memory
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_duration, human_size, plural
from ggufkit.sources.hub.session import room_for_streams
from ggufkit.storage.disks import disk_folder, is_in_memory
from ggufkit.storage.staging import staged_bytes

if TYPE_CHECKING:
    from ggufkit.engine.device import Device
    from ggufkit.engine.machine import Machine

# The allocator may keep freed arrays if the limit holds a stage twice over, and this much for each thread.
_SPARE_PER_THREAD = 128 << 20
_STARTING_SECONDS = 3  # of importing torch and opening a model
_NOISE = 1.02  # a refusal names a limit that the next run accepts, though no two runs hold quite the same


@dataclass(frozen=True)
class Schedule:
    """How one stage runs the model."""

    machine: "Machine"
    estimate: Estimate
    folder: Path  # for working data
    output: Path | None  # by which an interrupted run's working data is found
    is_tight: bool  # the allocator has no room to keep freed arrays
    tasks: Tasks


class Scheduler:
    """It is made before the model is opened, so that the calling program's own peak does not count."""

    def __init__(self, compute: Compute, reporter: Reporter, opens_model_again: bool = False) -> None:
        self.compute, self.reporter = compute, reporter
        self.opens_model_again = opens_model_again  # after the scheduled stages
        self._earlier_peak, self._earlier_resident = peak_bytes(), resident_bytes()
        self._first_resident = 0  # when the first stage was scheduled
        self._reserved, self._reserved_for = 0, ""

    def reserve(self, size: int, use: str) -> None:
        """Every stage leaves so much memory free, for work that no footprint counts."""
        self._reserved, self._reserved_for = size, use

    @cached_property
    def device(self) -> "Device":
        from ggufkit.engine.selection import open_device  # imports torch

        return open_device(self.compute.device, self.reporter)

    def work_folder(self, output: Path | None) -> Path:
        if self.compute.work_dir:
            return user_path(self.compute.work_dir)
        # After a dry run, the output's folder need not exist.
        return disk_folder(output and next(folder for folder in output.absolute().parents if folder.is_dir()))

    def schedule(
        self,
        work: str,
        passes: Sequence[Footprint],
        tasks: Callable[["Machine"], Tasks],
        disk: int,
        output: Path | None = None,
    ) -> Schedule:
        """For a stage that runs the model. `disk` is the most working data at one time."""
        from ggufkit.engine.machine import Machine

        threads, folder = self.compute.threads, self.work_folder(output)
        found, is_tight, spilled = self._budget(passes, disk, folder)
        machine = Machine(threads, self.device, found.jobs, found.weight_room)
        timed = tasks(machine)
        estimate = Estimate(
            _STARTING_SECONDS + sum(seconds for _, seconds in timed), found.peak, disk + spilled
        )
        where = plural(threads, "thread") + ("" if self.device.name == "cpu" else f" and {self.device.name}")
        if machine.group.size > 1:
            where = f"{machine.group.size} ranks, each on {where}"
        self.reporter.note(
            f"{work} is estimated to take {human_duration(estimate.seconds)} on {where}, with "
            f"{human_size(estimate.memory)} of memory and {human_size(estimate.disk)} of working disk."
        )
        return Schedule(machine, estimate, folder, output, is_tight, timed)

    def fit(self, footprint: Footprint) -> Fit:
        """For a stage that needs neither torch nor working data."""
        return self._budget([footprint], 0, self.work_folder(None))[0]

    def _budget(self, passes: Sequence[Footprint], disk: int, folder: Path) -> tuple[Fit, bool, int]:
        """Refuses passes that cannot fit on top of what the process holds now.

        Also gives whether memory is tight, and the bytes spilled where a step's weights do not fit at once.
        """
        return_freed_memory()
        max_memory, threads = self.compute.max_memory, self.compute.threads
        limit, files = reachable_bytes() if max_memory is None else max_memory, 0
        if is_in_memory(folder):  # then working data is memory too
            passes = [footprint.without_disk() for footprint in passes]
            # What is staged there is missing from the free memory already.
            files = disk if max_memory is None else disk + staged_bytes(folder)
        resident = resident_bytes()
        # Opening a model and reading a text pass through more memory than they keep.
        so_far = peak if (peak := peak_bytes()) > self._earlier_peak else 0
        if self.opens_model_again and so_far and not self._first_resident:
            passes = [*passes, Footprint(so_far - self._earlier_resident)]
        self._first_resident = self._first_resident or resident
        passes = list(with_libraries(passes, max(0, resident - self._first_resident)))
        held = resident + files + self._reserved + room_for_streams()
        if max_memory is None:
            so_far = 0  # it has found room
        if so_far > limit or not (found := fit(passes, held, threads, limit)):
            raise self._refusal(max(least_limit(passes, held), so_far), limit, files, folder)
        if found.jobs < threads:
            self.reporter.note(f"There is memory for only {found.jobs} of {threads} threads to work at once.")
        is_tight = limit - found.peak < found.peak - held + _SPARE_PER_THREAD * found.jobs
        spilled = max(each.disk_if_partial * (found.weight_room < each.most_weights) for each in passes)
        return found, is_tight, spilled

    def _refusal(self, needed: int, limit: int, files: int, folder: Path) -> GgufkitError:
        needs, hints = f"This work needs about {human_size(int(needed * _NOISE))} of memory", []
        if self._reserved > needed // 10:
            hints.append(f"Of that, {human_size(self._reserved)} is for {self._reserved_for}.")
        if files:
            hints.append(
                f"{folder} is on a memory file system, so the {human_size(files)} of working data there "
                "counts. Give a folder on a disk with --work-dir."
            )
        if self.compute.max_memory is not None:
            return GgufkitError(f"{needs}, and --max-memory allows {human_size(limit)}.", " ".join(hints))
        hints.append("Free some memory, or give a larger --max-memory to let the system swap.")
        return GgufkitError(f"{needs}, and only {human_size(limit)} is available.", " ".join(hints))


def existing_folder(name: StrPath) -> Path:
    folder = user_path(name)
    with file_errors("keep working data in", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
