"""Pixtral and Mistral 3: one tile of any shape, 2D RoPE, and an MLP. Mistral 3 merges patches before that."""

import math
from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, count_key
from ggufkit.families.layers import decoder
from ggufkit.families.layers.transforms import permute_qk
from ggufkit.families.projectors import layers
from ggufkit.families.projectors.pixels import smart_resize
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower, VisionHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, Convolution, FeedForward, Norm, Parameter, biases, only
from ggufkit.format import model
from ggufkit.format.metadata import ValueType, f32, u32
from ggufkit.format.views import computed
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_BREAK, _BREAK_EMBEDDING = "[IMG_BREAK]", "v.token_embd.img_break"
_MIN_TOKENS, _MAX_TOKENS, _ROPE_BASE = 8, 1024, 10000.0  # llama.cpp's, whatever the file says
_EPSILON = 1e-5  # transformers', whatever the config says
_NEGLIGIBLE_EPSILON = 1e-4
_MODEL_DEFAULTS = {
    "mistral3": {"vision_feature_layer": -1, "multimodal_projector_bias": False, "spatial_merge_size": 2},
    "llava": {"vision_feature_layer": -2, "multimodal_projector_bias": True},
}


class PixtralHparams(VisionHparams):
    merge_size = count_key("spatial_merge_size", 1)

    @property
    def has_merger(self) -> bool:
        return self.count("spatial_merge_size", 0) > 0


_LAYER, _PROJECTOR = "vision_tower.transformer.layers.{n}", "multi_modal_projector"
_SQUARE, _UP = "hidden_size hidden_size", "hidden_size intermediate_size"
TOWER = {
    "v.patch_embd.weight": Convolution("vision_tower.patch_conv.weight", layers.PATCH_KERNELS),
    "v.pre_ln.weight": Norm("vision_tower.ln_pre.weight"),
    "v.blk.{n}.ln1.weight": Norm(f"{_LAYER}.attention_norm.weight"),
    "v.blk.{n}.attn_q.weight": Attention(f"{_LAYER}.attention.q_proj.weight", _SQUARE, permute_qk),
    "v.blk.{n}.attn_k.weight": Attention(f"{_LAYER}.attention.k_proj.weight", _SQUARE, permute_qk),
    "v.blk.{n}.attn_v.weight": Attention(f"{_LAYER}.attention.v_proj.weight", _SQUARE),
    "v.blk.{n}.attn_out.weight": Attention(f"{_LAYER}.attention.o_proj.weight", _SQUARE),
    "v.blk.{n}.ln2.weight": Norm(f"{_LAYER}.ffn_norm.weight"),
    "v.blk.{n}.ffn_gate.weight": FeedForward(f"{_LAYER}.feed_forward.gate_proj.weight", _UP),
    "v.blk.{n}.ffn_up.weight": FeedForward(f"{_LAYER}.feed_forward.up_proj.weight", _UP),
    "v.blk.{n}.ffn_down.weight": FeedForward(
        f"{_LAYER}.feed_forward.down_proj.weight", "intermediate_size hidden_size"
    ),
    _BREAK_EMBEDDING: Parameter(None, "projection_dim"),
}
MERGER = {
    "mm.input_norm.weight": Norm(f"{_PROJECTOR}.norm.weight"),
    "mm.patch_merger.weight": FeedForward(
        f"{_PROJECTOR}.patch_merger.merging_layer.weight", "merged_size hidden_size"
    ),
}
MLP = {
    "mm.1.weight": FeedForward(f"{_PROJECTOR}.linear_1.weight", "hidden_size projection_dim"),
    "mm.2.weight": FeedForward(f"{_PROJECTOR}.linear_2.weight", "projection_dim projection_dim"),
}


def _depth(config: Config, layer_count: int) -> int:
    """How many layers come before the hidden state that the projector takes."""
    chosen = config.fields["vision_feature_layer"]
    if isinstance(chosen, list) and len(chosen) == 1:
        [chosen] = chosen
    if not isinstance(chosen, int) or not 0 < abs(chosen) <= layer_count:
        raise config.unsupported(f"the vision_feature_layer {chosen!r}")
    return chosen % (layer_count + 1)


def _break_embedding(text: model.Model) -> model.Tensor:
    tokens = list(text.metadata.array("tokenizer.ggml.tokens", ValueType.STRING))
    if _BREAK not in tokens:
        raise GgufkitError(f"The tokenizer has no {_BREAK} token, which ends each row of an image.")
    index = tokens.index(_BREAK)
    row = computed(text.tensors["token_embd.weight"].rows(index, index + 1))
    return replace(row, name=_BREAK_EMBEDDING, shape=(row.row_length,))


