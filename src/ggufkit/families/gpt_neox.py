"""GPT-NeoX, Pythia and polyglot-ko. In most, attention and the MLP both read the layer's input."""

import numpy as np

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families import gpt2
from ggufkit.families.config.rope import RopeSupport, describe_rope
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import LAYER, MLP
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, Embedding, FeedForward, Head, Norm, first_of, with_biases
from ggufkit.format import model
from ggufkit.format.metadata import boolean
from ggufkit.format.views import reordered_columns, reordered_rows
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_PARALLEL = "use_parallel_residual"


def _by_kind(tensor: model.Tensor, hparams: Hparams) -> model.Tensor:
    """The checkpoint has each head's query, key and value together, and llama.cpp all the queries first."""
    if tensor.shape[-1] != hparams.qkv_dim:
        return tensor  # for the check of shapes to report
    order = np.arange(hparams.qkv_dim).reshape(hparams.heads, 3, -1).swapaxes(0, 1).ravel()
    return (reordered_columns if len(tensor.shape) == 1 else reordered_rows)(tensor, order)


ATTN = f"{LAYER}.attention"
BLOCK = decoder.NORMS | {
    "blk.{n}.attn_qkv.weight": Attention(f"{ATTN}.query_key_value.weight", "hidden_size qkv_dim", _by_kind),
    "blk.{n}.attn_output.weight": Attention(f"{ATTN}.dense.weight", "hidden_size hidden_size"),
    "blk.{n}.ffn_up.weight": FeedForward(f"{MLP}.dense_h_to_4h.weight", "hidden_size intermediate_size"),
    "blk.{n}.ffn_down.weight": FeedForward(f"{MLP}.dense_4h_to_h.weight", "intermediate_size hidden_size"),
}
WEIGHTS = {
    "token_embd.weight": Embedding("embed_in.weight", "hidden_size vocab_size"),
    "output.weight": Head(first_of("embed_out.weight", "lm_head.weight"), "hidden_size vocab_size"),
    **with_biases({"output_norm.weight": Norm("final_layer_norm.weight")} | BLOCK),
}


def describe_gpt_neox(config: Config, reporter: Reporter) -> Description:
    decoder.require_activation(config, "hidden_act", decoder.GELU)
    if not config.flag("attention_bias", True):
        raise config.unsupported("attention without biases (attention_bias)")
    config = config.with_fields(num_key_value_heads=None, head_dim=None)  # transformers reads neither
    rope = describe_rope(config, decoder.head_dim_of(config), RopeSupport(partial=True))
    description = decoder.with_layer_norm(decoder.describe_shape(config), config) | rope.hparams
    return description | {_PARALLEL: boolean(config.flag(_PARALLEL))}


def _is_parallel(hparams: Hparams) -> bool:
    return hparams.model.metadata.scalar(hparams.key(_PARALLEL), bool)


@step("attn_qkv", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.layer_norm("attn_norm", x))
    q, k = m.rope("neox", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


@step("attn_qkv", "attn_output", "ffn_up", "ffn_down")
def parallel(m: Ops, x: Tensor) -> Tensor:
    return attention.forward(m, x) + gpt2.mlp(m, x)


SEQUENTIAL = [part.only(lambda layer: not _is_parallel(layer)) for part in (attention, gpt2.feed_forward)]
GPT_NEOX = Family(
    title="GPT-NeoX, Pythia, polyglot-ko",
    tested_on="EleutherAI/pythia-160m",
    architecture="gptneox",
    model_type="gpt_neox",
    classes=("GPTNeoXForCausalLM", "GPTNeoXModel"),
    weights=WEIGHTS,
    describe=describe_gpt_neox,
    graph=decoder.decoder_graph(parallel.only(_is_parallel), *SEQUENTIAL, norm=decoder.final_layer_norm),
    old_fields={"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"},
    config_keys="layer_norm_eps num_steps",
    config_defaults={
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "partial_rotary_factor": 0.25,
        _PARALLEL: True,
    },
    body_prefix="gpt_neox.",
    buffers=(r"\.attention\.(masked_)?bias$",),  # the causal mask, and the score that it gives
)
