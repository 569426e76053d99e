"""A run of several files: it skips those that are finished, keeps its imatrix, and may write a card."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, compress
from pathlib import Path

from ggufkit.format.digest import ContentDigest
from ggufkit.format.reader import read_model
from ggufkit.format.shards import Split, check_output, earlier_files
from ggufkit.imatrix.formats import read_imatrix
from ggufkit.pipeline.other_files import imatrix_output
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize import run
from ggufkit.pipeline.quantize.card import CARD_NAME, Card, can_score, check_repository, check_text
from ggufkit.pipeline.quantize.job import QuantizeJob, QuantizePlan
from ggufkit.pipeline.quantize.manifest import Manifest, is_recorded
from ggufkit.pipeline.quantize.plan import plan_quantize
from ggufkit.pipeline.results import Batch, ModelFile
from ggufkit.pipeline.specs import Calibration
from ggufkit.quantize.writing import JOB_WEIGHTS
from ggufkit.runtime.errors import UsageError, problems_error
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.cache import cache_key
from ggufkit.storage.output import Output, require_room

_InputsKey = Callable[[bool], str]  # with the calibration, or without it


@dataclass(frozen=True)
class BatchPlan:
    quantize: QuantizePlan  # whose outputs record themselves in `manifest`
    manifest: Manifest
    card_text: Calibration | None  # if a card is written
    scores: bool  # whether the card scores the files on that text
    repo: str | None  # that the card's commands name


def plan_batch(
    job: QuantizeJob, card_text: Calibration | None, repo: str | None, reporter: Reporter
) -> BatchPlan:
    repo = check_repository(repo)
    card_text = card_text and check_text(card_text, job.options.calibration, reporter)
    plan = plan_quantize(job, reporter)
    scores = plan.scheduler.opens_model_again = bool(card_text) and can_score(plan.part, reporter)
    if len({each.output.path for each in plan.outputs}) < len(plan.outputs):
        message = f"Several files would be written to {job.destination.path}."
        raise UsageError(message, "Put {FTYPE} in it.")
    manifest = Manifest(job.compute.threads, reporter)
    return BatchPlan(_tracked(plan, manifest), manifest, card_text, scores, repo)


def preview(batch: BatchPlan, reporter: Reporter) -> Batch:
    finished = _as_on_first(batch, lambda: _compare_with_manifest(batch)[0])
    files, estimate = run.preview(_remaining(batch.quantize, finished, reporter), reporter)
    return replace(current_group().on_first(lambda: _describe(batch, files, finished)), estimate=estimate)


def execute(batch: BatchPlan, reporter: Reporter) -> Batch:
    finished = _as_on_first(batch, lambda: _require_free(batch))
    plan, group, card = _remaining(batch.quantize, finished, reporter), current_group(), None
    folder = batch.quantize.outputs[0].output.path.parent
    if group.is_first:
        require_room(folder, sum(job.max_size for part in plan.parts for job in part.outputs))
        card = batch.card_text and Card(
            batch.quantize, batch.card_text, batch.scores, batch.manifest, reporter
        )
    files = run.execute(plan, reporter)

    def finish() -> Batch:
        result = _describe(batch, files, finished)
        if card:
            return card.write(result)
        if plan.outputs and is_recorded(folder / CARD_NAME):
            reporter.warn(f"{folder / CARD_NAME} does not describe the new files. --card writes it again.")
        return result

    return group.on_first(finish)


def _as_on_first(batch: BatchPlan, find: Callable[[], set[Path]]) -> set[Path]:
    """The outputs that rank 0 finds, under this rank's names for them."""
    paths = [output.path for output, _ in _all_outputs(batch.quantize)]
    return set(compress(paths, current_group().on_first(lambda: list(map(find().__contains__, paths)))))


def _require_free(batch: BatchPlan) -> set[Path]:
    """Gives the outputs that are finished. No file may be in the way of the others."""
    for output, split in _all_outputs(batch.quantize):
        check_output(replace(output, overwrite=True), split)
    finished, obstacles = _compare_with_manifest(batch)
    if obstacles:
        hint = "Pass --force to replace them, or -o for another folder. Finished files stay either way."
        raise problems_error("These outputs already exist", obstacles, hint)
    return finished


def _tracked(plan: QuantizePlan, manifest: Manifest, text_key: _InputsKey | None = None) -> QuantizePlan:
    """Keys hash contents and not paths, so a model or a text may be moved or downloaded again.

    A draft depends on all that its text model does, for which `text_key` stands.
    """

    @cache
    def inputs_key(skips_calibration: bool) -> str:
        inputs = _input_bytes(replace(plan, data=None) if skips_calibration else plan)
        return cache_key(chain(inputs, [text_key(skips_calibration).encode()] if text_key else []))

    outputs = [
        replace(each, output=manifest.track(each.output, partial(_output_key, plan, each, inputs_key)))
        for each in plan.outputs
    ]
    imatrix = None
    if plan.data and not plan.measures and plan.job.is_batch:
        imatrix = imatrix_output(plan.part, plan.job.destination)
        if imatrix.path == outputs[0].output.path:
            imatrix = replace(imatrix, path=imatrix.path.with_suffix(".imatrix.gguf"))
        imatrix = manifest.track(imatrix, cache(partial(_imatrix_key, plan, inputs_key)))
    others = [
        _tracked(other, manifest, inputs_key if other.part.purpose == "draft" else None)
        for other in plan.others
    ]
    return replace(plan, outputs=outputs, imatrix_output=imatrix, others=others)


