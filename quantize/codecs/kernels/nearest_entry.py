"""Finding the nearest codebook entry, for 16 rows at once."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.entry_costs import COST, NUMBER, SHIFT, STEP, compiled_pass, run_pass
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper
from ggufkit.simd.lanes import Lanes, load, splat, store

_EVEN_ROOTS = 4  # beyond this ratio, the fine pass needs the coarse one to narrow its range
_compiling = threading.Lock()


class EntryIndex(NamedTuple):
    """An entry's number is the one whose digits are its levels' ranks."""

    levels: Floats
    entries: Floats  # [code, place]
    codes: NDArray[np.uint16]  # by number
    coarse_pass: int  # the addresses of the code that was generated for these entries
    fine_pass: int


def index_entries(entries: Floats) -> EntryIndex:
    levels = np.array(sorted(set(entries.flat)))
    ranks, shape = levels.searchsorted(entries), (len(levels),) * entries.shape[1]
    assert not ranks[0].any(), "the first entry's cost bounds the search"
    codes = np.zeros(np.prod(shape), np.uint16)
    codes[np.ravel_multi_index(tuple(ranks.T), shape)] = np.arange(len(entries))
    listed = " ".join([*map(str, levels), ":", *("".join(map(str, entry)) for entry in ranks.tolist())])
    with _compiling:  # or two threads would each compile a pass, and only one would be kept alive
        return EntryIndex(levels, entries, codes, *(compiled_pass(listed, x).address for x in (False, True)))


@helper
def nearest_cost(
    index: EntryIndex, targets: Floats, roots: Floats, first: int, step: Lanes, delta: Lanes, memory: Floats
) -> Lanes:
    """The cost of the entry nearest to the targets from place `first` on. `roots` are the importances'."""
    store(memory, STEP, step)
    store(memory, SHIFT, step * delta)
    run_pass(targets, first * LANES, roots, first, memory, 0, index.coarse_pass)
    return load(memory, COST)


@helper
def nearest_entry(
    index: EntryIndex, targets: Floats, roots: Floats, first: int, step: Lanes, delta: Lanes, memory: Floats
) -> tuple[Lanes, Lanes]:
    """That entry's number, and its cost."""
    least = most = roots[np.uintp(first)]
    for place in range(first + 1, first + index.entries.shape[1]):
        least, most = min(least, roots[np.uintp(place)]), max(most, roots[np.uintp(place)])
    store(memory, STEP, step)
    store(memory, SHIFT, step * delta)
    store(memory, COST, splat(np.inf))
    if most > _EVEN_ROOTS * least:
        run_pass(targets, first * LANES, roots, first, memory, 0, index.coarse_pass)
    run_pass(targets, first * LANES, roots, first, memory, 0, index.fine_pass)
    return load(memory, NUMBER), load(memory, COST)
