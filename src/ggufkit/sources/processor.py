"""The settings of a checkpoint's image processor or feature extractor."""

from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import Config

NESTED, ALONE = "processor_config.json", "preprocessor_config.json"
_SECTIONS = {"vision": ("image_processor",), "audio": ("feature_extractor", "audio_processor")}
_CLASS_FIELDS = {"vision": "image_processor_type", "audio": "feature_extractor_type"}


def processor_settings(checkpoint: Checkpoint, modality: str) -> Config | None:
    """transformers 5 nests them in one file, which it prefers to 4's own. An adapter's come first."""
    checkpoint.fetch([NESTED, ALONE])
    for folder in dict.fromkeys((checkpoint.repository.folder, checkpoint.base.folder)):
        if (folder / NESTED).is_file():
            whole = Config.read(folder / NESTED)
            if section := next((name for name in _SECTIONS[modality] if name in whole), None):
                return whole.section(section)
        if (folder / ALONE).is_file() and _is_for(alone := Config.read(folder / ALONE), modality):
            return alone
    return None


def _is_for(settings: Config, modality: str) -> bool:
    """A model with two towers has one such file. Old image processors are called feature extractors."""
    if "sampling_rate" in settings or modality == "audio":
        return _CLASS_FIELDS[modality] in settings
    return True
