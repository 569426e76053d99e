"""Gemma 4: dense, with experts beside the dense layer, or small, with an embedding for each layer."""

import math
from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import PERIOD_KEY, LayerCache, Rope, count_key, real_key
from ggufkit.families import gemma
from ggufkit.families.config.rope import RopeSupport, describe_rope
from ggufkit.families.config.windows import FULL, SLIDING, sliding_layers
from ggufkit.families.layers import decoder, experts
from ggufkit.families.layers.decoder import LAYER
from ggufkit.families.layers.experts import FusableHparams, describe_experts
from ggufkit.families.spec import Description
from ggufkit.families.table import Embedding, FeedForward, Norm, Parameter, only
from ggufkit.format import model
from ggufkit.format.metadata import Value, ValueType, boolean, f32, numbers, u32
from ggufkit.format.model import array_tensor
from ggufkit.format.views import reordered_rows
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_PERIOD = 6
# Our own key, which llama.cpp ignores. Without it, a lost value matrix would pass for one never there.
_KEYS_AS_VALUES = "attention.k_eq_v"
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class Gemma4Hparams(FusableHparams):
    fused_by_default = True
    attention_scale = 1.0
    has_bidirectional_images = True  # in every layer of every size, unlike in transformers
    logit_softcap = real_key("final_logit_softcapping", 30.0)
    per_layer_dim = count_key("embedding_length_per_layer_input", 0)  # of each layer's own embedding, if any

    @property
    def is_sliding(self) -> bool:
        return bool(self.count(PERIOD_KEY, 0))

    @property
    def head_dim(self) -> int:
        return self.count("attention.key_length_swa" if self.is_sliding else "attention.key_length")

    @property
    def full_pairs(self) -> int:
        return self.count("attention.key_length") // 2

    @property
    def rope(self) -> Rope:
        if not self.is_sliding:
            return super().rope
        dim = self.count("rope.dimension_count_swa", self.head_dim)
        return replace(super().rope, dim=dim, base=self.real("rope.freq_base_swa", 1e4), scaling="none")

    @property
    def freq_factors(self) -> str | None:
        return None if self.is_sliding else "rope_freqs"

    @property
    def first_sharing_layer(self) -> int:
        return self.layers - self.count("attention.shared_kv_layers", 0)

    @property
    def has_keys(self) -> bool:
        return self.layer < self.first_sharing_layer

    @property
    def has_values(self) -> bool:
        """A layer with keys and no value matrix takes both from the key matrix."""
        if (stated := self.model.metadata.optional(self.key(_KEYS_AS_VALUES), bool)) is None:
            return self.has_keys and self.holds("attn_v")
        return self.has_keys and (self.is_sliding or not stated)

    @property
    def key_layer(self) -> int:
        """Whose keys and values this layer attends to. llama.cpp goes by position, not by type."""
        return self.layer if self.has_keys else self.first_sharing_layer - (2 if self.is_sliding else 1)

    @property
    def cache(self) -> LayerCache:
        sharing = map(self.at, range(self.first_sharing_layer, self.layers))
        is_shared = any(later.key_layer == self.layer for later in sharing)
        return replace(super().cache, shared=is_shared) if self.has_keys else LayerCache()


def _amount(config: Config, field: str) -> int:
    """A count that may be zero or null."""
    return config.count(field) if config.real(field, 0) else 0


def _for_each_layer(counts: list[int]) -> Value:
    return u32(counts[0]) if len(set(counts)) == 1 else numbers(ValueType.INT32, counts)


def _layer_configs(config: Config, sliding: list[bool]) -> list[Config]:
    """transformers now lists each layer's exceptions, and earlier had `global` fields for the full layers."""
    if "per_layer_config" in config.fields:
        listed = config.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": listed.section(key).fields for key in listed.fields}
        exceptions = [by_layer.get(str(layer), {}) for layer in range(len(sliding))]
    else:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        exceptions = [{} if slides else full for slides in sliding]
    if other := set().union(*exceptions) - {"head_dim", "num_key_value_heads"}:
        raise config.unsupported(f"{min(other)} in per_layer_config")
    return [replace(config, fields={**config.fields, **fields}) for fields in exceptions]


