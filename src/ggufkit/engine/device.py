"""The CPU or a GPU: where tensors are, and what happens when a GPU's memory runs out."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from enum import StrEnum
from functools import cached_property, partial
from typing import Literal, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine import cpu, processor
from ggufkit.engine.integers import Matrix
from ggufkit.format.model import Floats
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import Job, Result, in_order
from ggufkit.runtime.torch_modes import tf32

_OUT_OF_MEMORY = re.compile("out of memory|_ALLOC_FAILED")  # MPS and cuBLAS have no class of their own for it
_SMALL_MATRIX = 1 << 18  # values, up to which a narrower type saves less time than it costs

# How precise a pass must be: for a result, for the difference between two models, or for statistics alone.
Bits = Literal[32, 16, 8]


class Resident(StrEnum):
    """What stays on a GPU between operations. The last is the first to be offloaded."""

    WEIGHTS = "weights"
    HESSIANS = "Hessians"
    ACTIVATIONS = "activations"


class Offloadable(Protocol):
    def offload(self) -> None:
        """Take its tensors off the GPU."""


class Device:
    """What passes ask of a device, as the CPU does it."""

    name = "cpu"
    place = torch.device("cpu")
    memory = 0  # bytes of its own, beside main memory
    widest_float = torch.float64
    tile = 512  # the side of one matmul in a Hessian's sum

    def __init__(self) -> None:
        self.holders = {kind: WeakSet[Offloadable]() for kind in Resident}

    @property
    def low_precision(self) -> torch.dtype:
        """The type of matmuls that only guide quantization."""
        return torch.bfloat16 if processor.has_amx() else torch.float32

    @property
    def has_int8(self) -> bool:
        return processor.has_amx()

    @property
    def uses_our_kernels(self) -> bool:
        return processor.prefers_our_kernels()

    @property
    def calibration_bits(self) -> Bits:
        """For a forward pass whose sums only guide rounding. With VNNI, int8 loses about as much as Q8_0."""
        return 8 if self.uses_our_kernels and processor.has_vnni() else 16

    def matrix_type(self, values: int, bits: Bits) -> torch.dtype:
        """The fastest type that is precise enough, for a matrix of so many values."""
        if bits == 32 or values <= _SMALL_MATRIX:
            return torch.float32
        if self.uses_our_kernels:
            return torch.int16 if bits == 16 else torch.int8
        return self.low_precision

    def matmul(self, x: Tensor, weight: Matrix, bits: Bits = 32) -> Tensor:
        """x · weightᵀ as float32, computed in the weight's type. Fewer `bits` allow a GPU's TF32."""
        return cpu.matmul(x, weight)

    def column_squares(self, x: Tensor) -> Tensor:
        """The sum of each column's squares. numpy needs no copy of x for it."""
        return torch.from_numpy(np.einsum("tc,tc->c", x.numpy(), x.numpy()))

    def orthonormal(self, columns: Tensor) -> Tensor:
        """The Q of their QR decomposition, which MPS does not have."""
        basis: Tensor = torch.linalg.qr(columns.cpu() if columns.is_mps else columns).Q
        return self.upload(basis)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.place)

    def download(self, tensor: Tensor) -> Floats:
        """A large one of float32. numpy asks for huge pages, which are far cheaper to fill than torch's."""
        if tensor.is_cpu:
            return tensor.numpy()
        return torch.from_numpy(np.empty(tensor.shape, np.float32)).copy_(tensor).numpy()

    def keeps(self, kind: Resident) -> bool:
        return False

    def end_pass(self) -> None:
        """What did not fit in this pass may fit in the next one."""

    def retrying(self, work: Callable[[], Result]) -> Result:
        """`work` may be run again after an offload, so it must change nothing before its last allocation."""
        return work()

    def concurrently(self, work: Callable[[], Result]) -> Result:
        """As `retrying`, for short work of many threads, which would spend longer taking turns."""
        return work()

    def map(
        self, pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int
    ) -> Iterator[Result]:
        """Each job through `retrying`, in order. On the CPU, the pool's threads take several at once."""
        return in_order(pool, work, jobs, ahead)


