"""The text that a model is run on, for calibration and evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ggufkit.corpus.chunks import cut_chunks, longest_chunk
from ggufkit.corpus.image_samples import read_image_samples
from ggufkit.corpus.pairs import PAIRS_PER_CHUNK, Pair, cut_pairs
from ggufkit.corpus.texts import Text, read_texts
from ggufkit.engine.network import Network
from ggufkit.families import family_of_model
from ggufkit.format.model import Model
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.specs import Calibration
from ggufkit.runtime.errors import GgufkitError, problems_error
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural

if TYPE_CHECKING:
    from ggufkit.pipeline.upstream import Upstream

_FAST_TOKENS, _BEST_TOKENS = 32 * 512, 256 * 512  # of the shipped text, unless asked otherwise
_TOKENS_PER_EXPERT = 4096  # on average, because the rarest get a small share of that


@dataclass(frozen=True)
class Corpus:
    options: Calibration
    texts: Sequence[Text]
    for_evaluation: bool


@dataclass(frozen=True)
class CalibrationData:
    """A model and chunks of its token ids. `description` reads "32 chunks of 512 tokens from notes.txt"."""

    network: Network
    chunks: list[list[int]]
    chunk_size: int
    datasets: tuple[str, ...]
    description: str
    upstream: "Upstream | None" = None  # the part that gives the rows of their spans
    queries: Sequence[Sequence[Pair]] = ()  # what a reranker's chunks were made of, in evaluation
    draft: Network | None = None  # which an imatrix of this text covers too

    @property
    def empty_imatrix(self) -> Imatrix:
        """What an imatrix of this text will record of it."""
        return Imatrix({}, self.datasets, len(self.chunks), self.chunk_size)


def open_corpus(options: Calibration, reporter: Reporter, *, for_evaluation: bool = False) -> Corpus:
    """Reads the start of the text at once, so that a bad file is found before a model is downloaded.

    `for_evaluation` makes the default all of the shipped evaluation text, which calibration never sees.
    """
    limit = None if options.chunks == -1 else options.chunks
    texts = read_texts(
        options.files,
        options.strings,
        reporter,
        options.encoding,
        columns=options.columns,
        tokens=limit and (options.from_chunk + limit) * options.chunk_size,
        for_evaluation=for_evaluation,
    )
    read_image_samples(options.images, (), Reporter())
    return Corpus(options, texts, for_evaluation)


def tokenize_corpus(
    corpus: Corpus, model: Model, reporter: Reporter, *, best_effort: bool = False
) -> CalibrationData:
    """`best_effort` raises the default limit, but not one that the options give."""
    if model.purpose == "draft":
        raise GgufkitError(
            "This file is a draft, which runs only on the hidden states of its text model.",
            "Give the checkpoint, whose draft is calibrated with it.",
        )
    family = family_of_model(model)
    if problems := family.tensor_problems(model):
        raise problems_error(f"The model is not a whole {family.architecture} model", problems)
    size, network = _chunk_size(corpus.options.chunk_size, model, reporter), family.network(model)
    hparams, limit, is_shipped = network.hparams, corpus.options.chunks, corpus.texts[0].shipped
    if limit is None and is_shipped and not corpus.for_evaluation:
        sharing = hparams.experts // hparams.experts_used if hparams.experts else 1
        limit = max(
            1, max(_BEST_TOKENS if best_effort else _FAST_TOKENS, sharing * _TOKENS_PER_EXPERT) // size
        )
        limit *= PAIRS_PER_CHUNK if model.purpose == "reranker" else 1
    chunks, queries = _cut(corpus, model, size, None if limit == -1 else limit, reporter)
    if corpus.options.chunks and corpus.options.chunks > len(chunks) and not queries:
        reporter.note(f"The text has only {plural(len(chunks), 'chunk')} to use, not {limit:,}.")
    if hparams.experts and not corpus.for_evaluation:
        each = plural(sum(map(len, chunks)) * hparams.experts_used // hparams.experts, "token")
        reporter.note(f"Each of a layer's {hparams.experts:,} experts will get {each} on average.")
    return_freed_memory()  # what a large tokenizer leaves, before torch is loaded on top of it
    datasets = tuple(text.name for text in corpus.texts)
    shipped = "the shipped evaluation text" if corpus.for_evaluation else "the shipped text"
    origin = shipped if is_shipped else ", ".join(datasets)
    count = f"{plural(len(chunks), 'pair')} of up to" if queries else f"{plural(len(chunks), 'chunk')} of"
    description = f"{count} {max(map(len, chunks)):,} tokens from {origin}"
    return CalibrationData(network, chunks, size, datasets, description, queries=queries)


def _cut(
    corpus: Corpus, model: Model, size: int, limit: int | None, reporter: Reporter
) -> tuple[list[list[int]], list[list[Pair]]]:
    texts, options, held_out = corpus.texts, corpus.options, corpus.for_evaluation
    first = options.from_chunk
    if model.purpose == "reranker":
        queries = cut_pairs(
            texts, model, reporter, size=size, first=first, limit=limit, for_evaluation=held_out
        )
        return [list(pair.ids) for pairs in queries for pair in pairs], queries
    special = options.parse_special
    return cut_chunks(
        texts,
        model,
        reporter,
        size=size,
        first=first,
        limit=limit,
        parse_special=special,
        for_evaluation=held_out,
    ), []


def _chunk_size(size: int, model: Model, reporter: Reporter) -> int:
    if size <= (longest := longest_chunk(model)):
        return size
    if "position_embd.weight" in model.tensors:
        reporter.note(f"Chunks are cut to {longest:,} tokens: the model has no positions beyond.")
        return longest
    reporter.warn(f"Chunks of {size:,} tokens exceed the model's context of {longest:,}.")
    return size
