"""Taking a transformers or PEFT model in memory wherever a checkpoint is taken.

The model saves itself to a hidden folder. Only transformers knows how its tensors in memory map to a
checkpoint's, so the result is the one that a saved model gives.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufkit.pipeline.scheduler import existing_folder
from ggufkit.pipeline.specs import Compute, Source
from ggufkit.publish.card.front_matter import license_file
from ggufkit.runtime.errors import GgufkitError, UsageError, file_errors
from ggufkit.runtime.paths import is_hub_id
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.torch_modes import default_torch_modes
from ggufkit.sources.location import Repository, hub_repository
from ggufkit.sources.processor import ALONE, NESTED
from ggufkit.storage.disks import disk_folder
from ggufkit.storage.staging import Staging

_ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_WRAPPED_PARTS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SHARD_SIZE = "2GB"  # what saving copies from a GPU at once


@contextmanager
def on_disk(source: Source, compute: Compute, reporter: Reporter) -> Iterator[Source]:
    """The source as a path or a Hub id. The caller's torch modes are set aside until the block ends."""
    with default_torch_modes():
        if source.model is None or isinstance(source.model, str | os.PathLike):
            if source.tokenizer is not None:
                raise UsageError("`tokenizer` goes with a model in memory, not with a path.")
            yield source
            return
        model = _unwrapped(source.model, source.tokenizer)
        parent = existing_folder(compute.work_dir or disk_folder())
        with file_errors("save the model in", parent):
            staging = Staging(parent)
        with staging:
            folder, base = _save(model, source.tokenizer, source.base, staging.path)
            if source.base is None:
                _inherit_card(str(model.name_or_path), base or folder, reporter)
                _inherit_processor(model, folder, base or folder)
            yield replace(source, model=folder, base=base, tokenizer=None)


def _unwrapped(model: Any, tokenizer: Any) -> Any:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    while names := [name for name in ("_orig_mod", "module") if name in getattr(model, "_modules", ())]:
        model = model._modules[names[0]]
    if not hasattr(model, "save_pretrained") or not hasattr(model, "state_dict"):
        raise UsageError(
            f"A model is a path, a Hub id, or a transformers or PEFT model, not {type(model).__name__}."
        )
    if not hasattr(tokenizer, "save_pretrained"):
        raise UsageError("A model in memory needs its tokenizer.", "Pass it as `tokenizer=`.")
    return model


def _save(model: Any, tokenizer: Any, base: Any, parent: Path) -> tuple[Path, Any]:
    """The model's folder, and the base to go with it."""
    from ggufkit.convert.naming import name_of
    from ggufkit.verify.source_model import quiet_transformers

    # It has probably been trained since it was loaded, so it must not pass for what it was loaded from.
    name = name_of(Repository(Path(str(model.name_or_path)), Reporter())) if model.name_or_path else "model"
    folder, is_adapter = parent / "model" / f"{name}-finetune", hasattr(model, "get_base_model")
    try:
        with quiet_transformers():
            tokenizer.save_pretrained(folder)
            if not is_adapter:
                model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
                return folder, base
            adapter = _only_adapter(model)
            model.save_pretrained(
                folder, selected_adapters=[adapter], save_embedding_layers=bool(base) and "auto"
            )
            for path in (folder / adapter).glob("*"):  # where PEFT puts any but the default one
                path.replace(folder / path.name)
            if base is None:
                _save_base(model.get_base_model(), base := parent / "base" / name)
    except GgufkitError:
        raise
    except Exception as error:  # each library has its own for a full disk
        raise GgufkitError(f"The model could not save itself in {parent.parent}: {error}") from error
    return folder, base


def _inherit_card(origin: str, folder: Path, reporter: Reporter) -> None:
    """A model in memory has no card, and the licence of the weights that it was loaded from still holds."""
    from ggufkit.convert.general import card_of
    from ggufkit.convert.naming import name_of

    if not origin:
        return
    try:
        source = _repository(origin, reporter)
        card = card_of(source, reporter)
    except GgufkitError as error:
        reporter.warn(
            f"The file will name no licence, for the card of {origin} cannot be read: {error.message}"
        )
        return
    fields = {field: card[field] for field in _INHERITED if field in card}
    fields["base_model"] = source.hub_id or name_of(source)
    (folder / "README.md").write_text(f"---\n{json.dumps(fields, ensure_ascii=False)}\n---\n", "utf-8")
    link = fields.get("license_link")
    if isinstance(link, str) and (license_path := license_file(link, source.folder.glob("*"))):
        shutil.copyfile(license_path, folder / license_path.name)


def _inherit_processor(model: Any, saved: Path, folder: Path) -> None:
    """A plain tokenizer saves no settings for the towers. Those that the model was loaded with still hold."""
    origin, names = str(model.name_or_path), (NESTED, ALONE)
    has_tower = any(getattr(model.config, f"{kind}_config", None) for kind in ("vision", "audio"))
    if not origin or not has_tower or any((saved / name).exists() for name in names):
        return
    with suppress(GgufkitError, OSError):  # conversion then warns that it has none
        (source := _repository(origin, Reporter())).fetch(names)
        for name in (name for name in names if (source.folder / name).is_file()):
            shutil.copyfile(source.folder / name, folder / name)


def _repository(origin: str, reporter: Reporter) -> Repository:
    is_remote = is_hub_id(origin) and not Path(origin).is_dir()
    return hub_repository(origin, None, Reporter(), ()) if is_remote else Repository(Path(origin), reporter)


def _only_adapter(model: Any) -> str:
    status = model.get_model_status()
    if status.merged_adapters or status.enabled is not True or len(status.active_adapters) != 1:
        raise GgufkitError(
            "A PEFT model must have exactly one adapter active, enabled and not merged.",
            "Or pass what `merge_and_unload()` returns.",
        )
    return str(status.active_adapters[0])


def _save_base(model: Any, folder: Path) -> None:
    """As it was before PEFT wrapped its layers."""
    weights = {
        _WRAPPED_PARTS.sub("", name): values
        for name, values in model.state_dict().items()
        if not _ADAPTER_PARTS.search(name)
    }
    model.save_pretrained(folder, state_dict=weights, max_shard_size=_SHARD_SIZE)
