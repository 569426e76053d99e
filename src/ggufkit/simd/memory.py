"""Working memory for kernels."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ggufkit.simd import LANES

_LINE = 4 * LANES  # bytes


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[untyped-decorator]
def aligned(count: int) -> NDArray[np.float32]:
    """Floats that start on a cache line. In half of Numba's own arrays, every vector straddles two."""
    memory = np.empty(count + LANES, np.float32)
    start = -np.int64(memory.ctypes.data) % _LINE // 4
    return memory[start : start + count]
