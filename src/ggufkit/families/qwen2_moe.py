"""Qwen1.5-MoE and Qwen2-MoE."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families import qwen
from ggufkit.families.config.rope import PLAIN_ROPE
from ggufkit.families.config.windows import sliding_layers
from ggufkit.families.layers import decoder, experts, gated_expert
from ggufkit.families.spec import Description
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config


def describe(config: Config, reporter: Reporter) -> Description:
    if config.flag("norm_topk_prob", False):
        raise config.unsupported("expert shares that are normalised (norm_topk_prob)")
    qwen.require_experts_in_every_layer(config)
    decoder.require_heads_to_fill_hidden_size(config)
    slides = config.flag("use_sliding_window", False) and any(sliding_layers(config, period=2))
    description = decoder.ignoring_window(
        decoder.describe_decoder(config, reporter, PLAIN_ROPE), config, slides
    )
    return description | gated_expert.describe(config)


@step(*gated_expert.SHARED_INPUTS)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    """The chosen experts' shares do not sum to one."""
    normed = m.rms_norm("ffn_norm", x)
    shares, chosen = m.linear("ffn_gate_inp", normed).softmax(-1).topk(m.hparams.experts_used)
    routed = experts.mix(m, normed, chosen, shares, lambda gate, up: m.silu(gate) * up)
    return x + routed + gated_expert.output(m, normed)


QWEN2_MOE = qwen.QWEN2.variant(
    title="Qwen1.5-MoE, Qwen2-MoE",
    limits="No SWA. Needs experts in every layer, and no `norm_topk_prob`",
    architecture="qwen2moe",
    model_type="qwen2_moe",
    classes=("Qwen2MoeForCausalLM", "Qwen2MoeModel"),
    weights={
        **decoder.UNTIED_ENDS,
        **decoder.NORMS,
        **decoder.ATTENTION,
        **qwen.QKV_BIAS,
        **qwen.EXPERTS,
        **gated_expert.WEIGHTS,
    },
    describe=describe,
    graph=decoder.decoder_graph(qwen.qwen2_attention, feed_forward),
    hparams=gated_expert.GatedExpertHparams,
    config_keys=f"{qwen.QWEN3_MOE.config_keys} qkv_bias",
    config_defaults={
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
    },
)
