"""What a tower declares."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ggufkit.engine.hparams import Hparams, count_key
from ggufkit.engine.network import Network
from ggufkit.families.spec import Description, ModelSpec
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

Modality = Literal["vision", "audio"]
MODALITIES: tuple[Modality, ...] = ("vision", "audio")
Size = tuple[int, int]  # width and height, in pixels


class TowerHparams(Hparams):
    projection_dim = count_key("projection_dim")  # the text model's hidden size

    @property
    def rms_epsilon(self) -> float:
        return self.real("attention.layer_norm_epsilon")

    @property
    def vocab_size(self) -> int:
        """The values that it gives for each token."""
        return self.projection_dim

    def size_of(self, name: str, tensor: str, axis: int) -> int:
        """From a key of our own. A file from elsewhere has the size only in a tensor's shape."""
        shape = found.shape if (found := self.model.tensors.get(tensor)) else ()
        return self.count(name, 0) or math.prod(shape[axis : axis + 1])


class VisionHparams(TowerHparams):
    key_prefix = "vision."
    image_size = count_key("image_size")
    patch_size = count_key("patch_size")
    merge_size = count_key("projector.scale_factor", 1)  # the side of the square of patches in one token

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.merge_size**2

    def channels(self, name: str) -> np.ndarray:
        """`image_mean` or `image_std`."""
        value = self.model.metadata.get(self.key(name))
        if value is None or np.shape(value.data) != (3,):
            raise GgufkitError(f"The key {self.key(name)} is missing, or is not three numbers.")
        return np.asarray(value.data, np.float32)


@dataclass(frozen=True)
class Tile:
    """What the tower takes at once: the image resized to `size`, or the part `box` of that.

    `before` and `after` are the text that llama.cpp puts around its embeddings.
    """

    size: Size
    before: str = ""
    after: str = ""
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom
    padded: bool = False  # the image keeps its proportions, in the middle of a black one of `size`

    @property
    def extent(self) -> Size:
        return (self.box[2] - self.box[0], self.box[3] - self.box[1]) if self.box else self.size


@dataclass(frozen=True)
class Settings:
    """A checkpoint's settings for one tower, with transformers' defaults."""

    model: Config  # the whole of config.json
    tower: Config  # its vision_config or audio_config
    processor: Config  # those of the image processor or the feature extractor
    text: Model
    tensor_names: tuple[str, ...]  # the tower's, as stored

    @property
    def text_hidden_size(self) -> int:
        return self.text.hparam("embedding_length")

    def stores(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.tensor_names)


@dataclass(frozen=True, kw_only=True)
class Tower(ModelSpec):
    """`describe` gives keys under `clip.vision.` or `clip.audio.`, and `tiles` cuts an image of some size."""

    projector_type: str  # in GGUF
    model_types: tuple[str, ...]  # in config.json, as "llava", or as "llava/pixtral" with the tower's own
    describe: Callable[[Settings, Reporter], Description]
    check: Callable[[Network, Reporter], None] | None = None  # warns of what only the weights show
    modality: Modality = "vision"
    tiles: Callable[[Any, Size], list[Tile]] | None = None
    row_break: str = ""  # a token that stands between the rows of a tile's embeddings
    processor_defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own
    published_processor: Mapping[str, Any] = field(default_factory=dict)  # for a checkpoint that has none

    def fits(self, model_type: str, tower_type: str) -> bool:
        return model_type in self.model_types or f"{model_type}/{tower_type}" in self.model_types
