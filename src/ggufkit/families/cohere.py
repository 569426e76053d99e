"""Command R and Aya, in which attention and the MLP share one norm. Cohere 2 adds sliding layers."""

from ggufkit.engine.graph import Condition, Graph, Ops, Tensor, step
from ggufkit.engine.hparams import Hparams
from ggufkit.families.config.rope import PLAIN_ROPE
from ggufkit.families.config.windows import describe_period, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import LAYER, MLP, SELF_ATTN
from ggufkit.families.layers.transforms import with_zeros
from ggufkit.families.spec import Assembly, Description, Family, Stored
from ggufkit.families.table import Norm, only
from ggufkit.format import model
from ggufkit.format.metadata import f32, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_QK_NORM_LAYERS = 64  # llama.cpp loads the norms in a model at least as deep as Command R+, and in no other
_MATRICES = [f"{SELF_ATTN}.{name}_proj" for name in "qkvo"]
_MATRICES += [f"{MLP}.{name}_proj" for name in ("gate", "up", "down")]


def _norm(module: str, *others: str) -> Assembly:
    """Some checkpoints have biases of zero in these modules. llama.cpp has none."""

    def assemble(stored: Stored, hparams: Hparams) -> model.Tensor:
        biases = [stored.take(name) for name in map("{}.bias".format, (module, *others)) if name in stored]
        return with_zeros(stored.take(f"{module}.weight"), biases)

    return assemble


WEIGHTS = {
    **decoder.TIED_EMBEDDING,
    "output_norm.weight": Norm(_norm("model.norm")),
    "blk.{n}.attn_norm.weight": Norm(_norm(f"{LAYER}.input_layernorm", *_MATRICES)),
    **decoder.ATTENTION | decoder.FEED_FORWARD,
}
QK_NORM = {
    "blk.{n}.attn_q_norm.weight": Norm(f"{SELF_ATTN}.q_norm.weight", "head_dim heads"),
    "blk.{n}.attn_k_norm.weight": Norm(f"{SELF_ATTN}.k_norm.weight", "head_dim kv_heads"),
}


class Cohere2Hparams(Hparams):
    default_period = 4


def _describe(config: Config, reporter: Reporter) -> Description:
    decoder.require_tied_embeddings(config)
    decoder.require_heads_to_fill_hidden_size(config)
    if not config.real("logit_scale"):  # llama.cpp takes 0 for none
        raise config.unsupported("a logit_scale of 0")
    description = decoder.with_layer_norm(decoder.describe_decoder(config, reporter, PLAIN_ROPE), config)
    return description | {"logit_scale": f32(config.real("logit_scale"))}


def describe_cohere(config: Config, reporter: Reporter) -> Description:
    layers, has_norms = config.count("num_hidden_layers"), config.flag("use_qk_norm", False)
    if has_norms != (layers >= _QK_NORM_LAYERS):
        hint = f"It has QK norms in every model of {_QK_NORM_LAYERS} layers or more, and in no other."
        raise config.unsupported(f"{layers} layers {'with' if has_norms else 'without'} use_qk_norm", hint)
    return _describe(config, reporter)


def describe_cohere2(config: Config, reporter: Reporter) -> Description:
    usual = Cohere2Hparams.default_period
    period = usual if "layer_types" in config else config.count("sliding_window_pattern", usual)
    window = {"attention.sliding_window": u32(config.count("sliding_window"))}
    return (
        _describe(config, reporter) | window | describe_period(config, sliding_layers(config, period), usual)
    )


@step("output")
def head(m: Ops, x: Tensor) -> Tensor:
    output = decoder.head.forward(m, x)
    is_pooled = m.hparams.model.purpose in model.POOLED
    return output if is_pooled else output.mul_(m.hparams.real("logit_scale", 0.0) or 1.0)


def _graph(rotates: Condition) -> Graph:
    @step("attn_q attn_k attn_v ffn_gate ffn_up", "attn_output", "ffn_down")
    def layer(m: Ops, x: Tensor) -> Tensor:
        normed = m.layer_norm("attn_norm", x)
        q, k, v = m.qkv(normed)
        if m.has("attn_q_norm"):
            q = m.layer_norm(None, q) * m.tensor("attn_q_norm")
            k = m.layer_norm(None, k) * m.tensor("attn_k_norm")
        if rotates(m.hparams):
            q, k = m.rope("interleaved", q, k)
        return x + m.linear("attn_output", m.attend(q, k, v)) + decoder.glu(m, m.silu, normed)

    return decoder.decoder_graph(layer, norm=decoder.final_layer_norm, head=head)


COHERE = Family(
    title="Command R, R+, R7B and A, Aya",
    limits="Needs tied embeddings. QK norms go with 64 layers or more, as in Command R+",
    architecture="command-r",
    model_type="cohere",
    classes=("CohereForCausalLM", "CohereModel"),
    weights=WEIGHTS | only(lambda hparams: hparams.layers >= _QK_NORM_LAYERS, QK_NORM),
    describe=describe_cohere,
    graph=_graph(rotates=lambda layer: True),
    old_fields={"model_max_length": "max_position_embeddings"},  # 131,072 beside 8,192 in the first releases
    config_keys="layer_norm_eps use_qk_norm",
    config_defaults={
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
    },
)
COHERE2 = COHERE.variant(
    architecture="cohere2",
    model_type="cohere2",
    classes=("Cohere2ForCausalLM", "Cohere2Model"),
    weights=WEIGHTS,
    describe=describe_cohere2,
    graph=_graph(rotates=lambda layer: layer.is_sliding),
    hparams=Cohere2Hparams,
    old_fields={},
    config_keys="""
        layer_norm_eps use_qk_norm sliding_window_pattern layer_switch order_of_interleaved_layers rotary_pct
        position_embedding_type use_embedding_sharing use_gated_activation use_parallel_block
        use_parallel_embedding
    """,
    config_defaults={"rope_theta": 10000.0, "sliding_window": 4096},
)
