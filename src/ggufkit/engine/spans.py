"""Chunks in which rows of floats stand in place of some tokens' embeddings.

The rows are an image's pixels in a vision tower, the tower's output in the text model, and the text
model's hidden states in a draft.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

Grid = tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class Span:
    """`read` gives a row for each place of the grid, row by row. `origin` identifies them in cache keys."""

    start: int
    grid: Grid
    origin: str
    read: Callable[[], np.ndarray] = field(repr=False, compare=False)

    @property
    def stop(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


class SpannedChunk(list[int]):
    """Its ids are 0 within a span, as llama.cpp takes them there."""

    def __init__(self, ids: Iterable[int], spans: Iterable[Span]) -> None:
        super().__init__(ids)
        self.spans = tuple(spans)

    def __repr__(self) -> str:
        return repr((list(self), self.spans))


def spans_of(chunk: Sequence[int]) -> tuple[Span, ...]:
    return chunk.spans if isinstance(chunk, SpannedChunk) else ()


def draft_chunk(chunk: Sequence[int], read: Callable[[], np.ndarray]) -> SpannedChunk:
    """`read` gives the text model's hidden states. Each token takes the one before it, and the first zeros.

    As in llama.cpp, a draft never sees the tokens of an image.
    """
    is_text = np.ones(len(chunk), bool)
    for span in spans_of(chunk):
        is_text[span.start : span.stop] = False
    ids = list(compress(chunk, is_text))

    def shifted() -> np.ndarray:
        return np.pad(read()[is_text][:-1], ((1, 0), (0, 0)))

    return SpannedChunk(ids, [Span(0, (1, len(ids)), repr(spans_of(chunk)), shifted)])


def mrope_positions(length: int, spans: Sequence[Span]) -> np.ndarray:
    """Each token's time, row and column, as [tokens, 3]. An image takes as many places as its longer side."""
    positions = np.repeat(np.arange(length)[:, None], 3, axis=1)
    for span in spans:
        first = positions[span.start, 0]
        positions[span.start : span.stop] = first + np.indices((1, *span.grid)).reshape(3, -1).T
        positions[span.stop :] -= span.stop - span.start - max(span.grid)
    return positions
