"""The weights that are loaded: on a CPU one step's, and on a GPU one layer's."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from ggufkit.engine.cpu import all_threads
from ggufkit.engine.device import CPU, Bits, Device, Resident
from ggufkit.engine.integers import IntegerMatrix, Matrix
from ggufkit.engine.low_precision import LowPrecision
from ggufkit.engine.network import Network, Role, Stage
from ggufkit.format.model import Tensor, TensorType, decode
from ggufkit.format.views import reordered_rows
from ggufkit.runtime.errors import GgufkitError

_TORCH_TYPES = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}
_PIECE_WEIGHTS = 1 << 20

Key = tuple[str, int | None]  # a matrix, or one expert of a stack
Made = TypeVar("Made")


def load(tensor: Tensor, kind: torch.dtype = torch.float32, threads: int = 1) -> torch.Tensor:
    """Into main memory, as [rows, row length]."""
    # numpy asks for huge pages, which makes filling a large array several times cheaper.
    whole = torch.from_numpy(np.empty((tensor.row_count, tensor.row_length * kind.itemsize), np.uint8))
    whole = whole.view(kind)

    def fill(rows: tuple[int, int]) -> None:
        stored, part = tensor.read(*rows), whole[slice(*rows)]
        if tensor.type in _TORCH_TYPES:  # torch widens with vector instructions, and numpy does not
            stored = np.require(stored, requirements=("C", "W"))
            part.copy_(torch.from_numpy(stored).view(_TORCH_TYPES[tensor.type]))
        else:
            part.copy_(torch.from_numpy(decode(stored, tensor.type)))

    pieces = list(tensor.row_ranges(_PIECE_WEIGHTS * min(threads, 2)))  # many threads queue for Python's lock
    if min(threads, len(pieces)) == 1:
        list(map(fill, pieces))
    else:
        with all_threads(1), ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, pieces))
    return whole


def _load_integers(tensor: Tensor, kind: torch.dtype, transposed: bool = False) -> IntegerMatrix:
    shape = tensor.row_count, tensor.row_length
    return IntegerMatrix.read(shape, lambda start, stop: load(tensor.rows(start, stop)), kind, transposed)


def _part(tensor: Tensor, expert: int | None) -> Tensor:
    return tensor if expert is None else tensor.part(expert)


class Weights:
    """Loads each tensor on first use, for all workers, and keeps it until `release`.

    Everything is float32, unless fewer `bits` let matrices take a faster type. Those that
    are not on a GPU take at most `room` bytes, and any more are read again for each use.
    Beside a GPU the CPU's `threads` are idle, so they all read and decode.
    """

    def __init__(
        self, network: Network, device: Device, bits: Bits = 32, room: float = math.inf, threads: int = 1
    ) -> None:
        self.device = device
        self._readers = 1 if device is CPU else threads
        self._network = network
        self._tensors = dict(network.model.tensors)
        self.bits: Bits = bits
        self._room = room
        self._locks: dict[Hashable, threading.Lock] = {}
        self._small: dict[str, torch.Tensor] = {}
        self._matrices: dict[Key, Matrix] = {}
        self._prefetched: dict[Key, Matrix] = {}
        self._derived: dict[Hashable, Any] = {}
        self._has_room = bool(device.memory) or max(map(self.bytes_of, network.blocks)) <= room
        device.holders[Resident.WEIGHTS].add(self)

    @property
    def are_resident(self) -> bool:
        """Whether they stay on a GPU. If its memory is main memory, a layer must be within `room`."""
        return self._has_room and self.device.keeps(Resident.WEIGHTS)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str) -> torch.Tensor:
        """A small tensor, such as a norm."""
        tensor = self._tensor(name)
        with self._lock(name):
            if name not in self._small:
                self._small[name] = self.device.upload(load(tensor).reshape(tensor.shape[::-1]))
            return self._small[name]

    def matrix(self, name: str, expert: int | None = None) -> Matrix:
        tensor = self._tensor(name)
        with self._lock(name):
            if (found := self._matrices.get((name, expert))) is None:
                if (found := self._prefetched.pop((name, expert), None)) is None:
                    found = self._read(tensor, expert)
                if self.are_resident:
                    found = self._matrices[name, expert] = self._uploaded(found)
                elif self._fits(found):
                    self._matrices[name, expert] = found
        return self._uploaded(found)

    def transposed(self, name: str, expert: int | None = None) -> Matrix:
        """A view, or in integers a second copy."""
        if isinstance(matrix := self.matrix(name, expert), torch.Tensor):
            return matrix.T
        part = _part(self._tensor(name), expert)
        return self.derived(("transposed", name, expert), lambda: _load_integers(part, matrix.dtype, True))

    def low_precision(self, name: str, expert: int | None = None, transposed: bool = False) -> LowPrecision:
        """A copy for products that only feed statistics."""
        part = _part(self._tensor(name), expert)

        def make() -> LowPrecision:
            if self.device.matrix_type(part.weight_count, 8) == torch.int8:
                is_loaded = self.bits == 8 and not transposed
                found = (
                    self.matrix(name, expert) if is_loaded else _load_integers(part, torch.int8, transposed)
                )
                return LowPrecision.of(found, self.device)
            return LowPrecision.of(
                (self.transposed if transposed else self.matrix)(name, expert), self.device
            )

        return self.derived(("low precision", name, expert, transposed), make)

    def matrix_bytes(self, name: str) -> int:
        count = self._tensor(name).weight_count // self._network.experts(name)
        return count * self.device.matrix_type(count, self.bits).itemsize

    def bytes_of(self, stages: Iterable[Stage]) -> int:
        names = (tensor.name for stage in stages for tensor in stage.matrices)
        return sum(self.matrix_bytes(name) * self._network.experts(name) for name in names)

    def rows(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """Some rows of an embedding, without the rest."""
        tensor = self._tensor(name)
        wanted, places = np.unique(ids.numpy(), return_inverse=True)
        stored = reordered_rows(tensor, wanted).read(0, len(wanted))
        return self.device.upload(torch.from_numpy(decode(stored, tensor.type)[places.reshape(ids.shape)]))

    def derived(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Something computed from the weights or hyperparameters, which is kept as long as they are."""
        with self._lock(("derived", key)):
            if (found := self._derived.get(key)) is None:
                found = make()
                if self.device is CPU or self.are_resident:
                    self._derived[key] = found
            return found

    def prefetch(self, stages: list[Stage]) -> dict[Key, Matrix]:
        """Reads their matrices into main memory, for `release`. On a CPU, no core would be free for it."""
        if not (self.are_resident and self.device.memory) or self.bytes_of(stages) > self._room:
            return {}
        return {key: self._read(self._tensors[key[0]], key[1]) for key in self._keys(stages)}

    def upload(self, stages: list[Stage]) -> None:
        """Puts on a GPU all that these stages read, if it fits, so that none of their operations waits."""

        def upload() -> None:
            if self.are_resident:
                for name, role in self._network.roles.items():
                    if not role.is_quantized and role is not Role.ROUTER:
                        self.get(name)
                for key in self._keys(stages):
                    self.matrix(*key)

        self.device.retrying(upload)

    def substitute(self, tensor: Tensor) -> None:
        """Use this matrix from now on, in place of the one with its name."""
        self._tensors[tensor.name] = tensor
        self.release()

    def release(self, prefetched: dict[Key, Matrix] | None = None) -> None:
        """A GPU keeps the small tensors of all layers."""
        self._matrices, self._derived, self._prefetched = {}, {}, prefetched or {}
        if not self.are_resident:
            self._small = {}

    def offload(self) -> None:
        self.release()

    def _keys(self, stages: Iterable[Stage]) -> Iterator[Key]:
        for name in (tensor.name for stage in stages for tensor in stage.matrices):
            is_stack = self._network.roles[name].is_stack
            yield from ((name, e) for e in (range(self._network.experts(name)) if is_stack else [None]))

    def _fits(self, matrix: Matrix) -> bool:
        held = sum(other.nbytes for other in list(self._matrices.values()))
        return not held or held + matrix.nbytes <= self._room

    def _lock(self, key: Hashable) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def _read(self, tensor: Tensor, expert: int | None) -> Matrix:
        part = _part(tensor, expert)
        kind = self.device.matrix_type(part.weight_count, self.bits)
        if self.device.memory and (stored := _TORCH_TYPES.get(part.type, kind)).itemsize < kind.itemsize:
            kind = stored  # the GPU widens it, which halves the upload
        return load(part, kind, self._readers) if kind.is_floating_point else _load_integers(part, kind)

    def _uploaded(self, matrix: Matrix) -> Matrix:
        if self.device is CPU or not isinstance(matrix, torch.Tensor):
            return matrix
        return self.device.upload(matrix).to(self.device.matrix_type(matrix.numel(), self.bits))

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise GgufkitError(f"The model has no tensor {name}, which its forward pass needs.")
        return self._tensors[name]
