"""llama.cpp's GGUF format for an imatrix: two F32 tensors for each weight, NAME.in_sum2 and NAME.counts.

Ours also has NAME.pca, and the head's entry under other suffixes. llama.cpp's tools pass over those.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufkit.format.metadata import FINGERPRINT_KEY, Metadata, ValueType, string, strings, u32
from ggufkit.format.model import Bytes, Model, Tensor, TensorType, array_tensor
from ggufkit.imatrix.statistics import Entry, Imatrix
from ggufkit.runtime.errors import GgufkitError

_SUFFIXES, _HEAD_SUFFIXES = (".in_sum2", ".counts"), (".head_sum2", ".head_count")
_COMPONENTS, _MOST_COMPONENTS = ".pca", 1024


def to_gguf(imatrix: Imatrix) -> Model:
    metadata = Metadata({"general.type": string("imatrix"), "imatrix.datasets": strings(imatrix.datasets)})
    metadata["imatrix.chunk_count"] = u32(imatrix.chunk_count)
    metadata["imatrix.chunk_size"] = u32(imatrix.chunk_size)
    if imatrix.fingerprint:
        metadata[FINGERPRINT_KEY] = string(imatrix.fingerprint)
    tensors, firsts = {}, dict[bytes, str]()
    listed = [(name, entry, _SUFFIXES) for name, entry in sorted(imatrix.entries.items())]
    listed += [
        (name, entry, _HEAD_SUFFIXES) for name, entry in imatrix.head.items() if name not in imatrix.entries
    ]
    for name, entry, suffixes in listed:
        for suffix, values in zip(
            suffixes, (entry.sums, entry.counts[:, None].astype(np.float64)), strict=True
        ):
            tensors[name + suffix] = array_tensor(name + suffix, values[0] if len(values) == 1 else values)
        if entry.components and firsts.setdefault(entry.sums.tobytes(), name) == name:
            tensors[name + _COMPONENTS] = _components_tensor(name + _COMPONENTS, entry.components)
    return Model(metadata, tensors)


def _components_tensor(name: str, components: Callable[[], np.ndarray]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return components()[start:stop].astype(np.float16).view(np.uint8)

    return Tensor(name, components().shape[::-1], TensorType.F16, read)


def _components_reader(tensor: Tensor, entry: Entry, path: Path) -> Callable[[], np.ndarray]:
    fits = tensor.type is TensorType.F16 and tensor.row_length == entry.sums.size
    if not (fits and 0 < tensor.row_count <= _MOST_COMPONENTS and (np.abs(tensor.values()) <= 1).all()):
        raise GgufkitError(f"{path} is damaged: {tensor.name} does not hold principal components.")
    checksum = zlib.crc32(tensor.values().tobytes())

    def read() -> np.ndarray:
        if zlib.crc32((values := tensor.values()).tobytes()) != checksum:
            raise GgufkitError(f"{path} changed while it was being used.")
        return values

    return read


def _with_components(entries: Mapping[str, Entry], model: Model, path: Path) -> dict[str, Entry]:
    """Matrices with one input have the same sums, and the file holds their components once."""
    found: dict[bytes, Callable[[], np.ndarray]] = {}
    for name, entry in entries.items():
        if tensor := model.tensors.get(name + _COMPONENTS):
            found[entry.sums.tobytes()] = _components_reader(tensor, entry, path)
    return {name: replace(e, components=found.get(e.sums.tobytes())) for name, e in entries.items()}


def from_gguf(model: Model, path: Path, default_chunk_size: int) -> Imatrix:
    # Other tensors, such as .in_sum and .stats, serve only reports. llama-quantize passes over them too.
    if not (entries := _entries(model, _SUFFIXES, path)):
        raise GgufkitError(f"{path} is an importance matrix without entries.")
    metadata = model.metadata
    datasets = metadata.array("imatrix.datasets", ValueType.STRING) if "imatrix.datasets" in metadata else ()
    return Imatrix(
        entries,
        tuple(datasets),
        chunk_count=metadata.scalar("imatrix.chunk_count", int, 0),
        chunk_size=metadata.scalar("imatrix.chunk_size", int, 0) or default_chunk_size,
        fingerprint=metadata.optional(FINGERPRINT_KEY, str),
        head=_entries(model, _HEAD_SUFFIXES, path),
    )


def _entries(model: Model, suffixes: tuple[str, str], path: Path) -> dict[str, Entry]:
    names = dict.fromkeys(name.rpartition(".")[0] for name in model.tensors if name.endswith(suffixes))
    return _with_components({name: _entry(model, name, suffixes, path) for name in names}, model, path)


def _entry(model: Model, name: str, suffixes: tuple[str, str], path: Path) -> Entry:
    sums, counts = (model.tensors.get(name + suffix) for suffix in suffixes)
    if not (
        sums
        and counts
        and sums.type is counts.type is TensorType.F32
        and sums.weight_count
        and sums.row_count == counts.weight_count
    ):
        raise GgufkitError(
            f"{path} is damaged: {name} lacks matching {suffixes[0]} and {suffixes[1]} tensors."
        )
    tokens = counts.values().ravel()
    if not ((tokens >= 0) & (tokens < 2**53)).all():
        raise GgufkitError(f"{path} is damaged: {name} has an impossible count of tokens.")
    with np.errstate(invalid="ignore"):  # the caller refuses NaN by name
        return Entry(sums.values().astype(np.float64), np.rint(tokens).astype(np.int64))
