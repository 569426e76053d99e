"""Scoring embedding models by cosine, and rerankers by how they order documents."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ggufkit.engine.batch import Chunks
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.evaluate.logits import Doubles
from ggufkit.families import network_of
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store


def pooled_outputs(
    model: Model, name: str, chunks: Chunks, machine: Machine, store: Store, reporter: Reporter
) -> list[Doubles]:
    """Each chunk's embedding or logits, as one row. Without pooling, there is a row for each token."""
    runner = Runner(network := network_of(model), machine)
    own = machine.group.share(chunks)
    advance = reporter.task(f"Running {name}", len(network.layer_stages) * len(own))
    outputs = [runner.head(state).numpy() for state in runner.final_states(own, store, advance=advance)]
    store.clear()
    return list(machine.group.joined(outputs, len(chunks)))


def cosine_distances(wanted: Sequence[Doubles], found: Sequence[Doubles]) -> Doubles | None:
    """For each chunk. None if an embedding is not finite."""

    def direction(rows: Doubles) -> Doubles:
        rows = rows.astype(np.float64)
        return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-30))

    with np.errstate(all="ignore"):  # this form keeps its precision where the cosine is near one
        gaps = (direction(ours) - direction(theirs) for ours, theirs in zip(wanted, found, strict=True))
        each = np.array([np.square(gap).sum(axis=-1).mean() / 2 for gap in gaps])
    return each if np.isfinite(each).all() else None


def scores_of(outputs: Sequence[Doubles]) -> Doubles:
    """llama-server's score is the first label's."""
    return np.array([rows[0, 0] for rows in outputs], np.float64)


def score_errors(wanted: Sequence[Doubles], found: Sequence[Doubles]) -> Doubles | None:
    """For each pair, in logits. None if a score is not finite."""
    with np.errstate(all="ignore"):
        each = np.abs(scores_of(wanted) - scores_of(found))
    return each if np.isfinite(each).all() else None


def agreements(wanted: Doubles, found: Doubles, counts: Sequence[int]) -> tuple[float, float]:
    """How often two documents of a query are in the same order, and how often the first is the same.

    `counts` says how many of the scores each query has.
    """
    orders, tops = [], []
    for ours, theirs in zip(*(np.split(x, np.cumsum(counts)[:-1]) for x in (wanted, found)), strict=True):
        tops.append(ours.argmax() == theirs.argmax())
        for a, b in combinations(range(len(ours)), 2):
            orders.append(np.sign(ours[a] - ours[b]) == np.sign(theirs[a] - theirs[b]))
    return float(np.mean(orders)), float(np.mean(tops))


def standard_error(values: Doubles) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def group_means(errors: Doubles, counts: Sequence[int]) -> tuple[float, ...]:
    """Of each chunk's tokens, or each query's pairs. Rounding can take one just below zero."""
    return tuple(max(0.0, float(group.mean())) for group in np.split(errors, np.cumsum(counts)[:-1]))
