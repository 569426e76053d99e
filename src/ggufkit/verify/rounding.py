"""Rounding a source to nearest (RTN) at a file's bits per weight, which shows how far quantizing moves it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ggufkit.format.model import Tensor, TensorType, bits_per_weight

EXACT_BITS = 16.0
BLOCK = 32
_BFLOAT16_BITS = 10.0  # about as precise as a block format of this size


def exact_types(config: Any) -> set[TensorType]:
    """The types that the checkpoint with this config is stored in, and so loses nothing in."""
    stored = {
        TensorType.BF16: config.dtype == torch.bfloat16,
        TensorType.MXFP4: "mxfp4" in str(getattr(config, "quantization_config", "")),
    }
    return {kind for kind, is_stored in stored.items() if is_stored}


def equivalent_bits(tensors: Sequence[Tensor], exact: Collection[TensorType]) -> float:
    """The bits per weight that, used throughout, would give these tensors' mean squared error."""
    known = {TensorType.BF16: _BFLOAT16_BITS} | dict.fromkeys(exact, EXACT_BITS)
    bits = np.array([known.get(tensor.type) or bits_per_weight([tensor]) for tensor in tensors])
    if bits.min() >= EXACT_BITS:
        return EXACT_BITS
    errors, sizes = 4.0**-bits, [tensor.weight_count for tensor in tensors]
    # A small matrix may matter as much as a large one, and a few coarse ones more than all the rest.
    return float(-np.log2(max(errors.mean(), np.average(errors, weights=sizes), errors.max() / 3)) / 2)


def round_to_nearest(weight: torch.Tensor, bits: float) -> None:
    """In blocks whose 16-bit scale takes half a bit per weight."""
    if bits > _BFLOAT16_BITS - 0.1:  # which, unlike a grid, is coarsest for the largest weights
        weight.copy_(weight.bfloat16())
        return
    weight.data = weight.data.contiguous()
    for blocks in weight.view(-1, BLOCK).split(1 << 15):  # type: ignore[no-untyped-call]
        values = blocks.float()
        step = values.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 2 ** (bits - 1.5)
        blocks.copy_((values / step).round_().mul_(step))
