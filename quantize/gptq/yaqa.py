"""The Hessians that only a backward pass can give: those of each matrix's outputs, and of an embedding.

As in YAQA, the Hessian of the KL divergence is taken as a Kronecker product of one over a matrix's rows and
one over its columns. Here the first is the second moment of the output's gradients, and the second is GPTQ's.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.activations import from_numpy, to_numpy
from ggufkit.engine.backward import Gradient
from ggufkit.engine.device import Device
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network, Role
from ggufkit.quantize.codecs.blocks import USUAL_SUB_BLOCK
from ggufkit.quantize.gptq.factors import (
    Factor,
    Grouping,
    Hessian,
    factorise_columns,
    factorise_rows,
    hessians_of,
)
from ggufkit.quantize.gptq.outer_products import OuterProducts
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.storage.store import Store

ROW_BLOCK = 2048  # the Hessian of the rows is block-diagonal, which bounds time and space


@dataclass(frozen=True)
class GradientHessians:
    """What a `HessianCollector` has stored."""

    arrays: Mapping[str, np.ndarray]

    def row_factor(self, name: str, first_row: int, device: Device) -> Factor | None:
        if (key := f"rows/{name}/{first_row}") not in self.arrays:
            return None
        return factorise_rows(
            from_numpy(self.arrays[key]).float().numpy(), int(self.arrays[f"tokens/{name}"]), device
        )

    def embedding(self, name: str) -> Hessian | None:
        if (key := f"embedding/{name}") not in self.arrays:
            return None
        return Hessian(self.arrays[key], int(self.arrays[f"tokens/{name}"]))

    def share_left(self, name: str) -> float:
        """How much of plain rounding's loss GPTQ is expected to leave."""
        return float(self.arrays.get(f"left/{name}", 1.0))


class HessianCollector:
    """Sums a backward pass's gradients. With `for_allocation`, it also estimates each `share_left`."""

    def __init__(
        self, network: Network, pool: Executor, machine: Machine, store: Store, for_allocation: bool
    ) -> None:
        self._roles = {
            n: role for n, role in network.roles.items() if is_quantizable(network.model.tensors[n])
        }
        self._pool = pool
        self._device, self._group = machine.device, machine.group
        self._store = store
        self._for_allocation = for_allocation
        new_sum = partial(OuterProducts, pool, machine.device)
        self._rows = defaultdict[tuple[str, int], OuterProducts](new_sum)
        self._inputs = defaultdict[str, OuterProducts](new_sum)
        self._embeddings = defaultdict[str, OuterProducts](new_sum)

    def add(self, gradient: Gradient) -> None:
        name, x, grad, retrying = gradient.name, gradient.x, gradient.grad_output, self._device.retrying
        if (role := self._roles.get(name)) is None:
            return
        if role is Role.EMBEDDING:  # if it is also the head, both losses add up
            weighted = grad if gradient.is_lookup else retrying(lambda: x * grad.norm(dim=1, keepdim=True))
            self._embeddings[name].add(weighted)
            return
        if self._for_allocation and gradient.expert == 0:
            self._inputs[name].add(
                retrying(lambda: x[:, :ROW_BLOCK] * grad.norm(dim=1, keepdim=True) ** 0.75)
            )
        if role is not Role.HEAD and not role.is_stack:
            for index, block in enumerate(torch.split(retrying(partial(_tempered, grad)), ROW_BLOCK, dim=1)):
                self._rows[name, index * ROW_BLOCK].add(block)

    def end_step(self) -> None:
        for (name, first_row), (sums, tokens) in hessians_of(self._rows, self._group).items():
            self._store[f"rows/{name}/{first_row}"] = to_numpy(torch.from_numpy(sums).bfloat16())
            self._store[f"tokens/{name}"] = np.array(tokens)
        self._rows.clear()
        for name, (sums, tokens) in hessians_of(self._embeddings, self._group).items():
            for key, more in ((f"embedding/{name}", sums), (f"tokens/{name}", tokens)):
                self._store[key] = np.asarray(more + self._store.get(key, 0))
        self._embeddings.clear()
        self._estimate_shares(hessians_of(self._inputs, self._group))
        self._inputs.clear()

    def end(self) -> None:
        for name in self._roles if self._for_allocation else ():
            if hessian := GradientHessians(self._store).embedding(name):
                self._estimate_shares({name: hessian})

    def _estimate_shares(self, inputs: Mapping[str, Hessian]) -> None:
        def estimate(name: str) -> float:
            hessian, rows = inputs[name], GradientHessians(self._store).row_factor(name, 0, self._device)
            grouping = Grouping(math.gcd(len(hessian.sums), USUAL_SUB_BLOCK))
            columns = factorise_columns(*hessian, grouping, self._device)
            return columns.share_left * (rows.share_left if rows else 1)

        own = self._pool.map(estimate, self._group.share(list(inputs)))
        for name, share in zip(inputs, self._group.joined(own, len(inputs)), strict=True):
            self._store[f"left/{name}"] = np.array(share)


def _tempered(gradient: Tensor) -> Tensor:
    """A few tokens have huge gradients. A Hessian that counts them less holds better on other text."""
    norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
    tempered: Tensor = gradient * (norms + 0.03 * norms.mean() + 1e-30) ** -0.75
    return tempered
