"""Correcting a run's estimate by the pace that it keeps."""

import time
from collections.abc import Callable, Sequence

from ggufkit.runtime.progress import Progress
from ggufkit.runtime.units import human_duration

Tasks = Sequence[tuple[str, float]]  # in their order: how each one's name starts, and its estimated seconds

_LEAST_SECONDS = 60  # of measured work before a correction, and of the correction itself
_LEAST_CHANGE = 0.25  # of the time that was said to be left


class Forecast:
    def __init__(
        self, tasks: Tasks, tell: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._tasks, self._tell, self._clock = list(tasks), tell, clock
        self._index = -1
        self._last: tuple[float, float] | None = None  # the time of this task's last step, and its share then
        self._estimated = self._taken = 0.0  # seconds, of the steps that were timed
        self._told_end, self._told_at = clock() + sum(seconds for _, seconds in tasks), 0.0

    def see(self, progress: Progress) -> None:
        """A task's first step is not timed, since it may be all that an interrupted run had done."""
        if not progress.done:
            later = range(self._index + 1, len(self._tasks))
            self._index = next((n for n in later if progress.task.startswith(self._tasks[n][0])), self._index)
            self._last = None
            return
        if self._index < 0 or not progress.task.startswith(self._tasks[self._index][0]):
            return
        now, share, seconds = self._clock(), progress.done / progress.total, self._tasks[self._index][1]
        if self._last:
            self._taken += now - self._last[0]
            self._estimated += seconds * (share - self._last[1])
        self._last = now, share
        if self._estimated > 0 and self._taken - self._told_at >= _LEAST_SECONDS:
            rest = seconds * (1 - share) + sum(later for _, later in self._tasks[self._index + 1 :])
            self._correct(now, rest * self._taken / self._estimated)

    def _correct(self, now: float, left: float) -> None:
        told = self._told_end - now
        if abs(left - told) > max(_LEAST_SECONDS, _LEAST_CHANGE * told):
            self._told_end, self._told_at = now + left, self._taken
            self._tell(f"At the pace so far, {human_duration(left)} of work is left.")
