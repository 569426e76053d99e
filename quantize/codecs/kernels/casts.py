"""Casts from the 16-bit floats, on their bits. LLVM's own would need a library on some processors.

Each gives the greatest of the bits without their sign, and its values are right if the target holds that one.
Every step is narrowed again, because Numba widens integers to 64 bits, of which a register holds fewer.
"""

from typing import Any

import numpy as np
from numpy import float32, int32
from numpy.typing import NDArray

from ggufkit.quantize.codecs.kernels import HALF_LEAST
from ggufkit.simd.jit import helper, kernel

BIAS = 127 - 15  # between the exponents of float32 and float16


@helper
def _float16_to_32(bits: np.uint16) -> int32:
    size = int32(bits & 0x7FFF)
    normal, subnormal = int32((size << 13) + (BIAS << 23)), float32(float32(size) * float32(HALF_LEAST))
    return int32((normal if size >= 0x400 else subnormal.view(int32)) | (bits & 0x8000) << 16)


@kernel
def to_float32(bits: NDArray[np.uint16], is_bfloat16: bool, values: NDArray[Any]) -> int:
    peak = np.uint16(0)
    for at in range(len(bits)):
        values[at] = int32(bits[at] << 16) if is_bfloat16 else _float16_to_32(bits[at])
        peak = max(peak, np.uint16(bits[at] & 0x7FFF))
    return int(peak)


@kernel
def float16_to_bfloat16(bits: NDArray[np.uint16], values: NDArray[Any]) -> int:
    peak = np.uint16(0)
    for at in range(len(bits)):
        wide = _float16_to_32(bits[at])
        values[at] = int32(wide + 0x7FFF + (wide >> 16 & 1)) >> 16  # to nearest even
        peak = max(peak, np.uint16(bits[at] & 0x7FFF))
    return int(peak)


@kernel
def bfloat16_to_float16(bits: NDArray[np.uint16], values: NDArray[Any]) -> int:
    peak = np.uint16(0)
    for at in range(len(bits)):
        size = np.uint16(bits[at] & 0x7FFF)
        # Beside a half, a float32's last bit is worth the least float16, so the sum rounds a subnormal.
        subnormal = np.uint16(float32(int32(size << 16).view(float32) + float32(0.5)).view(int32))
        normal = np.uint16((size - (BIAS << 7)) << 3)
        values[at] = (normal if size >= (BIAS + 1) << 7 else subnormal) | bits[at] & 0x8000
        peak = max(peak, size)
    return int(peak)
