"""What the processor can do. Choices go by that and not by timing, so that it always gives the same bytes."""

import platform
from functools import cache
from pathlib import Path

import torch


@cache
def _has(word: str) -> bool:
    listing = Path("/proc/cpuinfo")
    return word in (listing.read_text(errors="replace") if listing.exists() else platform.processor())


def is_amd() -> bool:
    return _has("AuthenticAMD")


def has_amx() -> bool:
    """Its tiles make torch's bfloat16 and int8 matmuls faster than any vector instructions."""
    has_kernels: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return has_kernels and _has("amx_bf16")


def has_vnni() -> bool:
    return _has("avx512_vnni")


def prefers_our_kernels() -> bool:
    """AVX-512 without VNNI does as many products in float32 as our AVX2 kernels do in int16."""
    return not has_amx() and (has_vnni() or torch.backends.cpu.get_cpu_capability() == "AVX2")
