"""A digest of a model's content, taken from the reads that other work makes anyway."""

import hashlib
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ggufkit.format.layout import Layout
from ggufkit.format.model import Bytes, Model, Tensor
from ggufkit.runtime.threads import in_order


class ContentDigest:
    """`model` is the given one, except that it digests each piece of `weights` weights that is read whole.

    A model on the Hub is known by its commit, so none of it is read.
    """

    def __init__(self, model: Model, weights: int) -> None:
        self._ranges = {name: list(tensor.row_ranges(weights)) for name, tensor in model.tensors.items()}
        self._seen: dict[tuple[str, int], bytes] = {}
        tensors = {name: self._watched(name, tensor) for name, tensor in model.tensors.items()}
        self.model = model if model.origin else replace(model, tensors=tensors)

    def _watched(self, name: str, tensor: Tensor) -> Tensor:
        ranges = self._ranges[name]

        def read(start: int, stop: int) -> Bytes:
            rows = tensor.read(start, stop)
            for first, last in ranges[bisect_left(ranges, (start, 0)) : bisect_left(ranges, (stop, 0))]:
                if last <= stop and (name, first) not in self._seen:
                    piece = np.ascontiguousarray(rows[first - start : last - start])
                    self._seen[name, first] = hashlib.sha256(piece.data).digest()
            return rows

        return replace(tensor, read=read)

    def digest(self, threads: int) -> bytes:
        """Reads the pieces that nothing else has."""
        tensors = self.model.tensors
        pieces = [(name, *rows) for name, ranges in self._ranges.items() for rows in ranges]

        def digest_piece(piece: tuple[str, int, int]) -> bytes:
            name, start, stop = piece
            if (name, start) not in self._seen:
                tensors[name].read(start, stop)
            return self._seen[name, start]

        whole = hashlib.sha256(Layout(self.model.metadata, tensors.values()).unsplit.header)
        if self.model.origin:
            return hashlib.sha256(whole.digest() + self.model.origin.encode()).digest()
        with ThreadPoolExecutor(threads) as pool:
            whole.update(b"".join(in_order(pool, digest_piece, pieces, ahead=4 * threads)))
        return whole.digest()
