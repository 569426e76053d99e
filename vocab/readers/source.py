"""A checkpoint's own tokenizer, the source of a conversion, whichever file it is in."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import cached_property, lru_cache
from pathlib import Path

from tokenizers import AddedToken

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.limits import TOKENS
from ggufkit.vocab.options import VocabType
from ggufkit.vocab.pieces import SPACE


class Source(ABC):
    path: Path
    vocab_type: VocabType
    pieces: dict[int, str]  # the model's own tokens by id, as opposed to the added ones
    added: dict[int, AddedToken]  # cut out of a text before the rest is tokenized
    named_ids: dict[str, int]  # of "unk", "bos" and so on, as far as the file itself says
    prefix_ids: list[int]  # put before every text: BOS
    suffix_ids: list[int]  # put after it: EOS or SEP
    dropped_prefix_ids: tuple[int, ...] = ()
    dropped_suffix_ids: tuple[int, ...] = ()
    space_prefix_varies = False  # only some of the texts between special tokens gain a space

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids that llama.cpp should give: special tokens are matched in the text, and added around it."""

    def chat_ids(self, text: str) -> list[int]:
        """With nothing added around the text, as a rendered chat is tokenized."""
        ids = self.encode(text)
        return ids[len(self.prefix_ids) : len(ids) - len(self.suffix_ids)]

    @abstractmethod
    def drop_space_prefix(self) -> None:
        """Put no space before any text, as llama.cpp does without `add_space_prefix`."""

    def drop_eos(self) -> None:
        """Add nothing after a text. Training wants EOS there, but a model cannot continue such a prompt."""
        self.dropped_suffix_ids, self.suffix_ids = (*self.dropped_suffix_ids, *self.suffix_ids), []

    def drop_prefix(self) -> None:
        """Add nothing before a text."""
        self.dropped_prefix_ids, self.prefix_ids = (*self.dropped_prefix_ids, *self.prefix_ids), []

    def decode_piece(self, piece: str) -> str:
        return piece.replace(SPACE, " ")

    def flagged(self, flag: str) -> list[str]:
        """The added tokens that have a flag, such as "lstrip"."""
        return [token.content for token in self.added.values() if getattr(token, flag)]

    @cached_property
    def tokens(self) -> dict[int, str]:
        return self.pieces | {n: token.content for n, token in self.added.items()}

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: n for n, text in self.pieces.items()} | {t.content: n for n, t in self.added.items()}

    @cached_property
    def size(self) -> int:
        size = max(self.tokens, default=-1) + 1
        if not 0 < size <= TOKENS:
            raise GgufkitError(f"The tokenizer in {self.path} has {size:,} token ids, which no model has.")
        return size


def split_at_tokens(
    text: str, tokens: Iterable[str], lstrip: Container[str] = (), rstrip: Container[str] = ()
) -> list[str]:
    """Plain text and tokens in turn. As in transformers, the leftmost token wins, and then the longest."""
    parts = _pattern(*tokens).split(text)
    for index in range(1, len(parts), 2):
        if parts[index] in lstrip:
            parts[index - 1] = parts[index - 1].rstrip()
        if parts[index] in rstrip:
            parts[index + 1] = parts[index + 1].lstrip()
    return parts


@lru_cache(maxsize=16)
def _pattern(*tokens: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
