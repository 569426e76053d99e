"""Measuring how far files have moved from the model that they were made from."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ggufkit.api.calibration import Calibration, CalibrationRun, Prepared
from ggufkit.api.opening import StrPath, locate_file, open_model
from ggufkit.evaluate.comparable import require_positions, require_scorable, shared_vocabulary
from ggufkit.evaluate.plot import Point, check_plot, write_plot
from ggufkit.families import family_of_model
from ggufkit.format.model import FLOAT_TYPES, Model, bits_per_weight
from ggufkit.imatrix.files import DEFAULT_CHUNK_SIZE
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.output import Output
from ggufkit.runtime.progress import EventCallback, Reporter
from ggufkit.runtime.threads import thread_count
from ggufkit.runtime.units import human_duration, plural
from ggufkit.vocab.options import VocabOptions

_WORD_END = re.compile(r"[-/\\]|(?<!\d)\.|\.(?!\d)")  # but not a decimal point
_DECODED_A_SECOND = 1e8  # weights of a block type
_OPERATIONS_FOR_A_LOGIT = 400  # that take as long as its softmax and comparison


@dataclass(frozen=True)
class FileScore:
    """Divergences are in nats. If any logit was NaN or infinite, `finite` is false and the rest is None."""

    path: Path
    size: int
    bits_per_weight: float
    finite: bool
    divergence: float | None = None
    standard_error: float | None = None
    percentile_99: float | None = None
    perplexity: float | None = None
    top_agreement: float | None = None  # from 0 to 1


@dataclass(frozen=True)
class Evaluation:
    """`files` are in the order given, and `tokens` counts those that were scored."""

    reference: str
    reference_perplexity: float
    files: tuple[FileScore, ...]
    tokens: int
    chunks: int
    chunk_size: int
    datasets: tuple[str, ...]
    plot: Path | None = None


def evaluate_files(
    files: Sequence[StrPath],
    reference: StrPath,
    *,
    texts: Sequence[StrPath] = (),
    chunks: int | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    encoding: str | None = None,
    plot: StrPath | None = None,
    vocabulary: VocabOptions | None = None,
    revision: str | None = None,
    base: StrPath | None = None,
    threads: int | None = None,
    force: bool = False,
    on_event: EventCallback | None = None,
) -> Evaluation:
    """Score GGUF files against `reference`, on `texts` or on a shipped text that calibration never sees.

    `vocabulary`, `revision` and `base` apply to the reference.
    """
    if isinstance(files, str | Path) or isinstance(texts, str | Path):
        raise GgufkitError("`files` and `texts` are lists of paths, not one path.", usage=True)
    if not files:
        raise GgufkitError("There is no file to evaluate.", usage=True)
    options = Calibration(files=texts, chunks=chunks, chunk_size=chunk_size, encoding=encoding)
    reporter, threads = Reporter(on_event), thread_count(threads)
    inputs = [Path(given).expanduser() for given in (*files, reference, *texts)]
    output = None if plot is None else Output(Path(plot).expanduser(), inputs, force)
    if output:
        check_plot(output)
    run = CalibrationRun(options, threads, reporter, for_evaluation=True)

    # The files come first, because the reference may be a long download.
    named = [(str(file), open_model(locate_file(file, reporter), reporter)) for file in files]
    for name, model in named:
        require_scorable(model, name)
    original = open_model(reference, reporter, revision=revision, base=base, vocabulary=vocabulary)
    require_scorable(original, str(reference))
    shared, models = shared_vocabulary(original, named), [model for _, model in named]
    if output:
        output = replace(output, inputs=[*inputs, *(path for m in (original, *models) for path in m.files)])
        output.check()
    prepared = run.prepare(original)
    for name, model in named:
        require_positions(model, name, max(map(len, prepared.chunks)))

    from ggufkit.evaluate.divergence import Reference, scored_count  # imports torch

    tokens = sum(scored_count(original, chunk) for chunk in prepared.chunks)
    if tokens < 2:
        raise GgufkitError(
            "There are too few tokens to score: only the second half of each chunk counts.",
            "Use more text, or a larger -c.",
        )
    reporter.note(
        f"Evaluating {plural(len(models), 'file')} on {prepared.description} is estimated to take "
        f"{human_duration(_estimate_seconds(prepared, models, tokens, threads))} "
        f"on {plural(threads, 'thread')}."
    )
    judge, scores = Reference(original, prepared.chunks, shared, threads, reporter), []
    for name, model in named:
        if not (score := judge.score(model, model.files[0].name)):
            reporter.warn(f"The logits of {name} are NaN or infinite. `gguf verify` looks for the cause.")
        size = sum(path.stat().st_size for path in model.files)
        bits = bits_per_weight(model.tensors.values())
        scores.append(FileScore(model.files[0], size, bits, bool(score), **(asdict(score) if score else {})))
    result = Evaluation(
        reference=str(reference),
        reference_perplexity=judge.perplexity,
        files=tuple(scores),
        tokens=tokens,
        chunks=len(prepared.chunks),
        chunk_size=prepared.chunk_size,
        datasets=tuple(prepared.datasets),
        plot=output.path if output else None,
    )
    if output:
        _plot(result, output)
    return result


def _estimate_seconds(prepared: Prepared, files: Sequence[Model], tokens: int, threads: int) -> float:
    from ggufkit.forward.cpu import product_rate
    from ggufkit.imatrix.collect import estimate_seconds

    reference, rate = prepared.settings, product_rate(threads)
    all_settings = [reference, *(family_of_model(model).settings(model) for model in files)]
    layers = sum(estimate_seconds(settings, prepared.chunks, threads) for settings in all_settings)
    heads = sum(
        2 * tokens * reference.vocabulary * (reference.width + settings.width + _OPERATIONS_FOR_A_LOGIT)
        for settings in all_settings[1:]
    )
    decoded = sum(
        tensor.weight_count
        for settings in all_settings
        for tensor in settings.model.tensors.values()
        if tensor.type not in FLOAT_TYPES
    )
    return layers + heads / rate + decoded / _DECODED_A_SECOND


def _plot(result: Evaluation, output: Output) -> None:
    labels = _short_names([file.path for file in result.files])
    points = [
        Point(label, file.size, math.nan if file.divergence is None else file.divergence, file.standard_error)
        for label, file in zip(labels, result.files, strict=True)
    ]
    title = f"Divergence from {Path(result.reference).resolve().name} on {plural(result.tokens, 'token')}"
    write_plot({"": points}, output, title=title)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Without the words that all begin with, and with folders only where names are the same."""
    names = [path.stem for path in paths]
    if len(set(names)) < len(set(paths)):
        names = [str(path.absolute()).removesuffix(".gguf") for path in paths]
    ends = [match.end() for match in _WORD_END.finditer(names[0])] if len(set(names)) > 1 else []
    cut = max((end for end in ends if all(name[:-1].startswith(names[0][:end]) for name in names)), default=0)
    return [name[cut:] for name in names]
