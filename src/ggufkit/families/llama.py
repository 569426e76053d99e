"""Llama 1 to 3, SmolLM2 and Mistral."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ggufkit.families.decoder import DECODER, describe_decoder, embed, final_norm, gated_feed_forward, head
from ggufkit.families.family import Description, Family, Weight
from ggufkit.families.transforms import pair_halves
from ggufkit.forward.graph import Graph
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

if TYPE_CHECKING:
    from torch import Tensor

    from ggufkit.forward.ops import Ops

# fmt: off
WEIGHTS = DECODER | {
    "rope_freqs.weight":        Weight(None, "rope_pairs", optional=True),
    "blk.{n}.attn_q.weight":    Weight("model.layers.{n}.self_attn.q_proj.weight", "width q_width", pair_halves),
    "blk.{n}.attn_k.weight":    Weight("model.layers.{n}.self_attn.k_proj.weight", "width kv_width", pair_halves),
    "blk.{n}.attn_q.bias":      Weight("model.layers.{n}.self_attn.q_proj.bias", "q_width", pair_halves, optional=True),
    "blk.{n}.attn_k.bias":      Weight("model.layers.{n}.self_attn.k_proj.bias", "kv_width", pair_halves, optional=True),
    "blk.{n}.attn_v.bias":      Weight("model.layers.{n}.self_attn.v_proj.bias", "kv_width", optional=True),
    "blk.{n}.attn_output.bias": Weight("model.layers.{n}.self_attn.o_proj.bias", "width", optional=True),
    "blk.{n}.ffn_gate.bias":    Weight("model.layers.{n}.mlp.gate_proj.bias", "feed_forward", optional=True),
    "blk.{n}.ffn_up.bias":      Weight("model.layers.{n}.mlp.up_proj.bias", "feed_forward", optional=True),
    "blk.{n}.ffn_down.bias":    Weight("model.layers.{n}.mlp.down_proj.bias", "width", optional=True),
}
# fmt: on


def describe_mistral(config: Config, reporter: Reporter) -> Description:
    context = config.count("max_position_embeddings")
    if (window := config.count("sliding_window", context)) < context:
        reporter.warn(
            f"The model attends to a sliding window of {window:,} tokens, which llama.cpp ignores for this family. "
            f"Results match the source up to {window:,} tokens of context, and differ beyond."
        )
    return describe_decoder(config)


def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope(q, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


LLAMA = Family(
    architecture="llama",
    model_type="llama",
    classes=("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    weights=WEIGHTS,
    describe=lambda config, reporter: describe_decoder(config),
    graph=Graph(embed, (attention, gated_feed_forward), final_norm, head),
    config_defaults={"max_position_embeddings": 2048},
    buffers=("rotary_emb.inv_freq",),
)
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    classes=("MistralForCausalLM", "MistralModel"),
    describe=describe_mistral,
    config_defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
