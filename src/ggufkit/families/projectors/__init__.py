"""Vision and audio towers, with their projectors. Every `Tower` in a module of this package is supported."""

from functools import cache

from ggufkit.families import declared_in
from ggufkit.families.projectors.spec import MODALITIES, Modality, Tower
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config


@cache
def all_towers() -> tuple[Tower, ...]:
    return tuple(declared_in(__name__, Tower))


def tower_of_config(config: Config, modality: Modality) -> Tower | None:
    names = config.text("model_type", ""), config.section(f"{modality}_config").text("model_type", "")
    return next((tower for tower in all_towers() if tower.modality == modality and tower.fits(*names)), None)


def projector_types(model: Model) -> dict[Modality, str]:
    """Of each tower in an mmproj file."""
    keys = model.metadata
    return {
        modality: keys.scalar("clip.projector_type", str, "")
        or keys.scalar(f"clip.{modality}.projector_type", str, "")
        for modality in MODALITIES
        if keys.scalar(f"clip.has_{modality}_encoder", bool, False)
    }


def towers_of_model(model: Model) -> dict[Modality, Tower]:
    """Those of an mmproj file that are known."""
    types = projector_types(model)
    return {t.modality: t for t in all_towers() if types.get(t.modality) == t.projector_type}


def vision_tower(model: Model) -> Tower:
    if tower := towers_of_model(model).get("vision"):
        return tower
    if kind := projector_types(model).get("vision"):
        raise GgufkitError(f"There is no forward pass for a projector of the type {kind}.")
    raise GgufkitError("The projector has no vision tower, so it cannot be run on images.")