def _input_bytes(plan: QuantizePlan) -> Iterator[bytes]:
    """The model and its calibration, which are all that an imatrix depends on."""
    yield (plan.content or ContentDigest(plan.part, JOB_WEIGHTS)).digest(plan.job.compute.threads)
    if data := plan.data:
        yield repr((data.chunks, data.chunk_size, data.datasets)).encode()
    if imatrix := plan.imatrix:
        name = Path(plan.job.options.imatrix or "").name
        yield repr((name, imatrix.datasets, imatrix.chunk_count, list(imatrix.entries))).encode()
        for entry in (imatrix.head | imatrix.entries).values():
            yield entry.sums.tobytes() + entry.counts.tobytes()
            yield entry.components().tobytes() if entry.components else b""


def _imatrix_key(plan: QuantizePlan, inputs_key: _InputsKey) -> str:
    if not (plan.data and plan.data.draft):
        return inputs_key(False)
    draft = ContentDigest(plan.data.draft.model, JOB_WEIGHTS).digest(plan.job.compute.threads)
    return cache_key([inputs_key(False).encode(), draft])


def _output_key(plan: QuantizePlan, job: OutputJob, inputs_key: _InputsKey) -> str:
    options = plan.job.options
    selection = sorted(options.include_weights), sorted(options.exclude_weights)
    free = [choice.is_free for choice in job.plan.choices] if job.target.has_size else []
    # The headers hold every type, key and cut. Keys that the user set may also stand over later ones.
    inputs = inputs_key(job.target.skips_calibration)
    rest = repr((inputs, job.target, job.plan.split, selection, free, list(options.override_kv)))
    return cache_key([rest.encode(), *(file.header for file in job.plan.layout.files)])


def _all_outputs(plan: QuantizePlan) -> Iterator[tuple[Output, Split | None]]:
    yield from ((job.output, job.plan.split) for part in plan.parts for job in part.outputs)
    if plan.imatrix_output:
        yield plan.imatrix_output, None


def _compare_with_manifest(batch: BatchPlan) -> tuple[set[Path], list[str]]:
    """The outputs that are finished, and the files that are in the way of others."""
    finished, obstacles = set(), []
    for output, split in _all_outputs(batch.quantize):
        if not (files := earlier_files(output.path, split)):
            continue
        if not (mismatch := batch.manifest.mismatch(output.path, split)):
            finished.add(output.path)
        elif not (output.overwrite or output.keeps_identical):
            obstacles.append(f"{files[0]} {mismatch}")
    return finished, obstacles


def _remaining(plan: QuantizePlan, finished: set[Path], reporter: Reporter) -> QuantizePlan:
    done = [job for job in plan.outputs if job.output.path in finished]
    plan = replace(
        plan, outputs=[job for job in plan.outputs if job.output.path not in finished], finished=done
    )
    plan = replace(plan, others=[_remaining(other, finished, reporter) for other in plan.others])
    if plan.imatrix_output and (path := plan.imatrix_output.path) in finished:
        reporter.note(f"Calibration is finished already, in {path}.")
        imatrix = read_imatrix(path) if current_group().is_first else None
        return replace(plan, imatrix=imatrix, data=None, imatrix_output=None)
    return plan


def _describe(batch: BatchPlan, made: Sequence[ModelFile], finished: set[Path]) -> Batch:
    plan, remaining = batch.quantize, iter(made)
    *others, models = (
        [_describe_finished(job) if job.output.path in finished else next(remaining) for job in part.outputs]
        for part in plan.parts
    )
    # A part has a file for each model, or one for them all.
    files = [
        replace(file, other_files=tuple(other[index % len(other)] for other in others))
        for index, file in enumerate(models)
    ]
    return Batch(
        files=tuple(files),
        skipped=tuple(
            file.path for job, file in zip(plan.outputs, files, strict=True) if job.output.path in finished
        ),
        imatrix=plan.imatrix_output.path if plan.imatrix_output else None,
        card=plan.outputs[0].output.path.with_name(CARD_NAME) if batch.card_text else None,
        evaluation=None,
        estimate=None,
        repo=batch.repo,
    )


def _describe_finished(job: OutputJob) -> ModelFile:
    """Its keys, and with a target size its types, are known only from the file."""
    stored = read_model(earlier_files(job.output.path, job.plan.split)[0])
    choices = tuple(
        replace(choice, type=stored.tensors[choice.source.name].type, reason="chosen for the target")
        if job.target.has_size and choice.is_free
        else choice
        for choice in job.plan.choices
    )
    plan = replace(job.plan, metadata=stored.metadata, choices=choices)
    return replace(job, plan=plan).describe(written=False)
