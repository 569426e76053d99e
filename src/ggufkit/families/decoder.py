"""What Llama-like decoders share: the usual table, settings and steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ggufkit.families.family import Description, Weight
from ggufkit.families.rope_config import describe_rope
from ggufkit.format.metadata import f32, u32
from ggufkit.sources.config import Config

if TYPE_CHECKING:
    from torch import Tensor

    from ggufkit.forward.ops import Ops

DECODER = {
    "token_embd.weight": Weight("model.embed_tokens.weight", "width vocabulary"),
    "output_norm.weight": Weight("model.norm.weight", "width"),
    "output.weight": Weight("lm_head.weight", "width vocabulary", optional=True),
    "blk.{n}.attn_norm.weight": Weight("model.layers.{n}.input_layernorm.weight", "width"),
    "blk.{n}.attn_q.weight": Weight("model.layers.{n}.self_attn.q_proj.weight", "width q_width"),
    "blk.{n}.attn_k.weight": Weight("model.layers.{n}.self_attn.k_proj.weight", "width kv_width"),
    "blk.{n}.attn_v.weight": Weight("model.layers.{n}.self_attn.v_proj.weight", "width kv_width"),
    "blk.{n}.attn_output.weight": Weight("model.layers.{n}.self_attn.o_proj.weight", "q_width width"),
    "blk.{n}.ffn_norm.weight": Weight("model.layers.{n}.post_attention_layernorm.weight", "width"),
    "blk.{n}.ffn_gate.weight": Weight("model.layers.{n}.mlp.gate_proj.weight", "width feed_forward"),
    "blk.{n}.ffn_up.weight": Weight("model.layers.{n}.mlp.up_proj.weight", "width feed_forward"),
    "blk.{n}.ffn_down.weight": Weight("model.layers.{n}.mlp.down_proj.weight", "feed_forward width"),
}


def describe_decoder(config: Config) -> Description:
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {activation!r}")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_length = config.count("head_dim", width // heads)
    rope = describe_rope(config, head_length)
    settings = {
        "block_count": u32(config.count("num_hidden_layers")),
        "context_length": u32(config.count("max_position_embeddings")),
        "embedding_length": u32(width),
        "feed_forward_length": u32(config.count("intermediate_size")),
        "attention.head_count": u32(heads),
        "attention.head_count_kv": u32(config.count("num_key_value_heads", heads)),
        "attention.key_length": u32(head_length),
        "attention.value_length": u32(head_length),
        "attention.layer_norm_rms_epsilon": f32(config.real("rms_norm_eps", 1e-6)),
    }
    return Description(settings | rope.settings, rope.tensors)


def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.embed("token_embd", ids)


def gated_feed_forward(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("ffn_norm", x)
    return x + m.linear("ffn_down", m.silu_gate(m.linear("ffn_gate", normed), m.linear("ffn_up", normed)))


def final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("output_norm", x)


def head(m: Ops, x: Tensor) -> Tensor:
    return m.linear("output" if m.has("output") else "token_embd", x)
