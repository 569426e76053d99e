"""The hyperparameters of a model, from its GGUF metadata alone and with llama.cpp's defaults."""

import math
from dataclasses import dataclass
from typing import Self, cast

from ggufkit.format.metadata import ValueType
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError

# YaRN leaves a frequency alone above the first of these turns in the original context, and
# divides it fully below the second.
YARN_BETA_FAST = 32.0
YARN_BETA_SLOW = 1.0
LATENT_HEADS = 4  # that attend at once, since in latent attention each is as wide as the latent
PERIOD_KEY = "attention.sliding_window_pattern"


def yarn_mscale(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def slides_in_period(layer: int, period: int) -> bool:
    """The last layer of each period has full attention. With a period of 0, none has."""
    return period == 0 or (layer + 1) % period != 0


@dataclass(frozen=True)
class Rope:
    dim: int  # how much of each head rotates
    base: float
    scaling: str  # none, linear, longrope or yarn
    factor: float
    original_context: int
    attention_factor: float
    beta_fast: float = YARN_BETA_FAST
    beta_slow: float = YARN_BETA_SLOW
    axes: tuple[int, ...] = ()  # M-RoPE: whether each pair follows an image token's time, row or column


@dataclass(frozen=True)
class LayerCache:
    """What a layer keeps in the KV cache for one sequence. Sizes are counts of values."""

    kv_dim: int = 0  # of each token's keys, and again of its values
    window: int = 0  # only so many tokens are kept, unless it is 0
    state: int = 0  # the whole of a recurrent layer's state
    shared: bool = False  # later layers attend to these keys and values, and keep none
    has_values: bool = True  # or else the keys serve as the values too


def count_key(name: str, default: int | None = None) -> int:
    """An attribute of `Hparams` that reads this key whenever it is used."""
    return cast(int, property(lambda hparams: hparams.count(name, default)))


def real_key(name: str, default: float) -> float:
    return cast(float, property(lambda hparams: hparams.real(name, default)))


class Hparams:
    """As one layer sees them. A family subclasses this for what llama.cpp fixes in its code."""

    key_prefix = ""  # between the architecture and a key's name
    layers = count_key("block_count")
    context = count_key("context_length")
    hidden_size = count_key("embedding_length")
    intermediate_size = count_key("feed_forward_length")
    heads = count_key("attention.head_count")
    experts = count_key("expert_count", 0)
    experts_used = count_key("expert_used_count")
    logit_softcap = 0.0  # which means none
    residual_scale = 1.0  # of what each residual step adds
    is_chunked = False  # a window ends at the start of a chunk of its length, and does not slide
    has_bidirectional_images = False  # an image's tokens attend to all of each other
    caches_unused_layers = False  # llama.cpp gives a cache to prediction layers that it never runs
    # What llama.cpp takes for a sliding window's keys where they are absent. With no period, no layer slides.
    default_period: int | None = None
    default_window: int | None = None

    def __init__(self, model: Model, layer: int = 0) -> None:
        self.model = model
        self.layer = layer

    def at(self, layer: int) -> Self:
        return type(self)(self.model, layer)

    def key(self, name: str) -> str:
        return f"{self.model.architecture}.{self.key_prefix}{name}"

    def count(self, name: str, default: int | None = None) -> int:
        """A whole number, or this layer's item of an array. Without a default, it must be positive."""
        number = self.model.hparam(self.key_prefix + name, default or 0, self.layer)
        if default is None and number <= 0:
            raise GgufkitError(f"The key {self.key(name)} is missing or zero.")
        return number

    def real(self, name: str, default: float | None = None) -> float:
        return self.model.metadata.scalar(self.key(name), float, ... if default is None else default)

    @property
    def vocab_size(self) -> int:
        if "tokenizer.ggml.tokens" not in self.model.metadata:
            return self.count("vocab_size")
        return len(self.model.metadata.array("tokenizer.ggml.tokens", ValueType.STRING))

    @property
    def activation_size(self) -> int:
        """The most values that a token's hidden states have between two steps."""
        return self.hidden_size

    @property
    def rms_epsilon(self) -> float:
        return self.real("attention.layer_norm_rms_epsilon")

    @property
    def kv_heads(self) -> int:
        shared = self.count("attention.head_count_kv", 0) or self.heads
        if self.heads % shared:
            raise GgufkitError(
                f"The model's {self.heads} attention heads cannot share {shared} key/value heads evenly."
            )
        return shared

    @property
    def head_dim(self) -> int:
        return self.count("attention.key_length", 0) or self.hidden_size // self.heads

    @property
    def q_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_dim(self) -> int:
        return self.q_dim + 2 * self.kv_dim

    @property
    def attention_scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def is_sliding(self) -> bool:
        """Most loaders read one period, and ignore an array."""
        stated = self.model.metadata.get(self.key(PERIOD_KEY))
        if (period := self.default_period) and stated and stated.item_type is None:
            period = self.count(PERIOD_KEY, 0)
        return period is not None and slides_in_period(self.layer, period)

    @property
    def window(self) -> int:
        """How many tokens, its own included, a token attends to in this layer. 0 means all."""
        return self.count("attention.sliding_window", self.default_window) if self.is_sliding else 0

    @property
    def cache(self) -> LayerCache:
        return LayerCache(self.kv_dim, self.window)

    @property
    def expert_size(self) -> int:
        return self.count("expert_feed_forward_length", 0) or self.intermediate_size

    @property
    def rope(self) -> Rope:
        base = self.real("rope.freq_base", 10000.0)
        return Rope(
            dim=self.count("rope.dimension_count", self.head_dim),
            base=self.real("rope.freq_base_swa", base) if self.window else base,
            scaling=self.model.metadata.scalar(self.key("rope.scaling.type"), str, "linear"),
            factor=self.real("rope.scaling.factor", self.real("rope.scale_linear", 0.0)) or 1.0,
            original_context=self.count("rope.scaling.original_context_length", self.context),
            attention_factor=self.real("rope.scaling.attn_factor", 1.0),
        )

    @property
    def rope_pairs(self) -> int:
        return self.rope.dim // 2
