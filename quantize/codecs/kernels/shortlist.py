"""Ranking a codebook type's scales by plain rounding to its levels, as if every pattern were an entry.

That costs a small part of a search of the codebook, which then needs to try only the first few.
"""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.tiles import reciprocal
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper
from ggufkit.simd.lanes import Lanes, load, minimum, splat, store, where
from ggufkit.simd.registers import Vector, column_sums

# Where each of a candidate's vectors is: those that `_error_terms` takes, its sum, and what it stands for.
_INVERSE, _SHIFT, _TOP, _LOSS, _SCALE, _CHOICE, CANDIDATE_FLOATS = range(0, 7 * LANES, LANES)


def _error_terms(x: Vector, w: Vector, inverse: Vector, shift: Vector, top: Vector) -> list[Vector]:
    place = x * inverse + shift
    error = place - place.apply("rint").at_least(0).at_most(top)
    return [error * w * error]


_error_sums = column_sums(_error_terms, 3, CANDIDATE_FLOATS)


@helper
def put_candidate(
    candidates: Floats, index: int, scale: Lanes, choice: int, d: Lanes, levels: Floats, delta: float
) -> None:
    """The levels count as evenly spaced, which they nearly are."""
    at, top = index * CANDIDATE_FLOATS, len(levels) - 1
    spacing = (levels[top] - levels[0]) / top
    store(candidates, at + _INVERSE, reciprocal(scale * d * spacing))
    store(candidates, at + _SHIFT, splat(-(levels[0] + delta) / spacing))
    store(candidates, at + _TOP, splat(top))
    store(candidates, at + _SCALE, scale)
    store(candidates, at + _CHOICE, splat(choice))


@helper
def score_candidates(candidates: Floats, tile: Floats, importance: Floats, length: int, trust: Lanes) -> None:
    """Where `trust` is positive, the first candidate comes first whatever its loss."""
    _error_sums(tile, 0, importance, 0, candidates, 0, length, len(candidates) // CANDIDATE_FLOATS)
    for at in range(0, len(candidates), CANDIDATE_FLOATS):
        scale = load(candidates, at + _SCALE)
        store(candidates, at + _LOSS, load(candidates, at + _LOSS) * scale * scale)
    store(candidates, _LOSS, minimum(load(candidates, _LOSS), where(trust > 0.0, -1.0, np.inf)))


@helper
def next_candidate(candidates: Floats, last_loss: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The scale, choice and loss that rank after that loss. Equal ones count once; at the end, the first."""
    scale, choice, least = load(candidates, _SCALE), load(candidates, _CHOICE), splat(np.inf)
    for at in range(0, len(candidates), CANDIDATE_FLOATS):
        loss = load(candidates, at + _LOSS)
        loss = where(loss > last_loss, loss, np.inf)
        scale = where(loss < least, load(candidates, at + _SCALE), scale)
        choice, least = where(loss < least, load(candidates, at + _CHOICE), choice), minimum(loss, least)
    return scale, choice, least
