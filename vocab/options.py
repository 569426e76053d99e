"""The vocabulary options. This module is light enough for the command line to import."""

from dataclasses import dataclass
from typing import Literal

from ggufkit.runtime.errors import UsageError

VocabType = Literal["spm", "bpe", "unigram", "wordpiece"]

# Each type's `tokenizer.ggml.model`.
GGUF_MODELS: dict[VocabType, str] = {"spm": "llama", "bpe": "gpt2", "unigram": "t5", "wordpiece": "bert"}
TYPE_NAMES: dict[VocabType, str] = {
    "spm": "SentencePiece BPE",
    "bpe": "byte-level BPE",
    "unigram": "Unigram",
    "wordpiece": "WordPiece",
}
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "tiktoken.model"),
    *("vocab.json", "merges.txt", "vocab.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
# The legacy converter's `hfft` asks for tokenizer.json, which detection prefers anyway.
_SPELLINGS: dict[str, VocabType | None] = {"auto": None, "hfft": None} | {
    spelling: kind for kind, model in GGUF_MODELS.items() for spelling in (kind, model)
}


@dataclass(frozen=True)
class VocabOptions:
    """The flags --vocab-type, --pre and --allow-tokenizer-mismatch."""

    vocab_type: str | None = None
    pre: str | None = None
    allow_mismatch: bool = False

    def __post_init__(self) -> None:
        if unknown := [name for name in self._names() if name not in _SPELLINGS]:
            raise UsageError(
                f"There is no vocabulary type named {unknown[0]!r}.",
                f"--vocab-type takes {', '.join(GGUF_MODELS)}.",
            )

    @property
    def kind(self) -> VocabType | None:
        """None leaves it to detection, as does the legacy converter's list of types to try."""
        kinds = {_SPELLINGS[name] for name in self._names()}
        return kinds.pop() if len(kinds) == 1 else None

    def _names(self) -> list[str]:
        return [name.strip() for name in self.vocab_type.lower().split(",")] if self.vocab_type else []
