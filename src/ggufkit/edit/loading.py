"""Whether llama.cpp will load an edited model, and what else the edit breaks."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ggufkit.edit.key_types import standard_keys
from ggufkit.families import known_family
from ggufkit.families.projectors.loading import key_problems, tower_problems
from ggufkit.format.metadata import Metadata, ValueType
from ggufkit.format.model import Model
from ggufkit.format.rules import is_language_model, model_problems
from ggufkit.runtime.errors import GgufkitError, listing, problems_error
from ggufkit.vocab.llama_cpp.pre_tokenizers import PRE_TOKENIZER_BY_NAME, UNSUPPORTED_PRE_TOKENIZERS
from ggufkit.vocab.llama_cpp.special_tokens import PHI3_NAME, PHI3_REQUIRED
from ggufkit.vocab.pieces import BYTE_PIECES

_ALLOW = "Pass --allow-unchecked to write it all the same, and then run `gguf verify`."
_LAST_POOLING = 4
_ARCHITECTURE = "general.architecture"
# Hyperparameters on which no tensor's shape depends, and those for which the loader has a default.
_FREE_TO_SET = re.compile(
    r"context_length|rope\.(freq_base|scaling).*|.*(epsilon|softcapping|scale)"
    r"|attention\.(sliding_window|causal)|pooling_type|expert_used_count"
)
_FREE_TO_REMOVE = re.compile(r"rope\.(freq_base.*|scaling\.(?!yarn_log).*)|.*softcapping|pooling_type")


def require_loadable(before: Model, after: Model, allow_unchecked: bool, hint: str = _ALLOW) -> None:
    """Our tables may be stricter than the loader, so what they already held against the file is let pass."""
    problems = model_problems(after.metadata, after.tensors.values())
    known = set() if problems else set(_further_problems(before))
    problems = problems or [problem for problem in _further_problems(after) if problem not in known]
    if is_language_model(before.metadata) and not problems and not is_language_model(after.metadata):
        problems = ["with that general.architecture and general.type, it is no model that llama.cpp knows"]
    if problems:
        raise problems_error("llama.cpp could not use the result", problems)
    if allow_unchecked or not is_language_model(after.metadata):
        return
    if unchecked := list(_unchecked_keys(before, after)):
        raise GgufkitError(
            f"llama.cpp may not load the file after this change to {listing(unchecked)}.", hint
        )


def _further_problems(model: Model) -> Iterator[str]:
    if model.purpose == "projector":
        yield from key_problems(model) or tower_problems(model)
        return
    yield from _tensor_problems(model)
    for check in (_hparam_problems, _token_problems):
        try:
            yield from check(model)
        except GgufkitError as error:
            yield error.message


def _tensor_problems(model: Model) -> list[str]:
    if problems := model_problems(model.metadata, ()):
        return problems
    try:
        family = known_family(model)
        return family.tensor_problems(model) if family and model.tensors else []
    except GgufkitError as error:
        return [error.message]


def _hparam_problems(model: Model) -> Iterator[str]:
    metadata, prefix = model.metadata, model.architecture
    for name in ("context_length", "rope.scaling.original_context_length"):
        if metadata.optional(f"{prefix}.{name}", int) == 0:
            yield f"{prefix}.{name} is 0"
    if model.hparam("pooling_type") > _LAST_POOLING:
        yield f"{prefix}.pooling_type must be from 0 to {_LAST_POOLING}"
    experts, used = model.hparam("expert_count"), model.hparam("expert_used_count")
    if used > experts or (experts and not used):
        yield f"{prefix}.expert_used_count is {used}, and the model has {experts} experts"
    positions = model.tensors.get("position_embd.weight")
    if positions and positions.row_count != model.hparam("context_length"):
        yield f"{prefix}.context_length must be {positions.row_count}, as many as position_embd has"


def _token_problems(model: Model) -> Iterator[str]:
    metadata = model.metadata
    kind = metadata.scalar("tokenizer.ggml.model", str)
    if kind in ("none", "no_vocab"):
        return
    if kind not in ("llama", "gpt2", "bert", "t5", "rwkv", "plamo2", "gemma4"):
        yield f"tokenizer.ggml.model is {kind!r}, which llama.cpp does not know"
    pre = metadata.scalar("tokenizer.ggml.pre", str, "")
    if kind == "gpt2" and pre not in ("", "default", *PRE_TOKENIZER_BY_NAME, *UNSUPPORTED_PRE_TOKENIZERS):
        yield f"tokenizer.ggml.pre is {pre!r}, which llama.cpp does not know"
    tokens = metadata.array("tokenizer.ggml.tokens", ValueType.STRING)
    if kind == "plamo2" and not set(BYTE_PIECES) <= set(tokens):
        yield "a plamo2 vocabulary needs a token for each byte"
    if model.embedding_rows not in (None, len(tokens)):
        yield f"there are {len(tokens):,} tokens, and the embedding has {model.embedding_rows:,} rows"
    for key, value in metadata.items():
        if key.endswith("_token_id") and isinstance(value.data, int) and value.data >= len(tokens):
            yield f"{key} is {value.data:,}, and the last token is {len(tokens) - 1:,}"
    is_phi = PHI3_NAME.search(metadata.scalar("general.name", str, ""))
    if is_phi and (absent := sorted(set(PHI3_REQUIRED) - set(tokens))):
        yield f"general.name makes llama.cpp expect Phi-3's tokens, and it lacks {listing(absent)}"


def _unchecked_keys(before: Model, after: Model) -> Iterator[str]:
    """Changes that each architecture's loader checks in its own way."""
    old, new, prefix = before.metadata, after.metadata, f"{after.architecture}."
    if old[_ARCHITECTURE] != new[_ARCHITECTURE]:
        yield _ARCHITECTURE
        return
    for key in standard_keys(after.architecture):
        name = key.removeprefix(prefix)
        if name == key or (name == "vocab_size" and "tokenizer.ggml.tokens" in new):
            continue
        if key in old and key not in new:
            is_safe = bool(_FREE_TO_REMOVE.fullmatch(name))
        elif key in new and (key not in old or old[key].plain() != new[key].plain()):
            is_safe = bool(_FREE_TO_SET.fullmatch(name)) or _tensors_demand(key, before, after)
        else:
            continue
        if not is_safe:
            yield key


def _tensors_demand(key: str, before: Model, after: Model) -> bool:
    """Whether the tensors agree with the key's new value, and would not with its old one."""
    undone = Metadata((name, value) for name, value in after.metadata.items() if name != key)
    if key in before.metadata:
        undone[key] = before.metadata[key]
    is_sound = bool(after.tensors and known_family(after)) and not _tensor_problems(after)
    return is_sound and bool(_tensor_problems(replace(after, metadata=undone)))
