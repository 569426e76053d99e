"""A reranker's scores against those of its source in transformers."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from ggufkit.corpus.pairs import Pair, cut_pairs
from ggufkit.corpus.shipped import evaluation_text
from ggufkit.corpus.texts import Text
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import known_family
from ggufkit.families.bert import segment_warning
from ggufkit.format.model import Model
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.reranker import Scoring
from ggufkit.verify.source_model import SourceModel, quiet_transformers
from ggufkit.vocab.llama_cpp.pairs import RERANK_TEMPLATE_KEY, filled
from ggufkit.vocab.readers.source import Source
from ggufkit.vocab.readers.tokenizer_json import JsonSource

SCORES = "scores"
_QUERIES, _TOKENS = 3, 64
# Times the error that RTN gives. They are wide, because a few numbers may all err little by chance.
_WARN_TIMES, _FAIL_TIMES = 3.0, 6.0
# What an unquantized file's logits may differ by, for each type that the source runs in.
_ARITHMETIC_BOUNDS = {torch.float32: 0.03, torch.float16: 0.1, torch.bfloat16: 0.3}

EncodePair = Callable[[Pair], list[int]]


def pair_encoder(tokenizer: Source, original: Model) -> EncodePair:
    """The source's own tokenizer. `original` is the source as it would be converted, which has its prompt."""
    template = original.metadata.optional(RERANK_TEMPLATE_KEY, str)

    def encode(pair: Pair) -> list[int]:
        if template:
            return tokenizer.chat_ids(filled(template, pair.query, pair.document))
        if not isinstance(tokenizer, JsonSource):
            raise NotRunError(f"{tokenizer.path} does not say how a query and a document are joined")
        return list(tokenizer.tokenizer.encode(pair.query, pair.document).ids)

    return encode


def score_check(
    model: Model, scoring: Scoring, encode: EncodePair, base: Path, adapter: Path | None, threads: int
) -> Check:
    """`base` is the source's folder, and `adapter` that of a PEFT adapter to apply to it."""
    return run_check(SCORES, lambda: _run_both(model, scoring, encode, base, adapter, threads))


def _run_both(
    model: Model, scoring: Scoring, encode: EncodePair, base: Path, adapter: Path | None, threads: int
) -> Finding:
    if not (family := known_family(model)) or not family.classifier:
        return "not run", f"there is no forward pass for a reranker of the architecture {model.architecture}"
    for package in ("transformers", "peft") if adapter else ("transformers",):
        if not find_spec(package):
            return "not run", f"{package} is not installed: it comes with ggufkit's [verify] extra"
    if lacking := [name for name in family.classifier if name not in model.tensors]:
        return "failed", f"the file lacks {lacking[0]}, which the source's scores pass through"
    text = Text("the shipped text", [evaluation_text()], shipped=True)
    queries = cut_pairs([text], model, Reporter(), size=_TOKENS, limit=_QUERIES, for_evaluation=True)
    # Single characters on which the tokenizers differ are for the check of token parity.
    pairs = [pair for pairs in queries for pair in pairs]
    chunks = [list(pair.ids) for pair in pairs if list(pair.ids) == encode(pair)]
    if 2 * len(chunks) < len(pairs):
        return "failed", "llama-server would not join and tokenize a query and a document as the source does"
    network = family.network(model)
    got = np.concatenate(Runner(network, Machine(threads)).outputs(chunks))
    if not np.isfinite(got).all():
        return "failed", "the file's scores are NaN or infinite"
    with quiet_transformers(threads):
        source = SourceModel(network, base, adapter, scores_tokens=scoring.of_tokens)

        def run_source() -> np.ndarray:
            scores = np.array([scoring.scores(logits) for logits in source.outputs(chunks)])
            if not family.only_embeds and scores.shape[1] > 1:  # llama.cpp gives the first's probability
                return np.asarray(scores[:, :1] - np.logaddexp.reduce(scores[:, 1:], axis=1, keepdims=True))
            return scores

        expected = run_source()
        rounded = run_source() if source.round_like(network) else None
    if got.shape != expected.shape:
        return (
            "failed",
            f"the file gives {got.shape[1]} scores for a pair, and the source {expected.shape[1]}",
        )
    status, found = _judge(expected, got, rounded, _ARITHMETIC_BOUNDS[source.dtype])
    if warning := segment_warning(model):
        found += f"; both ran with one segment type\n{warning}"
    return ("warning" if warning and status == "passed" else status), found


def _judge(expected: np.ndarray, got: np.ndarray, rounded: np.ndarray | None, bound: float) -> Finding:
    """As for logits, the bound for a quantized file is what rounding the source to nearest gives."""
    errors, spread = np.abs(expected - got), float(expected.std())
    error, slack = float(errors.mean()), bound * min(1.0, spread)
    found = f"a mean error of {error:.2g} in the logits of {len(got)} pairs, and at most {errors.max():.2g}"
    if rounded is None:
        return ("passed", found) if error <= slack else ("failed", f"{found}; the bound is {slack:.2g}")
    rtn = float(np.abs(expected - rounded).mean())
    found += f"; rounding the source to nearest at as many bits gives {rtn:.2g}"
    if error > slack + _FAIL_TIMES * rtn:
        return "failed", f"{found}, so quantizing does not explain it"
    return ("warning" if error > slack + _WARN_TIMES * rtn else "passed"), found
