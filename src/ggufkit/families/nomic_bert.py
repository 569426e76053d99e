"""nomic-bert, as its own code and as transformers save it: a BERT with rope and SwiGLU."""

from dataclasses import replace

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.bert import BERT, TOKEN_TYPES, BertHparams, describe_encoder, token_types
from ggufkit.families.config.rope import RopeSupport, describe_rope, rope_fields
from ggufkit.families.layers import decoder
from ggufkit.families.spec import Description, Family, Stored
from ggufkit.families.table import Attention, Bias, FeedForward, Norm, Table, first_of
from ggufkit.format import model
from ggufkit.format.metadata import u32
from ggufkit.format.views import joined
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# transformers' name for each field of the published code. Published configs have the latter, or both.
OWN_FIELDS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
# What the published code can vary, and llama.cpp cannot.
_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "scale_attn_weights": True,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "norm_mlp"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_head_dim"), False),
    **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), False),
    **dict.fromkeys(("rotary_emb_scale_base", "moe_every_n_layers"), 0),
}
_WITHOUT_EFFECT = """
    n_positions max_trained_positions rotary_scaling_factor dense_seq_output fused_bias_fc use_flash_attn
    pad_vocab_size_multiple parallel_block_tied_norm reorder_and_upcast_attn use_xentropy summary_activation
    summary_proj_to_labels summary_type summary_use_proj add_pooling_layer
"""

OWN, STOCK = "encoder.layers.{n}", "layers.{n}"


def _qkv(stored: Stored, hparams: Hparams) -> model.Tensor:
    if f"{STOCK}.self_attn.q_proj.weight" not in stored:
        return stored.take(f"{OWN}.attn.Wqkv.weight")
    parts = [stored.take(f"{STOCK}.self_attn.{part}_proj.weight") for part in "qkv"]
    return joined(parts, (parts[0].row_length, 3 * parts[0].row_count))


def _norm(name: str, *modules: str) -> Table:
    return {
        f"{name}.{part}": row(first_of(*(f"{module}.{part}" for module in modules)))
        for part, row in (("weight", Norm), ("bias", Bias))
    }


def _mlp(own: str, stock: str, shape: str) -> Table:
    names = first_of(f"{OWN}.mlp.{own}.weight", f"{STOCK}.mlp.{stock}_proj.weight")
    return {f"blk.{{n}}.ffn_{stock}.weight": FeedForward(names, shape)}


WEIGHTS = {
    **{name: BERT.weights[name] for name in ("token_embd.weight", "token_types.weight")},
    **_norm("token_embd_norm", "emb_ln", "embeddings.LayerNorm"),
    "blk.{n}.attn_qkv.weight": Attention(_qkv, "hidden_size qkv_dim"),
    "blk.{n}.attn_output.weight": Attention(
        first_of(f"{OWN}.attn.out_proj.weight", f"{STOCK}.self_attn.o_proj.weight"), "hidden_size hidden_size"
    ),
    **_norm("blk.{n}.attn_output_norm", f"{OWN}.norm1", f"{STOCK}.post_attention_layernorm"),
    **_mlp("fc12", "gate", "hidden_size intermediate_size"),
    **_mlp("fc11", "up", "hidden_size intermediate_size"),
    **_mlp("fc2", "down", "intermediate_size hidden_size"),
    **_norm("blk.{n}.layer_output_norm", f"{OWN}.norm2", f"{STOCK}.post_mlp_layernorm"),
}


def _respell(config: Config) -> Config:
    """Each code reads its own fields, so they must agree."""
    fields = dict(config.fields)
    if "rope_theta" in (rope := config.section("rope_parameters")):
        fields["rope_theta"] = rope.fields["rope_theta"]
    for stock, own in OWN_FIELDS.items():
        if own in config and fields.setdefault(stock, fields[own]) != fields[own]:
            raise GgufkitError(
                f"{config.path} gives {own} as {fields[own]!r}, and {stock} as {fields[stock]!r}.",
                "They are one setting. Remove the wrong one.",
            )
    if "n_positions" in config:  # beyond the trained ones, the published code may scale the rope
        trained = min(config.count("n_positions"), config.count("max_trained_positions", 2048))
        fields.setdefault("max_position_embeddings", trained)
    return replace(config, fields=fields)


def describe_nomic_bert(config: Config, reporter: Reporter) -> Description:
    for field, value in _FIXED.items():
        if field in config and config.fields[field] != value:
            raise config.unsupported(f"{field} = {config.fields[field]!r}")
    decoder.require_activation(config, "hidden_act", decoder.SILU)
    decoder.require_heads_to_fill_hidden_size(config)
    description = describe_encoder(config, "layer_norm_eps")
    description |= describe_rope(config, decoder.head_dim_of(config), RopeSupport(kinds=())).hparams
    if "rotary_scaling_factor" in config and rope_fields(config).text("rope_type") != "dynamic":
        length = min(config.count("max_position_embeddings"), config.count("max_trained_positions", 2048))
        description |= {"context_length": u32(length)}
        reporter.warn(
            f"llama.cpp has no dynamic NTK scaling (rotary_scaling_factor), which starts after {length:,} "
            "tokens. The file claims that context, and matches the source within it."
        )
    return replace(description, other_keys={TOKEN_TYPES: u32(config.count("type_vocab_size"))})


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.layer_norm("token_embd_norm", m.embed("token_embd", ids) + token_types(m)[0])


@step("attn_qkv", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(x)
    q, k = m.rope("neox", q, k)
    mixed = m.attend(q, k, v, causal=False)
    return m.layer_norm("attn_output_norm", x + m.linear("attn_output", mixed))


@step("ffn_gate ffn_up", "ffn_down")
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("layer_output_norm", x + decoder.glu(m, m.silu, x))


NOMIC_BERT = Family(
    title="nomic-bert",
    limits="Not the MoE model, nomic-embed-text-v2",
    architecture="nomic-bert",
    model_type="nomic_bert",
    classes=("NomicBertModel", "NomicBertForMaskedLM", "NomicBertForPreTraining"),
    weights=WEIGHTS,
    describe=describe_nomic_bert,
    graph=Graph((Stack(embed, (attention, feed_forward), None),), decoder.pooled),
    hparams=BertHparams,
    respell=_respell,
    config_defaults={**BERT.config_defaults, "max_position_embeddings": 2048, "rope_theta": 1000.0},
    body_prefix="bert.",
    buffers=BERT.buffers,
    left_out=BERT.left_out,
    only_embeds=True,
    config_keys=" ".join([*OWN_FIELDS.values(), *_FIXED, _WITHOUT_EFFECT]),
)
