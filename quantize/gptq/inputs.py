"""Each matrix's inputs in two models: the reference, and the one that is quantized up to that matrix."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ggufkit.engine.activations import HIDDEN, Activations, ActivationStore
from ggufkit.engine.batch import Chunks, Tokens
from ggufkit.engine.device import Bits
from ggufkit.engine.low_precision import LowPrecision
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Hook, Matmuls
from ggufkit.engine.network import Network, Stage
from ggufkit.engine.ops import run_stage
from ggufkit.engine.outliers import clipping, norms, scaled
from ggufkit.engine.runner import make_batches
from ggufkit.engine.weights import Weights
from ggufkit.quantize.gptq.factors import Hessian, hessians_of
from ggufkit.quantize.gptq.mirror import Mirror
from ggufkit.quantize.gptq.outer_products import OuterProducts
from ggufkit.runtime.threads import Result

_LONGEST = 10  # the most that a token's input or error counts for, in those of an ordinary strong token
_REFERENCE, _QUANTIZED = "reference", "quantized"


@dataclass(frozen=True)
class Statistics:
    """With y the quantized model's input: Σ y ⊗ y for each expert, and Σ error ⊗ y for Qronos' correction.

    The error is the reference's input less y. For a matrix whose product is added to the residual stream,
    `error_is_output`, and it is the difference between the two streams after that.
    """

    hessians: dict[int, Hessian]
    error: Mirror | None = None
    error_is_output: bool = False


class _SeenError(Exception):
    """Ends a step once it has given what was wanted."""


class LayerInputs:
    def __init__(
        self,
        network: Network,
        chunks: Chunks,
        machine: Machine,
        pool: Executor,
        activations: ActivationStore,
        bits: Bits,
    ) -> None:
        self._network, self._machine, self._pool, self._activations = network, machine, pool, activations
        self._batches = make_batches(network, machine.group.share(chunks), machine)
        self._weights = {
            model: Weights(network, machine.device, bits, threads=machine.ahead)
            for model in (_REFERENCE, _QUANTIZED)
        }
        self.weights = self._weights[_QUANTIZED]
        self._reference_has_advanced = False
        self._has_last_input = False  # of a residual step, from which the quantized model can finish it

    def measure(self, stage: Stage, name: str, first_token: float, is_last: bool) -> Statistics:
        """For the last matrix of a step, the reference also finishes it, which saves running it again."""
        device = self._machine.device
        if self._network.roles[name].is_stack:  # the two models send different tokens to each expert
            return self._measure_experts(stage, name)
        is_residual = stage.step.residual and stage.groups[-1] == (name,)

        def inputs(index: int) -> tuple[Tensor, Tensor]:
            reference = self._activations.get(f"{_REFERENCE} {index}")
            quantized = self._activations.get(f"{_QUANTIZED} {index}")
            y, tokens, _ = self._input_of(name, _QUANTIZED, stage, index, quantized, finish=False)
            x, _, after = self._input_of(name, _REFERENCE, stage, index, reference, finish=is_last)
            error = x - y
            if is_residual:
                error = LowPrecision.of(error, device).matmul(self._weights[_REFERENCE].low_precision(name))
                error += tokens.unpad(reference[HIDDEN] - quantized[HIDDEN]) / stage.hparams.residual_scale
                self._activations.put(f"input {index}", {HIDDEN: y.bfloat16()})
            factors = clipping(norms(error, device), _LONGEST).minimum(clipping(norms(y, device), _LONGEST))
            factors = factors.masked_fill(tokens.unpad(tokens.positions) == 0, first_token**0.5)
            error, y = scaled(error, factors), scaled(y, factors)
            self._activations.put(f"{_REFERENCE} {index}", after, reference)
            return error, y

        hessian, errors = OuterProducts(self._pool, device), OuterProducts(self._pool, device)
        for error, y in self._each_batch(inputs):
            hessian.add(y)
            errors.add(error, y)
        self._reference_has_advanced, self._has_last_input = is_last, is_residual
        found = hessians_of({"inputs": hessian, "errors": errors}, self._machine.group)
        return Statistics({0: found["inputs"]}, Mirror(found["errors"].sums, device), is_residual)

    def advance(self, stage: Stage) -> None:
        """Takes both models through a step whose matrices have all been quantized."""

        def run(model: str, index: int) -> None:
            before = self._activations.get(f"{model} {index}")
            self._activations.put(f"{model} {index}", self._run(model, stage, index, before), before)

        def finish(index: int) -> None:
            before = self._activations.get(f"{_QUANTIZED} {index}")
            tokens = self._batches[index].stacks[stage.stack]
            [name], y = stage.groups[-1], self._activations.tensor(f"input {index}").float()
            output = Matmuls(self.weights).linear(name, None, y, tokens)
            bias = name.removesuffix("weight") + "bias"
            output = tokens.pad(output + self.weights.get(bias) if bias in self.weights else output)
            after = before[HIDDEN].add(output, alpha=stage.hparams.residual_scale)
            self._activations.put(f"{_QUANTIZED} {index}", before | {HIDDEN: after}, before)
            self._activations.put(f"input {index}", {})

        list(self._each_batch(finish if self._has_last_input else partial(run, _QUANTIZED)))
        if not self._reference_has_advanced:
            list(self._each_batch(partial(run, _REFERENCE)))
        self._reference_has_advanced = self._has_last_input = False
        self.release()

    def release(self) -> None:
        for weights in self._weights.values():
            weights.release()

    def _measure_experts(self, stage: Stage, name: str) -> Statistics:
        def inputs(index: int) -> list[tuple[int, Tensor]]:
            seen = []

            def hook(multiplied: str, expert: int, x: Tensor, tokens: Tokens) -> None:
                if multiplied == name:
                    seen.append((expert, x))

            self._run(_QUANTIZED, stage, index, self._activations.get(f"{_QUANTIZED} {index}"), hook)
            return seen

        hessians = defaultdict[int, OuterProducts](partial(OuterProducts, self._pool, self._machine.device))
        for seen in self._each_batch(inputs):
            for expert, y in seen:
                hessians[expert].add(y)
        return Statistics(hessians_of(hessians, self._machine.group))

    def _input_of(
        self, name: str, model: str, stage: Stage, index: int, activations: Activations, finish: bool
    ) -> tuple[Tensor, Tokens, Activations]:
        """A matrix's input, and the activations: after the step if it is to `finish`, else as they were."""
        seen = []

        def hook(multiplied: str, expert: int, x: Tensor, tokens: Tokens) -> None:
            if multiplied == name:
                seen.append((x, tokens))
                if not finish:
                    raise _SeenError

        with suppress(_SeenError):
            activations = self._run(model, stage, index, activations, hook)
        return *seen[0], activations

    def _run(self, model: str, stage: Stage, index: int, before: Activations, *hook: Hook) -> Activations:
        return run_stage(stage, self._batches[index], before, Matmuls(self._weights[model], *hook))

    def _each_batch(self, work: Callable[[int], Result]) -> Iterator[Result]:
        return self._machine.map(self._pool, work, range(len(self._batches)))
