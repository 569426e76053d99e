"""A config's rotary settings, in transformers 4's spelling or 5's, as GGUF states them."""

import math
from dataclasses import replace

import numpy as np

from ggufkit.families.parts.family import Description
from ggufkit.format.metadata import f32, string, u32
from ggufkit.format.model import array_tensor
from ggufkit.forward.rope import YARN_FAST_TURNS, YARN_SLOW_TURNS, frequencies, yarn_magnitude
from ggufkit.sources.config import Config


def describe_rope(config: Config, head_length: int) -> Description:
    fields = {**config.section("rope_parameters").fields, **config.section("rope_scaling").fields}
    rope = replace(config, fields=fields)
    base = rope.real("rope_theta", config.real("rope_theta", 10000.0))
    kind = rope.text("rope_type", rope.text("type", "default")).lower()
    settings = {"rope.dimension_count": u32(head_length), "rope.freq_base": f32(base)}
    if kind == "default":
        return Description(settings)
    if kind not in ("linear", "llama3", "yarn"):
        raise config.unsupported(f"the rope scaling {kind!r}")
    original_context = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
    if kind == "llama3":
        divisors = _llama3_divisors(rope, frequencies(base, head_length), original_context)
        return Description(settings, (array_tensor("rope_freqs.weight", divisors),))
    factor = rope.real("factor")
    settings |= {"rope.scaling.type": string(kind), "rope.scaling.factor": f32(factor)}
    if kind == "yarn":
        settings["rope.scaling.original_context_length"] = u32(original_context)
        if not math.isclose(extra := _yarn_attention_factor(rope, factor) / yarn_magnitude(factor), 1):
            settings["rope.scaling.attn_factor"] = f32(extra)
    return Description(settings)


def _llama3_divisors(rope: Config, speeds: np.ndarray, original_context: int) -> np.ndarray:
    """Pairs that turn seldom in the original context slow down by the factor, and quick ones not at all."""
    turns = speeds * original_context / (2 * math.pi)
    bounds = rope.real("low_freq_factor", 1.0), rope.real("high_freq_factor", 4.0)
    return 1 / np.asarray(np.interp(turns, bounds, (1 / rope.real("factor"), 1)))


def _yarn_attention_factor(rope: Config, factor: float) -> float:
    ramp = (
        rope.real("beta_fast", YARN_FAST_TURNS),
        rope.real("beta_slow", YARN_SLOW_TURNS),
        rope.flag("truncate", True),
    )
    if ramp != (YARN_FAST_TURNS, YARN_SLOW_TURNS, True):
        raise rope.unsupported("YaRN with its own beta_fast, beta_slow or truncate")
    magnitude = yarn_magnitude(factor)
    if (above := rope.real("mscale", 0.0)) and (below := rope.real("mscale_all_dim", 0.0)):
        magnitude = yarn_magnitude(factor**above) / yarn_magnitude(factor**below)
    return rope.real("attention_factor", magnitude)
