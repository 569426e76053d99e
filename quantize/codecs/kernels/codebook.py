"""The search for each sub-block's scale, signs and entries, with or without error feedback."""

from typing import NamedTuple

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels import RUN
from ggufkit.quantize.codecs.kernels.nearest_entry import WORKING_FLOATS, EntryIndex, nearest_entry
from ggufkit.quantize.codecs.kernels.tiles import clamp, fed_back
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import (
    Lanes,
    load,
    magnitude,
    maximum,
    minimum,
    splat,
    store,
    where,
)


class Search(NamedTuple):
    codebook: EntryIndex
    has_signs: bool
    has_even_signs: bool
    deltas: Floats  # [a sub-block's choice, an entry's choice]
    scale_limit: int
    scale_changes: Floats  # what to try adding to a sub-block's first scale


@helper
def _split_signs(search: Search, run_targets: Floats, importance: Floats, step: Lanes, signs: Floats) -> None:
    """Leaves magnitudes in `run_targets`. One is negative where an even count of signs takes a wrong one."""
    product, least, cheapest = splat(1.0), splat(np.inf), splat(-1.0)
    for place in range(RUN):
        target = load(run_targets, place * LANES)
        sign = where(target < 0.0, -1.0, 1.0) if search.has_signs else splat(1.0)
        store(signs, place * LANES, sign)
        store(run_targets, place * LANES, target * sign)
        cost = target * sign * maximum(target * sign, step * search.codebook.levels[0]) * importance[place]
        product, cheapest, least = product * sign, where(cost < least, place, cheapest), minimum(cost, least)
    if search.has_even_signs:
        for place in range(RUN):
            flip = where(magnitude(cheapest - place) < 0.5, product, 1.0)
            store(signs, place * LANES, load(signs, place * LANES) * flip)
            store(run_targets, place * LANES, load(run_targets, place * LANES) * flip)


@helper
def _round_run(
    search: Search,
    run_targets: Floats,
    importance: Floats,
    step: Lanes,
    deltas: Floats,
    memory: tuple[Floats, Floats],
    levels: Floats,
    codes: Floats,
) -> Lanes:
    """Fill the run's signed `levels` and its `codes`, and give its loss."""
    index, (working, signs), loss = search.codebook, memory, splat(0.0)
    length, code_at = index.entries.shape[1], index.codes
    _split_signs(search, run_targets, importance, step, signs)
    for entry in range(RUN // length):
        best, best_delta, least = splat(0.0), splat(0.0), splat(np.inf)
        for delta in deltas:
            found, cost = nearest_entry(index, run_targets, importance, entry * length, step, delta, working)
            best, best_delta = where(cost < least, found, best), where(cost < least, delta, best_delta)
            least = minimum(cost, least)
        loss = loss + least
        store(codes, entry * LANES, best)
        for lane in range(LANES):
            code = code_at[np.uint32(codes[np.uintp(entry * LANES + lane)])]
            codes[np.uintp(entry * LANES + lane)] = code
            for place in range(length):
                at = (entry * length + place) * LANES + lane
                levels[np.uintp(at)] = index.entries[code, np.uintp(place)]
        for at in range(entry * length * LANES, (entry + 1) * length * LANES, LANES):
            store(levels, at, (load(levels, at) + best_delta) * load(signs, at))
    return loss


@helper
def _keep_where(better: Lanes, tile: Floats, kept: Floats, first: int, count: int, row: int) -> None:
    for place in range(count):
        at = (first + place) * kept.shape[1] + row
        store(kept, at, where(better, load(tile, place * LANES), load(kept, at)))


@kernel
def search_entries(
    search: Search,
    weights: Floats,
    targets: Floats,
    feedback: Floats,
    importance: Floats,
    ds: Floats,
    scales: Floats,
    levels: Floats,
    codes: Floats,
) -> None:
    """Round whole sub-blocks, the last first. Arrays are [column, sub-block or entry, row].

    `scales` hold a first guess, and then the best. `targets` and `feedback` are as for `round_panel`, but
    errors pass only between runs. With an empty `feedback`, none do.
    """
    columns, stride = weights.shape
    length, entry_length = columns // len(scales), columns // len(codes)
    errors = np.empty(columns * LANES, np.float32)
    tiles = np.empty((5, length * LANES), np.float32)
    sub_targets, trial_levels, trial_codes, run_targets = tiles[0], tiles[1], tiles[2], tiles[3]
    memory = np.empty(WORKING_FLOATS, np.float32), tiles[4]
    for row in range(0, stride, LANES):
        for sub in range(len(scales) - 1, -1, -1):
            start, stop, at = sub * length, (sub + 1) * length, sub * stride + row
            for column in range(start, stop):
                target = load(targets, column * stride + row)
                target = fed_back(target, errors, feedback, column, stop, len(feedback))
                store(sub_targets, (column - start) * LANES, target)
            d, guess, least = load(ds, at), load(scales, at), splat(np.inf)
            for trial in range(len(search.scale_changes) * len(search.deltas)):
                change = search.scale_changes[trial // len(search.deltas)]
                scale = clamp(guess + change, 1.0, search.scale_limit)
                deltas, step, loss = search.deltas[trial % len(search.deltas)], scale * d, splat(0.0)
                for first in range(length - RUN, -1, -RUN):
                    column, done = start + first, min(stop, len(feedback))
                    for place in range(RUN):
                        target = load(sub_targets, (first + place) * LANES)
                        target = fed_back(target, errors, feedback, column + place, column + RUN, done)
                        store(run_targets, place * LANES, target)
                    found = trial_levels[first * LANES :], trial_codes[first // entry_length * LANES :]
                    loss = loss + _round_run(
                        search, run_targets, importance[column:], step, deltas, memory, found[0], found[1]
                    )
                    for place in range(RUN):
                        weight = load(weights, (column + place) * stride + row)
                        store(errors, (column + place) * LANES, weight - load(found[0], place * LANES) * step)
                better = loss < least
                _keep_where(better, trial_levels, levels, start, length, row)
                _keep_where(better, trial_codes, codes, start // entry_length, length // entry_length, row)
                store(scales, at, where(better, scale, load(scales, at)))
                least = minimum(loss, least)
            step = load(scales, at) * d
            for column in range(start, stop):
                value = load(levels, column * stride + row) * step
                store(errors, column * LANES, load(weights, column * stride + row) - value)
