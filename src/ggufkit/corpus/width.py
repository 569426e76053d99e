"""How wide a text is: how well its token frequencies cover those of the shipped text."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from ggufkit.corpus.stream import TokenStream
from ggufkit.corpus.texts import shipped_text
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_CHUNK_SIZE = 512
_REFERENCE_TOKENS, _SAMPLE_TOKENS = 128 * _CHUNK_SIZE, 64 * _CHUNK_SIZE


def width_of(chunks: Sequence[Sequence[int]], tokenizer: Tokenizer) -> float:
    """Their Bhattacharyya coefficient with the start of the shipped text, over that of more shipped text.

    The coefficient grows with the amount of text, so both get the same number of tokens.
    """
    added = {*tokenizer.prefix_ids(), *tokenizer.suffix_ids()}  # their share depends only on the chunk size
    count = min(len(chunks), math.ceil(len(chunks) * _SAMPLE_TOKENS / max(1, sum(map(len, chunks)))))
    spread = (chunks[number * len(chunks) // count] for number in range(count))
    sample = [token for token in chain.from_iterable(spread) if token not in added][:_SAMPLE_TOKENS]
    stream = TokenStream(shipped_text(), tokenizer, parse_special=False)
    shipped = (token for token in chain.from_iterable(stream.chunks(_CHUNK_SIZE)) if token not in added)
    reference = Counter(islice(shipped, _REFERENCE_TOKENS))
    usual = _coefficient(islice(shipped, len(sample)), reference)
    return _coefficient(sample, reference) / usual if usual else 0.0


def _coefficient(tokens: Iterable[int], reference: Counter[int]) -> float:
    counts = Counter(tokens)
    overlap = sum(math.sqrt(count * reference[token]) for token, count in counts.items())
    return overlap and overlap / math.sqrt(counts.total() * reference.total())
