"""Making sure that all ranks have the same model and text, before any of their statistics are mixed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.format.digest import ContentDigest
from ggufkit.format.layout import Layout
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.quantize.writing import JOB_WEIGHTS
from ggufkit.runtime.group import Group, current_group
from ggufkit.storage.cache import cache_key, file_stamps

_IN_HUB_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40}/.+)")


def require_same_inputs(models: Sequence[Model], data: CalibrationData | None, threads: int) -> None:
    """Their paths may differ. Weights are read for this only where the ranks have copies of their own."""
    group, models = current_group(), [_unnamed(model) for model in models]
    group.require_same(lambda: {"another model": cache_key(map(_header, models))})
    for model in models:
        _require_same_weights(model, group, threads)
    group.require_same(lambda: {"another text": cache_key([repr(data and data.chunks).encode()])})


def _require_same_weights(model: Model, group: Group, threads: int) -> None:
    if group.agree(lambda: model.origin or _origins(model.files)):
        return
    commit = model.origin.partition("\n")[0]  # an adapter follows it
    if all(group.all_gather(commit)):
        group.require_same(lambda: {"another commit of the model": commit})
    # One rank may stream what another has in its cache, and then only the weights can be compared.
    content = ContentDigest(replace(model, origin=""), JOB_WEIGHTS)
    group.require_same(lambda: {"a model with other weights": content.digest(threads)})


def _unnamed(model: Model) -> Model:
    """A checkpoint is named after its folder."""
    keys = model.metadata.items()
    kept = {k: v for k, v in keys if k == "general.architecture" or not k.startswith("general.")}
    return replace(model, metadata=Metadata(kept))


def _header(model: Model) -> bytes:
    return Layout(model.metadata, model.tensors.values()).unsplit.header


def _origins(files: Iterable[Path]) -> list[str]:
    """A commit on the Hub, or one file that the ranks share, has the same content for all."""
    return sorted(
        (found[1] if (found := _IN_HUB_SNAPSHOT.search(file.as_posix())) else file_stamps([file]).decode())
        for file in files
        if file.exists()
    )
