"""BERT, RoBERTa and XLM-RoBERTa, as embedding models and rerankers."""

from dataclasses import replace

from gguf import PoolingType

from ggufkit.engine.graph import Graph, Ops, Stack, Tensor, step
from ggufkit.families.layers import classifier
from ggufkit.families.layers.decoder import GELU, require_activation
from ggufkit.families.spec import Description, Family
from ggufkit.families.table import (
    Attention,
    Bias,
    Embedding,
    FeedForward,
    Norm,
    Parameter,
    Table,
    first_of,
    with_biases,
)
from ggufkit.format import model
from ggufkit.format.metadata import Metadata, boolean, f32, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config
from ggufkit.vocab.llama_cpp.pairs import DOCUMENT_TYPE_KEY
from ggufkit.vocab.llama_cpp.special_tokens import token_id_key

TOKEN_TYPES = "tokenizer.ggml.token_type_count"
# RoBERTa counts positions from after its padding id and llama.cpp from 0, so those rows go. This records it.
DROPPED_POSITIONS = "dropped_position_count"
_APPLIED_TYPE = "applied_document_type"  # never in a file: it makes our engine run a reranker as its source


class BertHparams(classifier.ClassifierHparams):
    @property
    def token_types(self) -> int:
        return self.model.metadata.scalar(TOKEN_TYPES, int)


def document_type(reranker: model.Model) -> int:
    """The token type that the source gives a document. Other converters do not record it."""
    metadata = reranker.metadata
    if reranker.purpose != "reranker" or metadata.scalar(TOKEN_TYPES, int, 0) < 2:
        return 0
    is_wordpiece = metadata.optional("tokenizer.ggml.model", str) == "bert"
    return min(
        metadata.scalar(DOCUMENT_TYPE_KEY, int, int(is_wordpiece)), metadata.scalar(TOKEN_TYPES, int) - 1
    )


def segment_warning(reranker: model.Model) -> str | None:
    if not document_type(reranker):
        return None
    return (
        "The source marks a document's tokens with a second segment type (token_type_ids), and llama.cpp "
        "gives every token the first. So scores and rankings differ from the source's. "
        "`gguf eval` measures how far."
    )


def with_segments(reranker: model.Model) -> model.Model:
    """For our engine alone, which then gives the tokens after the first separator their own type."""
    applied = {f"{reranker.architecture}.{_APPLIED_TYPE}": u32(document_type(reranker))}
    return replace(reranker, metadata=Metadata(reranker.metadata | applied))


def drop_positions(table: model.Tensor, hparams: BertHparams) -> model.Tensor:
    dropped = hparams.count(DROPPED_POSITIONS, 0)
    return table.rows(dropped, table.row_count)


def norm_weights(name: str, module: str) -> Table:
    return {
        f"{name}.weight": Norm(first_of(f"{module}.LayerNorm.weight", f"{module}.LayerNorm.gamma")),
        f"{name}.bias": Bias(first_of(f"{module}.LayerNorm.bias", f"{module}.LayerNorm.beta")),
    }


LAYER, ATTN = "encoder.layer.{n}", "encoder.layer.{n}.attention"
ATTENTION = {
    "blk.{n}.attn_q.weight": Attention(f"{ATTN}.self.query.weight", "hidden_size hidden_size"),
    "blk.{n}.attn_k.weight": Attention(f"{ATTN}.self.key.weight", "hidden_size hidden_size"),
    "blk.{n}.attn_v.weight": Attention(f"{ATTN}.self.value.weight", "hidden_size hidden_size"),
    "blk.{n}.attn_output.weight": Attention(f"{ATTN}.output.dense.weight", "hidden_size hidden_size"),
}
FEED_FORWARD = {
    "blk.{n}.ffn_up.weight": FeedForward(
        f"{LAYER}.intermediate.dense.weight", "hidden_size intermediate_size"
    ),
    "blk.{n}.ffn_down.weight": FeedForward(f"{LAYER}.output.dense.weight", "intermediate_size hidden_size"),
}
WEIGHTS = {
    "token_embd.weight": Embedding("embeddings.word_embeddings.weight", "hidden_size vocab_size"),
    "token_types.weight": Embedding(
        "embeddings.token_type_embeddings.weight", "hidden_size token_types", float32=True
    ),
    "position_embd.weight": Embedding(
        "embeddings.position_embeddings.weight", "hidden_size context", drop_positions, float32=True
    ),
    **norm_weights("token_embd_norm", "embeddings"),
    **with_biases(ATTENTION),
    **norm_weights("blk.{n}.attn_output_norm", f"{ATTN}.output"),
    **with_biases(FEED_FORWARD),
    **norm_weights("blk.{n}.layer_output_norm", f"{LAYER}.output"),
    **classifier.DENSE,
    "cls.bias": Parameter(None, optional=True),
    **classifier.OUTPUT,
    **classifier.OUTPUT_BIAS,
}


