"""Measuring how far files are from the model that they were made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ggufkit.engine.network import Network
from ggufkit.evaluate.comparable import require_positions, require_scorable, shared_vocabulary
from ggufkit.evaluate.plot import check_plot
from ggufkit.families import network_of
from ggufkit.format.model import DEPENDENT, POOLED, PURPOSE_NAMES, Model, bits_per_weight
from ggufkit.format.reader import read_model
from ggufkit.format.shards import SHARD_NAME
from ggufkit.imatrix.formats import holds_imatrix
from ggufkit.pipeline.advice import ranked
from ggufkit.pipeline.agreement import require_same_inputs
from ggufkit.pipeline.calibration import CalibrationData, open_corpus, tokenize_corpus
from ggufkit.pipeline.results import Evaluation, FileScore
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.pipeline.score_plot import plot_evaluation
from ggufkit.pipeline.source import is_from_gguf, locate_file, open_model
from ggufkit.pipeline.specs import Calibration, Compute, Source, StrPath
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.storage.output import Output


@dataclass(frozen=True)
class OtherFormat:
    """Weights that are no GGUF model by themselves. `open` puts them into the reference."""

    name: str
    path: Path
    size: int
    open: Callable[[Model], Model]

    def __str__(self) -> str:
        return self.name


def evaluate(
    files: Sequence[StrPath | OtherFormat],
    reference: Source,
    text: Calibration,
    compute: Compute,
    plot: Output | None,
    reporter: Reporter,
) -> Evaluation:
    scheduler, plot = Scheduler(compute, reporter), plot if current_group().is_first else None
    if plot:
        check_plot(plot)
    corpus = open_corpus(text, reporter, for_evaluation=True)
    # The files come first, because the reference may be a long download.
    others = [file for file in files if isinstance(file, OtherFormat)]
    named = _models_among(
        [file for file in files if not isinstance(file, OtherFormat)], bool(others), reporter
    )
    for name, model in named:
        require_scorable(model, name)
    original = open_model(reference, reporter)
    require_scorable(original, str(reference.model))
    unscored = {name: _unscored(model) for name, model in named}
    weights = sum(tensor.weight_count for tensor in original.tensors.values())
    unscored |= {
        each.name: FileScore(each.path, each.size, 8 * each.size / weights, finite=True) for each in others
    }
    named += [(each.name, each.open(original)) for each in others]
    named.sort(key=lambda pair: list(map(str, files)).index(pair[0]))
    shared = shared_vocabulary(original, named)
    if plot:
        paths = [path for _, model in named for path in model.files]
        plot = replace(plot, inputs=[*plot.inputs, *original.files, *paths])
        plot.check()
    data = tokenize_corpus(corpus, original, reporter)
    for name, model in named:
        require_positions(model, name, max(map(len, data.chunks)))
    require_same_inputs([original, *(model for _, model in named)], data, compute.threads)
    result = Evaluation(
        reference=str(reference.model),
        reference_perplexity=None,
        files=(),
        tokens=sum(map(len, data.chunks)),
        chunks=len(data.chunks),
        chunk_size=data.chunk_size,
        datasets=data.datasets,
        plot=plot.path if plot else None,
        skipped=tuple(str(file) for file in files if str(file) not in dict(named)),
    )
    if original.purpose in POOLED:
        result = _with_retrieval_scores(result, named, data, scheduler, reporter)
    else:
        scores, perplexity, tokens = _score(named, unscored, data, shared, scheduler, reporter)
        result = replace(result, reference_perplexity=perplexity, files=tuple(scores), tokens=tokens)
    result = ranked(result)
    if plot:
        plot_evaluation(result, plot)
    return result


def _models_among(files: Sequence[StrPath], has_others: bool, reporter: Reporter) -> list[tuple[str, Model]]:
    """A wildcard also matches the other GGUF files that lie beside a model."""
    paths, named, others = [locate_file(file, reporter) for file in files], [], []
    for file, path in zip(files, paths, strict=True):
        shard = SHARD_NAME.fullmatch(path.name)
        first = shard and path.with_name(f"{shard['prefix']}-00001-of-{shard['count']}{shard['suffix']}")
        if first != path and first in paths:
            continue
        if kind := _other_kind(read_model(path)):
            others.append(f"{file} is {kind}, not a model")
        else:
            named.append((str(file), open_model(Source(path), reporter)))
    if not named and not has_others:
        raise GgufkitError(f"{others[0]}.")
    for other in others:
        reporter.note(f"{other}, so it is left out.")
    return named


def _other_kind(model: Model) -> str | None:
    if holds_imatrix(model):
        return "an importance matrix"
    if model.metadata.optional("general.type", str) in ("mmproj", "projector"):
        return "a projector"
    return PURPOSE_NAMES[model.purpose] if model.purpose in DEPENDENT else None


def _unscored(model: Model) -> FileScore:
    size = sum(path.stat().st_size for path in model.files)
    return FileScore(model.files[0], size, bits_per_weight(model.tensors.values()), finite=True)


def _with_retrieval_scores(
    result: Evaluation,
    named: Sequence[tuple[str, Model]],
    data: CalibrationData,
    scheduler: Scheduler,
    reporter: Reporter,
) -> Evaluation:
    from ggufkit.pipeline.evaluate_retrieval import score_embeddings, score_rerankers  # imports torch

    files, original = [(name, model, _unscored(model)) for name, model in named], data.network.model
    if original.purpose == "embedding":
        return replace(
            result, files=tuple(score_embeddings(files, data, scheduler, reporter)), metric="cosine"
        )
    scores, ceiling = score_rerankers(files, data, not is_from_gguf(original), scheduler, reporter)
    return replace(result, files=tuple(scores), metric="rank agreement", agreement_without_segments=ceiling)


def _score(
    named: Sequence[tuple[str, Model]],
    unscored: Mapping[str, FileScore],
    data: CalibrationData,
    shared: int,
    scheduler: Scheduler,
    reporter: Reporter,
) -> tuple[list[FileScore], float, int]:
    """Each file's score over the `shared` tokens, the reference's perplexity, and the tokens scored."""
    from ggufkit.evaluate.divergence import Reference, scored_count  # imports torch
    from ggufkit.pipeline.working_data import temporary_data

    original, scores = data.network.model, []
    tokens = sum(scored_count(original, chunk) for chunk in data.chunks)
    if tokens < 2:
        raise GgufkitError(
            "There are too few tokens to score: only the second half of each chunk counts.",
            "Use more text, or a larger -c.",
        )
    schedule = _schedule(data, [network_of(model) for _, model in named], tokens, scheduler)
    with temporary_data(schedule, reporter) as store:
        reference = Reference(original, data.chunks, shared, schedule.machine, store, reporter)
        for name, model in named:
            if not (score := reference.score(model, unscored[name].path.name)):
                reporter.warn(f"The logits of {name} are NaN or infinite. `gguf verify` looks for the cause.")
            scores.append(replace(unscored[name], finite=bool(score), **(asdict(score) if score else {})))
    return scores, reference.perplexity, tokens


def _schedule(data: CalibrationData, files: Sequence[Network], tokens: int, scheduler: Scheduler) -> Schedule:
    from ggufkit.engine.footprint import forward_footprint
    from ggufkit.engine.machine import Machine
    from ggufkit.engine.timing import forward_seconds
    from ggufkit.evaluate.divergence import comparison_footprint, comparison_seconds

    reference, networks = data.network.hparams, [data.network, *files]
    passes = [forward_footprint(network, data.chunks, scheduler.device) for network in networks]

    def tasks(machine: Machine) -> Tasks:
        found = [("Running", forward_seconds(data.network, data.chunks, machine))]
        for file in files:
            found.append(("Running", forward_seconds(file, data.chunks, machine)))
            found.append(("Scoring", comparison_seconds(reference, tokens, machine) / machine.group.size))
        return found

    work = f"Evaluating {plural(len(files), 'file')} on {data.description}"
    disk = 2 * max(footprint.disk for footprint in passes)
    return scheduler.schedule(work, [*passes, comparison_footprint(reference, data.chunks)], tasks, disk)
