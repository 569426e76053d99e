"""ModernBERT, as an embedding model or a reranker."""

from gguf import PoolingType

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.engine.hparams import PERIOD_KEY
from ggufkit.families.bert import describe_encoder
from ggufkit.families.config.rope import RopeSupport, describe_rope
from ggufkit.families.config.windows import FULL, SLIDING, sliding_layers
from ggufkit.families.layers import classifier
from ggufkit.families.layers.decoder import GELU, require_activation
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import Attention, Embedding, FeedForward, Norm, Parameter
from ggufkit.format.metadata import u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config
from ggufkit.sources.reranker import is_classifier

_PERIOD = 3
LAYER = "layers.{n}"
WEIGHTS = {
    "token_embd.weight": Embedding("embeddings.tok_embeddings.weight", "hidden_size vocab_size"),
    "token_embd_norm.weight": Norm("embeddings.norm.weight"),
    "output_norm.weight": Norm("final_norm.weight"),
    "blk.{n}.attn_norm.weight": Norm(f"{LAYER}.attn_norm.weight", when=lambda hparams: hparams.layer > 0),
    "blk.{n}.attn_qkv.weight": Attention(f"{LAYER}.attn.Wqkv.weight", "hidden_size qkv_dim"),
    "blk.{n}.attn_output.weight": Attention(f"{LAYER}.attn.Wo.weight", "hidden_size hidden_size"),
    "blk.{n}.ffn_norm.weight": Norm(f"{LAYER}.mlp_norm.weight"),
    "blk.{n}.ffn_up.weight": FeedForward(f"{LAYER}.mlp.Wi.weight", "hidden_size 2*intermediate_size"),
    "blk.{n}.ffn_down.weight": FeedForward(f"{LAYER}.mlp.Wo.weight", "intermediate_size hidden_size"),
    **classifier.DENSE,
    "cls.norm.weight": Parameter(None, optional=True),
    **classifier.OUTPUT,
    **classifier.OUTPUT_BIAS,
}


class ModernBertHparams(classifier.ClassifierHparams):
    default_window = 0

    @property
    def is_sliding(self) -> bool:
        """The first layer of each period has full attention, and not the last."""
        period = self.count(PERIOD_KEY, _PERIOD)
        return period == 0 or self.layer % period != 0


def _respell(config: Config) -> Config:
    """transformers 4 has a rope base for each type of layer, and a period in place of their list."""
    usual, stated = config.real("global_rope_theta", 160000.0), config.section("rope_parameters")
    bases = {
        FULL: usual,
        SLIDING: config.with_defaults({"local_rope_theta": 1e4}).real("local_rope_theta", usual),
    }
    rope = {kind: {"rope_theta": base, **stated.section(kind).fields} for kind, base in bases.items()}
    period, layers = (
        config.count("global_attn_every_n_layers", _PERIOD),
        config.count("num_hidden_layers", 22),
    )
    types = config.texts("layer_types") or [SLIDING if layer % period else FULL for layer in range(layers)]
    return config.with_fields(rope_parameters=rope, layer_types=types)


def _require_runnable_head(config: Config) -> None:
    if (pooling := config.text("classifier_pooling", "cls")) != "mean":
        hint = "Its ModernBERT reranker always scores the mean of the tokens."
        raise config.unsupported(f"the classifier_pooling {pooling!r}", hint)
    if config.flag("classifier_bias", False):
        raise config.unsupported("a bias in the head (classifier_bias)")
    require_activation(config, "classifier_activation", GELU)


def describe_modernbert(config: Config, reporter: Reporter) -> Description:
    require_activation(config, "hidden_activation", GELU)
    if biases := [
        field for field in ("attention_bias", "mlp_bias", "norm_bias") if config.flag(field, False)
    ]:
        raise config.unsupported(f"biases ({', '.join(biases)})")
    if is_classifier(config):
        _require_runnable_head(config)
    head_dim = config.count("hidden_size") // config.count("num_attention_heads")
    full, local = (describe_rope(config, head_dim, RopeSupport(kinds=()), kind) for kind in (FULL, SLIDING))
    description = describe_encoder(config, "norm_eps") | full.hparams
    if not any(sliding := sliding_layers(config, _PERIOD)):
        return description
    period = [*sliding, False].index(False, 1)
    if sliding != [layer % period != 0 for layer in range(len(sliding))]:
        raise config.unsupported("layer_types in which full attention does not begin equal runs of layers")
    return description | {
        "attention.sliding_window": u32(config.count("local_attention")),
        PERIOD_KEY: u32(period),
        "rope.freq_base_swa": local.hparams["rope.freq_base"],
    }


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    return m.layer_norm("token_embd_norm", m.embed("token_embd", ids))


@step("attn_qkv", "attn_output", residual=True)
def attention(m: Ops, x: Tensor) -> Tensor:
    q, k, v = m.qkv(m.layer_norm("attn_norm", x) if m.has("attn_norm") else x)
    q, k = m.rope("neox", q, k)
    return x + m.linear("attn_output", m.attend(q, k, v, causal=False))


@step("ffn_up", "ffn_down", residual=True)
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    gate, up = m.linear("ffn_up", m.layer_norm("ffn_norm", x)).chunk(2, dim=-1)
    return x + m.linear("ffn_down", m.gelu(gate) * up)


@step()
def final_norm(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("output_norm", x)


@step()
def head(m: Ops, x: Tensor) -> Tensor:
    if not classifier.ranks(m):
        return m.pool(x)
    x = m.pool(x, PoolingType.MEAN)
    if m.has("cls"):
        x = m.gelu(classifier.project(m, "cls", x))
        x = m.layer_norm("cls.norm", x) if m.has("cls.norm") else x
    return classifier.project(m, "cls.output", x)


MODERNBERT = Family(
    title="ModernBERT",
    limits="No biases or RoPE scaling. A reranker must pool by the mean",
    tested_on="answerdotai/ModernBERT-base",
    architecture="modern-bert",
    model_type="modernbert",
    classes=("ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification"),
    weights=WEIGHTS,
    describe=describe_modernbert,
    graph=Graph((Stack(embed, (attention, feed_forward), final_norm),), head),
    hparams=ModernBertHparams,
    respell=_respell,
    config_defaults={
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
    },
    left_out={r"^(head|decoder)\.": "the masked-language-model head"},
    only_embeds=True,
    classifier={
        "cls.weight": "head.dense.weight",
        "cls.norm.weight": "head.norm.weight",
        "cls.output.weight": "classifier.weight",
        "cls.output.bias": "classifier.bias",
    },
    config_keys="""
        classifier_activation classifier_bias classifier_pooling decoder_bias deterministic_flash_attn
        global_attn_every_n_layers global_rope_theta local_rope_theta hidden_activation layer_norm_eps
        norm_bias position_embedding_type reference_compile repad_logits_with_grad sparse_prediction
        sparse_pred_ignore_index
    """,
)
