"""How long encoding will take, from a short trial of each type on this machine."""

import time
from functools import cache

import numpy as np

from ggufkit.format.model import TensorInfo, TensorType
from ggufkit.quantize.codecs.registry import BLOCK_CODECS

_TRIAL_SHAPE = 64, 2048
_MOVING_SECONDS = 1.5e-9  # to read, cast and write a weight
_FEEDBACK_SECONDS = 6e-9  # more, along principal components


@cache
def _weight_seconds(kind: TensorType) -> float:
    rows = np.random.default_rng(0).standard_normal(_TRIAL_SHAPE, np.float32)
    BLOCK_CODECS[kind].encode(rows[:16], None, 0)  # loads its kernels
    start = time.perf_counter()
    BLOCK_CODECS[kind].encode(rows, None, 0)
    return (time.perf_counter() - start) / rows.size


def encoding_seconds(target: TensorInfo, has_components: bool = False) -> float:
    """On one thread."""
    if target.type not in BLOCK_CODECS:
        return target.weight_count * _MOVING_SECONDS
    return target.weight_count * (
        _MOVING_SECONDS + _weight_seconds(target.type) + _FEEDBACK_SECONDS * has_components
    )
