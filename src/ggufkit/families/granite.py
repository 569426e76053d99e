"""Granite 3 and 4: a Llama with four multipliers, and in some models experts, Mamba-2 layers or no rope."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families import llama
from ggufkit.families.layers import decoder, experts, mamba, shared_experts
from ggufkit.families.layers.decoder import LAYER, MLP
from ggufkit.families.spec import Assembly, Description, Family, Stored
from ggufkit.families.table import FeedForward, Table, biases, first_of, only
from ggufkit.format import model
from ggufkit.format.metadata import boolean, f32, u32
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_MOE, _SHARED = f"{LAYER}.block_sparse_moe", f"{LAYER}.shared_mlp"
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning for Granite
_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class GraniteHparams(mamba.MambaHparams, shared_experts.RoutedHparams, llama.LlamaHparams):
    @property
    def residual_scale(self) -> float:  # type: ignore[override]
        return self.real("residual_scale", 0.0) or 1.0

    @property
    def has_rope(self) -> bool:
        return self.model.metadata.scalar(self.key(_HAS_ROPE), bool, True)


def _gate_or_up(name: str, half: int) -> Assembly:
    """Granite 3's own matrix, or a half of the shared MLP's first."""

    def assemble(stored: Stored, hparams: GraniteHparams) -> model.Tensor:
        if not hparams.experts and f"{_SHARED}.input_linear.weight" not in stored:
            return stored.take(f"{MLP}.{name}.weight")
        whole = stored.take(f"{_SHARED}.input_linear.weight")
        middle = whole.row_count // 2
        return whole.rows(middle, whole.row_count) if half else whole.rows(0, middle)

    return assemble


def _mlp_weights(size: str, suffix: str = "") -> Table:
    down = first_of(f"{_SHARED}.output_linear.weight", f"{MLP}.down_proj.weight")
    return {
        f"blk.{{n}}.ffn_gate{suffix}.weight": FeedForward(_gate_or_up("gate_proj", 0), f"hidden_size {size}"),
        f"blk.{{n}}.ffn_up{suffix}.weight": FeedForward(_gate_or_up("up_proj", 1), f"hidden_size {size}"),
        f"blk.{{n}}.ffn_down{suffix}.weight": FeedForward(down, f"{size} hidden_size"),
    }


DENSE = _mlp_weights("intermediate_size") | biases(decoder.FEED_FORWARD, optional=True)
EXPERTS = {
    **experts.router_weight(f"{_MOE}.router.weight"),
    **experts.expert_weights(f"{_MOE}.experts"),
    **only(lambda layer: layer.shexp_size, _mlp_weights("shexp_size", "_shexp")),
}
WEIGHTS = {
    **decoder.ENDS | decoder.ROPE_FREQS | decoder.NORMS,
    **mamba.weights(f"{LAYER}.mamba"),
    **only(lambda layer: not layer.is_mamba, llama.ATTENTION | biases(llama.ATTENTION, optional=True)),
    **only(lambda layer: not layer.experts, DENSE),
    **only(lambda layer: layer.experts, EXPERTS),
}


def describe(config: Config, reporter: Reporter, has_rope: bool = True) -> Description:
    decoder.require_activation(config, "hidden_act", decoder.SILU)
    description = decoder.describe_decoder(config, reporter) if has_rope else decoder.describe_shape(config)
    for key, field in _SCALES.items():
        if not (scale := config.real(field, 1.0)):  # llama.cpp takes 0 for none
            raise config.unsupported(f"0 as the {field}")
        description |= {key: f32(scale)}
    if config.real("num_local_experts", 0):
        description |= experts.describe_experts(config)
        if config.real("shared_intermediate_size", 0):
            description |= {
                "expert_shared_feed_forward_length": u32(config.count("shared_intermediate_size"))
            }
    return description | {_HAS_ROPE: boolean(has_rope)}


def _only_attends(config: Config) -> bool:
    return set(mamba.layer_kinds(config, "layer_types")) == {mamba.ATTENTION}


def describe_granite4(config: Config, reporter: Reporter) -> Description:
    """Without experts, the shared MLP is the only one."""
    if not config.real("num_local_experts", 0):
        config = config.with_fields(intermediate_size=config.count("shared_intermediate_size"))
    description = describe(config, reporter, config.text("position_embedding_type", "") == "rope")
    layers = config.count("num_hidden_layers")
    if len(kinds := mamba.layer_kinds(config, "layer_types") or [mamba.MAMBA] * layers) != layers:
        raise GgufkitError(f"{config.path} lists {len(kinds)} layer_types for {layers} layers.")
    if other := set(kinds) - {mamba.MAMBA, mamba.ATTENTION}:
        raise config.unsupported(f"layers of the type {min(other)!r}")
    if _only_attends(config):
        return description
    if config.real("mamba_expand", 2) != 2:  # llama.cpp aborts
        raise config.unsupported("a mamba_expand other than 2")
    return mamba.describe(config, description, kinds, 2 * config.count("hidden_size"))


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return decoder.embed.forward(m, ids) * (m.hparams.real("embedding_scale", 0.0) or 1.0)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    if GraniteHparams(m.hparams.model).has_rope:
        q, k = m.rope("interleaved", q, k, freq_factors="rope_freqs")
    return m.add_residual(x, m.linear("attn_output", m.attend(q, k, v)))


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return m.add_residual(x, decoder.glu(m, m.silu, m.rms_norm("ffn_norm", x)))


@step(*shared_experts.SHARED_INPUTS)
def mixture(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("ffn_norm", x)
    x = m.add_residual(x, experts.swiglu_experts(m, normed))
    return m.add_residual(x, decoder.glu(m, m.silu, normed, "_shexp")) if m.has("ffn_up_shexp") else x


@step("output")
def head(m: Ops, x: Tensor) -> Tensor:
    output = decoder.head.forward(m, x)
    is_pooled = m.hparams.model.purpose in model.POOLED
    return output if is_pooled else output / (m.hparams.real("logit_scale", 0.0) or 1.0)


GRANITE = Family(
    title="Granite 3 and 4, dense, MoE and hybrid",
    limits="See [Mamba-2 hybrids and Granite](#mamba-2-hybrids-and-granite)",
    tested_on="granite-4.0-350m and granite-3.1-1b-a400m-instruct, neither of them a hybrid",
    architecture="granite",
    model_type="granite",
    classes=("GraniteForCausalLM", "GraniteModel"),
    weights=WEIGHTS,
    describe=describe,
    graph=decoder.decoder_graph(
        mamba.mixer.only(lambda layer: layer.is_mamba),
        attention.only(lambda layer: not layer.is_mamba),
        feed_forward.only(lambda layer: not layer.experts),
        mixture.only(lambda layer: layer.experts),
        embed=embed,
        head=head,
    ),
    hparams=GraniteHparams,
    config_keys=" ".join(_SCALES.values())
    + """ init_method mamba_chunk_size mamba_d_head mamba_expand mamba_proj_bias normalization_function
    position_embedding_type shared_intermediate_size time_step_limit time_step_max time_step_min""",
    config_defaults=llama.LLAMA.config_defaults,
)
GRANITE_MOE = GRANITE.variant(
    architecture="granitemoe",
    model_type="granitemoe",
    other_model_types=("granitemoeshared",),
    classes=(
        "GraniteMoeForCausalLM",
        "GraniteMoeModel",
        "GraniteMoeSharedForCausalLM",
        "GraniteMoeSharedModel",
    ),
    config_defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
)
GRANITE_HYBRID = GRANITE_MOE.variant(
    architecture="granitehybrid",
    model_type="granitemoehybrid",
    other_model_types=(),
    classes=("GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"),
    describe=describe_granite4,
    config_defaults={
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    },
)
# That class also holds models without a Mamba layer, which llama.cpp runs under the older architectures.
GRANITE4_DENSE = GRANITE_HYBRID.variant(
    architecture="granite",
    when=lambda config: _only_attends(config) and not config.real("num_local_experts", 8),
)
GRANITE4_MOE = GRANITE_HYBRID.variant(
    architecture="granitemoe",
    when=lambda config: _only_attends(config) and bool(config.real("num_local_experts", 8)),
)
