"""What a forward pass will need of memory, disk and time, from the declared structure alone."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ggufkit.engine.batch import Chunks, batched
from ggufkit.engine.delta_rule import BLOCK
from ggufkit.engine.device import CPU, Bits, Device
from ggufkit.engine.hparams import LATENT_HEADS
from ggufkit.engine.network import Network, Role
from ggufkit.format.model import TensorInfo
from ggufkit.runtime.budget import Footprint, Library

FLOAT = 4
IMATRIX_BITS: Bits = 16  # of `gguf imatrix`, whose entries must be llama-imatrix's
_LEAST_BATCH, _LARGEST_BATCH = 512, 2048  # tokens. A CPU's matmuls have their full rate at the first
_BATCHES_IN_VRAM = 32  # a backward pass holds about four, and other programs may use the GPU too
_USEFUL_EXPERT_BYTES = 1 << 30  # a CPU gains little from holding more experts than this at once
_LIBRARY_BUFFERS = 24 << 20  # for each thread that multiplies
_READING = 48 << 20  # for each thread that decodes pieces of a matrix
_COMPONENTS = 80  # at most, of one input
_STATES_OF_A_SEQUENCE = 5  # a scan's old and new state, their two terms, and one block's decays
_STATES_OF_A_BLOCK = 2  # kept for a backward pass: the state that it starts from, and its decays


def outputs_per_token(network: Network, matrices: Iterable[TensorInfo]) -> float:
    """A token meets only some of the experts."""
    return sum(t.row_count / network.experts(t.name) * network.experts_used(t.name) for t in matrices)


def matrix_type(network: Network, tensor: TensorInfo, device: Device, bits: Bits) -> torch.dtype:
    return device.matrix_type(tensor.weight_count // network.experts(tensor.name), bits)


def hidden_state_bytes(network: Network, chunks: Chunks) -> int:
    return FLOAT * network.hparams.activation_size * sum(map(len, chunks))


def _held_outputs(network: Network, without: Role | None = None) -> float:
    """The most outputs per token that one step holds. Experts take turns, the busiest with twice the mean."""

    def share(name: str) -> float:
        role = network.roles[name]
        return min(1, 2 / network.experts(name)) if role is Role.EXPERTS else role is not without

    return max(
        sum(outputs_per_token(network, [t]) * share(t.name) for t in stage.matrices)
        for stage in network.layer_stages
    )


def scores_per_token(network: Network, chunks: Chunks) -> int:
    """The copies of a token's attention scores and of its mask, which a plain fused kernel does without."""
    longest, stages = max(map(len, chunks)), network.layer_stages
    if any(stage.step.eager_attention for stage in stages):
        return (3 * network.hparams.heads + 3) * longest
    return 4 * longest * any(0 < stage.hparams.window < longest for stage in stages)


def _state_size(network: Network) -> int:
    return max(hparams.cache.state for hparams in network.layers.values())


def _states_per_token(network: Network, chunks: Chunks) -> float:
    """A recurrent state is as large for a short sequence as for a long one."""
    sequences = max(map(len, batched(chunks, _LEAST_BATCH)))
    return _STATES_OF_A_SEQUENCE * _state_size(network) * sequences / largest_batch(chunks)


def kept_states_per_token(network: Network) -> float:
    return _STATES_OF_A_BLOCK * _state_size(network) / BLOCK


def _token_bytes(network: Network, chunks: Chunks) -> int:
    hparams, outputs = network.hparams, _held_outputs(network)
    held = max(2 * outputs, 8 * hparams.q_dim)
    if not all(layer.cache.has_values for layer in network.layers.values()):
        # Latent attention holds most of its outputs only while a step is partly loaded.
        others = 2 * _held_outputs(network, without=Role.PER_HEAD)
        held = max(others, outputs + 4 * min(LATENT_HEADS, hparams.heads) * hparams.head_dim)
    values = 6 * hparams.activation_size + held
    return int(FLOAT * (values + scores_per_token(network, chunks) + _states_per_token(network, chunks)))


