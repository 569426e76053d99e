"""Gemma 4's clipped linears, whose inputs and outputs are clamped to bounds that come with the weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ggufkit.engine.graph import Ops, Tensor
from ggufkit.engine.network import Network
from ggufkit.families.projectors.spec import TowerHparams
from ggufkit.families.table import Parameter, Table
from ggufkit.format import model
from ggufkit.format.metadata import Value, boolean
from ggufkit.format.views import computed
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.config import Config

_KEY = "use_clipped_linears"  # ours, and transformers' name: llama.cpp clamps by any bound that it finds
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LARGEST = np.finfo(np.float32).max
LEFT_OUT = {rf"\.({'|'.join(_BOUNDS)})$": f"clipping bounds, since {_KEY} is off"}


def describe(tower: Config) -> dict[str, Value]:
    return {_KEY: boolean(tower.flag(_KEY, False))}


def _is_clipped(hparams: TowerHparams) -> bool:
    return hparams.model.metadata.scalar(hparams.key(_KEY), bool, True)


def _finite(bound: model.Tensor, hparams: TowerHparams) -> model.Tensor:
    """A bound that was never set is infinite, and a file may hold only finite values."""
    return computed(replace(bound, shape=bound.shape or (1,)), lambda x: x.clip(-_LARGEST, _LARGEST))


def with_bounds(matrices: Table) -> Table:
    """Each matrix, whose source is here its module, followed by its bounds."""
    table: Table = {}
    for name, weight in matrices.items():
        table[name] = replace(weight, source=f"{weight.source}.linear.weight")
        for bound in _BOUNDS:
            row = Parameter(f"{weight.source}.{bound}", "1", _finite, optional=True, when=_is_clipped)
            table[name.removesuffix("weight") + bound] = row
    return table


def _clamp(m: Ops, name: str, side: str, x: Tensor) -> Tensor:
    low, high = (
        m.tensor(name, end) if m.has(name, end) else None for end in (f".{side}_min", f".{side}_max")
    )
    return x if low is None and high is None else x.clamp(low, high)


def linears(m: Ops, names: str, x: Tensor) -> Iterator[Tensor]:
    """llama.cpp clamps in place, so the input stays clamped for the matrices that share it."""
    for name in names.split():
        x = _clamp(m, name, "input", x)
        yield _clamp(m, name, "output", m.linear(name, x))


def linear(m: Ops, name: str, x: Tensor) -> Tensor:
    return next(linears(m, name, x))


def check_shared_inputs(network: Network, reporter: Reporter) -> None:
    """Warns where clamping in place gives another result than transformers'."""
    tensors = network.model.tensors

    def bounds(name: str) -> np.ndarray:
        """How far the input may go below zero, and above it."""
        ends = (
            (name.removesuffix("weight") + end, sign) for end, sign in zip(_BOUNDS, (-1, 1), strict=False)
        )
        return np.array(
            [sign * tensors[end].values().item() if end in tensors else _LARGEST for end, sign in ends]
        )

    narrowed = []
    for group in (group for stage in network.stages for group in stage.groups if len(group) > 1):
        own = np.array([bounds(name) for name in group])
        narrowed += [name for index, name in enumerate(group) if (own[:index] < own[index]).any()]
    if narrowed:
        reporter.warn(
            "llama.cpp clamps in place, so these matrices get the narrower clipping bounds of another that "
            f"shares their input, and the embeddings will differ from transformers': {listing(narrowed)}."
        )
