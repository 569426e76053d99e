"""Rounding weights to the levels that their scales define."""

import numpy as np

from ggufkit.format.model import Bytes, Floats
from ggufkit.quantize.codecs.kernels.tiles import clamp, nearest_level, reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import kernel
from ggufkit.simd.lanes import load, rint, splat, store


@kernel
def round_to_levels(
    rows: Floats, steps: Floats, offsets: Floats, levels: Floats, boundaries: Floats, codes: Bytes
) -> None:
    """Give each weight the index of its nearest level. `steps` and `offsets` are [sub-block, row]."""
    sub_length = rows.shape[1] // len(steps)
    indexes = np.arange(len(levels)).astype(np.float32)
    for row in range(len(rows)):
        for sub in range(len(steps)):
            inverse, offset = reciprocal(splat(steps[sub, row])), offsets[sub, row]
            start = row * rows.shape[1] + sub * sub_length
            for at in range(start, start + sub_length, LANES):
                x = (load(rows, at) + offset) * inverse
                if len(boundaries):
                    store(codes, at, nearest_level(x, indexes, boundaries))
                else:
                    store(codes, at, clamp(rint(x) - levels[0], 0.0, len(levels) - 1))
