"""What a pass may use. `at_once` and `weight_room` change its time and its memory, but never its result."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from threadpoolctl import threadpool_limits

from ggufkit.engine.cpu import settle_vector_math
from ggufkit.engine.device import CPU, Bits, Device
from ggufkit.engine.integers import IntegerMatrix
from ggufkit.runtime.group import ALONE, Group, current_group
from ggufkit.runtime.threads import Job, Result
from ggufkit.runtime.torch_modes import full_precision

_TIMINGS = 9  # on each thread
_FLOPS: dict[tuple[str, int, int, torch.dtype, Bits], float] = {}


@dataclass(frozen=True)
class Machine:
    threads: int
    device: Device = CPU
    at_once: int | None = None  # batches being worked on, if fewer than the threads
    weight_room: float = math.inf  # bytes of float32 matrices in memory
    group: Group = field(default_factory=current_group)  # all of whose ranks must run each pass

    @property
    def alone(self) -> "Machine":
        """For a pass that the other ranks take no part in."""
        return replace(self, group=ALONE)

    @property
    def ahead(self) -> int:
        """How many jobs may wait for a worker."""
        return self.at_once or self.threads

    @contextmanager
    def workers(self, batches: int) -> Iterator[Executor]:
        """Workers that each take a whole batch.

        That keeps every core busy in the small operations between matmuls too, and keeps the two
        libraries' thread pools from spinning against each other. Beside a GPU, all cores may be encoding
        the weights that it waits for, so numpy's BLAS keeps to the thread that calls it.
        """
        settle_vector_math()
        count = max(1, min(self.threads, batches))
        each, before = self.threads // count, torch.get_num_threads()
        try:
            torch.set_num_threads(each)
            with (
                full_precision(),  # the environment can turn TF32 on as torch is imported
                threadpool_limits(each if self.device is CPU else 1, "blas"),
                ThreadPoolExecutor(min(count, self.ahead), "", torch.set_num_threads, (each,)) as pool,
            ):
                yield pool
        finally:
            torch.set_num_threads(before)
            self.device.end_pass()

    def map(self, pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        return self.device.map(pool, work, jobs, self.ahead)

    def flops(self, dtype: torch.dtype = torch.float32, bits: Bits = 32) -> float:
        """A second's, from matmuls that take a tenth of one. On a CPU, the type alone decides."""
        bits = 32 if self.device is CPU else bits
        if (key := (self.device.name, self.threads, self.ahead, dtype, bits)) not in _FLOPS:
            _FLOPS[key] = self._timed_flops(dtype, bits)
        return _FLOPS[key]

    def _timed_flops(self, dtype: torch.dtype, bits: Bits) -> float:
        device, side = self.device, max(1024, self.device.tile)
        x = device.retrying(lambda: torch.ones(side // 2, side, device=device.place))
        ones = device.retrying(lambda: torch.ones(side, side, device=device.place))
        weight = device.retrying(
            lambda: ones.to(dtype) if dtype.is_floating_point else IntegerMatrix.of(ones, dtype)
        )

        def seconds(_: int) -> float:
            start = time.perf_counter()
            device.matmul(x, weight, bits)[0, 0].item()  # waits for a GPU
            return time.perf_counter() - start

        with self.workers(self.threads) as pool:
            times = sorted(self.map(pool, seconds, range(_TIMINGS * self.ahead)))
        at_once = self.ahead if device is CPU else 1
        return at_once * 2 * len(x) * side**2 / times[len(times) // 2]
