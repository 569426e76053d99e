"""The group that torchrun starts, on torch.distributed."""

import inspect
import os
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import distributed

from ggufkit.engine.device import CPU, Device
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.group import Group, Key, Value

LOST = (
    "The connection to another rank was lost: it was killed, or its machine or the network failed.\n"
    "The same command goes on from the last layer that all ranks saved."
)

_SILENCE = timedelta(minutes=5)  # after which a rank that does not join, or has no heartbeat, is given up
_ANY_WORK = timedelta(days=20)  # rank 0 may download or write for hours, so only the heartbeat times out
_POLL_SECONDS = 0.1
_NCCL_VALUES = 1 << 24  # at a time, through a buffer on the GPU


def gathered(value: Value, channel: Any = None) -> list[Value]:
    """Over the default process group, which is the heartbeat's, or another."""
    found: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, value, channel)
    return found


class Ranks(Group):
    """Objects go over gloo. So do sums, unless every rank has a CUDA GPU of its own for NCCL."""

    def __init__(self) -> None:
        if not distributed.is_available():
            raise GgufkitError(f"This build of torch {torch.__version__} has no torch.distributed.")
        self.rank, self.size, self.local_rank = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        )
        self._device: Device = CPU
        self._caller = ThreadPoolExecutor(1)
        self._gloo: Any = None
        self._nccl: Any = None
        try:
            self._call(self._join)
        except (RuntimeError, ValueError) as error:
            raise GgufkitError(
                f"Rank {self.rank} could not join the others: {str(error).strip().splitlines()[0]}",
                "Every machine must run the command, and reach the others. GLOO_SOCKET_IFNAME names the "
                "network interface to use.",
            ) from error
        places = self.all_gather((socket.gethostname(), _cores()))
        host, cores = places[self.rank]
        neighbours = [theirs for name, theirs in places if name == host]
        self.sharing_memory = len(neighbours)
        self.sharing_cores = sum(bool(cores & theirs) for theirs in neighbours)

    def _join(self) -> None:
        distributed.init_process_group("gloo", timeout=_SILENCE)
        self._gloo = distributed.new_group(timeout=_ANY_WORK, backend="gloo")

    def close(self) -> None:
        distributed.destroy_process_group()

    def all_gather(self, value: Value) -> list[Value]:
        found = self._exchange(partial(gathered, (_purpose(), value), self._gloo))
        if len(purposes := dict.fromkeys(purpose for purpose, _ in found)) > 1:
            raise GgufkitError(
                f"The ranks are at different steps: {' and '.join(purposes)}.",
                "Run the same command on every machine, with the same version of ggufkit.",
            )
        return [each for _, each in found]

    def all_reduce(self, arrays: Mapping[Key, np.ndarray]) -> Mapping[Key, np.ndarray]:
        own = {key: (values.shape, values.dtype) for key, values in arrays.items()}
        listings, gpus = zip(*self.all_gather((own, self._gpu())), strict=True)
        uses_nccl = all(gpus) and len(set(gpus)) == self.size
        sums = {}
        for key, form in {key: form for listing in listings for key, form in listing.items()}.items():
            sums[key] = np.require(arrays[key], requirements=("C", "W")) if key in arrays else np.zeros(*form)
            flat = torch.from_numpy(sums[key].reshape(-1))
            if uses_nccl:
                self._sum_on_gpus(flat)
            else:
                self._exchange(partial(distributed.all_reduce, flat, group=self._gloo))
        return sums

    def offer(self, gpu: object) -> None:
        assert isinstance(gpu, Device)
        self._device = gpu

    def _gpu(self) -> str | None:
        if self._device.place.type != "cuda" or not distributed.is_nccl_available():
            return None
        return str(torch.cuda.get_device_properties(self._device.place).uuid)

    def _sum_on_gpus(self, flat: torch.Tensor) -> None:
        """From main memory, because one rank may have offloaded what another has not."""

        def add(on_gpu: torch.Tensor, piece: torch.Tensor) -> None:
            with torch.cuda.device(on_gpu.device):
                if self._nccl is None:
                    torch.cuda.empty_cache()  # NCCL allocates its buffers outside torch's cache
                    self._nccl = distributed.new_group(timeout=_SILENCE, backend="nccl")
                distributed.all_reduce(on_gpu, group=self._nccl)
                piece.copy_(on_gpu)

        for piece in torch.split(flat, _NCCL_VALUES):
            self._exchange(partial(add, self._device.retrying(partial(self._device.upload, piece)), piece))

    def _exchange(self, operation: Callable[[], Value]) -> Value:
        try:
            return self._call(operation)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            raise GgufkitError(f"The exchange with the other ranks failed: {cause}") from error

    def _call(self, operation: Callable[[], Value]) -> Value:
        """On another thread, because no signal interrupts one that waits in gloo."""
        pending = self._caller.submit(operation)
        while not wait([pending], _POLL_SECONDS).done:
            pass
        return pending.result()


def _cores() -> set[int]:
    process = psutil.Process()
    return set(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else {0}


def _purpose() -> str:
    """The function that asks for an exchange. Ranks that are out of step must not take each other's data."""
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"] in (__name__, Group.__module__):
        frame = frame.f_back
    return frame.f_code.co_qualname if frame else ""
