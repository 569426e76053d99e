"""`gguf inspect`, `gguf verify` and `gguf eval` on an ANEMLL folder."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ggufkit.coreml import mac
from ggufkit.coreml.description import Description, size_of
from ggufkit.coreml.folder import Folder
from ggufkit.coreml.tools import require_coremltools
from ggufkit.pipeline.evaluate import OtherFormat
from ggufkit.pipeline.results import FileInfo, Verification
from ggufkit.pipeline.specs import Compute, Source
from ggufkit.runtime.checks import Check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural

KIND = "Core ML"
_LOADING = "loading in Core ML"


def inspect_folder(path: Path) -> FileInfo:
    folder = Folder.read(path)
    summary: dict[str, Any] = {
        "kind": KIND,
        "form": folder.form,
        "size": sum(map(size_of, folder.paths)),
        "oldest_system": folder.oldest_system,
        "meta": folder.meta and asdict(folder.meta),
        "models": [_model_summary(model) for model in folder.used],
        "problems": [
            line
            for check in folder.checks()
            if check.status in ("failed", "warning")
            for line in check.detail.splitlines()
        ],
    }
    return FileInfo(path, summary, {}, {})


def _model_summary(model: Description) -> dict[str, Any]:
    functions = {name: asdict(function) for name, function in sorted(model.functions.items())}
    summary = {"name": model.path.name, "size": size_of(model.path), "lut_bits": sorted(model.lut_bits)}
    return summary | {"functions": functions, "metadata": model.metadata}


def verify_folder(path: Path, source: Source, compute: Compute, reporter: Reporter) -> Verification:
    """The source's model may be None."""
    from ggufkit.coreml.comparison import source_checks  # imports torch

    folder = Folder.read(path)
    compared, errors = source_checks(folder, source, compute, reporter)
    return Verification(path, (*folder.checks(), *compared, _loading_check(folder, reporter)), KIND, errors)


def _loading_check(folder: Folder, reporter: Reporter) -> Check:
    if not mac.is_mac() or not folder.used:
        return Check(_LOADING, "not run", "no model could be read" if mac.is_mac() else "this is not a Mac")
    try:
        require_coremltools()
    except GgufkitError as error:
        return Check(_LOADING, "not run", f"{error.message} {error.hint}")
    advance, failures = reporter.task("Loading", len(folder.used)), list[str]()
    for model in folder.used:
        failures += mac.load_failures(model)
        advance(1)
    count = sum(len(model.functions) for model in folder.used)
    return Check.of(_LOADING, failures, f"{plural(count, 'function')} loaded on this Mac")


def folder_to_score(path: Path, name: str) -> OtherFormat:
    from ggufkit.coreml.weights import require_executable, with_folder_weights  # imports torch

    require_executable(folder := Folder.read(path))
    size = sum(size_of(model.path) for model in folder.used)
    return OtherFormat(name, path, size, partial(with_folder_weights, folder=folder))
