"""EXAONE 3.0, 3.5 and Deep: a Llama with names of its own, whose queries and keys GGUF does not permute."""

from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Family, Weight
from ggufkit.families.table import first_of

_OWN_NAMES = {
    "model": "transformer",
    "embed_tokens": "wte",
    "layers": "h",
    "norm": "ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn.attention",
    "o_proj": "out_proj",
    "gate_proj": "c_fc_0",
    "up_proj": "c_fc_1",
    "down_proj": "c_proj",
}


def _under_either_name(weight: Weight) -> Weight:
    """transformers 5 loads it as a Llama, and can save it under a Llama's names."""
    usual = str(weight.source)
    own = ".".join(_OWN_NAMES.get(part, part) for part in usual.split("."))
    return replace(weight, source=first_of(own, usual))


@step("attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("neox", q, k, freq_factors="rope_freqs")
    return x + m.linear("attn_output", m.attend(q, k, v))


EXAONE3 = Family(
    title="EXAONE 3.0, 3.5 and Deep",
    limits="Tested against transformers' Llama, and not against [its own code](#olmo-cohere-and-exaone-3)",
    architecture="exaone",
    model_type="exaone",
    classes=("ExaoneForCausalLM", "ExaoneModel"),
    weights={name: _under_either_name(weight) for name, weight in decoder.DECODER.items()}
    | decoder.ROPE_FREQS,
    describe=decoder.describe_decoder,
    graph=decoder.decoder_graph(attention, decoder.gated_feed_forward),
    old_fields={
        "num_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    },
    config_keys="ln_no_scale",
    config_defaults={
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
    body_prefix="transformer.",
    buffers=(r"\.rotary\.inv_freq$",),
)
SAVED_AS_LLAMA = EXAONE3.variant(
    classes=("LlamaForCausalLM", "LlamaModel"), when=lambda config: config.text("model_type", "") == "exaone"
)
