"""Qwen3.5 and 3.6, dense and with experts. Most layers use linear attention, and every few a full one."""

from ggufkit.engine.graph import Graph, Ops, Step, Tensor, step
from ggufkit.engine.hparams import LayerCache
from ggufkit.families.config.rope import RopeSupport
from ggufkit.families.config.windows import FULL
from ggufkit.families.layers import decoder, experts, gated_expert, linear_attention, mrope, prediction
from ggufkit.families.layers.decoder import LAYER, MLP, SELF_ATTN
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, Norm, only
from ggufkit.format.metadata import Value, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_INTERVAL = 4


class HybridHparams(linear_attention.LinearHparams, experts.FusableHparams, gated_expert.GatedExpertHparams):
    @property
    def is_prediction(self) -> bool:
        """llama.cpp's converter appends the multi-token prediction layers, which only drafting runs."""
        return prediction.is_prediction(self)

    @property
    def is_linear(self) -> bool:
        interval = self.count("full_attention_interval", 0) or _INTERVAL
        return not self.is_prediction and (self.layer + 1) % interval != 0

    @property
    def cache(self) -> LayerCache:
        return self.recurrent_cache if self.is_linear else super().cache


class MultimodalHparams(HybridHparams, mrope.MropeHparams):
    """A draft needs no M-RoPE: its spans are text, whose three positions are equal."""


FULL_ATTENTION = {
    **decoder.ATTENTION,
    "blk.{n}.attn_q.weight": Attention(f"{SELF_ATTN}.q_proj.weight", "hidden_size 2*q_dim"),
    **decoder.norms_plus_one(decoder.QK_NORM),
}
NORMS = {
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.input_layernorm.weight"),
    "blk.{n}.post_attention_norm.weight": Norm(f"{LAYER}.post_attention_layernorm.weight"),
}
BODY = {
    **decoder.norms_plus_one(decoder.ENDS | NORMS),
    **only(lambda hparams: hparams.is_linear, linear_attention.WEIGHTS),
    **only(lambda hparams: not hparams.is_linear, FULL_ATTENTION),
    **only(lambda hparams: hparams.is_prediction, decoder.norms_plus_one(prediction.WEIGHTS)),
}
EXPERTS = {
    **experts.router_weight(f"{MLP}.gate.weight"),
    **experts.fusable_expert_weights(f"{MLP}.experts"),
    **gated_expert.WEIGHTS,
}


def _full_attention_interval(config: Config) -> int:
    layers, kinds = config.count("num_hidden_layers"), config.texts("layer_types")
    interval = config.count("full_attention_interval", _INTERVAL)
    if kinds:
        interval = [*kinds, FULL].index(FULL) + 1
        if kinds != ["linear_attention" if (n + 1) % interval else FULL for n in range(layers)]:
            raise config.unsupported("layer_types in which full attention does not come at a fixed interval")
    if not 1 < interval <= layers:  # llama.cpp aborts
        raise config.unsupported("layers that are all linear or all full attention")
    return interval


def describe_hybrid(config: Config) -> dict[str, Value]:
    if config.flag("attention_bias", False):
        raise config.unsupported("biases in attention")
    decoder.require_activation(config, "output_gate_type", decoder.SILU)  # of the linear layers
    interval = _full_attention_interval(config)
    return linear_attention.describe(config) | {"full_attention_interval": u32(interval)}


def describe_dense(config: Config, reporter: Reporter) -> Description:
    description = decoder.describe_decoder(config, reporter, RopeSupport(partial=True))
    description = mrope.with_interleaved_sections(description, config, [11, 11, 10], reporter)
    return description | describe_hybrid(config)


def describe_mixture(config: Config, reporter: Reporter) -> Description:
    dense = config.with_fields(intermediate_size=config.count("shared_expert_intermediate_size"))
    return describe_dense(dense, reporter) | gated_expert.describe(config)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def gated_attention(m: Ops, x: Tensor) -> Tensor:
    """Each query head is followed by a gate for that head's output."""
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, gate = q[:, :, 0::2], q[:, :, 1::2]
    q, k = m.rope("neox", m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k))
    return x + m.linear("attn_output", m.attend(q, k, v) * gate.sigmoid().flatten(2))


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def dense_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + decoder.glu(m, m.silu, m.rms_norm("post_attention_norm", x))


@step(*gated_expert.SHARED_INPUTS)
def mixture_feed_forward(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("post_attention_norm", x)
    return x + experts.swiglu_experts(m, normed) + gated_expert.output(m, normed)


def _graph(feed_forward: Step) -> Graph:
    return decoder.decoder_graph(
        linear_attention.gated_delta_net.only(lambda layer: layer.is_linear),
        gated_attention.only(lambda layer: not layer.is_linear and not layer.is_prediction),
        feed_forward.only(lambda layer: not layer.is_prediction),
    )


def _with_draft(family: Family, feed_forward: Step) -> Family:
    weights, graph = (
        prediction.draft_table(family.weights),
        prediction.draft_graph(gated_attention, feed_forward),
    )
    return family.variant(
        draft=family.variant(weights=weights, graph=graph, hparams=HybridHparams, draft=None)
    )


QWEN3_5 = Family(
    title="Qwen3.5, Qwen3.6, dense and MoE",
    limits="Needs both linear and full attention layers, in a regular pattern. "
    "The prediction layer becomes a [draft](drafts.md)",
    architecture="qwen35",
    model_type="qwen3_5_text",
    other_model_types=("qwen3_5",),
    classes=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration", "Qwen3_5TextModel", "Qwen3_5Model"),
    weights=BODY | decoder.FEED_FORWARD,
    describe=describe_dense,
    graph=_graph(dense_feed_forward),
    hparams=MultimodalHparams,
    config_keys="""
        full_attention_interval attn_output_gate output_gate_type mlp_only_layers mtp_use_dedicated_embeddings
        language_model_only mrope_section
    """,
    config_defaults={
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
)
QWEN3_5_MOE = QWEN3_5.variant(
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    other_model_types=("qwen3_5_moe",),
    classes=tuple(name.replace("Qwen3_5", "Qwen3_5Moe") for name in QWEN3_5.classes),
    weights=BODY | EXPERTS,
    describe=describe_mixture,
    graph=_graph(mixture_feed_forward),
    config_defaults={
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
)
QWEN3_5 = _with_draft(QWEN3_5, dense_feed_forward)
QWEN3_5_MOE = _with_draft(QWEN3_5_MOE, mixture_feed_forward)
