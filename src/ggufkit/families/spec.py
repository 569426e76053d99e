"""What a family declares."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from ggufkit.engine.graph import Condition, Graph
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.network import Network, Role
from ggufkit.format.metadata import Value
from ggufkit.format.model import Model, Tensor, TensorInfo
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

# These take the family's own subclass of Hparams, at the tensor's layer.
Transform = Callable[[Tensor, Any], Tensor]


class Stored(Protocol):
    """A checkpoint's tensors. In names, `{n}` is the layer that is being assembled."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str) -> Tensor:
        """The tensor, which then counts as used. If it is absent, the assembly ends and that is reported."""


Assembly = Callable[[Stored, Any], Tensor]


@dataclass(frozen=True)
class Weight:
    """One row of a family's table. The constructors in `table.py` give its role.

    `source` is a checkpoint name, a function that assembles the tensor from several, or None for one
    that is computed from the config. `shape`, after any transform and in GGUF order, is numbers, attributes
    of the family's hparams, and products such as `2*q_dim`. A tensor exists only in the layers or models
    where `when` holds. `float32` is for an embedding that llama.cpp reads only as F32, and `any_float` for
    a large tensor of a tower that cannot be quantized, but need not be F32.
    """

    role: Role
    source: str | Assembly | None
    shape: str = "hidden_size"
    transform: Transform | None = None
    optional: bool = False
    when: Condition = lambda hparams: True
    float32: bool = False
    any_float: bool = False

    def assemble(self, stored: Stored, hparams: Hparams) -> Tensor:
        assert self.source is not None
        tensor = stored.take(self.source) if isinstance(self.source, str) else self.source(stored, hparams)
        return self.transform(tensor, hparams) if self.transform else tensor

    def shape_for(self, hparams: Hparams) -> tuple[int, ...]:
        return tuple(
            math.prod(int(term) if term.isdigit() else getattr(hparams, term) for term in size.split("*"))
            for size in self.shape.split()
        )

    def shape_problem(self, tensor: TensorInfo, hparams: Hparams) -> str | None:
        if tensor.has_shape(expected := self.shape_for(hparams)):
            return None
        return (
            f"{tensor.name} has the shape {list(tensor.shape[::-1])}, "
            f"and the settings give {list(expected[::-1])}"
        )


@dataclass(frozen=True)
class Description:
    """A config as keys under the architecture's prefix, tensors computed from it, and keys in full."""

    hparams: Mapping[str, Value]
    tensors: tuple[Tensor, ...] = ()
    other_keys: Mapping[str, Value] = field(default_factory=dict)
    ignored_window: int = 0  # a sliding window that the source has, and llama.cpp does not apply
    unused: Mapping[str, str] = field(default_factory=dict)  # patterns of a tower's weights that never run

    def __or__(self, hparams: Mapping[str, Value]) -> Self:
        return replace(self, hparams={**self.hparams, **hparams})


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a text model's family and a tower have in common."""

    weights: Mapping[str, Weight]
    graph: Graph
    hparams: type[Hparams] = Hparams
    config_defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own
    body_prefix: str = "model."  # which a checkpoint saved without its head lacks
    buffers: tuple[str, ...] = ()  # patterns of stored tensors that are not weights, or only repeat one
    left_out: Mapping[str, str] = field(default_factory=dict)  # patterns of weights to drop, and their names

    def variant(self, **changes: Any) -> Self:
        """One that differs from this one in those fields. Its `config_defaults` add to these."""
        defaults = {**self.config_defaults, **changes.pop("config_defaults", {})}
        return replace(self, config_defaults=defaults, **changes)

    @property
    def has_experts(self) -> bool:
        return any(weight.role is Role.EXPERTS for weight in self.weights.values())

    def network(self, model: Model) -> Network:
        hparams = self.hparams(model)
        roles = {name: weight.role for name, weight, _ in self.table(hparams) if name in model.tensors}
        return Network(hparams, self.graph, roles)

    def table(self, hparams: Hparams) -> Iterator[tuple[str, Weight, Hparams]]:
        """Each tensor that this model can have, with its layer's hparams, in the order of the file."""
        for name, weight in self.weights.items():
            if "{n}" not in name and weight.when(hparams):
                yield name, weight, hparams
        for stack in self.graph.stacks:
            prefixes = stack.numbered_prefixes
            for layer in map(hparams.at, range(stack.depth(hparams))):
                for name, weight in self.weights.items():
                    if name.startswith(prefixes) and weight.when(layer):
                        yield name.format(n=layer.layer), weight, layer

    def tensor_problems(self, model: Model, allow_extra: bool = False) -> list[str]:
        """The missing, misshapen and extra tensors of a GGUF model, any of which stops llama.cpp."""
        missing, misshapen, extra = [], [], dict(model.tensors)
        for name, weight, hparams in self.table(self.hparams(model)):
            if tensor := extra.pop(name, None):
                misshapen.append(weight.shape_problem(tensor, hparams))
            elif not weight.optional:
                missing.append(name)
        problems = [problem for problem in misshapen if problem][:5]
        if missing:
            problems.append(f"missing tensors: {listing(missing)}")
        if extra and not allow_extra:
            problems.append(f"tensors that {model.architecture} does not have: {listing(list(extra))}")
        return problems


@dataclass(frozen=True, kw_only=True)
class Family(ModelSpec):
    title: str  # its row in the manual's table, which families of one title share
    limits: str = ""  # for that row, in Markdown
    tested_on: str = ""  # the published checkpoints whose real weights were checked
    architecture: str  # in GGUF
    model_type: str  # in config.json
    classes: tuple[str, ...]
    describe: Callable[[Config, Reporter], Description]
    other_model_types: tuple[str, ...] = ()
    without_lora: tuple[str, ...] = ()  # matrices in `weights` that llama.cpp multiplies without an adapter
    aborts_with_lora: tuple[str, ...] = ()  # and those on which it aborts with one
    recognises: Callable[[Model], bool] = lambda model: True  # among the GGUF files of its architecture
    only_embeds: bool = False  # an encoder, which has no head to generate with
    config_keys: str = ""  # the fields of stock configs, beyond the usual ones and those with defaults
    draft: "Family | None" = None  # its prediction layer, as a model of its own
    old_fields: Mapping[str, str] = field(default_factory=dict)  # each overrides the field that replaced it
    when: Callable[[Config], bool] | None = None  # takes such configs from the family that has its classes
    respell: Callable[[Config], Config] = lambda config: config  # into the fields that `describe` reads
    classifier: Mapping[str, str] = field(default_factory=dict)  # a reranker's tensors, and their sources
    dense: tuple[str, ...] = ()  # llama.cpp's names for sentence-transformers' Dense modules

    def variant(self, **changes: Any) -> Self:
        if changes.get("architecture", self.architecture) != self.architecture:
            changes.setdefault("classifier", {})  # llama.cpp loads one for few architectures
        if "title" in changes:
            changes = {"limits": "", "tested_on": ""} | changes
        return super().variant(**changes)
