"""The buffers that llama.cpp allocates for a context: the caches exactly, and the compute buffer roughly."""

from dataclasses import dataclass

from ggufkit.fit.layers import Decoder, Layer
from ggufkit.format.header import aligned
from ggufkit.format.model import TensorInfo, TensorType, block_length
from ggufkit.runtime.errors import GgufkitError

CONTEXT_STEP = 256  # llama.cpp rounds the length of every cache up to this
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_BATCH = 512  # tokens computed at once: llama.cpp's default -ub
_MOST_SLOTS = 256
_FLOAT = 4


@dataclass(frozen=True)
class RunOptions:
    """How llama.cpp is started. `slots` is the number of sequences that share the context."""

    cache_type: str = "f16"
    flash_attention: bool = True
    slots: int = 1

    def __post_init__(self) -> None:
        if self.cache_type not in CACHE_TYPES:
            hint = f"Choose from {', '.join(CACHE_TYPES)}."
            raise GgufkitError(f"llama.cpp has no cache type {self.cache_type!r}.", hint, usage=True)
        if block_length(self.tensor_type) > 1 and not self.flash_attention:
            raise GgufkitError(f"llama.cpp needs flash attention for a {self.cache_type} cache.", usage=True)
        if not 1 <= self.slots <= _MOST_SLOTS:
            raise GgufkitError(f"--slots must be from 1 to {_MOST_SLOTS}, not {self.slots}.", usage=True)

    @property
    def tensor_type(self) -> TensorType:
        return TensorType[self.cache_type.upper()]


@dataclass(frozen=True)
class Buffers:
    """In bytes."""

    kv_cache: int
    recurrent_state: int
    compute_buffer: int

    @property
    def total(self) -> int:
        return self.kv_cache + self.recurrent_state + self.compute_buffer


def buffers_for(decoder: Decoder, context: int, options: RunOptions) -> Buffers:
    state = _FLOAT * options.slots * sum(layer.state for layer in decoder.layers)
    return Buffers(_kv_cache(decoder, context, options), state, _compute_buffer(decoder, context, options))


def _cached_tokens(layer: Layer, context: int, options: RunOptions) -> int:
    """A sliding layer keeps each sequence's window, and room for one batch."""
    tokens = min(context, layer.window * options.slots + _BATCH) if layer.window else context
    return aligned(tokens, CONTEXT_STEP)


def _kv_cache(decoder: Decoder, context: int, options: RunOptions) -> int:
    size, block = 0, block_length(options.tensor_type)
    for layer in decoder.layers:
        if not layer.has_cache:
            continue
        if layer.head_length % block:
            raise GgufkitError(
                f"llama.cpp cannot give this model a {options.cache_type} cache: "
                f"its heads of {layer.head_length} values are not whole blocks of {block}."
            )
        # Without flash attention, values are stored transposed, and as wide as the widest layer's.
        values = max(other.kv_width for other in ([layer] if options.flash_attention else decoder.layers))
        shape = layer.kv_width + values, _cached_tokens(layer, context, options)
        size += TensorInfo("cache", shape, options.tensor_type).byte_count
    return size


def _compute_buffer(decoder: Decoder, context: int, options: RunOptions) -> int:
    """Results reuse each other's memory, so the buffer is as large as the hungriest step of one batch."""
    streams, mask = 4 * decoder.width, aligned(context, CONTEXT_STEP)
    steps = [decoder.vocabulary + 2 * decoder.width]
    for layer in decoder.layers:
        if options.flash_attention:
            scores = mask // 2  # none are stored, but the mask is copied to float16
        else:
            scores = 0 if layer.state else layer.heads * _cached_tokens(layer, context, options)
        steps += [streams + mask + scores, streams + mask // 2 + 3 * layer.feed_forward]
    return _FLOAT * min(context, _BATCH) * max(steps)