def _refuse_what_is_fixed(settings: Settings, config: Config, merges: bool) -> None:
    tower = settings.tower
    base = tower.section("rope_parameters").real("rope_theta", tower.real("rope_theta", _ROPE_BASE))
    if base != _ROPE_BASE:
        raise tower.unsupported(f"a vision tower with the rope_theta {base:g}")
    if tower.count("hidden_size") % (4 * tower.count("num_attention_heads")):
        raise tower.unsupported("a vision tower whose head dim is not a multiple of 4")
    decoder.require_activation(tower, "hidden_act", (*decoder.GELU, *decoder.SILU))
    decoder.require_activation(config, "projector_hidden_act", decoder.GELU)
    if merges:  # the merger's norm has the text model's epsilon in transformers, and the tower's in llama.cpp
        if Hparams(settings.text).rms_epsilon > _NEGLIGIBLE_EPSILON:
            raise config.unsupported(f"an rms_norm_eps above {_NEGLIGIBLE_EPSILON:g} in the projector")
    elif config.text("vision_feature_select_strategy", "default") != "full":
        raise config.unsupported("a vision_feature_select_strategy that drops the first patch")


def describe(settings: Settings, reporter: Reporter) -> Description:
    tower, kind = settings.tower, settings.model.text("model_type")
    config, merges = settings.model.with_defaults(_MODEL_DEFAULTS[kind]), kind == "mistral3"
    _refuse_what_is_fixed(settings, config, merges)
    layer_count = tower.count("num_hidden_layers")
    depth = _depth(config, layer_count)
    unused = layers.switched(settings, config, "multimodal_projector_bias", r"linear_\d\.bias", "biases")
    if later := "|".join(map(str, range(depth, layer_count))):
        unused[rf"\.layers\.({later})\."] = "the tower's layers after vision_feature_layer"

    merge_size = config.count("spatial_merge_size") if merges else 1
    # The published processors allow what the tower was made for.
    longest_edge = layers.longest_edge(settings.processor, "size", tower.count("image_size"))
    keys = layers.describe_vision(settings) | {
        "block_count": u32(depth),
        "attention.layer_norm_epsilon": f32(_EPSILON),
        "preproc_image_size": u32(longest_edge),
        **({"spatial_merge_size": u32(merge_size)} if merges else {}),
    }
    activation = layers.USES_SILU if tower.text("hidden_act", "gelu") in decoder.SILU else layers.USES_GELU
    description = Description(keys, (_break_embedding(settings.text),), activation, unused=unused)
    most = math.ceil(longest_edge / (tower.count("patch_size") * merge_size)) ** 2
    layers.report_token_limits((min(_MIN_TOKENS, most), most), (_MIN_TOKENS, _MAX_TOKENS), reporter)
    return description


def tiles(hparams: PixtralHparams, size: Size) -> list[Tile]:
    resized = smart_resize(size, hparams.patch_size * hparams.merge_size, _MIN_TOKENS, _MAX_TOKENS)
    return [Tile(resized, after="[IMG_END]", padded=True)]


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.rms_norm("v.pre_ln", layers.patch_embeddings(m))


@step("attn_q attn_k attn_v", "attn_out", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    """The even frequencies follow a patch's row, and the odd ones its column."""
    q, k, v = m.qkv(m.rms_norm("ln1", x))
    pairs, (rows, columns) = m.hparams.head_dim // 2, m.image.coordinates()
    frequencies = _ROPE_BASE ** -(m.arange(pairs) / pairs)
    angles = [rows.outer(frequencies[0::2]), columns.outer(frequencies[1::2])]
    q, k = m.image.rope("interleaved", angles, q, k)
    return x + m.linear("attn_out", m.attend(q, k, v, causal=False))


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    uses_silu = m.hparams.model.metadata.scalar("clip.use_silu", bool, False)
    return x + decoder.glu(m, m.silu if uses_silu else m.gelu, m.rms_norm("ln2", x))


@step("patch_merger")
def merger(m: Ops, x: Tensor) -> Tensor:
    """A square's values come channel by channel."""
    squares = m.image.squares(x, m.hparams.count("spatial_merge_size"))
    return m.linear("patch_merger", m.rms_norm("input_norm", squares).mT.flatten(2))


@step("1", "2")
def projector(m: Ops, x: Tensor) -> Tensor:
    return m.linear("2", m.gelu(m.linear("1", x)))


PIXTRAL = Tower(
    projector_type="pixtral",
    model_types=("llava/pixtral", "mistral3/pixtral", "mistral3/"),
    weights=TOWER | only(lambda hparams: hparams.has_merger, MERGER) | MLP | biases(MLP, optional=True),
    describe=describe,
    graph=layers.tower_graph(
        embed, (attention, feed_forward), None, merger.only(lambda hparams: hparams.has_merger), projector
    ),
    hparams=PixtralHparams,
    tiles=tiles,
    row_break=_BREAK,
    config_defaults={
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
    },
    processor_defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
)
