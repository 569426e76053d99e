"""A model card's YAML, from which the Hub takes the license, the tags and the base model."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from ggufkit.families.projectors import projector_types
from ggufkit.format.metadata import Metadata, ValueType
from ggufkit.format.model import Model

_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_HUB_MODEL = re.compile(r"https://huggingface\.co/(\w[\w.-]*/\w[\w.-]*)", re.ASCII)
# The Hub would list the repository under these libraries and formats, and offer code that cannot load it.
_LOADERS = frozenset(
    """transformers transformers.js sentence-transformers adapter-transformers peft lora qlora
    diffusers setfit pytorch tf tensorflow jax flax keras rust safetensors onnx openvino coreml
    tflite litert executorch mlx nemo vllm sglang mistral-common text-generation-inference
    text-embeddings-inference tensorrt ctranslate2 tensorboard bitsandbytes bnb gptq awq exl2
    exl3 fp8 compressed-tensors 4-bit 8-bit custom_code autotrain_compatible
    endpoints_compatible generated_from_trainer""".split()  # noqa: SIM905
)
_TEXT_TASKS = frozenset(
    """text-generation translation summarization question-answering sentence-similarity feature-extraction
    text-classification token-classification zero-shot-classification text-ranking fill-mask""".split()  # noqa: SIM905
)
# True only of a repository that has a projector.
_MULTIMODAL_TASKS = frozenset(
    """image-text-to-text image-to-text visual-question-answering audio-text-to-text video-text-to-text
    any-to-any""".split()  # noqa: SIM905
)
_EMBEDDING_TASKS = ("sentence-similarity", "feature-extraction")
_LICENSE_NAME = re.compile(r"licen[cs]e|copying|notice|terms|policy|agreement|eula", re.I)


def one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(char) in _UNPRINTABLE else char for char in text).strip()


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


def front_matter(model: Model, other_files: Collection[str], projector: Model | None) -> str:
    """`other_files` names the files that are published with the card."""
    metadata = model.metadata
    source, licenses = source_repository(metadata), text_of(metadata, "general.license")
    tags, link = _texts_of(metadata, "general.tags"), text_of(metadata, "general.license.link")
    modalities = projector_types(projector) if projector else {}
    task = _pipeline_tag(tags, model.purpose, modalities)
    if link and not re.match(r"https?://", link, re.I) and unquote(link) not in other_files:
        link = f"https://huggingface.co/{source}/blob/main/{quote(link, safe='/%#')}" if source else ""
    fields: dict[str, Any] = {
        "base_model": source,
        "base_model_relation": source and "quantized",
        "license": licenses.split(",") if "," in licenses else licenses,
        "license_name": text_of(metadata, "general.license.name"),
        "license_link": link,
        "language": _texts_of(metadata, "general.languages"),
        "pipeline_tag": task,
        "tags": _other_tags(tags, task, bool(modalities)),
    }
    given = {field: value for field, value in fields.items() if value}
    return f"---\n{yaml.safe_dump(given, allow_unicode=True, sort_keys=False)}---"


def _pipeline_tag(tags: Sequence[str], purpose: str, modalities: Collection[str]) -> str | None:
    """GGUF has no key for it: converters put it last in `general.tags`."""
    task = next((tag for tag in reversed(tags) if tag in _TEXT_TASKS | _MULTIMODAL_TASKS), None)
    if purpose == "reranker":
        return "text-ranking"
    if modalities and purpose == "decoder":  # llama.cpp takes no video, and writes only text
        return "image-text-to-text" if "vision" in modalities else "audio-text-to-text"
    if task and purpose == "embedding" and task not in _EMBEDDING_TASKS:
        return "feature-extraction"  # such as fill-mask, whose head the file does not hold
    return "text-generation" if task in _MULTIMODAL_TASKS else task


def _other_tags(tags: Sequence[str], task: str | None, has_projector: bool) -> list[str]:
    """Those of the source's tags that are true of a repository of GGUF files."""
    wrong = _LOADERS | _MULTIMODAL_TASKS | {"fill-mask", task}
    wrong |= set() if has_projector else {"multimodal", "vision"}
    kept = [tag for tag in tags if tag.lower() not in wrong and not tag.startswith("base_model:")]
    return list(dict.fromkeys(["gguf", *kept]))


def license_file(link: str, files: Iterable[Path]) -> Path | None:
    """The license that a card links to by file name, which must be published with the card.

    Someone else's card must not have us publish any other file, by its name or through a link.
    """
    if not _LICENSE_NAME.search(name := unquote(link)):
        return None
    named = (path for path in files if path.name == name and path.is_file())
    # The Hub's cache is made of links to its blobs.
    safe = (path for path in named if not path.is_symlink() or path.resolve().parent.name == "blobs")
    return next(safe, None)
