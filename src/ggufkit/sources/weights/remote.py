"""Safetensors files on the Hub, opened by range requests and not downloaded."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ggufkit.format.metadata import LENGTH
from ggufkit.format.model import Bytes, Tensor, TensorInfo
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.location import Repository
from ggufkit.sources.weights.dtypes import stored_tensor
from ggufkit.sources.weights.state_dict import read_weights

_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def read_remote_weights(repository: Repository, names: Sequence[str]) -> dict[str, Tensor]:
    """Only the headers are fetched, until a tensor's rows are read."""
    if pickles := [name for name in names if not name.endswith(".safetensors")]:
        raise GgufkitError(
            f"{repository} keeps its weights in {pickles[0]}, whose shapes cannot be read without its data.",
            f"Download it with `hf download {repository}`, and run this again.",
        )
    paths = {Path(str(repository), name): name for name in names}
    advance = repository.reporter.task(f"Reading the headers of {repository}", len(paths))

    def read(path: Path, _: Reporter) -> dict[str, Tensor]:
        tensors = _open(repository, paths[path], path)
        advance(1)
        return tensors

    return read_weights(list(paths), repository.reporter, read)


def remote_header(repository: Repository, name: str) -> tuple[dict[str, Any], int]:
    """The tensors' entries, which nothing has checked, and where their data starts."""
    length = int.from_bytes(_read(repository, name, 0, LENGTH.size), "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise ValueError("its header has no possible length")
    entries = json.loads(_read(repository, name, LENGTH.size, length))
    entries.pop("__metadata__", None)
    return entries, LENGTH.size + length


def _read(repository: Repository, name: str, start: int, count: int) -> bytes:
    from ggufkit.sources.hub import client

    place = str(repository), name, repository.folder.name
    return client.read_range(*place, start, start + count, repository.reporter)[0]


def _open(repository: Repository, name: str, path: Path) -> dict[str, Tensor]:
    def tensor_at(offset: int, info: TensorInfo) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            size = (stop - start) * info.row_bytes
            if len(data := _read(repository, name, offset + start * info.row_bytes, size)) != size:
                raise GgufkitError(f"{path} is cut short, within {info.name}.")
            return np.frombuffer(data, np.uint8).reshape(stop - start, info.row_bytes)

        return Tensor(info.name, info.shape, info.type, read)

    try:
        entries, data_start = remote_header(repository, name)
        tensors = {}
        for key, entry in entries.items():
            open_rows = partial(tensor_at, data_start + int(entry["data_offsets"][0]))
            tensors[key] = stored_tensor(
                path, key, tuple(map(int, entry["shape"])), entry["dtype"], open_rows
            )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise GgufkitError(f"{path} is damaged, or not a safetensors file.") from error
    return tensors
