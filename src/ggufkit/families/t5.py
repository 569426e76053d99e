"""T5, Flan-T5 and mT5: an encoder, and a decoder that attends to the encoder's output."""

from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, encoder_length, step
from ggufkit.engine.hparams import Hparams, count_key
from ggufkit.families.layers.decoder import GELU, embed, head
from ggufkit.families.layers.relative_bias import MAX_DISTANCE, position_bias
from ggufkit.families.layers.transforms import with_copies
from ggufkit.families.spec import Assembly, Description, Family, Stored, Weight
from ggufkit.families.table import Attention, Bias, Embedding, FeedForward, Head, Norm, Table
from ggufkit.format import model
from ggufkit.format.metadata import Value, f32, u32
from ggufkit.format.views import computed
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# llama.cpp has no key for the scale before a tied head, so it is folded into the last norm. This records it.
FOLDED_SCALE = "folded_logit_scale"
# llama.cpp cannot load a decoder that is deeper than its encoder, so the encoder gets this many idle layers.
IDLE_LAYERS = "idle_block_count"


class T5Hparams(Hparams):
    buckets = count_key("attention.relative_buckets_count")
    attention_scale = 1.0

    @property
    def is_idle(self) -> bool:
        return self.layer >= self.layers - self.count(IDLE_LAYERS, 0)


def shared_embedding(stored: Stored, hparams: T5Hparams) -> model.Tensor:
    """A checkpoint may hold it under any or all of these names."""
    names = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    first, *copies = [stored.take(name) for name in names if name in stored] or [
        stored.take("lm_head.weight" if hparams.real(FOLDED_SCALE, 0.0) else names[0])
    ]
    why_one = "llama.cpp has one embedding for encoder and decoder, so it would run another model."
    return with_copies(first, copies, why_one)


def fold_scale(norm: model.Tensor, hparams: T5Hparams) -> model.Tensor:
    return computed(norm, lambda values: values * hparams.real(FOLDED_SCALE, 1.0))


def up_matrix(dense: str) -> Assembly:
    def assemble(stored: Stored, hparams: T5Hparams) -> model.Tensor:
        if f"{dense}.wi_0.weight" not in stored and f"{dense}.wi_1.weight" not in stored:
            return stored.take(f"{dense}.wi.weight")
        stored.take(f"{dense}.wi_0.weight")  # without its gate, llama.cpp would run the layer with ReLU
        return stored.take(f"{dense}.wi_1.weight")

    return assemble


def attention_weights(name: str, layer: str, module: str) -> Table:
    return {
        f"{name}_norm.weight": Norm(f"{layer}.layer_norm.weight"),
        f"{name}_q.weight": Attention(f"{layer}.{module}.q.weight", "hidden_size q_dim"),
        f"{name}_k.weight": Attention(f"{layer}.{module}.k.weight", "hidden_size q_dim"),
        f"{name}_v.weight": Attention(f"{layer}.{module}.v.weight", "hidden_size q_dim"),
        f"{name}_o.weight": Attention(f"{layer}.{module}.o.weight", "q_dim hidden_size"),
    }


def feed_forward_weights(block: str, layer: str) -> Table:
    dense = f"{layer}.DenseReluDense"
    return {
        f"{block}.ffn_norm.weight": Norm(f"{layer}.layer_norm.weight"),
        f"{block}.ffn_gate.weight": FeedForward(
            f"{dense}.wi_0.weight", "hidden_size intermediate_size", optional=True
        ),
        f"{block}.ffn_up.weight": FeedForward(up_matrix(dense), "hidden_size intermediate_size"),
        f"{block}.ffn_down.weight": FeedForward(f"{dense}.wo.weight", "intermediate_size hidden_size"),
    }


def encoder_layer(index: str) -> Table:
    return {
        **attention_weights("enc.blk.{n}.attn", f"encoder.block.{index}.layer.0", "SelfAttention"),
        **feed_forward_weights("enc.blk.{n}", f"encoder.block.{index}.layer.1"),
    }


def own_or_idle(name: str, own: Weight) -> Weight:
    """An idle layer is a copy of the first, with zeros for the two matrices that add to the state."""

    def assemble(stored: Stored, hparams: T5Hparams) -> model.Tensor:
        idle = hparams.is_idle
        tensor = (encoder_layer("0")[name] if idle else own).assemble(stored, hparams)
        adds = name.endswith(("attn_o.weight", "ffn_down.weight"))
        return computed(tensor, np.zeros_like) if idle and adds else tensor

    return replace(own, source=assemble)


def position_weights(stack: str, source: str) -> Table:
    """The first layer's biases serve every layer that has none. Only UMT5's files have more."""
    first = f"{source}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return {
        f"{stack}.blk.0.attn_rel_b.weight": Bias(first, "heads buckets"),
        f"{stack}.blk.{{n}}.attn_rel_b.weight": Bias(
            None, "heads buckets", optional=True, when=lambda hparams: hparams.layer > 0
        ),
    }


# The first checkpoints have it, and llama.cpp's converter keeps it.
UNUSED_BIAS = "dec.blk.0.cross_attn_rel_b.weight"
WEIGHTS = {
    "token_embd.weight": Embedding(shared_embedding, "hidden_size vocab_size"),
    "output.weight": Head("lm_head.weight", "hidden_size vocab_size", optional=True),
    "enc.output_norm.weight": Norm("encoder.final_layer_norm.weight"),
    "dec.output_norm.weight": Norm("decoder.final_layer_norm.weight", "hidden_size", fold_scale),
    UNUSED_BIAS: Bias(None, "heads buckets", optional=True),
    **position_weights("enc", "encoder"),
    **{name: own_or_idle(name, weight) for name, weight in encoder_layer("{n}").items()},
    **position_weights("dec", "decoder"),
    **attention_weights("dec.blk.{n}.attn", "decoder.block.{n}.layer.0", "SelfAttention"),
    **attention_weights("dec.blk.{n}.cross_attn", "decoder.block.{n}.layer.1", "EncDecAttention"),
    **feed_forward_weights("dec.blk.{n}", "decoder.block.{n}.layer.2"),
}


