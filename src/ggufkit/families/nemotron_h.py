"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is Mamba-2, attention, an MLP or experts."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import LayerCache, count_key
from ggufkit.families.layers import decoder, experts, mamba, prediction, shared_experts
from ggufkit.families.layers.transforms import permute_qk
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import (
    Attention,
    Bias,
    Embedding,
    FeedForward,
    Norm,
    Table,
    biases,
    first_of,
    only,
)
from ggufkit.format.metadata import ValueType, numbers, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_MIXER = "backbone.layers.{n}.mixer"
_KINDS = {"M": mamba.MAMBA, "*": mamba.ATTENTION, "-": "mlp", "E": "moe"}  # in hybrid_override_pattern


class NemotronHparams(mamba.MambaHparams, shared_experts.RoutedHparams):
    intermediate_size = count_key("feed_forward_length", 0)

    @property
    def is_mamba(self) -> bool:
        return super().is_mamba and not self.intermediate_size

    @property
    def attends(self) -> bool:
        return not (self.is_mamba or self.intermediate_size)

    @property
    def cache(self) -> LayerCache:
        return LayerCache() if self.intermediate_size else super().cache

    @property
    def latent_size(self) -> int:
        """Of the routed experts' inputs and outputs."""
        return self.count("moe_latent_size", 0) or self.hidden_size


def _mlp_weights(module: str, size: str, suffix: str = "") -> Table:
    return {
        f"blk.{{n}}.ffn_up{suffix}.weight": FeedForward(f"{module}.up_proj.weight", f"hidden_size {size}"),
        f"blk.{{n}}.ffn_down{suffix}.weight": FeedForward(
            f"{module}.down_proj.weight", f"{size} hidden_size"
        ),
    }


# There is no rope. Queries and keys are permuted as in llama.cpp's converter, so that adapters fit its files.
ATTENTION = {
    "blk.{n}.attn_q.weight": Attention(f"{_MIXER}.q_proj.weight", "hidden_size q_dim", permute_qk),
    "blk.{n}.attn_k.weight": Attention(f"{_MIXER}.k_proj.weight", "hidden_size kv_dim", permute_qk),
    "blk.{n}.attn_v.weight": Attention(f"{_MIXER}.v_proj.weight", "hidden_size kv_dim"),
    "blk.{n}.attn_output.weight": Attention(f"{_MIXER}.o_proj.weight", "q_dim hidden_size"),
}
_EMBEDDING = first_of("backbone.embeddings.weight", "backbone.embedding.weight")
BODY = {
    "token_embd.weight": Embedding(_EMBEDDING, "hidden_size vocab_size"),
    "output_norm.weight": Norm("backbone.norm_f.weight"),
    "output.weight": decoder.ENDS["output.weight"],
    "blk.{n}.attn_norm.weight": Norm("backbone.layers.{n}.norm.weight"),
    **mamba.weights(_MIXER),
    **only(lambda layer: layer.attends, ATTENTION | biases(ATTENTION, optional=True)),
}
MLP = _mlp_weights(_MIXER, "intermediate_size")
LATENT = {
    "blk.{n}.ffn_latent_down.weight": FeedForward(
        f"{_MIXER}.fc1_latent_proj.weight", "hidden_size latent_size"
    ),
    "blk.{n}.ffn_latent_up.weight": FeedForward(
        f"{_MIXER}.fc2_latent_proj.weight", "latent_size hidden_size"
    ),
}
EXPERTS = {
    **experts.router_weight(f"{_MIXER}.gate.weight"),
    "blk.{n}.exp_probs_b.bias": Bias(f"{_MIXER}.gate.e_score_correction_bias", "experts"),
    **only(lambda layer: layer.count("moe_latent_size", 0), LATENT),
    **experts.ungated_expert_weights(f"{_MIXER}.experts", "latent_size"),
    **_mlp_weights(f"{_MIXER}.shared_experts", "shexp_size", "_shexp"),
}


def _layer_kinds(config: Config) -> list[str]:
    listed = mamba.layer_kinds(config, "layers_block_type") or mamba.layer_kinds(config, "layer_types")
    return listed or [_KINDS.get(letter, letter) for letter in config.text("hybrid_override_pattern")]


