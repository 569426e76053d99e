"""GLM-4.5, 4.5-Air, 4.6 and 4.7, and Solar Open, which has their design."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families import glm
from ggufkit.families.config.rope import RopeSupport
from ggufkit.families.layers import decoder, prediction, shared_experts
from ggufkit.families.layers.decoder import LAYER, MLP
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Norm, biases, only, optional
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_SOLAR_DEFAULTS = {
    "head_dim": 128,
    "partial_rotary_factor": 1.0,
    "rope_theta": 1e6,
    "first_k_dense_replace": 0,
}
_BIAS = shared_experts.selection_bias(f"{MLP}.gate.e_score_correction_bias", optional=False)

WEIGHTS = {
    **decoder.ENDS,
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.input_layernorm.weight"),
    "blk.{n}.post_attention_norm.weight": Norm(f"{LAYER}.post_attention_layernorm.weight"),
    **decoder.ATTENTION,
    **biases(decoder.QKV, optional=True),
    **optional(decoder.QK_NORM),
    **shared_experts.WEIGHTS,
    **only(lambda layer: not layer.is_dense, _BIAS),
    **prediction.UNUSED,
}


def _with_solars_defaults(config: Config) -> Config:
    return config.with_defaults(_SOLAR_DEFAULTS) if config.text("model_type", "") == "solar_open" else config


def describe(config: Config, reporter: Reporter) -> Description:
    if not config.real("n_shared_experts", 0):
        raise config.unsupported("no shared expert")
    description = decoder.describe_decoder(config, reporter, RopeSupport(partial=True))
    return description | shared_experts.describe(config)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    if m.has("attn_q_norm"):
        q, k = m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k)
    q, k = m.rope("neox", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


GLM4_MOE = Family(
    title="GLM-4.5, 4.6 and 4.7, Solar Open",
    limits="The prediction layer is left out",
    architecture="glm4moe",
    model_type="glm4_moe",
    other_model_types=("solar_open",),
    classes=("Glm4MoeForCausalLM", "Glm4MoeModel", "SolarOpenForCausalLM", "SolarOpenModel"),
    weights=WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(
        *prediction.own_layers(attention, *shared_experts.feed_forward_steps("post_attention_norm"))
    ),
    hparams=shared_experts.RoutedHparams,
    aborts_with_lora=(*glm.SUMMED_IN_F32, "blk.{n}.ffn_down_shexp.weight"),
    respell=_with_solars_defaults,
    config_keys="n_group topk_group num_mtp_layers routed_scaling_factor use_qk_norm",
    config_defaults={
        "intermediate_size": 10944,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
    },
)
