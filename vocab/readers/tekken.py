"""Mistral's tekken.json: ranked byte strings, as in tiktoken, with its pattern and special tokens."""

from pathlib import Path
from typing import Any

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.limits import TOKENS
from ggufkit.runtime.text import read_json_object
from ggufkit.vocab.llama_cpp.pre_tokenizers import byte_level_sequence
from ggufkit.vocab.readers.config import TokenizerConfig, whole_number
from ggufkit.vocab.readers.legacy import as_tokenizer_json
from ggufkit.vocab.readers.tiktoken import merges_of, piece_of
from ggufkit.vocab.readers.tokenizer_json import JsonSource

# Files from before the format listed its special tokens have these.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(path: Path, config: TokenizerConfig) -> JsonSource:
    document = read_json_object(path)
    try:
        special, pieces = _tokens(document)
        pre_tokenizer = byte_level_sequence((document["config"]["pattern"],))
    except Exception as error:  # the library raises plain Exceptions for a bad pattern
        cause = f"it has no field {error}" if isinstance(error, KeyError) else str(error)
        raise GgufkitError(f"{path} is not a Tekken tokenizer: {cause}.", "Fetch it again.") from error
    vocab = {text: token_id for token_id, text in enumerate([*special, *pieces])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges_of(pieces), "ignore_merges": True}
    bos = None if config.flag("add_bos_token") is False else "<s>"
    eos = "</s>" if config.flag("add_eos_token") else None
    source = as_tokenizer_json(path, config, special, bos, eos, model=model, pre_tokenizer=pre_tokenizer)
    source.named_ids |= {name: vocab[f"<{name}>"] for name in ("unk", "pad") if f"<{name}>" in special}
    return source


def _count(fields: dict[str, Any], name: str) -> int:
    if (number := whole_number(fields[name])) is None:
        raise ValueError(f"a {name} is {fields[name]!r}, and must be a whole number")
    return number


def _tokens(document: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The special tokens come first. The list of the others is longer than the model's vocabulary."""
    size = _count(document["config"], "default_vocab_size")
    reserved = _count(document["config"], "default_num_special_tokens")
    if not 0 <= reserved < size <= TOKENS:
        raise ValueError(f"it claims {size:,} tokens, of which {reserved:,} are special")
    listed = document.get("special_tokens") or ()
    named = {_count(entry, "rank"): str(entry["token_str"]) for entry in listed}
    named = named or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    entries = sorted(document["vocab"], key=lambda entry: _count(entry, "rank"))[: size - reserved]
    if len(entries) < size - reserved:
        raise ValueError(f"it lists {len(entries):,} of its {size - reserved:,} ordinary tokens")
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
    return special, [piece_of(entry["token_bytes"]) for entry in entries]
