"""Chunks that wait on a shelf between steps, so that memory does not grow with the text."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ggufkit.forward.chunk import Chunk
from ggufkit.runtime.shelf import Shelf

_NAMES, _STATE = "names", "state"


def read_tensors(shelf: Shelf) -> dict[str, Tensor]:
    return {str(name): torch.from_numpy(shelf[name]) for name in shelf.get(_NAMES, ())}


def write_tensors(shelf: Shelf, tensors: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
    """Replace what `read_tensors` gave. Tensors that are the same objects are not written again."""
    for name in read.keys() - tensors.keys():
        del shelf[name]
    for name, tensor in tensors.items():
        if tensor is not read.get(name):
            shelf[name] = tensor.numpy()
    if tensors.keys() != read.keys():
        shelf[_NAMES] = np.array(list(tensors), str)


class ChunkStore:
    """Begins with the token ids, unless an interrupted run left its chunks on the shelf."""

    def __init__(self, shelf: Shelf, token_ids: Sequence[Sequence[int]]) -> None:
        self._places = [shelf.part(index) for index in range(len(token_ids))]
        for index, ids in enumerate(token_ids):
            if _STATE not in self._places[index]:
                self.put(index, Chunk.of(ids))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Chunk:
        return Chunk(torch.from_numpy(self._places[index][_STATE]), self.carried(index))

    def states(self) -> Iterator[Tensor]:
        return (torch.from_numpy(place[_STATE]) for place in self._places)

    def carried(self, index: int) -> dict[str, Tensor]:
        return read_tensors(self._places[index].part("carried"))

    def put(self, index: int, chunk: Chunk, read: Chunk | None = None) -> None:
        """`read` is the chunk that this one replaces, if the caller has it."""
        place = self._places[index]
        place[_STATE] = chunk.state.numpy()
        write_tensors(place.part("carried"), chunk.carried, read.carried if read else self.carried(index))
