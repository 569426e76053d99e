"""GPT-2."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, Embedding, FeedForward, Head, Norm, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import f32, u32
from ggufkit.format.views import transposed
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config


def _conv1d(tensor: model.Tensor, hparams: Hparams) -> model.Tensor:
    """transformers' Conv1D stores its weight as [input, output]."""
    return transposed(tensor)


ATTN, MLP = "h.{n}.attn", "h.{n}.mlp"
BLOCK = {
    "blk.{n}.attn_norm.weight": Norm("h.{n}.ln_1.weight"),
    "blk.{n}.attn_qkv.weight": Attention(f"{ATTN}.c_attn.weight", "hidden_size qkv_dim", _conv1d),
    "blk.{n}.attn_output.weight": Attention(f"{ATTN}.c_proj.weight", "hidden_size hidden_size", _conv1d),
    "blk.{n}.ffn_norm.weight": Norm("h.{n}.ln_2.weight"),
    "blk.{n}.ffn_up.weight": FeedForward(f"{MLP}.c_fc.weight", "hidden_size intermediate_size", _conv1d),
    "blk.{n}.ffn_down.weight": FeedForward(f"{MLP}.c_proj.weight", "intermediate_size hidden_size", _conv1d),
}
WEIGHTS = {
    "token_embd.weight": Embedding("wte.weight", "hidden_size vocab_size"),
    "position_embd.weight": Embedding("wpe.weight", "hidden_size context", float32=True),
    **with_biases({"output_norm.weight": Norm("ln_f.weight")}),
    "output.weight": Head("lm_head.weight", "hidden_size vocab_size", optional=True),
    **with_biases(BLOCK),
}


def describe_gpt2(config: Config, reporter: Reporter) -> Description:
    def size(own_name: str, usual_name: str) -> int:
        return config.count(usual_name if usual_name in config else own_name)

    decoder.require_activation(config, "activation_function", decoder.TANH_GELU)
    if not config.flag("scale_attn_weights", True):
        raise config.unsupported("attention scores without their scale (scale_attn_weights)")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        raise config.unsupported("a scale for each layer's attention (scale_attn_by_inverse_layer_idx)")
    if config.flag("add_cross_attention", False):
        raise config.unsupported("cross-attention (add_cross_attention)")
    if not config.flag("is_causal", True):
        raise config.unsupported("bidirectional attention (is_causal)")
    hidden_size = size("n_embd", "hidden_size")
    hparams = {
        "block_count": u32(size("n_layer", "num_hidden_layers")),
        "context_length": u32(size("n_positions", "max_position_embeddings")),
        "embedding_length": u32(hidden_size),
        "feed_forward_length": u32(config.count("n_inner", 4 * hidden_size)),
        "attention.head_count": u32(size("n_head", "num_attention_heads")),
        "attention.layer_norm_epsilon": f32(config.real("layer_norm_epsilon", 1e-5)),
    }
    return Description(hparams)


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    if m.tokens.longest > m.hparams.context:
        raise GgufkitError(
            f"The model has positions for {m.hparams.context:,} tokens, "
            f"and a chunk has {m.tokens.longest:,}.",
            f"Use -c {m.hparams.context} or less.",
        )
    return m.embed("token_embd", ids) + m.tensor("position_embd")[m.tokens.positions]


@step("attn_qkv", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    return x + m.linear("attn_output", m.attend(*m.qkv(m.layer_norm("attn_norm", x))))


def mlp(m: Ops, x: Tensor) -> Tensor:
    return m.linear("ffn_down", m.gelu(m.linear("ffn_up", m.layer_norm("ffn_norm", x))))


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + mlp(m, x)


GPT2 = Family(
    title="GPT-2",
    tested_on="openai-community/gpt2",
    architecture="gpt2",
    model_type="gpt2",
    classes=("GPT2LMHeadModel", "GPT2Model", "GPT2DoubleHeadsModel"),
    weights=WEIGHTS,
    describe=describe_gpt2,
    graph=decoder.decoder_graph(attention, feed_forward, embed=embed, norm=decoder.final_layer_norm),
    config_defaults={
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    },
    config_keys="""
        n_inner n_ctx activation_function layer_norm_epsilon reorder_and_upcast_attn scale_attn_weights
        scale_attn_by_inverse_layer_idx summary_activation summary_proj_to_labels summary_type
        summary_use_proj
    """,
    body_prefix="transformer.",
    buffers=(r"\.attn\.(masked_)?bias$",),  # the causal mask, and the score that it gives
    left_out={r"^multiple_choice_head\.": "the multiple-choice head"},
)
