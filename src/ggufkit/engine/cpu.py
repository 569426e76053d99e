"""Getting the most from a CPU: which library multiplies, and how threads are shared."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine import integers, processor


def matmul(x: Tensor, weight: integers.Matrix) -> Tensor:
    """x · weightᵀ as float32, computed in the weight's type."""
    if isinstance(weight, integers.IntegerMatrix):
        return integers.matmul(x, weight)
    if weight.dtype == torch.bfloat16:
        return torch.nn.functional.linear(x.bfloat16(), weight).float()
    if processor.is_amd():  # torch's MKL holds back there, and numpy's OpenBLAS does not
        with np.errstate(all="ignore"):  # callers judge results that are not finite
            return torch.from_numpy(x.numpy() @ weight.numpy().T)
    # numpy asks for huge pages, and torch's small ones would cost a twentieth of the matmul's time.
    # MKL's order of sums for a single row depends on where the result starts.
    return torch.matmul(
        x, weight.T, out=torch.from_numpy(integers.aligned((len(x), len(weight)), np.float32))
    )


def settle_vector_math() -> None:
    """MKL picks these kernels at their first call, and a thread that races another there can get a rough one.

    That is a known fault of the MKL 2024 in torch's wheels, and would give other bytes in rare runs.
    """
    for function in (torch.sqrt, torch.exp, torch.log, torch.tanh, torch.sin, torch.cos):
        function(torch.ones(1))


@contextmanager
def all_threads(threads: int) -> Iterator[None]:
    """For one large piece of torch's work, while the workers wait."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        yield
    finally:
        torch.set_num_threads(before)
