"""An imatrix: for each weight matrix, the squares of its inputs, summed for each column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.runtime.errors import BrokenModelError, GgufkitError


@dataclass(frozen=True)
class Entry:
    sums: NDArray[np.float64]  # [expert, column]; a dense matrix is one expert
    counts: NDArray[np.int64]  # tokens, for each expert
    # Reads the principal components of a lone matrix's inputs, which llama.cpp's imatrices lack.
    components: Callable[[], np.ndarray] | None = None

    def means(self) -> Floats:
        """An expert that no token reached gets equal weights."""
        # Sums are rounded as a file rounds them, so a saved imatrix gives the same model as a fresh one.
        sums, counts = self.sums.astype(np.float32), self.counts[:, None]
        return np.where(counts > 0, sums / counts.clip(min=1), 1).astype(np.float32)

    def plus(self, other: "Entry") -> "Entry":
        """The legacy format runs experts together under one count, which then holds for each.

        Components cannot be added up, so the sum has those of the longer text.
        """
        counts = self.counts + other.counts
        sums = self.sums.reshape(len(counts), -1) + other.sums.reshape(len(counts), -1)
        longer, shorter = (self, other) if self.counts.sum() >= other.counts.sum() else (other, self)
        return Entry(sums, counts, longer.components or shorter.components)


@dataclass(frozen=True)
class Imatrix:
    entries: dict[str, Entry]
    datasets: tuple[str, ...]
    chunk_count: int
    chunk_size: int
    fingerprint: str | None = None  # of the model, if the file records it
    # The head's entry, where llama-imatrix would write none. It is kept where llama.cpp does not look.
    head: dict[str, Entry] = field(default_factory=dict)

    @property
    def token_counts(self) -> dict[str, NDArray[np.int64]]:
        return {name: entry.counts for name, entry in self.entries.items()}


def require_storable(name: str, sums: NDArray[np.float64]) -> None:
    """Sums are kept in float64, but both file formats and the encoders take them as float32."""
    if sums.max() > np.finfo(np.float32).max:
        raise BrokenModelError(
            f"The inputs of {name} are too large for an importance matrix: their squares sum past float32.",
            "A weight before it is probably broken.",
        )


def merge(parts: Sequence[Imatrix]) -> Imatrix:
    """The imatrix of all the parts' text together, in chunks of the last part's size."""
    chunk_size = parts[-1].chunk_size
    fingerprints = {part.fingerprint for part in parts} - {None}
    return Imatrix(
        _summed([part.entries for part in parts]),
        datasets=tuple(dict.fromkeys(dataset for part in parts for dataset in part.datasets)),
        chunk_count=round(sum(part.chunk_count * part.chunk_size for part in parts) / chunk_size),
        chunk_size=chunk_size,
        fingerprint=fingerprints.pop() if len(fingerprints) == 1 else None,
        head=_summed([part.head for part in parts]),
    )


def _summed(parts: Sequence[dict[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, entry in (item for part in parts for item in part.items()):
        if earlier := entries.get(name):
            experts = max(len(earlier.counts), len(entry.counts))
            if earlier.sums.size != entry.sums.size or entry.sums.size % experts:
                raise GgufkitError(
                    f"The imatrices are of different models: their entries for {name} differ in size."
                )
            entry = earlier.plus(entry)
            require_storable(name, entry.sums)
        entries[name] = entry
    return entries
