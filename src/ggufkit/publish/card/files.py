"""A card's table of files, and what its columns mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ggufkit.publish.card.markdown import escaped, file_link
from ggufkit.runtime.units import human_size, plural


@dataclass(frozen=True)
class Row:
    """One file. `scores` are a model's cells under the measurement's headings, and `draft` its own draft."""

    name: str
    file_type: str
    size: int
    bits_per_weight: float
    shards: int
    purpose: str
    scores: Sequence[str] = ()
    draft: str | None = None
    memory: Mapping[int, int] = field(default_factory=dict)  # bytes, by the context size
    measured_types: bool = False
    finite: bool = True
    is_example: bool = False  # the commands name it first


@dataclass(frozen=True)
class Measurement:
    """Its texts are Markdown, but for `datasets`."""

    metric: str
    headings: Sequence[str]
    meaning: str  # of the scores
    marks: str  # what the bands and the marks mean
    recommendation: Sequence[str]
    datasets: Sequence[str]
    tokens: int
    plot: str | None  # a file beside the card


def file_table(rows: Sequence[Row], score_headings: Sequence[str] = ()) -> str:
    """What decides the choice comes first, since a narrow screen hides the last columns."""

    def cells(row: Row) -> list[str]:
        file = file_link(row.name) + (f" ({row.shards} shards)" if row.shards > 1 else "")
        memory = map(human_size, row.memory.values())
        exact = f"{row.bits_per_weight:.2f}", f"{row.size:,}"
        return [file, row.file_type, human_size(row.size), *row.scores, *memory, *exact]

    memory = (f"Memory at {_context(tokens)}" for tokens in rows[0].memory)
    headings = ["File", "Type", "Size", *score_headings, *memory, "Bits per weight", "Bytes"]
    alignments = ["---" if heading in ("File", "Type", "Quality") else "---:" for heading in headings]
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, alignments, *map(cells, rows)))


def _context(tokens: int) -> str:
    return f"{tokens:,}" if tokens % 1024 else f"{tokens // 1024}k"


def scores_meaning(measured: Measurement | None) -> list[str]:
    if not measured:
        return ["The files' KL divergence from the source was not measured."]
    meaning = (
        f"{measured.meaning} These were measured by `gguf eval` on {plural(measured.tokens, 'token')} of "
        f"{escaped(', '.join(measured.datasets))}."
    )
    return [meaning, measured.marks]


def memory_meaning(row: Row, has_projector: bool) -> str:
    if not row.memory:
        return "A file needs its own size in memory, and more for buffers that grow with the input's length."
    contexts = " or ".join(f"{tokens:,}" for tokens in row.memory)
    projector = "the projector, " * has_projector
    return (
        f"Memory is an estimate of the VRAM that llama.cpp needs for a context of {contexts} tokens (`-c`), "
        f"with every layer on one GPU: the weights, {projector}an F16 KV cache and the compute buffer. Leave "
        "up to 1 GiB more for the driver. Without a GPU, it needs about as much RAM."
    )
