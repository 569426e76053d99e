"""One model with its family's declarations. Passes and planners read its structure from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import groupby

from ggufkit.engine.graph import Graph, Step
from ggufkit.engine.hparams import Hparams
from ggufkit.format.model import Model, Tensor


class Role(Enum):
    EMBEDDING = "embedding"  # a table whose rows are looked up
    ATTENTION = "attention"
    FEED_FORWARD = "feed-forward"
    EXPERTS = "experts"  # a stack of matrices, of which a token meets a few
    PER_HEAD = "per-head"  # a stack with a matrix for each attention head, or each of AltUp's streams
    ROUTER = "router"
    CONVOLUTION = "convolution"
    HEAD = "head"
    NORM = "norm"
    BIAS = "bias"
    PARAMETER = "parameter"  # any other small tensor: rope factors, attention sinks, scales

    @property
    def is_quantized(self) -> bool:
        """llama.cpp computes with the others as they are stored, so they stay F32."""
        return self.is_stack or self in (Role.EMBEDDING, Role.ATTENTION, Role.FEED_FORWARD, Role.HEAD)

    @property
    def is_stack(self) -> bool:
        """Each of its matrices has an input of its own."""
        return self in (Role.EXPERTS, Role.PER_HEAD)


@dataclass(frozen=True)
class Stage:
    """A step in its place. `groups` are the full names of its matrices, grouped by the input they share."""

    index: int
    step: Step
    stack: int
    prefix: str  # empty outside the layers
    hparams: Hparams
    groups: tuple[tuple[str, ...], ...]
    takes_ids: bool

    @property
    def matrices(self) -> list[Tensor]:
        return [self.hparams.model.tensors[name] for group in self.groups for name in group]

    @property
    def residual_matrix(self) -> Tensor | None:
        """The one whose product is only added to the step's input."""
        return self.matrices[-1] if self.step.residual and len(self.groups[-1]) == 1 else None


@dataclass(frozen=True, eq=False)
class Network:
    hparams: Hparams
    graph: Graph
    roles: Mapping[str, Role]

    @property
    def model(self) -> Model:
        return self.hparams.model

    @cached_property
    def stages(self) -> list[Stage]:
        """Every step before the head, in order."""
        return [self._stage(index, *place) for index, place in enumerate(self._places())]

    @cached_property
    def head(self) -> Stage:
        return self._stage(len(self.stages), self.graph.head, len(self.graph.stacks) - 1, "", self.hparams)

    @cached_property
    def blocks(self) -> list[list[Stage]]:
        """The stages of each layer together, and between the layers those that are outside them."""
        return [list(stages) for _, stages in groupby(self.stages, lambda stage: stage.prefix)]

    @cached_property
    def layer_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.prefix]

    @cached_property
    def layers(self) -> dict[str, Hparams]:
        """The layers that run, by their prefix. A file may hold others, such as prediction layers."""
        return {stage.prefix: stage.hparams for stage in self.layer_stages}

    @cached_property
    def layer_matrices(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for stage in self.layer_stages for tensor in stage.matrices}

    @property
    def without_final_norm(self) -> "Network":
        """Its final states are those that llama.cpp gives a draft."""
        *first, last = self.graph.stacks
        return replace(self, graph=replace(self.graph, stacks=(*first, replace(last, final_norm=None))))

    def experts(self, name: str) -> int:
        """How many matrices a tensor stacks. A head's, or a lone one, is an expert that every token meets."""
        return self.model.tensors[name].matrix_count if self.roles[name].is_stack else 1

    def experts_used(self, name: str) -> int:
        return self.hparams.experts_used if self.roles[name] is Role.EXPERTS else self.experts(name)

    def _places(self) -> Iterator[tuple[Step, int, str, Hparams]]:
        for index, stack in enumerate(self.graph.stacks):
            if stack.embed:
                yield stack.embed, index, "", self.hparams
            for layer in map(self.hparams.at, range(stack.depth(self.hparams))):
                for step in (step for step in stack.layer if step.when(layer)):
                    yield step, index, stack.prefix_of(step).format(n=layer.layer), layer
            if stack.final_norm:
                yield stack.final_norm, index, "", self.hparams

    def _stage(self, index: int, step: Step, stack: int, prefix: str, hparams: Hparams) -> Stage:
        named = ([f"{prefix}{name}.weight" for name in names.split()] for names in step.shared_inputs)
        present = (tuple(name for name in names if name in self.model.tensors) for names in named)
        takes_ids = step is self.graph.stacks[stack].embed
        return Stage(index, step, stack, prefix, hparams, tuple(filter(None, present)), takes_ids)


def head_name(model: Model) -> str | None:
    """The tensor that gives the logits, which may be the embedding."""
    names = (name for name in ("output.weight", "token_embd.weight") if name in model.tensors)
    return next(names, None) if model.purpose in ("decoder", "encoder-decoder") else None
