"""Running independent jobs on all cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import numpy as np

from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.group import current_group

Job = TypeVar("Job")
Result = TypeVar("Result")


def thread_count(requested: int | None) -> int:
    """The threads to use. None, 0 and -1 mean all, within the affinity mask and a container's quota.

    Ranks that have the same cores divide them.
    """
    if requested in (None, 0, -1):
        from loky import cpu_count

        return max(1, int(cpu_count()) // current_group().sharing_cores)
    if requested < 0:
        raise UsageError(f"Cannot run on {requested} threads.")
    return requested


def in_order(
    executor: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int
) -> Iterator[Result]:
    """Like `Executor.map`, but at most `ahead` jobs wait, so memory is bounded and Ctrl-C is prompt."""
    # glibc would return each job's arrays to the system, only to fault them in again for the next. It raises
    # its thresholds for that to the size of the largest mapping freed so far, up to 32 MiB.
    np.empty(31 << 20, np.uint8)
    waiting: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            waiting.append(executor.submit(work, job))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
