"""What llama.cpp's mtmd needs of a projector's file, and what it puts up with."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ggufkit.families.projectors import projector_types, towers_of_model
from ggufkit.format.metadata import Metadata, ValueType, u32
from ggufkit.format.model import Model
from ggufkit.runtime.errors import GgufkitError

_SIZES = ("embedding_length", "attention.head_count", "feed_forward_length", "block_count", "projection_dim")
_SHARED_KEYS = dict.fromkeys(_SIZES, "UINT32") | {"attention.layer_norm_epsilon": "FLOAT32"}
_KEYS = {
    "vision": _SHARED_KEYS
    | dict.fromkeys(("image_size", "patch_size"), "UINT32")
    | dict.fromkeys(("image_mean", "image_std"), "FLOAT32[]"),
    "audio": _SHARED_KEYS | {"num_mel_bins": "UINT32"},
}
_UP, _DOWN = ".ffn_up.", ".ffn_down."


def key_problems(model: Model) -> list[str]:
    try:
        return list(_key_problems(model))
    except GgufkitError as error:
        return [error.message]


def _key_problems(model: Model) -> Iterator[str]:
    if not (types := projector_types(model)):
        yield "it has no tower: neither clip.has_vision_encoder nor clip.has_audio_encoder is true"
    for modality, name in types.items():
        if not name:
            yield f"the {modality} tower has no type (clip.projector_type)"
        for suffix, wanted in _KEYS[modality].items():
            if not (value := model.metadata.get(key := f"clip.{modality}.{suffix}")):
                yield f"the key {key} is missing"
            elif value.type_name != wanted:
                yield f"{key} is {value.type_name}, and llama.cpp needs {wanted}"
            elif value.item_type is ValueType.FLOAT32 and len(value.data) < 3:
                yield f"{key} is not three numbers"
            elif suffix == "image_std" and not value.data[:3].all():
                yield f"{key} holds a zero, by which llama.cpp would divide"


def as_loaded(model: Model) -> Model:
    """Without two quirks of llama.cpp's converter, both of which its loader gets past.

    Older files have a vision MLP's matrices under each other's names, and some a wrong intermediate size.
    """
    tensors, metadata, hidden_size = model.tensors, Metadata(model.metadata), 0
    with suppress(GgufkitError):
        hidden_size = model.hparam("vision.embedding_length")
    down = tensors.get(f"v.blk.0{_DOWN}weight")
    if down and down.row_length == hidden_size != down.row_count:
        renamed = (replace(tensor, name=_swapped(name)) for name, tensor in tensors.items())
        tensors = {tensor.name: tensor for tensor in renamed}
    if (up := tensors.get(f"v.blk.0{_UP}weight")) and "clip.vision.feed_forward_length" in metadata:
        metadata["clip.vision.feed_forward_length"] = u32(up.row_count)
    return replace(model, metadata=metadata, tensors=tensors)


def _swapped(name: str) -> str:
    if not name.startswith("v.blk."):
        return name
    return name.replace(_UP, _DOWN) if _UP in name else name.replace(_DOWN, _UP)


def tower_problems(model: Model) -> list[str]:
    """Of the towers that are known. llama.cpp ignores a tensor that it does not need."""
    loaded = as_loaded(model)
    try:
        towers = towers_of_model(loaded).values()
        return [problem for tower in towers for problem in tower.tensor_problems(loaded, allow_extra=True)]
    except GgufkitError as error:
        return [error.message]
