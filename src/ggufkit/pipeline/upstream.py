"""Running one part of a model to give another its input: a tower for the text model, and that for a draft."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

if TYPE_CHECKING:
    from ggufkit.engine.machine import Machine


class Upstream:
    """The final hidden states of each chunk of `data`. They can be read while they are `computed`."""

    def __init__(self, data: CalibrationData, work: str) -> None:
        self.data = data
        self._work = work  # as in "Encoding the images"
        self._store: Store | None = None

    def reader(self, index: int) -> Callable[[], np.ndarray]:
        def read() -> np.ndarray:
            assert self._store is not None, "the rows are read only while they are computed"
            return self._store[f"{index}"]

        return read

    def schedule(self, scheduler: Scheduler, output: Path) -> Schedule:
        from ggufkit.engine import footprint, timing  # imports torch

        network, chunks = self.data.network, self.data.chunks
        forward = footprint.forward_footprint(network, chunks, scheduler.device)

        def tasks(machine: "Machine") -> Tasks:
            return [(self._work, timing.forward_seconds(network, chunks, machine))]

        return scheduler.schedule(self._work, [forward], tasks, forward.disk, output)

    @contextmanager
    def computed(self, scheduler: Scheduler, output: Path, reporter: Reporter) -> Iterator[None]:
        """The rows wait on the disk beside `output`. A block within another of these does no work.

        Every rank gets them all, because later passes share out other selections of the chunks.
        """
        from ggufkit.engine.runner import Runner
        from ggufkit.pipeline.working_data import temporary_data

        if self._store is not None:
            yield
            return
        network, chunks = self.data.network, self.data.chunks
        with inputs_of(self.data, scheduler, output, reporter):
            schedule = self.schedule(scheduler, output)
            with temporary_data(schedule, reporter) as store:
                own = (group := schedule.machine.group).share(chunks)
                advance = reporter.task(self._work, len(network.layer_stages) * len(own))
                runner, work = Runner(network, schedule.machine), store.part("forward")
                states = (rows.numpy() for rows in runner.final_states(own, work, advance=advance))
                for index, rows in enumerate(group.joined(states, len(chunks))):
                    store[f"{index}"] = rows
                work.clear()
                self._store = store
                try:
                    yield
                finally:
                    self._store = None


def inputs_of(
    data: CalibrationData | None, scheduler: Scheduler, output: Path, reporter: Reporter
) -> AbstractContextManager[None]:
    """Within this block, the data's chunks can be run."""
    return data.upstream.computed(scheduler, output, reporter) if data and data.upstream else nullcontext()
