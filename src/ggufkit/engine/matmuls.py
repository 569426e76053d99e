"""The one way in which a step reaches a weight matrix."""

from collections.abc import Callable

from torch import Tensor

from ggufkit.engine.batch import Tokens
from ggufkit.engine.weights import Weights

Hook = Callable[[str, int, Tensor, Tokens], None]  # a matrix's name, the expert or 0, and its input
AddExpert = Callable[[Tensor, int], None]  # adds an expert's share to a sum


class Matmuls:
    """`hook` sees the input of each matmul. A subclass may also differentiate them, or put them off."""

    def __init__(self, weights: Weights, hook: Hook = lambda name, expert, x, tokens: None) -> None:
        self.weights = weights
        self._hook = hook

    def linear(self, name: str, expert: int | None, x: Tensor, tokens: Tokens) -> Tensor:
        """x has a row for each of the real tokens, so padding enters no statistic."""
        self._hook(name, expert or 0, x, tokens)
        return self.weights.device.matmul(x, self.weights.matrix(name, expert), self.weights.bits)

    def embed(self, name: str, ids: Tensor, tokens: Tokens) -> Tensor:
        """Likewise, `ids` are those of the real tokens."""
        return self.weights.rows(name, ids)

    def sum_experts(self, total: Tensor, counts: list[int], add: AddExpert) -> Tensor:
        """`counts` has each expert's tokens."""
        for expert in (expert for expert, count in enumerate(counts) if count):
            add(total, expert)
        return total
