"""Generating text with a KV cache."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from ggufkit.engine.activations import HIDDEN, Activations
from ggufkit.engine.batch import Batch, Chunks, Tokens
from ggufkit.engine.machine import Machine
from ggufkit.engine.matmuls import Matmuls
from ggufkit.engine.network import Network
from ggufkit.engine.ops import run_stage
from ggufkit.engine.runner import run_head
from ggufkit.engine.weights import Weights
from ggufkit.format.model import POOLED
from ggufkit.runtime.errors import GgufkitError

Sampler = Callable[[Tensor], Tensor]  # from logits, [batch, vocabulary], to the next ids


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def generate(
    network: Network,
    prompts: Chunks,
    machine: Machine,
    max_new_tokens: int,
    stop_ids: Collection[int] = (),
    sample: Sampler = greedy,
) -> list[list[int]]:
    """Each prompt's continuation, up to and with its first stop token. An encoder is given the prompt."""
    if network.model.purpose in POOLED:
        raise GgufkitError("An embedding model or a reranker cannot generate text.")
    outputs: list[list[int]] = [[] for _ in prompts]
    with machine.workers(1):
        for ids, _ in decode(network, prompts, machine, max_new_tokens, sample):
            for output, token in zip(outputs, ids, strict=True):
                if not output or output[-1] not in stop_ids:
                    output.append(token)
            if all(output[-1] in stop_ids for output in outputs):
                break
    return outputs


def decode(
    network: Network, prompts: Chunks, machine: Machine, count: int, sample: Sampler
) -> Iterator[tuple[list[int], Activations]]:
    """Each sequence's next id, and the KV cache. Weights beyond `weight_room` are read for each token."""
    device, stages = machine.device, network.stages
    matmuls = Matmuls(Weights(network, device, room=machine.weight_room))

    def first_batch() -> Batch:
        if len(network.graph.stacks) == 1:
            return Batch((Tokens.of(prompts, device, count - 1),), use_cache=True)
        starts = [[network.hparams.count("decoder_start_token_id", 0)]] * len(prompts)
        return Batch((Tokens.of(prompts, device), Tokens.of(starts, device, count - 1)), use_cache=True)

    batch = device.retrying(first_batch)
    cache: Activations = {}

    def next_ids(hidden: Tensor) -> Tensor:
        return sample(run_head(network, hidden[:, -1], matmuls)).cpu()

    for _ in range(count):
        for stage in stages:
            cache = device.retrying(partial(run_stage, stage, batch, cache, matmuls))
        ids = device.retrying(partial(next_ids, cache.pop(HIDDEN)))
        yield ids.tolist(), cache
        *encoders, decoder = batch.stacks
        batch = replace(batch, stacks=(*encoders, device.retrying(partial(decoder.followed_by, ids))))
        stages = [stage for stage in stages if stage.stack == len(encoders)]
