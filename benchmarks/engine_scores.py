"""Scores from the engine of `gguf eval`. These load torch, so they run in a child process."""

import numpy as np

from benchmarks.workspace import key_of, whole
from ggufkit.format.reader import read_model


def _runner(model, threads):
    from ggufkit.engine.machine import Machine
    from ggufkit.engine.runner import Runner
    from ggufkit.families import network_of

    machine = Machine(threads)
    return Runner(network_of(model), machine), machine


def _final_states(runner, chunks):
    from ggufkit.storage.store import Store

    return [*runner.final_states(chunks, Store())] if chunks else []


def divergences(file, *arguments):
    return model_divergences(read_model(file), *arguments)


def model_divergences(scored, reference, chunks, folder, all_tokens, threads):
    """Each chunk's mean. The inputs of the reference's head are kept in `folder`."""
    import torch

    from ggufkit.evaluate.divergence import scored_count

    (expected, machine), (found, _) = _runner(read_model(reference), threads), _runner(scored, threads)
    paths = [folder / f"{key_of(chunk)}.npy" for chunk in chunks]
    missing = {path: chunk for path, chunk in zip(paths, chunks, strict=True) if not path.exists()}
    for path, state in zip(missing, _final_states(expected, [*missing.values()]), strict=True):
        with whole(path) as partial:
            np.save(partial, state.numpy())
    states, model = _final_states(found, chunks), read_model(reference)

    def mean(index):
        rows = slice(0 if all_tokens else -1 - scored_count(model, chunks[index]), -1)
        p = expected.head(torch.from_numpy(np.load(paths[index]))[rows]).log_softmax(-1)
        q = found.head(states[index][rows]).log_softmax(-1)
        return float((p.exp() * (p - q)).sum(-1).mean())

    with machine.workers(len(chunks)) as pool:
        return [*machine.map(pool, mean, range(len(chunks)))]


def top_tokens(file, sequences, threads):
    """For each pair of a prompt and a reply, the most likely token in place of each of the reply's."""
    runner, machine = _runner(model := read_model(file), threads)

    def placed(prompt, reply):
        """A chunk, and the row that predicts the reply's first token."""
        if model.purpose == "decoder":
            return prompt + reply[:-1], len(prompt) - 1
        # The decoder has the second half of a chunk, and nothing after the reply can change it.
        start = model.hparam("decoder_start_token_id")
        return prompt + [start, *reply[:-1]] + [start] * (len(prompt) - len(reply)), 0

    chunks, firsts = zip(*(placed(*pair) for pair in sequences), strict=True)
    states = _final_states(runner, chunks)

    def best(index):
        return runner.head(states[index][firsts[index] :][: len(sequences[index][1])]).argmax(-1).tolist()

    with machine.workers(len(chunks)) as pool:
        return [*machine.map(pool, best, range(len(chunks)))]
