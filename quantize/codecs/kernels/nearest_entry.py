"""Finding the nearest codebook entry exactly, for 16 rows at once.

An entry's cost is its head's plus its tail's, and each half has at most 81 patterns. With those tabulated,
an entry takes one comparison, whatever its length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper
from ggufkit.simd.lanes import Lanes, load, minimum, splat, store, tag_of, tagged, where

_UNROLLED = 4
_PATTERNS = 81
# Where the parts of the working memory start, in vectors.
_SINGLES, _PAIRS, _HEADS, _TAILS, _END = 0, 32, 68, 149, 230
WORKING_FLOATS = _END * LANES


class EntryIndex(NamedTuple):
    """A half's pattern is the number whose digits are its levels' ranks."""

    levels: Floats
    entries: Floats  # [code, place]
    heads: NDArray[np.uint32]  # the patterns that start an entry
    ends: NDArray[np.uint32]  # of each head's run in `tails`
    tails: NDArray[np.uint32]  # as positions in the working memory
    codes: NDArray[np.uint16]  # by head × _PATTERNS + tail


def index_entries(entries: Floats) -> EntryIndex:
    levels = np.unique(entries)
    shape = (len(levels),) * (entries.shape[1] // 2)
    heads, tails = (
        np.ravel_multi_index(tuple(half), shape) for half in np.split(levels.searchsorted(entries.T), 2)
    )
    codes = np.zeros((_PATTERNS, _PATTERNS), np.uint16)
    codes[heads, tails] = np.arange(len(entries))
    runs = [tails[heads == head] for head in np.unique(heads)]
    runs = [np.resize(run, len(run) + -len(run) % _UNROLLED) for run in runs]
    return EntryIndex(
        levels,
        entries,
        np.unique(heads).astype(np.uint32),
        np.cumsum([len(run) for run in runs], dtype=np.uint32),
        ((np.concatenate(runs) + _TAILS) * LANES).astype(np.uint32),
        codes.reshape(-1),
    )


@helper
def _add_all_pairs(memory: Floats, first: int, count: int, result: int) -> None:
    """Of two neighbouring tables. Each sum carries its own position as a tag."""
    for left in range(count):
        cost = load(memory, (first + left) * LANES)
        for right in range(count):
            at, total = left * count + right, cost + load(memory, (first + count + right) * LANES)
            store(memory, (result + at) * LANES, tagged(total, at))


@helper
def nearest_entry(
    index: EntryIndex,
    targets: Floats,
    importance: Floats,
    first: int,
    step: Lanes,
    delta: float,
    memory: Floats,
) -> tuple[Lanes, Lanes]:
    """The entry nearest to the targets from place `first` on, as a position in `codes`, and its cost."""
    count, length, floor = len(index.levels), index.entries.shape[1], splat(0.0)
    for place in range(length):
        target, at = load(targets, (first + place) * LANES) - step * delta, (_SINGLES + place * count) * LANES
        least, weight = splat(np.inf), importance[np.uintp(first + place)]
        for rank in range(count):
            error = target - step * index.levels[np.uintp(rank)]
            store(memory, at + rank * LANES, error * error * weight)
            least = minimum(error * error * weight, least)
        # Less what every entry must pay, a costly column does not drown the others. Nothing becomes denormal.
        for rank in range(count):
            store(memory, at + rank * LANES, load(memory, at + rank * LANES) - least + 1e-30)
        floor = floor + least
    if length == 4:
        _add_all_pairs(memory, _SINGLES, count, _HEADS)
        _add_all_pairs(memory, _SINGLES + 2 * count, count, _TAILS)
    else:
        for pair in range(4):
            _add_all_pairs(memory, _SINGLES + 2 * pair * count, count, _PAIRS + pair * count * count)
        _add_all_pairs(memory, _PAIRS, count * count, _HEADS)
        _add_all_pairs(memory, _PAIRS + 2 * count * count, count * count, _TAILS)

    tails, at = index.tails, 0
    least, best_head, best_tail = splat(np.inf), splat(0.0), splat(0.0)
    for run in range(len(index.heads)):
        head, tail = load(memory, (_HEADS + index.heads[run]) * LANES), splat(np.inf)
        while at < index.ends[run]:
            a, b = load(memory, tails[np.uintp(at)]), load(memory, tails[np.uintp(at + 1)])
            c, d = load(memory, tails[np.uintp(at + 2)]), load(memory, tails[np.uintp(at + 3)])
            tail, at = minimum(minimum(minimum(a, b), minimum(c, d)), tail), at + _UNROLLED
        better = head + tail < least
        best_head, best_tail = where(better, head, best_head), where(better, tail, best_tail)
        least = minimum(head + tail, least)
    return tag_of(best_head) * _PATTERNS + tag_of(best_tail), least + floor
