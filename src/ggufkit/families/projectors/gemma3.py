"""Gemma 3's vision tower: SigLIP on one square, average pooling, and one matrix."""

import math

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.layers.transforms import plus_one
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower
from ggufkit.families.spec import Description
from ggufkit.families.table import Norm, Parameter
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter


class Gemma3VisionHparams(layers.SiglipHparams):
    merge_size = count_key("projector.scale_factor", 4)


def describe(settings: Settings, reporter: Reporter) -> Description:
    processor, side = settings.processor, settings.tower.count("image_size")
    size = processor.section("size")
    if (size.count("width", side), size.count("height", side)) != (side, side):
        raise processor.unsupported(f"images of another size than the tower's {side} pixels")
    patches, tokens = (
        side // settings.tower.count("patch_size"),
        settings.model.count("mm_tokens_per_image", 256),
    )
    merge_size = patches // math.isqrt(tokens)
    if not merge_size or tokens * merge_size**2 != patches**2:
        raise settings.model.unsupported(
            f"{tokens} tokens for {patches} × {patches} patches (mm_tokens_per_image)"
        )
    if processor.flag("do_pan_and_scan", False):
        reporter.warn(
            "do_pan_and_scan is on, but llama.cpp has no pan and scan. "
            "The model sees a long image once and whole, without the crops."
        )
    return layers.describe_siglip(settings) | {"projector.scale_factor": u32(merge_size)}


def tiles(hparams: Gemma3VisionHparams, size: Size) -> list[Tile]:
    """llama.cpp pads an image to a square, where transformers stretches it."""
    return [Tile((hparams.image_size,) * 2, "<start_of_image>", "<end_of_image>", padded=True)]


@step()
def project(m: Ops, x: Tensor) -> Tensor:
    pooled = m.image.squares(x, Gemma3VisionHparams(m.hparams.model).merge_size).mean(2)
    return m.rms_norm("soft_emb_norm", pooled) @ m.tensor("input_projection")


GEMMA3_VISION = Tower(
    projector_type="gemma3",
    model_types=("gemma3/siglip_vision_model", "gemma3/"),
    weights={
        **layers.siglip_weights("vision_tower"),
        "mm.soft_emb_norm.weight": Norm("multi_modal_projector.mm_soft_emb_norm.weight", transform=plus_one),
        # llama.cpp transposes it for each image, which it cannot do to blocks.
        "mm.input_projection.weight": Parameter(
            "multi_modal_projector.mm_input_projection_weight", "projection_dim hidden_size", any_float=True
        ),
    },
    describe=describe,
    graph=layers.tower_graph(
        layers.siglip_embed, (layers.attention, layers.feed_forward), layers.post_norm, project
    ),
    hparams=Gemma3VisionHparams,
    tiles=tiles,
    left_out={r"^vision_tower\.head\.": "SigLIP's pooling head, which Gemma 3 does not use"},
    config_defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
    },
    processor_defaults=layers.SIGLIP_PIXELS,
)
