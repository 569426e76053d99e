"""Moving bits: casting 16-bit floats by table, and packing small integers into bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.simd.jit import kernel


@kernel
def look_up(table: NDArray[Any], indexes: NDArray[np.uint16], values: NDArray[Any]) -> None:
    for at in range(len(indexes)):
        values[at] = table[indexes[at]]


@kernel
def merge_runs(runs: NDArray[Any], shift: int, bits: int, mask: Any, merged: NDArray[Any]) -> None:
    """Put the masked bits of each of [bundle, run, word] side by side in [bundle, word], first run lowest."""
    for bundle in range(runs.shape[0]):
        for word in range(runs.shape[2]):
            packed = np.uint64(0)
            for run in range(runs.shape[1]):
                packed |= (runs[bundle, run, word] >> np.uint64(shift) & mask) << np.uint64(run * bits)
            merged[bundle, word] = packed
