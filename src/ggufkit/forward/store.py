"""Chunks that wait on disk between steps, so that memory does not grow with the text."""

from collections.abc import Iterable

import torch

from ggufkit.forward.chunk import Chunk
from ggufkit.runtime.shelf import Shelf


class ChunkStore:
    """Reading a chunk back takes about a hundredth of the time of a step. Stores may share a shelf."""

    def __init__(self, shelf: Shelf, name: str, chunks: Iterable[Chunk]) -> None:
        self._shelf = shelf
        self._name = name
        self._carried: dict[int, list[str]] = {}
        for index, chunk in enumerate(chunks):
            self[index] = chunk

    def __len__(self) -> int:
        return len(self._carried)

    def __getitem__(self, index: int) -> Chunk:
        place = f"{self._name}/{index}"
        carried = {key: torch.from_numpy(self._shelf[f"{place}/{key}"]) for key in self._carried[index]}
        return Chunk(torch.from_numpy(self._shelf[place]), carried)

    def __setitem__(self, index: int, chunk: Chunk) -> None:
        place = f"{self._name}/{index}"
        self._shelf[place] = chunk.state.numpy()
        for key, values in chunk.carried.items():
            self._shelf[f"{place}/{key}"] = values.numpy()
        self._carried[index] = list(chunk.carried)
