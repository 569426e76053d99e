"""Mapping a checkpoint's tensors through its family's table. None is dropped unknowingly."""

from dataclasses import replace

import numpy as np

from ggufkit.families.family import Family
from ggufkit.format.model import FLOAT_TYPES, Tensor, TensorType
from ggufkit.forward.settings import Settings
from ggufkit.runtime.errors import listing, problems_error
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_BODY_PREFIX = "model."
_COMPARED_WEIGHTS = 1 << 22


def _stored_name(source: str | None, stored: dict[str, Tensor]) -> str | None:
    """A model saved without its head lacks the prefix of its body."""
    spellings = (source, source.removeprefix(_BODY_PREFIX)) if source else ()
    return next((name for name in spellings if name in stored), None)


def embedding_rows(family: Family, stored: dict[str, Tensor]) -> int | None:
    name = _stored_name(family.weights[_EMBEDDING].source, stored)
    return stored[name].row_count if name else None


def map_tensors(
    family: Family, config: Config, settings: Settings, stored: dict[str, Tensor], reporter: Reporter
) -> dict[str, Tensor]:
    unused = {name: tensor for name, tensor in stored.items() if not name.endswith(family.buffers)}
    tied = config.flag("tie_word_embeddings", False)
    tensors, missing, faults = {}, [], []
    for name, weight in family.table(settings.layers):
        if not (found := _stored_name(weight.source, unused)):
            if not weight.optional:
                missing.append(str(weight.source))
            continue
        tensor = unused.pop(found)
        if tensor.type not in FLOAT_TYPES:
            faults.append(f"{found} is {tensor.type.name}, not a 16-bit or 32-bit float")
        elif fault := weight.shape_problem(tensor, settings):
            faults.append(fault)
        else:
            tensor = weight.transform(tensor, settings) if weight.transform else tensor
            tensors[name] = replace(_as_float32(tensor) if len(tensor.shape) == 1 else tensor, name=name)

    problems = faults[:5] + [f"and {len(faults) - 5:,} more like these"] * (len(faults) > 5)
    if missing:
        problems.append(f"missing tensors: {listing(missing)}")
    if unused:
        problems.append(f"tensors that {family.model_type} does not have: {listing(sorted(unused))}")
    if not tied and not _stored_name(head := family.weights[_HEAD].source, stored):
        problems.append(f"the output head {head} is missing, and tie_word_embeddings is not true")
    if problems:
        raise problems_error(f"The weights do not fit {config.path}", problems)

    if tied and _HEAD in tensors:
        if _same_values(tensors[_HEAD], tensors[_EMBEDDING]):
            del tensors[_HEAD]
        else:
            reporter.note(
                "The config ties the output head to the embedding, but the stored head differs. It is kept."
            )
    return tensors


def _as_float32(tensor: Tensor) -> Tensor:
    """llama.cpp computes with norms and biases as they are stored, and aborts on 16-bit ones."""
    return replace(
        tensor, type=TensorType.F32, read=lambda start, stop: tensor.values(start, stop).view(np.uint8)
    )


def _same_values(first: Tensor, second: Tensor) -> bool:
    return all(
        np.array_equal(first.values(*rows), second.values(*rows))
        for rows in first.row_ranges(_COMPARED_WEIGHTS)
    )
