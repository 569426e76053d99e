"""Llama 4's text model: Scout and Maverick."""

from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import slides_in_period
from ggufkit.families.layers import decoder, experts, shared_experts
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import only
from ggufkit.format.metadata import boolean, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has these in its code. It leaves out the QK norm for Maverick, which it knows by its experts.
_PERIOD, _CHUNK, _TEMPERATURE_SCALE, _MAVERICK_EXPERTS = 4, 8192, 0.1, 128
_FIXED = {"attention_chunk_size": _CHUNK, "floor_scale": _CHUNK, "attn_scale": _TEMPERATURE_SCALE}
_BLOCK = f"{decoder.LAYER}.feed_forward"


class Llama4Hparams(shared_experts.RoutedHparams):
    default_period, is_chunked, shared_experts = _PERIOD, True, 1

    @property
    def window(self) -> int:
        return _CHUNK * self.is_sliding

    @property
    def is_dense(self) -> bool:
        period = self.count("interleave_moe_layer_step", 0)
        return not period or (self.layer + 1) % period != 0


def _period_of_experts(config: Config) -> int:
    """Also checks the other patterns of layers."""
    layers = config.count("num_hidden_layers")
    interval = config.count("no_rope_layer_interval")
    usual, default = ([slides_in_period(n, period) for n in range(layers)] for period in (_PERIOD, interval))
    types = ["chunked_attention" if rotates else "full_attention" for rotates in usual]
    if all(usual) or (config.whole_numbers("no_rope_layers", []) or default)[:layers] != usual:
        raise config.unsupported(f"no_rope_layers other than one layer in {_PERIOD}")
    if config.texts("layer_types") not in ([], types) and "attention_chunk_size" in config:
        raise config.unsupported("layer_types in which the chunked layers are not those with RoPE")
    period = int(config.real("interleave_moe_layer_step"))
    routed = config.whole_numbers("moe_layers", list(range(period - 1, layers, period)) if period > 0 else [])
    if not routed or routed[0] < 0 or routed != list(range(routed[0], layers, routed[0] + 1)):
        raise config.unsupported("moe_layers that are none, or that do not end equal runs of layers")
    return routed[0] + 1


def describe_llama4(config: Config, reporter: Reporter) -> Description:
    period, routing = _period_of_experts(config), experts.describe_experts(config)
    if (has_norm := config.flag("use_qk_norm", False)) == (routing["expert_count"].data == _MAVERICK_EXPERTS):
        raise config.unsupported(
            f"use_qk_norm {str(has_norm).lower()} with {routing['expert_count'].data} experts",
            f"It applies that norm unless there are {_MAVERICK_EXPERTS} experts.",
        )
    dense = config.with_fields(intermediate_size=config.count("intermediate_size_mlp"))
    description = decoder.describe_decoder(dense, reporter) | routing
    differing = [field for field, fixed in _FIXED.items() if config.fields[field] != fixed]
    differing += [] if config.flag("attn_temperature_tuning", False) else ["attn_temperature_tuning"]
    # Neither the chunks nor the temperature change anything before this.
    same = min(config.count("attention_chunk_size", _CHUNK), min(config.count("floor_scale"), _CHUNK) - 1)
    if differing and same < description.hparams["context_length"].data:
        reporter.warn(
            f"llama.cpp ignores this config's {differing[0]}, so results match the source only up to "
            f"{same:,} tokens. The file claims that context, unless --keep-context-length is given."
        )
        description |= {"context_length": u32(same)}
    return description | {
        "expert_feed_forward_length": u32(config.count("intermediate_size")),
        "interleave_moe_layer_step": u32(period),
        "use_qk_norm": boolean(has_norm),  # only Ollama reads these two
        "attention.head_dim": u32(decoder.head_dim_of(config)),
    }


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    if slides_in_period(m.hparams.layer, _PERIOD):
        q, k = m.rope("interleaved", q, k, freq_factors="rope_freqs")
        if m.hparams.experts != _MAVERICK_EXPERTS:
            q, k = m.rms_norm(None, q), m.rms_norm(None, k)
    else:  # NoPE, with queries that grow with the logarithm of their position
        growth = ((m.tokens.positions + 1) // _CHUNK).float().log1p()
        q = q * (1 + _TEMPERATURE_SCALE * growth)[..., None, None]
    return x + m.linear("attn_output", m.attend(q, k, v))


@step(*shared_experts.SHARED_INPUTS)
def mixture(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("ffn_norm", x)
    logits, chosen = m.linear("ffn_gate_inp", normed).topk(m.hparams.experts_used)
    routed = m.mix_experts(
        normed, chosen, logits.sigmoid(), lambda e, x: decoder.glu(e, e.silu, x, "_exps"), weigh_inputs=True
    )
    return x + routed + decoder.glu(m, m.silu, normed, "_shexp")


_DENSE = {
    name: replace(weight, source=str(weight.source).replace(decoder.MLP, _BLOCK))
    for name, weight in decoder.FEED_FORWARD.items()
}
_MIXTURE = {
    **experts.router_weight(f"{_BLOCK}.router.weight"),
    **experts.expert_weights(f"{_BLOCK}.experts", input_first=True),
    **shared_experts.shared_weights(f"{_BLOCK}.shared_expert"),
}
LLAMA4 = Family(
    title="Llama 4",
    limits="Text only. See [Llama 4](#llama-4)",
    architecture="llama4",
    model_type="llama4_text",
    other_model_types=("llama4",),
    classes=("Llama4ForCausalLM", "Llama4ForConditionalGeneration", "Llama4TextModel"),
    weights={
        **decoder.ENDS | decoder.ROPE_FREQS | decoder.NORMS | decoder.ATTENTION,
        **only(lambda layer: layer.is_dense, _DENSE),
        **only(lambda layer: not layer.is_dense, _MIXTURE),
    },
    describe=describe_llama4,
    graph=decoder.decoder_graph(
        attention,
        decoder.gated_feed_forward.only(lambda layer: layer.is_dense),
        mixture.only(lambda layer: not layer.is_dense),
    ),
    hparams=Llama4Hparams,
    # With a window of 0, llama.cpp runs another graph.
    recognises=lambda model: model.hparam("attention.sliding_window", _CHUNK) > 0,
    config_keys="no_rope_layers moe_layers for_llm_compressor",
    config_defaults={
        **_FIXED,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "no_rope_layer_interval": _PERIOD,
        "use_qk_norm": True,
        "attn_temperature_tuning": True,
    },
)
