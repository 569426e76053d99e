"""Encoding some rows of a tensor, whatever type they are stored in."""

import math

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Bytes, Floats, TensorInfo, TensorType, decode
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.floats import cast, peak_magnitude, reference_cast
from ggufkit.quantize.codecs.low_rank import LowRankHessian
from ggufkit.quantize.codecs.registry import BLOCK_CODECS, CODECS
from ggufkit.runtime.budget import Footprint, Library
from ggufkit.runtime.errors import BrokenModelError

# A job holds its rows in several forms.
ENCODING = Footprint(0, each_job=40 << 20, libraries=(Library.NUMBA, Library.ENCODERS))


def encode_rows(
    source: TensorInfo,
    stored: Bytes,
    target: TensorType,
    importance: Floats | LowRankHessian | None = None,
    sample_rows: int = 0,
) -> QuantizedTensor:
    """Encode some rows of `source`, refusing values that the target would not hold."""
    # Numba compiles again for arrays that are read-only or not contiguous.
    stored, kind = np.require(stored, requirements=("C", "W")), source.type
    if kind is not target and kind not in FLOAT_TYPES:
        stored, kind = np.ascontiguousarray(decode(stored, kind)).view(np.uint8), TensorType.F32
    if kind is target:
        if kind in FLOAT_TYPES:
            check_range(source.name, peak_magnitude(stored, kind), target)
        return QuantizedTensor(stored, stored[:sample_rows].copy())
    data, peak = cast(stored, kind, target if target in FLOAT_TYPES else TensorType.F32)
    check_range(source.name, peak, target)
    if target in FLOAT_TYPES:
        sample = stored[:sample_rows]
        return QuantizedTensor(
            data, decode(reference_cast(sample, kind, target), target) if sample_rows else sample
        )
    if isinstance(importance, LowRankHessian):
        return importance.encode(BLOCK_CODECS[target], data.view(np.float32), sample_rows)
    return BLOCK_CODECS[target].encode(data.view(np.float32), importance, sample_rows)


def check_range(name: str, peak: float, target: TensorType) -> None:
    if not math.isfinite(peak):
        raise BrokenModelError(
            f"The tensor {name} holds {'NaN' if math.isnan(peak) else 'an infinite value'}.",
            "The source model is broken: any file made from it would give nonsense.",
        )
    if peak > (limit := CODECS[target].max_magnitude):
        raise BrokenModelError(
            f"The tensor {name} holds the value {peak:.6g}, and {target.name} reaches only {limit:.6g}.",
            "Store it as bf16 or f32: `--outtype bf16` when converting, or `--tensor-type` when quantizing.",
        )
