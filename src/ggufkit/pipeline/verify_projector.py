"""Verifying a projector: by itself, against its source, and with its text model."""

from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ggufkit.convert.mmproj import open_projector, tower_modalities
from ggufkit.convert.options import ConfigOptions, ConvertOptions
from ggufkit.convert.tensors import is_in_tower
from ggufkit.convert.text import open_text_model
from ggufkit.families.projectors import projector_types, towers_of_model
from ggufkit.families.projectors.loading import as_loaded, key_problems
from ggufkit.families.projectors.spec import Modality
from ggufkit.format.model import Model
from ggufkit.pipeline.results import Verification
from ggufkit.pipeline.siblings import Sibling, models_beside, projector_beside, projector_problems
from ggufkit.pipeline.source import read_gguf_model
from ggufkit.pipeline.verify_job import NO_SOURCE, VerifyJob
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint, read_checkpoint
from ggufkit.verify.pairing import marker_problems
from ggufkit.verify.projector import has_settings_of, is_complete
from ggufkit.verify.structure import LOADER_RULES, loader_check
from ggufkit.verify.values import ERRORS, scan_tensors
from ggufkit.vocab.options import VocabOptions

_SETTINGS, _FITS, _RUNS = "keys against the source", "fits its model", "llama.cpp loads and runs"
_EMBEDDINGS = {"vision": "image embeddings", "audio": "audio embeddings"}
_BROKEN = "the file failed a check above, and cannot be run"
_NO_MODEL = "no text model of it is beside it, and none is the --source"
_AS_GIVEN = ConvertOptions(
    vocabulary=VocabOptions(allow_mismatch=True), config=ConfigOptions(ignore_custom_code=True)
)


@dataclass(frozen=True)
class _Original:
    """What the source holds. `obstacle` says why that is no projector."""

    text: Model | None = None
    projector: Model | None = None
    checkpoint: Checkpoint | None = None
    obstacle: str = ""


def verify_projector(job: VerifyJob) -> Verification:
    model = as_loaded(job.model)
    checks = [_loader_check(job), run_check("towers' keys and tensors", partial(is_complete, job.model))]
    if key_problems(model):
        rest = Check("all other checks", "not run", _BROKEN)
        return Verification(job.path, (*checks, rest), model.purpose)
    original = _open_original(job)
    scan = scan_tensors(model, original.projector, job.threads, job.reporter)
    finite, *errors = scan.checks
    checks.append(finite)
    is_sound = all(check.status != "failed" for check in checks)
    if original.projector:
        checks += [*errors, Check(_SETTINGS, *has_settings_of(model, original.projector))]
    else:
        checks += [Check(name, "not run", original.obstacle) for name in (ERRORS, _SETTINGS)]
    for modality in projector_types(model):
        compare = partial(_compare_embeddings, job, modality, original, is_sound)
        checks.append(run_check(_EMBEDDINGS[modality], compare))
    texts = _text_models(job, original)
    checks.append(run_check(_FITS, partial(_fits, model, texts, original)))
    checks.append(run_check(_RUNS, partial(_runs, job, texts)))
    return Verification(job.path, tuple(checks), model.purpose, scan.errors)


def missing_projector(job: VerifyJob) -> list[Check]:
    """For a text model that has none beside it, though its source has a tower."""
    if job.origin is None or isinstance(job.origin, Path):
        return []
    try:
        modalities = tower_modalities(read_checkpoint(job.origin, job.base).config, {})
    except GgufkitError:
        return []
    towers = " and ".join(modalities)
    detail = f"the source takes {towers} input, for which no projector of this model is beside it"
    return [Check("projector", "not run", detail)] if modalities else []


def _loader_check(job: VerifyJob) -> Check:
    if len(job.headers) > 1:
        return Check(
            LOADER_RULES, "failed", "llama.cpp loads no projector in shards: `gguf merge` joins them"
        )
    return loader_check(job.headers, job.model)


