"""How long a forward pass will take: its operations, at rates that short matmuls on this machine give.

Other work counts as so many float32 operations for each value. benchmarks/release.py checks the sum.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from ggufkit.engine.batch import Chunks, batched
from ggufkit.engine.components import ENOUGH_TOKENS
from ggufkit.engine.device import CPU, Bits
from ggufkit.engine.footprint import batch_tokens, matrix_type, outputs_per_token
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.format.model import FLOAT_TYPES, TensorInfo

_ATTENTION = 3  # for each pair of tokens in a chunk, and each value of a query
_OUTPUT = 90  # a matmul's: its activation, rope, norm, and sums
_STORED = 350  # a hidden state's, between two steps
_LOADED, _DECODED = 150, 550  # a weight
_COMPONENTS = 560  # an input's
# What the thread that drives a GPU does, as fitted to an H100: for a weight, and for each call on a batch.
_UPLOADED, _DECODED_IN_TURN = 75, 280
_LAUNCHED_STEP, _LAUNCHED_COMPONENTS = 1e8, 2.5e8


def cpu_seconds(machine: Machine, operations: float) -> float:
    """For work that stays on the CPU's threads, even beside a GPU."""
    return operations / replace(machine, device=CPU).flops()


def host_seconds(machine: Machine, operations: float) -> float:
    """For work beside a GPU that more cores do not shorten: launches, transfers, and Python's lock."""
    return 0.0 if machine.device is CPU else machine.ahead * cpu_seconds(machine, operations)


def _batches(network: Network, chunks: Chunks, machine: Machine) -> int:
    return len(batched(chunks, batch_tokens(network, chunks, machine.device))) if chunks else 0


def token_count(network: Network, chunks: Chunks) -> float:
    """That meet a layer. An encoder-decoder's token is in one of its two stacks."""
    return sum(map(len, chunks)) / sum(bool(stack.embed) for stack in network.graph.stacks)


def matmul_seconds(network: Network, matrices: Iterable[TensorInfo], machine: Machine, bits: Bits) -> float:
    """For one token."""
    return sum(
        2
        * t.row_length
        * outputs_per_token(network, [t])
        / machine.flops(matrix_type(network, t, machine.device, bits), bits)
        for t in matrices
    )


def between_matmuls_seconds(network: Network, chunks: Chunks, machine: Machine) -> float:
    """Attention, and all that is done value by value."""
    tokens, hparams = token_count(network, chunks), network.hparams
    length = sum(len(chunk) ** 2 for chunk in chunks) / max(1, sum(map(len, chunks)))
    each = _ATTENTION * length * hparams.q_dim * len(network.layers)
    each += _OUTPUT * outputs_per_token(network, network.layer_matrices.values())
    each += _STORED * hparams.activation_size * len(network.layer_stages)
    launches = _LAUNCHED_STEP * _batches(network, chunks, machine) * len(network.layer_stages)
    return tokens * each / machine.flops(torch.float32) + host_seconds(machine, launches)


def decoding_seconds(tensors: Iterable[TensorInfo], machine: Machine) -> float:
    """From block types."""
    count = sum(tensor.weight_count for tensor in tensors)
    return cpu_seconds(machine, _DECODED * count) + host_seconds(machine, _DECODED_IN_TURN * count)


def loading_seconds(tensors: Collection[TensorInfo], machine: Machine) -> float:
    count = sum(tensor.weight_count for tensor in tensors)
    reading = cpu_seconds(machine, _LOADED * count) + host_seconds(machine, _UPLOADED * count)
    return reading + decoding_seconds(
        (tensor for tensor in tensors if tensor.type not in FLOAT_TYPES), machine
    )


def component_seconds(network: Network, chunks: Chunks, machine: Machine) -> float:
    firsts = [group[0] for stage in network.layer_stages for group in stage.groups]
    widths = [network.model.tensors[name].row_length for name in firsts if not network.roles[name].is_stack]
    tokens = min(total := token_count(network, chunks), ENOUGH_TOKENS / machine.group.size)
    calls = len(widths) * _batches(network, chunks, machine) * tokens / max(total, 1)
    products = _COMPONENTS * tokens * (sum(widths) + network.hparams.hidden_size) / machine.flops()
    return products + host_seconds(machine, _LAUNCHED_COMPONENTS * calls)


def forward_seconds(network: Network, chunks: Chunks, machine: Machine, bits: Bits = 32) -> float:
    """Through the layers, for this rank's share of the chunks."""
    matrices, chunks = network.layer_matrices.values(), chunks[:: machine.group.size]
    if not chunks:
        return 0.0
    products = token_count(network, chunks) * matmul_seconds(network, matrices, machine, bits)
    return products + between_matmuls_seconds(network, chunks, machine) + loading_seconds(matrices, machine)
