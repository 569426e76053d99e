"""What the public functions return."""

from dataclasses import dataclass
from pathlib import Path

from ggufkit.api.resources import Estimate
from ggufkit.format.layout import Layout
from ggufkit.format.model import Model, bits_per_weight
from ggufkit.quantize.plan import Plan


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]  # row length first
    source_type: str
    type: str
    size: int
    reason: str


@dataclass(frozen=True)
class Shard:
    """One file of a model. `size` is in bytes."""

    path: Path
    size: int
    tensor_count: int


@dataclass(frozen=True)
class ModelFile:
    """A model that was written or, after a dry run, would be.

    `path` is the file to open, and `size` the bytes of all `shards`. A model that is not split has one.
    """

    path: Path
    written: bool
    file_type: str
    size: int
    parameters: int
    bits_per_weight: float
    purpose: str  # decoder, encoder-decoder or embedding
    has_chat_template: bool
    tensors: tuple[PlannedTensor, ...]
    shards: tuple[Shard, ...]
    estimate: Estimate | None = None  # after a dry run of quantizing


@dataclass(frozen=True)
class ImatrixFile:
    """An importance matrix that was written or, after a dry run, would be. `entries` is then unknown."""

    path: Path
    written: bool
    format: str
    entries: int | None
    chunks: int
    chunk_size: int
    datasets: tuple[str, ...]
    estimate: Estimate | None = None  # after a dry run


def describe_shards(layout: Layout, path: Path) -> tuple[Shard, ...]:
    return tuple(
        Shard(shard, file.size, len(file.positions))
        for shard, file in zip(layout.paths(path), layout.files, strict=True)
    )


def describe_plan(plan: Plan, path: Path, written: bool) -> ModelFile:
    targets = [choice.target for choice in plan.choices]
    shards = describe_shards(plan.layout, path)
    return ModelFile(
        path=shards[0].path,
        written=written,
        file_type=plan.preset.name,
        size=plan.layout.file_size,
        parameters=sum(tensor.weight_count for tensor in targets),
        bits_per_weight=bits_per_weight(targets),
        purpose=Model(plan.metadata, {}).purpose,
        has_chat_template="tokenizer.chat_template" in plan.metadata,
        tensors=tuple(
            PlannedTensor(
                target.name,
                target.shape,
                choice.source.type.name,
                target.type.name,
                target.byte_count,
                choice.reason,
            )
            for choice, target in zip(plan.choices, targets, strict=True)
        ),
        shards=shards,
    )
