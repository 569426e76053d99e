"""The positional GGUF writer: every offset is fixed first, so rows may arrive in any order."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from ggufkit.format.header import aligned, read_header
from ggufkit.format.layout import Layout
from ggufkit.format.model import Bytes, Model, Tensor, file_tensor
from ggufkit.format.new_types import is_unknown
from ggufkit.format.reader import join_shards
from ggufkit.format.rules import container_problems
from ggufkit.format.shards import Split, check_output, earlier_files
from ggufkit.runtime.errors import GgufkitError, listing, problems_error
from ggufkit.storage.output import Output, PendingFiles

_COPY_WEIGHTS = 1 << 22


class Writer(AbstractContextManager["Writer"]):
    """Fills temporary files, which take their names only if `commit` finds the model whole and sound."""

    def __init__(self, output: Output, layout: Layout) -> None:
        check_output(output, layout.split, layout.file_size)
        self._output = output
        self._layout = layout
        self._written: dict[str, list[tuple[int, int]]] = {name: [] for name in layout.tensors}
        self._pending = PendingFiles(*(replace(output, path=path) for path in layout.paths(output.path)))
        self._files = self._pending.files
        self._places = {
            name: (file, position)
            for file, shard in zip(self._files, layout.files, strict=True)
            for name, position in shard.positions.items()
        }

    def __exit__(self, *exception: object) -> None:
        self._pending.close()

    def reserve(self) -> None:
        """Take the disk's blocks now, for a file that is about to be written without pause."""
        for file, shard in zip(self._files, self._layout.files, strict=True):
            file.reserve(shard.size)

    def put(self, name: str, first_row: int, rows: Bytes) -> None:
        """Store rows of a tensor, from any thread."""
        tensor = self._layout.tensors[name]
        stop = first_row + len(rows)
        if (
            rows.shape[1:] != (tensor.row_bytes,)
            or rows.itemsize != 1
            or not 0 <= first_row < stop <= tensor.row_count
        ):
            raise ValueError(f"{rows.shape} bytes at row {first_row} do not fit {tensor}")
        file, position = self._places[name]
        file.write_at(position + first_row * tensor.row_bytes, np.ascontiguousarray(rows).reshape(-1).data)
        self._written[name].append((first_row, stop))

    def written(self, name: str) -> Tensor:
        """A finished tensor, as the file holds it."""
        file, position = self._places[name]
        return file_tensor(self._layout.tensors[name], file.path, position)

    def commit(self, check: Callable[[Model], list[str]] = lambda model: []) -> None:
        """Read the files back, and rename them unless the loader's rules or `check` find a problem."""
        if unfinished := [name for name in self._written if not self._is_whole(name)]:
            raise GgufkitError(
                f"{self._output.path} was not written: rows are missing from {listing(unfinished)}."
            )
        for name, tensor in self._layout.tensors.items():
            file, position = self._places[name]
            if padding := aligned(tensor.byte_count) - tensor.byte_count:
                file.write_at(position + tensor.byte_count, bytes(padding))
        # Headers go last, so that what a killed run leaves is not a GGUF file.
        for file, shard in zip(self._files, self._layout.files, strict=True):
            file.write_at(0, shard.header)
        headers = [read_header(file.path) for file in self._files]
        faults = [problem for header in headers for problem in container_problems(header)]
        model = join_shards(headers)
        # A header does not give these tensors' sizes, so the reader may take their padding for data.
        model.tensors.update(
            {name: self.written(name) for name, tensor in model.tensors.items() if is_unknown(tensor.type)}
        )
        if problems := faults + check(model):
            raise problems_error(
                f"{self._output.path} was not written, because it failed its check", problems
            )
        self._pending.commit(self._stale)

    def _stale(self) -> list[Output]:
        path, paths = self._output.path, self._layout.paths(self._output.path)
        earlier = earlier_files(path, self._layout.split)
        return [replace(self._output, path=file) for file in earlier if file not in paths]

    def _is_whole(self, name: str) -> bool:
        reached, tensor = 0, self._layout.tensors[name]
        for start, stop in sorted(self._written[name]):
            if start <= reached:
                reached = max(reached, stop)
        return reached == tensor.row_count or not tensor.weight_count


def write_unchanged(
    model: Model,
    output: Output,
    check: Callable[[Model], list[str]] = lambda model: [],
    advance: Callable[[int], None] = lambda size: None,
    split: Split | None = None,
) -> None:
    """Write a model with every tensor as it is stored. `advance` is told of the bytes copied."""

    def problems(written: Model) -> list[str]:
        changed = [
            name for name, tensor in model.tensors.items() if not _same_ends(tensor, written.tensors[name])
        ]
        return check(written) + [f"{name} does not read back as it was copied" for name in changed[:5]]

    with Writer(output, Layout(model.metadata, model.tensors.values(), split)) as writer:
        writer.reserve()
        for name, tensor in model.tensors.items():
            for start, stop in tensor.row_ranges(_COPY_WEIGHTS):
                writer.put(name, start, tensor.read(start, stop))
                advance((stop - start) * tensor.row_bytes)
        writer.commit(problems)


def _same_ends(source: Tensor, copy: Tensor) -> bool:
    rows = (0, source.row_count - 1) if source.weight_count else ()
    return all(np.array_equal(source.read(row, row + 1), copy.read(row, row + 1)) for row in rows)
