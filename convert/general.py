"""The `general.*` keys: the model's name, what its model card says, and its sampling defaults."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gguf
import yaml

from ggufkit.convert.naming import run_folder
from ggufkit.format.metadata import Metadata, f32, i32, string, strings, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import base_name, is_hub_id, is_local_path
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_json_object, read_text
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository

_GENERATION = "generation_config.json"
_SAMPLING = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.S | re.M)
_NULLS = ("", "~", "null", "Null", "NULL")
_HUB_URL = "https://huggingface.co"
_CARD = "README.md"
_CARD_TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}


def general_metadata(checkpoint: Checkpoint, name: str, weight_count: int, reporter: Reporter) -> Metadata:
    repository = checkpoint.repository
    keys = Metadata({"type": string("model"), "name": string(name)})
    *_, basename, finetune, version, size = gguf.Metadata.get_model_id_components(name, weight_count)
    size = size or gguf.Metadata.get_model_id_components(base_name(repository.name), weight_count)[-1]
    if weight_count and not size:
        size = gguf.size_label(weight_count, 0, 0, 0)
    parts = {"basename": basename, "finetune": finetune, "version": version, "size_label": size}
    keys |= {key: string(text) for key, text in parts.items() if text}
    if repository.hub_id:
        keys["source.repo_url"] = string(f"{_HUB_URL}/{repository.hub_id}")
    keys |= _card_keys(_checkpoint_card(checkpoint, reporter))
    keys |= _sampling_keys(checkpoint.folder_with(_GENERATION) / _GENERATION, reporter)
    return Metadata((f"general.{key}", value) for key, value in keys.items())


def adapter_metadata(checkpoint: Checkpoint, name: str, reporter: Reporter) -> Metadata:
    """An adapter's own file holds nothing of its base, so only its own card counts."""
    repository, base = checkpoint.repository, checkpoint.base
    keys = Metadata({"type": string("adapter"), "name": string(name)})
    if repository.hub_id:
        keys["source.repo_url"] = string(f"{_HUB_URL}/{repository.hub_id}")
    keys |= _card_keys(card_of(repository, reporter) | {"base_model": base.hub_id or base.name})
    return Metadata((f"general.{key}", value) for key, value in keys.items())


def _sampling_keys(path: Path, reporter: Reporter) -> Metadata:
    """These are only defaults, so one that is not a number is left out."""
    config = Config(path, read_json_object(path) if path.is_file() else {})
    keys = Metadata()
    for field, key in _SAMPLING.items():
        if field not in config:
            continue
        try:
            number = config.real(field)
        except GgufkitError as error:
            reporter.warn(f"{error.message} It is left out.")
            continue
        keys[f"sampling.{key}"] = i32(int(min(max(number, 0), 2**31 - 1))) if key == "top_k" else f32(number)
    return keys


def _checkpoint_card(checkpoint: Checkpoint, reporter: Reporter) -> dict[str, Any]:
    """A merged model holds its base's weights, so the base's licence stands unless the adapter has one."""
    card = card_of(checkpoint.repository, reporter)
    if not checkpoint.adapter:
        return card
    base = card_of(checkpoint.base, reporter)
    inherited = ["language", "pipeline_tag"] + ([] if card.get("license") else list(_CARD_TEXTS))
    card = {field: base[field] for field in inherited if field in base} | card
    # PEFT writes the base as the trainer named it, which may be a path on that machine.
    return card | {"base_model": checkpoint.base.hub_id or checkpoint.base.name}


def card_of(repository: Repository, reporter: Reporter) -> dict[str, Any]:
    """The fields of its front matter. A link to a file of a Hub repository becomes a whole address."""
    repository.fetch([_CARD])
    card = _read_card(repository.folder / _CARD, reporter)
    if not card and (run := run_folder(repository)):  # trainers write one card for all of a run's steps
        card = _read_card(run / _CARD, reporter)
    link = card.get("license_link")
    if isinstance(link, str) and not re.match(r"\s*https?://", link, re.I):
        name = link.strip().removeprefix("./")
        if repository.hub_id and not is_local_path(name):
            card["license_link"] = f"{_HUB_URL}/{repository.hub_id}/blob/main/{quote(name, safe='/%#')}"
        else:
            card["license_link"] = base_name(name)
    return card


def _read_card(path: Path, reporter: Reporter) -> dict[str, Any]:
    """A broken card does not change the model, so it costs only its own keys."""
    if not path.is_file():
        return {}
    try:
        front = _FRONT_MATTER.match(read_text(path, reporter))
        # This loader keeps every value a string: to the others, Norwegian's code `no` is false.
        card = yaml.load(front[1], yaml.BaseLoader) if front else {}
    except (yaml.YAMLError, GgufkitError, RecursionError) as error:
        cause = " ".join(getattr(error, "message", str(error)).split())
        reporter.warn(f"The model card {path} cannot be read, so its licence and tags are left out: {cause}")
        return {}
    fields = card.items() if isinstance(card, dict) else ()
    return {field: value for field, value in fields if value not in _NULLS}


def _card_keys(card: dict[str, Any]) -> Metadata:
    def texts(*fields: str) -> list[str]:
        values = [card.get(field) for field in fields]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        stripped = (item.strip() for item in items if isinstance(item, str))
        return list(dict.fromkeys(item for item in stripped if item not in _NULLS))

    def names(*fields: str) -> list[str]:
        return [base_name(text) if is_local_path(text) else text for text in texts(*fields)]

    keys = Metadata(
        {key: string(",".join(names(field))) for field, key in _CARD_TEXTS.items() if texts(field)}
    )
    # The task goes last, as in llama.cpp's converter, and a card finds it there again.
    task = names("pipeline_tag")
    tags = [
        tag for tag in names("tags") if tag not in task and not tag.startswith(("base_model:", "dataset:"))
    ]
    for key, items in {"tags": tags + task, "languages": names("language", "languages")}.items():
        if items:
            keys[key] = strings(items)
    for key, field, address in (
        ("base_model", "base_model", _HUB_URL),
        ("dataset", "datasets", f"{_HUB_URL}/datasets"),
    ):
        for index, reference in enumerate(texts(field)):
            keys[f"{key}.count"] = u32(index + 1)
            keys[f"{key}.{index}.name"] = string(base_name(reference))
            if is_hub_id(reference):
                keys[f"{key}.{index}.organization"] = string(reference.partition("/")[0])
                keys[f"{key}.{index}.repo_url"] = string(f"{address}/{reference}")
    return keys
