"""Describing a model or an importance matrix from its header."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ggufkit.format.header import Header, is_gguf, read_header
from ggufkit.format.metadata import IMATRIX_PREFIX, Value, ValueType, u32
from ggufkit.format.model import Model, bits_per_weight, file_type_name
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.imatrix.coverage import expert_coverage
from ggufkit.imatrix.formats import holds_imatrix, read_as_stored
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.fitting import FitQuestion
from ggufkit.pipeline.inspect_parts import describe_parts
from ggufkit.pipeline.results import FileInfo, KeyInfo, TensorEntry
from ggufkit.pipeline.specs import StrPath
from ggufkit.runtime.errors import GgufkitError, UsageError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.header import read_hub_headers
from ggufkit.sources.location import HubFile, Repository, find


def inspect(file: StrPath, question: FitQuestion | None, reporter: Reporter) -> FileInfo:
    if isinstance(found := find(file, reporter), Repository):
        raise GgufkitError(
            f"{found} is a folder or a checkpoint, not a GGUF file.",
            "`gguf inspect --vram SIZE` and `compare_fit` tell which of its files or presets fit on a GPU. "
            "`gguf convert` makes a file of a checkpoint.",
        )
    path, headers, is_local = read_headers(found)
    model = join_shards(headers) if headers else None
    if model is None or holds_imatrix(model):
        if question:
            raise UsageError(f"{path} is an importance matrix, so --ctx and --vram do not apply.")
        imatrix = read_as_stored(path)
        summary = _imatrix_summary(imatrix, path, "gguf" if headers else "dat")
        if not headers:
            sizes = {name: entry.sums.size for name, entry in imatrix.entries.items()}
            return FileInfo(
                path, summary, {}, {k: TensorEntry((n,), "F32", 4 * n, 0) for k, n in sizes.items()}
            )
    else:
        summary = _model_summary(model, headers) | describe_parts(model, path if is_local else None)
        if question:
            summary["fit"] = question.answer(model, headers[0], summary["other_files"] or [], reporter)
    first = headers[0]
    summary |= {"data_offset": first.data_start, "alignment": first.alignment}
    descriptors = [descriptor for header in headers for descriptor in header.descriptors]
    tensors = {d.name: TensorEntry(d.shape, d.type.name, d.byte_count, d.position) for d in descriptors}
    return FileInfo(path, summary, _keys(first), tensors)


def read_headers(found: Path | HubFile) -> tuple[Path, list[Header], bool]:
    """A legacy importance matrix has none. The flag says whether the file is on this machine."""
    if isinstance(found, HubFile) and not found.is_cached:
        headers = read_hub_headers(found)
        if not holds_imatrix(join_shards(headers)):  # its summary needs its data
            return headers[0].path, headers, False
    path = found.fetch() if isinstance(found, HubFile) else found
    if not is_gguf(path) and path.suffix.lower() != ".gguf":
        return path, [], True
    first = read_header(path)
    # A later shard cannot be opened as a model, but its own header is still worth showing.
    return path, [first] if first.metadata.optional("split.no", int) else read_shards(first), True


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
        totals["tensors"] += 1
        totals["parameters"] += tensor.weight_count
        totals["size"] += tensor.byte_count
    vocabulary = {
        "model": scalar("tokenizer.ggml.model"),
        "pre": scalar("tokenizer.ggml.pre"),
        "tokens": length("tokenizer.ggml.tokens"),
        "merges": length("tokenizer.ggml.merges"),
        "chat_template": "tokenizer.chat_template" in model.metadata,
    }
    provenance = {
        key: scalar(IMATRIX_PREFIX + key) for key in ("file", "dataset", "entries_count", "chunks_count")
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


def _imatrix_summary(imatrix: Imatrix, path: Path, file_format: str) -> dict[str, Any]:
    return {
        "kind": "imatrix",
        "format": file_format,
        "size": path.stat().st_size,
        "entries": len(imatrix.entries),
        "chunks": imatrix.chunk_count,
        "chunk_size": imatrix.chunk_size if file_format == "gguf" else None,
        "datasets": imatrix.datasets,
        "model_fingerprint": imatrix.fingerprint,
        "expert_coverage": (coverage := expert_coverage(imatrix.token_counts)) and asdict(coverage),
    }
