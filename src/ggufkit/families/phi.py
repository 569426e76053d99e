"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.families.config.rope import ORIGINAL_CONTEXT, RopeSupport
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import MLP, SELF_ATTN
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, FeedForward, Parameter
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_SHORT, _LONG = "rope_factors_short", "rope_factors_long"

FUSED_FEED_FORWARD = {
    "blk.{n}.ffn_up.weight": FeedForward(f"{MLP}.gate_up_proj.weight", "hidden_size 2*intermediate_size"),
    "blk.{n}.ffn_down.weight": FeedForward(f"{MLP}.down_proj.weight", "intermediate_size hidden_size"),
}
FUSED = {
    "rope_factors_long.weight": Parameter(None, "rope_pairs", optional=True),
    "rope_factors_short.weight": Parameter(None, "rope_pairs", optional=True),
    "blk.{n}.attn_qkv.weight": Attention(f"{SELF_ATTN}.qkv_proj.weight", "hidden_size qkv_dim"),
    "blk.{n}.attn_output.weight": Attention(f"{SELF_ATTN}.o_proj.weight", "hidden_size hidden_size"),
    **FUSED_FEED_FORWARD,
}


def describe_phi3(config: Config, reporter: Reporter) -> Description:
    decoder.require_heads_to_fill_hidden_size(config)
    description = decoder.describe_decoder(config, reporter, RopeSupport(("longrope",), partial=True))
    if description.tensors:
        limit = description.hparams[ORIGINAL_CONTEXT].data
        reporter.note(
            f"The model has other rotary factors for texts of more than {limit:,} tokens. llama.cpp chooses "
            f"by its context size instead, so shorter texts match the source only with -c {limit} or less."
        )
    # Other programs that read GGUF need this key, even when there is no window.
    window = config.count("sliding_window") if config.fields.get("sliding_window") else 0
    return decoder.ignoring_window(description, config) | {"attention.sliding_window": u32(window)}


def _rotated(m: Ops, x: Tensor) -> Tensor:
    """A sequence that is longer than the original context has other factors for all its tokens."""
    limit, [short] = m.hparams.rope.original_context, m.rope("neox", x, freq_factors=_SHORT)
    if m.tokens.longest <= limit:
        return short
    [long] = m.rope("neox", x, freq_factors=_LONG)
    return long.where(m.tokens.lengths[..., None, None] > limit, short)


@step("attn_qkv", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = _rotated(m, q), _rotated(m, k)
    return x + m.linear("attn_output", m.attend(q, k, v))


def fused_glu(m: Ops, x: Tensor) -> Tensor:
    gate, up = m.linear("ffn_up", x).chunk(2, dim=-1)
    return m.linear("ffn_down", m.silu(gate) * up)


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + fused_glu(m, m.rms_norm("ffn_norm", x))


PHI3 = Family(
    title="Phi-3, Phi-4",
    limits="No SWA. llama.cpp picks LongRoPE's factors by `-c`, not by the prompt's length",
    architecture="phi3",
    model_type="phi3",
    classes=("Phi3ForCausalLM", "Phi3Model"),
    weights=decoder.ENDS | decoder.NORMS | FUSED,
    describe=describe_phi3,
    graph=decoder.decoder_graph(attention, feed_forward),
    config_keys="sliding_window interpolate_factor full_attn_mod",
    config_defaults={
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
)
