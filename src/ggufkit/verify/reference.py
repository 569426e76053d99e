"""A file's outputs against those of its source in transformers.

How far quantizing moves a model differs a hundredfold between models, so no fixed bound tells a
good file from a faulty one. The bound comes from the source instead: it is run a second time,
with its matrices rounded to nearest (RTN) at the file's bits per weight.
"""

import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from ggufkit.corpus.chunks import cut_chunks, longest_chunk
from ggufkit.corpus.shipped import calibration_text
from ggufkit.corpus.texts import Text
from ggufkit.engine.batch import Chunks
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import Network
from ggufkit.engine.runner import Runner
from ggufkit.families import known_family
from ggufkit.format.model import Model
from ggufkit.runtime.checks import Check, Finding, NotRunError, run_check
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config
from ggufkit.sources.dense import dense_matrices
from ggufkit.sources.pooling import MODULES, pool, read_pooling
from ggufkit.storage.store import Store
from ggufkit.verify.source_model import SourceModel, quiet_transformers

_TOKENS = 384
_EMBEDDED_TOKENS = 96  # of each text for an embedding model
# What an unquantized file may differ by, for each type that the source runs in.
ARITHMETIC_BOUNDS = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_WARN_TIMES, _FAIL_TIMES = 2.0, 3.0  # times the distance that RTN gives
_DENSE_COSINE = 0.9  # llama-quantize quantizes those modules too
_GROSS_FAULT = 0.1  # the least distance that one gives, even where all tokens have much the same outputs


def output_check(
    model: Model, base: Path, adapter: Path | None, threads: int, config: Config | None = None
) -> Check:
    """`base` is the source's folder, and `adapter` that of a PEFT adapter to apply to it."""
    name = "embeddings" if model.purpose == "embedding" else "logits"
    return run_check(name, lambda: _run_both(model, base, adapter, threads, config))


def _run_both(model: Model, base: Path, adapter: Path | None, threads: int, config: Config | None) -> Finding:
    if not (family := known_family(model)):
        return "not run", f"there is no forward pass for the architecture {model.architecture}"
    for package in ("transformers", "peft") if adapter else ("transformers",):
        if not find_spec(package):
            return "not run", f"{package} is not installed: it comes with ggufkit's [verify] extra"
    if problems := family.tensor_problems(model):
        return "failed", f"the model cannot run: {'; '.join(problems)}"
    network, embeds = family.network(model), model.purpose == "embedding"
    pooling = model.hparam("pooling_type")
    pooling_folder = adapter if adapter and (adapter / MODULES).exists() else base
    theirs = read_pooling(pooling_folder, Reporter(), bool(family.dense)) if embeds else None
    if theirs is not None and theirs != pooling:
        return "failed", f"the file's pooling type is {pooling}, the source's is {theirs:d} ({theirs.name})"
    with quiet_transformers(threads):
        source = SourceModel(network, base, adapter, stated=config)
        chunks = sample_chunks(network, source.window)
        if max(map(max, chunks)) >= source.vocab_size:
            tokens = network.hparams.vocab_size
            return "failed", f"the file has {tokens:,} tokens, and the source {source.vocab_size:,}"
        runner = Runner(network, Machine(threads))
        outputs = (
            [x.numpy() for x in runner.final_states(chunks, Store())] if embeds else runner.outputs(chunks)
        )
        if (
            family.dense
            and (cosine := _dense_cosine(runner, outputs, pooling, pooling_folder)) < _DENSE_COSINE
        ):
            return (
                "failed",
                f"the file's Dense modules are not the source's: the cosine after them is {cosine:.3f}",
            )
        status, found = compare_outputs(network, source, chunks, outputs)
    if not source.stand_in:
        return status, found
    return "warning" if status == "passed" else status, (
        f"{found}\ntransformers lacks the source's class, so its {source.stand_in} stood in. "
        "That checks the conversion, and not whether the source's own code computes the same"
    )


