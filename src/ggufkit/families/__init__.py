"""The model families. Each is declared once, and conversion, calibration and verification all use that."""

from ggufkit.families.family import Family
from ggufkit.families.llama import LLAMA, MISTRAL
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config

FAMILIES = (LLAMA, MISTRAL)


def family_of_config(config: Config) -> Family:
    classes, model_type = config.texts("architectures"), config.text("model_type", "")
    for family in FAMILIES:
        if set(classes) & set(family.classes) or (not classes and model_type == family.model_type):
            return family
    if not classes and not model_type:
        raise GgufkitError(
            f"{config.path} names no architecture: it has neither `architectures` nor `model_type`."
        )
    raise GgufkitError(
        f"{config.path} describes the architecture {', '.join(classes) or model_type}, which is not supported.",
        f"Supported: {', '.join(family.classes[0] for family in FAMILIES)}.",
    )


def known_family(model: Model) -> Family | None:
    if model.layer_setting("expert_count") > 1:
        return None
    return next((family for family in FAMILIES if family.architecture == model.architecture), None)


def family_of_model(model: Model) -> Family:
    if family := known_family(model):
        return family
    experts = " with experts" * (model.layer_setting("expert_count") > 1)
    raise GgufkitError(
        f"There is no forward pass for the architecture {model.architecture}{experts}, so it cannot be calibrated.",
        f"Supported: {', '.join(sorted({family.architecture for family in FAMILIES}))}. "
        "For others, run llama-imatrix and pass its file to `gguf quantize --imatrix`.",
    )
