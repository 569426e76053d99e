"""Arrays that are needed again much later, and would make memory grow with a model's depth or its text."""

import math
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from ggufkit.runtime.errors import file_errors


class Shelf(Mapping[str, np.ndarray]):
    """Keeps arrays in a file without a name, so even a killed run leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._forms: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._places: dict[str, range] = {}
        self._lock = threading.Lock()
        with file_errors("keep working data in", folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed on exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __contains__(self, key: object) -> bool:
        return key in self._forms

    def __iter__(self) -> Iterator[str]:
        return iter(self._forms)

    def __len__(self) -> int:
        return len(self._forms)

    def __setitem__(self, key: str, values: np.ndarray) -> None:
        """An array takes the place of the one before it, if it fits there."""
        with self._lock, file_errors("keep working data in", self._folder):
            if key not in self._places or len(self._places[key]) < values.nbytes:
                end = self._file.seek(0, 2)
                self._places[key] = range(end, end + values.nbytes)
            self._forms[key] = values.shape, values.dtype
            self._file.seek(self._places[key].start)
            self._file.write(np.ascontiguousarray(values).data)

    def __getitem__(self, key: str) -> np.ndarray:
        shape, kind = self._forms[key]
        with self._lock, file_errors("read working data in", self._folder):
            self._file.seek(self._places[key].start)
            return np.fromfile(self._file, kind, math.prod(shape)).reshape(shape)
