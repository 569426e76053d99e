"""The buffers that llama.cpp allocates for a context: the caches exactly, and the compute buffer roughly."""

from dataclasses import dataclass

from ggufkit.engine.hparams import Hparams, LayerCache
from ggufkit.families import known_family
from ggufkit.format.header import aligned
from ggufkit.format.model import DEPENDENT, PURPOSE_NAMES, Model, TensorInfo, TensorType, block_length
from ggufkit.format.rules import is_language_model, model_problems
from ggufkit.runtime.errors import GgufkitError, UsageError

# Not among the families, but known to cache every token in every layer. The keys cannot tell:
# llama.cpp fixes windows and recurrent layers in the code of each architecture.
PLAIN_ARCHITECTURES = ("ernie4_5", "gemma", "hunyuan-dense", "internlm2", "minicpm")
CONTEXT_STEP = 256  # llama.cpp rounds the length of every cache up to this
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_UBATCH = 512  # tokens computed at once: llama.cpp's default -ub
_MOST_SLOTS = 256
_F32_BYTES = 4


@dataclass(frozen=True)
class Layer:
    heads: int
    head_dim: int
    intermediate_size: int  # over all the experts that a token uses
    cache: LayerCache
    is_gated: bool


@dataclass(frozen=True)
class Decoder:
    hidden_size: int
    vocab_size: int
    trained_context: int
    layers: tuple[Layer, ...]


def decoder_of(model: Model) -> Decoder:
    """Raises GgufkitError, with the reason, where a figure would be a guess."""
    if problems := model_problems(model.metadata, model.tensors.values()):
        raise GgufkitError(f"llama.cpp would not load the file: {problems[0]}.")
    if model.purpose in DEPENDENT:
        raise GgufkitError(f"This is {PURPOSE_NAMES[model.purpose]}. Give its text model for an estimate.")
    if not is_language_model(model.metadata):
        raise GgufkitError("The file is not a language model that ggufkit knows llama.cpp to run.")
    if model.purpose != "decoder":
        raise GgufkitError(f"The estimates are for decoders, and this is {PURPOSE_NAMES[model.purpose]}.")
    family = known_family(model)
    if not family and model.architecture not in PLAIN_ARCHITECTURES:
        raise GgufkitError(f"ggufkit does not know how llama.cpp caches {model.architecture} models.")
    hparams = family.hparams(model) if family else Hparams(model)
    # Where llama.cpp has a default window, it does not take one of 0 to mean none.
    if hparams.default_window and not hparams.count("attention.sliding_window", 1):
        raise GgufkitError("The file gives its sliding layers a window of 0.")
    layers = [hparams.at(layer) for layer in range(hparams.layers)]
    if family and not hparams.caches_unused_layers:
        layers = list(family.network(model).layers.values())
    return Decoder(hparams.hidden_size, hparams.vocab_size, hparams.context, tuple(map(_layer, layers)))


def _layer(hparams: Hparams) -> Layer:
    size = hparams.experts_used * hparams.expert_size if hparams.experts else hparams.intermediate_size
    tensors, prefix = hparams.model.tensors, f"blk.{hparams.layer}"
    up = tensors.get(f"{prefix}.ffn_up.weight")  # which may hold the gate too
    is_gated = not up or up.row_count != size or f"{prefix}.ffn_gate.weight" in tensors
    return Layer(hparams.heads, hparams.head_dim, size, hparams.cache, is_gated)


@dataclass(frozen=True)
class RunOptions:
    """How llama.cpp is started. `slots` is the number of sequences that share the context."""

    cache_type: str = "f16"
    flash_attention: bool = True
    slots: int = 1

    def __post_init__(self) -> None:
        if self.cache_type not in CACHE_TYPES:
            hint = f"Choose from {', '.join(CACHE_TYPES)}."
            raise UsageError(f"llama.cpp has no cache type {self.cache_type!r}.", hint)
        if block_length(self.tensor_type) > 1 and not self.flash_attention:
            raise UsageError(f"llama.cpp needs flash attention for a {self.cache_type} cache.")
        if not 1 <= self.slots <= _MOST_SLOTS:
            raise UsageError(f"--slots must be from 1 to {_MOST_SLOTS}, not {self.slots}.")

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
    state = _F32_BYTES * options.slots * sum(layer.cache.state for layer in decoder.layers)
    return Buffers(_kv_cache(decoder, context, options), state, _compute_buffer(decoder, context, options))


def _cells(cache: LayerCache, context: int, options: RunOptions) -> int:
    """The tokens that a layer caches. A sliding layer keeps each sequence's window, and one ubatch."""
    tokens = min(context, cache.window * options.slots + _UBATCH) if cache.window else context
    return aligned(tokens, CONTEXT_STEP) if cache.kv_dim else 0


def _kv_cache(decoder: Decoder, context: int, options: RunOptions) -> int:
    size, block = 0, block_length(options.tensor_type)
    layers = [layer for layer in decoder.layers if layer.cache.kv_dim]
    for layer in layers:
        if layer.head_dim % block:
            raise GgufkitError(
                f"llama.cpp cannot give this model a {options.cache_type} cache: "
                f"its heads of {layer.head_dim} values are not whole blocks of {block}."
            )
        # Without flash attention, values are stored transposed, and padded to the largest layer's size.
        v_dim = max(other.cache.kv_dim for other in ([layer] if options.flash_attention else layers))
        shape = layer.cache.kv_dim + v_dim * layer.cache.has_values, _cells(layer.cache, context, options)
        size += TensorInfo("cache", shape, options.tensor_type).byte_count
    return size


def _compute_buffer(decoder: Decoder, context: int, options: RunOptions) -> int:
    """Results reuse each other's memory, so the buffer is as large as the largest step of one ubatch."""
    hidden, mask = 4 * decoder.hidden_size, aligned(context, CONTEXT_STEP)
    steps = [decoder.vocab_size + 2 * decoder.hidden_size]
    for layer in decoder.layers:
        # Flash attention stores no scores, but copies the mask to float16.
        scores = mask // 2 if options.flash_attention else layer.heads * _cells(layer.cache, context, options)
        queries = 0
        if not layer.cache.has_values:  # MLA's queries are large, and leave gaps that the logits cannot use
            queries = 7 * layer.heads * layer.head_dim // 3
            steps.append(decoder.vocab_size + 5 * decoder.hidden_size)
        mlp = (3 if layer.is_gated else 1) * layer.intermediate_size  # a lone activation works in place
        steps += [hidden + mask + scores + queries, hidden + mask // 2 + mlp]
    return _F32_BYTES * min(context, _UBATCH) * max(steps)
