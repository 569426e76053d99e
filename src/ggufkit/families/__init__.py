"""The model families. Each is declared once, and conversion, calibration and verification all use that.

Every `Family` in a module of this package is supported: there is no list to add it to.
"""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TypeVar

from ggufkit.engine.network import Network
from ggufkit.families.config.rope_conflicts import refuse_rope_conflicts
from ggufkit.families.spec import Family
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import WITH_LLAMA_CPP, Config

Spec = TypeVar("Spec")

_TIED = "tie_word_embeddings"
# Their text model is built from its model_type, whatever class its config names.
_NESTS_ANY_CLASS = ("idefics3", "smolvlm")


def declared_in(package: str, kind: type[Spec]) -> list[Spec]:
    """Each once, though modules import each other's."""
    names = (
        module.name for module in pkgutil.iter_modules(import_module(package).__path__) if not module.ispkg
    )
    values = (value for name in names for value in vars(import_module(f"{package}.{name}")).values())
    return list({id(value): value for value in values if isinstance(value, kind)}.values())


@cache
def all_families() -> tuple[Family, ...]:
    return tuple(declared_in(__name__, Family))


def family_of_config(config: Config) -> tuple[Family, Config]:
    """The family, and the text model's config with that family's defaults."""
    if "text_config" in config:
        inner = config.section("text_config")
        outer = {key: config.fields[key] for key in (_TIED, "vocab_size", "vision_config") if key in config}
        candidates, text = [config, inner], inner.with_defaults(outer)
        if config.flag(_TIED, False):  # the head is the wrapper's
            text = replace(text, fields={**text.fields, _TIED: True})
    else:
        candidates, text = [config], config
    for candidate in candidates:
        classes, model_type = candidate.texts("architectures"), candidate.text("model_type", "")
        if candidate is not config and config.text("model_type", "") in _NESTS_ANY_CLASS:
            classes = []
        for family in sorted(all_families(), key=lambda family: not family.when):
            types = () if classes else (family.model_type, *family.other_model_types)
            is_named = set(classes) & set(family.classes) or model_type in types
            if is_named and (not family.when or family.when(text)):
                refuse_rope_conflicts(config, text, family.config_defaults)
                old = {new: text.fields[name] for name, new in family.old_fields.items() if name in text}
                text = replace(text, fields={**text.fields, **old})
                return family, family.respell(text).with_defaults(family.config_defaults)
    if not (named := ", ".join(config.texts("architectures")) or config.text("model_type", "")):
        raise GgufkitError(
            f"{config.path} names no architecture: it has neither `architectures` nor `model_type`."
        )
    raise GgufkitError(
        f"{config.path} describes the architecture {named}, which is not supported.",
        f"{WITH_LLAMA_CPP}\n`gguf convert --print-supported-models` lists those that are supported.",
    )


def known_family(model: Model) -> Family | None:
    """Several families may share an architecture. They differ, if at all, in having experts."""
    candidates = [family for family in all_families() if family.architecture == model.architecture]
    candidates = [family for family in candidates if family.recognises(model)]
    if model.purpose == "draft":
        candidates = [family.draft for family in candidates if family.draft]
    if model.hparam("expert_count") > 1:
        return next((family for family in candidates if family.has_experts), None)
    return min(candidates, key=lambda family: family.has_experts, default=None)


def network_of(model: Model) -> Network:
    """A projector's is that of its vision tower."""
    if model.purpose != "projector":
        return family_of_model(model).network(model)
    from ggufkit.families.projectors import vision_tower

    return vision_tower(model).network(model)


def family_of_model(model: Model) -> Family:
    if family := known_family(model):
        return family
    raise GgufkitError(
        f"There is no forward pass for the architecture {model.architecture}, so it cannot be calibrated.",
        f"Supported: {', '.join(sorted({family.architecture for family in all_families()}))}.\n"
        "For others, run llama-imatrix and pass its file to `gguf quantize --imatrix`.",
    )
