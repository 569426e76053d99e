"""The memory that llama.cpp needs for a projector, all of which goes to the GPU."""

from contextlib import suppress
from dataclasses import dataclass

from ggufkit.families.projectors import towers_of_model
from ggufkit.families.projectors.loading import as_loaded
from ggufkit.families.projectors.pixels import patch_grid
from ggufkit.families.projectors.spec import VisionHparams
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError

_HUGE_IMAGE = 8192, 8192
_F32_BYTES = 4


@dataclass(frozen=True)
class ProjectorMemory:
    """In bytes. The compute buffer is the vision tower's, and None for one that is not known."""

    weights: int
    compute_buffer: int | None

    @property
    def total(self) -> int:
        return self.weights + (self.compute_buffer or 0)


def projector_memory(projector: Model, flash_attention: bool) -> ProjectorMemory:
    weights, buffer = sum(tensor.byte_count for tensor in projector.tensors.values()), None
    with suppress(GgufkitError):
        buffer = _compute_buffer(as_loaded(projector), flash_attention)
    return ProjectorMemory(weights, buffer)


def _compute_buffer(projector: Model, flash_attention: bool) -> int | None:
    """For the largest tile, since the buffer grows when one comes. It is as large as the largest step."""
    tower = towers_of_model(projector).get("vision")
    if not tower or not tower.tiles or not isinstance(hparams := tower.hparams(projector), VisionHparams):
        return None
    grids = (patch_grid(tile, hparams) for tile in tower.tiles(hparams, _HUGE_IMAGE))
    patches = max(rows * columns for rows, columns in grids)
    is_gated = "v.blk.0.ffn_gate.weight" in projector.tensors
    feed_forward = hparams.intermediate_size * (3 if is_gated else 1)
    attention = 3 * hparams.hidden_size + (0 if flash_attention else hparams.heads * patches)
    # These stay throughout: Qwen2.5-VL's mask of windows, and the embeddings of Qwen3-VL's inner layers.
    mask = patches if hparams.count("n_wa_pattern", 0) else 0
    states = 4 if any(name.startswith("v.deepstack.") for name in projector.tensors) else 3
    return _F32_BYTES * patches * (states * hparams.hidden_size + mask + max(feed_forward, attention))
