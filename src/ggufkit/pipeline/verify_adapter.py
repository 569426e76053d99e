"""Verifying an adapter's file. The source may be the adapter that it was made from, or only a base."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ggufkit.convert.lora.model import open_adapter
from ggufkit.convert.options import ConfigOptions, ConvertOptions
from ggufkit.convert.text import open_text_model
from ggufkit.format.model import Model
from ggufkit.pipeline.results import Verification
from ggufkit.pipeline.source import read_gguf_model
from ggufkit.pipeline.verify_job import VerifyJob
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint, read_checkpoint
from ggufkit.sources.location import Repository, locate
from ggufkit.sources.lora.adapter import ADAPTER_CONFIG
from ggufkit.verify.adapter import compare_updates, fits_base, has_sound_factors
from ggufkit.verify.structure import loader_check
from ggufkit.verify.values import ERRORS, scan_tensors
from ggufkit.vocab.options import VocabOptions

_FACTORS, _FITS, _LOGITS, _RUNS = "adapter's factors", "fits its base", "logits", "llama.cpp loads and runs"
_AS_GIVEN = ConvertOptions(
    vocabulary=VocabOptions(allow_mismatch=True), config=ConfigOptions(ignore_custom_code=True)
)
_FAILED = "the file failed a check above"


def verify_adapter(job: VerifyJob) -> Verification:
    """The job's base may be a GGUF file here. The source's own base still serves PEFT then."""
    adapter, errors = job.model, dict[str, float]()
    checks = [loader_check(job.headers, adapter), run_check(_FACTORS, lambda: has_sound_factors(adapter))]
    checks += scan_tensors(adapter, None, job.threads, job.reporter).checks
    if _any_failed(checks):
        checks += [Check(name, "not run", _FAILED) for name in (_FITS, ERRORS, _LOGITS, _RUNS)]
        return Verification(job.path, tuple(checks), adapter.purpose)

    given, source = locate(job.base, job.reporter) if job.base else None, None
    if isinstance(job.origin, Repository) and job.origin.has(ADAPTER_CONFIG):
        source = read_checkpoint(job.origin, None if isinstance(given, Path) else job.base, merge=False)
    place = given or (source.base if source else job.origin)
    open_base = cache(_open_base)
    checks.append(run_check(_FITS, lambda: fits_base(adapter, open_base(place))))
    fits = not _any_failed(checks)

    def updates() -> Finding:
        finding, each = compare_updates(adapter, open_adapter(_required(source), _AS_GIVEN, Reporter()))
        errors.update(each)
        return finding

    def logits() -> Finding:
        # A file's own rounding could hide the adapter's effect, so the base is always the checkpoint.
        return _logits(adapter, _required(source), open_base(_required(source).base), job.threads)

    def runs() -> Finding:
        if not isinstance(place, Path):
            return "not run", "--base names no GGUF file"
        return job.programs.runs(place, open_base(place), job.threads, job.path)

    checks.append(run_check(ERRORS, updates))
    for name, find in ((_LOGITS, logits), (_RUNS, runs)):
        checks.append(run_check(name, find) if fits else Check(name, "not run", _FAILED))
    return Verification(job.path, tuple(checks), adapter.purpose, errors)


def _any_failed(checks: Sequence[Check]) -> bool:
    return any(check.status == "failed" for check in checks)


def _required(source: Checkpoint | None) -> Checkpoint:
    if not source:
        raise NotRunError("--source names no adapter")
    return source


def _open_base(base: Path | Repository | None) -> Model:
    if base is None:
        raise NotRunError("neither --source nor --base was given")
    if isinstance(base, Path):
        return read_gguf_model(base)
    try:
        return open_text_model(read_checkpoint(base), _AS_GIVEN, Reporter())
    except GgufkitError as error:
        raise NotRunError(error.message) from error


def _logits(adapter: Model, source: Checkpoint, base: Model, threads: int) -> Finding:
    if source.is_foreign_adapter:
        return "not run", "PEFT does not read this trainer's adapters as they were trained"
    if (fit := fits_base(adapter, base))[0] == "failed":
        return fit
    from ggufkit.verify.adapted_outputs import matches_peft  # imports torch

    return matches_peft(adapter, base, source.reference_folders(), threads)
