"""Calibration, as both `compute_imatrix` and `quantize_model` run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.api.opening import StrPath
from ggufkit.format.model import Model
from ggufkit.imatrix.files import DEFAULT_CHUNK_SIZE
from ggufkit.imatrix.matching import fingerprint
from ggufkit.imatrix.matrix import Imatrix
from ggufkit.runtime.errors import GgufkitError, problems_error
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_duration, plural

if TYPE_CHECKING:
    from ggufkit.forward.graph import Graph
    from ggufkit.forward.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Which text to calibrate on. Without `files`, it is the first 16,384 tokens of the shipped text.

    A file is plain text, or conversations in JSON Lines. `chunks` limits the chunks used, and -1 means
    all. `parse_special` reads the text of special tokens as those tokens. `encoding` names the files'
    encoding, which is otherwise detected.
    """

    files: Sequence[StrPath] = ()
    chunks: int | None = None
    from_chunk: int = 0
    chunk_size: int = DEFAULT_CHUNK_SIZE
    parse_special: bool = False
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.files, str):
            raise GgufkitError("Calibration's `files` is a list of paths, not one string.", usage=True)
        if self.chunks is not None and self.chunks < 1 and self.chunks != -1:
            raise GgufkitError(f"--chunks must be at least 1, or -1 for all, not {self.chunks}.", usage=True)
        if self.from_chunk < 0:
            raise GgufkitError(f"--from-chunk cannot be {self.from_chunk}.", usage=True)
        if self.chunk_size < 2:
            raise GgufkitError(
                f"The chunk size must be at least 2 tokens, not {self.chunk_size}.", usage=True
            )


@dataclass(frozen=True)
class Prepared:
    """A model and a text, ready to run. `description` reads "32 chunks of 512 tokens from notes.txt"."""

    settings: "Settings"
    graph: "Graph"
    chunks: list[list[int]]
    chunk_size: int
    datasets: tuple[str, ...]
    description: str


class CalibrationRun:
    """Reads the text at once, so that a bad file is found before a model is downloaded.

    `for_evaluation` makes the default all of the shipped evaluation text, which calibration never sees.
    """

    def __init__(
        self, options: Calibration, threads: int, reporter: Reporter, *, for_evaluation: bool = False
    ) -> None:
        from ggufkit.corpus.texts import read_texts

        self._options = options
        self._threads = threads
        self._reporter = reporter
        self._for_evaluation = for_evaluation
        paths = [Path(file).expanduser() for file in options.files]
        self._texts = read_texts(paths, reporter, options.encoding, for_evaluation=for_evaluation)

    def prepare(self, model: Model, *, whole_shipped_text: bool = False) -> Prepared:
        """`whole_shipped_text` lifts the default limit, but not one that the options give."""
        from ggufkit.families import family_of_model

        family = family_of_model(model)
        if problems := family.tensor_problems(model):
            raise problems_error(f"The model is not a whole {family.architecture} model", problems)
        size = self._chunk_size(model)
        settings = family.settings(model)
        chunks = self._cut(model, size, whole_shipped_text or self._for_evaluation)
        datasets = tuple(text.name for text in self._texts)
        shipped = "the shipped evaluation text" if self._for_evaluation else "the shipped text"
        description = (
            f"{plural(len(chunks), 'chunk')} of {max(map(len, chunks)):,} tokens from "
            f"{', '.join(datasets) if self._options.files else shipped}"
        )
        return Prepared(settings, family.graph, chunks, size, datasets, description)

    def run(self, model: Model, *, process_output: bool = False, dry_run: bool = False) -> Imatrix:
        """A dry run says what the real one would take, and gives a matrix without entries."""
        prepared = self.prepare(model)

        from ggufkit.imatrix.collect import collect, estimate_seconds  # imports torch

        settings, chunks = prepared.settings, prepared.chunks
        self._reporter.note(
            f"Calibration on {prepared.description} is estimated to take "
            f"{human_duration(estimate_seconds(settings, chunks, self._threads))} "
            f"on {plural(self._threads, 'thread')}."
        )
        entries = (
            {}
            if dry_run
            else collect(settings, prepared.graph, chunks, self._threads, process_output, self._reporter)
        )
        return Imatrix(entries, prepared.datasets, len(chunks), prepared.chunk_size, fingerprint(model))

    def _chunk_size(self, model: Model) -> int:
        from ggufkit.corpus.chunks import longest_chunk

        size, longest = self._options.chunk_size, longest_chunk(model)
        if size <= longest:
            return size
        if "position_embd.weight" in model.tensors:
            self._reporter.note(f"Chunks are cut to {longest:,} tokens: the model has no positions beyond.")
            return longest
        self._reporter.warn(f"Chunks of {size:,} tokens exceed the model's context of {longest:,}.")
        return size

    def _cut(self, model: Model, size: int, whole_shipped_text: bool) -> list[list[int]]:
        from ggufkit.corpus.chunks import SHIPPED_TOKENS, cut_chunks, frame_of
        from ggufkit.corpus.template import template_of
        from ggufkit.vocab.tokenizer import load_tokenizer

        options, limit, tokenizer = self._options, self._options.chunks, load_tokenizer(model.metadata)
        if limit is None and not options.files and not whole_shipped_text:
            limit = max(1, SHIPPED_TOKENS // size)
        return cut_chunks(
            self._texts,
            tokenizer,
            self._reporter,
            size=size,
            first=options.from_chunk,
            limit=None if limit == -1 else limit,
            parse_special=options.parse_special,
            frame=frame_of(model, tokenizer),
            template=template_of(model.metadata, tokenizer, options.parse_special),
            for_evaluation=self._for_evaluation,
        )
