"""The palettized matrices, which wait in the store for their packages."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ggufkit.coreml.palette import GROUP, PaletteCodec, Palettized
from ggufkit.engine.weights import load
from ggufkit.format.model import Bytes, Floats, Model, Tensor, TensorType
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.encoding import check_range
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order
from ggufkit.storage.store import Store

_PIECE_ROWS = 32 * GROUP


class Palettes:
    """GPTQ writes to it as it does to a GGUF file. `bits` has each matrix that gets a palette."""

    def __init__(self, model: Model, bits: Mapping[str, int], store: Store) -> None:
        self._model, self._bits, self._store = model, bits, store
        self._waiting = dict(bits)
        self._values = lru_cache(2)(lambda name, piece: self._piece(name, piece).values())

    @property
    def bits_per_weight(self) -> float:
        counts = [self._model.tensors[name].weight_count for name in self._bits]
        return float(np.average(list(self._bits.values()), weights=counts))

    def codec(self, name: str) -> PaletteCodec | None:
        return PaletteCodec.of(self._waiting[name]) if name in self._waiting else None

    def check_range(self, name: str, peak: float) -> None:
        check_range(name, peak, TensorType.F16)

    def put(self, name: str, start: int, encoded: QuantizedTensor) -> None:
        for first in range(0, len(encoded.data), _PIECE_ROWS):
            self._store[f"{name}/{(start + first) // _PIECE_ROWS}"] = encoded.data[
                first : first + _PIECE_ROWS
            ]

    def close(self, name: str) -> Tensor:
        del self._waiting[name]

        def read(start: int, stop: int) -> Bytes:
            pieces = range(start // _PIECE_ROWS, -(-stop // _PIECE_ROWS))
            rows = np.concatenate([self._values(name, piece) for piece in pieces])
            return np.asarray(rows[start % _PIECE_ROWS :][: stop - start].view(np.uint8))

        return replace(self._model.tensors[name], type=TensorType.F16, read=read, is_remote=False)

    def round_rest(self, importance: Mapping[str, Floats], threads: int, reporter: Reporter) -> None:
        """By k-means, which `importance` weights by column."""

        def work(job: tuple[Tensor, int]) -> int:
            tensor, start = job
            rows = load(tensor.rows(start, min(start + _PIECE_ROWS, tensor.row_count))).numpy()
            self.check_range(tensor.name, float(np.abs(rows).max()))
            codec = PaletteCodec.of(self._bits[tensor.name])
            self.put(tensor.name, start, codec.encode(rows, importance.get(tensor.name), 0))
            return rows.size

        if tensors := [self._model.tensors[name] for name in self._waiting]:
            advance = reporter.task("Palettizing", sum(tensor.weight_count for tensor in tensors))
            jobs = (
                (tensor, start) for tensor in tensors for start in range(0, tensor.row_count, _PIECE_ROWS)
            )
            with ThreadPoolExecutor(threads) as pool:
                for weights in in_order(pool, work, jobs, 2 * threads):
                    advance(weights)

    def matrix(self, name: str) -> Palettized:
        count = -(-self._model.tensors[name].row_count // _PIECE_ROWS)
        tables, codes = zip(*map(partial(self._piece, name), range(count)), strict=True)
        return Palettized(np.concatenate(tables), np.concatenate(codes))

    def _piece(self, name: str, piece: int) -> Palettized:
        return Palettized.unpack(self._store[f"{name}/{piece}"], self._bits[name])
