"""The model families. Each is declared once, and conversion, calibration and verification all use that.

Every `Family` in a module of this package is supported: there is no list to add it to.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import TypeVar

from ggufkit.engine.network import Network
from ggufkit.families.config.rope_conflicts import refuse_rope_conflicts
from ggufkit.families.spec import Family
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError, UsageError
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


class UnknownClassError(GgufkitError):
    """No family has the checkpoint's class, though one may fit its tensors."""


def family_named(name: str) -> Family:
    """By a model_type or a class, in any letter case."""
    for family in sorted(all_families(), key=lambda family: bool(family.when)):
        names = (family.model_type, *family.other_model_types, *family.classes)
        if name.strip().lower() in map(str.lower, names):
            return family
    known = ", ".join(sorted({family.model_type for family in all_families()}))
    raise UsageError(f"There is no family named {name!r}.", f"The families are {known}.")


def name_of(family: Family) -> str:
    """For `family_named`. An encoder that shares its model_type with the whole model goes by its class."""
    is_reached = family.when or family_named(family.model_type).architecture == family.architecture
    return family.model_type if is_reached else family.classes[0]


def _text_config(config: Config) -> Config:
    if "text_config" not in config:
        return config
    outer = {key: config.fields[key] for key in (_TIED, "vocab_size", "vision_config") if key in config}
    text = config.section("text_config").with_defaults(outer)
    return (
        text.with_fields(**{_TIED: True}) if config.flag(_TIED, False) else text
    )  # the head is the wrapper's


def _matching(classes: list[str], model_type: str, text: Config) -> Family | None:
    for family in sorted(all_families(), key=lambda family: not family.when):
        if (
            set(classes) & set(family.classes)
            or (not classes and model_type in (family.model_type, *family.other_model_types))
        ) and (not family.when or family.when(text)):
            return family
    return None


def _stated_family(config: Config) -> Family | None:
    for candidate in (config, config.section("text_config")):
        classes, model_type = candidate.texts("architectures"), candidate.text("model_type", "")
        if candidate is not config and config.text("model_type", "") in _NESTS_ANY_CLASS:
            classes = []
        if family := _matching(classes, model_type, _text_config(config)):
            return family
    return None


def is_renamed(config: Config) -> bool:
    """Whether it is taken for a family only because the user says so."""
    return bool(config.family) and not _stated_family(config)


def family_of_config(config: Config) -> tuple[Family, Config]:
    """The family, and the text model's config with that family's defaults."""
    family, text = _stated_family(config), _text_config(config)
    if config.family:
        asked = (chosen := family_named(config.family)).model_type
        classes = [name for name in chosen.classes if name.lower() == config.family.strip().lower()]
        if family and family.model_type != asked:
            raise UsageError(
                f"{config.path} is of the family {family.model_type}, and cannot be taken for {asked}.",
                "Only a checkpoint of an unknown class needs --family.",
            )
        family = family or _matching(classes, asked, text)
    if family:
        refuse_rope_conflicts(config, text, family.config_defaults)
        old = {new: text.fields[name] for name, new in family.old_fields.items() if name in text}
        return family, family.respell(text.with_fields(**old)).with_defaults(family.config_defaults)
    if not (named := ", ".join(config.texts("architectures")) or config.text("model_type", "")):
        raise GgufkitError(
            f"{config.path} names no architecture: it has neither `architectures` nor `model_type`."
        )
    raise UnknownClassError(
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
