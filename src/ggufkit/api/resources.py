"""What a run may use of the machine, and what it is expected to use."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.api.opening import StrPath
from ggufkit.runtime.budget import Fit, Footprint, fit, least_limit
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.memory import reachable_bytes, resident_bytes, return_freed_memory
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import thread_count
from ggufkit.runtime.units import human_duration, human_size, parse_size, plural

if TYPE_CHECKING:
    from ggufkit.forward.device import Device
    from ggufkit.forward.machine import Machine


@dataclass(frozen=True)
class Estimate:
    """Of a run on this machine: its time, its peak resident bytes, and its bytes of working data on disk."""

    seconds: float
    memory: int
    disk: int


def existing_folder(name: StrPath) -> Path:
    folder = user_path(name)
    with file_errors("keep working data in", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def temporary_folder(work_dir: StrPath | None) -> Path:
    return existing_folder(work_dir or tempfile.gettempdir())


def _device_name(given: str) -> str:
    """llama.cpp's spellings, `none` and `CUDA0`, are read too."""
    name = re.sub(r"^cuda(?=\d)", "cuda:", given.strip().lower())
    if not re.fullmatch(r"auto|cpu|none|mps|cuda(:[0-9]{1,2})?", name):
        raise GgufkitError(f"Unknown device {given!r}.", "Choose auto, cpu, cuda, cuda:N or mps.", usage=True)
    return "cpu" if name == "none" else name


class Resources:
    """`estimate` is the total of all work that has been announced, and `fitted` is the latest plan."""

    def __init__(
        self,
        reporter: Reporter,
        threads: int | None = None,
        max_memory: int | str | None = None,
        device: str = "auto",
        work_dir: StrPath | None = None,
    ) -> None:
        self.reporter = reporter
        self.threads = thread_count(threads)
        self._limit = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
        self._device_name = _device_name(device)
        self._work_dir = work_dir
        self.estimate = Estimate(0, 0, 0)
        self.fitted: Fit | None = None
        self.output_bytes = 0  # of a file that is written while the working data is still there

    @cached_property
    def device(self) -> "Device":
        from ggufkit.forward.device import open_device  # imports torch

        return open_device(self._device_name, self.reporter)

    def folder(self, output: Path | None) -> Path:
        """For working data. A dry run does not create the output's folder."""
        if self._work_dir or output is None:
            return temporary_folder(self._work_dir)
        return next(folder for folder in output.absolute().parents if folder.is_dir())

    def fit(self, passes: Sequence[Footprint]) -> Fit:
        """Refuses passes that cannot fit, on top of what the process holds now."""
        return_freed_memory()
        resident, limit = resident_bytes(), reachable_bytes() if self._limit is None else self._limit
        if not (found := fit(passes, resident, self.threads, limit)):
            needs = f"This work needs about {human_size(least_limit(passes, resident))} of memory"
            if self._limit is None:
                hint = "Free some, or give a larger --max-memory to let the system swap."
                raise GgufkitError(f"{needs}, and only {human_size(limit)} is available.", hint)
            raise GgufkitError(f"{needs}, and --max-memory allows {human_size(limit)}.")
        if found.jobs < self.threads:
            self.reporter.note(
                f"There is memory for only {found.jobs} of {self.threads} threads to work at once."
            )
        self.fitted = found
        return found

    def machine(self, found: Fit) -> "Machine":
        from ggufkit.forward.machine import Machine

        return Machine(self.threads, self.device, found.jobs, found.weight_room)

    def expect(self, estimate: Estimate) -> None:
        total = self.estimate
        memory, disk = max(total.memory, estimate.memory), max(total.disk, estimate.disk)
        self.estimate = Estimate(total.seconds + estimate.seconds, memory, disk)

    def announce(self, work: str, estimate: Estimate) -> None:
        self.expect(estimate)
        where = plural(self.threads, "thread")
        where += "" if self.device.name == "cpu" else f" and {self.device.name}"
        self.reporter.note(
            f"{work} is estimated to take {human_duration(estimate.seconds)} on {where}, with "
            f"{human_size(estimate.memory)} of memory and {human_size(estimate.disk)} of working disk."
        )
