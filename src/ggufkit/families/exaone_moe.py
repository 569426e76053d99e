"""EXAONE-MoE, or K-EXAONE. As in EXAONE 4, only the sliding layers have rotary positions."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families import exaone
from ggufkit.families.config.windows import describe_period
from ggufkit.families.layers import decoder, prediction, shared_experts
from ggufkit.families.layers.decoder import MLP
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import first_of, only
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_PERIOD = 4
_BIAS = first_of(f"{MLP}.e_score_correction_bias", f"{MLP}.gate.e_score_correction_bias")

WEIGHTS = {
    **decoder.UNTIED_ENDS,
    **decoder.ROPE_FREQS,
    **decoder.NORMS,
    **decoder.ATTENTION,
    **decoder.QK_NORM,
    **shared_experts.WEIGHTS,
    **only(lambda layer: not layer.is_dense, shared_experts.selection_bias(_BIAS)),
    **prediction.UNUSED,
}


class ExaoneMoeHparams(shared_experts.RoutedHparams):
    default_period = _PERIOD
    caches_unused_layers = True

    @property
    def is_dense(self) -> bool:
        return super().is_dense or prediction.is_prediction(self)


def describe(config: Config, reporter: Reporter) -> Description:
    if "swiglu_limits" in config and config.fields["swiglu_limits"] != [0] * config.count(
        "num_hidden_layers"
    ):
        raise config.unsupported("a clamped SwiGLU (swiglu_limits)")
    sliding = exaone.rotating_layers(config)
    period, window = describe_period(config, sliding, _PERIOD), config.count("sliding_window")
    windows = [window * slides for slides in sliding]
    if config.whole_numbers("sliding_windows", windows) != windows:
        raise config.unsupported("sliding_windows of several sizes")
    shared = config.count("num_shared_experts")
    return decoder.describe_decoder(config, reporter) | {
        **shared_experts.describe(config.with_fields(n_shared_experts=shared)),
        "expert_shared_feed_forward_length": u32(shared * config.count("moe_intermediate_size")),
        "attention.sliding_window": u32(window),
        **period,
    }


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k)
    if m.hparams.is_sliding:
        q, k = m.rope("neox", q, k, freq_factors="rope_freqs")
    return x + m.linear("attn_output", m.attend(q, k, v))


EXAONE_MOE = Family(
    title="EXAONE-MoE (K-EXAONE)",
    limits="Needs sliding layers of one window, and full ones. The prediction layer is left out. "
    "Ollama 0.24 cannot load it",
    architecture="exaone-moe",
    model_type="exaone_moe",
    classes=("ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM", "ExaoneMoeModel"),
    weights=WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(*prediction.own_layers(attention, *shared_experts.feed_forward_steps())),
    hparams=ExaoneMoeHparams,
    old_fields={"first_last_k_dense_replace": "first_k_dense_replace"},
    config_keys="""is_moe_layer mlp_layer_types mtp_layer_types mtp_sliding_windows n_group topk_group
        scoring_func sliding_window_pattern sliding_windows swiglu_limits""",
    config_defaults={
        **exaone.EXAONE4.config_defaults,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1024,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
)
