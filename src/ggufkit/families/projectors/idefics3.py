"""Idefics3 and SmolVLM: SigLIP on square tiles, a pixel shuffle, and one matrix."""

import math

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower, VisionHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import FeedForward
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter

_AROUND = "<fake_token_around_image>"
_PUBLISHED_TILES = 4  # along an image's longer side


class Idefics3Hparams(VisionHparams):
    longest_edge = count_key("preproc_image_size", 0)

    @property
    def positions(self) -> int:
        return (self.image_size // self.patch_size) ** 2


def describe(settings: Settings, reporter: Reporter) -> Description:
    processor, side = settings.processor, settings.tower.count("image_size")
    if (tile := processor.section("max_image_size").count("longest_edge", side)) != side:
        raise processor.unsupported(f"tiles of {tile} pixels for a tower of {side} (max_image_size)")
    merge_size = settings.model.count("scale_factor", 2)
    if side % (settings.tower.count("patch_size") * merge_size):
        raise settings.model.unsupported("a scale_factor that does not divide a tile's patches")
    longest_edge = processor.section("size").count("longest_edge", _PUBLISHED_TILES * side)
    if not processor.flag("do_image_splitting", True):
        longest_edge = side
        reporter.warn(
            "do_image_splitting is off, but llama.cpp always splits. The projector asks for a single tile, "
            "so the model sees each image twice."
        )
    keys = {"projector.scale_factor": u32(merge_size), "preproc_image_size": u32(longest_edge)}
    return layers.describe_siglip(settings) | keys


def tiles(hparams: Idefics3Hparams, size: Size) -> list[Tile]:
    """The longer side takes `longest_edge`, and both are stretched to whole tiles. The overview is last."""
    side = hparams.image_size
    columns, rows = (math.ceil(length * hparams.longest_edge / max(size) / side) for length in size)
    grid = [
        Tile(
            (columns * side, rows * side),
            "\n" * (row > 0 and column == 0) + f"{_AROUND}<row_{row + 1}_col_{column + 1}>",
            box=(column * side, row * side, (column + 1) * side, (row + 1) * side),
        )
        for row in range(rows)
        for column in range(columns)
    ]
    return [*grid, Tile((side, side), f"\n\n{_AROUND}<global-img>", _AROUND)]


@step("model.fc")
def connector(m: Ops, x: Tensor) -> Tensor:
    return m.linear("model.fc", m.image.squares(x, m.hparams.count("projector.scale_factor")).flatten(2))


IDEFICS3 = Tower(
    projector_type="idefics3",
    model_types=("idefics3", "smolvlm"),
    weights={
        **layers.siglip_weights("vision_model"),
        "mm.model.fc.weight": FeedForward(
            "connector.modality_projection.proj.weight", "merged_size projection_dim"
        ),
    },
    describe=describe,
    graph=layers.tower_graph(
        layers.siglip_embed, (layers.attention, layers.feed_forward), layers.post_norm, connector
    ),
    hparams=Idefics3Hparams,
    tiles=tiles,
    config_defaults={
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
    },
    processor_defaults=layers.SIGLIP_PIXELS,
)
