"""The YAML at the top of a card, from which the Hub takes the licence, the tags and the model's origin."""

import re
from typing import Any

import yaml

from ggufkit.card.markdown import one_line
from ggufkit.format.metadata import Metadata, ValueType

_HUB_MODEL = re.compile(r"https://huggingface\.co/(\w[\w.-]*/\w[\w.-]*)", re.ASCII)
# These describe the source's files, and would list the repository under formats that it does not hold.
_FORMAT_TAGS = {"safetensors", "onnx", "transformers", "transformers.js", "pytorch", "tf", "jax", "peft"}


def text_of(metadata: Metadata, key: str) -> str:
    """Empty unless it is a string: another program's odd key is no reason to go without a card."""
    value = metadata.get(key)
    return one_line(value.data) if value and value.type is ValueType.STRING else ""


def _texts_of(metadata: Metadata, key: str) -> list[str]:
    value = metadata.get(key)
    return list(map(one_line, value.data)) if value and value.item_type is ValueType.STRING else []


def source_repository(metadata: Metadata) -> str | None:
    """Not `general.base_model`, which names what the source itself was trained from."""
    match = _HUB_MODEL.fullmatch(text_of(metadata, "general.source.repo_url"))
    return match[1] if match else None


def front_matter(metadata: Metadata) -> str:
    source, licences = source_repository(metadata), text_of(metadata, "general.license")
    tags = [tag for tag in _texts_of(metadata, "general.tags") if tag.lower() not in _FORMAT_TAGS]
    fields: dict[str, Any] = {
        "base_model": source,
        "base_model_relation": source and "quantized",
        "license": licences.split(",") if "," in licences else licences,
        "license_name": text_of(metadata, "general.license.name"),
        "license_link": text_of(metadata, "general.license.link"),
        "language": _texts_of(metadata, "general.languages"),
        "tags": list(dict.fromkeys(["gguf", *tags])),
    }
    given = {field: value for field, value in fields.items() if value}
    return f"---\n{yaml.safe_dump(given, allow_unicode=True, sort_keys=False)}---"
