"""What each layer of a decoder remembers and computes for one token."""

from dataclasses import dataclass

from ggufkit.families import known_family
from ggufkit.families.parts.gemma4_settings import Gemma4Settings
from ggufkit.families.qwen3_5 import HybridSettings
from ggufkit.format.model import Model
from ggufkit.format.rules import is_language_model, model_problems
from ggufkit.forward.settings import Settings
from ggufkit.runtime.errors import GgufkitError

# Not among the families, but known to cache every token in every layer. The keys cannot tell:
# llama.cpp fixes windows and recurrent layers in the code of each architecture.
PLAIN_ARCHITECTURES = (
    *("ernie4_5", "exaone", "gemma", "granite", "granitemoe", "hunyuan-dense", "internlm2", "minicpm"),
    *("qwen2vl", "qwen3vl", "qwen3vlmoe", "smollm3"),
)
_ALWAYS_SLIDING = ("gemma2", "exaone4")  # where llama.cpp does not take a window of 0 to mean none


@dataclass(frozen=True)
class Layer:
    """Sizes are counts of values."""

    heads: int
    head_length: int
    kv_width: int  # of a token's keys, and again of its values
    window: int  # 0 for the whole context
    has_cache: bool  # not so if it is recurrent, or reads an earlier layer's cache
    state: int  # what a recurrent layer keeps for each sequence
    feed_forward: int  # over all the experts that a token uses


@dataclass(frozen=True)
class Decoder:
    width: int
    vocabulary: int
    trained_context: int
    layers: tuple[Layer, ...]


def decoder_of(model: Model) -> Decoder:
    """Raises GgufkitError, with the reason, where a figure would be a guess."""
    if problems := model_problems(model.metadata, model.tensors.values()):
        raise GgufkitError(f"llama.cpp would not load the file: {problems[0]}.")
    if not is_language_model(model.metadata):
        raise GgufkitError("The file is not a language model that ggufkit knows llama.cpp to run.")
    if model.purpose != "decoder":
        raise GgufkitError(f"The estimates are for decoders, and this is an {model.purpose} model.")
    family = known_family(model)
    if not family and model.architecture not in PLAIN_ARCHITECTURES:
        raise GgufkitError(f"ggufkit does not know how llama.cpp caches {model.architecture} models.")
    settings = family.settings(model) if family else Settings(model)
    if model.architecture in _ALWAYS_SLIDING and not settings.count("attention.sliding_window", 1):
        raise GgufkitError("The file gives its sliding layers a window of 0.")
    each = map(settings.at, range(settings.layers))
    layers = [_layer(one) for one in each if not (isinstance(one, HybridSettings) and one.is_prediction)]
    return Decoder(settings.width, settings.vocabulary, settings.context, tuple(layers))


def _layer(settings: Settings) -> Layer:
    state = 0
    if isinstance(settings, HybridSettings) and settings.is_linear:
        state = (settings.taps - 1) * settings.channels + settings.state_length * settings.value_width
    borrows = isinstance(settings, Gemma4Settings) and not settings.has_keys
    return Layer(
        heads=settings.heads,
        head_length=settings.head_length,
        kv_width=settings.kv_width,
        window=settings.window,
        has_cache=not state and not borrows,
        state=state,
        feed_forward=(
            settings.experts_used * settings.expert_width if settings.experts else settings.feed_forward
        ),
    )
