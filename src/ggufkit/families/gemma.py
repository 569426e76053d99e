"""Gemma 2, and Gemma 3 with or without its vision tower."""

import math
from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams, Rope, real_key
from ggufkit.families.config.context import scaled_context
from ggufkit.families.config.rope import ATTENTION_FACTOR, PLAIN_ROPE, RopeSupport, describe_rope
from ggufkit.families.config.windows import FULL, SLIDING, describe_period, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import LAYER, norms_plus_one
from ggufkit.families.layers.transforms import plus_one
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Norm
from ggufkit.format import model
from ggufkit.format.metadata import Value, f32, u32
from ggufkit.format.views import computed
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import WITH_LLAMA_CPP, Config

# llama.cpp always caps Gemma 2's scores and logits. This cap moves a value of 100 by less than F16 rounding.
_NO_CAP = 1e4
# Our own key. It records by how much Gemma 3's query norms were scaled to give query_pre_attn_scalar.
FOLDED_SCALE = "attention.folded_query_scale"

NORMS = decoder.POST_NORMS | {
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.input_layernorm.weight"),
    "blk.{n}.ffn_norm.weight": Norm(f"{LAYER}.pre_feedforward_layernorm.weight"),
}
# With norms as they are stored. Gemma 2 and 3 store their distance from one.
WEIGHTS = decoder.ENDS | NORMS | decoder.ATTENTION | decoder.FEED_FORWARD


def _scaled_query_norm(norm: model.Tensor, hparams: Hparams) -> model.Tensor:
    norm = plus_one(norm, hparams)
    return replace(computed(norm, lambda values: values * hparams.real(FOLDED_SCALE, 1.0)), unfolded=norm)


class Gemma2Hparams(Hparams):
    default_period, default_window, layers_of_27b = 2, 4096, 46
    logit_softcap = real_key("final_logit_softcapping", 30.0)

    @classmethod
    def score_divisor(cls, layers: int, hidden_size: int, heads: int, head_dim: int) -> int:
        """llama.cpp has no key for query_pre_attn_scalar, and knows the 27B model by its layer count."""
        return hidden_size // heads if layers == cls.layers_of_27b else head_dim

    @property
    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.score_divisor(self.layers, self.hidden_size, self.heads, self.head_dim))


class Gemma3Hparams(Gemma2Hparams):
    default_period, default_window, layers_of_27b = 6, 0, 62
    logit_softcap = real_key("final_logit_softcapping", 0.0)
    has_bidirectional_images = True

    @property
    def rope(self) -> Rope:
        if not self.window:
            return super().rope
        return replace(super().rope, base=self.real("rope.freq_base_swa", 10000.0), scaling="none")


def describe_gemma(config: Config, kind: type[Gemma2Hparams], hparams: dict[str, Value]) -> Description:
    decoder.require_activation(config, "hidden_activation", decoder.TANH_GELU)
    if config.flag("use_bidirectional_attention", False) and "attention.causal" not in hparams:
        raise config.unsupported("bidirectional attention", WITH_LLAMA_CPP)
    layers, heads = config.count("num_hidden_layers"), config.count("num_attention_heads")
    applied = kind.score_divisor(layers, config.count("hidden_size"), heads, decoder.head_dim_of(config))
    if applied != (wanted := config.count("query_pre_attn_scalar")):
        if issubclass(kind, Gemma3Hparams):  # in the weights, because Ollama reads no attention factor
            hparams[FOLDED_SCALE] = f32((applied / wanted) ** 0.5)
        else:  # the rotation's factor multiplies both queries and keys, so it can make up the difference
            given = hparams.get(ATTENTION_FACTOR, f32(1)).data
            hparams[ATTENTION_FACTOR] = f32(given * (applied / wanted) ** 0.25)
    return decoder.describe_shape(config) | hparams


def describe_gemma2(config: Config, reporter: Reporter) -> Description:
    decoder.require_tied_embeddings(config)
    sliding = sliding_layers(config, Gemma2Hparams.default_period)
    ignored = all(sliding)
    if len(set(sliding)) == 2:
        window = config.count("sliding_window")
    else:  # llama.cpp needs layers of both types, so some slide within the whole context
        window = scaled_context(config)
        sliding = [layer % 2 == 0 for layer in range(len(sliding))]
    hparams = {
        **describe_rope(config, decoder.head_dim_of(config), PLAIN_ROPE).hparams,
        **describe_period(config, sliding, Gemma2Hparams.default_period),
        "attention.sliding_window": u32(window),
        "attn_logit_softcapping": f32(config.real("attn_logit_softcapping", _NO_CAP)),
        "final_logit_softcapping": f32(config.real("final_logit_softcapping", _NO_CAP)),
    }
    return decoder.ignoring_window(describe_gemma(config, Gemma2Hparams, hparams), config, ignored)


