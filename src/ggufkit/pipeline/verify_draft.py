"""Verifying a draft: by itself, against its source, and with its text model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ggufkit.convert.options import MTP, TEXT, ConfigOptions, ConvertOptions, Parts
from ggufkit.convert.parts import open_parts
from ggufkit.format.model import Model
from ggufkit.imatrix.prediction import prediction_prefixes
from ggufkit.pipeline.drafts import held_draft
from ggufkit.pipeline.results import Verification
from ggufkit.pipeline.siblings import draft_beside, models_beside
from ggufkit.pipeline.source import read_gguf_model
from ggufkit.pipeline.verify_job import NO_SOURCE, VerifyJob
from ggufkit.runtime.checks import Check, Finding, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint, read_checkpoint
from ggufkit.verify.draft import fits
from ggufkit.verify.pairing import draft_problems
from ggufkit.verify.structure import family_check, loader_check
from ggufkit.verify.values import ERRORS, scan_tensors
from ggufkit.vocab.options import VocabOptions

_FITS, _DRAFTS, _SERVES = "fits its model", "drafts", "llama-server drafts"
_BROKEN, _ALONE = "the file failed a check above, and cannot be run", "there is no text model beside it"


@dataclass(frozen=True)
class _Original:
    """The source's draft, or else the `obstacle`. Only a checkpoint has the rest."""

    draft: Model | None = None
    text: Model | None = None
    checkpoint: Checkpoint | None = None
    obstacle: str = ""


def verify_draft(job: VerifyJob) -> Verification:
    draft, original = job.model, _open_original(job)
    scan = scan_tensors(draft, original.draft, job.threads, job.reporter)
    finite, *errors = scan.checks
    checks = [loader_check(job.headers, draft), family_check(draft), finite]
    is_broken = any(check.status == "failed" for check in checks)
    text = job.text or next((sibling.path for sibling in models_beside(job.path, draft)), None)

    def check(name: str, find: partial[Finding], obstacle: str) -> Check:
        obstacle = _BROKEN if is_broken else obstacle
        return Check(name, "not run", obstacle) if obstacle else run_check(name, find)

    fit = check(_FITS, partial(_fits, draft, text, original), "" if text or original.text else _ALONE)
    checks += [fit, *(errors or [Check(ERRORS, "not run", original.obstacle)])]
    checks.append(check(_DRAFTS, partial(_compare, job, original), original.obstacle))
    checks.append(check(_SERVES, partial(_serves, job, text), _BROKEN if fit.status == "failed" else ""))
    return Verification(job.path, tuple(checks), draft.purpose, scan.errors)


def with_held_layer(original: Model, job: VerifyJob) -> Model:
    """The source's text model, with its prediction layer if the file holds one."""
    draft = _open_original(job).draft if prediction_prefixes(job.model.tensors) else None
    return replace(original, tensors=draft.tensors | original.tensors) if draft else original


def _open_original(job: VerifyJob) -> _Original:
    if job.origin is None:
        return _Original(obstacle=NO_SOURCE)
    if isinstance(job.origin, Path):
        model = read_gguf_model(job.origin)
        beside = draft_beside(job.origin, model)
        draft = held_draft(model) or (read_gguf_model(beside) if beside else None)
        return _Original(draft, obstacle="" if draft else f"{job.origin.name} has no prediction layer")
    config, vocabulary = ConfigOptions(ignore_custom_code=True), VocabOptions(allow_mismatch=True)
    options = ConvertOptions(vocabulary=vocabulary, config=config, parts=Parts((TEXT, MTP), (MTP,)))
    try:
        parts = open_parts(checkpoint := read_checkpoint(job.origin, job.base), options, Reporter())
    except GgufkitError as error:
        return _Original(obstacle=error.message)
    return _Original(parts[MTP], parts[TEXT], checkpoint)


def _fits(draft: Model, text: Path | None, original: _Original) -> Finding:
    if text:
        return fits(draft, read_gguf_model(text), text.name)
    assert original.text
    return fits(draft, original.text, "the source")


def _compare(job: VerifyJob, original: _Original) -> Finding:
    if not (original.text and (checkpoint := original.checkpoint)):
        return "not run", "transformers needs a checkpoint as the source, not a GGUF file"
    if problems := draft_problems(original.text, job.model):
        return "failed", f"with the source, {'; '.join(problems)}"
    if checkpoint.is_foreign_adapter:
        return "not run", "PEFT does not read this trainer's adapters as they were trained"
    from ggufkit.verify.draft_reference import compare_drafts  # imports torch

    base, adapter = checkpoint.reference_folders()
    return compare_drafts(job.model, original.text, checkpoint.weights(), base, adapter, job.threads)


def _serves(job: VerifyJob, text: Path | None) -> Finding:
    return job.programs.drafts(job.path, text, job.threads) if text else ("not run", _ALONE)