def describe_encoder(config: Config, epsilon: str, dropped_positions: int = 0) -> Description:
    if config.flag("is_decoder", False):
        raise config.unsupported("a decoder (is_decoder)")
    hparams = {
        "block_count": u32(config.count("num_hidden_layers")),
        "context_length": u32(max(config.count("max_position_embeddings") - dropped_positions, 0)),
        "embedding_length": u32(config.count("hidden_size")),
        "feed_forward_length": u32(config.count("intermediate_size")),
        "attention.head_count": u32(config.count("num_attention_heads")),
        "attention.layer_norm_epsilon": f32(config.real(epsilon)),
        "attention.causal": boolean(False),
    }
    return Description(hparams)


def describe_bert(config: Config, reporter: Reporter, dropped_positions: int = 0) -> Description:
    require_activation(config, "hidden_act", GELU)
    if (positions := config.text("position_embedding_type", "absolute")) != "absolute":
        raise config.unsupported(f"{positions} position embeddings")
    return replace(
        describe_encoder(config, "layer_norm_eps", dropped_positions),
        other_keys={TOKEN_TYPES: u32(config.count("type_vocab_size"))},
    )


def describe_roberta(config: Config, reporter: Reporter) -> Description:
    dropped = max(int(config.real("pad_token_id", 1)) + 1, 0)
    return describe_bert(config, reporter, dropped) | {DROPPED_POSITIONS: u32(dropped)}


def token_types(m: Ops) -> Tensor:
    return m.tensor("token_types").reshape(-1, m.hparams.hidden_size)


@step()
def embed(m: Ops, ids: Tensor) -> Tensor:
    """llama.cpp gives every token the first type."""
    types = token_types(m)[0]
    if second := m.hparams.count(_APPLIED_TYPE, 0):
        keys = m.hparams.model.metadata
        ends = (
            ids == keys.scalar(token_id_key("eos"), int, keys.scalar(token_id_key("sep"), int, -1))
        ).long()
        types = token_types(m)[m.weights.device.upload(second * (ends.cumsum(1) > ends))]
    x = m.embed("token_embd", ids) + types
    return m.layer_norm("token_embd_norm", x + m.tensor("position_embd")[m.tokens.positions])


@step("attn_q attn_k attn_v", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("attn_output_norm", x + m.linear("attn_output", m.attend(*m.qkv(x), causal=False)))


@step("ffn_up", "ffn_down")
def feed_forward(m: Ops, x: Tensor) -> Tensor:
    return m.layer_norm("layer_output_norm", x + m.linear("ffn_down", m.gelu(m.linear("ffn_up", x))))


@step()
def head(m: Ops, x: Tensor) -> Tensor:
    if not classifier.ranks(m):
        return m.pool(x)
    x = m.pool(x, PoolingType.CLS)
    return classifier.project(m, "cls.output", classifier.project(m, "cls", x).tanh() if m.has("cls") else x)


def _classifier(dense: str, output: str) -> dict[str, str]:
    modules = {"cls": dense, "cls.output": output}
    return {
        f"{name}.{part}": f"{module}.{part}"
        for name, module in modules.items()
        for part in ("weight", "bias")
    }


BERT = Family(
    title="BERT",
    limits="Uncased vocabularies only. See [Embedding models and rerankers](retrieval.md)",
    tested_on="sentence-transformers/all-MiniLM-L6-v2, cross-encoder/ms-marco-MiniLM-L6-v2",
    architecture="bert",
    model_type="bert",
    classes=("BertModel", "BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification"),
    weights=WEIGHTS,
    describe=describe_bert,
    graph=Graph((Stack(embed, (attention, feed_forward), None),), head),
    hparams=BertHparams,
    config_defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    },
    body_prefix="bert.",
    buffers=(r"embeddings\.(position_ids|token_type_ids)$",),
    left_out={
        r"^(cls\.predictions|lm_head)\.": "the masked-language-model head",
        r"^cls\.seq_relationship\.": "the next-sentence head",
        r"\bpooler\.dense\.": "the pooler layer, which sentence-transformers does not use",
    },
    only_embeds=True,
    classifier=_classifier("pooler.dense", "classifier"),
    config_keys="position_embedding_type",
)
XLM_ROBERTA = BERT.variant(
    title="XLM-RoBERTa",
    tested_on="FacebookAI/xlm-roberta-base",
    model_type="xlm-roberta",
    classes=("XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"),
    describe=describe_roberta,
    body_prefix="roberta.",
    classifier=_classifier("classifier.dense", "classifier.out_proj"),
)
ROBERTA = XLM_ROBERTA.variant(
    title="RoBERTa",
    limits="Not with a cased WordPiece vocabulary, as KLUE's has",
    tested_on="FacebookAI/roberta-base, ibm-granite/granite-embedding-30m-english",
    model_type="roberta",
    classes=("RobertaModel", "RobertaForMaskedLM", "RobertaForSequenceClassification"),
)
