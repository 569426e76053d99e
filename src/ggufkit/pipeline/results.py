"""What the public functions return. `--json` prints the same fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ggufkit.runtime.checks import Check
from ggufkit.runtime.units import plural


@dataclass(frozen=True)
class Estimate:
    """Of a run on this machine: its time, its peak resident bytes, and its bytes of working data on disk."""

    seconds: float
    memory: int
    disk: int

    def then(self, later: "Estimate") -> "Estimate":
        """Of this work and later work together."""
        memory, disk = max(self.memory, later.memory), max(self.disk, later.disk)
        return Estimate(self.seconds + later.seconds, memory, disk)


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
class QualityCheck:
    """How far the measured file and the plain preset are from the source, on text that neither has seen.

    A figure is None if the outputs were not finite. If no preset fits, `preset` and `plain` are None.
    """

    metric: str  # KL divergence, or an embedding model's cosine distance, or a reranker's score error
    measured: float | None
    preset: str | None
    plain: float | None
    delivered: Literal["measured", "preset"]
    chunks: int
    text: Literal["held-back", "shipped evaluation", "held-back images"]

    @property
    def summary(self) -> str:
        ours, theirs = ("not finite" if x is None else f"{x:.3g}" for x in (self.measured, self.plain))
        where = f"On {plural(self.chunks, 'chunk')} of {'the ' * (self.text != 'held-back')}{self.text} text"
        if self.text == "held-back images":
            where = f"On {plural(self.chunks, 'tile')} of {self.text}"
        start = f"{where}, the {self.metric} from the source is {ours} for the measured file"
        if self.preset is None:
            return f"{start}. No plain preset is this small."
        both = f"{start}, and {theirs} for plain {self.preset}."
        return both if self.delivered == "measured" else f"{both} So plain {self.preset} is written instead."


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
    check: QualityCheck | None = None  # after writing for a target size or at best effort
    other_files: tuple["ModelFile", ...] = ()  # its projector and draft; a kept one is not `written`
    measured_types: bool = False  # they were chosen for a size, and `file_type` is only a label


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


@dataclass(frozen=True)
class FileScore:
    """KL divergences are in nats. If a logit was NaN or infinite, `finite` is false and the rest is None.

    `standard_error` is that of `divergence`, `cosine` or `score_error`, of which a model has one.
    """

    path: Path
    size: int
    bits_per_weight: float
    finite: bool
    divergence: float | None = None
    standard_error: float | None = None
    percentile_99: float | None = None
    perplexity: float | None = None
    top_agreement: float | None = None  # from 0 to 1
    cosine: float | None = None  # an embedding model's mean
    least_cosine: float | None = None
    rank_agreement: float | None = None  # a reranker's, from 0 to 1
    score_error: float | None = None  # its mean, in logits
    chunk_errors: tuple[float, ...] = ()  # each chunk's KL divergence or cosine distance, or query's error
    quality: str | None = None  # excellent, good, fair or poor
    beaten_by: Path | None = None  # a file that is no larger, and clearly better


@dataclass(frozen=True)
class Evaluation:
    """`files` are in the order given, but for those `skipped`. `tokens` counts those that were scored."""

    reference: str
    reference_perplexity: float | None  # None for an embedding model or a reranker
    files: tuple[FileScore, ...]
    tokens: int
    chunks: int
    chunk_size: int
    datasets: tuple[str, ...]
    plot: Path | None = None
    skipped: tuple[str, ...] = ()
    metric: Literal["KL divergence", "cosine", "rank agreement"] = "KL divergence"
    agreement_without_segments: float | None = (
        None  # the reference's own, if llama.cpp loses its segment types
    )
    recommended: Path | None = None  # None if every file is poor


@dataclass(frozen=True)
class Batch:
    """`files` are in the order asked for, and `skipped` has the paths of those that were finished already."""

    files: tuple[ModelFile, ...]
    skipped: tuple[Path, ...]
    imatrix: Path | None
    card: Path | None
    evaluation: Evaluation | None
    estimate: Estimate | None  # after a dry run, without the card
    uploads: tuple[Path, ...] = ()  # every file that the card describes, itself included
    repo: str | None = None  # the repository that the card's commands name


@dataclass(frozen=True)
class Verification:
    """`tensor_errors` gives each tensor's relative error against the source, if there was one."""

    path: Path
    checks: tuple[Check, ...]
    purpose: str | None = None
    tensor_errors: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """No check failed. Some may not have run."""
        return all(check.status != "failed" for check in self.checks)


@dataclass(frozen=True)
class Modelfile:
    """`text` is the Modelfile, and the fields after `path` are what it holds."""

    text: str
    path: Path | None  # None if it was not saved
    template: str | None  # a Go template
    system: str | None
    renderer: str | None  # one of Ollama's own, in place of a template
    parser: str | None
    stops: tuple[str, ...]
    parameters: dict[str, float]
    tools: bool  # whether Ollama can give the model tools
    projector: Path | None = None  # one that is beside the model, and that Ollama runs with it


@dataclass(frozen=True)
class Token:
    """`piece` is the token as the file stores it, and `text` as it reads."""

    id: int
    piece: str
    text: str


@dataclass(frozen=True)
class KeyInfo:
    """An array's `value` is a sequence, and `item_types` gives the type at each level of it."""

    type: str
    item_types: tuple[str, ...]
    value: Any
    offset: int


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]  # row length first
    type: str
    size: int
    offset: int  # of its descriptor, in its own shard


@dataclass(frozen=True)
class FileInfo:
    path: Path
    summary: dict[str, Any]
    metadata: dict[str, KeyInfo]
    tensors: dict[str, TensorEntry]

    def to_json(self, *, arrays: bool = False, tensors: bool = True) -> dict[str, Any]:
        """The document that `gguf-dump --json` prints, with `summary` added."""
        keys = {}
        for index, (name, key) in enumerate(self.metadata.items()):
            keys[name] = {"index": index, "type": key.type, "offset": key.offset}
            if key.item_types:
                keys[name]["array_types"] = key.item_types
            if arrays or not key.item_types:
                keys[name]["value"] = key.value
        listed = {
            name: {"index": index, "shape": tensor.shape, "type": tensor.type, "offset": tensor.offset}
            for index, (name, tensor) in enumerate(self.tensors.items() if tensors else ())
        }
        document = {"filename": str(self.path), "endian": "LITTLE", "summary": self.summary}
        return dict(_jsonable(document | {"metadata": keys, "tensors": listed}))


def _jsonable(value: Any) -> Any:
    """JSON has neither NaN nor bytes that are not text, so both are spelled out."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    if isinstance(value, dict):
        return {_jsonable(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
