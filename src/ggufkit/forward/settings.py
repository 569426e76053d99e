"""The hyperparameters of a model, from its GGUF metadata alone and with llama.cpp's defaults."""

from dataclasses import dataclass

from ggufkit.format.metadata import ValueType
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError


@dataclass(frozen=True)
class Rope:
    length: int  # how much of each head rotates
    base: float
    scaling: str  # none, linear or yarn
    factor: float
    original_context: int
    attention_factor: float


@dataclass(frozen=True)
class Settings:
    layers: int
    context: int
    vocabulary: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_length: int
    epsilon: float
    attention_scale: float
    rope: Rope

    @property
    def q_width(self) -> int:
        return self.heads * self.head_length

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_length

    @property
    def rope_pairs(self) -> int:
        return self.rope.length // 2


def read_settings(model: Model) -> Settings:
    metadata, prefix = model.metadata, model.architecture

    def count(key: str, default: int = 0) -> int:
        if (number := metadata.scalar(f"{prefix}.{key}", int, default)) <= 0:
            raise GgufkitError(f"The key {prefix}.{key} is missing or zero.")
        return number

    def real(key: str, default: float) -> float:
        return metadata.scalar(f"{prefix}.{key}", float, 0.0) or default

    context, width, heads = count("context_length"), count("embedding_length"), count("attention.head_count")
    head_length = count("attention.key_length", width // heads)
    kv_heads = count("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise GgufkitError(
            f"The model's {heads} attention heads cannot share {kv_heads} key/value heads evenly."
        )
    has_tokens = "tokenizer.ggml.tokens" in metadata
    return Settings(
        layers=count("block_count"),
        context=context,
        vocabulary=len(metadata.array("tokenizer.ggml.tokens", ValueType.STRING))
        if has_tokens
        else count("vocab_size"),
        width=width,
        feed_forward=count("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_length=head_length,
        epsilon=metadata.scalar(f"{prefix}.attention.layer_norm_rms_epsilon", float),
        attention_scale=real("attention.scale", head_length**-0.5),
        rope=Rope(
            length=count("rope.dimension_count", head_length),
            base=real("rope.freq_base", 10000.0),
            scaling=metadata.scalar(f"{prefix}.rope.scaling.type", str, "linear"),
            factor=real("rope.scaling.factor", real("rope.scale_linear", 1.0)),
            original_context=count("rope.scaling.original_context_length", context),
            attention_factor=real("rope.scaling.attn_factor", 1.0),
        ),
    )
