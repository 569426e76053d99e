"""Safetensors files on the Hub, opened by range requests and not downloaded."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ggufkit.format.metadata import LENGTH
from ggufkit.format.model import Tensor, TensorInfo
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.tensors import HubTensors
from ggufkit.sources.location import Repository
from ggufkit.sources.weights.dtypes import stored_tensor
from ggufkit.sources.weights.state_dict import read_file, read_weights

_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_HEADERS_AT_ONCE = 8
_GATE_AND_UP = ("gate_up_proj", "input_linear.weight")  # of all experts, which become two tensors


def first_pickle(names: Sequence[str]) -> str | None:
    """Only safetensors files tell their tensors' places without their data."""
    return next((name for name in names if not name.endswith(".safetensors")), None)


def read_remote_weights(repository: Repository, names: Sequence[str], reads_ahead: bool) -> dict[str, Tensor]:
    """Only the headers are fetched, until a tensor's rows are read. Cached files are read from the cache."""
    paths = {Path(str(repository), name): name for name in names}
    advance = repository.reporter.task(f"Reading the headers of {repository}", len(paths))
    pool = ThreadPoolExecutor(_HEADERS_AT_ONCE)
    opened = {
        path: pool.submit(open_remote, HubTensors(repository, name, reads_ahead))
        for path, name in paths.items()
        if not (repository.folder / name).exists()
    }

    def read(path: Path, reporter: Reporter) -> dict[str, Tensor]:
        cached = repository.folder / paths[path]
        tensors = opened[path].result() if path in opened else read_file(cached, reporter)
        advance(1)
        return tensors

    try:
        return read_weights(list(paths), repository.reporter, read)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def remote_header(file: HubTensors) -> tuple[dict[str, Any], int]:
    """The tensors' entries, which nothing has checked, and where their data starts."""
    length = int.from_bytes(file.read(0, LENGTH.size), "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise ValueError("its header has no possible length")
    entries = json.loads(bytes(file.read(LENGTH.size, LENGTH.size + length)))
    entries.pop("__metadata__", None)
    return entries, LENGTH.size + length


def open_remote(file: HubTensors) -> dict[str, Tensor]:
    """As the safetensors library demands, the tensors must fill the file, without gaps or overlaps."""

    def tensor_at(start: int, stop: int, info: TensorInfo) -> Tensor:
        if stop - start != info.byte_count or min(info.shape, default=0) < 0:
            raise ValueError("a tensor's shape is not its size")
        is_fused = len(info.shape) == 3 and info.name.endswith(_GATE_AND_UP)
        return file.tensor(info, data_start + start, info.shape[1] // 2 * info.row_bytes if is_fused else 0)

    try:
        entries, data_start = remote_header(file)
        tensors, end = {}, 0
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = map(int, entry["data_offsets"])
            if start != end:
                raise ValueError("its tensors do not follow each other")
            shape, end = tuple(map(int, entry["shape"])), stop
            tensors[key] = stored_tensor(
                file.path, key, shape, entry["dtype"], partial(tensor_at, start, stop)
            )
        if data_start + end != file.size:
            raise ValueError("it is not as long as its header says")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise GgufkitError(f"{file.path} is cut short, damaged or not a safetensors file.") from error
    return {key: tensors[key] for key in entries}
