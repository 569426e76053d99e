"""GLM-4. The 0414 and Z1 models add a norm after each step to those of GLM-4-9B and GLM-Edge."""

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families import phi
from ggufkit.families.config.rope import RopeSupport
from ggufkit.families.layers import decoder, mrope
from ggufkit.families.layers.decoder import LAYER
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, Bias, Norm, biases, only
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config


def _is_fused(hparams: Hparams) -> bool:
    """As llama.cpp's converter writes ChatGLM and the first GLM-4 checkpoints."""
    return "blk.0.attn_qkv.weight" in hparams.model.tensors


_FUSED_QKV = {
    "blk.{n}.attn_qkv.weight": Attention(None, "hidden_size qkv_dim"),
    "blk.{n}.attn_qkv.bias": Bias(None, "qkv_dim", optional=True),
}
WEIGHTS = {
    **decoder.ENDS,
    **decoder.NORMS,
    **decoder.ATTENTION,
    **only(lambda hparams: not _is_fused(hparams), decoder.QKV | biases(decoder.QKV, optional=True)),
    **only(_is_fused, _FUSED_QKV),
    **phi.FUSED_FEED_FORWARD,
}
POST_NORMS = {
    "blk.{n}.post_attention_norm.weight": Norm(f"{LAYER}.post_self_attn_layernorm.weight"),
    "blk.{n}.post_ffw_norm.weight": Norm(f"{LAYER}.post_mlp_layernorm.weight"),
}
# llama.cpp asks for that precision after it has added an adapter's product, and then fails an assertion.
SUMMED_IN_F32 = "blk.{n}.attn_output.weight", "blk.{n}.ffn_down.weight"


def describe_glm4(config: Config, reporter: Reporter) -> Description:
    return decoder.describe_decoder(config, reporter, RopeSupport(partial=True))


def describe_glm(config: Config, reporter: Reporter) -> Description:
    decoder.require_heads_to_fill_hidden_size(config)
    return describe_glm4(config, reporter)


def _attend(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.rms_norm("attn_norm", x))
    q, k = m.rope("interleaved", q, k)
    return m.linear("attn_output", m.attend(q, k, v))


@step("attn_qkv attn_q attn_k attn_v", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    return x + _attend(m, x)


@step("attn_qkv attn_q attn_k attn_v", "attn_output")
def normed_attention(m: Ops, x: Tensor) -> Tensor:
    return x + m.rms_norm("post_attention_norm", _attend(m, x))


@step("ffn_up", "ffn_down")
def normed_feed_forward(m: Ops, x: Tensor) -> Tensor:
    return x + m.rms_norm("post_ffw_norm", phi.fused_glu(m, m.rms_norm("ffn_norm", x)))


GLM = Family(
    title="GLM-4, GLM-Z1, GLM-Edge",
    limits="Of GLM-4-9B, only the `-hf` checkpoints",
    architecture="chatglm",
    model_type="glm",
    classes=("GlmForCausalLM", "GlmModel"),
    weights=WEIGHTS,
    describe=describe_glm,
    graph=decoder.decoder_graph(attention, phi.feed_forward),
    config_defaults={
        "head_dim": 128,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7,
    },
)
GLM4 = GLM.variant(
    architecture="glm4",
    model_type="glm4",
    classes=("Glm4ForCausalLM", "Glm4Model"),
    weights=WEIGHTS | POST_NORMS,
    describe=describe_glm4,
    graph=decoder.decoder_graph(normed_attention, normed_feed_forward),
    aborts_with_lora=SUMMED_IN_F32,
    recognises=lambda model: f"glm4.{mrope.SECTIONS_KEY}" not in model.metadata,  # GLM-4.1V rotates otherwise
)
