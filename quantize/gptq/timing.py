"""How long the backward pass and GPTQ will take, counted as in `engine/timing.py`."""

import torch

from ggufkit.engine import timing
from ggufkit.engine.batch import Chunks
from ggufkit.engine.device import CPU
from ggufkit.engine.footprint import outputs_per_token
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network, head_name
from ggufkit.format.model import TensorInfo
from ggufkit.quantize.gptq.mirror import device_for
from ggufkit.quantize.gptq.sequential import forward_bits
from ggufkit.quantize.gptq.yaqa import ROW_BLOCK

_BETWEEN_BACKWARD, _BETWEEN_GPTQ = 4.0, 3.5  # the work between matmuls, in that of a forward pass
_LOGIT = 2000  # its softmax, random sign and sums
_SUMMED = 150  # a value of a Hessian's token: its scaling and packing
_ROUNDED = 22000  # a weight, in all three sweeps
_FEEDBACK = 7  # for each weight and each other column or row, at the rate of narrow matmuls
# What a GPU waits for: a value of a stored Hessian, and a weight of YAQA, whose batches are taken in turn.
_DOWNLOADED, _ROUNDED_IN_TURN = 500, 4900


def _sum_seconds(machine: Machine, rows: float, columns: int, is_symmetric: bool = True) -> float:
    """For one token of a sum of outer products."""
    device = machine.device
    kind = torch.int8 if device.uses_our_kernels else device.low_precision
    products = rows * (columns + min(columns, device.tile) if is_symmetric else 2 * columns)
    return products / machine.flops(kind) + _SUMMED * (rows + columns * (not is_symmetric)) / machine.flops()


def _ends(network: Network) -> list[TensorInfo]:
    tensors = network.model.tensors
    return [tensors[name] for name in ("token_embd.weight", "output.weight") if name in tensors]


def backward_seconds(network: Network, chunks: Chunks, machine: Machine, hessians: bool) -> float:
    own, bits = chunks[:: machine.group.size], machine.device.calibration_bits
    matrices = list(network.layer_matrices.values())
    skipped = {stage.residual_matrix.name for stage in network.layer_stages if stage.residual_matrix}
    each = timing.matmul_seconds(network, (t for t in matrices if t.name not in skipped), machine, bits)
    each += timing.matmul_seconds(network, matrices, machine, 8)
    if head := head_name(network.model):
        tensor = network.model.tensors[head]
        each += (
            2 * timing.matmul_seconds(network, [tensor], machine, 16)
            + _LOGIT * tensor.row_count / machine.flops()
        )
    stored = 0
    for t in (t for t in matrices if hessians and not network.roles[t.name].is_stack):
        each += _sum_seconds(machine, t.row_count, min(t.row_count, ROW_BLOCK))
        each += _sum_seconds(machine, columns := min(t.row_length, ROW_BLOCK), columns)
        stored += t.row_count * min(t.row_count, ROW_BLOCK) + columns**2
    return (
        timing.forward_seconds(network, chunks, machine, bits)
        + each * timing.token_count(network, own)
        + _BETWEEN_BACKWARD * timing.between_matmuls_seconds(network, own, machine)
        + timing.component_seconds(network, own, machine)
        + 2 * timing.loading_seconds(matrices, machine)
        + timing.host_seconds(machine, _DOWNLOADED * stored)
    )


def gptq_seconds(network: Network, chunks: Chunks, machine: Machine, bits_per_weight: float) -> float:
    own, bits = chunks[:: machine.group.size], forward_bits(bits_per_weight, machine.device)
    tensors, matrices = network.model.tensors, list(network.layer_matrices.values())
    each = 0.0
    for stage in (*network.layer_stages, network.head):
        for index, group in enumerate(stage.groups):
            first, residual = tensors[group[0]], stage.residual_matrix
            earlier = [tensors[name] for names in stage.groups[:index] for name in names]
            each += 2 * timing.matmul_seconds(network, earlier, machine, bits)
            each += network.experts_used(first.name) * _sum_seconds(
                machine, first.row_length, first.row_length
            )
            if first is residual:
                each += 2 * timing.matmul_seconds(network, [first], machine, bits)
                each += timing.matmul_seconds(network, [first], machine, 8)
            if not network.roles[first.name].is_stack:
                errors = outputs_per_token(network, [first]) if first is residual else first.row_length
                each += _sum_seconds(machine, errors, first.row_length, is_symmetric=False)
        if stage.prefix and not stage.residual_matrix:
            each += 2 * timing.matmul_seconds(network, stage.matrices, machine, bits)
    return (
        each * timing.token_count(network, own)
        + _BETWEEN_GPTQ * timing.between_matmuls_seconds(network, own, machine)
        + 6 * timing.loading_seconds(matrices, machine)
        + sum(_rounding_seconds(network, t, machine) for t in (*matrices, *_ends(network)))
        / machine.group.size
    )


def _rounding_seconds(network: Network, tensor: TensorInfo, machine: Machine) -> float:
    columns, is_dense = (
        tensor.row_length,
        tensor.name in network.layer_matrices and network.experts(tensor.name) == 1,
    )
    others = columns + min(tensor.row_count, ROW_BLOCK) * is_dense
    large = tensor.weight_count * (_FEEDBACK * others + 2 * columns * is_dense)
    large += network.experts(tensor.name) * columns**3
    on_cpu = device_for(columns, machine.device) is CPU
    products = timing.cpu_seconds(machine, large) if on_cpu else large / machine.flops()
    waiting = timing.host_seconds(machine, _ROUNDED_IN_TURN * tensor.weight_count * (is_dense and not on_cpu))
    return products + waiting + timing.cpu_seconds(machine, _ROUNDED * tensor.weight_count)
