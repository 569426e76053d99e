"""Text as a reranker's input: queries, each with documents that answer it more or less well."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from ggufkit.corpus.chunks import FEW_TOKENS, longest_chunk, report_shortage, round_robin
from ggufkit.corpus.samples import Conversation, plain_text
from ggufkit.corpus.texts import Text
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.vocab.llama_cpp.pairs import encode_pair
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

# Passages have these shares of the chunk size in turn, since documents differ in length.
_SHARES = (1 / 4, 1 / 8, 1 / 2, 1 / 4, 1 / 8, 1)
PAIRS_PER_CHUNK = 3  # about so many hold a whole chunk's tokens
RANKED_DOCUMENTS = 5  # of each query, in evaluation
_CHARACTERS_PER_TOKEN = 4
_QUERY_WORDS, _QUERY_CHARACTERS = (4, 12), 80
_SPARE = 1  # another file's keys may add a separator


@dataclass(frozen=True)
class Pair:
    query: str
    document: str
    ids: tuple[int, ...] = ()


def cut_pairs(
    texts: Sequence[Text],
    model: Model,
    reporter: Reporter,
    *,
    size: int,
    first: int = 0,
    limit: int | None = None,
    for_evaluation: bool = False,
    few_tokens: int = FEW_TOKENS,
) -> list[list[Pair]]:
    """The pairs of each query. `first` and `limit` count queries in evaluation, and else single pairs."""
    tokenizer, documents = Tokenizer(model.metadata), RANKED_DOCUMENTS if for_evaluation else 2
    sources = [_queries(text, tokenizer, size, longest_chunk(model), documents) for text in texts]
    if not for_evaluation:
        sources = [([pair] for pairs in source for pair in pairs) for source in sources]
    taken = list(islice(round_robin(sources), first, None if limit is None else first + limit))
    if not taken:
        raise GgufkitError(f"The text is too short to have a chunk {first}.")
    queries = [pairs for _, pairs in taken]
    tokens = sum(len(pair.ids) for pairs in queries for pair in pairs)
    if len(queries) == limit:  # the text may be longer, and a limit is the user's choice
        tokens = max(tokens, few_tokens)
    report_shortage(texts, {index for index, _ in taken}, tokens, few_tokens, for_evaluation, reporter)
    return queries


def _queries(
    text: Text, tokenizer: Tokenizer, size: int, context: int, documents: int
) -> Iterator[list[Pair]]:
    """Every second passage's query, with that passage and the next ones as its `documents`.

    The texts of a pair have at most `size` tokens. Special tokens and a prompt come on top of that.
    """
    frame = len(encode_pair(tokenizer, "", ""))
    if (longest := min(frame + size, context - _SPARE)) < frame + 2:
        if size < 2:
            raise UsageError("A chunk needs a token for the query and one for the document.")
        raise GgufkitError(f"The model's context of {context:,} tokens has no room beside its prompt.")
    passages = _passages(text, longest - frame)
    window = list(islice(passages, documents))
    while window:
        pairs = [Pair(window[0].query, passage.document) for passage in window]
        yield [_fitted(pair, tokenizer, longest) for pair in pairs]
        if len(window := window[2:] + list(islice(passages, 2))) < documents:
            return


def _passages(text: Text, tokens: int) -> Iterator[Pair]:
    """A record's prompt is the query for its completion. For plain text, a few of its own words are."""
    lengths = cycle(max(1, int(share * tokens * _CHARACTERS_PER_TOKEN)) for share in _SHARES)
    patterns = (re.compile(rf"\S.{{0,{n}}}(?!\S)|\S.{{0,{n}}}", re.S) for n in lengths)
    chance = random.Random(0)
    for sample in text.samples:
        if isinstance(sample, Conversation):
            last = {message["role"]: message["content"] for message in sample.messages}
            if last.get("user") and last.get("assistant"):
                yield Pair(last["user"], last["assistant"])
                continue
        whole, start = plain_text(sample), 0
        while found := next(patterns).search(whole, start):
            start, words = found.end(), found[0].split()
            count = max(1, min(chance.randint(*_QUERY_WORDS), len(words) // 2))
            first = chance.randint(0, len(words) - count)
            yield Pair(" ".join(words[first : first + count])[:_QUERY_CHARACTERS], found[0].rstrip())


def _fitted(pair: Pair, tokenizer: Tokenizer, longest: int) -> Pair:
    """The longer text is cut first, as transformers does."""
    most = 4 * _CHARACTERS_PER_TOKEN * longest
    while True:
        query, document = pair.query[:most].rstrip(), pair.document[:most].rstrip()
        if (excess := len(ids := encode_pair(tokenizer, query, document)) - longest) <= 0:
            return Pair(query, document, tuple(ids))
        most = max(len(query), len(document))
        most -= min(max(1, excess * (len(query) + len(document)) // len(ids)), (most + 1) // 2)
