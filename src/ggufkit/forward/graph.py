"""A forward pass, as the plain functions that a family declares."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from ggufkit.forward.ops import Ops

Step = Callable[["Ops", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class Graph:
    """Each step maps one chunk's state, [tokens, width], to the next. `embed` starts from token ids."""

    embed: Step
    layer: tuple[Step, ...]
    final_norm: Step
    head: Step

    def body(self, layers: int) -> Iterator[tuple[str, Step]]:
        """Every step before the head, with the prefix of the tensors that it reads."""
        yield "", self.embed
        for index in range(layers):
            for step in self.layer:
                yield f"blk.{index}.", step
        yield "", self.final_norm
