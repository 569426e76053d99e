"""Taking a transformers or PEFT model in memory wherever a checkpoint is taken.

Its configs, its tokenizer and any adapter are saved to a hidden folder, and its weights stay where they are.
The result is the one that a saved model gives.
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
from ggufkit.sources.hub.session import hub_session
from ggufkit.sources.location import Repository, hub_repository
from ggufkit.sources.processor import ALONE, NESTED
from ggufkit.storage.disks import disk_folder
from ggufkit.storage.staging import Staging

_ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_WRAPPED_PARTS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


@contextmanager
def prepared(
    source: Source, compute: Compute, reporter: Reporter, needs_files: bool = False
) -> Iterator[Source]:
    """The source as a path or a Hub id. With `needs_files`, a model in memory saves its weights too.

    Until the block ends, the caller's torch modes are set aside, and a Hub branch stays at one commit.
    """
    with default_torch_modes(), hub_session(compute.max_memory):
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
            stored = _store(model, source, staging.path, needs_files, reporter)
            folder = Path(stored.model)
            if source.base is None:
                _inherit_card(str(model.name_or_path), Path(stored.base or folder), reporter)
                _inherit_processor(model, folder, Path(stored.base or folder))
            yield stored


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


def _store(model: Any, source: Source, parent: Path, needs_files: bool, reporter: Reporter) -> Source:
    """As a folder, with the base and the weights that go with it."""
    from ggufkit.convert.naming import name_of
    from ggufkit.pipeline.live_weights import store_model  # imports torch
    from ggufkit.verify.source_model import quiet_transformers

    # It has probably been trained since it was loaded, so it must not pass for what it was loaded from.
    name = name_of(Repository(Path(str(model.name_or_path)), Reporter())) if model.name_or_path else "model"
    folder, is_adapter = parent / "model" / f"{name}-finetune", hasattr(model, "get_base_model")
    tokenizer: Any = source.tokenizer
    stored, base = replace(source, model=folder, tokenizer=None), source.base
    try:
        with quiet_transformers():
            tokenizer.save_pretrained(folder)
            if not is_adapter:
                return replace(stored, weights=store_model(model, None, folder, needs_files, reporter))
            adapter = _only_adapter(model)
            model.save_pretrained(
                folder, selected_adapters=[adapter], save_embedding_layers=bool(base) and "auto"
            )
            for path in (folder / adapter).glob("*"):  # where PEFT puts any but the default one
                path.replace(folder / path.name)
            if base is None:
                inner, base = model.get_base_model(), parent / "base" / name
                weights = store_model(inner, _unadapted_state(inner), base, needs_files, reporter)
                stored = replace(stored, base=base, weights=weights)
    except GgufkitError:
        raise
    except Exception as error:  # each library has its own for a full disk
        raise GgufkitError(f"The model could not save itself in {parent.parent}: {error}") from error
    return stored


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


def _unadapted_state(model: Any) -> dict[str, Any]:
    """As it was before PEFT wrapped its layers."""
    return {
        _WRAPPED_PARTS.sub("", name): values
        for name, values in model.state_dict().items()
        if not _ADAPTER_PARTS.search(name)
    }
