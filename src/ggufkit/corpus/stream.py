"""A text's passages as one run of token ids."""

from itertools import groupby

from ggufkit.corpus.long_text import encode_long
from ggufkit.corpus.records import Conversation, plain
from ggufkit.corpus.template import ChatTemplate
from ggufkit.corpus.texts import Text
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.tokenizer import Tokenizer

_GAP = "\n\n"


def has_conversations(text: Text) -> bool:
    return any(isinstance(passage, Conversation) for passage in text.passages)


def plain_stream(
    text: Text, tokenizer: Tokenizer, reporter: Reporter, parse_special: bool, enough: int | None
) -> list[int]:
    if has_conversations(text) and not text.shipped:
        reporter.note(f"The model has no chat template, so {text.name} is read as plain transcripts.")
    frame, words = tokenizer.encode(""), _GAP.join(map(plain, text.passages))
    start, end = frame[: tokenizer.adds_bos], frame[tokenizer.adds_bos :]
    return start + encode_long(tokenizer, words, parse_special, enough) + end


def chat_stream(
    text: Text,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    reporter: Reporter,
    parse_special: bool,
    enough: int | None,
) -> list[int]:
    """Each conversation, and each run of plain passages, begins as a text does. Stops after `enough` ids."""
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []

    def encode(words: str) -> list[int]:
        return start + encode_long(tokenizer, words + _GAP, parse_special, enough)

    pieces = (
        piece
        for is_plain, run in groupby(text.passages, key=lambda passage: isinstance(passage, str))
        for piece in ([_GAP.join(map(plain, run))] if is_plain else run)
    )
    ids: list[int] = []
    refusals = []
    for piece in pieces:
        if enough is not None and len(ids) >= enough:
            break
        try:
            ids += encode(piece) if isinstance(piece, str) else template.encode(piece)
        except GgufkitError as error:
            if isinstance(piece, str):
                raise
            ids += encode(piece.transcript())
            refusals.append((piece.place, error.message))
    if refusals:
        place, cause = refusals[0]
        source = "the shipped text" if text.shipped else f"{text.name}, first at {place}"
        reporter.warn(
            f"Plain transcripts stand in for {plural(len(refusals), 'conversation')} of {source}. {cause}"
        )
    return ids
