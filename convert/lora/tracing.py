"""Where a family's table takes each row and column of a matrix from.

A transform is written for a whole matrix, and an adapter has only two factors. So the table is run on
probes, which are matrices that hold their own row or column numbers. The result says how to rearrange the
factors. Another probe then shows whether the transform really does nothing but rearrange and scale.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.engine.hparams import Hparams
from ggufkit.families.spec import Weight
from ggufkit.format.model import Bytes, Floats, Tensor, TensorType
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.lora.base_weights import short_name
from ggufkit.sources.lora.factors import Update

_PIECE_WEIGHTS = 1 << 20
_SAMPLED_ROWS = 8

_Values = Callable[[np.ndarray], np.ndarray]


def _ones(numbers: np.ndarray) -> np.ndarray:
    return np.ones(len(numbers))


def _counted(numbers: np.ndarray) -> np.ndarray:
    return numbers


def _scattered(numbers: np.ndarray) -> np.ndarray:
    values: np.ndarray = np.sin(np.square(numbers + 1.0))
    return values


@dataclass(frozen=True)
class Layout:
    """Each matrix of the result has these outputs of the sources as its rows, and these inputs as columns.

    Outputs are numbered through all the sources, in the order in which the table takes them.
    """

    outputs: np.ndarray
    inputs: np.ndarray
    scale: float = 1.0
    input_first: bool = False  # the checkpoint stores the sources as [input, output]


@dataclass(frozen=True)
class _Probe:
    """Its values are the products of one number for the output, one for the input and one for the expert."""

    input_first: bool = False
    of_output: _Values = _ones
    of_input: _Values = _ones
    of_expert: _Values = _ones

    def tensor(self, update: Update, first_output: int) -> Tensor:
        outputs, inputs = self.of_output(first_output + np.arange(update.outputs)), np.arange(update.inputs)
        down, across = (
            (self.of_input(inputs), outputs) if self.input_first else (outputs, self.of_input(inputs))
        )

        def read(start: int, stop: int) -> Bytes:
            expert, row = np.divmod(np.arange(start, stop), len(down))
            column = (self.of_expert(expert) * down[row]).astype(np.float32)
            return np.outer(column, across.astype(np.float32)).view(np.uint8)

        return Tensor(update.name, (len(across), len(down), *update.stack), TensorType.F32, read)


class _ProbedTensors:
    """In place of a checkpoint's."""

    def __init__(self, tracer: "Tracer", probe: _Probe) -> None:
        self._tracer, self._probe = tracer, probe
        self.sources: dict[str, Update] = {}
        self.tensors: dict[str, Tensor] = {}

    def _key(self, name: str) -> str:
        return short_name(name.replace("{n}", str(self._tracer.hparams.layer)))

    def __contains__(self, name: str) -> bool:
        key, updates = self._key(name), self._tracer.updates
        parent = f"{key.rsplit('.', 2)[0]}."
        return key in updates or (self._tracer.has_siblings and any(k.startswith(parent) for k in updates))

    def take(self, name: str) -> Tensor:
        if (key := self._key(name)) not in self.tensors:
            first_output = sum(source.outputs for source in self.sources.values())
            self.sources[key] = self._tracer.updates.get(key) or self._tracer.untouched
            self.tensors[key] = self._probe.tensor(self.sources[key], first_output)
        return self.tensors[key]


def find_tracer(updates: Mapping[str, Update], weight: Weight, hparams: Hparams) -> "Tracer | None":
    """None if the adapter changes nothing that this row of the table takes. `updates` are by short names.

    A tensor that the adapter leaves alone is taken to be as large as one that it changes beside it.
    """
    inputs, outputs, *_ = *weight.shape_for(hparams), 1
    for has_siblings in (False, True) if callable(weight.source) else (False,):
        tracer = Tracer(updates, weight, hparams, Update("", inputs, outputs), has_siblings)
        if changed := next((source for source in tracer.sources() if source.terms), None):
            return replace(tracer, untouched=replace(changed, terms={}))
    return None


