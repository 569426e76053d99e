"""What Llama-like decoders share: the usual table, hyperparameters and steps."""

from collections.abc import Callable
from dataclasses import replace

from ggufkit.engine.graph import Graph, Ops, Stack, Step, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.network import Role
from ggufkit.families.config.context import scaled_context
from ggufkit.families.config.rope import LLAMA_ROPE, RopeSupport, describe_rope
from ggufkit.families.layers.transforms import plus_one, with_copies
from ggufkit.families.spec import Description, Stored
from ggufkit.families.table import Attention, Embedding, FeedForward, Head, Norm, Parameter, Table
from ggufkit.format import model
from ggufkit.format.metadata import f32, u32
from ggufkit.format.model import POOLED
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
GELU = ("gelu", *TANH_GELU)  # the exact one is within 0.0005 of the approximation that llama.cpp runs

LAYER = "model.layers.{n}"
SELF_ATTN, MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"

ENDS = {
    "token_embd.weight": Embedding("model.embed_tokens.weight", "hidden_size vocab_size"),
    "output_norm.weight": Norm("model.norm.weight"),
    "output.weight": Head("lm_head.weight", "hidden_size vocab_size", optional=True),
}
# For the architectures whose head llama.cpp cannot tie. A tied one is written as a copy.
UNTIED_ENDS = ENDS | {"output.weight": Head("lm_head.weight", "hidden_size vocab_size")}
NORMS = {
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.input_layernorm.weight"),
    "blk.{n}.ffn_norm.weight": Norm(f"{LAYER}.post_attention_layernorm.weight"),
}
POST_NORMS = {
    "blk.{n}.post_attention_norm.weight": Norm(f"{LAYER}.post_attention_layernorm.weight"),
    "blk.{n}.post_ffw_norm.weight": Norm(f"{LAYER}.post_feedforward_layernorm.weight"),
}
QKV = {
    "blk.{n}.attn_q.weight": Attention(f"{SELF_ATTN}.q_proj.weight", "hidden_size q_dim"),
    "blk.{n}.attn_k.weight": Attention(f"{SELF_ATTN}.k_proj.weight", "hidden_size kv_dim"),
    "blk.{n}.attn_v.weight": Attention(f"{SELF_ATTN}.v_proj.weight", "hidden_size kv_dim"),
}
ATTENTION = QKV | {
    "blk.{n}.attn_output.weight": Attention(f"{SELF_ATTN}.o_proj.weight", "q_dim hidden_size"),
}
QK_NORM = {
    "blk.{n}.attn_q_norm.weight": Norm(f"{SELF_ATTN}.q_norm.weight", "head_dim"),
    "blk.{n}.attn_k_norm.weight": Norm(f"{SELF_ATTN}.k_norm.weight", "head_dim"),
}
FEED_FORWARD = {
    "blk.{n}.ffn_gate.weight": FeedForward(f"{MLP}.gate_proj.weight", "hidden_size intermediate_size"),
    "blk.{n}.ffn_up.weight": FeedForward(f"{MLP}.up_proj.weight", "hidden_size intermediate_size"),
    "blk.{n}.ffn_down.weight": FeedForward(f"{MLP}.down_proj.weight", "intermediate_size hidden_size"),
}
ROPE_FREQS = {"rope_freqs.weight": Parameter(None, "rope_pairs", optional=True)}
DECODER = ENDS | NORMS | ATTENTION | FEED_FORWARD


def _embedding_that_is_the_head(stored: Stored, hparams: Hparams) -> model.Tensor:
    embedding = stored.take("model.embed_tokens.weight")
    heads = [stored.take("lm_head.weight")] if "lm_head.weight" in stored else []
    why_one = (
        "For this family they are one matrix in llama.cpp. If the head was not trained apart, remove it."
    )
    return with_copies(embedding, heads, why_one)


# For the architectures that have no output matrix in llama.cpp. A stored one must repeat the embedding.
TIED_EMBEDDING = {"token_embd.weight": Embedding(_embedding_that_is_the_head, "hidden_size vocab_size")}


