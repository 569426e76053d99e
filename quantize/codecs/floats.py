"""Casts between the float types, and the largest magnitude of what they are given."""

import numpy as np
from gguf import quants

from ggufkit.format.model import Bytes, TensorType, decode

_FEW_BYTES = 1 << 16  # the package casts these, so that a model's norms alone do not start Numba


def peak_magnitude(stored: Bytes, tensor_type: TensorType) -> float:
    """The largest absolute value of F32, F16 or BF16 rows. It is NaN or infinite if any value is."""
    width = 4 if tensor_type is TensorType.F32 else 2
    # Bit patterns sort as magnitudes do, NaN last.
    # The greatest signed integer is the largest positive float; unsigned, the largest negative one.
    positive, negative = int(stored.view(f"<i{width}").max()), int(stored.view(f"<u{width}").max())
    return _value_of(max(positive, negative & (2 ** (8 * width - 1) - 1)), tensor_type)


def _value_of(bits: int, tensor_type: TensorType) -> float:
    if tensor_type is TensorType.F16:
        return float(np.uint16(bits).view(np.float16))
    return float(np.uint32(bits << 16 if tensor_type is TensorType.BF16 else bits).view(np.float32))


def reference_cast(stored: Bytes, source: TensorType, target: TensorType) -> Bytes:
    """Round to the nearest value with the gguf package."""
    with np.errstate(all="ignore"):  # values out of range are refused later
        return quants.quantize(decode(stored, source), target).view(np.uint8)


def cast(stored: Bytes, source: TensorType, target: TensorType) -> tuple[Bytes, float]:
    """The rows in that type, and their `peak_magnitude`. They are right only if the type can hold it."""
    if source is target or source is TensorType.F32 or stored.size <= _FEW_BYTES:
        peak = peak_magnitude(stored, source)
        return stored if source is target else reference_cast(stored, source, target), peak

    from ggufkit.quantize.codecs.kernels import casts  # imports Numba

    bits, is_bfloat16 = stored.view(np.uint16).reshape(-1), source is TensorType.BF16
    values = np.empty(len(bits), np.int32 if target is TensorType.F32 else np.uint16)
    if target is TensorType.F32:
        greatest = casts.to_float32(bits, is_bfloat16, values)
    else:
        greatest = (casts.bfloat16_to_float16 if is_bfloat16 else casts.float16_to_bfloat16)(bits, values)
    return values.view(np.uint8).reshape(len(stored), -1), _value_of(greatest, source)
