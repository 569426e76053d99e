"""LFM2-VL: SigLIP2 NaFlex on an image of any shape, or on tiles and a thumbnail, then an MLP."""

import math
from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.layers.decoder import GELU, require_activation
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.pixels import smart_resize
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower
from ggufkit.families.spec import Description
from ggufkit.families.table import FeedForward, Norm, biases
from ggufkit.format import model
from ggufkit.format.metadata import Value, f32, string, u32
from ggufkit.format.views import reordered_columns
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp 9222 has transformers' defaults in its code, and reads no key for them.
_TILE, _MIN_TILES, _MAX_TILES, _MIN_TOKENS, _MAX_TOKENS, _TOLERANCE = 512, 2, 10, 64, 256, 2
_TILING = {
    "do_image_splitting": True,
    "tile_size": _TILE,
    "min_tiles": _MIN_TILES,
    "max_tiles": _MAX_TILES,
    "max_pixels_tolerance": _TOLERANCE,
    "use_thumbnail": True,
}
_RESAMPLING = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_NORM_EPSILON = 1e-5  # the projector's
_START, _END = "<|image_start|>", "<|image_end|>"


class Lfm2VisionHparams(layers.SiglipHparams):
    @property
    def projector_size(self) -> int:
        return self.size_of("projector.feed_forward_length", "mm.1.weight", 1)


