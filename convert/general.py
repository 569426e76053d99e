"""The `general.*` keys: the model's name, what its card says, and its sampling defaults."""

import re
from pathlib import Path
from typing import Any

import gguf
import yaml

from ggufkit.format.metadata import Metadata, f32, i32, string, strings, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import read_json_object, read_text
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.S | re.M)
_HUB = "https://huggingface.co"
_CARD, _GENERATION = "README.md", "generation_config.json"
_CARD_TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_SAMPLING = {
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}


def general_metadata(checkpoint: Checkpoint, name: str, weight_count: int, reporter: Reporter) -> Metadata:
    keys = Metadata({"type": string("model"), "name": string(name)})
    *_, basename, finetune, version, size = gguf.Metadata.get_model_id_components(
        checkpoint.name, weight_count
    )
    if weight_count and not size:
        size = gguf.size_label(weight_count, 0, 0, 0)
    parts = {"basename": basename, "finetune": finetune, "version": version, "size_label": size}
    keys |= {key: string(text) for key, text in parts.items() if text}
    if checkpoint.hub_id:
        keys["source.repo_url"] = string(f"{_HUB}/{checkpoint.hub_id}")
    keys |= _card_keys(_read_card(checkpoint.folder_with(_CARD) / _CARD, reporter))
    keys |= _sampling_keys(checkpoint.folder_with(_GENERATION) / _GENERATION)
    return Metadata((f"general.{key}", value) for key, value in keys.items())


def _read_card(path: Path, reporter: Reporter) -> dict[str, Any]:
    """A broken card does not change the model, so it costs only its own keys."""
    if not path.is_file():
        return {}
    try:
        front = _FRONT_MATTER.match(read_text(path, reporter))
        # This loader keeps every value a string: to the others, Norwegian's code `no` is false.
        card = yaml.load(front[1], yaml.BaseLoader) if front else {}
    except (yaml.YAMLError, GgufkitError, RecursionError) as error:
        reporter.warn(f"The model card {path} cannot be read, so its licence and tags are left out: {error}")
        return {}
    return card if isinstance(card, dict) else {}


def _card_keys(card: dict[str, Any]) -> Metadata:
    def texts(*fields: str) -> list[str]:
        values = [card.get(field) for field in fields]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return list(
            dict.fromkeys(item for item in items if isinstance(item, str) and item not in ("", "null", "~"))
        )

    keys = Metadata(
        {key: string(",".join(texts(field))) for field, key in _CARD_TEXTS.items() if texts(field)}
    )
    for key, items in {
        "tags": texts("tags", "pipeline_tag"),
        "languages": texts("language", "languages"),
    }.items():
        if items:
            keys[key] = strings(items)
    for key, field, address in (
        ("base_model", "base_model", _HUB),
        ("dataset", "datasets", f"{_HUB}/datasets"),
    ):
        for index, reference in enumerate(texts(field)):
            keys[f"{key}.count"] = u32(index + 1)
            keys[f"{key}.{index}.name"] = string(reference.rstrip("/").rpartition("/")[2])
            if parts := re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", reference):
                keys[f"{key}.{index}.organization"] = string(parts[1])
                keys[f"{key}.{index}.repo_url"] = string(f"{address}/{reference}")
    return keys


def _sampling_keys(path: Path) -> Metadata:
    config = Config(path, read_json_object(path) if path.is_file() else {})
    keys = Metadata(
        {f"sampling.{key}": f32(config.real(field)) for field, key in _SAMPLING.items() if field in config}
    )
    if "top_k" in config:
        keys["sampling.top_k"] = i32(int(config.real("top_k")))
    return keys
