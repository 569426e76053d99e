"""What llama.cpp offloads to a GPU, and the longest context or largest file that its VRAM allows."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ggufkit.engine.network import Role
from ggufkit.families import known_family
from ggufkit.fit.buffers import CONTEXT_STEP, Decoder, RunOptions, buffers_for
from ggufkit.format.model import Model, TensorInfo
from ggufkit.runtime.errors import GgufkitError

SizeOf = Callable[[TensorInfo], int]

# For any model but a decoder of a known family.
_USUAL_ROLES = {
    "token_embd.weight": Role.EMBEDDING,
    "per_layer_token_embd.weight": Role.EMBEDDING,
    "position_embd.weight": Role.EMBEDDING,
    "output.weight": Role.HEAD,
}
_MOST_RESERVE = 1 << 30


@dataclass(frozen=True)
class Placement:
    """Bytes of weights when every layer is on the GPU. A tied embedding counts on both sides."""

    total: int
    on_gpu: int
    on_cpu: int


def place_weights(model: Model, size_of: SizeOf = lambda tensor: tensor.byte_count) -> Placement:
    """llama.cpp looks up embeddings on the CPU, and copies one that is also the head to the GPU."""
    sizes, roles = {name: size_of(tensor) for name, tensor in model.tensors.items()}, _roles(model)
    on_cpu = sum(size for name, size in sizes.items() if roles.get(name) is Role.EMBEDDING)
    copied = 0 if Role.HEAD in map(roles.get, sizes) else sizes.get("token_embd.weight", 0)
    total = sum(sizes.values())
    return Placement(total, total - on_cpu + copied, on_cpu)


def only_on_cpu(model: Model) -> list[str]:
    """The tensors that take no VRAM."""
    roles = {name: role for name, role in _roles(model).items() if name in model.tensors}
    tied = () if Role.HEAD in roles.values() else ("token_embd.weight",)
    return [name for name, role in roles.items() if role is Role.EMBEDDING and name not in tied]


def _roles(model: Model) -> Mapping[str, Role]:
    """Of the tensors outside the layers. A layer goes to the GPU whole, even with an embedding of its own."""
    with suppress(GgufkitError):
        if model.purpose == "decoder" and (family := known_family(model)):
            return {name: weight.role for name, weight in family.weights.items() if "{n}" not in name}
    return _USUAL_ROLES


def vram_reserve(vram: int) -> int:
    """What is left alone for the driver and the display, which llama.cpp's log does not count."""
    return min(vram // 16, _MOST_RESERVE)


def longest_context(decoder: Decoder, room: int, options: RunOptions) -> int:
    """The most tokens, up to the trained context, whose buffers take at most `room` bytes. 0 if none do."""
    contexts = range(CONTEXT_STEP, decoder.trained_context + CONTEXT_STEP, CONTEXT_STEP)
    fitting = bisect_right(contexts, room, key=lambda context: buffers_for(decoder, context, options).total)
    return min(fitting * CONTEXT_STEP, decoder.trained_context)


def largest_target(model: Model, room: int, header_size: int, smallest_size: SizeOf) -> int | None:
    """A file size that puts at most `room` bytes on the GPU, or None if no file can be that small.

    The quantizer is free to spend least on the tensors that stay on the CPU, so that is assumed.
    """
    least = place_weights(model, smallest_size)
    target = room + least.total - least.on_gpu + header_size
    target -= target % (10**6 if target >= 10**8 else 10**3)  # a round number to type
    return target if target >= least.total + header_size else None