def _patch_kernels(tensor: model.Tensor, hparams: Lfm2VisionHparams) -> model.Tensor:
    """From a matrix over a patch's pixels, each with its three channels, to a convolution."""
    side = hparams.patch_size
    if tensor.row_length != 3 * side * side:
        return tensor  # for the check of shapes to report
    planes = reordered_columns(tensor, np.arange(tensor.row_length).reshape(-1, 3).T.ravel())
    rows = 3 * side  # of each kernel

    def read(start: int, stop: int) -> model.Bytes:
        kernels = planes.read(start // rows, math.ceil(stop / rows))
        return kernels.reshape(len(kernels) * rows, -1)[start % rows :][: stop - start]

    return replace(planes, shape=(side, side, 3, tensor.row_count), read=read)


_PROJECTOR = "multi_modal_projector"
TOWER = layers.siglip_weights("vision_tower")
TOWER["v.patch_embd.weight"] = replace(TOWER["v.patch_embd.weight"], transform=_patch_kernels)
PROJECTOR = {
    "mm.input_norm.weight": Norm(f"{_PROJECTOR}.layer_norm.weight", "merged_size", optional=True),
    "mm.1.weight": FeedForward(f"{_PROJECTOR}.linear_1.weight", "merged_size projector_size"),
    "mm.2.weight": FeedForward(f"{_PROJECTOR}.linear_2.weight", "projector_size projection_dim"),
}


def _depth(settings: Settings) -> int:
    """The first checkpoints came with code that dropped the layers after `vision_feature_layer`.

    transformers runs all that the config counts, so the weights tell which was meant.
    """
    count, last = settings.tower.count("num_hidden_layers"), settings.model.real("vision_feature_layer", -1)
    if -count <= last < -1 and not settings.stores(rf"\.layers\.{count - 1}\."):
        return count + int(last) + 1
    return count


def _describe_tiling(processor: Config, reporter: Reporter) -> dict[str, Value]:
    """The keys are for newer builds."""
    splits = processor.flag("do_image_splitting", True)
    other = [name for name, usual in _TILING.items() if name in processor and processor.fields[name] != usual]
    if other:
        reporter.warn(
            f"llama.cpp 9222 ignores the checkpoint's {listing(other)}. It cuts an image with a side above "
            f"{_TILE * _TOLERANCE:,} pixels into {_MIN_TILES} to {_MAX_TILES} tiles of {_TILE} and a "
            "thumbnail. Smaller images are not cut."
        )
    limits = (
        processor.count("min_image_tokens", _MIN_TOKENS),
        processor.count("max_image_tokens", _MAX_TOKENS),
    )
    layers.report_token_limits(limits, (_MIN_TOKENS, _MAX_TOKENS), reporter)
    keys = {
        "preproc_min_tiles": u32(processor.count("min_tiles", _MIN_TILES) if splits else 1),
        "preproc_max_tiles": u32(processor.count("max_tiles", _MAX_TILES) if splits else 1),
        "preproc_tile_size": u32(processor.count("tile_size", _TILE)),
        "preproc_max_pixels_tolerance": f32(processor.real("max_pixels_tolerance", _TOLERANCE)),
    }
    if resampling := _RESAMPLING.get(int(processor.real("resample", 2))):
        keys["image_resize_algo"] = string(resampling)
    return keys


def describe(settings: Settings, reporter: Reporter) -> Description:
    config = settings.model.with_defaults({"projector_bias": True, "projector_use_layernorm": True})
    tower, merge_size = settings.tower, config.count("downsample_factor", 2)
    require_activation(tower, "hidden_act", GELU)
    require_activation(config, "projector_hidden_act", GELU)
    patch_size, projector_size = tower.count("patch_size"), config.count("projector_hidden_size", 2560)
    if _TILE % (patch_size * merge_size):
        raise config.unsupported(f"a patch_size and a downsample_factor that do not divide {_TILE} pixels")
    # llama.cpp has no key for the size of the table of positions.
    sizes = {"image_size": math.isqrt(tower.count("num_patches")) * patch_size}
    sizes["num_hidden_layers"] = _depth(settings)
    keys = layers.describe_vision(replace(settings, tower=replace(tower, fields={**tower.fields, **sizes})))
    keys |= {"projector.scale_factor": u32(merge_size), "projector.feed_forward_length": u32(projector_size)}
    unused = layers.switched(settings, config, "projector_bias", r"linear_\d\.bias", "biases")
    unused |= layers.switched(settings, config, "projector_use_layernorm", r"layer_norm\.", "norm")
    zeros: tuple[model.Tensor, ...] = ()
    if not config.flag("projector_bias", False):  # llama.cpp needs both
        outputs = {"mm.1.bias": projector_size, "mm.2.bias": settings.text_hidden_size}
        zeros = tuple(model.array_tensor(name, np.zeros(size)) for name, size in outputs.items())
    keys |= _describe_tiling(settings.processor, reporter)
    return Description(keys, zeros, layers.USES_GELU, unused=unused)


def _grid(size: Size) -> Size:
    """The nearest in shape. Of equals it is the largest that the image fills by more than half."""
    counts = range(1, _MAX_TILES + 1)
    grids = [(x, y) for x in counts for y in counts if _MIN_TILES <= x * y <= _MAX_TILES]

    def rank(grid: Size) -> tuple[float, int]:
        count = math.prod(grid)
        is_filled = 2 * math.prod(size) > count * _TILE**2
        return abs(size[0] / size[1] - grid[0] / grid[1]), -count if is_filled else count

    return min(grids, key=rank)


def tiles(hparams: Lfm2VisionHparams, size: Size) -> list[Tile]:
    whole = smart_resize(size, hparams.patch_size * hparams.merge_size, _MIN_TOKENS, _MAX_TOKENS)
    if max(size) <= _TILE * _TOLERANCE:
        return [Tile(whole, _START, _END)]
    grid = layers.tile_grid(
        _grid(size),
        _TILE,
        lambda row, column: _START * (row == column == 1) + f"<|img_row_{row}_col_{column}|>",
    )
    return [*grid, Tile(whole, "<|img_thumbnail|>", _END)]


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return layers.patch_embeddings(m) + m.image.resized(m.tensor("v.position_embd"), antialias=True)


@step("1", "2")
def projector(m: Ops, x: Tensor) -> Tensor:
    x = m.image.squares(x, m.hparams.count("projector.scale_factor", 1)).flatten(2)
    x = m.layer_norm("input_norm", x, _NORM_EPSILON) if m.has("input_norm") else x
    return m.linear("2", m.gelu(m.linear("1", x)))


LFM2_VL = Tower(
    projector_type="lfm2",
    model_types=("lfm2_vl", "lfm2-vl"),
    weights=TOWER | PROJECTOR | biases(PROJECTOR, optional=True),
    describe=describe,
    graph=layers.tower_graph(embed, (layers.attention, layers.feed_forward), layers.post_norm, projector),
    hparams=Lfm2VisionHparams,
    tiles=tiles,
    left_out={r"^vision_tower\.head\.": "the tower's pooling head"},
    config_defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_patches": 256,
        "patch_size": 16,
    },
    processor_defaults=layers.SIGLIP_PIXELS,
)
