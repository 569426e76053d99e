"""LFM2 and LFM2.5, dense and with experts. Most layers have a short convolution in place of attention."""

import math
from dataclasses import replace

import numpy as np
from gguf import ExpertGatingFuncType as Gating

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.engine.hparams import Hparams, LayerCache, count_key
from ggufkit.families import qwen
from ggufkit.families.config.rope import PLAIN_ROPE, describe_rope
from ggufkit.families.config.windows import FULL
from ggufkit.families.layers import decoder, experts, shared_experts
from ggufkit.families.layers.decoder import LAYER, SELF_ATTN
from ggufkit.families.layers.transforms import depthwise_kernels
from ggufkit.families.spec import Description, Family, Stored
from ggufkit.families.table import Attention, Bias, Convolution, FeedForward, Norm, only
from ggufkit.format import model
from ggufkit.format.metadata import ValueType, numbers, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_CONV, _MLP = f"{LAYER}.conv", f"{LAYER}.feed_forward"
_BIAS = "blk.{n}.exp_probs_b.bias"


class Lfm2Hparams(shared_experts.RoutedHparams):
    normalises_shares = True
    conv_kernel = count_key("shortconv.l_cache")

    @property
    def is_conv(self) -> bool:
        return self.count("attention.head_count_kv", self.heads) == 0

    @property
    def cache(self) -> LayerCache:
        return LayerCache(state=(self.conv_kernel - 1) * self.hidden_size) if self.is_conv else super().cache


def _expert_bias(stored: Stored, hparams: Hparams) -> model.Tensor:
    """A config that has none gives zeros, because llama.cpp needs the tensor."""
    return hparams.model.tensors.get(_BIAS.format(n=hparams.layer)) or stored.take(f"{_MLP}.expert_bias")


SHORT_CONVOLUTION = {
    "blk.{n}.shortconv.conv.weight": Convolution(
        f"{_CONV}.conv.weight", "conv_kernel hidden_size", depthwise_kernels
    ),
    "blk.{n}.shortconv.in_proj.weight": Attention(f"{_CONV}.in_proj.weight", "hidden_size 3*hidden_size"),
    "blk.{n}.shortconv.out_proj.weight": Attention(f"{_CONV}.out_proj.weight", "hidden_size hidden_size"),
}
ATTENTION = decoder.QKV | {
    "blk.{n}.attn_output.weight": Attention(f"{SELF_ATTN}.out_proj.weight", "q_dim hidden_size"),
    "blk.{n}.attn_q_norm.weight": Norm(f"{SELF_ATTN}.q_layernorm.weight", "head_dim"),
    "blk.{n}.attn_k_norm.weight": Norm(f"{SELF_ATTN}.k_layernorm.weight", "head_dim"),
}
FEED_FORWARD = {
    "blk.{n}.ffn_gate.weight": FeedForward(f"{_MLP}.w1.weight", "hidden_size intermediate_size"),
    "blk.{n}.ffn_up.weight": FeedForward(f"{_MLP}.w3.weight", "hidden_size intermediate_size"),
    "blk.{n}.ffn_down.weight": FeedForward(f"{_MLP}.w2.weight", "intermediate_size hidden_size"),
}
EXPERTS = {
    **experts.router_weight(f"{_MLP}.gate.weight"),
    _BIAS: Bias(_expert_bias, "experts"),
    **experts.expert_weights(f"{_MLP}.experts"),
}
DENSE = {
    "token_embd.weight": decoder.ENDS["token_embd.weight"],
    "token_embd_norm.weight": Norm("model.embedding_norm.weight"),  # despite its name, the last norm
    "output.weight": decoder.ENDS["output.weight"],
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.operator_norm.weight"),
    "blk.{n}.ffn_norm.weight": Norm(f"{LAYER}.ffn_norm.weight"),
    **only(lambda hparams: hparams.is_conv, SHORT_CONVOLUTION),
    **only(lambda hparams: not hparams.is_conv, ATTENTION),
    **only(lambda hparams: hparams.is_dense, FEED_FORWARD),
}


def _attending_layers(config: Config) -> list[bool]:
    layers, kinds = config.count("num_hidden_layers"), config.texts("layer_types")
    if not kinds:
        listed = config.fields["full_attn_idxs"] if "full_attn_idxs" in config else list(range(layers))
        if not isinstance(listed, list):
            raise GgufkitError(f"{config.path} gives full_attn_idxs as {listed!r}, where a list is needed.")
        kinds = [FULL if layer in listed else "conv" for layer in range(layers)]
    if len(kinds) != layers:
        raise GgufkitError(f"{config.path} lists {len(kinds)} layer_types for {layers} layers.")
    if other := set(kinds) - {FULL, "conv"}:
        raise config.unsupported(f"layers of the type {min(other)!r}")
    if len(set(kinds)) == 1:  # llama.cpp aborts
        raise config.unsupported("layers that are all convolutions or all attention")
    return [kind == FULL for kind in kinds]


