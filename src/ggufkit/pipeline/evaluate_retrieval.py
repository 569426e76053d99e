"""Measuring embedding models and rerankers against the model that they were made from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggufkit.corpus.pairs import Pair
from ggufkit.engine.batch import Chunks
from ggufkit.engine.footprint import forward_footprint
from ggufkit.engine.timing import forward_seconds
from ggufkit.evaluate import retrieval
from ggufkit.evaluate.logits import Doubles
from ggufkit.families import network_of
from ggufkit.families.bert import document_type, with_segments
from ggufkit.format.model import Model
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.results import FileScore
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.pipeline.working_data import temporary_data
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.llama_cpp.pairs import encode_pair
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

Files = Sequence[tuple[str, Model, FileScore]]  # each with its name, and its size but no figures yet
_REFERENCE = "the reference"


def score_embeddings(
    files: Files, data: CalibrationData, scheduler: Scheduler, reporter: Reporter
) -> list[FileScore]:
    original, schedule, scores = data.network.model, _schedule(files, data, scheduler), []
    with temporary_data(schedule, reporter) as store:
        place = data.chunks, schedule.machine, store, reporter
        wanted = _finite(retrieval.pooled_outputs(original, _REFERENCE, *place))
        for name, model, blank in files:
            found = retrieval.pooled_outputs(model, model.files[0].name, *place)
            if found[0].shape != wanted[0].shape:
                raise GgufkitError(
                    f"{name} and the reference differ in their embeddings' size, or only one has a pooling.",
                    "Give the model that the file was made from as --reference.",
                )
            if (distances := retrieval.cosine_distances(wanted, found)) is None:
                scores.append(_not_finite(blank, name, reporter))
                continue
            mean, least = 1 - float(distances.mean()), 1 - float(distances.max())
            error = retrieval.standard_error(distances)
            figures = replace(blank, cosine=mean, least_cosine=least, standard_error=error)
            scores.append(replace(figures, chunk_errors=tuple(distances.tolist())))
    return scores


def score_rerankers(
    files: Files, data: CalibrationData, is_checkpoint: bool, scheduler: Scheduler, reporter: Reporter
) -> tuple[list[FileScore], float | None]:
    """Also the rank agreement that the loss of segment types leaves to any file, if there is such a loss."""
    counts = [len(pairs) for pairs in data.queries]
    if max(counts) < 2:
        raise GgufkitError(
            "The text gives no query two documents to rank.", "Use more text, or a smaller -c."
        )
    original, schedule, scores, ceiling = data.network.model, _schedule(files, data, scheduler), [], None
    pairs, tokenizer = [pair for pairs in data.queries for pair in pairs], Tokenizer(original.metadata)
    with temporary_data(schedule, reporter) as store:

        def run(model: Model, name: str, chunks: Chunks) -> list[Doubles]:
            return retrieval.pooled_outputs(model, name, chunks, schedule.machine, store, reporter)

        unsegmented = _finite(run(original, _REFERENCE, data.chunks))
        wanted = retrieval.scores_of(unsegmented)
        if is_checkpoint and document_type(original):  # a GGUF reference runs as llama.cpp runs it
            true = run(with_segments(original), f"{_REFERENCE} with segment types", data.chunks)
            wanted = retrieval.scores_of(_finite(true))
            ceiling, _ = retrieval.agreements(wanted, retrieval.scores_of(unsegmented), counts)
        for name, model, blank in files:
            found = run(model, model.files[0].name, _joined_by(model, pairs, tokenizer))
            if (errors := retrieval.score_errors(unsegmented, found)) is None:
                scores.append(_not_finite(blank, name, reporter))
                continue
            ranks, top = retrieval.agreements(wanted, retrieval.scores_of(found), counts)
            figures = replace(
                blank, rank_agreement=ranks, top_agreement=top, score_error=float(errors.mean())
            )
            error, each = retrieval.standard_error(errors), retrieval.group_means(errors, counts)
            scores.append(replace(figures, standard_error=error, chunk_errors=each))
    return scores, ceiling


def _joined_by(model: Model, pairs: Sequence[Pair], tokenizer: Tokenizer) -> Chunks:
    """A file's own separators or prompt are part of what it scores."""
    context = model.hparam("context_length")
    return [encode_pair(tokenizer, pair.query, pair.document, model.metadata)[:context] for pair in pairs]


def _finite(outputs: list[Doubles]) -> list[Doubles]:
    if not all(np.isfinite(rows).all() for rows in outputs):
        raise GgufkitError(
            "The reference's outputs are NaN or infinite, so nothing can be scored against it.",
            "A weight is broken: `gguf convert` or `gguf verify` names the tensor.",
        )
    return outputs


def _not_finite(blank: FileScore, name: str, reporter: Reporter) -> FileScore:
    reporter.warn(f"The outputs of {name} are NaN or infinite. `gguf verify` looks for the cause.")
    return replace(blank, finite=False)


def _schedule(files: Files, data: CalibrationData, scheduler: Scheduler) -> Schedule:
    networks = [data.network, *(network_of(model) for _, model, _ in files)]
    passes = [forward_footprint(network, data.chunks, scheduler.device) for network in networks]
    return scheduler.schedule(
        f"Evaluating {plural(len(files), 'file')} on {data.description}",
        passes,
        lambda machine: [("Running", forward_seconds(network, data.chunks, machine)) for network in networks],
        max(footprint.disk for footprint in passes),
    )
