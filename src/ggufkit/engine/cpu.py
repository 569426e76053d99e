"""Getting the most from a CPU: which library multiplies, and how threads are shared."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine import integers


@cache
def _processor_has(word: str) -> bool:
    """Choices are made by what the processor is, not by timing, so that it always gives the same bytes."""
    listing = Path("/proc/cpuinfo")
    return word in (listing.read_text(errors="replace") if listing.exists() else platform.processor())


def has_fast_bfloat16() -> bool:
    """Intel's vector instructions for it have half the speed of float32's, so there it takes AMX."""
    return _processor_has("avx512_bf16" if _processor_has("AuthenticAMD") else "amx_bf16")


def has_fast_int8() -> bool:
    """With VNNI, torch's int8 matmul has three to four times the speed of float32's."""
    has_kernels: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return has_kernels and _processor_has("avx512_vnni")


def prefers_our_kernels() -> bool:
    """With AVX2 alone, our integer matmuls are the fastest. AVX-512 does as many products in float32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and not (has_fast_bfloat16() or has_fast_int8())


def matmul(x: Tensor, weight: integers.Matrix) -> Tensor:
    """x · weightᵀ as float32, computed in the weight's type."""
    if isinstance(weight, integers.IntegerMatrix):
        return integers.matmul(x, weight)
    if weight.dtype == torch.bfloat16:
        return torch.nn.functional.linear(x.bfloat16(), weight).float()
    if _processor_has("AuthenticAMD"):  # torch's MKL holds back there, and numpy's OpenBLAS does not
        with np.errstate(all="ignore"):  # callers judge results that are not finite
            return torch.from_numpy(x.numpy() @ weight.numpy().T)
    # numpy asks for huge pages, and torch's small ones would cost a twentieth of the matmul's time.
    return torch.matmul(x, weight.T, out=torch.from_numpy(np.empty((len(x), len(weight)), np.float32)))


def settle_vector_math() -> None:
    """MKL picks these kernels at their first call, and a thread that races another there can get a rough one.

    That is a known fault of the MKL 2024 in torch's wheels, and would give other bytes in rare runs.
    """
    for function in (torch.sqrt, torch.exp, torch.log, torch.tanh, torch.sin, torch.cos):
        function(torch.ones(1))


@contextmanager
def all_threads(threads: int) -> Iterator[None]:
    """For one large piece of torch's work, while the workers wait."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        yield
    finally:
        torch.set_num_threads(before)
