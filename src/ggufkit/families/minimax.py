"""MiniMax-M2 and its later versions. Queries and keys are normalised over all heads together."""

from gguf import ExpertGatingFuncType as Gating

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.config.rope import RopeSupport
from ggufkit.families.layers import decoder, experts, shared_experts
from ggufkit.families.layers.decoder import LAYER, MLP, SELF_ATTN
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Norm, first_of
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_BLOCKS = f"{LAYER}.block_sparse_moe", MLP  # as published, and in transformers 5
_BIAS = first_of(*(f"{block}.e_score_correction_bias" for block in _BLOCKS))

WEIGHTS = {
    **decoder.UNTIED_ENDS,
    **decoder.NORMS,
    **decoder.ATTENTION,
    "blk.{n}.attn_q_norm.weight": Norm(f"{SELF_ATTN}.q_norm.weight", "q_dim"),
    "blk.{n}.attn_k_norm.weight": Norm(f"{SELF_ATTN}.k_norm.weight", "kv_dim"),
    **experts.router_weight(*(f"{block}.gate.weight" for block in _BLOCKS)),
    **shared_experts.selection_bias(_BIAS, optional=False),
    **experts.expert_weights(*(f"{block}.experts" for block in _BLOCKS)),
}


class MinimaxHparams(shared_experts.RoutedHparams):
    normalises_shares = True


def describe(config: Config, reporter: Reporter) -> Description:
    if set(config.whole_numbers("attn_type_list", [])) - {1}:
        raise config.unsupported("layers without full attention (attn_type_list)")
    if (scoring := config.text("scoring_func", "sigmoid")) != "sigmoid":
        raise config.unsupported(f"the scoring_func {scoring!r}")
    if "rotary_dim" in config:
        share = config.count("rotary_dim") / decoder.head_dim_of(config)
        config = config.with_defaults({"partial_rotary_factor": share})
    return decoder.describe_decoder(config, reporter, RopeSupport(partial=True)) | {
        **experts.describe_experts(config),
        "expert_feed_forward_length": u32(config.count("intermediate_size")),
        "expert_gating_func": u32(Gating.SIGMOID),
    }


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rms_norm("attn_q_norm", q.flatten(2)), m.rms_norm("attn_k_norm", k.flatten(2))
    q, k = m.rope("neox", m.heads(q), m.heads(k))
    return x + m.linear("attn_output", m.attend(q, k, v))


MINIMAX_M2 = Family(
    title="MiniMax-M2",
    architecture="minimax-m2",
    model_type="minimax_m2",
    classes=("MiniMaxM2ForCausalLM", "MiniMaxM2Model"),
    weights=WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(attention, *shared_experts.feed_forward_steps()),
    hparams=MinimaxHparams,
    config_keys="""attn_type_list layernorm_full_attention_beta layernorm_linear_attention_beta
        layernorm_mlp_beta mlp_intermediate_size mtp_transformer_layers num_mtp_modules qk_norm_type
        rotary_dim scoring_func shared_intermediate_size shared_moe_mode use_mtp use_qk_norm
        use_routing_bias""",
    config_defaults={
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
)
