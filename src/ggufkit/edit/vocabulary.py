"""Putting another vocabulary into a model, and naming its special tokens."""

from ggufkit.format.metadata import Metadata, ValueType, u32
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.llama_cpp.pairs import PAIR_KEYS
from ggufkit.vocab.llama_cpp.special_tokens import FIM_TOKENS, token_id_key

_TOKENS = "tokenizer.ggml.tokens"
_TEMPLATES = "tokenizer.chat_template"
_SEGMENT_COUNT = "tokenizer.ggml.token_type_count"  # describes a tensor, despite its name
_ROLES = ("bos", "eos", "eot", "eom", "unk", "sep", "pad", "mask", *FIM_TOKENS)


def with_vocabulary(model: Model, source: Metadata, reporter: Reporter) -> Model:
    """The model with the `tokenizer.*` keys of `source` in place of its own."""
    tokens, rows = source.array(_TOKENS, ValueType.STRING), model.embedding_rows
    if rows is not None and rows != len(tokens):
        raise GgufkitError(
            f"The new vocabulary has {len(tokens):,} tokens, and the model's embedding {rows:,} rows."
        )
    if (old := model.metadata.get(_TOKENS)) and old.item_type is ValueType.STRING:
        same = sum(before == after for before, after in zip(old.data, tokens, strict=False))
        if same < min(len(old.data), len(tokens)) / 2:
            reporter.warn(
                f"Only {same:,} of {len(tokens):,} tokens keep their id. "
                "Unless the old vocabulary was another model's, the new one is, "
                "and the result will write nonsense."
            )
    kept = (_SEGMENT_COUNT,) if _TEMPLATES in source else (_SEGMENT_COUNT, _TEMPLATES)
    if _TEMPLATES in model.metadata and _TEMPLATES not in source:
        reporter.note("The new vocabulary has no chat template, so the file's own is kept.")
    metadata = Metadata(
        (key, value)
        for key, value in model.metadata.items()
        if not key.startswith("tokenizer.") or key.startswith(kept)
    )
    metadata |= source
    if model.purpose == "reranker":  # how its query and document are joined
        metadata |= {key: model.metadata[key] for key in PAIR_KEYS if key in model.metadata}
    if (size_key := f"{model.architecture}.vocab_size") in metadata:
        metadata[size_key] = u32(len(tokens))
    return Model(metadata, model.tensors, model.files)


def special_token_key(role: str) -> str:
    role = role.strip().lower()
    if role not in (*_ROLES, "unknown", "seperator", "padding"):
        raise UsageError(f"No special token is named {role!r}.", f"Choose from {', '.join(_ROLES)}.")
    return token_id_key(role)


def token_id(metadata: Metadata, token: str | int) -> int:
    if isinstance(token, int):
        return token
    tokens = metadata.array("tokenizer.ggml.tokens", ValueType.STRING)
    if (found := next((n for n, text in enumerate(tokens) if text == token), None)) is None:
        raise GgufkitError(
            f"The vocabulary has no token {token!r}.",
            "`gguf tokenize` shows how the file reads that text. For an id, use --special-token-id.",
        )
    return found
