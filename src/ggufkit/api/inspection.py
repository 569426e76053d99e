"""Describing a model or an importance matrix from its header."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ggufkit.api.opening import StrPath, locate_file
from ggufkit.format.header import Header, is_gguf, read_header
from ggufkit.format.metadata import Value, ValueType, u32
from ggufkit.format.model import Model, bits_per_weight, file_type_name
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.imatrix.coverage import expert_coverage
from ggufkit.imatrix.files import holds_imatrix, read_imatrix
from ggufkit.imatrix.matrix import Imatrix
from ggufkit.imatrix.provenance import PREFIX as PROVENANCE
from ggufkit.runtime.progress import EventCallback, Reporter


@dataclass(frozen=True)
class KeyInfo:
    """An array's `value` is a sequence, and `item_types` gives the type at each level of it."""

    type: str
    item_types: tuple[str, ...]
    value: Any
    offset: int


@dataclass(frozen=True)
class TensorEntry:
    shape: tuple[int, ...]  # row length first
    type: str
    size: int
    offset: int  # of its descriptor, in its own shard


@dataclass(frozen=True)
class FileInfo:
    path: Path
    summary: dict[str, Any]
    metadata: dict[str, KeyInfo]
    tensors: dict[str, TensorEntry]

    def to_json(self, *, arrays: bool = False, tensors: bool = True) -> dict[str, Any]:
        """The document that `gguf-dump --json` prints, with `summary` added."""
        keys = {}
        for index, (name, key) in enumerate(self.metadata.items()):
            keys[name] = {"index": index, "type": key.type, "offset": key.offset}
            if key.item_types:
                keys[name]["array_types"] = key.item_types
            if arrays or not key.item_types:
                keys[name]["value"] = key.value
        listed = {
            name: {"index": index, "shape": tensor.shape, "type": tensor.type, "offset": tensor.offset}
            for index, (name, tensor) in enumerate(self.tensors.items() if tensors else ())
        }
        document = {"filename": str(self.path), "endian": "LITTLE", "summary": self.summary}
        return dict(_jsonable(document | {"metadata": keys, "tensors": listed}))


def inspect_file(file: StrPath, *, on_event: EventCallback | None = None) -> FileInfo:
    """Describe a GGUF model, a split set, or an importance matrix in either format."""
    path = locate_file(file, Reporter(on_event))
    if not is_gguf(path) and path.suffix.lower() != ".gguf":
        matrix = read_imatrix(path)
        tensors = {
            name: TensorEntry((e.sums.size,), "F32", 4 * e.sums.size, 0) for name, e in matrix.entries.items()
        }
        return FileInfo(path, _imatrix_summary(matrix, path, "dat"), {}, tensors)
    first = read_header(path)
    # A later shard cannot be opened as a model, but its own header is still worth showing.
    headers = [first] if first.metadata.optional("split.no", int) else read_shards(first)
    model = join_shards(headers)
    summary = (
        _imatrix_summary(read_imatrix(path), path, "gguf")
        if holds_imatrix(model)
        else _model_summary(model, headers)
    )
    summary |= {"data_offset": first.data_start, "alignment": first.alignment}
    descriptors = [descriptor for header in headers for descriptor in header.descriptors]
    tensors = {
        d.info.name: TensorEntry(d.info.shape, d.info.type.name, d.info.byte_count, d.position)
        for d in descriptors
    }
    return FileInfo(path, summary, _keys(first), tensors)


def _keys(header: Header) -> dict[str, KeyInfo]:
    # gguf-dump lists the three numbers that precede the keys as if they were keys.
    counts = {
        "GGUF.version": _key(u32(header.version), 4),
        "GGUF.tensor_count": _key(Value(ValueType.UINT64, len(header.descriptors)), 8),
        "GGUF.kv_count": _key(Value(ValueType.UINT64, len(header.metadata)), 16),
    }
    return counts | {name: _key(value, header.key_positions[name]) for name, value in header.metadata.items()}


def _key(value: Value, offset: int) -> KeyInfo:
    item_types, inner = [], value
    while inner.item_type is not None:
        item_types.append(inner.item_type.name)
        if inner.item_type is not ValueType.ARRAY or not inner.data:
            break
        inner = inner.data[0]
    data = value.data if value.item_type is ValueType.STRING else value.plain()  # strings stay undecoded
    return KeyInfo(value.type.name, tuple(item_types), data, offset)


def _model_summary(model: Model, headers: Sequence[Header]) -> dict[str, Any]:
    def scalar(key: str) -> Any:  # a mistyped key must not stop the one command that can show it
        value = model.metadata.get(key)
        return value.data if value and value.item_type is None else None

    def length(key: str) -> int | None:
        value = model.metadata.get(key)
        return len(value.data) if value and value.item_type is not None else None

    architecture, file_type = scalar("general.architecture"), scalar("general.file_type")
    by_type: dict[str, dict[str, int]] = {}
    for tensor in model.tensors.values():
        totals = by_type.setdefault(tensor.type.name, {"tensors": 0, "parameters": 0, "size": 0})
        for total, amount in (
            ("tensors", 1),
            ("parameters", tensor.weight_count),
            ("size", tensor.byte_count),
        ):
            totals[total] += amount
    vocabulary = {
        "model": scalar("tokenizer.ggml.model"),
        "pre": scalar("tokenizer.ggml.pre"),
        "tokens": length("tokenizer.ggml.tokens"),
        "merges": length("tokenizer.ggml.merges"),
        "chat_template": "tokenizer.chat_template" in model.metadata,
    }
    provenance = {
        key: scalar(PROVENANCE + key) for key in ("file", "dataset", "entries_count", "chunks_count")
    }
    return {
        "kind": "model",
        "name": scalar("general.name"),
        "architecture": architecture,
        "purpose": model.purpose,
        "layers": scalar(f"{architecture}.block_count"),
        "context_length": scalar(f"{architecture}.context_length"),
        "file_type": file_type_name(file_type) if isinstance(file_type, int) else None,
        "parameters": sum(tensor.weight_count for tensor in model.tensors.values()),
        "size": sum(header.file_size for header in headers),
        "bits_per_weight": bits_per_weight(model.tensors.values()),
        "shards": len(headers),
        "tensor_types": dict(sorted(by_type.items(), key=lambda item: -item[1]["size"])),
        "vocabulary": vocabulary if vocabulary["tokens"] is not None else None,
        "imatrix": provenance if any(provenance.values()) else None,
    }


def _imatrix_summary(matrix: Imatrix, path: Path, file_format: str) -> dict[str, Any]:
    return {
        "kind": "imatrix",
        "format": file_format,
        "size": path.stat().st_size,
        "entries": len(matrix.entries),
        "chunks": matrix.chunk_count,
        "chunk_size": matrix.chunk_size if file_format == "gguf" else None,
        "datasets": matrix.datasets,
        "model_fingerprint": matrix.fingerprint,
        "expert_coverage": (coverage := expert_coverage(matrix.token_counts)) and asdict(coverage),
    }


def _jsonable(value: Any) -> Any:
    """JSON has neither NaN nor bytes that are not text, so both are spelled out."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    if isinstance(value, dict):
        return {_jsonable(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
