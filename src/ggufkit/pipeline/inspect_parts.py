"""What a summary says of the files that run together: what each is, and what it belongs to."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ggufkit.convert.options import MMPROJ, MTP
from ggufkit.families.bert import segment_warning
from ggufkit.families.projectors import projector_types
from ggufkit.format.adapter import lora_pairs
from ggufkit.format.model import Model
from ggufkit.pipeline.siblings import Sibling, models_beside, parts_beside
from ggufkit.runtime.errors import GgufkitError
from ggufkit.verify.pairing import deepstack_count, output_size


def describe_parts(model: Model, path: Path | None) -> dict[str, Any]:
    """A field is null where it does not apply. A file on the Hub has no `path`, and nothing beside it."""
    fields: dict[str, Callable[[Model, Path | None], Any]] = {
        "belongs_to": _belongs_to,
        "other_files": _other_files,
        "towers": _towers,
        "adapter": _adapter,
        "prediction_layers": lambda model, _: model.hparam("nextn_predict_layers") or None,
        "warning": lambda model, _: segment_warning(model) if model.purpose == "reranker" else None,
    }
    summary = dict.fromkeys(fields)
    for name, find in fields.items():
        with suppress(GgufkitError):  # a mistyped key must not stop the one command that can show it
            summary[name] = find(model, path)
    return summary


def _belongs_to(model: Model, path: Path | None) -> dict[str, Any] | None:
    """The model's name, and its files that are beside this one."""
    if model.purpose == "adapter":
        name, url = (
            model.metadata.optional(f"general.base_model.0.{key}", str) for key in ("name", "repo_url")
        )
        return {"name": name, "url": url, "files": []}
    if model.purpose not in ("projector", "draft"):
        return None
    name, url = (model.metadata.optional(f"general.{key}", str) for key in ("name", "source.repo_url"))
    return {"name": name, "url": url, "files": list(map(_file, models_beside(path, model) if path else ()))}


def _other_files(model: Model, path: Path | None) -> list[dict[str, Any]]:
    return [_file(each) for name in (MMPROJ, MTP) if path for each in parts_beside(path, model, name)]


def _file(sibling: Sibling) -> dict[str, Any]:
    size = sum(path.stat().st_size for path in sibling.model.files)
    problems = sibling.problems + ["their general.name differs"] * bool(sibling.other_name)
    return {"path": str(sibling.path), "purpose": sibling.model.purpose, "size": size, "problems": problems}


def _towers(model: Model, path: Path | None) -> dict[str, Any] | None:
    if model.purpose != "projector":
        return None
    return {
        modality: {
            "type": name or None,
            "layers": model.hparam(f"{modality}.block_count"),
            "patch_size": model.hparam(f"{modality}.patch_size") or None,
            "deepstack_layers": deepstack_count(model) if modality == "vision" else 0,
            "output_size": output_size(model, modality),
        }
        for modality, name in projector_types(model).items()
    }


def _adapter(model: Model, path: Path | None) -> dict[str, Any] | None:
    if model.purpose != "adapter":
        return None
    pairs = lora_pairs(model).values()
    return {"matrices": len(pairs), "ranks": sorted({pair.rank for pair in pairs})}
