"""A config's rope parameters, in transformers 4's spelling or 5's, as GGUF states them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.engine.hparams import YARN_BETA_FAST, YARN_BETA_SLOW, yarn_mscale
from ggufkit.families.config.windows import FULL, SLIDING
from ggufkit.families.spec import Description
from ggufkit.format.metadata import Value, f32, string, u32
from ggufkit.format.model import Tensor, array_tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config

ATTENTION_FACTOR = "rope.scaling.attn_factor"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
ORIGINAL = "original_max_position_embeddings"
ORIGINAL_STATED = "original_is_stated"  # or else it is max_position_embeddings
UNSCALED = ("default", "mrope")  # the second is Qwen2-VL's earlier name for it
_STILL = 1e30  # a factor that stops a pair from turning


@dataclass(frozen=True)
class RopeSupport:
    """What an architecture's loader reads.

    Every one runs the kinds linear and yarn. llama3 and proportional need the tensor rope_freqs,
    and longrope needs rope_factors_short and rope_factors_long.
    """

    kinds: tuple[str, ...] = ("linear", "yarn")
    partial: bool = False  # a head may rotate only its first values
    yarn_keys: bool = False  # yarn_beta_fast, yarn_beta_slow and yarn_log_multiplier
    rounds_ramp: bool = False  # accept `truncate: false`, although llama.cpp rounds the ends of YaRN's ramp


PLAIN_ROPE = RopeSupport()
LLAMA_ROPE = RopeSupport(("linear", "yarn", "llama3"))


def rope_fields(config: Config, layer_type: str | None = None) -> Config:
    """The parameters in transformers 5's spelling, with `rope_type` and `rope_theta` always there.

    `layer_type` is for the families that give them for each type of layer. In transformers 4,
    sliding layers have `rope_local_base_freq` and no scaling.
    """
    parameters = config.section("rope_parameters")
    if layer_type:
        parameters = parameters.section(layer_type)
    elif any(isinstance(value, dict) for value in parameters.fields.values()):
        raise config.unsupported("rope parameters for each type of layer")
    sections = [parameters] if layer_type == SLIDING else [parameters, config.section("rope_scaling")]
    fields = {
        "rope_type": "default",
        "rope_theta": config.real("rope_local_base_freq" if layer_type == SLIDING else "rope_theta", 10000.0),
        "partial_rotary_factor": config.real("partial_rotary_factor", 1.0),
    }
    for section in sections:
        fields |= {key: value for key, value in section.fields.items() if key in section}
        if kind := section.text("rope_type", section.text("type", "")).lower():
            fields["rope_type"] = "default" if kind in UNSCALED else kind
    if fields["rope_type"] in ("su", "yarn") and "long_factor" in fields:  # Phi-3's earlier names for it
        fields["rope_type"] = "longrope"
    if ORIGINAL in config and not layer_type:
        fields[ORIGINAL] = config.count(ORIGINAL)
    fields[ORIGINAL_STATED] = ORIGINAL in fields
    return replace(config, fields={ORIGINAL: config.count("max_position_embeddings"), **fields})


def widest_rope(config: Config) -> Config:
    """The parameters of the layers that attend to the whole context."""
    parameters = config.section("rope_parameters")
    return rope_fields(config, FULL if FULL in parameters or SLIDING in parameters else None)


def has_one_rope(config: Config) -> bool:
    """Whether it has `rope_parameters`, and not for each type of layer."""
    parameters = config.section("rope_parameters")
    return bool(parameters.fields) and FULL not in parameters and SLIDING not in parameters


def frequencies(base: float, dim: int) -> np.ndarray:
    """Radians per position, for each pair of a head."""
    return np.power(base, -np.arange(0, dim, 2) / dim)


def describe_rope(
    config: Config, head_dim: int, support: RopeSupport = LLAMA_ROPE, layer_type: str | None = None
) -> Description:
    rope = rope_fields(config, layer_type)
    kind = rope.text("rope_type")
    if kind == "dynamic" and layer_type != SLIDING:  # it changes nothing within max_position_embeddings
        kind = "default"
    if kind not in ("default", *support.kinds):
        raise config.unsupported(f"the rope scaling {kind!r}")
    dim = head_dim if kind == "proportional" else _rotary_dim(rope, head_dim, support)
    base, original_context = rope.real("rope_theta"), rope.count("original_max_position_embeddings")
    hparams = {"rope.dimension_count": u32(dim), "rope.freq_base": f32(base)}
    if kind == "default":
        return Description(hparams)
    if kind == "llama3":
        freq_factors = _llama3_freq_factors(rope, frequencies(base, dim), original_context)
        return Description(hparams, (array_tensor("rope_freqs.weight", freq_factors),))
    if kind == "proportional":
        turning = np.arange(dim // 2) < rope.real("partial_rotary_factor") * dim // 2
        freq_factors = np.where(turning, rope.real("factor", 1.0), _STILL)
        return Description(hparams, (array_tensor("rope_freqs.weight", freq_factors),))

    stretch = config.count("max_position_embeddings") / original_context
    factor = rope.real("factor", None if kind == "linear" else stretch)
    if factor <= 0:
        raise config.unsupported(f"the rope scaling factor {factor:g}")
    if kind != "linear":
        hparams[ORIGINAL_CONTEXT] = u32(original_context)
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_context, 2)))
        hparams[ATTENTION_FACTOR] = f32(rope.real("attention_factor", usual))
        return Description(hparams, tuple(_longrope_freq_factors(rope, n, dim) for n in ("long", "short")))
    hparams |= {"rope.scaling.type": string(kind), "rope.scaling.factor": f32(factor)}
    return Description(hparams | (_yarn_hparams(rope, factor, support) if kind == "yarn" else {}))


def _rotary_dim(rope: Config, head_dim: int, support: RopeSupport) -> int:
    share = rope.real("partial_rotary_factor")
    dim = int(head_dim * share)
    if dim != head_dim and not (support.partial and 0 < dim < head_dim and dim % 2 == 0):
        raise rope.unsupported(f"the partial_rotary_factor {share:g}")
    return dim


def _llama3_freq_factors(rope: Config, frequencies: np.ndarray, original_context: int) -> np.ndarray:
    """Pairs that turn seldom in the original context slow down by the factor, and quick ones not at all."""
    turns = frequencies * original_context / (2 * math.pi)
    bounds = rope.real("low_freq_factor", 1.0), rope.real("high_freq_factor", 4.0)
    return np.asarray(1 / np.interp(turns, bounds, (1 / rope.real("factor"), 1)))


def _longrope_freq_factors(rope: Config, which: str, dim: int) -> Tensor:
    freq_factors = rope.fields.get(f"{which}_factor")
    if not (
        isinstance(freq_factors, list)
        and len(freq_factors) == dim // 2
        and all(isinstance(factor, int | float) and factor > 0 for factor in freq_factors)
    ):
        raise GgufkitError(
            f"{rope.path} needs {which}_factor to be {dim // 2} positive numbers, one for each pair."
        )
    return array_tensor(f"rope_factors_{which}.weight", np.array(freq_factors, np.float32))


def _yarn_hparams(rope: Config, factor: float, support: RopeSupport) -> dict[str, Value]:
    fast, slow = rope.real("beta_fast", 0) or YARN_BETA_FAST, rope.real("beta_slow", 0) or YARN_BETA_SLOW
    if (fast, slow) != (YARN_BETA_FAST, YARN_BETA_SLOW) and not support.yarn_keys:
        raise rope.unsupported("YaRN with its own beta_fast or beta_slow")
    if not (rope.flag("truncate", True) or support.rounds_ramp):
        raise rope.unsupported("YaRN without truncate")
    hparams = {}
    if support.yarn_keys:
        hparams = {"rope.scaling.yarn_beta_fast": f32(fast), "rope.scaling.yarn_beta_slow": f32(slow)}

    applied = yarn_mscale(factor)
    if support.yarn_keys and rope.real("mscale", 0.0) and (below := rope.real("mscale_all_dim", 0.0)):
        hparams["rope.scaling.yarn_log_multiplier"] = f32(below)
        applied /= yarn_mscale(factor**below)
    if not math.isclose(extra := yarn_attention_factor(rope, factor) / applied, 1):
        hparams[ATTENTION_FACTOR] = f32(extra)
    return hparams


def yarn_attention_factor(rope: Config, factor: float) -> float:
    """What the source multiplies rotated queries and keys by."""
    usual = yarn_mscale(factor)
    if (above := rope.real("mscale", 0.0)) and (below := rope.real("mscale_all_dim", 0.0)):
        usual = yarn_mscale(factor**above) / yarn_mscale(factor**below)
    return rope.real("attention_factor", usual)
