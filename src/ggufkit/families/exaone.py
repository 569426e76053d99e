"""EXAONE 4. In a model with sliding layers, the others have no rotary positions."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.config.windows import describe_period, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Description, Family
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has sliding layers only in a model as deep as the 32B one. In any other, every layer rotates.
_HYBRID_LAYERS = 64
_PERIOD = 4

BLOCK = decoder.ATTENTION | decoder.QK_NORM | decoder.FEED_FORWARD | decoder.POST_NORMS


class ExaoneHparams(Hparams):
    default_period, default_window = _PERIOD, 4096

    @property
    def is_sliding(self) -> bool:
        return self.layers == _HYBRID_LAYERS and super().is_sliding


def rotating_layers(config: Config) -> list[bool]:
    layers, pattern = config.count("num_hidden_layers"), config.fields.get("sliding_window_pattern")
    if "sliding_window" not in config:
        return [True] * layers
    if "layer_types" in config:
        return sliding_layers(config, _PERIOD)
    if pattern and isinstance(pattern, str):  # such as LLLG: local or global
        return [pattern[layer % len(pattern)] == "L" for layer in range(layers)]
    return sliding_layers(config, config.count("sliding_window_pattern", _PERIOD))


def describe_exaone4(config: Config, reporter: Reporter) -> Description:
    decoder.require_heads_to_fill_hidden_size(config)
    description, rotating = decoder.describe_decoder(config, reporter), rotating_layers(config)
    if len(rotating) == _HYBRID_LAYERS:
        period = describe_period(config, rotating, _PERIOD)
        return description | {"attention.sliding_window": u32(config.count("sliding_window"))} | period
    if not all(rotating):
        raise config.unsupported(
            f"a sliding_window with full-attention layers in a model of {len(rotating)} layers, "
            f"not {_HYBRID_LAYERS}"
        )
    return decoder.ignoring_window(description, config)


@step("attn_q attn_k attn_v", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(x)
    q, k = m.rms_norm("attn_q_norm", q), m.rms_norm("attn_k_norm", k)
    if m.hparams.is_sliding or m.hparams.layers != _HYBRID_LAYERS:
        q, k = m.rope("neox", q, k, freq_factors="rope_freqs")
    return x + m.rms_norm("post_attention_norm", m.linear("attn_output", m.attend(q, k, v)))


EXAONE4 = Family(
    title="EXAONE 4",
    limits="llama.cpp applies SWA only to a model with 64 layers",
    architecture="exaone4",
    model_type="exaone4",
    classes=("Exaone4ForCausalLM", "Exaone4Model"),
    weights=decoder.ENDS | decoder.ROPE_FREQS | BLOCK,
    describe=describe_exaone4,
    graph=decoder.decoder_graph(attention, decoder.post_norm_feed_forward),
    hparams=ExaoneHparams,
    config_keys="sliding_window_pattern",
    config_defaults={
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    },
)
