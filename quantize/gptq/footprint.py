"""What the backward pass and GPTQ need. Both hold a whole step's weights, all experts included."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ggufkit.engine.backward import logits_at_once
from ggufkit.engine.batch import Chunks
from ggufkit.engine.device import CPU, Device
from ggufkit.engine.footprint import (
    FLOAT,
    batch_bytes,
    component_bytes,
    hidden_state_bytes,
    imatrix_bytes,
    kept_states_per_token,
    largest_batch,
    matrix_type,
    of_batches,
    outputs_per_token,
    scores_per_token,
    stored_component_bytes,
)
from ggufkit.engine.network import Network, Role, Stage
from ggufkit.format.model import POOLED, TensorInfo
from ggufkit.quantize.gptq.mirror import device_for
from ggufkit.quantize.gptq.outer_products import TOKENS_AT_ONCE
from ggufkit.quantize.gptq.rounding import GPTQ_JOB_ROWS
from ggufkit.quantize.gptq.yaqa import ROW_BLOCK
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.writing import writing_footprint
from ggufkit.runtime.budget import Footprint, Library

_WAITING_RESULTS = 2  # beyond one for each job: the one that is being summed, and the one before it
_LOGIT_COPIES, _CAPPED_LOGIT_COPIES = 5, 8  # that a job of the head holds
_BLOCK_COPIES = 10  # of a block of rows, while it is corrected and rounded
_FACTOR_COPIES = 5  # of a Hessian of rows, while it is factorised


def _weights(matrices: Sequence[TensorInfo]) -> int:
    return sum(tensor.weight_count for tensor in matrices)


def _dense(network: Network, matrices: Sequence[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in matrices if not network.roles[tensor.name].is_stack]


def _outside_layers(network: Network) -> list[TensorInfo]:
    tensors = network.model.tensors.values()  # a projector's may include those of another tower
    ends = [t for t in tensors if network.roles.get(t.name) in (Role.EMBEDDING, Role.HEAD)]
    others = [t for stage in network.stages if not stage.prefix for t in stage.matrices]
    return list(filter(is_quantizable, [*ends, *others]))


def _unsummed(columns: int, tokens: int) -> int:
    """The most tokens that wait for a Hessian, when they come so many at a time."""
    return min(TOKENS_AT_ONCE, 2 * columns) + tokens


def backward_footprints(network: Network, chunks: Chunks, device: Device, hessians: bool) -> list[Footprint]:
    """The head's and the layers'. `hessians` is whether the pass also sums those."""
    model, hparams, size = network.model, network.hparams, device.low_precision.itemsize
    steps = [stage.matrices for stage in network.layer_stages if stage.groups]
    tokens = largest_batch(chunks)
    outside = _outside_layers(network)
    batch = batch_bytes(network, chunks, device)
    widest = max((tensor.row_length for tensor in outside), default=hparams.hidden_size)
    embedding = FLOAT * widest * (3 * widest + 2 * _unsummed(widest, tokens)) * hessians
    logits = FLOAT * logits_at_once(hparams) * (model.purpose not in (*POOLED, "projector"))
    head = (
        hparams.vocab_size * hparams.hidden_size * size * bool(logits) + _WAITING_RESULTS * logits + embedding
    )
    copies = _CAPPED_LOGIT_COPIES if hparams.logit_softcap else _LOGIT_COPIES

    def step_bytes(step: Sequence[TensorInfo]) -> int:
        largest = max(tensor.weight_count // network.experts(tensor.name) for tensor in step)
        # A float32 matrix is its own transpose, and an int16 one takes less with its transpose in int8.
        # Other types get a copy, in int8 or in float32.
        copy = 1 if device.has_int8 else FLOAT * (size != FLOAT)
        if any(matrix_type(network, tensor, device, 16) == torch.float32 for tensor in step):
            copy += FLOAT - size  # small ones
        weights = _weights(step) * (size + copy) + FLOAT * largest * device.has_int8
        inputs = sum(t.row_length * network.experts_used(t.name) for t in step)
        gradients = int(FLOAT * tokens * (outputs_per_token(network, step) + inputs))
        blocks = [(t.row_count, min(t.row_count, ROW_BLOCK)) for t in _dense(network, step)]
        blocks += [(columns := min(t.row_length, ROW_BLOCK), columns) for t in step]
        sums = sum(values * (side + _unsummed(side, tokens)) for values, side in blocks)
        sums += max(side * _unsummed(side, tokens) for _, side in blocks)
        return weights + _WAITING_RESULTS * gradients + FLOAT * sums * hessians

    # Beyond a forward pass, a job keeps each output, what is made from it, and the gradients of both.
    values = 4 * hparams.activation_size + 3 * max(outputs_per_token(network, step) for step in steps)
    values += kept_states_per_token(network)
    job = batch + int(FLOAT * tokens * (values + scores_per_token(network, chunks) / 2))
    matrices = list(network.layer_matrices.values())
    factors = FLOAT * _FACTOR_COPIES * min(ROW_BLOCK, max(t.row_count for t in matrices)) ** 2
    stored = 2 * sum(t.row_count * min(t.row_count, ROW_BLOCK) for t in _dense(network, matrices))
    stored += 2 * FLOAT * sum(t.row_length**2 for t in outside)
    disk = hidden_state_bytes(network, chunks) * (len(network.layer_stages) // 2 + 4) + stored * hessians
    held = max(embedding, *map(step_bytes, steps)) + component_bytes(network, chunks, device)
    layers = of_batches(held + writing_footprint(model).fixed, job, device)
    libraries = Library.TORCH, Library.NUMBA, Library.ENCODERS  # which the estimate of time has tried
    return [
        replace(of_batches(head, copies * logits + batch, device), libraries=libraries),
        replace(
            layers,
            each_job=max(layers.each_job, factors * hessians),
            disk=disk + 2 * imatrix_bytes(network) + stored_component_bytes(network),
            libraries=libraries,
        ),
    ]


def gptq_footprints(network: Network, chunks: Chunks, device: Device, file_size: int = 0) -> list[Footprint]:
    """Of summing and of rounding. Quantized tensors wait on the disk, and take at most the `file_size`."""
    hidden_size = network.hparams.hidden_size
    tokens = largest_batch(chunks)
    all_tokens = sum(map(len, chunks))
    stages, outside = [stage for stage in network.layer_stages if stage.groups], _outside_layers(network)
    residual = {stage.groups[-1][0] for stage in stages if stage.step.residual}

    int8_copy = 1 if device.has_int8 else device.uses_our_kernels / FLOAT  # torch's is made through float32

    def error_rows(t: TensorInfo) -> int:
        if network.roles[t.name].is_stack:
            return 0
        return t.row_count if t.name in residual else max(t.row_length, hidden_size)

    def sums(t: TensorInfo) -> int:
        return t.row_length * (network.experts(t.name) * t.row_length + error_rows(t))

    def summing(t: TensorInfo) -> int:
        columns, experts, used = t.row_length, network.experts(t.name), network.experts_used(t.name)
        # Tokens wait for each sum, and one sum's are copied for its matmul.
        waiting = min(experts * min(TOKENS_AT_ONCE, 2 * columns) + tokens * used, all_tokens * used)
        waiting += _unsummed(columns, tokens) + _WAITING_RESULTS * tokens * used
        return sums(t) + waiting * (columns + error_rows(t)) + int(t.weight_count // experts * int8_copy)

    def rounding(t: TensorInfo, sharing: int) -> int:
        # Matrices with one input have a factor and a Hessian for each of their types' four groupings.
        block = min(t.row_count // network.experts(t.name), ROW_BLOCK)
        factors = 2 * min(4, sharing) * t.row_length**2 + _FACTOR_COPIES * block**2
        return sums(t) + factors + _BLOCK_COPIES * block * t.row_length

    def step_bytes(stage: Stage) -> int:
        weights = 2 * sum(
            t.weight_count * matrix_type(network, t, device, 16).itemsize for t in stage.matrices
        )
        return weights + FLOAT * max(map(summing, stage.matrices))

    tensors = network.model.tensors
    groups = [*(group for stage in stages for group in stage.groups), *((t.name,) for t in outside)]
    summed = max([*map(step_bytes, stages), *(FLOAT * summing(t) for t in outside)])
    matrices = list(network.layer_matrices.values())
    widest = max(tensor.row_length for tensor in _dense(network, matrices))
    quantized = file_size or _weights([*matrices, *outside]) * 5 // 8
    disk = 4 * hidden_state_bytes(network, chunks) + 2 * widest * all_tokens + quantized
    # A job has both models' inputs, and makes the error from them.
    job = batch_bytes(network, chunks, device) + 4 * FLOAT * tokens * max(widest, hidden_size)
    header = writing_footprint(network.model).fixed

    def rounded(t: TensorInfo, group: Sequence[str]) -> Footprint:
        fixed = header + FLOAT * rounding(t, len(group))
        if device_for(t.row_length, device) is CPU:
            return Footprint(fixed, FLOAT * _BLOCK_COPIES * GPTQ_JOB_ROWS * t.row_length)
        # Beside a GPU, a job is a block of rows, which may have the factors of an expert of its own.
        experts = network.experts(t.name)
        shared = 0 if network.roles[t.name].is_stack else 2 * t.row_length**2
        block = FLOAT * (rounding(t, 1) - sums(t) - shared)
        blocks = experts * sum(-(-tensors[name].row_count // (experts * ROW_BLOCK)) for name in group)
        return Footprint(fixed - block, block, most_jobs=blocks)

    kinds = dict.fromkeys(rounded(tensors[name], group) for group in groups for name in group)
    return [replace(of_batches(summed + header, job, device), disk=disk, libraries=(Library.GPTQ,)), *kinds]
