"""Gemma 4's vision tower: Gemma's layers on an image of any proportions, average pooling, and one matrix."""

import math

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.layers.decoder import GELU, require_activation
from ggufkit.families.projectors import clipped, layers
from ggufkit.families.projectors.pixels import smart_resize
from ggufkit.families.projectors.spec import Settings, Size, Tile, Tower, VisionHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, Convolution, FeedForward, Norm, Parameter, Table, only
from ggufkit.format import model
from ggufkit.format.metadata import boolean, u32
from ggufkit.format.views import reordered_columns, reshaped
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has no keys for these.
_ROPE_BASE = 100.0
_MIN_TOKENS, _MAX_TOKENS = 252, 280
_UBATCH = 512  # its default, which must hold all of an image's tokens


class Gemma4VisionHparams(VisionHparams):
    attention_scale = 1.0
    merge_size = count_key("projector.scale_factor", 3)

    @property
    def positions(self) -> int:
        """Along each axis."""
        return self.size_of("position_embedding_size", "v.position_embd.weight", 1)

    @property
    def standardizes(self) -> bool:
        return self.model.metadata.scalar(self.key("standardize"), bool, "v.std_bias" in self.model.tensors)


def _require_attention(tower: Config) -> None:
    heads = tower.count("num_attention_heads")
    if tower.count("num_key_value_heads", heads) != heads:
        raise tower.unsupported("a vision tower with fewer key/value heads than heads")
    head_dim = tower.count("head_dim", tower.count("hidden_size") // heads)
    if heads * head_dim != tower.count("hidden_size") or head_dim % 4:
        raise tower.unsupported(f"a head_dim of {head_dim} in the vision tower")
    rope = tower.section("rope_parameters")
    if (kind := rope.text("rope_type", "axial")) not in ("axial", "default"):
        raise tower.unsupported(f"the rope type {kind!r} in the vision tower")
    if (base := rope.real("rope_theta", tower.real("rope_theta", _ROPE_BASE))) != _ROPE_BASE:
        raise tower.unsupported(f"a rope_theta of {base:g} in the vision tower")


def describe(settings: Settings, reporter: Reporter) -> Description:
    tower, processor = settings.tower, settings.processor
    require_activation(tower, "hidden_activation", GELU)
    _require_attention(tower)
    for field in ("patch_size", "pooling_kernel_size"):
        if processor.count(field, tower.count(field)) != tower.count(field):
            raise processor.unsupported(f"a {field} that is not the vision tower's")
    merge_size, positions = tower.count("pooling_kernel_size"), tower.count("position_embedding_size")
    if (tokens := processor.count("max_soft_tokens", _MAX_TOKENS)) != _MAX_TOKENS:
        options = f"--image-min-tokens {tokens * _MIN_TOKENS // _MAX_TOKENS} --image-max-tokens {tokens}"
        options += f" -ub {tokens}" * (tokens > _UBATCH)
        reporter.warn(
            f"max_soft_tokens is {tokens}, but llama.cpp reads no such key, and build 9222 gives an image "
            f"about {_MAX_TOKENS} tokens. Run it with {options}."
        )
    reporter.note(
        "For images, prefer a llama.cpp newer than build 9222, which gets the scale of Gemma 4's image "
        "embeddings wrong with any projector file."
    )
    keys = {
        "projector.scale_factor": u32(merge_size),
        # Our own keys, by which a lost or misshapen tensor is noticed.
        "position_embedding_size": u32(positions),
        "standardize": boolean(tower.flag("standardize", False)),
        **clipped.describe(tower),
    }
    # Without use_gelu, build 9222 runs quick GELU.
    sizes = layers.describe_vision(settings, {"layer_norm_eps": "rms_norm_eps"})
    return Description(sizes | keys, other_keys=layers.USES_GELU)


def tiles(hparams: Gemma4VisionHparams, size: Size) -> list[Tile]:
    resized = smart_resize(size, hparams.patch_size * hparams.merge_size, _MIN_TOKENS, _MAX_TOKENS)
    return [Tile(resized, "<|image>", "<image|>", padded=True)]


def _as_kernels(matrix: model.Tensor, hparams: Gemma4VisionHparams) -> model.Tensor:
    """A patch's pixels are stored with their channels together, and a convolution has them apart."""
    side = hparams.patch_size
    if matrix.row_length != 3 * side**2:
        return matrix  # for the check of shapes to report
    order = np.arange(matrix.row_length).reshape(-1, 3).T.ravel()
    return reshaped(reordered_columns(matrix, order), (side, side, 3, matrix.row_count))


_LAYER, _SQUARE = "vision_tower.encoder.layers.{n}", "hidden_size hidden_size"
_MATRICES: Table = {
    "v.blk.{n}.attn_q.weight": Attention(f"{_LAYER}.self_attn.q_proj", _SQUARE),
    "v.blk.{n}.attn_k.weight": Attention(f"{_LAYER}.self_attn.k_proj", _SQUARE),
    "v.blk.{n}.attn_v.weight": Attention(f"{_LAYER}.self_attn.v_proj", _SQUARE),
    "v.blk.{n}.attn_out.weight": Attention(f"{_LAYER}.self_attn.o_proj", _SQUARE),
    "v.blk.{n}.ffn_gate.weight": FeedForward(f"{_LAYER}.mlp.gate_proj", "hidden_size intermediate_size"),
    "v.blk.{n}.ffn_up.weight": FeedForward(f"{_LAYER}.mlp.up_proj", "hidden_size intermediate_size"),
    "v.blk.{n}.ffn_down.weight": FeedForward(f"{_LAYER}.mlp.down_proj", "intermediate_size hidden_size"),
}
_STANDARDIZATION: Table = {
    "v.std_bias": Parameter("vision_tower.std_bias"),
    "v.std_scale": Parameter("vision_tower.std_scale"),
}
WEIGHTS: Table = {
    "v.patch_embd.weight": Convolution(
        "vision_tower.patch_embedder.input_proj.weight", layers.PATCH_KERNELS, _as_kernels
    ),
    "v.position_embd.weight": Parameter(
        "vision_tower.patch_embedder.position_embedding_table", "hidden_size positions 2", any_float=True
    ),
    **only(lambda hparams: hparams.standardizes, _STANDARDIZATION),
    "mm.input_projection.weight": FeedForward(
        "embed_vision.embedding_projection.weight", "hidden_size projection_dim"
    ),
    "v.blk.{n}.ln1.weight": Norm(f"{_LAYER}.input_layernorm.weight"),
    "v.blk.{n}.attn_q_norm.weight": Norm(f"{_LAYER}.self_attn.q_norm.weight", "head_dim"),
    "v.blk.{n}.attn_k_norm.weight": Norm(f"{_LAYER}.self_attn.k_norm.weight", "head_dim"),
    "v.blk.{n}.attn_post_norm.weight": Norm(f"{_LAYER}.post_attention_layernorm.weight"),
    "v.blk.{n}.ln2.weight": Norm(f"{_LAYER}.pre_feedforward_layernorm.weight"),
    "v.blk.{n}.ffn_post_norm.weight": Norm(f"{_LAYER}.post_feedforward_layernorm.weight"),
    **clipped.with_bounds(_MATRICES),
}


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    (rows, columns), table = m.image.coordinates(), m.tensor("v.position_embd")
    if max(m.image.grid) > table.shape[1]:
        raise GgufkitError(f"The image is too long for the tower's {table.shape[1]:,} position embeddings.")
    patches = m.image.convolve(2 * m.image.pixels() - 1, m.tensor("v.patch_embd"))
    return patches + table[0, columns] + table[1, rows]


def _rope(m: Ops, x: Tensor) -> Tensor:
    """The first half of each head turns with the patch's column, and the second with its row."""
    pairs, (rows, columns) = m.hparams.head_dim // 4, m.image.coordinates()
    frequencies = _ROPE_BASE ** (-m.arange(pairs) / pairs)
    halves = zip((columns, rows), x.chunk(2, dim=-1), strict=True)
    return m.concat(
        *(m.image.rope("neox", [place[:, None] * frequencies], half)[0] for place, half in halves)
    )


@step("attn_q attn_k attn_v", "attn_out")
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = map(m.heads, clipped.linears(m, "attn_q attn_k attn_v", m.rms_norm("ln1", x)))
    q, k = _rope(m, m.rms_norm("attn_q_norm", q)), _rope(m, m.rms_norm("attn_k_norm", k))
    mixed = m.attend(q, k, m.rms_norm(None, v), causal=False)
    return x + m.rms_norm("attn_post_norm", clipped.linear(m, "attn_out", mixed))


@step("ffn_gate ffn_up", "ffn_down")
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    gate, up = clipped.linears(m, "ffn_gate ffn_up", m.rms_norm("ln2", x))
    return x + m.rms_norm("ffn_post_norm", clipped.linear(m, "ffn_down", m.gelu(gate) * up))


@step()
def scale(m: Ops, x: Tensor) -> Tensor:
    """llama.cpp does this after pooling, which is an average and so gives the same."""
    x = x * math.sqrt(m.hparams.hidden_size)
    return (x - m.tensor("v.std_bias", "")) * m.tensor("v.std_scale", "") if m.has("v.std_bias", "") else x


@step("input_projection")
def project(m: Ops, x: Tensor) -> Tensor:
    """As in transformers and newer builds. Build 9222 normalises after the matrix, not before it."""
    pooled = m.image.squares(x, Gemma4VisionHparams(m.hparams.model).merge_size).mean(2)
    return m.linear("input_projection", m.rms_norm(None, pooled))


GEMMA4_VISION = Tower(
    projector_type="gemma4v",
    model_types=("gemma4",),
    weights=WEIGHTS,
    describe=describe,
    check=clipped.check_shared_inputs,
    graph=layers.tower_graph(embed, (attention, feed_forward), scale, project),
    hparams=Gemma4VisionHparams,
    tiles=tiles,
    left_out=clipped.LEFT_OUT | {r"\.std_(bias|scale)$": "the standardization, since standardize is off"},
    config_defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
        "image_size": 224,  # llama.cpp needs the key, and takes each image's own size
    },
    processor_defaults={"do_normalize": False, "image_mean": 0.0, "image_std": 1.0},
)
