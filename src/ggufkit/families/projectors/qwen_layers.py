"""What the Qwen towers share. Each takes a whole image at about its own size, and merges 2 × 2 patches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.layers.decoder import GELU, SILU
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.pixels import smart_resize
from ggufkit.families.projectors.spec import Settings, Size, Tile, VisionHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, Convolution, FeedForward, Table, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import Value, f32, u32
from ggufkit.format.views import computed_tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

BLOCK = "visual.blocks.{n}"
CONFIG_DEFAULTS = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
PROCESSOR_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

# llama.cpp fixes these in its code.
MERGE_SIZE = 2
_ROPE_BASE = 10000.0
_FEWEST_TOKENS, _MOST_TOKENS = 8, 4096

_EPSILON = 1e-6  # which transformers fixes
_DEFAULT_PIXELS = 56 * 56, 28 * 28 * 1280
_LARGEST_INT32 = 2**31 - 1
_FIELDS = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads", "num_channels": "in_channels"}
_ACTIVATIONS: dict[str, dict[str, Value]] = (
    dict.fromkeys(GELU, layers.USES_GELU) | dict.fromkeys(SILU, layers.USES_SILU) | {"quick_gelu": {}}
)


class QwenVisionHparams(VisionHparams):
    merge_size = MERGE_SIZE


def _check_tower(tower: Config, head_dim: float) -> None:
    if (merge_size := tower.count("spatial_merge_size")) != MERGE_SIZE:
        raise tower.unsupported(f"the spatial_merge_size {merge_size}")
    if head_dim % 4:
        raise tower.unsupported(f"a vision tower with the head dim {head_dim:g}")
    rope = tower.section("rope_scaling" if "rope_scaling" in tower else "rope_parameters")
    if (base := rope.real("rope_theta", tower.real("rope_theta", _ROPE_BASE))) != _ROPE_BASE:
        raise tower.unsupported(f"a vision tower with the rope_theta {base:g}")
    if (kind := rope.text("rope_type", rope.text("type", "axial"))) not in ("axial", "default"):
        raise tower.unsupported(f"a vision tower with the rope_type {kind!r}")


def _check_processor(processor: Config, tower: Config) -> None:
    for field, own in (("patch_size", "patch_size"), ("merge_size", "spatial_merge_size")):
        if (stated := processor.count(field, tower.count(own))) != tower.count(own):
            raise GgufkitError(
                f"{processor.path} gives {field} as {stated}, but the tower's {own} is {tower.count(own)}.",
                "Save the model's own processor there.",
            )


def _pixel_limits(processor: Config) -> tuple[int, int]:
    """Despite their names, the two edges are areas. min_pixels and max_pixels override them."""
    size = processor.section("size")

    def limit(field: str, edge: str, default: int) -> int:
        stated = processor.real(field, size.real(edge, size.real(field, default)))
        return min(max(int(stated), 0), _LARGEST_INT32)

    fewest = limit("min_pixels", "shortest_edge", _DEFAULT_PIXELS[0])
    most = limit("max_pixels", "longest_edge", _DEFAULT_PIXELS[1])
    return min(fewest, most), most


def _report_limits(pixels: tuple[int, int], token_pixels: int, reporter: Reporter) -> None:
    most = max(pixels[1] // token_pixels, 1)
    fewest = min(max(math.ceil(pixels[0] / token_pixels), 1), most)
    layers.report_token_limits((fewest, most), (_FEWEST_TOKENS, _MOST_TOKENS), reporter)


def describe(settings: Settings, sizes: Mapping[str, int], reporter: Reporter) -> Description:
    """`sizes` are the usual fields that this tower's config lacks, or uses for something else."""
    tower = replace(settings.tower, fields={**settings.tower.fields, **sizes})
    _check_tower(tower, tower.count("hidden_size") / tower.count("num_heads"))
    _check_processor(settings.processor, tower)
    if (activation := tower.text("hidden_act")) not in _ACTIVATIONS:
        raise tower.unsupported(f"the activation {activation!r}")
    fewest, most = pixels = _pixel_limits(settings.processor)
    keys = layers.describe_vision(replace(settings, tower=tower), _FIELDS) | {
        "attention.layer_norm_epsilon": f32(_EPSILON),
        "spatial_merge_size": u32(MERGE_SIZE),
        "image_min_pixels": u32(fewest),
        "image_max_pixels": u32(most),
    }
    _report_limits(pixels, (tower.count("patch_size") * MERGE_SIZE) ** 2, reporter)
    return Description(keys, other_keys=_ACTIVATIONS[activation])


