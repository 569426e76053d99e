"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with fused projections and without M-RoPE."""

from ggufkit.families import qwen, qwen3_5
from ggufkit.families.config.rope import RopeSupport
from ggufkit.families.layers import decoder, gated_expert, linear_attention
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import only
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config


def describe(config: Config, reporter: Reporter) -> Description:
    qwen.require_normalised_shares(config)
    qwen.require_experts_in_every_layer(config)
    description = decoder.describe_decoder(config, reporter, RopeSupport(partial=True))
    return description | qwen3_5.describe_hybrid(config) | gated_expert.describe(config)


QWEN3_NEXT = Family(
    title="Qwen3-Next, Qwen3-Coder-Next",
    limits="Needs both linear and full attention layers, in a regular pattern. "
    "The prediction layer is left out",
    architecture="qwen3next",
    model_type="qwen3_next",
    classes=("Qwen3NextForCausalLM", "Qwen3NextModel"),
    weights={
        **decoder.norms_plus_one(decoder.ENDS | qwen3_5.NORMS),
        **only(lambda layer: layer.is_linear, linear_attention.GROUPED_WEIGHTS),
        **only(lambda layer: not layer.is_linear, qwen3_5.FULL_ATTENTION),
        **qwen3_5.EXPERTS,
    },
    describe=describe,
    graph=decoder.decoder_graph(
        linear_attention.grouped_delta_net.only(lambda layer: layer.is_linear),
        qwen3_5.gated_attention.only(lambda layer: not layer.is_linear),
        qwen3_5.mixture_feed_forward,
    ),
    hparams=qwen3_5.HybridHparams,
    recognises=lambda model: "blk.0.ssm_in.weight" not in model.tensors,  # older files do not split it
    config_keys="full_attention_interval decoder_sparse_step mlp_only_layers use_sliding_window",
    config_defaults={
        **qwen3_5.QWEN3_5_MOE.config_defaults,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
)