def require_tied_embeddings(config: Config) -> None:
    if not config.flag("tie_word_embeddings", True):
        raise config.unsupported("an output head apart from the embedding (tie_word_embeddings)")


def norms_plus_one(table: Table) -> Table:
    """For the families that store a norm's scale as its distance from one."""
    return {
        name: replace(weight, transform=plus_one) if weight.role is Role.NORM else weight
        for name, weight in table.items()
    }


def require_activation(config: Config, field: str, allowed: tuple[str, ...]) -> None:
    if (activation := config.text(field, allowed[0])) not in allowed:
        raise config.unsupported(f"the activation {activation!r}")


def head_dim_of(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def require_heads_to_fill_hidden_size(config: Config) -> None:
    if head_dim_of(config) * config.count("num_attention_heads") != config.count("hidden_size"):
        raise config.unsupported("heads that do not add up to hidden_size")


def describe_shape(config: Config) -> Description:
    """The sizes, without the activation or the rope parameters."""
    if not config.flag("is_causal", True):
        raise config.unsupported("bidirectional attention (is_causal)")
    heads = config.count("num_attention_heads")
    hparams = {
        "block_count": u32(config.count("num_hidden_layers")),
        "context_length": u32(scaled_context(config)),
        "embedding_length": u32(config.count("hidden_size")),
        "feed_forward_length": u32(config.count("intermediate_size")),
        "attention.head_count": u32(heads),
        "attention.head_count_kv": u32(config.count("num_key_value_heads", heads)),
        "attention.key_length": u32(head_dim_of(config)),
        "attention.value_length": u32(head_dim_of(config)),
        "attention.layer_norm_rms_epsilon": f32(config.real("rms_norm_eps", 1e-6)),
    }
    return Description(hparams)


def describe_decoder(config: Config, reporter: Reporter, support: RopeSupport = LLAMA_ROPE) -> Description:
    require_activation(config, "hidden_act", SILU)
    rope = describe_rope(config, head_dim_of(config), support)
    return Description({**describe_shape(config).hparams, **rope.hparams}, rope.tensors)


def with_layer_norm(description: Description, config: Config) -> Description:
    """For the models that have LayerNorm in place of RMSNorm."""
    hparams = {key: value for key, value in description.hparams.items() if "rms_epsilon" not in key}
    hparams["attention.layer_norm_epsilon"] = f32(config.real("layer_norm_eps", 1e-5))
    return replace(description, hparams=hparams)


def ignoring_window(description: Description, config: Config, slides: bool = True) -> Description:
    """For the models whose sliding window llama.cpp does not apply. `slides` is whether a layer has it."""
    return replace(description, ignored_window=int(config.real("sliding_window", 0)) if slides else 0)


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.with_spans(m.embed("token_embd", ids))


def glu(m: Ops, activation: Callable[[Tensor], Tensor], x: Tensor, suffix: str = "") -> Tensor:
    """SwiGLU with `m.silu`, and GeGLU with `m.gelu`."""
    gated = activation(m.linear(f"ffn_gate{suffix}", x)).mul_(m.linear(f"ffn_up{suffix}", x))
    return m.linear(f"ffn_down{suffix}", gated)


@step("ffn_gate ffn_up", "ffn_down", residual=True)
def gated_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + glu(m, m.silu, m.rms_norm("ffn_norm", x))


@step("ffn_gate ffn_up", "ffn_down")
def post_norm_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + m.rms_norm("post_ffw_norm", glu(m, m.silu, x))


@step()
def final_layer_norm(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("output_norm", x)


@step()
def final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.rms_norm("output_norm", x)


@step("output")
def head(m: Ops, x: Tensor) -> Tensor:
    """Logits, or the pooled states of a decoder that is an embedding model."""
    if m.hparams.model.purpose in POOLED:
        return m.pool(x)
    return m.linear("output" if m.has("output") else "token_embd", x)


@step()
def pooled(m: Ops, x: Tensor) -> Tensor:
    """The head of a family that only embeds."""
    return m.pool(x)


def decoder_graph(*layer: Step, embed: Step = embed, norm: Step = final_norm, head: Step = head) -> Graph:
    return Graph((Stack(embed, layer, norm),), head)