def _describe(config: Config, intermediate_size: int) -> Description:
    if config.flag("conv_bias", False):
        raise config.unsupported("biases in the convolutions (conv_bias)")
    if (kernel := config.count("conv_L_cache")) == 1:  # llama.cpp aborts
        raise config.unsupported("a conv_L_cache of 1")
    decoder.require_heads_to_fill_hidden_size(config)
    sizes = {"intermediate_size": intermediate_size, "rms_norm_eps": config.real("norm_eps")}
    kv_heads = [config.count("num_key_value_heads") * attends for attends in _attending_layers(config)]
    return decoder.describe_shape(replace(config, fields={**config.fields, **sizes})) | {
        **describe_rope(config, decoder.head_dim_of(config), PLAIN_ROPE).hparams,
        "attention.head_count_kv": numbers(ValueType.INT32, kv_heads),
        "shortconv.l_cache": u32(kernel),
    }


def describe_dense(config: Config, reporter: Reporter) -> Description:
    size = config.count("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", False):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.count("block_multiple_of")
            size = math.ceil(int(config.real("block_ffn_dim_multiplier") * size) / multiple) * multiple
    return _describe(config, size)


def describe_mixture(config: Config, reporter: Reporter) -> Description:
    if not config.flag("norm_topk_prob", False):
        raise config.unsupported("expert shares that are not normalised (norm_topk_prob)")
    if config.real("routed_scaling_factor") != 1:
        raise config.unsupported("a routed_scaling_factor other than 1")
    dense = config.count("num_dense_layers") if config.real("num_dense_layers") else 0
    description = _describe(config, config.count("intermediate_size")) | {
        **experts.describe_experts(config),
        "leading_dense_block_count": u32(dense),
        "expert_gating_func": u32(Gating.SIGMOID),
    }
    if config.flag("use_expert_bias", False):
        return description
    zeros, layers = np.zeros(config.count("num_experts")), range(dense, config.count("num_hidden_layers"))
    return replace(description, tensors=tuple(model.array_tensor(_BIAS.format(n=n), zeros) for n in layers))


@step("shortconv.in_proj", "shortconv.out_proj", residual=True)
def short_convolution(m: Ops, x: Tensor) -> Tensor:
    """One gate stands before the convolution, and one after it."""
    before, after, values = m.linear("shortconv.in_proj", m.rms_norm("attn_norm", x)).chunk(3, dim=-1)
    return x + m.linear("shortconv.out_proj", after * m.causal_conv1d("shortconv.conv", before * values))


@step()
def final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("token_embd_norm", x)


_LAYER = (
    short_convolution.only(lambda layer: layer.is_conv),
    qwen.qwen3_attention.only(lambda layer: not layer.is_conv),
    *shared_experts.feed_forward_steps(),
)
LFM2 = Family(
    title="LFM2, LFM2.5, dense and MoE",
    limits="Needs both convolution and attention layers, and no `conv_bias`",
    architecture="lfm2",
    model_type="lfm2",
    other_model_types=("lfm2_vl",),
    classes=("Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2Model", "Lfm2VlForConditionalGeneration"),
    weights=DENSE,
    describe=describe_dense,
    graph=Graph((Stack(decoder.embed, _LAYER, final_norm),), decoder.head),
    hparams=Lfm2Hparams,
    old_fields={"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    config_keys="""
        full_attn_idxs block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_swiglu
        block_use_xavier_init conv_bias conv_dim conv_dim_out conv_use_xavier_init num_heads use_pos_enc
        downsample_factor encoder_patch_size max_num_patches max_pixels_tolerance max_tiles min_tiles
        tile_size use_thumbnail
    """,
    config_defaults={
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
)
LFM2_MOE = LFM2.variant(
    limits="Experts need `norm_topk_prob`, and a `routed_scaling_factor` of 1",
    architecture="lfm2moe",
    model_type="lfm2_moe",
    other_model_types=(),
    classes=("Lfm2MoeForCausalLM", "Lfm2MoeModel"),
    weights=DENSE | only(lambda hparams: not hparams.is_dense, EXPERTS),
    describe=describe_mixture,
    old_fields={"tie_embedding": "tie_word_embeddings"},
    config_defaults={
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "use_expert_bias": True,
    },
)
