"""gpt-oss, with its experts in MXFP4 as published, or as floats."""

import math
from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import YARN_BETA_FAST, YARN_BETA_SLOW, Hparams
from ggufkit.families.config.context import scaled_context
from ggufkit.families.config.rope import RopeSupport, describe_rope, frequencies, rope_fields
from ggufkit.families.config.windows import describe_period, sliding_layers
from ggufkit.families.layers import decoder, experts
from ggufkit.families.layers.decoder import LAYER, MLP, SELF_ATTN
from ggufkit.families.layers.transforms import repacked_mxfp4
from ggufkit.families.spec import Assembly, Description, Family, Stored, Transform
from ggufkit.families.table import Bias, Experts, Head, Norm, Parameter, biases
from ggufkit.format import model
from ggufkit.format.metadata import Value, u32
from ggufkit.format.views import alternate_rows, reordered_columns, transposed
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has these in its code.
_PERIOD = 2
_ALPHA, _LIMIT = 1.702, 7.0

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_GATE, _UP = 0, 1  # gate_up_proj has a gate's output, then an up's, and so on in turn


class GptOssHparams(Hparams):
    default_period = _PERIOD


def _matrices(projection: str) -> Assembly:
    """In MXFP4 they have a row for each output, and as floats a row for each input."""
    name = f"{MLP}.experts.{projection}"

    def assemble(stored: Stored, hparams: Hparams) -> model.Tensor:
        if f"{name}_blocks" in stored or f"{name}_scales" in stored:
            return repacked_mxfp4(stored.take(f"{name}_blocks"), stored.take(f"{name}_scales"))
        return transposed(stored.take(name))

    return assemble


def _rows_of(half: int) -> Transform:
    return lambda tensor, hparams: alternate_rows(tensor, half)


def _columns_of(half: int) -> Transform:
    return lambda tensor, hparams: reordered_columns(tensor, np.arange(half, tensor.row_length, 2))


_GATE_UP, _GATE_UP_BIAS = _matrices("gate_up_proj"), f"{MLP}.experts.gate_up_proj_bias"
WEIGHTS = {
    **decoder.ENDS,
    "output.weight": Head("lm_head.weight", "hidden_size vocab_size"),
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.input_layernorm.weight"),
    "blk.{n}.post_attention_norm.weight": Norm(f"{LAYER}.post_attention_layernorm.weight"),
    **decoder.ATTENTION,
    **biases(decoder.ATTENTION),
    "blk.{n}.attn_sinks.weight": Parameter(f"{SELF_ATTN}.sinks", "heads"),
    **experts.router_weight(f"{MLP}.router.weight"),
    "blk.{n}.ffn_gate_inp.bias": Bias(f"{MLP}.router.bias", "experts"),
    "blk.{n}.ffn_gate_exps.weight": Experts(_GATE_UP, "hidden_size expert_size experts", _rows_of(_GATE)),
    "blk.{n}.ffn_gate_exps.bias": Bias(_GATE_UP_BIAS, "expert_size experts", _columns_of(_GATE)),
    "blk.{n}.ffn_up_exps.weight": Experts(_GATE_UP, "hidden_size expert_size experts", _rows_of(_UP)),
    "blk.{n}.ffn_up_exps.bias": Bias(_GATE_UP_BIAS, "expert_size experts", _columns_of(_UP)),
    "blk.{n}.ffn_down_exps.weight": Experts(_matrices("down_proj"), "expert_size hidden_size experts"),
    "blk.{n}.ffn_down_exps.bias": Bias(f"{MLP}.experts.down_proj_bias", "hidden_size experts"),
}


def _warn_of_rounded_ramp(rope: Config, head_dim: int, reporter: Reporter) -> None:
    if rope.text("rope_type") != "yarn" or rope.flag("truncate", True):
        return
    base, context = rope.real("rope_theta"), rope.count("original_max_position_embeddings")
    first, last = (
        min(max(head_dim / 2 * math.log(context / (turns * math.tau), base), 0), head_dim - 1)
        for turns in (YARN_BETA_FAST, YARN_BETA_SLOW)
    )
    rounded, pairs = (math.floor(first), math.ceil(last)), np.arange(head_dim // 2)
    wanted, applied = (
        np.interp(pairs, ends, (1, 1 / rope.real("factor", 1))) for ends in ((first, last), rounded)
    )
    drift = np.abs(applied - wanted) * frequencies(base, head_dim)
    reporter.warn(
        f"The config asks for YaRN with truncate: false, a ramp from pair {first:.2f} to {last:.2f}. "
        f"llama.cpp rounds that to {rounded[0]} and {rounded[1]} for every file of this family, so "
        f"{np.count_nonzero(drift)} of a head's {len(pairs)} pairs turn at another rate: "
        f"by up to {1000 * drift.max():.2g} radians over 1,000 tokens."
    )


def _describe_windows(config: Config) -> dict[str, Value]:
    sliding, context = sliding_layers(config, _PERIOD), scaled_context(config)
    if not any(sliding):  # llama.cpp aborts without a sliding layer, so some slide over the whole context
        return {"attention.sliding_window": u32(context)}
    window = u32(config.count("sliding_window", context))
    return {"attention.sliding_window": window, **describe_period(config, sliding, _PERIOD)}


def describe(config: Config, reporter: Reporter) -> Description:
    for field, fixed in (("swiglu_alpha", _ALPHA), ("swiglu_limit", _LIMIT)):
        if config.real(field, fixed) != fixed:
            raise config.unsupported(f"a {field} other than {fixed:g}")
    if not config.flag("attention_bias", True):
        raise config.unsupported("attention without biases")
    if "rope_parameters" not in config and "rope_scaling" not in config:
        config = replace(config, fields={**config.fields, "rope_parameters": _USUAL_ROPE})
    head_dim = decoder.head_dim_of(config)
    hparams = {
        **describe_rope(config, head_dim, RopeSupport(rounds_ramp=True)).hparams,
        **_describe_windows(config),
        **experts.describe_experts(config),
        "expert_feed_forward_length": u32(config.count("intermediate_size")),
    }
    _warn_of_rounded_ramp(rope_fields(config), head_dim, reporter)
    return decoder.describe_shape(config) | hparams


@step("attn_q attn_k attn_v", "attn_output", residual=True, eager_attention=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v, sinks=m.tensor("attn_sinks")))


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp(max=_LIMIT), up.clamp(-_LIMIT, _LIMIT)
    return gate * (_ALPHA * gate).sigmoid() * (up + 1)


@step("ffn_gate_inp", *experts.SHARED_INPUTS)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("post_attention_norm", x)
    return x + experts.mix(m, normed, *experts.route(m, normed), _clamped_swiglu)


GPT_OSS = Family(
    title="gpt-oss",
    limits="MXFP4 experts are kept exactly. See [YaRN in gpt-oss](#yarn-in-gpt-oss)",
    architecture="gpt-oss",
    model_type="gpt_oss",
    classes=("GptOssForCausalLM", "GptOssModel"),
    weights=WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(attention, feed_forward),
    hparams=GptOssHparams,
    config_keys="swiglu_alpha swiglu_limit experts_per_token initial_context_length",
    config_defaults={
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
)
