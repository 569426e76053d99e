"""The text that a model is run on, for calibration and evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggufkit.corpus.chunks import FEW_TOKENS, cut_chunks, longest_chunk
from ggufkit.corpus.image_samples import read_image_samples
from ggufkit.corpus.pairs import PAIRS_PER_CHUNK, Pair, cut_pairs
from ggufkit.corpus.texts import Text, read_texts, shipped_text
from ggufkit.corpus.width import width_of
from ggufkit.engine.network import Network
from ggufkit.families import family_of_model
from ggufkit.format.model import Model
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.mixing import Amounts, choose_mix, interleaved
from ggufkit.pipeline.specs import Calibration
from ggufkit.runtime.errors import GgufkitError, problems_error
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ggufkit.pipeline.upstream import Upstream

# Of the shipped text, unless asked otherwise. benchmarks/amounts.py shows what more would give an imatrix.
_IMATRIX_TOKENS, _TARGET_TOKENS, _BEST_TOKENS = 20 * 512, 32 * 512, 256 * 512
_ENOUGH_FOR_BEST = 64 * 512  # tokens of a user's text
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
    mixed_in: frozenset[int] = frozenset()  # the places of shipped chunks among a user's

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
    corpus: Corpus, model: Model, reporter: Reporter, *, best_effort: bool = False, measures: bool = False
) -> CalibrationData:
    """`best_effort` raises the default limit, but not one that the options give.

    A run that `measures` fits its text closely, so the shipped text is mixed into a short or narrow one.
    """
    if model.purpose == "draft":
        raise GgufkitError(
            "This file is a draft, which runs only on the hidden states of its text model.",
            "Give the checkpoint, whose draft is calibrated with it.",
        )
    family = family_of_model(model)
    if problems := family.tensor_problems(model):
        raise problems_error(f"The model is not a whole {family.architecture} model", problems)
    size, network = _chunk_size(corpus.options.chunk_size, model, reporter), family.network(model)
    hparams, options = network.hparams, corpus.options
    is_shipped = any(text.shipped for text in corpus.texts)
    amounts = _amounts(network, size, options.chunks, best_effort, measures)
    by_default = is_shipped and options.chunks is None and not corpus.for_evaluation
    may_mix = measures and not (is_shipped or options.only_my_text)
    limit = amounts.default if by_default else amounts.limit
    chunks, queries = _cut(corpus, model, size, limit, reporter, few_tokens=0 if may_mix else FEW_TOKENS)
    datasets, mixed_in = tuple(text.name for text in corpus.texts), frozenset[int]()
    shipped = "the shipped evaluation text" if corpus.for_evaluation else "the shipped text"
    origin, unit = shipped if is_shipped else ", ".join(datasets), "pair" if _ranks(model) else "chunk"
    if may_mix and (
        mix := choose_mix(chunks, len(datasets), amounts, lambda: _width(model, chunks, queries))
    ):
        ours = Corpus(Calibration(), [shipped_text()], for_evaluation=False)
        added, _ = _cut(ours, model, size, mix.shipped, reporter)
        reporter.note(
            f"Your text is {mix.reason}, which would cost quality on other text. So {plural(mix.own, unit)} "
            f"of yours and {len(added):,} of the shipped text are used. --only-my-text turns that off."
        )
        chunks, mixed_in = interleaved(chunks[: mix.own], added)
        datasets, origin = (*datasets, ours.texts[0].name), " and ".join(filter(None, (origin, shipped)))
    if amounts.limit and 0 < len(chunks) < amounts.limit and not _ranks(model):
        reporter.note(f"The text has only {plural(len(chunks), 'chunk')} to use, not {amounts.limit:,}.")
    if hparams.experts and chunks and not corpus.for_evaluation:
        each = plural(sum(map(len, chunks)) * hparams.experts_used // hparams.experts, "token")
        reporter.note(f"Each of a layer's {hparams.experts:,} experts will get {each} on average.")
    return_freed_memory()  # what a large tokenizer leaves, before torch is loaded on top of it
    count = f"{plural(len(chunks), unit)} of{' up to' if _ranks(model) else ''}"
    description = f"{count} {max(map(len, chunks), default=0):,} tokens from {origin}"
    queries = queries if corpus.for_evaluation else []
    return CalibrationData(network, chunks, size, datasets, description, queries=queries, mixed_in=mixed_in)


def _amounts(network: Network, size: int, chunks: int | None, best_effort: bool, measures: bool) -> Amounts:
    hparams, parts = network.hparams, PAIRS_PER_CHUNK if _ranks(network.model) else 1
    fast = _TARGET_TOKENS if measures else _IMATRIX_TOKENS
    enough, usual = (_ENOUGH_FOR_BEST, _BEST_TOKENS) if best_effort else (fast, fast)
    sharing = hparams.experts // hparams.experts_used if hparams.experts else 1
    default = parts * max(1, max(usual, sharing * _TOKENS_PER_EXPERT) // size)
    return Amounts(enough, size / parts, default, None if chunks == -1 else chunks)


def _ranks(model: Model) -> bool:
    return model.purpose == "reranker"


def _width(model: Model, chunks: list[list[int]], queries: list[list[Pair]]) -> float:
    """A reranker's prompt is in every pair, and would make any two texts look alike."""
    tokenizer = Tokenizer(model.metadata)
    texts = [tokenizer.encode(f"{pair.query}\n{pair.document}") for pairs in queries for pair in pairs]
    return width_of(texts or chunks, tokenizer)


def _cut(
    corpus: Corpus,
    model: Model,
    size: int,
    limit: int | None,
    reporter: Reporter,
    few_tokens: int = FEW_TOKENS,
) -> tuple[list[list[int]], list[list[Pair]]]:
    if not corpus.texts:  # every record is used with its images
        return [], []
    shared: dict[str, Any] = {"size": size, "first": corpus.options.from_chunk, "limit": limit}
    shared |= {"for_evaluation": corpus.for_evaluation, "few_tokens": few_tokens}
    if _ranks(model):
        queries = cut_pairs(corpus.texts, model, reporter, **shared)
        return [list(pair.ids) for pairs in queries for pair in pairs], queries
    return cut_chunks(corpus.texts, model, reporter, parse_special=corpus.options.parse_special, **shared), []


def _chunk_size(size: int, model: Model, reporter: Reporter) -> int:
    if size <= (longest := longest_chunk(model)):
        return size
    if "position_embd.weight" in model.tensors:
        reporter.note(f"Chunks are cut to {longest:,} tokens: the model has no positions beyond.")
        return longest
    reporter.warn(f"Chunks of {size:,} tokens exceed the model's context of {longest:,}.")
    return size
