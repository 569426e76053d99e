"""Ministral and Ministral 3.

Mistral3ForConditionalGeneration is known by its text model: this Ministral 3, or a plain Mistral.
"""

from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, Rope, yarn_mscale
from ggufkit.families import llama
from ggufkit.families.config.ollama import MSCALE, MSCALE_ALL_DIM
from ggufkit.families.config.rope import LLAMA_ROPE, ORIGINAL_CONTEXT, rope_fields, yarn_attention_factor
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Description
from ggufkit.format.metadata import Value, f32, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral3Hparams(Hparams):
    @property
    def rope(self) -> Rope:
        rope = super().rope
        if rope.scaling != "yarn":
            return rope
        damping = yarn_mscale(rope.factor ** self.real("rope.scaling.yarn_log_multiplier", 0.0))
        return replace(
            rope,
            attention_factor=rope.attention_factor / damping,
            beta_fast=self.real("rope.scaling.yarn_beta_fast", rope.beta_fast),
            beta_slow=self.real("rope.scaling.yarn_beta_slow", rope.beta_slow),
        )


def describe_ministral3(config: Config, reporter: Reporter) -> Description:
    if "rope_parameters" not in config and "rope_scaling" not in config:
        config = replace(config, fields={**config.fields, "rope_parameters": _USUAL_ROPE})
    description = decoder.describe_decoder(config, reporter, replace(LLAMA_ROPE, yarn_keys=True))
    rope = rope_fields(config)
    return decoder.ignoring_window(description, config) | {
        "attention.temperature_scale": f32(rope.real("llama_4_scaling_beta", 0.0)),
        ORIGINAL_CONTEXT: u32(rope.count("original_max_position_embeddings")),
        **_for_ollama(description, rope),
    }


def _for_ollama(description: Description, rope: Config) -> dict[str, Value]:
    """Its own engine has other names for these, and without them runs other values."""
    hparams = {"rope.scaling_beta": f32(rope.real("llama_4_scaling_beta", 0.0))}
    if rope.text("rope_type") != "yarn":
        return hparams
    for end in ("fast", "slow"):
        hparams[f"rope.scaling.beta_{end}"] = description.hparams[f"rope.scaling.yarn_beta_{end}"]
    # With both keys it applies no attention factor, whatever they hold, and without them YaRN's usual one.
    factor = description.hparams["rope.scaling.factor"].data
    if yarn_attention_factor(rope, factor) < (1 + yarn_mscale(factor)) / 2:
        hparams[MSCALE] = f32(rope.real("mscale", 0.0) or 1.0)
        hparams[MSCALE_ALL_DIM] = f32(rope.real("mscale_all_dim", 0.0) or 1.0)
    return hparams


def _sharpened(m: Ops, q: Tensor) -> Tensor:
    """Queries grow with the logarithm of how many original contexts came before them."""
    growth = (m.tokens.positions.clamp(min=0) // m.hparams.rope.original_context).float().log1p()
    return q * (1 + m.hparams.real("attention.temperature_scale", 0.0) * growth)[..., None, None]


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("interleaved", _sharpened(m, q), k, freq_factors="rope_freqs")
    return x + m.linear("attn_output", m.attend(q, k, v))


MINISTRAL = llama.MISTRAL.variant(model_type="ministral", classes=("MinistralForCausalLM", "MinistralModel"))
MINISTRAL3 = llama.MISTRAL.variant(
    architecture="mistral3",
    model_type="ministral3",
    classes=("Ministral3ForCausalLM", "Ministral3Model"),
    describe=describe_ministral3,
    graph=decoder.decoder_graph(attention, decoder.gated_feed_forward),
    hparams=Mistral3Hparams,
    config_keys="llama_4_scaling_beta",
    config_defaults={
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
)
