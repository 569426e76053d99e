"""Casts between float types. They use numpy alone: importing Numba costs more than it would save."""

import numpy as np
from gguf import quants

from ggufkit.format.model import Bytes, TensorType, decode

_BFLOAT_OF_LEAST_NORMAL_HALF = 0x3880  # 2 ** -14
_EXPONENT_BIAS_GAP = (127 - 15) << 7


def peak_magnitude(stored: Bytes, tensor_type: TensorType) -> float:
    """The largest absolute value of F32, F16 or BF16 rows. It is NaN or infinite if any value is."""
    width = 4 if tensor_type is TensorType.F32 else 2
    # Bit patterns sort as magnitudes do, NaN last.
    # The greatest signed integer is the largest positive float; unsigned, the largest negative one.
    positive, negative = int(stored.view(f"<i{width}").max()), int(stored.view(f"<u{width}").max())
    peak = max(positive, negative & (2 ** (8 * width - 1) - 1))
    return float(decode(np.array([peak], f"<u{width}").view(np.uint8), tensor_type)[0])


def cast_plainly(stored: Bytes, source: TensorType, target: TensorType) -> Bytes:
    """Round to the nearest value, by the gguf package."""
    return quants.quantize(decode(stored, source), target).view(np.uint8)


def cast(stored: Bytes, source: TensorType, target: TensorType) -> Bytes:
    """`cast_plainly` for values in the target's range, with a fast path for the usual conversion."""
    if (source, target) != (TensorType.BF16, TensorType.F16):
        return cast_plainly(stored, source, target)
    bits = stored.view(np.uint16).reshape(-1)
    half = bits & 0x7FFF
    tiny = np.flatnonzero(half < _BFLOAT_OF_LEAST_NORMAL_HALF)
    # Everything else is exact in float16, and only moves its exponent and fraction.
    half -= _EXPONENT_BIAS_GAP
    half *= 8
    half |= bits & 0x8000
    half[tiny] = (bits[tiny].astype(np.uint32) << 16).view(np.float32).astype(np.float16).view(np.uint16)
    return half.view(np.uint8).reshape(stored.shape)
