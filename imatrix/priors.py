"""What the encoders take from an imatrix: its means, and a guess for the head if it lacks that."""

import re
from dataclasses import replace

import numpy as np

from ggufkit.engine.network import head_name
from ggufkit.format.model import Floats, Model
from ggufkit.imatrix.matching import importance_for
from ggufkit.imatrix.statistics import Imatrix

_FAINT = 0.1  # of the median, which is added to each column: other text may excite those that this did not
# An imatrix may come with a file of any architecture, so only names tell which matrix follows which norm.
_NORMED_INPUT = re.compile(r"blk\.(\d+)\.(?:(ffn)_(?:up|gate_inp)|(attn)_(?:q|qkv))\.weight")
_GUESS_DOUBT = 0.3  # of the mean, which is added to each column of a guess


def regularised(means: Floats) -> Floats:
    return np.asarray(means + _FAINT * np.median(means, axis=-1, keepdims=True), np.float32)


def with_head(imatrix: Imatrix, model: Model) -> Imatrix:
    """With the head's entry among the others. The imatrix may be of a relative whose head is not tied."""
    name, entry = head_name(model), next(iter(imatrix.head.values()), None)
    return replace(imatrix, entries={name: entry} | imatrix.entries) if name and entry else imatrix


def columns_for(imatrix: Imatrix, model: Model) -> dict[str, Floats]:
    """Each tensor's importances, [expert, column]."""
    found = {name: regularised(means) for name, means in importance_for(imatrix, model).items()}
    if (head := head_name(model)) and head not in found:
        guess = _head_input(found, model)
        if guess is not None and guess.shape == (1, model.tensors[head].row_length):
            found[head] = guess
    return found


def _head_input(found: dict[str, Floats], model: Model) -> Floats | None:
    """The hidden state as the last layer reads it, under the final norm's weights in place of its own."""
    matches = [match for match in map(_NORMED_INPUT.fullmatch, found) if match]
    if not (last := max(matches, key=lambda match: (int(match[1]), bool(match[2])), default=None)):
        return None
    names = f"blk.{last[1]}.{last[2] or last[3]}_norm.weight", "output_norm.weight"
    if not all(
        name in model.tensors and model.tensors[name].weight_count == found[last[0]].size for name in names
    ):
        return None
    own, final = (np.square(model.tensors[name].values(), dtype=np.float64).reshape(1, -1) for name in names)
    with np.errstate(all="ignore"):
        guess = found[last[0]] / (own + _FAINT * np.median(own)) * final
        guess = guess / guess.mean() + _GUESS_DOUBT
    return guess.astype(np.float32) if np.isfinite(guess).all() else None
