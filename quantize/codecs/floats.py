"""The codec of the float types, and casts between them."""

from dataclasses import dataclass

import numpy as np
from gguf import quants

from ggufkit.format.model import Bytes, Floats, TensorType, decode
from ggufkit.quantize.codecs.codec import Codec, QuantizedTensor


@dataclass
class FloatCodec(Codec):
    type: TensorType
    max_magnitude: float

    def encode(
        self, stored: Bytes, source: TensorType, importance: Floats | None, sample_rows: int
    ) -> QuantizedTensor:
        sample = stored[:sample_rows]
        intended = decode(_reference_cast(sample, source, self.type), self.type) if sample_rows else sample
        return QuantizedTensor(cast(stored, source, self.type), intended)


def peak_magnitude(stored: Bytes, tensor_type: TensorType) -> float:
    """The largest absolute value of F32, F16 or BF16 rows. It is NaN or infinite if any value is."""
    width = 4 if tensor_type is TensorType.F32 else 2
    # Bit patterns sort as magnitudes do, NaN last.
    # The greatest signed integer is the largest positive float; unsigned, the largest negative one.
    positive, negative = int(stored.view(f"<i{width}").max()), int(stored.view(f"<u{width}").max())
    peak = max(positive, negative & (2 ** (8 * width - 1) - 1))
    return float(decode(np.array([peak], f"<u{width}").view(np.uint8), tensor_type)[0])


def _reference_cast(stored: Bytes, source: TensorType, target: TensorType) -> Bytes:
    """Round to the nearest value with the gguf package."""
    return quants.quantize(decode(stored, source), target).view(np.uint8)


def cast(stored: Bytes, source: TensorType, target: TensorType) -> Bytes:
    """For values that `check_range` has passed. From 16 bits it is many times faster than the package."""
    if source is target:
        return stored
    if source is TensorType.F32:
        return _reference_cast(stored, source, target)

    from ggufkit.quantize.codecs.kernels import casts  # imports Numba

    bits, is_bfloat16 = stored.view(np.uint16).reshape(-1), source is TensorType.BF16
    values = np.empty(len(bits), np.int32 if target is TensorType.F32 else np.uint16)
    if target is TensorType.F32:
        casts.to_float32(bits, is_bfloat16, values)
    else:
        (casts.bfloat16_to_float16 if is_bfloat16 else casts.float16_to_bfloat16)(bits, values)
    return values.view(np.uint8).reshape(len(stored), -1)
