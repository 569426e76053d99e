"""Idefics3 and SmolVLM: SigLIP on square tiles, a pixel shuffle, and one matrix."""

import math

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower
from ggufkit.families.spec import Description
from ggufkit.families.table import FeedForward
from ggufkit.format.metadata import ValueType, u32
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter

_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_PUBLISHED_TILES = 4  # along an image's longer side


class Idefics3Hparams(layers.SiglipHparams):
    longest_edge = count_key("preproc_image_size", 0)  # with 0, an image is only its overview


def _warn_of_missing_tokens(settings: Settings, splits: bool, reporter: Reporter) -> None:
    """llama.cpp looks these up whole, and puts the id -1 in the prompt for one that it does not find."""
    tokens = set(settings.text.metadata.array("tokenizer.ggml.tokens", ValueType.STRING))
    spellings = [(_AROUND,), (_OVERVIEW,), ("\n\n", "ĊĊ")] + [("\n", "Ċ", "<0x0A>")] * splits
    if missing := [repr(names[0]) for names in spellings if tokens.isdisjoint(names)]:
        reporter.warn(
            f"Images will not work in llama.cpp 9222, which needs a single token for {listing(missing)}. "
            "The tokenizer has none, so a prompt with an image will fail. The projector itself is complete."
        )


def describe(settings: Settings, reporter: Reporter) -> Description:
    processor, side = settings.processor, settings.tower.count("image_size")
    if (tile := layers.longest_edge(processor, "max_image_size", side)) != side:
        raise processor.unsupported(f"tiles of {tile} pixels for a tower of {side} (max_image_size)")
    merge_size = settings.model.count("scale_factor", 2)
    if side // settings.tower.count("patch_size") % merge_size:
        raise settings.model.unsupported("a scale_factor that does not divide a tile's patches")
    description = layers.describe_siglip(settings)
    # transformers stretches the longer side to whole tiles, and does not split what fits in one.
    count = math.ceil(layers.longest_edge(processor, "size", _PUBLISHED_TILES * side) / side)
    resizes = processor.flag("do_resize", True)
    splits = processor.flag("do_image_splitting", True) and (count > 1 or not resizes)
    if splits and not resizes:
        reporter.warn(f"do_resize is off, but llama.cpp scales each image's longer side to {count * side}.")
    _warn_of_missing_tokens(settings, splits, reporter)
    keys = {"projector.scale_factor": merge_size, "preproc_image_size": count * side if splits else 0}
    return description | {key: u32(number) for key, number in keys.items()}


def tiles(hparams: Idefics3Hparams, size: Size) -> list[Tile]:
    """The longer side takes `longest_edge`, and the other is padded to whole tiles. The overview is last."""
    side = hparams.image_size
    columns, rows = (math.ceil(length * hparams.longest_edge / max(size) / side) for length in size)

    def before(row: int, column: int) -> str:
        return "\n" * (row > 1 and column == 1) + f"{_AROUND}<row_{row}_col_{column}>"

    overview = Tile((side, side), f"\n\n{_AROUND}{_OVERVIEW}", _AROUND)
    return [*layers.tile_grid((columns, rows), side, before), overview]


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
