"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from gguf import PoolingType

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.config.rope import PLAIN_ROPE
from ggufkit.families.config.windows import sliding_layers
from ggufkit.families.layers import classifier, decoder, experts
from ggufkit.families.layers.decoder import MLP
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import biases
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

QKV_BIAS = biases(decoder.QKV, optional=True)
EXPERTS = experts.router_weight(f"{MLP}.gate.weight") | experts.expert_weights(f"{MLP}.experts")


def describe_qwen(config: Config, reporter: Reporter) -> Description:
    if "layer_types" in config:
        slides = any(sliding_layers(config, period=0))
    else:  # so many layers come before the first that slides
        slides = config.real("max_window_layers", 28) < config.count("num_hidden_layers")
    return _describe(config, reporter, slides)


def _describe(config: Config, reporter: Reporter, slides: bool) -> Description:
    description = decoder.describe_decoder(config, reporter, PLAIN_ROPE)
    return decoder.ignoring_window(description, config, slides and config.flag("use_sliding_window", False))


def describe_qwen2(config: Config, reporter: Reporter) -> Description:
    decoder.require_heads_to_fill_hidden_size(config)
    return describe_qwen(config, reporter)


def require_experts_in_every_layer(config: Config) -> None:
    if config.fields.get("mlp_only_layers") or config.count("decoder_sparse_step", 1) != 1:
        raise config.unsupported("layers without experts")


def require_normalised_shares(config: Config) -> None:
    if not config.flag("norm_topk_prob", False):
        raise config.unsupported("expert shares that are not normalised (norm_topk_prob)")


def describe_qwen3_moe(config: Config, reporter: Reporter) -> Description:
    require_normalised_shares(config)
    require_experts_in_every_layer(config)
    return _describe(config, reporter, slides=True) | experts.describe_experts(config)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def qwen2_attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def qwen3_attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k))
    return x + m.linear("attn_output", m.attend(q, k, v))


@step("output")
def qwen3_head(m: Ops, x: Tensor) -> Tensor:
    if not classifier.ranks(m):
        return decoder.head.forward(m, x)
    return classifier.first_log_odds(classifier.project(m, "cls.output", m.pool(x, PoolingType.LAST)))


QWEN2 = Family(
    title="Qwen2, Qwen2.5, Qwen3",
    limits="No SWA",
    architecture="qwen2",
    model_type="qwen2",
    classes=("Qwen2ForCausalLM", "Qwen2Model"),
    weights=decoder.DECODER | QKV_BIAS,
    describe=describe_qwen2,
    graph=decoder.decoder_graph(qwen2_attention, decoder.gated_feed_forward),
    config_defaults={"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    config_keys="max_window_layers use_sliding_window use_mrope",
)
QWEN3 = QWEN2.variant(
    architecture="qwen3",
    model_type="qwen3",
    classes=("Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"),
    weights=decoder.DECODER | decoder.QK_NORM | QKV_BIAS | classifier.OUTPUT,
    describe=describe_qwen,
    graph=decoder.decoder_graph(qwen3_attention, decoder.gated_feed_forward, head=qwen3_head),
    hparams=classifier.ClassifierHparams,
    classifier={classifier.SCORE: "score.weight"},
    config_defaults={"head_dim": 128},
)
QWEN3_MOE = QWEN2.variant(
    title="Qwen3-MoE",
    limits="Needs experts in every layer, and `norm_topk_prob`",
    architecture="qwen3moe",
    model_type="qwen3_moe",
    classes=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    weights=decoder.ENDS | decoder.NORMS | decoder.ATTENTION | decoder.QK_NORM | EXPERTS,
    describe=describe_qwen3_moe,
    graph=decoder.decoder_graph(qwen3_attention, experts.feed_forward),
    config_defaults={
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    },
    config_keys=f"{QWEN2.config_keys} decoder_sparse_step mlp_only_layers norm_topk_prob",
)
