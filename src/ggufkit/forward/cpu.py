"""Getting the most from a CPU: which library multiplies, and how threads are shared."""

import platform
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor


@cache
def _numpy_is_faster() -> bool:
    """torch's MKL holds back on AMD processors, and numpy's OpenBLAS does not.

    This is decided by vendor, not by timing, so that a machine always gives the same bytes.
    """
    listing = Path("/proc/cpuinfo")
    description = listing.read_text(errors="replace") if listing.exists() else platform.processor()
    return "AuthenticAMD" in description


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ."""
    if _numpy_is_faster():
        return torch.from_numpy(x.numpy() @ weight.numpy().T)
    return torch.nn.functional.linear(x, weight)


@contextmanager
def chunk_workers(threads: int, chunks: int) -> Iterator[Executor]:
    """Workers that each take a whole chunk.

    That keeps every core busy in the small operations between products too, and keeps the two
    libraries' thread pools from spinning against each other.
    """
    workers = max(1, min(threads, chunks))
    each, before = threads // workers, torch.get_num_threads()
    try:
        with (
            threadpool_limits(each, "blas"),
            ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(each,)) as pool,
        ):
            yield pool
    finally:
        torch.set_num_threads(before)


def product_rate(threads: int) -> float:
    """Float32 operations a second, from a product that takes some tens of milliseconds."""
    x, weight = torch.ones(512, 1024), torch.ones(1024, 1024)

    def seconds(_: int) -> float:
        start = time.perf_counter()
        multiply(x, weight)
        return time.perf_counter() - start

    with chunk_workers(threads, threads) as pool:
        times = sorted(pool.map(seconds, range(3 * threads)))
    return threads * 2 * len(x) * weight.numel() / times[len(times) // 2]
