"""A base with an adapter's file, as our engine runs it, against the base with that adapter in PEFT.

An adapter may move the outputs by less than any fixed bound. So the distance is held to a small share of
the one that leaving the adapter out gives.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ggufkit.engine.batch import Chunks
from ggufkit.engine.machine import Machine
from ggufkit.engine.runner import Runner
from ggufkit.families import network_of
from ggufkit.format.adapter import Pair, lora_pairs
from ggufkit.format.model import Model, Tensor
from ggufkit.format.views import computed
from ggufkit.runtime.checks import Finding
from ggufkit.sources.lora.updates import LowRank, with_low_rank
from ggufkit.storage.store import Store
from ggufkit.verify.reference import ARITHMETIC_BOUNDS, cosine_distance, kl_divergence, sample_chunks
from ggufkit.verify.source_model import SourceModel, quiet_transformers

_SHARE_OF_EFFECT = 0.02


def matches_peft(adapter: Model, base: Model, folders: tuple[Path, Path | None], threads: int) -> Finding:
    """`folders` are the base's and the adapter's."""
    for package in ("transformers", "peft"):
        if not find_spec(package):
            return "not run", f"{package} is not installed: it comes with ggufkit's [verify] extra"
    if base.purpose == "reranker":
        return "not run", "an adapter's scores are not compared"
    updated = {name: _updated(base.tensors[name], pair) for name, pair in lora_pairs(adapter).items()}
    adapted, network = replace(base, tensors=base.tensors | updated), network_of(base)
    with quiet_transformers(threads):
        source = SourceModel(network, *folders)
        chunks = sample_chunks(network, source.window)
        expected = np.concatenate(source.outputs(chunks))
        got, without = (_outputs(model, chunks, threads) for model in (adapted, base))
    if not np.isfinite(got).all():
        return "failed", "the adapted outputs are NaN or infinite"
    embeds = base.purpose == "embedding"
    distance, effect = ((cosine_distance if embeds else kl_divergence)(expected, x) for x in (got, without))
    found = (
        f"{'cosine distance' if embeds else 'KL divergence'} {distance:.2g} from PEFT's at {len(got)} "
        f"positions, and {effect:.2g} without the adapter"
    )
    if distance <= _SHARE_OF_EFFECT * effect:
        return "passed", found
    if distance > ARITHMETIC_BOUNDS[source.dtype] + _SHARE_OF_EFFECT * effect:
        return "failed", found
    return "warning", f"{found}, which is too little to tell a fault from the arithmetic"


def _updated(weight: Tensor, pair: Pair) -> Tensor:
    """In float32, since llama.cpp never rounds the sum."""
    return with_low_rank(computed(weight), LowRank(pair.factors, 1.0))


def _outputs(model: Model, chunks: Chunks, threads: int) -> np.ndarray:
    runner = Runner(network_of(model), Machine(threads))
    if model.purpose == "embedding":
        return np.concatenate([states.numpy() for states in runner.final_states(chunks, Store())])
    return np.concatenate(runner.outputs(chunks))
