"""The two tensors, `lora_a` and `lora_b`, that hold all of an adapter's terms for one GGUF tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ggufkit.convert.lora.tracing import Layout
from ggufkit.families.lora import EMBEDDING
from ggufkit.format.adapter import LORA_A, LORA_B
from ggufkit.format.model import Floats, Tensor, TensorInfo, TensorType
from ggufkit.format.views import computed_tensor, stacked, transposed
from ggufkit.sources.lora.factors import Term, Update


@dataclass(frozen=True)
class _Placed:
    """A term, and where its outputs start among those of all the sources."""

    term: Term
    offset: int

    def rows_in(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these outputs the term adds to, and its row of B for each of those."""
        own = self.term.outputs
        row, rest = np.divmod(outputs - self.offset - own.start, own.step)
        reached = (rest == 0) & (row >= 0) & (row < len(own))
        return reached, row[reached]


_Groups = list[list[_Placed]]  # one matrix's terms, by the factor A that they share


def factor_pair(name: str, sources: Sequence[Update], layout: Layout, alpha: float) -> list[Tensor]:
    """Empty if no term reaches the tensor.

    Terms with different factors A lie side by side, so their ranks add up. Experts are padded to one rank.
    llama.cpp has one alpha for the file and divides it by that rank, so what is left of a scale goes into B.
    """
    stack = max(source.stack for source in sources)
    matrices = [_terms_of(sources, layout, matrix) for matrix in range(stack[0] if stack else 1)]
    if not (rank := max(sum(group[0].term.rank for group in groups) for groups in matrices)):
        return []
    types = {group[0].term.a.type for groups in matrices for group in groups}
    kind = types.pop() if len(types) == 1 and name != EMBEDDING else TensorType.F32
    left_over = layout.scale * rank / alpha

    def rows_of_a(groups: _Groups, start: int, stop: int) -> Floats:
        own = np.concatenate([np.empty((0, len(layout.inputs)), np.float32), *map(a_of, groups)])
        return np.pad(own, ((0, rank - len(own)), (0, 0)))[start:stop]

    def a_of(group: list[_Placed]) -> Floats:
        return group[0].term.factors()[1][:, layout.inputs]

    def rows_of_b(groups: _Groups, start: int, stop: int) -> Floats:
        rows, first = np.zeros((stop - start, rank), np.float32), 0
        for group in groups:
            last = first + group[0].term.rank
            for placed in group:
                reached, own = placed.rows_in(layout.outputs[start:stop])
                rows[reached, first:last] += placed.term.factors()[0][own] * (placed.term.scale * left_over)
            first = last
        return rows

    def factor(
        shape: tuple[int, int], kind: TensorType, rows: Callable[[_Groups, int, int], Floats]
    ) -> Tensor:
        each = [computed_tensor(TensorInfo(name, shape, kind), partial(rows, groups)) for groups in matrices]
        return stacked(each) if stack else each[0]

    a = factor((len(layout.inputs), rank), kind, rows_of_a)
    b = factor((rank, len(layout.outputs)), TensorType.F32, rows_of_b)
    if name == EMBEDDING:  # llama.cpp looks a token's row up in lora_a, and multiplies that by lora_b
        a, b = b, transposed(a)
    return [replace(a, name=name + LORA_A), replace(b, name=name + LORA_B)]


def _terms_of(sources: Sequence[Update], layout: Layout, matrix: int) -> _Groups:
    groups: dict[int, list[_Placed]] = {}
    offset = 0
    for source in sources:
        for placed in (_Placed(term, offset) for term in source.terms.get(matrix, ())):
            if layout.scale and placed.rows_in(layout.outputs)[0].any():
                groups.setdefault(id(placed.term.a), []).append(placed)
        offset += source.outputs
    return list(groups.values())
