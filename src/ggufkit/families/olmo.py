"""OLMo 2, and OLMo 3, which adds sliding layers and scales the rope of the others only."""

from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, Rope
from ggufkit.families.config.rope import PLAIN_ROPE, has_one_rope, rope_fields, widest_rope
from ggufkit.families.config.windows import SLIDING, describe_period, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.llama import LLAMA
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Norm
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# Each of these norms takes all the heads together.
QK_NORM = {
    "blk.{n}.attn_q_norm.weight": Norm(f"{decoder.SELF_ATTN}.q_norm.weight", "q_dim"),
    "blk.{n}.attn_k_norm.weight": Norm(f"{decoder.SELF_ATTN}.k_norm.weight", "kv_dim"),
}


class OlmoHparams(Hparams):
    default_period = 4

    @property
    def is_sliding(self) -> bool:
        return self.count("attention.sliding_window", 0) > 0 and super().is_sliding

    @property
    def rope(self) -> Rope:
        rope = replace(super().rope, base=self.real("rope.freq_base", 10000.0))
        return replace(rope, scaling="none", attention_factor=1.0) if self.is_sliding else rope


def describe_olmo2(config: Config, reporter: Reporter) -> Description:
    decoder.require_heads_to_fill_hidden_size(config)
    return decoder.describe_decoder(config, reporter, PLAIN_ROPE)


def describe_olmo3(config: Config, reporter: Reporter) -> Description:
    full, sliding = widest_rope(config), sliding_layers(config, OlmoHparams.default_period)
    description = describe_olmo2(config.with_fields(rope_parameters=full.fields), reporter)
    if not any(sliding):
        return description
    local = rope_fields(config.with_fields(rope_local_base_freq=full.real("rope_theta")), SLIDING)
    if (local.text("rope_type"), local.real("rope_theta")) != ("default", full.real("rope_theta")):
        raise config.unsupported("sliding layers with rope scaling, or with a rope_theta of their own")
    if has_one_rope(config) and full.text("rope_type") != "default":
        reporter.note("As in the published OLMo 3, rope_parameters scale only the full-attention layers.")
    period = describe_period(config, sliding, OlmoHparams.default_period)
    return description | {"attention.sliding_window": u32(config.count("sliding_window"))} | period


@step("attn_q attn_k attn_v", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k = (m.heads(m.rms_norm(f"{name}_norm", m.linear(name, x))) for name in ("attn_q", "attn_k"))
    q, k = m.rope("neox", q, k)
    attended = m.attend(q, k, m.heads(m.linear("attn_v", x)))
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", attended))


OLMO2 = Family(
    title="OLMo 2, OLMo 3",
    architecture="olmo2",
    model_type="olmo2",
    classes=("Olmo2ForCausalLM", "Olmo2Model"),
    weights=decoder.UNTIED_ENDS | decoder.ATTENTION | QK_NORM | decoder.FEED_FORWARD | decoder.POST_NORMS,
    describe=describe_olmo2,
    graph=decoder.decoder_graph(attention, decoder.post_norm_feed_forward),
    hparams=OlmoHparams,
    config_defaults={**LLAMA.config_defaults, "rms_norm_eps": 1e-5},
)
OLMO3 = OLMO2.variant(
    model_type="olmo3",
    classes=("Olmo3ForCausalLM", "Olmo3Model"),
    describe=describe_olmo3,
    config_defaults={"sliding_window": 4096, "rope_theta": 500000.0},
)
