"""Executing a saved package without Core ML, through coremltools' own definition of each operation.

Arithmetic is done in float32, since numpy would also sum in float16. Each result is then rounded to the type
that the package declares, so an overflow shows.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggufkit.coreml.description import block_of, read_spec
from ggufkit.coreml.tools import coremltools
from ggufkit.runtime.checks import NotRunError
from ggufkit.runtime.errors import GgufkitError

Values = MutableMapping[str, Any]
_SMALL_PALETTE = 1 << 17  # weights
_NO_ARITHMETIC = (
    "constexpr_",
    "slice_",
    "gather",
    "reshape",
    "transpose",
    "concat",
    "tile",
    "expand_dims",
    "squeeze",
)


class Executor:
    def __init__(self, package: Path) -> None:
        self.path = package
        self._spec, weights = read_spec(package)
        with coremltools() as ct:
            self._loader = ct.converters.mil.frontend.milproto.load
            self._context = self._loader.TranscriptionContext(str(weights))

    def operations(self, function: str | None = None) -> Any:
        return self._block(function).operations

    def run(self, function: str | None, inputs: Mapping[str, Any], states: Values) -> dict[str, Any]:
        """`states` starts empty, and is updated as Core ML's are."""
        block, values = self._block(function), dict(inputs)
        last_use = {name: index for index, op in enumerate(block.operations) for name in names_used(op)}
        for index, operation in enumerate(block.operations):
            if operation.type in ("read_state", "write_state"):
                self._use_state(operation, values, states)
            else:
                values |= self.compute(operation, values)
            for name in names_used(operation):
                if last_use[name] == index and name not in block.outputs:
                    values.pop(name, None)
        return {name: values[name] for name in block.outputs}

    def compute(self, operation: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        with self._errors(operation) as ct:
            given = {key: self._load(value) for key, value in operation.attributes.items() if key != "name"}
            for key, argument in operation.inputs.items():
                each = [
                    values[b.name] if b.HasField("name") else self._load(b.value) for b in argument.arguments
                ]
                given[key] = each if key == "values" else each[0]
            results = [given["val"]] if operation.type == "const" else self._apply(ct, operation.type, given)
            return {
                output.name: _narrowed(result)
                if output.type.tensorType.dataType == ct.proto.MIL_pb2.FLOAT16
                else result
                for output, result in zip(operation.outputs, results, strict=True)
            }

    def _apply(self, ct: Any, kind: str, given: dict[str, Any]) -> list[Any]:
        if not kind.startswith(_NO_ARITHMETIC):
            given = {key: _widened(value) for key, value in given.items()}
        if kind == "silu":  # coremltools only declares these two
            return [torch.nn.functional.silu(torch.from_numpy(given["x"])).numpy()]
        if kind == "conv" and given["weight"].shape[2:] == (1, 1) and np.all(given.get("strides", 1) == 1):
            x, weight, bias = (given.get(key) for key in ("x", "weight", "bias"))
            tensors = (each if each is None else torch.from_numpy(each) for each in (x, weight, bias))
            return [torch.conv2d(*tensors, groups=int(given.get("groups", 1))).numpy()]  # type: ignore[call-overload]
        if kind == "constexpr_lut_to_dense" and _is_large_palette(given):
            return [self._looked_up(ct, given["indices"], given["lut"])]
        return self._by_definition(ct, kind, given)

    def _looked_up(self, ct: Any, indices: Any, lut: Any) -> Any:
        """coremltools would copy the table for each weight, so it only checks the last row."""
        tables = lut.reshape(len(lut), -1)
        values = np.take_along_axis(
            tables, np.asarray(indices).view(np.uint8).reshape(len(lut), -1), 1
        ).reshape(indices.shape)
        [last] = self._by_definition(ct, "constexpr_lut_to_dense", {"indices": indices[-1:], "lut": lut[-1:]})
        if not np.array_equal(values[-1:], last, equal_nan=True):
            raise NotRunError(f"A palette of {self.path.name} has a layout that ggufkit does not know.")
        return values

    def _by_definition(self, ct: Any, kind: str, given: dict[str, Any]) -> list[Any]:
        mil = ct.converters.mil.mil
        if kind not in mil.ops.registry.SSAOpRegistry.core_ops:
            raise NotRunError(f"coremltools has no operation {kind}, which {self.path.name} uses.")
        with (
            mil.Function({}, opset_version=ct.target(self._spec.specificationVersion)),
            np.errstate(all="ignore"),
        ):
            made = getattr(mil.Builder, kind)(**given)
        outputs = list(made) if isinstance(made, list | tuple) else [made]
        if kind.startswith("constexpr_"):
            return [outputs[0].op.materialized_val_inference()]
        if any(output.val is None for output in outputs):
            raise NotRunError(f"coremltools cannot compute the {kind} of {self.path.name} without Core ML.")
        return [output.val for output in outputs]

    def _use_state(self, operation: Any, values: Values, states: Values) -> None:
        with self._errors(operation):
            state = operation.inputs["input"].arguments[0].name
            if operation.type == "write_state":
                states[state] = values[operation.inputs["data"].arguments[0].name]
                return
            [output] = operation.outputs
            if state not in states:
                states[state] = np.zeros(
                    [each.constant.size for each in output.type.tensorType.dimensions], np.float16
                )
            values[output.name] = states[state]

    def _load(self, value: Any) -> Any:
        loaded = self._loader._load_value(self._context, value)
        return bool(loaded) if isinstance(loaded, np.bool_) else loaded  # numpy takes no such `keepdims`

    def _block(self, function: str | None) -> Any:
        functions = self._spec.mlProgram.functions
        return block_of(functions[function or next(iter(functions))])

    @contextmanager
    def _errors(self, operation: Any) -> Iterator[Any]:
        with coremltools() as ct:
            try:
                yield ct
            except (ValueError, KeyError, IndexError, TypeError, RuntimeError, AssertionError) as error:
                cause = " ".join(str(error).split())[:300]
                # These two are a wrong type, shape or name. Others may be limits of coremltools.
                kind = GgufkitError if isinstance(error, ValueError | KeyError) else NotRunError
                raise kind(f"The {operation.type} in {self.path.name} failed: {cause}") from error


def names_used(operation: Any) -> list[str]:
    return [
        each.name
        for argument in operation.inputs.values()
        for each in argument.arguments
        if each.HasField("name")
    ]


def _is_large_palette(given: Mapping[str, Any]) -> bool:
    """Of single values, with tables that go by rows."""
    if "shape" in given or given["indices"].size <= _SMALL_PALETTE:
        return False
    return bool(given["lut"].size == len(given["lut"]) * given["lut"].shape[-2])


def _widened(value: Any) -> Any:
    """torch casts with vector instructions, and numpy may not."""
    if isinstance(value, list):
        return list(map(_widened, value))
    if getattr(value, "dtype", None) != np.float16:
        return value
    return (
        torch.from_numpy(np.require(value, requirements=("C", "W"))).float().numpy()
        if value.ndim
        else np.float32(value)
    )


def _narrowed(value: Any) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float16)[()]
