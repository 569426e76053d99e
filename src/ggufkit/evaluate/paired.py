"""Two models' errors on the same text, and whether one is clearly the worse."""

import math
from collections.abc import Callable

import numpy as np

from ggufkit.engine.batch import Chunks
from ggufkit.engine.machine import Machine
from ggufkit.evaluate.divergence import Reference
from ggufkit.evaluate.logits import Doubles
from ggufkit.evaluate.retrieval import cosine_distances, pooled_outputs, score_errors
from ggufkit.families import network_of
from ggufkit.format.model import Model
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.store import Store

_BY_COSINE = ("embedding", "projector")
_RUN = 16  # neighbouring positions err together, so so many count as one sample
_ENOUGH_SAMPLES = 4
_STANDARD_ERRORS = 2
_MARGIN = 0.2  # a loss that few samples carry never reaches two standard errors, however large it is
_NOISE = 1e-6  # of float32

# A named model's error for each sample of the text, or None if its outputs are not finite.
Scorer = Callable[[Model, str], Doubles | None]


def metric_of(model: Model) -> str:
    if model.purpose == "reranker":
        return "score error"
    return "cosine distance" if model.purpose in _BY_COSINE else "KL divergence"


def scorer_against(
    source: Model, chunks: Chunks, machine: Machine, store: Store, reporter: Reporter
) -> Scorer:
    if source.purpose in (*_BY_COSINE, "reranker"):
        wanted = pooled_outputs(source, "the reference", chunks, machine, store, reporter)
        errors = score_errors if source.purpose == "reranker" else cosine_distances
        return lambda model, name: errors(
            wanted, pooled_outputs(model, name, chunks, machine, store, reporter)
        )
    vocabulary = network_of(source).hparams.vocab_size
    reference = Reference(source, chunks, vocabulary, machine, store, reporter)

    def divergences(model: Model, name: str) -> Doubles | None:
        if (each := reference.divergences(model, name)) is None:
            return None
        return np.array([run.mean() for run in np.array_split(each, max(1, len(each) // _RUN))])

    return divergences


def is_clearly_worse(errors: Doubles | None, others: Doubles | None) -> bool:
    """Both are a `Scorer`'s. They are compared sample by sample, which cancels how hard each one is."""
    if errors is None or others is None:
        return others is not None
    gaps, allowed = errors - others, _MARGIN * float(others.mean())
    if len(gaps) >= _ENOUGH_SAMPLES:
        allowed = min(allowed, _STANDARD_ERRORS * float(gaps.std(ddof=1)) / math.sqrt(len(gaps)))
    return bool(gaps.mean() > max(allowed, _NOISE))