def tiles(hparams: QwenVisionHparams, size: Size) -> list[Tile]:
    resized = smart_resize(size, hparams.patch_size * MERGE_SIZE, _FEWEST_TOKENS, _MOST_TOKENS)
    return [Tile(resized, "<|vision_start|>", "<|vision_end|>", padded=True)]


def _kernels_of(frames: slice, tensor: model.Tensor, hparams: VisionHparams) -> model.Tensor:
    """llama.cpp convolves two frames apart and adds them. An image fills every frame, so more are summed."""
    if len(tensor.shape) != 5:
        return tensor  # for the check of shapes to report
    width, height, depth, *outer = tensor.shape

    def rows(start: int, stop: int) -> model.Floats:
        first, last = start // height, math.ceil(stop / height)
        planes = tensor.values(first * depth * height, last * depth * height).reshape(
            -1, depth, height, width
        )
        summed: np.ndarray = planes[:, frames].sum(1).reshape(-1, width)
        return summed[start - first * height : stop - first * height]

    return computed_tensor(model.TensorInfo(tensor.name, (width, height, *outer), model.TensorType.F32), rows)


PATCH_EMBEDDING = {
    name: Convolution("visual.patch_embed.proj.weight", layers.PATCH_KERNELS, partial(_kernels_of, frames))
    for name, frames in (("v.patch_embd.weight", slice(1)), ("v.patch_embd.weight.1", slice(1, None)))
}
ATTENTION_OUTPUT = with_biases(
    {"v.blk.{n}.attn_out.weight": Attention(f"{BLOCK}.attn.proj.weight", "hidden_size hidden_size")}
)


def merger_weights(first: str, second: str) -> Table:
    return with_biases(
        {
            "mm.0.weight": FeedForward(f"visual.merger.{first}.weight", "merged_size merged_size"),
            "mm.2.weight": FeedForward(f"visual.merger.{second}.weight", "merged_size projection_dim"),
        }
    )


def patch_embeddings(m: Ops) -> Tensor:
    kernels = m.tensor("v.patch_embd") + m.tensor("v.patch_embd", ".weight.1")
    return m.add_bias("v.patch_embd", m.image.convolve(m.image.pixels(), kernels))


def attention_of(m: Ops, normed: Tensor, windows: Tensor | None = None) -> Tensor:
    """The first half of a head's pairs turn with the patch's row, and the second with its column."""
    q, k, v = m.qkv(normed)
    pairs = m.hparams.head_dim // 4
    frequencies = _ROPE_BASE ** (-m.arange(pairs) / pairs)
    q, k = m.image.rope("neox", [place[:, None] * frequencies for place in m.image.coordinates()], q, k)
    return m.linear("attn_out", m.attend(q, k, v, causal=False, windows=windows))


def activation(m: Ops, x: Tensor) -> Tensor:
    keys = m.hparams.model.metadata
    if keys.scalar("clip.use_gelu", bool, False):
        return m.gelu(x)
    return m.silu(x) if keys.scalar("clip.use_silu", bool, False) else x * (1.702 * x).sigmoid()


def merged_patches(m: Ops, x: Tensor) -> Tensor:
    return m.image.squares(x, MERGE_SIZE).flatten(2)


@step("attn_qkv attn_q attn_k attn_v", "attn_out", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    return x + attention_of(m, m.layer_norm("ln1", x))


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + m.linear("ffn_down", activation(m, m.linear("ffn_up", m.layer_norm("ln2", x))))


@step("0", "2")
def merger(m: Ops, x: Tensor) -> Tensor:
    return m.linear("2", m.gelu(m.linear("0", merged_patches(m, x))))
