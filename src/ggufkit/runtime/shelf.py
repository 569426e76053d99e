"""Arrays that are needed again much later, and would make memory grow with a model's depth."""

import math
import tempfile
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Self

import numpy as np

from ggufkit.runtime.errors import file_errors


class Shelf:
    """Keeps arrays in a file without a name, so even a killed run leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[Hashable, tuple[int, tuple[int, ...], np.dtype]] = {}
        self._lock = threading.Lock()
        with file_errors("keep working data in", folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed on exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def put(self, key: Hashable, values: np.ndarray) -> None:
        with self._lock, file_errors("keep working data in", self._folder):
            self._places[key] = self._file.seek(0, 2), values.shape, values.dtype
            self._file.write(np.ascontiguousarray(values).data)

    def get(self, key: Hashable) -> np.ndarray:
        offset, shape, kind = self._places[key]
        with self._lock, file_errors("read working data in", self._folder):
            self._file.seek(offset)
            return np.fromfile(self._file, kind, math.prod(shape)).reshape(shape)
