"""The search for each sub-block's scale, signs and entries, with or without error feedback."""

from typing import NamedTuple

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels import RUN
from ggufkit.quantize.codecs.kernels.entry_costs import WORKING_FLOATS
from ggufkit.quantize.codecs.kernels.nearest_entry import EntryIndex, nearest_cost, nearest_entry
from ggufkit.quantize.codecs.kernels.shortlist import (
    CANDIDATE_FLOATS,
    next_candidate,
    put_candidate,
    score_candidates,
)
from ggufkit.quantize.codecs.kernels.tiles import clamp, feed_back, store_tile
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
from ggufkit.simd.memory import aligned

Run = tuple[Floats, Floats]  # the tiles of its targets' magnitudes and signs


class Search(NamedTuple):
    codebook: EntryIndex
    has_signs: bool
    has_even_signs: bool
    deltas: Floats  # [a sub-block's choice, an entry's choice], each of one or two
    scale_limit: int
    scale_changes: Floats  # what to try adding to a sub-block's first scale
    trials: int  # how many of those, each with a choice of deltas, get a search of the codebook


@helper
def _split_signs(search: Search, targets: Floats, importance: Floats, step: Lanes, run: Run) -> None:
    """A magnitude is negative where an even count of signs takes a wrong one."""
    magnitudes, signs = run
    for at in range(0, RUN * LANES, LANES):
        target = load(targets, at)
        sign = where(target < 0.0, -1.0, 1.0) if search.has_signs else splat(1.0)
        store(magnitudes, at, target * sign)
        store(signs, at, sign)
    if search.has_even_signs:
        product, least, cheapest = splat(1.0), splat(np.inf), splat(-1.0)
        for place in range(RUN):
            size, product = load(magnitudes, place * LANES), product * load(signs, place * LANES)
            cost = size * maximum(size, step * search.codebook.levels[0]) * importance[place]
            cheapest, least = where(cost < least, place, cheapest), minimum(cost, least)
        for place in range(RUN):
            flip = where(magnitude(cheapest - place) < 0.5, product, 1.0)
            store(magnitudes, place * LANES, load(magnitudes, place * LANES) * flip)
            store(signs, place * LANES, load(signs, place * LANES) * flip)


@helper
def _round_run(
    search: Search,
    run: Run,
    roots: Floats,
    scale: tuple[Lanes, Lanes],
    memory: Floats,
    needs_entries: bool,
    found: tuple[Floats, Floats],
) -> Lanes:
    """The run's loss with a step and a choice of deltas. It may fill `found` with signed levels and codes."""
    index, (magnitudes, signs), (step, choice), deltas = search.codebook, run, scale, search.deltas
    length, count, loss, (levels, codes) = index.entries.shape[1], deltas.shape[1], splat(0.0), found
    for first in range(0, RUN, length):
        best_delta, least = where(choice > 0.0, deltas[-1, 0], deltas[0, 0]), splat(np.inf)
        for trial in range(0 if needs_entries and count == 1 else count):
            delta = where(choice > 0.0, deltas[-1, trial], deltas[0, trial])
            cost = nearest_cost(index, magnitudes, roots, first, step, delta, memory)
            best_delta, least = where(cost < least, delta, best_delta), minimum(cost, least)
        if needs_entries:
            number, least = nearest_entry(index, magnitudes, roots, first, step, best_delta, memory)
            start = first // length * LANES
            store(codes, start, number)
            for lane in range(LANES):
                code = index.codes[np.uint32(codes[np.uintp(start + lane)])]
                codes[np.uintp(start + lane)] = code
                for place in range(length):
                    levels[np.uintp((first + place) * LANES + lane)] = index.entries[code, np.uintp(place)]
            for at in range(first * LANES, (first + length) * LANES, LANES):
                store(levels, at, (load(levels, at) + best_delta) * load(signs, at))
        loss = loss + least
    return loss


@helper
def _list_candidates(search: Search, candidates: Floats, guess: Lanes, d: Lanes) -> None:
    for choice in range(len(search.deltas)):
        delta = (search.deltas[choice, 0] + search.deltas[choice, -1]) / 2
        for index in range(len(search.scale_changes)):
            scale = clamp(guess + search.scale_changes[index], 1.0, search.scale_limit)
            at = index * len(search.deltas) + choice
            put_candidate(candidates, at, scale, choice, d, search.codebook.levels, delta)


