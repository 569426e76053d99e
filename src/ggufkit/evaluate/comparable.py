"""Whether a file can be scored against a reference, as far as their headers tell."""

from collections.abc import Sequence

from gguf import TokenType

from ggufkit.corpus.chunks import longest_chunk
from ggufkit.families import all_families, known_family
from ggufkit.families.layers.classifier import SCORE
from ggufkit.format.metadata import ValueType
from ggufkit.format.model import Model, can_decode
from ggufkit.runtime.errors import GgufkitError, problems_error

_TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_HINT = "Give the model that the file was made from as --reference."


def require_scorable(model: Model, name: str) -> None:
    if model.purpose == "draft":
        raise GgufkitError(
            f"{name} is a draft, which runs only on the hidden states of its text model.",
            "`gguf verify FILE --source MODEL` compares its drafts with the source's.",
        )
    if not (family := known_family(model)):
        supported = sorted({family.architecture for family in all_families()})
        raise GgufkitError(
            f"There is no forward pass for {name}, whose architecture is {model.architecture}.",
            f"Supported: {', '.join(supported)}.\nFor others, use llama-perplexity --kl-divergence.",
        )
    if _TOKENS not in model.metadata:
        raise GgufkitError(f"{name} has no vocabulary.", "`gguf edit --vocab-from` adds one.")
    try:
        problems = family.tensor_problems(model)
    except GgufkitError as error:  # among several files, it must say which
        problems = [error.message]
    if problems:
        raise problems_error(f"{name} is not a whole {family.architecture} model", problems)
    if model.purpose == "reranker" and SCORE not in model.tensors:
        raise GgufkitError(f"{name} is marked as a reranker, and has no {SCORE} to score with.")
    types = {tensor.type for tensor in model.tensors.values()}
    if unreadable := sorted(kind.name for kind in types if not can_decode(kind)):
        raise GgufkitError(f"{name} has {', '.join(unreadable)} tensors, which cannot be decoded.")


def require_positions(model: Model, name: str, tokens: int) -> None:
    if "position_embd.weight" in model.tensors and (longest := longest_chunk(model)) < tokens:
        raise GgufkitError(
            f"{name} has only {longest:,} positions, and a chunk has {tokens:,}.", f"Pass -c {longest}."
        )


def shared_vocabulary(reference: Model, files: Sequence[tuple[str, Model]]) -> int:
    """How many tokens all the models have. Beyond those, there may be only padding."""
    expected = _tokens(reference)
    shared = len(expected)
    for name, model in files:
        if model.purpose != reference.purpose:
            kinds = f"{model.purpose} and {reference.purpose}"
            raise GgufkitError(f"{name} and the reference are different kinds of model: {kinds}.", _HINT)
        if how := _difference(expected, tokens := _tokens(model)):
            raise GgufkitError(f"{name} has another vocabulary than the reference: {how}.", _HINT)
        shared = min(shared, len(tokens))
    return shared


def _tokens(model: Model) -> list[str | None]:
    """None for padding, which converters name, add and trim as they like."""
    tokens: list[str | None] = list(model.metadata.array(_TOKENS, ValueType.STRING))
    types = model.metadata[_TYPES].plain() if _TYPES in model.metadata else []
    if not isinstance(types, list) or len(types) != len(tokens):
        return tokens
    return [None if kind == TokenType.UNUSED else token for token, kind in zip(tokens, types, strict=True)]


def _difference(expected: Sequence[str | None], tokens: Sequence[str | None]) -> str | None:
    shared = min(len(expected), len(tokens))
    if any(expected[shared:]) or any(tokens[shared:]):
        return f"it has {len(tokens):,} tokens, and the reference {len(expected):,}"
    for index, (wanted, found) in enumerate(zip(expected, tokens, strict=False)):
        # Converters write the space of an added token in either way.
        if wanted and found and wanted.replace("▁", " ") != found.replace("▁", " "):
            return f"its token {index} is {found!r}, and the reference's is {wanted!r}"
    return None
