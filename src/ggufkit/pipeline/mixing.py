"""Mixing the shipped text into a user's that is too short or narrow for a run that fits it closely."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ggufkit.runtime.units import plural

NARROW = 0.75  # a width. docs/calibration.md has the losses on each side of it
_HELD_ONE_IN = 4  # of the user's chunks in a mix, at most, is held out

Ids = list[int]


@dataclass(frozen=True)
class Amounts:
    """The counts are of chunks, or of a reranker's pairs."""

    enough_tokens: int  # a text with fewer is short
    tokens_each: float
    default: int  # that the effort takes of the shipped text alone
    limit: int | None  # on the total


@dataclass(frozen=True)
class Mix:
    own: int
    shipped: int
    reason: str


def choose_mix(chunks: Sequence[Ids], texts: int, amounts: Amounts, width: Callable[[], float]) -> Mix | None:
    """`chunks` come from that many `texts` in turn. The width is measured only if it can matter."""
    own, tokens, limit = len(chunks), sum(map(len, chunks)), amounts.limit
    top_up = math.ceil(max(0, amounts.enough_tokens - tokens) / amounts.tokens_each)
    half = min(own, amounts.default)
    if limit:  # each text keeps a chunk
        top_up = limit - own if top_up else 0
        half = max(limit - own, min(limit // 2, limit - min(texts, own), amounts.default))
    if half > top_up and (found := width()) < NARROW:
        reason = f"narrow (its width is {math.floor(100 * found) / 100:.2f}, and {NARROW} is enough)"
        return Mix(limit - half if limit else own, half, reason)
    return Mix(own, top_up, f"short ({plural(tokens, 'token')})") if top_up else None


def interleaved(own: Sequence[Ids], shipped: Sequence[Ids]) -> tuple[list[Ids], frozenset[int]]:
    """Each is spread evenly over the whole. Also the places of the shipped chunks."""
    placed = sorted(
        (number / len(chunks), is_shipped, chunk)
        for is_shipped, chunks in enumerate((own, shipped))
        for number, chunk in enumerate(chunks)
    )
    places = frozenset(place for place, (_, is_shipped, _) in enumerate(placed) if is_shipped)
    return [chunk for _, _, chunk in placed], places


def in_turns(order: list[int], mixed_in: Collection[int]) -> list[int]:
    """The order in which the quality check takes the chunks at those places.

    In a mix the two texts take turns, so that harm to either shows. Most of the user's stays in calibration.
    """
    if not mixed_in:
        return order
    own, shipped = ([n for n in order if (n in mixed_in) == is_shipped] for is_shipped in (False, True))
    turns = zip_longest(own[: len(own) // _HELD_ONE_IN], shipped)
    return [number for turn in turns for number in turn if number is not None]
