"""The checks of a draft that need its text model, and no source."""

from pathlib import Path
from typing import Any

import numpy as np

from ggufkit.format.model import Model, Tensor, can_decode
from ggufkit.format.views import same_values
from ggufkit.runtime.checks import Finding
from ggufkit.verify.pairing import draft_problems
from ggufkit.verify.server import SERVER, serving
from ggufkit.vocab.chat.samples import shared_length

_EMBEDDING, _NORM = "token_embd.weight", "output_norm.weight"
_SAMPLED_ROWS = 64
_LEAST_COSINE = 0.5  # two roundings of one embedding are far above it, and unrelated ones near zero
_REQUEST = {
    "prompt": "The capital of France is",
    "n_predict": 24,
    "temperature": 0,
    "return_tokens": True,
    "grammar": "root ::= [ -~]{999}",  # the server refuses an answer of its own that is not UTF-8
}


def fits(draft: Model, text: Model, name: str) -> Finding:
    """A draft holds copies of its model's embedding and final norm, which tell one model from another."""
    if problems := draft_problems(text, draft):
        return "failed", f"with {name}, {'; '.join(problems)}"
    ours, theirs = draft.tensors, text.tensors
    if not all(each in theirs and theirs[each].has_shape(ours[each].shape) for each in (_EMBEDDING, _NORM)):
        return "failed", f"its embedding or final norm has no match in {name}"
    if (cosine := _cosine(ours[_EMBEDDING], theirs[_EMBEDDING])) is not None and cosine < _LEAST_COSINE:
        return "failed", f"it is another model's: its embedding has a cosine of {cosine:.2f} with {name}'s"
    if not same_values(ours[_NORM], theirs[_NORM]):
        return "warning", f"it was made from another fine-tune than {name}, so fewer drafts may be accepted"
    return "passed", f"it has the hidden size, vocabulary and final norm of {name}"


def _cosine(first: Tensor, second: Tensor) -> float | None:
    if not (can_decode(first.type) and can_decode(second.type)):
        return None
    rows = range(0, first.row_count, max(1, first.row_count // _SAMPLED_ROWS))
    a, b = (np.hstack([each.values(row, row + 1)[0] for row in rows]) for each in (first, second))
    return float(a @ b) / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-30)


def drafts_in_server(program: str, draft: Path, text: Path, threads: int) -> Finding:
    def complete(*options: str) -> Any:
        with serving(program, text, threads, *options) as server:
            return server.ask("/completion", _REQUEST)

    drafted = complete("-md", str(draft.absolute()), "--spec-type", "draft-mtp", "--spec-draft-n-max", "3")
    if not (proposed := drafted["timings"].get("draft_n")):
        return "failed", f"{SERVER} loads it, but drafts nothing"
    found = f"{text.name} accepted {drafted['timings']['draft_n_accepted']} of {proposed} drafted tokens"
    if (plain := complete()["tokens"]) == drafted["tokens"]:
        return "passed", f"{found}, and its greedy text is unchanged"
    same = shared_length(plain, drafted["tokens"])
    return (
        "warning",
        f"{found}; its greedy text changes at token {same + 1}, as rounding in a batch can cause",
    )
