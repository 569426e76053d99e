"""HyperCLOVA X SEED Think, which llama.cpp does not know: a Llama with muP's four multipliers.

That is a Granite. With a norm after each step it is a GLM-4, once the multipliers are folded into weights.
"""

from dataclasses import replace

from ggufkit.engine.hparams import Hparams
from ggufkit.families import glm, granite, llama
from ggufkit.families.config.rope import PLAIN_ROPE
from ggufkit.families.layers import decoder
from ggufkit.families.layers.decoder import LAYER, MLP
from ggufkit.families.spec import Description, Stored, Weight
from ggufkit.families.table import FeedForward, Norm
from ggufkit.format.metadata import f32
from ggufkit.format.model import Tensor
from ggufkit.format.views import computed, joined
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_MULTIPLIERS = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0}


def _attention_multiplier(config: Config) -> float:
    return config.real("attention_multiplier", decoder.head_dim_of(config) ** -0.5)


def describe_as_granite(config: Config, reporter: Reporter) -> Description:
    """Granite divides its logits by `logits_scaling`, where this model multiplies them."""
    scaling = config.real("logits_scaling")
    fields = {
        "attention_multiplier": _attention_multiplier(config),
        "logits_scaling": scaling and 1 / scaling,
    }
    return granite.describe(config.with_fields(**fields), reporter)


def describe_as_glm4(config: Config, reporter: Reporter) -> Description:
    """The `folded` keys are our own. They record by how much weights were scaled."""
    if config.flag("tie_word_embeddings", False) and config.real("embedding_multiplier") != 1:
        raise config.unsupported("an embedding_multiplier with tie_word_embeddings")
    scales = {
        "embedding": config.real("embedding_multiplier"),
        "query": _attention_multiplier(config) * decoder.head_dim_of(config) ** 0.5,
        "residual": config.real("residual_multiplier"),
        "logit": config.real("logits_scaling"),
    }
    description = decoder.describe_decoder(config, reporter, PLAIN_ROPE)
    return description | {f"folded_{name}_scale": f32(scale) for name, scale in scales.items()}


def _folding(name: str, weight: Weight) -> Weight:
    def transform(tensor: Tensor, hparams: Hparams) -> Tensor:
        tensor = weight.transform(tensor, hparams) if weight.transform else tensor
        scale = hparams.real(f"folded_{name}_scale", 1.0)
        return tensor if scale == 1 else computed(tensor, lambda values: values * scale)

    return replace(weight, transform=transform)


def _gate_and_up(stored: Stored, hparams: Hparams) -> Tensor:
    gate, up = (stored.take(f"{MLP}.{name}_proj.weight") for name in ("gate", "up"))
    return joined([gate, up], (gate.row_length, 2 * gate.row_count))


_EMBEDDING, _NORM, _QUERY = "token_embd.weight", "output_norm.weight", "blk.{n}.attn_q.weight"
WEIGHTS = {
    **decoder.ENDS | decoder.NORMS | llama.ATTENTION,
    _EMBEDDING: _folding("embedding", decoder.ENDS[_EMBEDDING]),
    _NORM: _folding("logit", decoder.ENDS[_NORM]),
    _QUERY: _folding("query", llama.ATTENTION[_QUERY]),
    "blk.{n}.ffn_up.weight": FeedForward(_gate_and_up, "hidden_size 2*intermediate_size"),
    "blk.{n}.ffn_down.weight": decoder.FEED_FORWARD["blk.{n}.ffn_down.weight"],
    "blk.{n}.post_attention_norm.weight": _folding("residual", Norm(f"{LAYER}.post_norm1.weight")),
    "blk.{n}.post_ffw_norm.weight": _folding("residual", Norm(f"{LAYER}.post_norm2.weight")),
}

HYPERCLOVAX = replace(
    glm.GLM4,
    title="HyperCLOVA X SEED Think",
    limits="See [Kanana and HyperCLOVA X](#kanana-and-hyperclova-x)",
    model_type="hyperclovax",
    classes=("HyperCLOVAXForCausalLM", "HyperCLOVAXModel"),
    weights=WEIGHTS,
    describe=describe_as_glm4,
    config_keys="attention_multiplier use_post_norm",
    config_defaults={**llama.LLAMA.config_defaults, **_MULTIPLIERS},
)
WITHOUT_POST_NORMS = replace(
    granite.GRANITE,
    **{key: getattr(HYPERCLOVAX, key) for key in ("title", "limits", "tested_on", "model_type", "classes")},
    describe=describe_as_granite,
    when=lambda config: not config.flag("use_post_norm", True),
    config_keys=HYPERCLOVAX.config_keys,
    config_defaults=HYPERCLOVAX.config_defaults,
)
