"""A folder's matrices as tensors of the model that it was made from.

Converters name weights as they like. But all multiply in the model's order, so weights are matched by that,
and by their shapes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ggufkit.coreml.decoder import EMBEDDING, HEAD, LAYER_MATRICES, from_gguf, to_gguf
from ggufkit.coreml.description import recorded_scales
from ggufkit.coreml.executor import Executor, names_used
from ggufkit.coreml.folder import Folder
from ggufkit.coreml.layout import INFER, PACKAGE
from ggufkit.coreml.packages import SCALES_KEY
from ggufkit.format.model import Bytes, Model, Tensor, TensorType
from ggufkit.runtime.checks import NotRunError
from ggufkit.runtime.errors import GgufkitError

_CACHED = 3  # matrices or slices of them: those of one step


@dataclass(frozen=True, eq=False)
class _Piece:
    """A matrix or a slice of one. `makers` has the operation that gives each value of its function."""

    executor: Executor
    makers: dict[str, Any]
    name: str
    rows: int
    columns: int

    def decode(self) -> np.ndarray:
        return np.asarray(self._value(self.name)).reshape(self.rows, self.columns)

    def _value(self, name: str) -> Any:
        if name not in self.makers:
            raise NotRunError(f"The weights of {self.executor.path.name} depend on its input {name}.")
        inputs = {each: self._value(each) for each in names_used(self.makers[name])}
        return self.executor.compute(self.makers[name], inputs)[name]


def _pieces(executor: Executor, function: str | None, uses: dict[str, str]) -> Iterator[_Piece]:
    """`uses` names the input that is the weight, for each kind of operation."""
    operations = executor.operations(function)
    makers = {output.name: operation for operation in operations for output in operation.outputs}
    for operation in (each for each in operations if uses.get(each.type) in list(each.inputs)):
        if maker := makers.get(name := operation.inputs[uses[operation.type]].arguments[0].name):
            rows, *rest = (each.constant.size for each in maker.outputs[0].type.tensorType.dimensions)
            yield _Piece(executor, makers, name, rows, math.prod(rest))


def require_executable(folder: Folder) -> None:
    if failed := [check.detail for check in folder.checks() if check.status == "failed"]:
        raise NotRunError(f"{folder.path} is not sound: {failed[0].splitlines()[0]}")
    if any(model.path.suffix != PACKAGE for model in folder.used):
        raise NotRunError(
            f"Only Core ML can run the compiled models of {folder.path}. Give the folder of packages."
        )
    if folder.meta and folder.meta.monolithic:
        raise NotRunError(f"{folder.path} has one monolithic model, and only chunked ones are run.")


def with_folder_weights(source: Model, folder: Folder) -> Model:
    """The source with the folder's embeddings, matrices and head. Its norms and biases stay."""
    require_executable(folder)
    meta = folder.meta
    assert meta, "the folder is sound"
    model, decode = from_gguf(source), lru_cache(_CACHED)(_Piece.decode)
    products = {"conv": "weight", "linear": "weight"}
    embeddings, *chunks, head = (Executor(each.path) for each in folder.used)
    scales = {
        name: factor for each in folder.used for name, factor in recorded_scales(each, SCALES_KEY).items()
    }
    layers = [f"blk.{n}.{name}.weight" for n in range(model.hparam("block_count")) for name in LAYER_MATRICES]
    tensors = {}
    for names, pieces in (
        ([EMBEDDING], _pieces(embeddings, None, {"gather": "x"})),
        (layers, (piece for chunk in chunks for piece in _pieces(chunk, INFER, products))),
        ([HEAD], _pieces(head, None, products)),
    ):
        for name in names:
            tensors[name] = _joined(model.tensors[name], pieces, decode, scales.get(name, 1.0))
        if names is layers and next(pieces, None):
            raise _another_model(f"Its {meta.num_chunks} chunks hold more layers than the source has.")
    return to_gguf(replace(model, tensors=model.tensors | tensors))


def _joined(
    tensor: Tensor, pieces: Iterator[_Piece], decode: Callable[[_Piece], np.ndarray], scale: float
) -> Tensor:
    """From the next pieces: slices of its rows, of which the last may be padded, or slices of its columns."""
    taken: list[_Piece] = []
    while sum(piece.rows * piece.columns for piece in taken) < tensor.weight_count and (
        piece := next(pieces, None)
    ):
        taken.append(piece)
    by_rows = all(piece.columns == tensor.row_length for piece in taken)
    rows, columns = sum(piece.rows for piece in taken), sum(piece.columns for piece in taken)
    if by_rows:
        fits = rows == tensor.row_count or (rows > tensor.row_count and tensor.name in (EMBEDDING, HEAD))
    else:
        fits = columns == tensor.row_length and all(piece.rows == tensor.row_count for piece in taken)
    if not fits:
        found = " and ".join(f"{piece.rows} x {piece.columns}" for piece in taken[:2]) or "nothing"
        raise _another_model(
            f"For {tensor.name}, of {tensor.row_count} x {tensor.row_length}, it has {found}."
        )

    def read(start: int, stop: int) -> Bytes:
        parts, first = [], 0
        for piece in taken:
            if start < first + piece.rows and first < stop:
                parts.append(decode(piece)[max(start - first, 0) : stop - first])
            first += piece.rows * by_rows
        values = np.concatenate(parts, axis=int(not by_rows)).astype(np.float32) / np.float32(scale)
        return np.asarray(values.view(np.uint8))

    return Tensor(tensor.name, tensor.shape, TensorType.F32, read, is_read_whole=True)


def _another_model(how: str) -> GgufkitError:
    return GgufkitError(
        f"The folder does not hold this model. {how}", "Give the model that it was made from."
    )
