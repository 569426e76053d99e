"""Undoing what MLX changes when it loads a model, and then saves. Its experts are in experts.py."""

import re
from dataclasses import replace

from ggufkit.format.model import Bytes, Tensor
from ggufkit.format.views import computed, transposed
from ggufkit.sources.config import Config

# Qwen3-Next's, Qwen3.5's, LFM2's, Granite's and Nemotron-H's.
_CONVOLUTION = (
    ".linear_attn.conv1d.weight",
    ".conv.conv.weight",
    ".mamba.conv1d.weight",
    ".mixer.conv1d.weight",
)
# transformers stores these norms' weights minus one. The norm within linear attention is not among them.
_SHIFTED_NORM = re.compile(
    r"((model|language_model)\.)*"
    r"(norm|layers\.\d+\.(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm))\.weight"
)
_CONV1D = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def has_mlx_layout(tensors: dict[str, Tensor]) -> bool:
    """The shapes tell, as they tell MLX itself. A file's `format` tag does not outlive every copy."""
    return any(
        (name.endswith(_CONVOLUTION) and _is_channels_last(tensor))
        or (name.endswith(".attn.c_attn.weight") and tensor.row_count == 3 * tensor.row_length)
        for name, tensor in tensors.items()
    )


def _is_channels_last(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and tensor.shape[0] == 1 < tensor.shape[1]


def from_mlx(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """From MLX's layout to transformers'."""
    model_type = config.text("model_type", "")
    if model_type.startswith(("qwen3_5", "qwen3_next")):
        return {name: _unshifted(name, tensor) for name, tensor in tensors.items()}
    if model_type == "gpt2":
        renamed = {re.sub(r"^model\.", "transformer.", name): tensor for name, tensor in tensors.items()}
        return {
            name: replace(transposed(tensor) if _CONV1D.fullmatch(name) else tensor, name=name)
            for name, tensor in renamed.items()
        }
    return {name: _channels_first(name, tensor) for name, tensor in tensors.items()}


def _unshifted(name: str, tensor: Tensor) -> Tensor:
    if _SHIFTED_NORM.fullmatch(name):
        return computed(tensor, lambda values: values - 1)
    return _channels_first(name, tensor)


def _channels_first(name: str, tensor: Tensor) -> Tensor:
    if not name.endswith(_CONVOLUTION) or not _is_channels_last(tensor):
        return tensor
    _, kernel_size, channels = tensor.shape

    def read(start: int, stop: int) -> Bytes:
        return tensor.read(start * kernel_size, stop * kernel_size).reshape(stop - start, -1)

    return replace(tensor, shape=(kernel_size, 1, channels), read=read)