@dataclass(frozen=True)
class Tracer:
    """For one row of a family's table, at one layer."""

    updates: Mapping[str, Update]
    weight: Weight
    hparams: Hparams
    untouched: Update  # stands for any tensor that the adapter leaves alone
    has_siblings: bool  # a table that asks for q_proj is told that it is there, though only v_proj is changed

    def sources(self) -> list[Update]:
        """What the tensor is assembled from."""
        stored = _ProbedTensors(self, _Probe())
        self._run(stored)
        return list(stored.sources.values())

    def fits(self) -> bool:
        """Whether the updates have the sizes that the base's config gives."""
        return any(self._result(_Probe(input_first)) for input_first in (False, True))

    def layout(self, earlier: Layout | None) -> Layout | None:
        """None if the transform does more than a layout can say. An earlier layer's is tried first."""
        stored = _ProbedTensors(self, _Probe())
        if (whole := self._run(stored)) and [whole] == list(stored.tensors.values()):
            return Layout(np.arange(_height(whole)), np.arange(whole.row_length))
        if earlier and self._holds(earlier, every_row=False):
            return earlier
        traced = (self._trace(input_first) for input_first in (False, True))
        return next((layout for layout in traced if layout and self._holds(layout, every_row=True)), None)

    def _result(self, probe: _Probe) -> Tensor | None:
        return self._run(_ProbedTensors(self, probe))

    def _run(self, stored: _ProbedTensors) -> Tensor | None:
        """None unless the result has the table's shape."""
        try:
            result = self.weight.assemble(stored, self.hparams)
        except GgufkitError:
            return None
        return None if self.weight.shape_problem(result, self.hparams) else result

    def _trace(self, input_first: bool) -> Layout | None:
        plain = _Probe(input_first)
        ones, outputs, inputs = map(
            self._result, (plain, replace(plain, of_output=_counted), replace(plain, of_input=_counted))
        )
        if not (ones and outputs and inputs):
            return None
        if not (scale := float(ones.values(0, 1)[0, 0])):
            return Layout(np.zeros(_height(ones), int), np.zeros(ones.row_length, int), 0.0, input_first)
        if np.ptp(outputs.values(0, 1)):  # so the inputs run down the rows
            return None
        rows = np.concatenate([outputs.values(*piece)[:, 0].copy() for piece in _first_matrix(outputs)])
        numbers = (np.rint(found / scale).astype(int) for found in (rows, inputs.values(0, 1)[0]))
        return Layout(next(numbers), next(numbers), scale, input_first)

    def _holds(self, layout: Layout, every_row: bool) -> bool:
        """Checks some rows of the last matrix, and if asked all rows of the first."""
        result = self._result(_Probe(layout.input_first, _scattered, _scattered, _scattered))
        if not result or (_height(result), result.row_length) != (len(layout.outputs), len(layout.inputs)):
            return False
        height, across = _height(result), _scattered(layout.inputs).astype(np.float32)

        def expected(start: int, stop: int) -> Floats:
            expert, row = np.divmod(np.arange(start, stop), height)
            down = layout.scale * _scattered(expert) * _scattered(layout.outputs[row])
            return np.outer(down.astype(np.float32), across)

        sampled = result.row_count - height + np.linspace(0, height - 1, _SAMPLED_ROWS, dtype=int)
        pieces = [
            *(_first_matrix(result) if every_row else ()),
            *((row, row + 1) for row in sampled.tolist()),
        ]
        bound = 1e-5 * abs(layout.scale)
        return all(np.abs(result.values(*piece) - expected(*piece)).max() <= bound for piece in pieces)


def _height(tensor: Tensor) -> int:
    return tensor.row_count // tensor.matrix_count


def _first_matrix(tensor: Tensor) -> Sequence[tuple[int, int]]:
    return list(tensor.rows(0, _height(tensor)).row_ranges(_PIECE_WEIGHTS))
