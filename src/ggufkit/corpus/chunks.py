"""Text as chunks of token ids, cut as llama-imatrix cuts it."""

from collections.abc import Container, Iterator, Sequence

from ggufkit.corpus.replay import Item
from ggufkit.corpus.stream import TokenStream
from ggufkit.corpus.texts import Text
from ggufkit.engine.graph import encoder_length
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

Ids = list[int]

FEW_TOKENS = 1024  # llama-imatrix refuses less than this at its default chunk size


def longest_chunk(model: Model) -> int:
    """The tokens that fit the model's context. An encoder and its decoder each have one."""
    return model.hparam("context_length") * (2 if model.purpose == "encoder-decoder" else 1)


def cut_chunks(
    texts: Sequence[Text],
    model: Model,
    reporter: Reporter,
    *,
    size: int,
    first: int = 0,
    limit: int | None = None,
    parse_special: bool = False,
    for_evaluation: bool = False,
    few_tokens: int = FEW_TOKENS,
) -> list[Ids]:
    """Whole chunks of `size` tokens, special ones included. Texts take turns, so a limit draws on each.

    Texts with fewer than `few_tokens` in all get a warning.
    """
    tokenizer = Tokenizer(model.metadata)
    # A decoder reads a text from wherever it is cut. An encoder always sees its end too.
    bos, decoder_start = tokenizer.prefix_ids(), []
    eos = [] if model.purpose == "decoder" else tokenizer.suffix_ids()
    if model.purpose == "encoder-decoder":
        decoder_start = [model.hparam("decoder_start_token_id", tokenizer.bos_id or 0)]
    if size <= len(bos + eos + decoder_start):
        raise UsageError(
            f"Chunks of {size} tokens leave no room for text beside this model's special tokens."
        )
    streams = [TokenStream(text, tokenizer, parse_special) for text in texts]
    chunks: list[Ids] = []
    used, count, tokens = set(), 0, 0
    for count, (index, chunk) in enumerate(round_robin([stream.chunks(size) for stream in streams]), 1):
        if count <= first:
            continue
        tokens += len(chunk)
        if len(chunks) != limit:
            chunks.append(_with_special_tokens(chunk, bos, eos, decoder_start))
            used.add(index)
        if len(chunks) == limit and tokens >= few_tokens:
            break
    for stream in streams:
        stream.report(reporter)
    if not chunks:
        raise GgufkitError(
            f"The text has only {plural(count, 'chunk')} of {size} tokens, so there is no chunk {first}."
        )
    report_shortage(texts, used, tokens, few_tokens, for_evaluation, reporter)
    return chunks


def report_shortage(
    texts: Sequence[Text],
    used: Container[int],
    tokens: int,
    few: int,
    for_evaluation: bool,
    reporter: Reporter,
) -> None:
    """`used` has the indexes of the texts that gave a chunk."""
    if unused := [text.name for index, text in enumerate(texts) if index not in used]:
        reporter.warn(f"None of the chunks used comes from {listing(unused)}.")
    if tokens < few:
        reporter.warn(
            f"The text gives only {plural(tokens, 'token')}, which is too few for a dependable "
            f"{'measurement' if for_evaluation else 'imatrix'}. Use more text."
        )


def _with_special_tokens(chunk: Ids, bos: Ids, eos: Ids, decoder_start: Ids) -> Ids:
    """They take the place of tokens at the chunk's ends, as BOS does in llama-imatrix.

    With a `decoder_start`, the first half of the chunk is the encoder's, and the decoder continues the text.
    """
    added = len(bos + eos + decoder_start)
    ids = chunk[len(bos) :][: len(chunk) - added]
    cut = max(encoder_length(len(ids) + added) - len(bos + eos), 0) if decoder_start else len(ids)
    return bos + ids[:cut] + eos + decoder_start + ids[cut:]


def round_robin(sources: Sequence[Iterator[Item]]) -> Iterator[tuple[int, Item]]:
    """An item from each in turn, with the index of its source."""
    active = dict(enumerate(sources))
    while active:
        for index, source in list(active.items()):
            if item := next(source, None):
                yield index, item
            else:
                del active[index]
