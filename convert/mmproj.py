"""The projector: a checkpoint's vision and audio towers, as one lazy model for llama.cpp's mtmd."""

import re
from collections.abc import Mapping

from ggufkit.convert.tensors import TOWER_MODULES, StoredTensors, map_table, module_name, report_left_out
from ggufkit.families.projectors import tower_of_config
from ggufkit.families.projectors.spec import MODALITIES, Modality, Settings, Tower
from ggufkit.format.metadata import Metadata, boolean, string
from ggufkit.format.model import Model, Tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import WITH_LLAMA_CPP, Config
from ggufkit.sources.processor import ALONE, NESTED, processor_settings

_INPUTS = {"vision": "Images", "audio": "Audio"}
_NOT_FOR_PROJECTORS = ("general.architecture", "general.type", "general.sampling.")


def tower_modalities(config: Config, weights: Mapping[str, Tensor]) -> list[Modality]:
    modules = set(map(module_name, weights)) - {"multi_modal_projector"}  # which either kind may have
    return [
        modality
        for modality in MODALITIES
        if f"{modality}_config" in config or any(map(TOWER_MODULES[modality].fullmatch, modules))
    ]


def open_projector(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], text: Model, is_required: bool, reporter: Reporter
) -> Model | None:
    """The text model is of use without it, so a tower that cannot be converted is only a warning."""
    towers: list[tuple[Tower, Model]] = []
    failures: list[tuple[Modality, GgufkitError]] = []
    for modality in tower_modalities(checkpoint.config, weights):
        try:
            towers.append(_open_tower(checkpoint, modality, weights, text, reporter))
        except GgufkitError as error:
            failures.append((modality, error))
    if is_required and failures and (not towers or failures[0][0] == "vision"):
        raise failures[0][1]
    if is_required and not towers:
        raise GgufkitError(f"{checkpoint.repository} has no vision or audio tower, so it has no projector.")
    for modality, failure in failures:
        reporter.warn(
            f"{_INPUTS[modality]} will not work, because the {modality} tower is left out. {failure.message}"
        )
    if not towers:
        return None
    metadata = Metadata({"general.architecture": string("clip"), "general.type": string("mmproj")})
    metadata |= {
        key: value
        for key, value in text.metadata.items()
        if key.startswith("general.") and not key.startswith(_NOT_FOR_PROJECTORS)
    }
    tensors: dict[str, Tensor] = {}
    for tower, model in towers:
        own = f"{tower.modality}." * (len(towers) > 1)
        metadata |= {f"clip.{own}projector_type": string(tower.projector_type), **model.metadata}
        tensors |= model.tensors
    return Model(metadata, tensors, checkpoint.files)


def _open_tower(
    checkpoint: Checkpoint, modality: Modality, weights: Mapping[str, Tensor], text: Model, reporter: Reporter
) -> tuple[Tower, Model]:
    config = checkpoint.config
    if config.text("model_type", "") == "gemma4_unified":
        raise GgufkitError("llama.cpp's build 9222 lacks Gemma 4's unified projector.", WITH_LLAMA_CPP)
    if not (tower := tower_of_config(config, modality)):
        kind = config.section(f"{modality}_config").text(
            "model_type", config.text("model_type", "this model")
        )
        raise GgufkitError(f"The {modality} tower of {kind} is not supported.", WITH_LLAMA_CPP)
    own = {
        name: tensor
        for name, tensor in weights.items()
        if TOWER_MODULES[modality].fullmatch(module_name(name))
    }
    if not own:
        raise GgufkitError("The config describes one, but the weights lack it.")
    stated = processor_settings(checkpoint, modality)
    processor = stated or Config(config.path.with_name(ALONE), tower.published_processor)
    settings = Settings(
        config,
        config.section(f"{modality}_config").with_defaults(tower.config_defaults),
        processor.with_defaults(tower.processor_defaults),
        text,
        tuple(own),
    )
    description = tower.describe(settings, reporter)
    metadata = Metadata(
        {"general.architecture": string("clip"), f"clip.has_{modality}_encoder": boolean(True)}
    )
    metadata |= {f"clip.{modality}.{key}": value for key, value in description.hparams.items()}
    metadata |= description.other_keys
    for pattern, what in description.unused.items():
        if unused := [own.pop(name) for name in list(own) if re.search(pattern, name)]:
            report_left_out({what: unused}, reporter)
    hparams, stored = tower.hparams(Model(metadata, {})), StoredTensors(tower, own)
    hparams.model.tensors.update({tensor.name: tensor for tensor in description.tensors})
    mapped = map_table(tower, hparams, stored)
    report_left_out(mapped.checked(stored.unused(), config, tower.projector_type), reporter)
    hparams.model.tensors.update(mapped.tensors)
    if tower.check:
        tower.check(tower.network(hparams.model), reporter)
    if not stated:
        reporter.warn(
            f"{checkpoint.repository} has no {modality} settings in {ALONE} or {NESTED}, so the projector "
            "gets those of the published models. If it was trained with others, save its processor there."
        )
    return tower, hparams.model