def describe_gemma3(config: Config, reporter: Reporter) -> Description:
    head_dim = decoder.head_dim_of(config)
    sliding = sliding_layers(config, config.count("sliding_window_pattern", Gemma3Hparams.default_period))
    hparams = dict(describe_rope(config, head_dim, PLAIN_ROPE, SLIDING if all(sliding) else FULL).hparams)
    if any(sliding) and not all(sliding):  # llama.cpp aborts on a window unless there are both types
        if ATTENTION_FACTOR in hparams:
            raise config.unsupported("an attention factor in the full-attention layers alone")
        local = describe_rope(config, head_dim, RopeSupport(kinds=()), SLIDING)
        hparams["rope.freq_base_swa"] = local.hparams["rope.freq_base"]
        hparams["attention.sliding_window"] = u32(config.count("sliding_window"))
        hparams |= describe_period(config, sliding, Gemma3Hparams.default_period)
    # Ollama's name for it. It rotates five layers in six by this, even where none slides.
    hparams["rope.local.freq_base"] = hparams.get("rope.freq_base_swa", hparams["rope.freq_base"])
    if cap := config.real("final_logit_softcapping", 0.0):
        hparams["final_logit_softcapping"] = f32(cap)
    return decoder.ignoring_window(describe_gemma(config, Gemma3Hparams, hparams), config, all(sliding))


def softcap(x: Tensor, cap: float) -> Tensor:
    """Overwrites x, which may be a chunk's logits."""
    return x.div_(cap).tanh_() * cap if cap else x


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.with_spans(m.embed("token_embd", ids) * math.sqrt(m.hparams.hidden_size))


@step("attn_q attn_k attn_v", "attn_output", eager_attention=True)
def gemma2_attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", q, k)
    cap = m.hparams.real("attn_logit_softcapping", 50.0)
    mixed = m.attend(q, k, v, score_mod=lambda scores: softcap(scores, cap))
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", mixed))


def attend_with_norms(m: Ops, x: Tensor, causal: bool) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k))
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", m.attend(q, k, v, causal=causal)))


@step("attn_q attn_k attn_v", "attn_output")
def gemma3_attention(m: Ops, x: Tensor) -> Tensor:
    return attend_with_norms(m, x, causal=True)


@step("ffn_gate ffn_up", "ffn_down")
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + m.rms_norm("post_ffw_norm", decoder.glu(m, m.gelu, m.rms_norm("ffn_norm", x)))


@step("output")
def head(m: Ops, x: Tensor) -> Tensor:
    cap = m.hparams.logit_softcap if m.hparams.model.purpose == "decoder" else 0
    return softcap(decoder.head.forward(m, x), cap)


_QUERY_NORM = "blk.{n}.attn_q_norm.weight"
GEMMA2 = Family(
    title="Gemma 2",
    limits="Needs tied embeddings",
    architecture="gemma2",
    model_type="gemma2",
    classes=("Gemma2ForCausalLM", "Gemma2Model"),
    weights={name: weight for name, weight in norms_plus_one(WEIGHTS).items() if name != "output.weight"}
    | decoder.TIED_EMBEDDING,
    describe=describe_gemma2,
    graph=decoder.decoder_graph(gemma2_attention, feed_forward, embed=embed, head=head),
    hparams=Gemma2Hparams,
    config_keys="""
        sliding_window_pattern sliding_window_size hidden_activation use_bidirectional_attention
        attn_logit_softcapping final_logit_softcapping rope_local_base_freq
    """,
    config_defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
)
GEMMA3 = GEMMA2.variant(
    title="Gemma 3",
    limits="No SWA if no layer has full attention",
    architecture="gemma3",
    model_type="gemma3_text",
    other_model_types=("gemma3",),
    classes=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel", "Gemma3Model"),
    weights=norms_plus_one(WEIGHTS | decoder.QK_NORM)
    | {_QUERY_NORM: replace(decoder.QK_NORM[_QUERY_NORM], transform=_scaled_query_norm)},
    describe=describe_gemma3,
    graph=decoder.decoder_graph(gemma3_attention, feed_forward, embed=embed, head=head),
    hparams=Gemma3Hparams,
    config_defaults={
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
)
