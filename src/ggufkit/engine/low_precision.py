"""Matmuls that only feed statistics, and so can be done in integers where the processor is made for that."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ggufkit.engine.device import Device
from ggufkit.engine.integers import IntegerMatrix, Matrix


@dataclass(frozen=True)
class LowPrecision:
    """A matrix in int8, with a scale for each row or each block of it, or else in floats.

    Rounding a row of n values to int8 adds at most n / 190,000 of noise to its energy, which is far below
    the sampling noise of a calibration text.
    """

    values: Matrix
    scales: Tensor | None
    device: Device

    @classmethod
    def of(cls, matrix: Matrix, device: Device) -> Self:
        if isinstance(matrix, IntegerMatrix) or device.matrix_type(matrix.numel(), 8) == torch.int8:
            return cls(_packed(matrix), None, device)
        if not device.has_int8:
            return cls(matrix.to(device.low_precision), None, device)
        peaks = torch.maximum(matrix.amax(dim=1), -matrix.amin(dim=1)).float().clamp_(min=1e-30)
        return cls((matrix * (127 / peaks[:, None])).round_().to(torch.int8), peaks / 127, device)

    def matmul(self, other: "LowPrecision") -> Tensor:
        """self · otherᵀ as float32."""
        if isinstance(self.values, IntegerMatrix) or isinstance(other.values, IntegerMatrix):
            return _packed(self.values).matmul(_packed(other.values))
        if self.scales is None or other.scales is None:
            return self.device.matmul(self.values, other.values)
        if 1 in (*self.values.shape, len(other.values)):  # torch's int8 matmul misreads such strides
            product = self.values.float() @ other.values.float().T
        else:
            product = torch._int_mm(self.values, other.values.T).float()
        return product.mul_(other.scales).mul_(self.scales[:, None])


def _packed(matrix: Matrix) -> IntegerMatrix:
    return matrix if isinstance(matrix, IntegerMatrix) else IntegerMatrix.of(matrix, torch.int8)
