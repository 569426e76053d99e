"""Checks of a projector that need only headers: its towers' keys and tensors, and the source's keys."""

import numpy as np

from ggufkit.families.projectors import projector_types, towers_of_model
from ggufkit.families.projectors.loading import key_problems, tower_problems
from ggufkit.format.metadata import Value, boolean
from ggufkit.format.model import Model
from ggufkit.runtime.checks import Finding
from ggufkit.runtime.units import plural

# Converters differ in these, and where one matters, a tensor's shape gives it too.
_IDLE = ("feed_forward_length", "projection_dim", "image_size")
_DECISIVE = ("image_mean", "image_std", "head_count", "block_count", "patch_size", "projector_type")
_FLAGS = dict.fromkeys(("clip.use_gelu", "clip.use_silu"), boolean(False))


def is_complete(model: Model) -> Finding:
    if problems := key_problems(model) or tower_problems(model):
        return "failed", "\n".join(problems)
    types, known = projector_types(model), towers_of_model(model)
    if unknown := [name for modality, name in types.items() if modality not in known]:
        return "not run", f"ggufkit has no table for the projector type {' or '.join(unknown)}"
    return "passed", f"complete for {' and '.join(f'{name} ({kind})' for kind, name in types.items())}"


def has_settings_of(model: Model, source: Model) -> Finding:
    """Another converter leaves out keys that have llama.cpp's default, so only shared ones are compared."""
    ours, theirs = (_FLAGS | each.metadata for each in (model, source))
    keys = [key for key in theirs if key.startswith("clip.") and key in ours and not key.endswith(_IDLE)]
    differing = [key for key in keys if not _is_close(ours[key], theirs[key])]
    lines = [f"{key} is {_shown(ours[key])}, and the source's {_shown(theirs[key])}" for key in differing]
    if lines:
        return "failed" if any(key.endswith(_DECISIVE) for key in differing) else "warning", "\n".join(lines)
    return "passed", f"{plural(len(keys), 'key')} equal the source's"


def _is_close(ours: Value, theirs: Value) -> bool:
    a, b = np.asarray(ours.plain()), np.asarray(theirs.plain())
    if a.shape == b.shape and a.dtype.kind == b.dtype.kind == "f":
        return bool(np.allclose(a, b, rtol=1e-4, atol=0))
    return bool(ours.plain() == theirs.plain())


def _shown(value: Value) -> str:
    items = np.ravel(value.plain()).tolist()
    return ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item).lower() for item in items)
