"""A reranker in the user's own llama-server."""

import math
from contextlib import suppress
from pathlib import Path

from ggufkit.format.model import Model
from ggufkit.runtime.checks import Finding
from ggufkit.runtime.errors import GgufkitError
from ggufkit.verify.server import SERVER, serving
from ggufkit.vocab.llama_cpp.pairs import encode_pair
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_QUERY = "What is the capital of France?"
_DOCUMENTS = ("Paris is the capital of France.", "Bread is made of flour and water.")


def reranks(program: str, path: Path, model: Model, threads: int, *options: str) -> Finding:
    with serving(program, path, threads, "--reranking", *options) as server:
        answer = server.ask("/v1/rerank", {"query": _QUERY, "documents": _DOCUMENTS})
    results = sorted(answer["results"], key=lambda result: result["index"])
    scores = [result["relevance_score"] for result in results]  # JSON has null for NaN
    if not all(score is not None and math.isfinite(score) for score in scores):
        return "failed", f"{SERVER} --reranking gave scores that are not finite"
    found = f"{SERVER} --reranking scored an answer {scores[0]:.3g}, and an unrelated text {scores[1]:.3g}"
    if scores[0] == scores[1]:
        return "failed", f"{found}, so it cannot rank"
    with suppress(GgufkitError):  # a vocabulary that we cannot run has a check of its own
        tokenizer = Tokenizer(model.metadata)
        ours = sum(len(encode_pair(tokenizer, _QUERY, document)) for document in _DOCUMENTS)
        if (theirs := answer.get("usage", {}).get("prompt_tokens", ours)) != ours:
            return "failed", f"{found}, but it made {theirs} tokens of the pairs, and ggufkit {ours}"
    return "passed", found
