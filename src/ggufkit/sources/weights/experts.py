"""The layouts of a layer's experts: separate, stacked, listed or fused.

The families read a separate gate, up and down projection for each expert, except gpt-oss, which is fused.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Bytes, Tensor
from ggufkit.format.views import (
    alike,
    alternate_rows,
    elements,
    reordered_columns,
    stacked,
    transposed,
)
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config
from ggufkit.sources.weights.dtypes import described

Tensors = dict[str, Tensor]

PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # by Mixtral's and Tinker's names
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # in transformers' order
_UNGATED: dict[str, tuple[str, ...]] = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
# MLX and Tinker stack each projection, and Unsloth lists gpt-oss's experts as linear layers.
STACKED = re.compile(
    r"(?P<block>.+?)\.(switch_mlp|experts\.switch_glu|experts)\.(?P<projection>(gate|up|down)_proj|w[123])"
)
LISTED = re.compile(r"(?P<block>.+)\.experts\.(?P<projection>gate_up_proj|down_proj)s\.(?P<expert>\d+)")
SEPARATE = re.compile(r"(?P<block>.+)\.experts\.(?P<expert>\d+)\.(?P<projection>(gate|up|down)_proj|w[123])")
_RENAMED = {
    ".router.linear.": ".router.",  # Unsloth's name for gpt-oss's
    ".router.layer.": ".router.",  # Granite's, as it is published
    ".block_sparse_moe.input_linear.weight": ".block_sparse_moe.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".block_sparse_moe.experts.down_proj",
}
_STACKED_DIMENSIONS = {"weight": 3, "bias": 2}


def is_gpt_oss(config: Config) -> bool:
    return config.text("model_type", "") == "gpt_oss"


def has_transposed_experts(config: Config) -> bool:
    """Whether transformers holds the fused tensors as [expert, input, output]."""
    return is_gpt_oss(config) or config.text("model_type", "").startswith("llama4")


def expert_name(block: str, expert: int | str, projection: str) -> str:
    return f"{block}.experts.{expert}.{PROJECTIONS.get(projection, projection)}"


def fused_parameters(config: Config) -> dict[str, tuple[str, ...]]:
    """Each with its projections. Nemotron-H's experts have no gate."""
    return _UNGATED if config.text("model_type", "") == "nemotron_h" else FUSED


def fused_name(projection: str, parameters: Iterable[str] = FUSED) -> str:
    """The fused parameter that holds this projection."""
    first, last = parameters
    return last if PROJECTIONS.get(projection, projection) == last else first


def current_name(name: str) -> str:
    """As transformers 5 holds it in memory."""
    return next((name.replace(old, new) for old, new in _RENAMED.items() if old in name), name)


def in_transformers_layout(tensors: Tensors, config: Config) -> Tensors:
    """With stacked and listed experts as transformers saves them."""
    result = {}
    for name, tensor in tensors.items():
        for new, part in _unstacked(name, tensor):
            if new in result:
                raise GgufkitError(f"The checkpoint holds one tensor twice, as {new} and as {name}.")
            result[new] = part if new == name else replace(part, name=new)
    if config.text("model_type", "").startswith("qwen3_vl_moe"):
        return _output_first(result)
    return fuse_gpt_oss(result) if is_gpt_oss(config) else result


def _output_first(tensors: Tensors) -> Tensors:
    """Qwen3-VL's experts are published as [expert, input, output], and transformers 5 transposes them.

    One of a layer's two tensors may be square, so it takes both to tell the layout.
    """
    result = dict(tensors)
    for name, gate_up in tensors.items():
        down = tensors.get(other := name.replace("gate_up_proj", "down_proj"), gate_up)
        if len(down.shape) == 3 and other != name and gate_up.shape[:2] == (2 * down.shape[1], down.shape[0]):
            result |= {name: transposed(gate_up), other: transposed(down)}
    return result


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    module, _, kind = name.rpartition(".")
    if kind not in _STACKED_DIMENSIONS or tensor.type not in FLOAT_TYPES or not tensor.weight_count:
        yield name, tensor
    elif (stack := STACKED.fullmatch(module)) and len(tensor.shape) == _STACKED_DIMENSIONS[kind]:
        for expert in range(tensor.shape[-1]):
            yield f"{expert_name(stack['block'], expert, stack['projection'])}.{kind}", tensor.part(expert)
    elif listed := LISTED.fullmatch(module):
        for projection, part in split_gate_up(listed["projection"], tensor).items():
            yield f"{expert_name(listed['block'], listed['expert'], projection)}.{kind}", part
    else:
        yield current_name(name), tensor


def split_gate_up(projection: str, tensor: Tensor, is_interleaved: bool = True) -> dict[str, Tensor]:
    """By projection. Gate and up alternate in a matrix's rows or a vector's values, or are its halves."""
    if projection != "gate_up_proj":
        return {projection: tensor}
    if not is_interleaved:
        half = tensor.row_count // 2
        return {"gate_proj": tensor.rows(0, half), "up_proj": tensor.rows(half, tensor.row_count)}
    if len(tensor.shape) not in (1, 2) or tensor.shape[-1] % 2:
        raise GgufkitError(f"{described(tensor)} cannot hold interleaved gate and up projections.")
    if len(tensor.shape) == 2:
        return {"gate_proj": alternate_rows(tensor, 0), "up_proj": alternate_rows(tensor, 1)}
    even = np.arange(0, tensor.row_length, 2)
    return {"gate_proj": reordered_columns(tensor, even), "up_proj": reordered_columns(tensor, even + 1)}


def _interleaved(gate: Tensor, up: Tensor) -> Tensor:
    """Two matrices' rows, or two vectors' values, alternating."""
    pair = alike([gate, up], gate.type)

    def read(start: int, stop: int) -> Bytes:
        if len(gate.shape) == 1:
            return np.stack([elements(part, 0, 1) for part in pair], axis=2).reshape(1, -1).view(np.uint8)
        rows = np.stack([part.read(start // 2, (stop + 1) // 2) for part in pair], axis=1)
        return rows.reshape(-1, gate.row_bytes)[start % 2 :][: stop - start]

    return replace(gate, shape=(*gate.shape[:-1], 2 * gate.shape[-1]), read=read)


def fuse_gpt_oss(tensors: Tensors) -> Tensors:
    """Its experts are [expert, input, output], with the outputs of gate and up interleaved."""
    result, counts = dict(tensors), dict[tuple[str, str, str], int]()
    for name in tensors:
        module, _, kind = name.rpartition(".")
        if kind in _STACKED_DIMENSIONS and (separate := SEPARATE.fullmatch(module)):
            key = separate["block"], fused_name(separate["projection"]), kind
            counts[key] = max(counts.get(key, 0), int(separate["expert"]) + 1)

    def take(name: str) -> Tensor:
        if name not in result or not result[name].shape:
            raise GgufkitError(f"The weights lack {name}, though they have other parts of those experts.")
        return result.pop(name)

    for (block, fused, kind), count in counts.items():
        experts = []
        for expert in range(count):
            parts = [take(f"{expert_name(block, expert, half)}.{kind}") for half in FUSED[fused]]
            experts.append(transposed(_interleaved(*parts) if len(parts) == 2 else parts[0]))
        name = f"{block}.experts.{fused}{'_bias' * (kind == 'bias')}"
        result[name] = replace(stacked(alike(experts, experts[0].type)), name=name)
    return result