def describe(config: Config, reporter: Reporter) -> Description:
    decoder.require_activation(config, "mlp_hidden_act", ("relu2",))
    decoder.require_activation(config, "mamba_hidden_act", decoder.SILU)
    if other := set(kinds := _layer_kinds(config)) - set(_KINDS.values()):
        raise config.unsupported(f"layers of the type {min(other)!r}")
    if "moe" in kinds and ("mlp" in kinds or config.flag("mlp_bias", False)):
        raise config.unsupported("experts beside plain MLP layers, or with mlp_bias")
    if "sliding_window" in config:
        raise config.unsupported("a sliding_window")
    size = config.count("moe_intermediate_size" if "moe" in kinds else "intermediate_size")
    config = config.with_fields(
        num_hidden_layers=len(kinds),
        intermediate_size=size,
        head_dim=config.count("head_dim", config.count("attention_head_dim", 128)),
        rms_norm_eps=config.real("layer_norm_epsilon"),
        mamba_n_heads=config.count("mamba_num_heads"),
        mamba_n_groups=config.count("n_groups"),
        mamba_d_conv=config.count("conv_kernel"),
        mamba_d_state=config.count("ssm_state_size"),
        mamba_conv_bias=config.flag("use_conv_bias", False),
        mamba_proj_bias=config.flag("use_bias", False),
    )
    inner_size = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    description = mamba.describe(config, decoder.describe_shape(config), kinds, inner_size)
    description |= {
        "feed_forward_length": numbers(ValueType.INT32, [size * (k in ("mlp", "moe")) for k in kinds])
    }
    if "moe" not in kinds:
        return description
    if "moe_latent_size" in config:
        description |= {"moe_latent_size": u32(config.count("moe_latent_size"))}
    return description | {
        **shared_experts.describe_routing(config),
        "expert_shared_count": u32(1),
        "expert_shared_feed_forward_length": u32(config.count("moe_shared_expert_intermediate_size")),
    }


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    return x + m.linear("attn_output", m.attend(*m.qkv(m.rms_norm("attn_norm", x))))


def _mlp(m: Ops, x: Tensor, suffix: str = "") -> Tensor:
    return m.linear(f"ffn_down{suffix}", m.linear(f"ffn_up{suffix}", x).relu().square())


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + _mlp(m, m.rms_norm("attn_norm", x))


@step(
    "ffn_gate_inp ffn_up_shexp ffn_latent_down",
    "ffn_down_shexp",
    "ffn_up_exps",
    "ffn_down_exps",
    "ffn_latent_up",
)
def mixture(m: Ops, x: Tensor) -> Tensor:
    """The router and the shared expert see the whole hidden state, even where the others see a latent one."""
    normed, is_latent = m.rms_norm("attn_norm", x), m.has("ffn_latent_down")
    x = x + _mlp(m, normed, "_shexp")
    latent = m.linear("ffn_latent_down", normed) if is_latent else normed
    routed = m.mix_experts(latent, *shared_experts.route(m, normed), lambda e, rows: _mlp(e, rows, "_exps"))
    return x + (m.linear("ffn_latent_up", routed) if is_latent else routed)


NEMOTRON_H = Family(
    title="Nemotron-H, Nemotron Nano 2, Nemotron 3",
    limits="See [Mamba-2 hybrids and Granite](#mamba-2-hybrids-and-granite)",
    architecture="nemotron_h",
    model_type="nemotron_h",
    classes=("NemotronHForCausalLM", "NemotronHModel"),
    body_prefix="backbone.",
    weights=BODY | only(lambda layer: layer.intermediate_size, MLP | biases(MLP, optional=True)),
    describe=describe,
    graph=decoder.decoder_graph(
        mamba.mixer.only(lambda layer: layer.is_mamba),
        attention.only(lambda layer: layer.attends),
        feed_forward.only(lambda layer: layer.intermediate_size and not layer.experts),
        mixture.only(lambda layer: layer.intermediate_size and layer.experts),
    ),
    hparams=NemotronHparams,
    recognises=lambda model: not model.hparam(prediction.COUNT_KEY),  # later converters append such a layer
    old_fields={
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    },
    config_keys="""
        attention_head_dim chunk_size expand hybrid_override_pattern keep_mtp_spec_in_bf16 layers_block_type
        mamba_chunk_size mamba_dt_init_floor mamba_dt_max mamba_dt_min mamba_expand mamba_hidden_act
        mamba_num_groups mamba_proj_bias mamba_state_dim mlp_hidden_act moe_intermediate_size moe_latent_size
        moe_shared_expert_intermediate_size moe_shared_expert_overlap mtp_hybrid_override_pattern
        mtp_layers_block_type n_group n_shared_experts norm_eps num_logits_to_keep num_query_groups
        output_router_logits rescale_prenorm_residual residual_in_fp32 routed_scaling_factor sliding_window
        time_step_floor time_step_limit time_step_max time_step_min time_step_rank topk_group use_bias
        use_mamba_kernels
    """,
    config_defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
)
NEMOTRON_H_MOE = NEMOTRON_H.variant(
    architecture="nemotron_h_moe",
    when=lambda config: "moe" in _layer_kinds(config),
    weights=BODY | only(lambda layer: layer.intermediate_size, EXPERTS),
    without_lora=tuple(LATENT),
)
