"""Text as chunks of token ids, cut as llama-imatrix cuts it, and framed for models with an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.corpus import shipped
from ggufkit.format.model import Model
from ggufkit.forward.graph import encoder_length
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


@dataclass(frozen=True)
class Frame:
    """The tokens that a model with an encoder always sees around a text.

    With a `decoder_start`, the first half of a chunk is the encoder's, and the decoder continues the text.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    decoder_start: int | None = None

    def __len__(self) -> int:
        return len(self.before) + len(self.after) + (self.decoder_start is not None)

    def around(self, chunk: Sequence[int]) -> list[int]:
        """The frame takes the place of tokens at the chunk's ends, as BOS does in llama-imatrix."""
        ids = chunk[len(self.before) :][: len(chunk) - len(self)]
        if self.decoder_start is None:
            return [*self.before, *ids, *self.after]
        cut = max(encoder_length(len(ids) + len(self)) - len(self.before) - len(self.after), 0)
        return [*self.before, *ids[:cut], *self.after, self.decoder_start, *ids[cut:]]


def frame_of(model: Model, tokenizer: Tokenizer) -> Frame | None:
    """None for a decoder, which reads a text from wherever it is cut."""
    if model.purpose == "decoder":
        return None
    added = tuple(tokenizer.encode(""))
    before, after = added[: tokenizer.adds_bos], added[tokenizer.adds_bos :]
    if model.purpose == "embedding":
        return Frame(before, after)
    return Frame(before, after, model.layer_setting("decoder_start_token_id", tokenizer.bos_id or 0))


def longest_chunk(model: Model) -> int:
    """The tokens that fit the model's context. An encoder and its decoder each have one."""
    return model.layer_setting("context_length") * (2 if model.purpose == "encoder-decoder" else 1)


def read_texts(
    paths: Sequence[Path], reporter: Reporter, encoding: str | None, *, for_evaluation: bool = False
) -> list[Text]:
    """The given files, or the shipped text if there are none."""
    texts = []
    for path in paths:
        content = read_text(path, reporter, encoding).removesuffix("\n")
        if not content.strip():
            raise GgufkitError(
                f"The {'evaluation' if for_evaluation else 'calibration'} text {path} is empty.",
                "Leave out -f to use the shipped text.",
            )
        texts.append(Text(path.name, content))
    if for_evaluation:
        return texts or [Text(shipped.EVALUATION_NAME, shipped.evaluation_text())]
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
    frame: Frame | None = None,
    for_evaluation: bool = False,
) -> list[list[int]]:
    """Whole chunks of `size` tokens, frame included. Texts take turns, so that a limit draws on each."""
    if size <= len(frame or ()):
        raise GgufkitError(
            f"Chunks of {size} tokens leave no room for text beside this model's special tokens.", usage=True
        )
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
            f"The text has only {plural(len(chunks), 'chunk')} of {size} tokens, "
            f"so there is no chunk {first}."
        )
    chunks = chunks[first:]
    if limit is not None and limit > len(chunks):
        reporter.note(f"The text has only {plural(len(chunks), 'chunk')} to use, not {limit:,}.")
    if (tokens := sum(map(len, chunks))) < _FEW_TOKENS:
        reporter.warn(
            f"The text gives only {plural(tokens, 'token')}, which is too few for a dependable "
            f"{'measurement' if for_evaluation else 'matrix'}. Use more text."
        )
    if frame is not None:
        return [frame.around(chunk) for chunk in chunks[:limit]]
    if tokenizer.adds_bos and tokenizer.bos_id is not None:
        for chunk in chunks:
            chunk[0] = tokenizer.bos_id
    return chunks[:limit]
