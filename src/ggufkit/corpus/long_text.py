"""Tokenizing a text piece by piece. In one call, it would take over 100 bytes of memory for each byte."""

import re
from functools import partial

from ggufkit.vocab.tokenizer import Tokenizer

_PIECE = 1 << 17  # characters
_CONTEXT = 256  # characters on each side of a cut that can affect the tokens there
_WORD_END = re.compile(r"(?<=\S)\s")


def encode_long(tokenizer: Tokenizer, text: str, parse_special: bool, enough: int | None = None) -> list[int]:
    """The ids of the whole text without BOS or EOS, or at least the first `enough` of them."""
    encode = partial(tokenizer.encode, add_special=False, parse_special=parse_special)

    def before(cut: int) -> str:
        return text[max(cut - _CONTEXT, 0) : cut]

    def no_token_crosses(cut: int) -> bool:
        alone = encode(before(cut))
        return encode(before(cut) + text[cut : cut + _CONTEXT])[: len(alone)] == alone

    ids: list[int] = []
    start = 0
    while start < len(text) and (enough is None or len(ids) < enough):
        ends = (match.start() for match in _WORD_END.finditer(text, start + _PIECE))
        stop = next(filter(no_token_crosses, ends), len(text))
        # The context keeps a piece from being read as the start of a text.
        ids += encode(before(start) + text[start:stop])[len(encode(before(start))) :]
        start = stop
    return ids