CPU = Device()


class Gpu(Device):
    """Everything stays on it until its memory runs out. Offloading changes the time, but never the result."""

    tile = 4096

    def __init__(self, place: torch.device, name: str, memory: int, reporter: Reporter) -> None:
        """`memory` is 0 where it is main memory, as on a Mac. Then only weights stay on it."""
        super().__init__()
        self.place, self.name, self.memory = place, name, memory
        self.widest_float = torch.float32 if place.type == "mps" else torch.float64
        self._reporter = reporter
        self._reported: set[Resident] = set()
        self._lock = threading.RLock()  # MPS takes one thread at a time
        self._concurrent, self._concurrent_ended = 0, threading.Condition()
        self.end_pass()

    @cached_property
    def _is_ampere_or_later(self) -> bool:
        return self.place.type == "cuda" and torch.cuda.get_device_capability(self.place)[0] >= 8

    @property
    def low_precision(self) -> torch.dtype:
        return torch.bfloat16 if self._is_ampere_or_later else torch.float32

    @property
    def has_int8(self) -> bool:
        return False

    @property
    def uses_our_kernels(self) -> bool:
        return False

    @property
    def calibration_bits(self) -> Bits:
        return 8 if self._is_ampere_or_later else 16

    def matrix_type(self, values: int, bits: Bits) -> torch.dtype:
        """For 16 bits, TF32 has an eighth of bfloat16's error, and the range that float16 lacks."""
        return super().matrix_type(values, bits) if bits == 8 else torch.float32

    def matmul(self, x: Tensor, weight: Matrix, bits: Bits = 32) -> Tensor:
        assert isinstance(weight, Tensor)
        in_tf32 = bits == 16 and weight.numel() > _SMALL_MATRIX and self._is_ampere_or_later
        with tf32() if in_tf32 else nullcontext():
            return torch.nn.functional.linear(x.to(weight.dtype), weight).float()

    def column_squares(self, x: Tensor) -> Tensor:
        return x.square().sum(0)

    def keeps(self, kind: Resident) -> bool:
        return kind in self._resident

    def end_pass(self) -> None:
        self._resident = list(Resident) if self.memory else [Resident.WEIGHTS]
        torch.cuda.empty_cache()

    def retrying(self, work: Callable[[], Result]) -> Result:
        with self._lock:
            while True:
                try:
                    return work()
                except RuntimeError as error:
                    if not _OUT_OF_MEMORY.search(str(error)):
                        raise torch_failure(self.name, error) from error
                self._offload()  # not in the handler, whose traceback holds the work's tensors

    def concurrently(self, work: Callable[[], Result]) -> Result:
        """Once anything has been offloaded, there is room for only one thread's work."""
        with self._concurrent_ended:
            is_roomy = self.keeps(Resident.ACTIVATIONS)
            self._concurrent += is_roomy
        if is_roomy:
            try:
                with suppress(RuntimeError):  # `retrying` meets it again
                    return work()
            finally:
                with self._concurrent_ended:
                    self._concurrent -= 1
                    self._concurrent_ended.notify()
        return self.retrying(work)

    def map(
        self, pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int
    ) -> Iterator[Result]:
        return (self.retrying(partial(work, job)) for job in jobs)

    def _offload(self) -> None:
        if not self._resident:
            raise GgufkitError(
                f"{self.name} has too little free memory for one matrix and one batch.",
                "Free some, or use --device cpu.",
            )
        with self._concurrent_ended:
            kind = self._resident.pop()
            self._concurrent_ended.wait_for(lambda: not self._concurrent)
        holders = list(self.holders[kind])
        if holders and kind not in self._reported:
            self._reported.add(kind)
            self._reporter.note(f"{self.name} ran out of memory, so {kind} are offloaded.")
        for holder in holders:
            holder.offload()
        torch.cuda.empty_cache()  # cuBLAS allocates outside torch's cache


def torch_failure(name: str, error: Exception) -> GgufkitError:
    return GgufkitError(f"torch failed on {name}: {str(error).strip().splitlines()[0]}", "Use --device cpu.")