@kernel
def search_entries(
    search: Search,
    weights: Floats,
    targets: Floats,
    feedback: Floats,
    importance: Floats,
    trusted: Floats,
    ds: Floats,
    scales: Floats,
    levels: Floats,
    codes: Floats,
) -> None:
    """Round whole sub-blocks, the last first. Arrays are [column, sub-block or entry, row].

    `scales` hold a first guess, and then the best. Rows that are `trusted` always try their guess.
    `targets` hold the feedback of the columns after the panel, and `feedback` is the panel's part of Lᵀ. Here
    errors pass only between runs. With an empty `feedback`, none do.
    """
    columns, stride = weights.shape
    length, entry_length = columns // len(scales), columns // len(codes)
    trials, has_feedback = search.trials, len(feedback) > 0
    candidates = aligned(len(search.scale_changes) * len(search.deltas) * CANDIDATE_FLOATS)
    errors, memory = aligned(columns * LANES), aligned(WORKING_FLOATS)
    tiles, roots = aligned(6 * length * LANES).reshape(6, -1), np.sqrt(importance)
    sub_targets, magnitudes, signs = tiles[0], tiles[1], tiles[2]
    run_targets, found = tiles[3], (tiles[4], tiles[5])
    for row in range(0, stride, LANES):
        for sub in range(len(scales) - 1, -1, -1):
            start, stop, at = sub * length, (sub + 1) * length, sub * stride + row
            for place in range(length):
                store(sub_targets, place * LANES, load(targets, (start + place) * stride + row))
            if has_feedback:
                feed_back(sub_targets, sub_targets, errors, feedback, (start, stop), (stop, columns))
            for place in range(0, length * LANES, LANES):
                target = load(sub_targets, place)
                store(magnitudes, place, magnitude(target) if search.has_signs else target)
            d, guess, least, rank = load(ds, at), load(scales, at), splat(np.inf), splat(-np.inf)
            _list_candidates(search, candidates, guess, d)
            score_candidates(candidates, magnitudes, importance[start:], length, load(trusted, row))
            best_scale, best_choice = clamp(guess, 1.0, search.scale_limit), splat(0.0)
            for trial in range(trials + 1):  # the last one rounds with the winner
                scale, choice, loss = best_scale, best_choice, splat(0.0)
                if trial < trials:
                    scale, choice, rank = next_candidate(candidates, rank)
                step = scale * d
                for column in range(stop - RUN, start - 1, -RUN):
                    first, end = (column - start) * LANES, column + RUN
                    given, run = sub_targets[first:], (magnitudes[first:], signs[first:])
                    if has_feedback:
                        feed_back(given, run_targets, errors, feedback, (column, end), (end, stop))
                        given = run_targets
                    if has_feedback or search.has_even_signs or trial == trials:
                        _split_signs(search, given, importance[column:], step, run)
                    needs_entries = trial == trials or (has_feedback and column > start)
                    loss = loss + _round_run(
                        search, run, roots[column:], (step, choice), memory, needs_entries, found
                    )
                    for place in range(RUN if needs_entries and has_feedback else 0):
                        weight = load(weights, (column + place) * stride + row)
                        store(errors, (column + place) * LANES, weight - load(found[0], place * LANES) * step)
                    if trial == trials:
                        store_tile(found[0], levels, column, RUN, row)
                        store_tile(found[1], codes, column // entry_length, RUN // entry_length, row)
                better, least = loss < least, minimum(loss, least)
                best_scale, best_choice = where(better, scale, best_scale), where(better, choice, best_choice)
            store(scales, at, best_scale)


@kernel
def sum_products(importance: Floats, a: Floats, b: Floats, are_squared: bool, sums: Floats) -> None:
    """Add the weighted products of `a` and `b` [column, row], or their squares, to each sub-block's sum."""
    length, stride = len(a) // len(sums), a.shape[1]
    for column in range(len(a)):
        for row in range(0, stride, LANES):
            product, at = load(a, column * stride + row) * load(b, column * stride + row), column // length
            product = product * product if are_squared else product
            store(sums, at * stride + row, load(sums, at * stride + row) + product * importance[column])
