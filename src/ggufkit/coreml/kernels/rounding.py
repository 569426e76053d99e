"""Rounding to the nearest entry of each row's sorted table."""

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Bytes, Floats
from ggufkit.simd.jit import helper, kernel


@helper
def _search(values: Floats, entries: Floats, size: int, places: NDArray[np.uint32]) -> None:
    """Moves each place from the start of a table to the entry nearest its value.

    All take each step of a binary search together, so that none waits for its own last load.
    """
    step = np.uint32(size // 2)
    while step:
        for index in range(len(values)):
            above = np.uint32(places[index] + step)
            is_past = values[index] + values[index] > entries[np.uint32(above - 1)] + entries[above]
            places[index] += step & np.uint32(-np.int32(is_past))
        step = np.uint32(step >> 1)


@kernel
def round_rows(rows: Floats, tables: Floats, codes: Bytes) -> None:
    for row in range(len(rows)):
        places = np.zeros(rows.shape[1], np.uint32)
        _search(rows[row], tables[row], tables.shape[1], places)
        for column in range(len(places)):
            codes[row, column] = places[column]


@kernel
def round_panel(weights: Floats, targets: Floats, feedback: Floats, tables: Floats, errors: Floats) -> None:
    """From the last column to the first. Weights, targets and errors are [column, row]."""
    entries, size = tables.reshape(-1), tables.shape[1]
    wanted, places = np.empty(len(tables), np.float32), np.empty(len(tables), np.uint32)
    for column in range(len(weights) - 1, -1, -1):
        for row in range(len(wanted)):
            wanted[row], places[row] = targets[column, row], row * size
        for later in range(column + 1, len(weights)):
            factor, made = feedback[column, later], errors[later]
            for row in range(len(wanted)):
                wanted[row] += factor * made[row]
        _search(wanted, entries, size, places)
        for row in range(len(wanted)):
            errors[column, row] = weights[column, row] - entries[places[row]]
