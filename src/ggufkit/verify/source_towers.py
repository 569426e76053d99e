"""A checkpoint's towers as transformers runs them, with its own processors and without its text model."""

from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from ggufkit.format.model import Tensor
from ggufkit.runtime.checks import NotRunError
from ggufkit.runtime.errors import listing
from ggufkit.verify.rounding import BLOCK, EXACT_BITS, equivalent_bits, exact_types, round_to_nearest
from ggufkit.verify.samples import SAMPLING_RATE
from ggufkit.verify.source_model import in_transformers, with_adapter

# The picture has the size of one of llama.cpp's tiles already.
_AS_IT_IS = {"do_resize": False, "do_image_splitting": False, "do_pan_and_scan": False}
# Some trainers save a tower inside the text model, where transformers does not look for it.
_MISPLACED = {r"^model\.(?:language_model\.)+visual\.": "model.visual."}
_PIXEL_FIELDS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


class SourceTowers:
    """`adapter` is a PEFT adapter that changes them, and `folders` may hold their processors' settings."""

    def __init__(self, base: Path, adapter: Path | None, folders: Sequence[Path]) -> None:
        import transformers

        self._folders = folders
        with in_transformers(f"load {base}"):
            self._config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
            whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._config)]
            self._exact = exact_types(self._config)
            module, report = _without_decoder(whole, keeps_ends=bool(adapter)).from_pretrained(
                base,
                dtype=torch.float32,
                key_mapping=_MISPLACED,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise NotRunError(f"transformers does not find these weights in {base}: {listing(missing)}")
        if adapter:
            with in_transformers(f"load {adapter} with PEFT"):
                module = with_adapter(module, adapter)
        self._model = module.model

    def image_embeddings(
        self, picture: Image, patch_size: int, deepstack: int, published: Mapping[str, Any]
    ) -> np.ndarray:
        """[token, value], and after those values the first `deepstack` inner layers'.

        `published` stands in for the settings of a checkpoint that has none.
        """
        with in_transformers("run the source on an image"):
            patches = picture.width * picture.height // patch_size**2
            processor = self._image_processor(patches, published)
            options = {name: value for name, value in _AS_IT_IS.items() if hasattr(processor, name)}
            inputs = processor(images=[picture], return_tensors="pt", **options)
            names = signature(self._model.get_image_features).parameters
            output = self._model.get_image_features(**{k: v for k, v in inputs.items() if k in names})
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            return torch.cat([_rows(layer) for layer in layers[: 1 + deepstack]], -1).numpy()

    def _image_processor(self, patches: int, published: Mapping[str, Any]) -> Any:
        """The one on Pillow, since torchvision need not be installed."""
        from transformers.image_processing_base import ImageProcessingMixin
        from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
        from transformers.models.siglip2.image_processing_pil_siglip2 import Siglip2ImageProcessorPil

        fields = self._settings(ImageProcessingMixin.get_image_processor_dict, published)
        if (
            self._config.model_type == "lfm2_vl"
        ):  # whose own needs torchvision, and is SigLIP 2's on each tile
            pixels = {name: fields[name] for name in _PIXEL_FIELDS if name in fields}
            side = fields.get("encoder_patch_size", 16)
            return Siglip2ImageProcessorPil(patch_size=side, max_num_patches=patches, **pixels)
        if "max_soft_tokens" in fields:
            fields["max_soft_tokens"] = 280  # llama.cpp's fixed budget for Gemma 4
        # LLaVA's class may hold Pixtral's tower, whose processor is its own.
        config = self._config.vision_config if self._config.model_type == "llava" else self._config
        backends: Any = IMAGE_PROCESSOR_MAPPING[type(config)]
        return backends["pil"].from_dict(fields)

    def audio_embeddings(self, samples: np.ndarray, published: Mapping[str, Any]) -> np.ndarray:
        from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING

        with in_transformers("run the source on a sound"):
            kind: Any = FEATURE_EXTRACTOR_MAPPING[type(self._config)]
            extractor = kind.from_dict(self._settings(kind.get_feature_extractor_dict, published))
            inputs = extractor([samples], sampling_rate=SAMPLING_RATE, return_tensors="pt")
            output = self._model.get_audio_features(**inputs)
            return np.asarray(output.pooler_output[output.attention_mask])

    def _settings(self, read: Any, published: Mapping[str, Any]) -> dict[str, Any]:
        for folder in self._folders:
            try:
                return dict(read(folder)[0])
            except OSError:  # it has none
                continue
        return dict(published)

    def round_like(self, matrices: Sequence[Tensor]) -> bool:
        """Round the matrices as coarsely as the file stores these. False if it stores them exactly."""
        bits = equivalent_bits(matrices, self._exact)
        if bits >= EXACT_BITS:
            return False
        for module in self._model.modules():
            if isinstance(module, torch.nn.Linear) and module.weight.numel() % BLOCK == 0:
                round_to_nearest(module.weight, bits)
        return True


def _rows(features: Any) -> torch.Tensor:
    """Some classes give one tensor, and some a tensor for each image."""
    return torch.cat([rows.reshape(-1, rows.shape[-1]) for rows in features])


def _without_decoder(whole: Any, keeps_ends: bool) -> Any:
    """A class that drops the text model before any weight is read. An adapter may need the embedding."""

    def build(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        decoder, ends = self.get_decoder(), (self.get_input_embeddings(), self.get_output_embeddings())
        for parent, children in ((decoder, list(decoder.children())), (self, ends)):
            for name, child in list(parent.named_children()):
                if child in children and not (keeps_ends and child in ends):
                    setattr(parent, name, None)
        if not keeps_ends:
            self.all_tied_weights_keys = {}

    # transformers finds the renaming of a checkpoint's tensors by the class's name and module.
    return type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
