"""Scoring models against a reference, at the positions that llama-perplexity scores.

Logits are never kept. With a large vocabulary a whole head in float32 takes gigabytes too, so each slice
of the two heads is loaded once and taken over all positions, as the runner does with a layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count

import numpy as np
import torch

from ggufkit.engine.batch import Chunks
from ggufkit.engine.footprint import FLOAT
from ggufkit.engine.graph import encoder_length
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.engine.runner import Runner
from ggufkit.engine.timing import cpu_seconds
from ggufkit.evaluate.logits import Comparison, Doubles
from ggufkit.evaluate.retrieval import group_means
from ggufkit.families import network_of
from ggufkit.format.model import Model
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order
from ggufkit.storage.store import Store

_LOGIT_OPERATIONS = 800  # that take as long as its softmax and comparison
_SLICE_TOKENS = 4096
_JOB_POSITIONS = 256


@dataclass(frozen=True)
class Score:
    divergence: float
    standard_error: float
    percentile_99: float
    perplexity: float
    top_agreement: float
    chunk_errors: tuple[float, ...]


def scored_count(model: Model, chunk: Sequence[int]) -> int:
    """How many of a chunk's last tokens are predicted and scored.

    A decoder's first half only gives context. An encoder-decoder's first half is the encoder's.
    """
    first = encoder_length(len(chunk)) if model.purpose == "encoder-decoder" else len(chunk) // 2
    return max(len(chunk) - 1 - first, 0)


@dataclass
class Reference:
    """A model whose layers have run. Only the first `vocabulary` tokens are compared.

    Each rank runs its share of the chunks, and gets the scores of them all.
    """

    model: Model
    chunks: Chunks
    vocabulary: int
    machine: Machine
    store: Store
    reporter: Reporter
    perplexity: float = math.nan  # known after the first `score`

    def __post_init__(self) -> None:
        self.chunks = [chunk for chunk in self.chunks if scored_count(self.model, chunk)]
        self._own = self.machine.group.share(self.chunks)
        self._states = self._scored_states(self.model, "the reference", self.store.part("reference"))
        _require_finite(all(np.isfinite(state).all() for state in self._states.values()))

    def score(self, model: Model, name: str) -> Score | None:
        """None if any of the model's logits is NaN or infinite."""
        comparisons = self._compare(model, name)
        self.perplexity = _perplexity(np.concatenate([part.reference.nll for part in comparisons]))
        if (divergences := _divergences(comparisons)) is None:
            return None
        agrees = np.concatenate([part.reference.top_token == part.file.top_token for part in comparisons])
        counts = [scored_count(self.model, chunk) for chunk in self.chunks]
        return Score(
            divergence=max(0.0, float(divergences.mean())),  # rounding can take it just below
            standard_error=float(divergences.std(ddof=1)) / math.sqrt(len(divergences)),
            percentile_99=max(0.0, float(np.percentile(divergences, 99))),
            perplexity=_perplexity(np.concatenate([part.file.nll for part in comparisons])),
            top_agreement=float(agrees.mean()),
            chunk_errors=group_means(divergences, counts),
        )

    def divergences(self, model: Model, name: str) -> Doubles | None:
        """At each scored position. None where `score` gives none."""
        return _divergences(self._compare(model, name))

    def _scored_states(self, model: Model, name: str, pieces: Store) -> Store:
        """The head's input at the scored positions, in a piece for each job."""
        network, running, jobs = network_of(model), self.store.part("running"), count()
        advance = self.reporter.task(f"Running {name}", len(network.layer_stages) * len(self._own))
        final = Runner(network, self.machine).final_states(self._own, running, advance=advance)
        for chunk, state in zip(self._own, final, strict=True):
            for piece in _jobs(state[-1 - scored_count(self.model, chunk) : -1].numpy()):
                pieces[str(next(jobs))] = piece
        running.clear()
        return pieces

    def _compare(self, model: Model, name: str) -> list[Comparison]:
        states = self._scored_states(model, name, self.store.part("file"))
        scored = (np.array(chunk[-scored_count(self.model, chunk) :], np.int64) for chunk in self._own)
        by_chunk = [[Comparison(next_tokens) for next_tokens in _jobs(ids)] for ids in scored]
        comparisons = list(chain.from_iterable(by_chunk))
        networks = network_of(self.model), network_of(model)
        firsts = range(0, self.vocabulary, _SLICE_TOKENS)
        advance = self.reporter.task(f"Scoring {name}", len(firsts) * len(comparisons))

        def add(expected: Runner, got: Runner, first: int, job: int) -> None:
            wanted = expected.head(torch.from_numpy(self._states[str(job)]))
            found = got.head(torch.from_numpy(states[str(job)]))
            comparisons[job].add(wanted.numpy(), found.numpy(), first)

        with self.machine.workers(len(comparisons)) as pool:
            for first in firsts:
                stop = min(first + _SLICE_TOKENS, self.vocabulary)
                expected, got = (Runner(_head_slice(each, first, stop), self.machine) for each in networks)
                work = partial(add, expected, got, first)
                for _ in in_order(pool, work, range(len(comparisons)), ahead=2 * self.machine.ahead):
                    advance(1)
        _require_finite(all(part.reference.finite for part in comparisons))
        return list(chain.from_iterable(self.machine.group.joined(by_chunk, len(self.chunks))))


def _require_finite(finite: bool) -> None:
    if not finite:
        raise GgufkitError(
            "The reference's logits are NaN or infinite, so nothing can be scored against it.",
            "A weight is broken: `gguf convert` or `gguf verify` names the tensor.",
        )


def _jobs(positions: np.ndarray) -> list[np.ndarray]:
    return np.split(positions, range(_JOB_POSITIONS, len(positions), _JOB_POSITIONS))


def comparison_seconds(hparams: Hparams, tokens: int, machine: Machine) -> float:
    """For two heads on so many scored tokens."""
    logits = tokens * hparams.vocab_size
    return logits * 4 * hparams.hidden_size / machine.flops() + cpu_seconds(
        machine, _LOGIT_OPERATIONS * logits
    )


def comparison_footprint(hparams: Hparams, chunks: Chunks) -> Footprint:
    """Two slices of a head, each job's logits in several forms, and a few sums for each token."""
    return Footprint(
        fixed=3 * FLOAT * _SLICE_TOKENS * hparams.hidden_size + 64 * sum(map(len, chunks)),
        each_job=8 * FLOAT * _SLICE_TOKENS * _JOB_POSITIONS,
    )


def _head_slice(network: Network, first: int, stop: int) -> Network:
    """With a head that gives those tokens' logits only."""
    model, [head] = network.model, network.head.matrices or [network.model.tensors["token_embd.weight"]]
    sliced = replace(model, tensors=model.tensors | {head.name: head.rows(first, stop)})
    return replace(network, hparams=type(network.hparams)(sliced))


def _divergences(comparisons: Sequence[Comparison]) -> Doubles | None:
    if not all(part.file.finite for part in comparisons):
        return None
    divergences = np.concatenate([part.divergence for part in comparisons])
    return divergences if np.isfinite(divergences).all() else None


def _perplexity(nll: Doubles) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(nll.mean()))
