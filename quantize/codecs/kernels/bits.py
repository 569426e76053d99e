"""Packing small integers into bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufkit.simd.jit import helper, kernel


@helper
def _merge(values: NDArray[Any], shape: tuple[int, int], shift: int, mask: Any, merged: NDArray[Any]) -> None:
    runs, words = shape
    for bundle in range(len(merged) // words):
        for word in range(words):
            packed = np.uint64(0)
            for run in range(runs):
                value = values[np.uintp((bundle * runs + run) * words + word)]
                packed |= (value >> np.uint64(shift) & mask) << np.uint64(run * (8 // runs))
            merged[np.uintp(bundle * words + word)] = packed


@kernel
def merge_runs(
    values: NDArray[Any], runs: int, words: int, shift: int, mask: Any, merged: NDArray[Any]
) -> None:
    """Put the masked bits of each of [bundle, run, word] side by side in [bundle, word], first run lowest."""
    # The loops are short, and fast only where LLVM knows their lengths.
    if runs == 2 and words == 2:
        _merge(values, (2, 2), shift, mask, merged)
    elif runs == 2 and words == 4:
        _merge(values, (2, 4), shift, mask, merged)
    elif runs == 2 and words == 8:
        _merge(values, (2, 8), shift, mask, merged)
    elif runs == 4 and words == 4:
        _merge(values, (4, 4), shift, mask, merged)
    elif runs == 8 and words == 4:
        _merge(values, (8, 4), shift, mask, merged)
    elif runs == 2 and words == 1:
        _merge(values, (2, 1), shift, mask, merged)
    else:
        _merge(values, (runs, words), shift, mask, merged)


@kernel
def gather_bits(words: NDArray[np.uint64], shift: int, gathered: NDArray[Any]) -> None:
    """One bit of each of a word's bytes, first byte lowest. The product moves them all to its top byte."""
    for at in range(len(words)):
        bits = words[at] >> np.uint64(shift) & np.uint64(0x0101010101010101)
        gathered[at] = bits * np.uint64(0x0102040810204080) >> np.uint64(56)
