"""Text as chunks of token ids, cut as llama-imatrix cuts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.corpus import shipped
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_text
from ggufkit.runtime.units import plural
from ggufkit.vocab.tokenizer import Tokenizer

SHIPPED_TOKENS = 32 * 512  # how much of the shipped text is used unless asked otherwise
_FEW_TOKENS = 1024  # llama-imatrix refuses less than this at its default chunk size


@dataclass(frozen=True)
class Text:
    name: str  # without folders: it is recorded in files that get published
    content: str


def read_texts(paths: Sequence[Path], reporter: Reporter, encoding: str | None) -> list[Text]:
    """The given files, or the shipped text if there are none."""
    texts = []
    for path in paths:
        content = read_text(path, reporter, encoding).removesuffix("\n")
        if not content.strip():
            raise GgufkitError(
                f"The calibration text {path} is empty.", "Leave out -f to use the shipped text."
            )
        texts.append(Text(path.name, content))
    return texts or [Text(shipped.NAME, shipped.calibration_text())]


def cut_chunks(
    texts: Sequence[Text],
    tokenizer: Tokenizer,
    reporter: Reporter,
    *,
    size: int,
    first: int = 0,
    limit: int | None = None,
    parse_special: bool = False,
) -> list[list[int]]:
    """Whole chunks of `size` tokens. Several texts take turns, so that a limit draws on all of them."""
    streams = [
        tokenizer.encode(text.content, add_special=True, parse_special=parse_special) for text in texts
    ]
    # A text shorter than one chunk is used as it is, rather than dropped.
    starts = sorted(
        (at, index) for index, ids in enumerate(streams) for at in range(0, max(len(ids) - size, 0) + 1, size)
    )
    chunks = [streams[index][at : at + size] for at, index in starts if streams[index]]
    if first >= len(chunks):
        raise GgufkitError(
            f"The text has only {plural(len(chunks), 'chunk')} of {size} tokens, so there is no chunk {first}."
        )
    chunks = chunks[first:]
    if limit is not None and limit > len(chunks):
        reporter.note(f"The text has only {plural(len(chunks), 'chunk')} to use, not {limit:,}.")
    if (tokens := sum(map(len, chunks))) < _FEW_TOKENS:
        reporter.warn(
            f"The text gives only {plural(tokens, 'token')}, which is too few for a dependable matrix. Use more text."
        )
    if tokenizer.adds_bos and tokenizer.bos_id is not None:
        for chunk in chunks:
            chunk[0] = tokenizer.bos_id
    return chunks[:limit]