def _describe_heads(config: Config, sliding: list[bool]) -> Description:
    layers = _layer_configs(config, sliding)
    dims = {slides: layer.count("head_dim") for slides, layer in zip(sliding, layers, strict=True)}
    if [dims[slides] for slides in sliding] != [layer.count("head_dim") for layer in layers]:
        raise config.unsupported("a head_dim that differs between layers of one type")
    full_dim, sliding_dim = dims[False], dims[True]
    if "rope_parameters" not in config:
        config = replace(config, fields={**config.fields, "rope_parameters": _USUAL_ROPE})
    full = describe_rope(config, full_dim, RopeSupport(("proportional", "linear")), FULL)
    local = describe_rope(config, sliding_dim, RopeSupport(kinds=()), SLIDING)
    hparams = {
        **full.hparams,
        "rope.dimension_count_swa": local.hparams["rope.dimension_count"],
        "rope.freq_base_swa": local.hparams["rope.freq_base"],
        "attention.head_count_kv": _for_each_layer([layer.count("num_key_value_heads") for layer in layers]),
        "attention.key_length": u32(full_dim),
        "attention.value_length": u32(full_dim),
        "attention.key_length_swa": u32(sliding_dim),
        "attention.value_length_swa": u32(sliding_dim),
    }
    # llama.cpp needs the frequency factors even where every pair turns.
    return Description(hparams, full.tensors or (array_tensor("rope_freqs.weight", np.ones(full_dim // 2)),))


def _describe_sharing(config: Config, sliding: list[bool]) -> dict[str, Value]:
    shared = _amount(config, "num_kv_shared_layers")
    own = max(len(sliding) - shared, 0)
    # A layer reuses the last of its type, which llama.cpp takes to be a sliding one and then a full one.
    expected = [True, False] if any(sliding[own:]) else [False]
    if shared and (own < 2 or sliding[own - len(expected) : own] != expected):
        raise config.unsupported(
            "shared keys and values that do not start after a sliding layer and a full one"
        )
    size = config.count("intermediate_size")
    shared_size = 2 * size if config.flag("use_double_wide_mlp", False) else size
    return {
        "attention.shared_kv_layers": u32(shared),
        "feed_forward_length": _for_each_layer([size] * own + [shared_size] * shared),
    }


def describe_gemma4(config: Config, reporter: Reporter) -> Description:
    decoder.require_activation(config, "hidden_activation", decoder.TANH_GELU)
    if config.fields.get("use_bidirectional_attention") == "all":
        raise config.unsupported("bidirectional attention")
    if config.flag("attention_bias", False):
        raise config.unsupported("biases in attention")
    sliding = [*sliding_layers(config, _PERIOD)[:-1], False]  # transformers makes the last layer a full one
    if not any(sliding):  # llama.cpp aborts
        raise config.unsupported("layer_types without a sliding layer")
    heads = _describe_heads(config, sliding)
    hparams = {
        **decoder.describe_shape(config).hparams,
        **heads.hparams,
        **_describe_sharing(config, sliding),
        PERIOD_KEY: numbers(ValueType.BOOL, sliding),
        _KEYS_AS_VALUES: boolean(config.flag("attention_k_eq_v", False)),
        "attention.sliding_window": u32(config.count("sliding_window")),
        "embedding_length_per_layer_input": u32(_amount(config, "hidden_size_per_layer_input")),
        "final_logit_softcapping": f32(config.real("final_logit_softcapping", 0)),  # 30 if it is left out
    }
    if config.flag("enable_moe_block", False):
        hparams |= describe_experts(config, "top_k_experts")
    return Description(hparams, heads.tensors)


def _rows_of_tokens(tensor: model.Tensor, hparams: Gemma4Hparams) -> model.Tensor:
    """vocab_size_per_layer_input need not be the vocabulary's size. Tokens beyond it take the first row."""
    ids = np.arange(hparams.vocab_size)
    rows = reordered_rows(tensor, np.where(ids < tensor.row_count, ids, 0))
    return replace(rows, shape=(tensor.row_length, len(ids))) if tensor.row_count else tensor


BODY = {
    **gemma.WEIGHTS,
    **decoder.QK_NORM,
    "rope_freqs.weight": Parameter(None, "full_pairs"),
    "blk.{n}.layer_output_scale.weight": Parameter(f"{LAYER}.layer_scalar", "1"),
}
# Layers that share keys never use their own, but checkpoints and llama.cpp's converter may keep them.
KEYS_AND_VALUES = {
    **only(lambda layer: layer.has_keys or layer.holds("attn_k"), BODY, "attn_k", "attn_k_norm"),
    **only(lambda layer: layer.has_values or layer.holds("attn_v"), BODY, "attn_v"),
}
LAYER_INPUTS = {
    "per_layer_token_embd.weight": Embedding(
        "model.embed_tokens_per_layer.weight", "layers*per_layer_dim vocab_size", _rows_of_tokens
    ),
    "per_layer_model_proj.weight": FeedForward(
        "model.per_layer_model_projection.weight", "hidden_size layers*per_layer_dim"
    ),
    "per_layer_proj_norm.weight": Norm("model.per_layer_projection_norm.weight", "per_layer_dim"),
    "blk.{n}.inp_gate.weight": FeedForward(
        f"{LAYER}.per_layer_input_gate.weight", "hidden_size per_layer_dim"
    ),
    "blk.{n}.proj.weight": FeedForward(f"{LAYER}.per_layer_projection.weight", "per_layer_dim hidden_size"),
    "blk.{n}.post_norm.weight": Norm(f"{LAYER}.post_per_layer_input_norm.weight"),
}
EXPERTS = {
    **experts.router_weight(f"{LAYER}.router.proj.weight"),
    **experts.fusable_expert_weights(f"{LAYER}.experts"),
    "blk.{n}.ffn_gate_inp.scale": Parameter(f"{LAYER}.router.scale"),
    "blk.{n}.ffn_down_exps.scale": Parameter(f"{LAYER}.router.per_expert_scale", "experts"),
    "blk.{n}.pre_ffw_norm_2.weight": Norm(f"{LAYER}.pre_feedforward_layernorm_2.weight"),
    "blk.{n}.post_ffw_norm_1.weight": Norm(f"{LAYER}.post_feedforward_layernorm_1.weight"),
    "blk.{n}.post_ffw_norm_2.weight": Norm(f"{LAYER}.post_feedforward_layernorm_2.weight"),
}


def _layer(m: Ops) -> Gemma4Hparams:
    assert isinstance(m.hparams, Gemma4Hparams)
    return m.hparams


@step("per_layer_model_proj")
def embed(m: Ops, ids: Tensor) -> Tensor:
    """Each layer's own input is an embedding of the token plus a projection of its main one."""
    x = gemma.embed.forward(m, ids)
    if dim := _layer(m).per_layer_dim:
        own = m.embed("per_layer_token_embd", ids).reshape(*ids.shape, -1, dim) * math.sqrt(dim)
        projected = m.linear("per_layer_model_proj", x).reshape(own.shape) / math.sqrt(m.hparams.hidden_size)
        m.carried["layer_inputs"] = (own + m.rms_norm("per_layer_proj_norm", projected)) / math.sqrt(2)
    return x


@step("attn_q attn_k attn_v", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    layer, normed = _layer(m), m.rms_norm("attn_norm", x)
    q = m.rms_norm("attn_q_norm", m.heads(m.linear("attn_q", normed)))
    k = m.heads(m.linear("attn_k", normed))
    v = m.rms_norm(None, m.heads(m.linear("attn_v", normed)) if layer.has_values else k)
    q, k = m.rope("neox", q, m.rms_norm("attn_k_norm", k), freq_factors=layer.freq_factors)
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", m.attend(q, k, v)))


@step("attn_q", "attn_output")
def shared_kv_attention(m: Ops, x: Tensor) -> Tensor:
    layer = _layer(m)
    q = m.rms_norm("attn_q_norm", m.heads(m.linear("attn_q", m.rms_norm("attn_norm", x))))
    [q], (k, v) = m.rope("neox", q, freq_factors=layer.freq_factors), m.shared_kv(layer.key_layer)
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", m.attend(q, k, v)))


@step("ffn_gate ffn_up", "ffn_down", "ffn_gate_inp", *experts.SHARED_INPUTS)
def dense_and_experts(m: Ops, x: Tensor) -> Tensor:
    dense = decoder.glu(m, m.gelu, m.rms_norm("ffn_norm", x))
    routed = m.rms_norm(None, x) * m.tensor("ffn_gate_inp", ".scale") / math.sqrt(m.hparams.hidden_size)
    chosen, shares = experts.route(m, routed)
    shares = shares * m.tensor("ffn_down_exps", ".scale")[chosen]
    normed = m.rms_norm("pre_ffw_norm_2", x)
    mixed = experts.mix(m, normed, chosen, shares, lambda gate, up: m.gelu(gate) * up)
    both = m.rms_norm("post_ffw_norm_1", dense) + m.rms_norm("post_ffw_norm_2", mixed)
    return x + m.rms_norm("post_ffw_norm", both)


def layer_input(m: Ops, x: Tensor) -> Tensor:
    gated = m.gelu(m.linear("inp_gate", x)) * m.carried["layer_inputs"][:, :, m.hparams.layer]
    return m.rms_norm("post_norm", m.linear("proj", gated))


@step("inp_gate", "proj")
def finish_layer(m: Ops, x: Tensor) -> Tensor:
    if _layer(m).per_layer_dim:
        x = x + layer_input(m, x)
    return x * m.tensor("layer_output_scale")


GEMMA4 = gemma.GEMMA3.variant(
    title="Gemma 4, dense and MoE",
    limits="Needs both sliding and full layers; no YaRN",
    architecture="gemma4",
    model_type="gemma4_text",
    other_model_types=("gemma4",),
    classes=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration", "Gemma4TextModel", "Gemma4Model"),
    weights={
        **BODY,
        **KEYS_AND_VALUES,
        **only(lambda hparams: hparams.per_layer_dim > 0, LAYER_INPUTS),
        **only(lambda hparams: hparams.experts > 0, EXPERTS),
    },
    describe=describe_gemma4,
    graph=decoder.decoder_graph(
        attention.only(lambda layer: layer.has_keys),
        shared_kv_attention.only(lambda layer: not layer.has_keys),
        gemma.feed_forward.only(lambda layer: not layer.experts),
        dense_and_experts.only(lambda layer: layer.experts > 0),
        finish_layer,
        embed=embed,
        head=gemma.head,
    ),
    hparams=Gemma4Hparams,
    without_lora=("per_layer_model_proj.weight",),
    config_keys=f"""
        {gemma.GEMMA3.config_keys} attention_k_eq_v enable_moe_block top_k_experts per_layer_config
        global_head_dim num_global_key_value_heads num_kv_shared_layers use_double_wide_mlp
        vocab_size_per_layer_input
    """,
    config_defaults={
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    left_out={
        r"^layers\.\d+\.self_attn\.(k_proj|k_norm|v_proj)\.weight$": "keys and values that no layer uses"
    },
)
# The same text model, given images and sound without towers.
GEMMA4_UNIFIED = GEMMA4.variant(
    model_type="gemma4_unified_text",
    other_model_types=("gemma4_unified",),
    classes=tuple(name.replace("Gemma4", "Gemma4Unified") for name in GEMMA4.classes),
    config_defaults={
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)
