"""Checks of a LoRA adapter's file: alone, against a base, and against the adapter that it was made from."""

import math
import re
import statistics

import numpy as np

from ggufkit.families import known_family
from ggufkit.families.lora import HEAD, lora_obstacles
from ggufkit.format.adapter import ALPHA_KEY, INVOCATION_KEY, LORA_A, LORA_B, TYPE_KEY, Pair, lora_pairs
from ggufkit.format.model import Model, Tensor, bits_per_weight
from ggufkit.runtime.checks import Finding
from ggufkit.runtime.errors import listing
from ggufkit.runtime.units import plural

_KEY_TYPES = {ALPHA_KEY: "FLOAT32", INVOCATION_KEY: "UINT32[]"}
_BASE_NAME = "general.base_model.0.name"
_SHOWN_FAULTS = 5
_SIXTEEN_BIT_ERROR = 0.01  # of a product of two bfloat16 factors


def has_sound_factors(adapter: Model) -> Finding:
    metadata, problems = adapter.metadata, []
    if metadata.optional(TYPE_KEY, str) != "lora":
        problems.append(f"{TYPE_KEY} is not lora, which is the only kind that llama.cpp loads")
    for key, kind in _KEY_TYPES.items():
        if key in metadata and metadata[key].type_name != kind:
            return "failed", f"{key} is {metadata[key].type_name}, and llama.cpp needs {kind}"
    if len(adapter.files) > 1:
        problems.append("it is a set of shards, and llama.cpp reads only the first: `gguf merge` joins them")
    pairs = lora_pairs(adapter)
    paired = {name + end for name in pairs for end in (LORA_A, LORA_B)}
    norms = [name for name in adapter.tensors if name.endswith("_norm.weight")]
    if single := [name for name in adapter.tensors if name not in paired and name not in norms]:
        problems.append(f"these tensors are not half of a pair of factors: {listing(single)}")
    if unequal := [name for name, pair in pairs.items() if not pair.base_shape]:
        problems.append(f"the two factors differ in rank or in experts for {listing(unequal)}")
    if problems or not pairs:
        return "failed", "\n".join(problems) or "it has no factors"
    if norms:
        return "warning", f"llama.cpp ignores an adapter's norms: {listing(norms)}"
    if INVOCATION_KEY in metadata:
        return "warning", "it is an aLoRA, which only llama-server activates, a token earlier than PEFT does"
    ranks = sorted({pair.rank for pair in pairs.values()})
    return "passed", f"{plural(len(pairs), 'pair')} of factors, of rank {listing(list(map(str, ranks)))}"


def fits_base(adapter: Model, base: Model) -> Finding:
    """llama.cpp checks neither the count of experts nor that of layers."""
    if base.purpose in ("adapter", "projector"):
        return "failed", f"the base must be a model, and its purpose is {base.purpose}"
    if adapter.architecture != base.architecture:
        return (
            "failed",
            f"it is for the architecture {adapter.architecture}, and the base is {base.architecture}",
        )
    problems, pairs = [], lora_pairs(adapter)
    if (layers := adapter.hparam("block_count")) not in (0, own := _layers(base)):
        problems.append(f"it is for a base of {plural(layers, 'layer')}, and this one has {own}")
    family = known_family(base)
    obstacles = lora_obstacles(family, family.hparams(base), HEAD not in base.tensors) if family else {}
    for name, pair in pairs.items():
        if name in obstacles:
            problems.append(f"it changes {name}, but {obstacles[name]}")
        elif name not in base.tensors:
            problems.append(f"the base has no {name}")
        elif not base.tensors[name].has_shape(pair.base_shape or ()):
            theirs, ours = (list(shape[::-1]) for shape in (base.tensors[name].shape, pair.base_shape or ()))
            problems.append(f"the base's {name} has the shape {theirs}, and the factors give {ours}")
    if problems:
        rest = len(problems) - _SHOWN_FAULTS
        return "failed", "\n".join(problems[:_SHOWN_FAULTS] + [f"and {rest:,} more like these"] * (rest > 0))
    found = f"the base has the {plural(len(pairs), 'tensor')} that it changes"
    wanted, given = adapter.metadata.optional(_BASE_NAME, str), base.metadata.optional("general.name", str)
    if wanted and given and _plain(wanted) != _plain(given):
        return "warning", f"{found}, but is called {given}, and the adapter was made for {wanted}"
    return "passed", found


def _layers(base: Model) -> int:
    """llama.cpp's converter counts prediction layers too."""
    return base.hparam("block_count") - base.hparam("nextn_predict_layers")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def compare_updates(adapter: Model, source: Model) -> tuple[Finding, dict[str, float]]:
    """With each update's relative error. Converters share a scale out differently, so products count."""
    pairs, wanted = lora_pairs(adapter), lora_pairs(source)
    alike = [name for name in pairs if name in wanted and pairs[name].base_shape == wanted[name].base_shape]
    errors = {name: _relative_error(pairs[name], wanted[name]) for name in alike}
    ranked = sorted(errors, key=lambda name: -errors[name])
    far = [name for name in ranked if not errors[name] <= _error_limit(pairs[name].a, pairs[name].b)]
    differences = {
        "updates of the source that the file lacks": [name for name in wanted if name not in pairs],
        "updates that the source lacks": [name for name in pairs if name not in wanted],
        "updates of another shape": [name for name in pairs if name in wanted and name not in alike],
        "further off than rounding explains": [f"{name} {errors[name]:.2%}" for name in far],
    }
    if problems := [f"{what}: {listing(names, 3)}" for what, names in differences.items() if names]:
        return ("failed", "\n".join(problems)), errors
    spread = f"median {statistics.median(errors.values()):.2%}, worst {ranked[0]} {errors[ranked[0]]:.2%}"
    return ("passed", f"relative error of {plural(len(errors), 'update')}: {spread}"), errors


def _error_limit(*factors: Tensor) -> float:
    return max(_SIXTEEN_BIT_ERROR, *(min(0.9, 8 * 2 ** -bits_per_weight([factor])) for factor in factors))


def _relative_error(pair: Pair, wanted: Pair) -> float:
    error = size = 0.0
    for matrix in range(pair.b.matrix_count):
        (left, right), (their_left, their_right) = pair.factors(matrix), wanted.factors(matrix)
        error += _squared_norm(np.hstack([left, -their_left]), np.vstack([right, their_right]))
        size += _squared_norm(their_left, their_right)
    return math.sqrt(max(error, 0.0) / size) if size else float(error > 0)


def _squared_norm(left: np.ndarray, right: np.ndarray) -> float:
    """Of their product, from two matrices of rank × rank."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    return float(((left.T @ left) * (right @ right.T)).sum())