def require_known_activation(config: Config) -> None:
    """llama.cpp goes by the tensors: GELU with a gate, and ReLU without."""
    kind = config.text("feed_forward_proj", "relu")
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    for activation in (kind.removeprefix("gated-"), config.text("dense_act_fn", kind.removeprefix("gated-"))):
        if activation not in (GELU if gated else ("relu",)):
            raise config.unsupported(f"the activation '{'gated-' * gated}{activation}'")


def describe_stack(config: Config) -> dict[str, Value]:
    require_known_activation(config)
    if (distance := config.count("relative_attention_max_distance", MAX_DISTANCE)) != MAX_DISTANCE:
        raise config.unsupported(f"a relative_attention_max_distance of {distance}, not {MAX_DISTANCE}")
    epsilon = f32(config.real("layer_norm_epsilon"))
    return {
        "block_count": u32(config.count("num_layers")),
        "context_length": u32(config.count("n_positions", 512)),
        "embedding_length": u32(config.count("d_model")),
        "feed_forward_length": u32(config.count("d_ff")),
        "attention.head_count": u32(config.count("num_heads")),
        "attention.key_length": u32(config.count("d_kv")),
        "attention.value_length": u32(config.count("d_kv")),
        "attention.relative_buckets_count": u32(config.count("relative_attention_num_buckets")),
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": epsilon,
    }


def describe(config: Config, reporter: Reporter) -> Description:
    hidden_size, layers = config.count("d_model"), config.count("num_layers")
    decoder_layers = config.count("num_decoder_layers", layers)
    start_token = config.real("decoder_start_token_id", config.real("pad_token_id", 0))
    hparams = describe_stack(config) | {
        "block_count": u32(max(layers, decoder_layers)),
        "decoder_block_count": u32(decoder_layers),
        "decoder_start_token_id": u32(int(start_token)),
    }
    # transformers 5 saves every T5 as tied, and says apart whether the output is scaled.
    if config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True)):
        hparams[FOLDED_SCALE] = f32(hidden_size**-0.5)
    if decoder_layers > layers:
        hparams[IDLE_LAYERS] = u32(decoder_layers - layers)
        reporter.note(
            f"llama.cpp cannot load a decoder that is deeper than its encoder, so the encoder is padded from "
            f"{layers} to {decoder_layers} layers. The added ones change no result, but take space and time."
        )
    return Description(hparams)


@step("attn_q attn_k attn_v", "attn_o", residual=True, eager_attention=True)
def self_attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    causal = m.tokens is not m.encoder.tokens
    mixed = m.attend(q, k, v, causal=causal, score_mod=lambda s: s + position_bias(m, s.shape[-1], causal))
    return x + m.linear("attn_o", mixed)


@step("cross_attn_q", "cross_attn_k cross_attn_v", "cross_attn_o", residual=True)
def cross_attention(m: Ops, x: Tensor) -> Tensor:
    q = m.heads(m.linear("cross_attn_q", m.rms_norm("cross_attn_norm", x)))
    k, v = (m.heads(m.encoder.linear(f"cross_attn_{part}", m.carried["encoded"])) for part in "kv")
    return x + m.linear("cross_attn_o", m.attend(q, k, v, causal=False, keys=m.encoder.tokens))


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    normed = m.rms_norm("ffn_norm", x)
    up = m.linear("ffn_up", normed)
    hidden = m.gelu(m.linear("ffn_gate", normed)) * up if m.has("ffn_gate") else up.relu_()
    return x + m.linear("ffn_down", hidden)


@step()
def encoder_norm(m: Ops, x: Tensor) -> Tensor:
    m.carried["encoded"] = m.rms_norm("enc.output_norm", x)
    return m.carried["encoded"]


@step()
def decoder_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("dec.output_norm", x)


ENCODER = Stack(
    embed,
    (self_attention, feed_forward),
    encoder_norm,
    "enc.blk",
    tokens=lambda chunk, hparams: chunk[: encoder_length(len(chunk))],
)
DECODER = Stack(
    embed,
    (self_attention, cross_attention, feed_forward),
    decoder_norm,
    "dec.blk",
    depth=lambda hparams: hparams.count("decoder_block_count", hparams.layers),
    tokens=lambda chunk, hparams: chunk[encoder_length(len(chunk)) :],
)

T5 = Family(
    title="T5, Flan-T5, mT5, UMT5",
    limits="See [T5](#t5)",
    tested_on="google/flan-t5-small and -base",
    architecture="t5",
    model_type="t5",
    classes=("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
    weights=WEIGHTS,
    describe=describe,
    graph=Graph((ENCODER, DECODER), head),
    hparams=T5Hparams,
    config_defaults={
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "layer_norm_epsilon": 1e-6,
        "tie_word_embeddings": True,
    },
    config_keys="""
        n_positions num_decoder_layers feed_forward_proj dense_act_fn is_gated_act scale_decoder_outputs
        relative_attention_max_distance
    """,
    buffers=(r"EncDecAttention\.relative_attention_bias\.weight$",),
)
GATED = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
MT5 = T5.variant(
    model_type="mt5",
    classes=("MT5ForConditionalGeneration", "MT5Model"),
    config_defaults=GATED | {"scale_decoder_outputs": False},  # though transformers 5 saves it as tied
)