def batch_tokens(network: Network, chunks: Chunks, device: Device) -> int:
    """It follows a GPU's whole memory and not what is free, since the batches decide the order of sums."""
    fitting = device.memory // (_BATCHES_IN_VRAM * _token_bytes(network, chunks))
    return min(max(fitting, _LEAST_BATCH), _LARGEST_BATCH)


def largest_batch(chunks: Chunks) -> int:
    """The most tokens that a CPU's worker takes at once."""
    return max(len(batch) * max(map(len, batch)) for batch in batched(chunks, _LEAST_BATCH))


def batch_bytes(network: Network, chunks: Chunks, device: Device) -> int:
    """The main memory that takes one batch through a step. A GPU's batch only passes through it."""
    widest = max(tensor.row_length for tensor in network.layer_matrices.values())
    offloaded = FLOAT * widest * min(batch_tokens(network, chunks, device), sum(map(len, chunks)))
    return _LIBRARY_BUFFERS + max(largest_batch(chunks) * _token_bytes(network, chunks), offloaded)


def imatrix_bytes(network: Network) -> int:
    """As it is summed and as it is used."""
    return 16 * sum(t.row_length * network.experts(name) for name, t in network.layer_matrices.items())


def component_bytes(network: Network, chunks: Chunks, device: Device) -> int:
    """Two batches' inputs in one step, with their principal components. In int8 each is held twice."""
    tensors, tokens = network.model.tensors, largest_batch(chunks)
    widths = (sum(tensors[group[0]].row_length for group in stage.groups) for stage in network.layer_stages)
    each = 2 if device.uses_our_kernels else FLOAT
    return 2 * (each * tokens + 2 * FLOAT * _COMPONENTS) * max(widths)


def stored_component_bytes(network: Network) -> int:
    return 2 * _COMPONENTS * sum(tensor.row_length for tensor in network.layer_matrices.values())


def of_batches(fixed: int, batch: int, device: Device, count: int | None = None) -> Footprint:
    """A GPU takes one batch at a time, while all threads read weights."""
    return Footprint(fixed, batch, most_jobs=count) if device is CPU else Footprint(fixed + batch, _READING)


def forward_footprint(
    network: Network, chunks: Chunks, device: Device, bits: Bits = 32, for_imatrix: bool = False
) -> Footprint:
    matrices = network.layer_matrices.items()
    types = {name: matrix_type(network, t, device, bits) for name, t in matrices}
    sizes = {name: types[name].itemsize * t.weight_count // network.experts(name) for name, t in matrices}
    steps = [[t.name for t in stage.matrices] for stage in network.layer_stages]
    whole = max(sum(sizes[name] * network.experts(name) for name in step) for step in steps)
    with_one_expert = max(sum(sizes[name] for name in step) for step in steps)
    partial_results = int(FLOAT * _held_outputs(network) * sum(map(len, chunks)))
    samples = component_bytes(network, chunks, device) * for_imatrix
    has_kernels = not all(kind.is_floating_point for kind in types.values())
    job = batch_bytes(network, chunks, device) + samples
    return replace(
        of_batches(samples, job, device, len(batched(chunks, _LEAST_BATCH))),
        least_weights=max(sizes.values()),
        # The next layer is read while a GPU runs this one.
        most_weights=min(whole, max(with_one_expert, _USEFUL_EXPERT_BYTES)) if device is CPU else 2 * whole,
        disk=2 * hidden_state_bytes(network, chunks)
        + stored_component_bytes(network) * for_imatrix
        + partial_results * (whole > _USEFUL_EXPERT_BYTES),
        disk_if_partial=partial_results * (whole <= _USEFUL_EXPERT_BYTES),
        libraries=(Library.TORCH, Library.NUMBA) if has_kernels else (Library.TORCH,),
    )
