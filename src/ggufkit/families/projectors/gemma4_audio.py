"""Gemma 4's audio tower: two convolutions over a log-mel spectrogram, conformer layers, and two matrices."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families.layers.decoder import require_activation
from ggufkit.families.projectors import clipped, mel
from ggufkit.families.projectors.spec import Settings, Tower, TowerHparams
from ggufkit.families.spec import Description
from ggufkit.families.table import Attention, Convolution, FeedForward, Norm, Parameter, Table, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import f32, u32
from ggufkit.format.views import computed
from ggufkit.runtime.progress import Reporter

# llama.cpp has no keys for these, and they are transformers' defaults.
_FIXED = {
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "conv_kernel_size": 5,
    "gradient_clipping": 1e10,
    "residual_weight": 0.5,
    "rms_norm_eps": 1e-6,
}


class Gemma4AudioHparams(TowerHparams):
    key_prefix = "audio."
    mel_bins = count_key("num_mel_bins")
    attention_scale = math.log(1 + math.e) / math.log(2)  # of the keys
    window = int(_FIXED["attention_context_left"]) - 1
    rms_epsilon = _FIXED["rms_norm_eps"]

    @property
    def channels(self) -> int:
        return self.size_of("conv1d.0.channels", "a.conv1d.0.weight", 3)

    @property
    def out_channels(self) -> int:
        return self.size_of("conv1d.1.channels", "a.conv1d.1.weight", 3)

    @property
    def subsampled_bins(self) -> int:
        return math.ceil(self.mel_bins / mel.SUBSAMPLING)

    @property
    def output_size(self) -> int:
        return self.size_of("output_length", "a.pre_encode.out.weight", 1)


def describe(settings: Settings, reporter: Reporter) -> Description:
    tower = settings.tower
    require_activation(tower, "hidden_act", ("silu", "swish"))
    mel.require_values(tower, _FIXED)
    mel.require_features(settings.processor)
    channels = tower.fields.get("subsampling_conv_channels")
    if not isinstance(channels, list) or len(channels) != 2:
        raise tower.unsupported("subsampling_conv_channels that are not two numbers")
    named = replace(tower, fields={f"conv1d.{n}.channels": count for n, count in enumerate(channels)})
    return Description(
        {
            "block_count": u32(tower.count("num_hidden_layers")),
            "embedding_length": u32(tower.count("hidden_size")),
            "feed_forward_length": u32(4 * tower.count("hidden_size")),
            "attention.head_count": u32(tower.count("num_attention_heads")),
            "attention.layer_norm_epsilon": f32(_FIXED["rms_norm_eps"]),
            "num_mel_bins": u32(settings.processor.count("feature_size", 128)),
            "projection_dim": u32(settings.text_hidden_size),
            # Our own keys, by which a misshapen tensor is noticed.
            "output_length": u32(tower.count("output_proj_dims")),
            **{key: u32(named.count(key)) for key in named.fields},
            **clipped.describe(tower),
        }
    )


def _softplus(scale: model.Tensor, hparams: TowerHparams) -> model.Tensor:
    return computed(scale, lambda values: np.logaddexp(0, values))


def _depthwise(kernels: model.Tensor, hparams: TowerHparams) -> model.Tensor:
    return replace(kernels, shape=(kernels.row_length, kernels.row_count))


_LAYER, _SUBSAMPLE = "audio_tower.layers.{n}", "audio_tower.subsample_conv_projection"
_SQUARE = "hidden_size hidden_size"


def _feed_forward_weights(module: str, suffix: str) -> Table:
    up, down = "hidden_size intermediate_size", "intermediate_size hidden_size"
    matrices = {
        f"a.blk.{{n}}.ffn_up{suffix}.weight": FeedForward(f"{_LAYER}.{module}.ffw_layer_1", up),
        f"a.blk.{{n}}.ffn_down{suffix}.weight": FeedForward(f"{_LAYER}.{module}.ffw_layer_2", down),
    }
    return {
        f"a.blk.{{n}}.ffn_norm{suffix}.weight": Norm(f"{_LAYER}.{module}.pre_layer_norm.weight"),
        **clipped.with_bounds(matrices),
        f"a.blk.{{n}}.ffn_post_norm{suffix}.weight": Norm(f"{_LAYER}.{module}.post_layer_norm.weight"),
    }


_CLIPPED: Table = {
    "a.blk.{n}.attn_q.weight": Attention(f"{_LAYER}.self_attn.q_proj", _SQUARE),
    "a.blk.{n}.attn_k.weight": Attention(f"{_LAYER}.self_attn.k_proj", _SQUARE),
    "a.blk.{n}.attn_v.weight": Attention(f"{_LAYER}.self_attn.v_proj", _SQUARE),
    "a.blk.{n}.attn_out.weight": Attention(f"{_LAYER}.self_attn.post", _SQUARE),
    "a.blk.{n}.conv_pw1.weight": FeedForward(f"{_LAYER}.lconv1d.linear_start", "hidden_size 2*hidden_size"),
    "a.blk.{n}.conv_pw2.weight": FeedForward(f"{_LAYER}.lconv1d.linear_end", _SQUARE),
}
WEIGHTS: Table = {
    "a.conv1d.0.weight": Convolution(f"{_SUBSAMPLE}.layer0.conv.weight", "3 3 1 channels"),
    "a.conv1d.0.norm.weight": Norm(f"{_SUBSAMPLE}.layer0.norm.weight", "channels"),
    "a.conv1d.1.weight": Convolution(f"{_SUBSAMPLE}.layer1.conv.weight", "3 3 channels out_channels"),
    "a.conv1d.1.norm.weight": Norm(f"{_SUBSAMPLE}.layer1.norm.weight", "out_channels"),
    "a.input_projection.weight": FeedForward(
        f"{_SUBSAMPLE}.input_proj_linear.weight", "subsampled_bins*out_channels hidden_size"
    ),
    **with_biases(
        {"a.pre_encode.out.weight": FeedForward("audio_tower.output_proj.weight", "hidden_size output_size")}
    ),
    "mm.a.input_projection.weight": FeedForward(
        "embed_audio.embedding_projection.weight", "output_size projection_dim"
    ),
    **_feed_forward_weights("feed_forward1", ""),
    **_feed_forward_weights("feed_forward2", "_1"),
    **clipped.with_bounds(_CLIPPED),
    "a.blk.{n}.attn_pre_norm.weight": Norm(f"{_LAYER}.norm_pre_attn.weight"),
    "a.blk.{n}.attn_k_rel.weight": Attention(f"{_LAYER}.self_attn.relative_k_proj.weight", _SQUARE),
    "a.blk.{n}.per_dim_scale.weight": Parameter(f"{_LAYER}.self_attn.per_dim_scale", "head_dim", _softplus),
    "a.blk.{n}.attn_post_norm.weight": Norm(f"{_LAYER}.norm_post_attn.weight"),
    # GGUF's conv_norm is the one before the convolution, and transformers' is the one after it.
    "a.blk.{n}.conv_norm.weight": Norm(f"{_LAYER}.lconv1d.pre_layer_norm.weight"),
    "a.blk.{n}.conv_dw.weight": Convolution(
        f"{_LAYER}.lconv1d.depthwise_conv1d.weight", "5 hidden_size", _depthwise
    ),
    "a.blk.{n}.norm_conv.weight": Norm(f"{_LAYER}.lconv1d.conv_norm.weight"),
    "a.blk.{n}.ln2.weight": Norm(f"{_LAYER}.norm_out.weight"),
}


@step("a.input_projection")
def subsample(m: Ops, ids: Tensor) -> Tensor:
    x = m.image.pixels()[..., None]  # [1, frames, mel bins, channels]
    for name in ("a.conv1d.0", "a.conv1d.1"):
        x = m.image.halve(x, m.tensor(name))
        x = m.rms_norm(f"{name}.norm", x - x.mean(-1, keepdim=True)).relu()
    return m.linear("a.input_projection", x.flatten(2))


def _feed_forward(m: Ops, x: Tensor, suffix: str) -> Tensor:
    up = clipped.linear(m, f"ffn_up{suffix}", m.rms_norm(f"ffn_norm{suffix}", x))
    down = clipped.linear(m, f"ffn_down{suffix}", m.silu(up))
    return x + _FIXED["residual_weight"] * m.rms_norm(f"ffn_post_norm{suffix}", down)


@step("attn_q attn_k attn_v", "attn_k_rel", "attn_out", eager_attention=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    """Each score also has the query's product with a projected sinusoid of the key's distance."""
    q, k, v = map(m.heads, clipped.linears(m, "attn_q attn_k attn_v", m.rms_norm("attn_pre_norm", x)))
    q = q * m.tensor("per_dim_scale") * m.hparams.head_dim**-0.5 / math.log(2)
    pairs, cap = m.hparams.hidden_size // 2, _FIXED["attention_logit_cap"]
    angles = m.tokens.positions[..., None] * 1e4 ** (-m.arange(pairs) / (pairs - 1))
    relative = m.heads(m.linear("attn_k_rel", m.concat(angles.sin(), angles.cos())))
    by_distance = q.transpose(1, 2) @ relative.permute(0, 2, 3, 1)
    bias = by_distance.gather(-1, m.tokens.distances(x.shape[1]).clamp(min=0).expand_as(by_distance))
    mixed = m.attend(q, k, v, score_mod=lambda scores: ((scores + bias) / cap).tanh() * cap)
    return x + m.rms_norm("attn_post_norm", clipped.linear(m, "attn_out", mixed))


@step("conv_pw1", "conv_pw2")
def convolution(m: Ops, x: Tensor) -> Tensor:
    values, gates = clipped.linear(m, "conv_pw1", m.rms_norm("conv_norm", x)).chunk(2, dim=-1)
    mixed = m.rms_norm("norm_conv", m.causal_conv1d("conv_dw", values * gates.sigmoid()))
    return x + clipped.linear(m, "conv_pw2", m.silu(mixed))


@step("a.pre_encode.out", "mm.a.input_projection")
def project(m: Ops, x: Tensor) -> Tensor:
    return m.linear("mm.a.input_projection", m.rms_norm(None, m.linear("a.pre_encode.out", x)))


_CONFORMER = (
    step("ffn_up", "ffn_down")(partial(_feed_forward, suffix="")),
    attention,
    convolution,
    step("ffn_up_1", "ffn_down_1")(lambda m, x: m.rms_norm("ln2", _feed_forward(m, x, "_1"))),
)
GEMMA4_AUDIO = Tower(
    projector_type="gemma4a",
    model_types=("gemma4",),
    modality="audio",
    weights=WEIGHTS,
    describe=describe,
    check=clipped.check_shared_inputs,
    graph=Graph((Stack(subsample, _CONFORMER, None, "a.blk"),), project),
    hparams=Gemma4AudioHparams,
    left_out=clipped.LEFT_OUT,
    config_defaults={
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "output_proj_dims": 1536,
        "subsampling_conv_channels": [128, 32],
        "use_clipped_linears": True,
    },
)
