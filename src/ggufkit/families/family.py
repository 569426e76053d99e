"""What a family declares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ggufkit.format.metadata import Value
from ggufkit.format.model import Model, Tensor, TensorInfo
from ggufkit.forward.graph import Graph
from ggufkit.forward.settings import Settings, read_settings
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

Transform = Callable[[Tensor, Settings], Tensor]


@dataclass(frozen=True)
class Weight:
    """One row of a family's table. In names, `{n}` is the layer.

    `shape` names attributes of `Settings`, in GGUF order. A tensor without a `source` is computed
    from the config.
    """

    source: str | None
    shape: str
    transform: Transform | None = None
    optional: bool = False

    def shape_problem(self, tensor: TensorInfo, settings: Settings) -> str | None:
        expected = tuple(getattr(settings, size) for size in self.shape.split())
        if tensor.shape == expected:
            return None
        return f"{tensor.name} has the shape {list(tensor.shape[::-1])}, and the settings give {list(expected[::-1])}"


@dataclass(frozen=True)
class Description:
    """What a config becomes: keys under the architecture's prefix, and tensors computed from it."""

    settings: dict[str, Value]
    tensors: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    classes: tuple[str, ...]
    weights: Mapping[str, Weight]
    describe: Callable[[Config, Reporter], Description]
    graph: Graph
    config_defaults: Mapping[str, Any] = field(default_factory=dict)
    buffers: tuple[str, ...] = ()  # endings of the names of stored tensors that are not weights

    def table(self, layers: int) -> Iterator[tuple[str, Weight]]:
        """The table with its layers written out, in the order of the file."""
        yield from ((name, weight) for name, weight in self.weights.items() if "{n}" not in name)
        for n in range(layers):
            for name, weight in self.weights.items():
                if "{n}" in name:
                    yield (
                        name.format(n=n),
                        replace(weight, source=weight.source and weight.source.format(n=n)),
                    )

    def tensor_problems(self, model: Model) -> list[str]:
        """The missing, misshapen and extra tensors of a GGUF model, any of which stops llama.cpp."""
        settings = read_settings(model)
        table = dict(self.table(settings.layers))
        problems = []
        if missing := [
            name for name, weight in table.items() if not weight.optional and name not in model.tensors
        ]:
            problems.append(f"missing tensors: {listing(missing)}")
        if extra := [name for name in model.tensors if name not in table]:
            problems.append(f"tensors that {self.architecture} does not have: {listing(extra)}")
        shapes = (
            table[name].shape_problem(tensor, settings)
            for name, tensor in model.tensors.items()
            if name in table
        )
        return problems + [problem for problem in shapes if problem][:5]
