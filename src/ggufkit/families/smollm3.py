"""SmolLM3: a Llama in which every fourth layer has no rotary positions (NoPE)."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families import llama
from ggufkit.families.config.rope import PLAIN_ROPE
from ggufkit.families.config.windows import sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Description, Family
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_INTERVAL = 4  # llama.cpp has no key for it


def _rotates(layer: int, interval: int = _INTERVAL) -> bool:
    return (layer + 1) % interval != 0


def describe_smollm3(config: Config, reporter: Reporter) -> Description:
    """Despite its name, `no_rope_layers` has a 1 for each layer with rope."""
    layers, interval = range(config.count("num_hidden_layers")), config.count("no_rope_layer_interval")
    rotating = config.whole_numbers("no_rope_layers", [int(_rotates(layer, interval)) for layer in layers])
    if rotating[: len(layers)] != [_rotates(layer) for layer in layers]:
        raise config.unsupported("no_rope_layers other than every fourth")
    slides = config.flag("use_sliding_window", False)
    if "layer_types" in config:
        slides = any(sliding_layers(config, period=0))
    return decoder.ignoring_window(decoder.describe_decoder(config, reporter, PLAIN_ROPE), config, slides)


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    if _rotates(m.hparams.layer):
        q, k = m.rope("interleaved", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


SMOLLM3 = Family(
    title="SmolLM3",
    limits="Every fourth layer must be the one without RoPE. No SWA",
    architecture="smollm3",
    model_type="smollm3",
    classes=("SmolLM3ForCausalLM", "SmolLM3Model"),
    weights=decoder.DECODER | llama.ATTENTION,
    describe=describe_smollm3,
    graph=decoder.decoder_graph(attention, decoder.gated_feed_forward),
    config_keys="no_rope_layers sliding_window use_sliding_window max_window_layers",
    config_defaults={
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": _INTERVAL,
        "tie_word_embeddings": True,
    },
)
