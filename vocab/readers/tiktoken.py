"""tiktoken.model, as Kimi's models have it: a line for each token, with its bytes in base64 and its rank."""

import base64
from pathlib import Path

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.llama_cpp.pre_tokenizers import PRE_TOKENIZER_BY_NAME
from ggufkit.vocab.readers.config import TokenizerConfig, unicode_text
from ggufkit.vocab.readers.legacy import as_tokenizer_json
from ggufkit.vocab.readers.tokenizer_json import JsonSource

# Kimi's class holds the pattern, and reserves so many ids after the ranks for special tokens.
_KIMI_CLASS, _RESERVED = "tiktokentokenizer", 256
_AGAIN = "Fetch it again."
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SYMBOLS = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}


def piece_of(encoded: str) -> str:
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(_SYMBOLS)


def merges_of(pieces: list[str]) -> list[tuple[str, str]]:
    """tiktoken joins whichever neighbours spell the earliest token, so each split of a token is a merge."""
    known = set(pieces)
    return [
        (piece[:at], piece[at:])
        for piece in pieces
        for at in range(1, len(piece))
        if piece[:at] in known and piece[at:] in known
    ]


def _read_pieces(path: Path, reporter: Reporter) -> list[str]:
    ranked = []
    for number, line in enumerate(unicode_text(path, reporter).split("\n"), 1):
        try:
            if line.strip():
                encoded, rank = line.split()
                ranked.append((int(rank), piece_of(encoded)))
        except ValueError as error:
            problem = f"Line {number:,} of {path} is {line[:60]!r}, and not a token in base64 with its rank."
            raise GgufkitError(problem, _AGAIN) from error
    ranked.sort()
    pieces = list(dict.fromkeys(piece for _, piece in ranked))
    if not pieces or [rank for rank, _ in ranked] != list(range(len(pieces))):
        raise GgufkitError(f"{path} does not give one token for each rank from 0 on.", _AGAIN)
    return pieces


def read_tiktoken(
    path: Path, config: TokenizerConfig, asked_pre: str | None, reporter: Reporter
) -> JsonSource:
    name = "kimi-k2" if config.tokenizer_class == _KIMI_CLASS else asked_pre
    if not (pre := PRE_TOKENIZER_BY_NAME.get(name or "")):
        raise GgufkitError(
            f"{path} holds no pre-tokenizer, and its tokenizer_class is not Kimi's TikTokenTokenizer.",
            "Name the pre-tokenizer with --pre, or save the tokenizer as a tokenizer.json.",
        )
    pieces, added = _read_pieces(path, reporter), config.added_tokens()
    if added and min(added) > len(pieces):
        raise GgufkitError(
            f"{path} is cut short: it has {len(pieces):,} tokens, and the next is number {min(added):,}.",
            _AGAIN,
        )
    reserved = range(len(pieces), len(pieces) + _RESERVED)
    special = [added[n].content if n in added else f"<|reserved_token_{n}|>" for n in reserved]
    vocab = {text: token_id for token_id, text in enumerate([*pieces, *special])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges_of(pieces), "ignore_merges": True}
    return as_tokenizer_json(
        path, config, special, None, None, model=model, pre_tokenizer=pre.build_original()
    )
