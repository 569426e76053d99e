"""Arrays that are needed again later, and would make memory grow with a model's depth or its text."""

import json
import secrets
import zlib
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.memory import return_freed_memory

INDEX, SUFFIX = "index.json", ".array.safetensors"
_PENDING = "index.partial"
_DONE = "steps done"
_GENERATION = "/generation"  # in an index


@dataclass(frozen=True, eq=False)
class Store(MutableMapping[str, np.ndarray]):
    """Named arrays, in memory unless `arrays` is an `ArrayFolder`. `save` makes them outlast the process."""

    arrays: MutableMapping[str, np.ndarray] = field(default_factory=dict)
    save: Callable[[], None] = lambda: None
    prefix: str = ""

    def part(self, name: object) -> "Store":
        return replace(self, prefix=f"{self.prefix}{name}/")

    @property
    def steps_done(self) -> int:
        return int(self.get(_DONE, 0))

    def steps_left(self, count: int) -> Iterator[int]:
        """The steps that no earlier run finished. All that a step hands on must be stored by its end."""
        for step in range(self.steps_done, count):
            yield step
            self[_DONE] = np.array(step + 1)
            self.save()
            return_freed_memory()

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter([key.removeprefix(self.prefix) for key in self.arrays if key.startswith(self.prefix)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> np.ndarray:
        return self.arrays[self.prefix + key]

    def __setitem__(self, key: str, values: np.ndarray) -> None:
        self.arrays[self.prefix + key] = np.asarray(values, order="C")

    def __delitem__(self, key: str) -> None:
        del self.arrays[self.prefix + key]

    def clear(self) -> None:
        for key in self:
            del self[key]


class ArrayFolder(MutableMapping[str, np.ndarray]):
    """One safetensors file for each array, written once, with the array's CRC-32 in its name.

    `save` replaces the index that lists the files, so the last saved state survives a kill at any moment.
    Nothing is flushed, which lets the system keep the files in memory while it has room. After a power cut,
    the checksums show what was lost. Threads may work on different keys at once.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, str] = {}
        self._saved: set[str] = set()

    def load(self) -> bool:
        """Take up the saved state, unless any of it is missing or damaged."""
        try:
            listed = dict(json.loads((self.path / INDEX).read_bytes()))
            listed.pop(_GENERATION, None)
            self._files = {key: Path(file).name for key, file in listed.items()}
            is_sound = all(file.endswith(_ending(self[key])) for key, file in self._files.items())
        except (OSError, ValueError, TypeError, KeyError, GgufkitError):
            is_sound = False
        if not is_sound:
            self._files = {}
        self._saved = set(self._files.values())
        return is_sound

    def save(self) -> None:
        self.prepare()
        self.commit()

    def prepare(self, generation: str = "") -> None:
        """Until `commit`, the folder holds both this state and the saved one."""
        with self._errors("keep"):
            (self.path / _PENDING).write_text(json.dumps(self._files | {_GENERATION: generation}))

    def generation(self, index: str = INDEX) -> str | None:
        try:
            return str(json.loads((self.path / index).read_bytes())[_GENERATION])
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def catch_up(self, generations: Collection[str | None]) -> None:
        """Before `load`: commits what a killed run had prepared, if it is one of these."""
        if (prepared := self.generation(_PENDING)) and prepared in generations:
            self.commit()

    def commit(self) -> None:
        with self._errors("keep"):
            (self.path / _PENDING).replace(self.path / INDEX)
            before, self._saved = self._saved, set(self._files.values())
            for file in before - self._saved:
                (self.path / file).unlink()

    def remove_unsaved(self) -> None:
        """Clear what a killed run wrote after its last save, or all of a state that did not load."""
        with self._errors("keep"):
            for file in array_files(self.path):
                if file.name not in self._saved:
                    file.unlink()

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._files))

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, key: str) -> np.ndarray:
        with self._errors("read"):  # mapped pages would count as this process's memory
            return load_file(self.path / self._files[key], backend="pread")[key]

    def __setitem__(self, key: str, values: np.ndarray) -> None:
        """`values` must be contiguous, as a `Store` makes them."""
        file = secrets.token_hex(8) + _ending(values)
        with self._errors("keep"):
            if key in self:
                del self[key]
            save_file({key: values}, self.path / file)
        self._files[key] = file

    def __delitem__(self, key: str) -> None:
        if (file := self._files.pop(key)) not in self._saved:
            (self.path / file).unlink()

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        with file_errors(f"{verb} working data in", self.path.parent):
            try:
                yield
            except SafetensorError as error:
                raise OSError(str(error).rpartition("I/O error: ")[2]) from error


def array_files(folder: Path) -> list[Path]:
    """With any that safetensors was still writing, under a temporary name."""
    return [*folder.glob(f"*{SUFFIX}"), *folder.glob(".tmp??????")]


def _ending(values: np.ndarray) -> str:
    return f"-{zlib.crc32(values.reshape(-1).view(np.uint8).data):08x}{SUFFIX}"
