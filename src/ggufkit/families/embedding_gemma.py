"""EmbeddingGemma: Gemma 3 with bidirectional attention, and two Dense modules after the pooling."""

from dataclasses import replace

from ggufkit.engine.graph import Ops, Tensor, step
from ggufkit.engine.hparams import count_key
from ggufkit.families import gemma
from ggufkit.families.config.context import scaled_context
from ggufkit.families.config.rope import ATTENTION_FACTOR, PLAIN_ROPE, RopeSupport, describe_rope
from ggufkit.families.config.windows import FULL, SLIDING, describe_period, sliding_layers
from ggufkit.families.layers import decoder
from ggufkit.families.layers.classifier import project
from ggufkit.families.spec import Description
from ggufkit.families.table import Parameter
from ggufkit.format.metadata import boolean, u32
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

DENSE = ("dense_2", "dense_3")  # named after their places among sentence-transformers' modules


class EmbeddingGemmaHparams(gemma.Gemma3Hparams):
    layers_of_27b = 0  # this loader scales the scores of every model alike
    dense_2_outputs = count_key("dense_2_feat_out", 0)
    dense_3_inputs = count_key("dense_3_feat_in", 0)


def describe_embedding_gemma(config: Config, reporter: Reporter) -> Description:
    """Both transformers and llama.cpp take half of the window on each side of a token."""
    head_dim, usual = decoder.head_dim_of(config), EmbeddingGemmaHparams.default_period
    sliding = sliding_layers(config, config.count("sliding_window_pattern", usual))
    window, kinds = config.count("sliding_window"), (FULL, SLIDING)
    reach = window // 2 + 1 if all(sliding) else 0
    if len(set(sliding)) == 1:  # llama.cpp needs layers of both types, so some slide within the whole context
        window, kinds = 2 * scaled_context(config), (kinds[sliding[0]], kinds[sliding[0]])
        sliding = [layer % 2 == 0 for layer in range(len(sliding))]
    hparams = dict(describe_rope(config, head_dim, PLAIN_ROPE, kinds[0]).hparams)
    if ATTENTION_FACTOR in hparams:
        raise config.unsupported("an attention factor in the full-attention layers alone")
    local = describe_rope(config, head_dim, RopeSupport(kinds=()), kinds[1])
    hparams |= {
        "attention.causal": boolean(False),
        "attention.sliding_window": u32(window),
        **describe_period(config, sliding, usual),
        "rope.freq_base_swa": local.hparams["rope.freq_base"],
    }
    description = gemma.describe_gemma(config.with_fields(is_causal=None), EmbeddingGemmaHparams, hparams)
    return replace(description, ignored_window=reach)


@step("attn_q attn_k attn_v", "attn_output")
def attention(m: Ops, x: Tensor) -> Tensor:
    return gemma.attend_with_norms(m, x, causal=False)


@step()
def head(m: Ops, x: Tensor) -> Tensor:
    x = m.pool(x)
    for name in filter(m.has, DENSE):
        x = project(m, name, x)
    return x


EMBEDDING_GEMMA = gemma.GEMMA3.variant(
    title="EmbeddingGemma",
    limits="No SWA if no layer has full attention",
    architecture="gemma-embedding",
    other_model_types=(),
    classes=("Gemma3TextModel", "Gemma3ForCausalLM"),
    when=lambda config: config.flag("use_bidirectional_attention", False),
    weights={name: weight for name, weight in gemma.GEMMA3.weights.items() if name != "output.weight"}
    | {
        "dense_2.weight": Parameter(None, "hidden_size dense_2_outputs", optional=True),
        "dense_3.weight": Parameter(None, "dense_3_inputs hidden_size", optional=True),
    },
    describe=describe_embedding_gemma,
    graph=decoder.decoder_graph(attention, gemma.feed_forward, embed=gemma.embed, head=head),
    hparams=EmbeddingGemmaHparams,
    left_out={r"^lm_head\.weight$": "the output head, which embeddings do not use"},
    only_embeds=True,
    dense=DENSE,
)
