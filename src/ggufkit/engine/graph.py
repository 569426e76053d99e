"""A forward pass as a family declares it: plain functions, and the matrices that each one multiplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from ggufkit.engine.hparams import Hparams

if TYPE_CHECKING:
    from torch import Tensor as Tensor

    from ggufkit.engine.ops import Ops as Ops
else:  # families annotate their steps with these, and conversion must not load torch
    Ops = Tensor = Any

# Maps hidden states, [batch, tokens, hidden size], to the next ones.
Forward = Callable[[Ops, Tensor], Tensor]
# Takes the family's own subclass of Hparams, at one layer.
Condition = Callable[[Any], bool]


@dataclass(frozen=True)
class Step:
    """A part of the model whose weights are loaded together, such as a layer's attention or its MLP."""

    forward: Forward
    shared_inputs: tuple[str, ...] = ()
    residual: bool = False
    eager_attention: bool = False
    when: Condition = lambda hparams: True
    prefix: str = ""  # of its tensors' names, where that is not its layer's

    def only(self, when: Condition) -> Self:
        """This step in some of its layers only."""
        return replace(self, when=lambda hparams: self.when(hparams) and when(hparams))

    def under(self, prefix: str) -> Self:
        """This step with its tensors under a prefix such as `v.deepstack.{n}.`."""
        return replace(self, prefix=prefix)


def step(
    *shared_inputs: str, residual: bool = False, eager_attention: bool = False
) -> Callable[[Forward], Step]:
    """Declares a step. Each string names the matrices that share an input, in the order of their use.

    A model may lack some, and a router may stand anywhere. `residual` says that the step returns its input
    plus the last matrix's product, times the model's `residual_scale`. `eager_attention` says that it needs
    the attention scores, which fused kernels never hold.
    """
    return lambda forward: Step(forward, shared_inputs, residual, eager_attention)


def encoder_length(tokens: int) -> int:
    """An encoder-decoder's chunk is the encoder's input, of this length, and then the decoder's."""
    return (tokens + 1) // 2


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder. The steps of `layer` name their tensors without `prefix` and the number.

    `tokens` picks its part of a chunk. `embed` is given their ids in place of hidden states. Without it,
    the stack goes on from the hidden states of the one before.
    """

    embed: Step | None
    layer: tuple[Step, ...]
    final_norm: Step | None
    prefix: str = "blk"
    depth: Callable[[Hparams], int] = lambda hparams: hparams.layers
    tokens: Callable[[Sequence[int], Any], Sequence[int]] = lambda chunk, hparams: chunk

    def prefix_of(self, step: Step) -> str:
        """With `{n}` for the layer's number."""
        return step.prefix or f"{self.prefix}.{{n}}."

    @property
    def numbered_prefixes(self) -> tuple[str, ...]:
        return f"{self.prefix}.{{n}}.", *(step.prefix for step in self.layer if "{n}" in step.prefix)


@dataclass(frozen=True)
class Graph:
    stacks: tuple[Stack, ...]
    head: Step