def _dense_cosine(runner: Runner, states: list[np.ndarray], pooling: int, folder: Path) -> float:
    """Both take the file's hidden states, so that only what follows the pooling is compared."""
    got = np.concatenate([runner.head(torch.from_numpy(rows)).numpy() for rows in states])
    expected = np.concatenate([pool(rows, pooling) for rows in states])
    for matrix in dense_matrices(folder, Reporter()):
        expected = expected @ matrix.values().T
    return 1 - cosine_distance(expected, got)


def compare_outputs(
    network: Network, source: SourceModel, chunks: Chunks, outputs: list[np.ndarray]
) -> Finding:
    embeds, source_outputs = network.model.purpose == "embedding", source.outputs(chunks)
    got, expected = np.concatenate(outputs), np.concatenate(source_outputs)
    if not np.isfinite(got).all():
        return "failed", "the file's outputs are NaN or infinite"
    if embeds and got.shape != expected.shape:
        return "failed", f"the file's embeddings have {got.shape[1]} values, the source's {expected.shape[1]}"
    measure = cosine_distance if embeds else kl_divergence
    distance = measure(expected, got)
    if embeds:
        pooling = network.model.hparam("pooling_type")
        pooled = (np.concatenate([pool(x, pooling) for x in xs]) for xs in (source_outputs, outputs))
        found = f"cosine {1 - measure(*pooled):.5f} on {len(chunks)} texts, "
        found += f"and a mean cosine distance of {distance:.2g} for their {len(got)} tokens"
    else:
        same = np.mean(expected.argmax(-1) == got.argmax(-1))
        found = f"KL divergence {distance:.2g} and the same top token at {same:.1%} of {len(got)} positions"
    if source.has_remote_code and not source.stand_in:
        found += ", against transformers' own class and not the code that the checkpoint names"

    # On so short a text, a wrong rope base can change less than quantizing does.
    rope_base = network.hparams.real("rope.freq_base", 10000.0)
    if source.rope_base and not math.isclose(rope_base, source.rope_base, rel_tol=1e-6):
        return "failed", f"{found}; the rope base is {rope_base:g}, and the source's is {source.rope_base:g}"

    unrelated = measure(expected, np.roll(expected, len(expected) // 2, axis=0))
    slack = ARITHMETIC_BOUNDS[source.dtype] * min(1.0, unrelated)
    if not source.round_like(network):
        return ("passed", found) if distance <= slack else ("failed", f"{found}; the bound is {slack:.2g}")
    rtn = measure(expected, np.concatenate(source.outputs(chunks)))
    found += f"; rounding the source to nearest at as many bits gives {rtn:.2g}"
    if distance > slack + _FAIL_TIMES * rtn:
        return "failed", f"{found}, so quantizing does not explain it"
    if _FAIL_TIMES * rtn > max(unrelated, _GROSS_FAULT):
        return "warning", f"{found}, which could hide a fault"
    return ("warning" if distance > slack + _WARN_TIMES * rtn else "passed"), found


def sample_chunks(network: Network, source_window: int | None) -> Chunks:
    model = network.model
    size = min(_EMBEDDED_TOKENS if model.purpose == "embedding" else _TOKENS, longest_chunk(model))
    if source_window and not any(layer.window for layer in network.layers.values()):
        size = min(size, source_window)  # llama.cpp ignores it, which conversion warns of
    try:
        text = Text("the shipped text", [calibration_text()], shipped=True)
        return cut_chunks([text], model, Reporter(), size=size, limit=_TOKENS // size)
    except GgufkitError as error:
        raise NotRunError(error.message) from error


def kl_divergence(expected: np.ndarray, got: np.ndarray) -> float:
    """Mean KL divergence in nats, over the tokens that both have: converters pad and trim vocabularies."""
    shared, total = min(expected.shape[1], got.shape[1]), 0.0
    for rows in zip(expected, got, strict=True):
        p, q = (torch.from_numpy(row[:shared]).double().log_softmax(0) for row in rows)
        total += float(p.exp() @ (p - q))
    return max(total, 0.0) / len(got)


def cosine_distance(expected: np.ndarray, got: np.ndarray) -> float:
    cosines = torch.cosine_similarity(torch.from_numpy(expected).double(), torch.from_numpy(got).double())
    return max(1 - float(cosines.mean()), 0.0)
