"""The least sum of costs over a fixed list of patterns, in few operations.

A pattern has a digit for each place, and each digit has a cost in each place.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

_LEAST_USES = 3  # a shared result goes through memory, which two uses do not repay


def shared_pairs(members: np.ndarray) -> tuple[list[tuple[int, int]], list[np.ndarray]]:
    """Shortens sets, given as [set, item], by making an item of the pair that most of them hold, repeatedly.

    Gives those pairs, which are numbered on from the items, and the items that are left in each set.
    """
    sets, pairs = members.astype(np.float32), []
    while (counts := np.triu(sets.T @ sets, 1)).max() >= _LEAST_USES:
        first, second = divmod(int(counts.argmax()), len(counts))
        both = sets[:, [first]] * sets[:, [second]]
        sets[:, [first, second]] -= both
        sets = np.hstack([sets, both])
        pairs.append((first, second))
    return pairs, [np.flatnonzero(items) for items in sets]


def least_sum(
    patterns: Sequence[str],
    costs: Sequence[Sequence[Any]],
    add: Callable[[Any, Any], Any],
    lesser: Callable[[Any, Any], Any],
) -> Any:
    """Each first half, or head, needs the least of the tails that can follow it. Heads share that work."""
    middle = len(patterns[0]) // 2
    heads, tails = sorted({each[:middle] for each in patterns}), sorted({each[middle:] for each in patterns})
    known = set(patterns)
    pairs, sets = shared_pairs(np.array([[head + tail in known for tail in tails] for head in heads]))

    @cache
    def of_tail(digits: str) -> Any:
        first = costs[-len(digits)][int(digits[0])]
        return add(first, of_tail(digits[1:])) if digits[1:] else first

    @cache
    def of_item(item: int) -> Any:
        return of_tail(tails[item]) if item < len(tails) else lesser(*map(of_item, pairs[item - len(tails)]))

    def after(start: str) -> Any:
        if len(start) == middle:
            return reduce(lesser, map(of_item, sets[heads.index(start)]))
        digits = sorted({head[len(start)] for head in heads if head.startswith(start)})
        return reduce(lesser, (add(after(start + digit), costs[len(start)][int(digit)]) for digit in digits))

    return after("")
