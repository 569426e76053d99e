"""Activations between steps. They stay on a GPU while they fit, and else wait in the store, on disk."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ggufkit.engine.device import Device, Resident
from ggufkit.runtime.group import ALONE, Group
from ggufkit.storage.store import Store

# One batch's hidden states, under HIDDEN, and whatever its steps have left for later ones.
Activations = dict[str, Tensor]
HIDDEN = "hidden"

_SECONDS_BETWEEN_SAVES = 300  # of activations on a GPU, which must be copied to the disk for it


def to_numpy(x: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so int16 holds its bits."""
    x = x.cpu()
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def from_numpy(array: np.ndarray) -> Tensor:
    x = torch.from_numpy(array)
    return x.view(torch.bfloat16) if x.dtype == torch.int16 else x


class ActivationStore:
    """All activations of a pass, each batch's under a key. It starts with what an interrupted run saved."""

    def __init__(self, store: Store, device: Device, group: Group = ALONE) -> None:
        self._store, self._arrays = store, store.part("activations")
        self._device, self._group = device, group
        self._on_gpu: dict[str, Tensor] = {}
        self._unsaved: set[str] = set()
        self._saved_at = time.monotonic()
        self._names: dict[str, list[str]] = {}
        for key, _, name in (path.rpartition("/") for path in self._arrays):
            self._names.setdefault(key, []).append(name)
        device.holders[Resident.ACTIVATIONS].add(self)

    def get(self, key: str, without: str = "") -> Activations:
        return {name: self.tensor(key, name) for name in self._names.get(key, ()) if name != without}

    def tensor(self, key: str, name: str = HIDDEN) -> Tensor:
        if (found := self._on_gpu.get(f"{key}/{name}")) is not None:
            return found
        return self._device.upload(from_numpy(self._arrays[f"{key}/{name}"]))

    def put(self, key: str, new: Mapping[str, Tensor], old: Mapping[str, Tensor] | None = None) -> None:
        """`old` is what `get` gave, and is not written again. Nothing changes if memory runs out."""
        changed = {
            f"{key}/{name}": x.contiguous() for name, x in new.items() if x is not (old or {}).get(name)
        }
        for path in (f"{key}/{name}" for name in self._names.get(key, ()) if name not in new):
            self._on_gpu.pop(path, None)
            self._unsaved.discard(path)
            if path in self._arrays:
                del self._arrays[path]
        self._names[key] = list(new)
        for path, x in changed.items():
            if self._device.keeps(Resident.ACTIVATIONS):
                self._on_gpu[path] = x
                self._unsaved.add(path)
            else:
                self._arrays[path] = to_numpy(x)

    def steps_left(self, name: str, count: int) -> Iterator[int]:
        """Those steps of a loop that no earlier run finished. Only this may save the store during a pass."""
        return replace(self._store.part(name), save=self._save).steps_left(count)

    def steps_done(self, name: str) -> int:
        return self._store.part(name).steps_done

    def flush(self) -> None:
        """After this, anyone may save the store."""
        while self._unsaved:
            path = self._unsaved.pop()
            self._arrays[path] = to_numpy(self._on_gpu[path])

    def offload(self) -> None:
        self.flush()
        self._on_gpu.clear()

    def _save(self) -> None:
        is_due = time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES
        if all(self._group.all_gather(is_due or not self._unsaved)):  # ranks save together
            self.flush()
            self._store.save()
            self._saved_at = time.monotonic()