def _open_original(job: VerifyJob) -> _Original:
    if job.origin is None:
        return _Original(obstacle=NO_SOURCE)
    if isinstance(job.origin, Path):
        model = read_gguf_model(job.origin)
        if model.purpose == "projector":
            return _Original(projector=as_loaded(model))
        path = projector_beside(job.origin, model)
        if path and not path.samefile(job.path):
            return _Original(model, as_loaded(read_gguf_model(path)))
        return _Original(model, obstacle="the source is a text model, with no other projector beside it")
    original = _Original()
    try:
        checkpoint = read_checkpoint(job.origin, job.base)
        # Notes on a conversion would mislead here.
        text = open_text_model(checkpoint, _AS_GIVEN, Reporter())
        original = _Original(text, checkpoint=checkpoint)
        return replace(
            original, projector=open_projector(checkpoint, checkpoint.weights(), text, True, Reporter())
        )
    except GgufkitError as error:
        return replace(original, obstacle=error.message)


def _compare_embeddings(job: VerifyJob, modality: Modality, original: _Original, is_sound: bool) -> Finding:
    model, checkpoint = as_loaded(job.model), original.checkpoint
    if not checkpoint:
        raise NotRunError(
            original.obstacle or "transformers needs a checkpoint as the source, not a GGUF file"
        )
    if modality not in tower_modalities(checkpoint.config, checkpoint.weights()):
        # A model that was tuned on text alone may well run with its base's projector.
        return "not run" if job.text else "failed", f"the source has no {modality} tower"
    if not (tower := towers_of_model(model).get(modality)):
        return "not run", f"there is no forward pass for the type {projector_types(model)[modality]}"
    if not is_sound:
        return "not run", _BROKEN
    is_adapted = _adapts_towers(checkpoint)
    if is_adapted and checkpoint.is_foreign_adapter:
        return "not run", "PEFT does not read this trainer's adapters as they were trained"
    for package in ("transformers", "peft") if is_adapted else ("transformers",):
        if not find_spec(package):
            return "not run", f"{package} is not installed: it comes with ggufkit's [verify] extra"
    from ggufkit.verify.source_towers import SourceTowers  # imports torch
    from ggufkit.verify.towers import compare_embeddings

    base, adapter = checkpoint.reference_folders()
    load = partial(SourceTowers, base, adapter if is_adapted else None, (checkpoint.repository.folder, base))
    return compare_embeddings(tower, model, load, job.threads)


def _adapts_towers(checkpoint: Checkpoint) -> bool:
    weights = checkpoint.adapter.weights if checkpoint.adapter else None
    return bool(weights and any(map(is_in_tower, (*weights.modules, *weights.saved))))


def _text_models(job: VerifyJob, original: _Original) -> list[Sibling]:
    """The one that is being verified or is the source, or else those beside it."""
    if job.text:
        found = [each for each in models_beside(job.path, job.model) if each.path == job.text]
        path, text = job.text, found[0].model if found else read_gguf_model(job.text)
    elif isinstance(job.origin, Path) and original.text:
        found, path, text = [], job.origin, original.text
    else:
        return models_beside(job.path, job.model)[:1]
    return found or [Sibling(path, text, projector_problems(text, job.model))]


def _fits(model: Model, texts: list[Sibling], original: _Original) -> Finding:
    """A vocabulary that lacks markers is only a warning where it is the projector's own model's."""
    found = {each.path.name: (each.problems, marker_problems(each.model, model)) for each in texts}
    if original.checkpoint and original.text:
        problems, doubts = projector_problems(original.text, model), marker_problems(original.text, model)
        found["the source"] = [] if problems == doubts else problems, doubts
    if not found:
        return "not run", _NO_MODEL
    if lines := [f"with {name}, {line}" for name, (problems, _) in found.items() for line in problems]:
        return "failed", "\n".join(lines)
    lines = [f"with {name}, {line}" for name, (_, doubts) in found.items() for line in doubts]
    if texts and (other := texts[0].other_name):
        own = model.metadata.scalar("general.name", str)
        lines.append(f"it was made for {own}, and {texts[0].path.name} is a file of {other}")
    if lines:
        return "warning", "\n".join(lines)
    return "passed", f"its sizes and markers suit {' and '.join(found)}"


def _runs(job: VerifyJob, texts: list[Sibling]) -> Finding:
    if not texts or texts[0].problems:
        return "not run", "it does not fit its model" if texts else _NO_MODEL
    if (text := texts[0]).model.purpose != "decoder":
        return "not run", f"{text.path.name} generates no text"
    return job.programs.takes_media(text.path, job.path, projector_types(job.model), job.threads)
