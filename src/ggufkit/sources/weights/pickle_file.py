"""One file of `torch.save`. Torch's restricted unpickler reads it, so none of its code is run."""

import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggufkit.format.model import Bytes, Tensor, TensorInfo, file_tensor
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size
from ggufkit.sources.weights.dtypes import stored_tensor

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_DTYPES = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
# A zip record's local header ends with the lengths of the name and the padding that precede its data.
_RECORD_HEADER = struct.Struct("<26xHH")
_LARGE_FILE_BYTES = 1 << 30
_SAVE_AGAIN = "If you trust it, load it with torch yourself and save the weights with `save_pretrained`."


def read_pickle(path: Path, reporter: Reporter) -> dict[str, Tensor]:
    """Rows are read by offset wherever the file allows it: mapped pages would count as our memory."""
    if records := _uncompressed_records(path):
        found = _load(path, map_location="meta")
        if any(_record_start(tensor) is None for tensor in found.values()):  # as in older versions of torch
            return as_tensors(path, _load(path, map_location="cpu", mmap=True), _from_memory)
        # Torch computes offsets from its own layout, which a file that was zipped again does not have.
        if all(records.get(_record_start(t)) == t.untyped_storage().nbytes() for t in found.values()):
            return as_tensors(path, found, partial(_from_file, path))
    found = _load(path, map_location="cpu")
    if (size := path.stat().st_size) >= _LARGE_FILE_BYTES:
        reporter.note(f"{path} is in a form that torch reads only whole, so it takes {human_size(size)}.")
    return as_tensors(path, found, _from_memory)


def _uncompressed_records(path: Path) -> dict[int, int]:
    """The size of the data at each offset, if the file is a zip that holds it uncompressed, little-endian."""
    with file_errors("read", path), path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            records = {}
            for entry in archive.infolist():
                if entry.compress_type or (
                    entry.filename.endswith("/byteorder") and archive.read(entry) != b"little"
                ):
                    return {}
                file.seek(entry.header_offset)
                skipped = sum(_RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size)))
                records[file.tell() + skipped] = entry.file_size
        except (zipfile.BadZipFile, struct.error, ValueError):
            return {}
    return records


def _load(path: Path, **options: Any) -> dict[str, torch.Tensor]:
    try:
        # Given a path, torch goes by its suffix. It needs one only to map the file.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            saved = torch.load(path if "mmap" in options else file, weights_only=True, **options)
    except Exception as error:  # a damaged pickle fails in any way
        raise _explain(path, error) from error
    while isinstance(saved, Mapping) and (
        nested := [saved[key] for key in _STATE_DICT_KEYS if isinstance(saved.get(key), Mapping)]
    ):
        saved = nested[0]
    items = saved.items() if isinstance(saved, Mapping) else ()
    found = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    if not found:
        raise GgufkitError(
            f"{path} holds no named tensors, at its top or under {', '.join(_STATE_DICT_KEYS)}.",
            "Save the model with `save_pretrained`.",
        )
    for name, tensor in found.items():
        if tensor.layout != torch.strided or (tensor.is_meta and options["map_location"] != "meta"):
            raise GgufkitError(f"{path} stores {name} as a sparse tensor, or without values.", _SAVE_AGAIN)
    return found


def _explain(path: Path, error: Exception) -> GgufkitError:
    if isinstance(error, pickle.UnpicklingError) and (called := re.search(r"GLOBAL (\S+)", str(error))):
        return GgufkitError(
            f"{path} holds code as well as weights: loading it would call {called[1]}, and ggufkit never "
            "runs a checkpoint's code.",
            _SAVE_AGAIN,
        )
    with file_errors("read", path), path.open("rb") as file:
        start = file.read(2)
    unsupported = "Unsupported operand" in str(error) and (
        zipfile.is_zipfile(path) or start in (b"\x80\x04", b"\x80\x05")
    )
    if unsupported or "TorchScript" in str(error):
        return GgufkitError(
            f"{path} is TorchScript or a newer kind of pickle, which torch cannot read without running it.",
            _SAVE_AGAIN,
        )
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return GgufkitError(
            f"{path} is in a form that torch reads only whole, and it does not fit in memory.",
            "Use the model's safetensors files.",
        )
    return GgufkitError(
        f"{path} is cut short, damaged or not a PyTorch checkpoint.", "Download or copy it again."
    )


def _record_start(tensor: torch.Tensor) -> Any:
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def as_tensors(
    path: Path, found: dict[str, torch.Tensor], open_rows: Callable[[torch.Tensor, TensorInfo], Tensor]
) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in found.items():
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        tensors[name] = stored_tensor(
            path, name, shape, _DTYPES.get(dtype, dtype), partial(open_rows, tensor)
        )
    return tensors


def _from_file(path: Path, tensor: torch.Tensor, info: TensorInfo) -> Tensor:
    start, size = _record_start(tensor), tensor.untyped_storage().nbytes()
    if tensor.is_contiguous():
        return file_tensor(info, path, start + tensor.storage_offset() * tensor.element_size())

    def mapped() -> Bytes:
        with file_errors("read", path):
            return np.memmap(path, np.uint8, "r", start, size)

    return _strided(tensor, info, mapped)


def _from_memory(tensor: torch.Tensor, info: TensorInfo) -> Tensor:
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    return _strided(tensor, info, lambda: storage)


def _strided(tensor: torch.Tensor, info: TensorInfo, storage: Callable[[], Bytes]) -> Tensor:
    size = tensor.element_size()
    padding = max(0, 2 - tensor.ndim)  # a vector or a number is one row
    shape = (1,) * padding + tuple(tensor.shape)
    strides = (0,) * padding + tuple(step * size for step in tensor.stride())
    offset = int(tensor.storage_offset()) * size

    def read(start: int, stop: int) -> Bytes:
        view: Any = np.ndarray(shape, f"u{size}", storage(), offset, strides)
        rows = view[np.unravel_index(np.arange(start, stop), shape[:-1])]
        return np.ascontiguousarray(rows).view(np.uint8)

    return Tensor(info.name, info.shape, info.type, read)
