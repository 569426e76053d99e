"""Measuring how far files are from the model that they were made from."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from ggufkit.engine.network import Network
from ggufkit.evaluate.comparable import require_positions, require_scorable, shared_vocabulary
from ggufkit.evaluate.plot import check_plot
from ggufkit.families import network_of
from ggufkit.format.model import DEPENDENT, FLOAT_TYPES, POOLED, PURPOSE_NAMES, Model, bits_per_weight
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
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.storage.output import Output

_DECODED_PER_SECOND = 1e8  # weights of a block type
_OPERATIONS_PER_LOGIT = 400  # that take as long as its softmax and comparison


def evaluate(
    files: Sequence[StrPath],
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
    named = _models_among(files, reporter)
    for name, model in named:
        require_scorable(model, name)
    original = open_model(reference, reporter)
    require_scorable(original, str(reference.model))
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
        scores, perplexity, tokens = _score(named, data, shared, scheduler, reporter)
        result = replace(result, reference_perplexity=perplexity, files=tuple(scores), tokens=tokens)
    result = ranked(result)
    if plot:
        plot_evaluation(result, plot)
    return result


def _models_among(files: Sequence[StrPath], reporter: Reporter) -> list[tuple[str, Model]]:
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
    if not named:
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
    with temporary_data(schedule) as store:
        reference = Reference(original, data.chunks, shared, schedule.machine, store, reporter)
        for name, model in named:
            if not (score := reference.score(model, model.files[0].name)):
                reporter.warn(f"The logits of {name} are NaN or infinite. `gguf verify` looks for the cause.")
            scores.append(replace(_unscored(model), finite=bool(score), **(asdict(score) if score else {})))
    return scores, reference.perplexity, tokens


def _schedule(data: CalibrationData, files: Sequence[Network], tokens: int, scheduler: Scheduler) -> Schedule:
    from ggufkit.engine.footprint import estimate_seconds, forward_footprint
    from ggufkit.engine.machine import Machine
    from ggufkit.evaluate.divergence import comparison_footprint

    reference, networks = data.network.hparams, [data.network, *files]
    passes = [forward_footprint(network, data.chunks, scheduler.device) for network in networks]
    per_logit = sum(
        2 * (reference.hidden_size + f.hparams.hidden_size + _OPERATIONS_PER_LOGIT) for f in files
    )
    tensors = [tensor for network in networks for tensor in network.model.tensors.values()]
    decoded = sum(tensor.weight_count for tensor in tensors if tensor.type not in FLOAT_TYPES)

    def seconds(machine: Machine) -> float:
        layers = sum(estimate_seconds(network, data.chunks, machine) for network in networks)
        heads = tokens * reference.vocab_size * per_logit / machine.flops()
        return layers + heads + decoded / _DECODED_PER_SECOND

    work = f"Evaluating {plural(len(files), 'file')} on {data.description}"
    disk = 2 * max(footprint.disk for footprint in passes)
    return scheduler.schedule(work, [*passes, comparison_footprint(reference, data.chunks)], seconds, disk)
