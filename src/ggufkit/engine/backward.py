"""A backward pass, one step at a time, whose gradients measure the effect of an error on the output.

The output's gradient is a random vector with the covariance of its Fisher information. The mean square of
(gradient · error) at any place is then twice the KL divergence that a small error there causes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.activations import HIDDEN, ActivationStore
from ggufkit.engine.batch import Chunks, Tokens
from ggufkit.engine.device import Device
from ggufkit.engine.hparams import Hparams
from ggufkit.engine.low_precision import LowPrecision
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Network, Stage
from ggufkit.engine.ops import run_stage
from ggufkit.engine.outliers import clipping, fading, norms, scaled
from ggufkit.engine.runner import Advance, Runner, make_batches, run_head
from ggufkit.engine.weights import Weights
from ggufkit.format.model import POOLED, Purpose, TensorInfo
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.storage.store import Store

_Map = Callable[[Tensor], Tensor]
_HeadJob = tuple[int, list[int], Tensor, bool]

# The most that a token's gradient times its input counts for, in those of an ordinary strong token.
_STRONGEST = 10
# The first is the attention sink, whose effect grows with the tokens after it. This is for each √token.
_STRONGEST_FIRST = 4
# Each norm multiplies the gradient of a hidden state that stays zero by 1 / √epsilon, which would overflow.
_LARGEST_GRADIENT = 1e5
_BACKWARD_COST = 3  # of a step, in forward ones


@dataclass(frozen=True)
class Gradient:
    """A matrix's input and the gradient at its output, with a row for each of the real `tokens`.

    For a lookup in an embedding, `x` holds the ids. Outlying tokens' gradients are scaled down, so that they
    do not decide what is summed from them.
    """

    name: str
    expert: int
    x: Tensor
    grad_output: Tensor
    tokens: Tokens

    @property
    def is_lookup(self) -> bool:
        return not self.x.is_floating_point()


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, backward: _Map) -> Tensor:
        ctx.pass_back = backward
        return forward(x.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pass_back(gradients[0]), None, None


class _Differentiated(Matmuls):
    """Records each matrix's `Gradient`. Most of a logit gradient is too small for int8, so it is `exact`.

    The product of the `skipped` matrix is zeros. No gradient depends on one that only joins the residual.
    """

    def __init__(
        self, weights: Weights, is_pooled: bool, exact: bool = False, skipped: TensorInfo | None = None
    ) -> None:
        super().__init__(weights)
        self._is_pooled = is_pooled
        self._exact = exact
        self._skipped = skipped
        self.gradients: list[Gradient] = []

    def linear(self, name: str, expert: int | None, x: Tensor, tokens: Tokens) -> Tensor:
        weights, device, inputs = self.weights, self.weights.device, x.detach()

        def backward(gradient: Tensor) -> Tensor:
            self._record(name, expert or 0, inputs, inputs, tokens, gradient)
            if self._exact:
                return device.matmul(gradient, weights.transposed(name, expert), weights.bits)
            transposed = weights.low_precision(name, expert, transposed=True)
            return LowPrecision.of(gradient, device).matmul(transposed)

        def forward(x: Tensor) -> Tensor:
            if self._skipped and name == self._skipped.name:
                return x.new_zeros(len(x), self._skipped.row_count)
            return Matmuls.linear(self, name, expert, x, tokens)

        output: Tensor = _Matmul.apply(x, forward, backward)  # type: ignore[no-untyped-call]
        return output

    def embed(self, name: str, ids: Tensor, tokens: Tokens) -> Tensor:
        rows = super().embed(name, ids, tokens).requires_grad_()
        rows.register_hook(partial(self._record, name, 0, ids, rows.detach(), tokens))  # type: ignore[no-untyped-call]
        return rows

    def _record(
        self, name: str, expert: int, x: Tensor, inputs: Tensor, tokens: Tokens, gradient: Tensor
    ) -> None:
        """A rounding error grows with the input, so the huge gradient at a near-zero one means nothing."""
        device = self.weights.device
        positions, lengths = tokens.unpad(tokens.positions), tokens.unpad(tokens.lengths)
        for_sinks = _STRONGEST_FIRST * lengths.to(device.widest_float).sqrt() * (positions == 0)
        most = for_sinks.clamp(min=_STRONGEST)
        if self._is_pooled:  # either end may be the whole output
            most = most.masked_fill((positions == 0) | (positions == lengths - 1), torch.inf)
        factors = fading(sizes := norms(inputs, device))
        factors = factors * clipping(norms(gradient, device) * factors * sizes, most)
        self.gradients.append(Gradient(name, expert, x, scaled(gradient, factors), tokens))


def _random_gradient(output: Tensor, purpose: Purpose, seed: list[int], device: Device) -> Tensor:
    """Sampling a label gives the same covariance, but a rare label then outweighs a whole chunk."""
    random = np.frombuffer(np.random.default_rng(seed).bytes(output.numel() // 8 + 1), np.uint8)
    bits = device.upload(torch.from_numpy(np.unpackbits(random)[: output.numel()]))
    signs = bits.reshape(output.shape).float().mul_(2).sub_(1)
    if purpose == "reranker":  # what is measured is then the squared error of its score
        return signs
    if purpose in ("embedding", "projector"):
        return signs.div_(output.norm(dim=-1, keepdim=True).clamp(min=1e-20))
    probabilities = output.softmax(-1).clamp_(min=1e-20)  # products of smaller ones are slow denormals
    noise = signs.mul_(probabilities.sqrt())
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


def logits_at_once(hparams: Hparams) -> int:
    """How many one job of the head holds. A matmul of fewer than 64 rows is slow."""
    return max(1 << 22, 64 * hparams.vocab_size)


def _unused_edges(tokens: Tokens, length: int) -> list[int]:
    """The starts and stops of the positions from which nothing is ever sampled.

    Those are the insides of images, and the first token. Its own logits are very fragile, because the last
    layers must cancel the attention sink's massive activation for them.
    """
    edges = [edge for span in tokens.spans for edge in (span.start, span.stop)]
    return [0, 1, *edges] if length > 1 and edges[:1] != [0] else edges


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


class Backward:
    """With gradient checkpointing: each step's input is kept, and the step is run again in its turn."""

    def __init__(
        self, network: Network, chunks: Chunks, machine: Machine, pool: Executor, store: Store
    ) -> None:
        self._network, self._machine, self._pool, self._store = network, machine, pool, store
        self._batches = make_batches(network, machine.group.share(chunks), machine)
        self._activations = ActivationStore(store, machine.device, machine.group)
        self._weights = Weights(
            network, machine.device, machine.device.calibration_bits, threads=machine.ahead
        )
        self._is_pooled = network.model.purpose in (*POOLED, "projector")

    @property
    def predictions(self) -> int:
        """How many outputs the gradients are summed over, on all ranks."""
        return sum(self._machine.group.all_gather(int(self._store["predictions"])))

    def run(self, start_task: Callable[[int], Advance]) -> Iterator[Iterator[list[Gradient]]]:
        """For each step from the head down, its matrices' gradients, a batch of this rank's at a time.

        The store is saved when the next step is asked for, and an interrupted run goes on from there.
        """
        network, activations, chunks = self._network, self._activations, sum(map(len, self._batches))
        stages = network.stages
        advance = start_task(chunks * (len(network.layer_stages) + _BACKWARD_COST * len(stages)))
        runner = Runner(network, self._machine, self._machine.device.calibration_bits)
        runner.run(self._batches, activations, None, advance, self._keep_inputs)
        advance(_BACKWARD_COST * chunks * max(activations.steps_done("backward") - 1, 0))
        for turn in activations.steps_left("backward", len(stages) + 1):
            yield self._step(stages[-turn], advance) if turn else self._head()
            self._weights.release()

    def _keep_inputs(self, stage: Stage) -> None:
        def keep(index: int) -> None:
            hidden = self._activations.tensor(f"{index}")
            self._activations.put(f"input {stage.index} {index}", {HIDDEN: hidden.bfloat16()})

        for index in () if stage.takes_ids else range(len(self._batches)):
            self._machine.device.retrying(partial(keep, index))

    def _head(self) -> Iterator[list[Gradient]]:
        hparams, device, is_pooled = self._network.hparams, self._machine.device, self._is_pooled
        weights = Weights(self._network, device, bits=16, threads=self._machine.ahead)
        at_once = 1 << 30 if is_pooled else logits_at_once(hparams) // hparams.vocab_size

        def jobs() -> Iterator[_HeadJob]:
            """Some rows of one chunk, with their batch, a seed, and whether their logits are ever used."""
            chunks = count(self._machine.group.rank, self._machine.group.size)  # places in all the text
            for index, batch in enumerate(self._batches):
                hidden = device.retrying(partial(self._activations.tensor, f"{index}"))
                for sequence, chunk in zip(batch.stacks[-1].sequences(hidden), chunks, strict=False):
                    is_decoder = self._network.model.purpose == "decoder"
                    edges = _unused_edges(batch.stacks[-1], len(sequence)) if is_decoder else []
                    parts = count()
                    for turn, run in enumerate(sequence.tensor_split(edges)):
                        for rows in torch.split(run, at_once) if len(run) else ():
                            yield index, [chunk, next(parts)], rows, turn % 2 == 0

        def differentiate(job: _HeadJob) -> tuple[int, Tensor, int, list[Gradient]]:
            index, seed, rows, is_used = job
            if not is_used:
                return index, torch.zeros_like(rows), 0, []
            matmuls, hidden = _Differentiated(weights, is_pooled, exact=True), _leaf(rows.clone())
            output = run_head(self._network, hidden, matmuls)
            gradient = _random_gradient(output.detach(), hparams.model.purpose, seed, device)
            return index, torch.autograd.grad(output, hidden, gradient)[0], len(output), matmuls.gradients

        def keep(index: int, pieces: list[Tensor]) -> None:
            gradient = self._batches[index].stacks[-1].pad(torch.cat(pieces))
            self._activations.put(f"grad {index}", {HIDDEN: gradient})

        predictions = 0
        for index, parts in groupby(self._machine.map(self._pool, differentiate, jobs()), itemgetter(0)):
            pieces = []
            for _, piece, outputs, gradients in parts:
                pieces.append(piece)
                predictions += outputs
                yield gradients
                return_freed_memory()  # the holes that logits leave would soon outweigh the logits
            device.retrying(partial(keep, index, pieces))
        self._store["predictions"] = np.array(predictions)

    def _step(self, stage: Stage, advance: Advance) -> Iterator[list[Gradient]]:
        activations, device = self._activations, self._machine.device

        def differentiate(index: int) -> list[Gradient]:
            saved, later = f"input {stage.index} {index}", activations.get(f"grad {index}")
            # No step reads a carried value that a later one replaces, so the final ones serve all.
            inputs = activations.get(f"{index}", without=HIDDEN) | activations.get(saved)
            before = {name: _leaf(x.float()) for name, x in inputs.items()}
            matmuls = _Differentiated(self._weights, self._is_pooled, skipped=stage.residual_matrix)
            after = run_stage(stage, self._batches[index], before, matmuls)
            later = {name: grad for name, grad in later.items() if after[name].requires_grad}  # not pixels
            torch.autograd.backward([after[name] for name in later], list(later.values()))
            passed = {name: x.grad for name, x in before.items() if x.grad is not None}
            if (hidden := passed.get(HIDDEN)) is not None:
                passed[HIDDEN] = scaled(hidden, clipping(norms(hidden, device), _LARGEST_GRADIENT))
            activations.put(f"grad {index}", passed)
            activations.put(saved, {})
            return matmuls.gradients

        self._weights.upload([stage])
        found = self._machine.map(self._pool, differentiate, range(len(self._batches)))
        for batch, gradients in zip(self._batches, found, strict=True):
            advance(_BACKWARD_COST * len(batch))
            yield gradients
