"""The one model type: metadata and ordered tensors whose rows are read on demand."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, PoolingType, quants
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from ggufkit.format.metadata import Metadata
from ggufkit.format.new_types import NEW_FILE_TYPES
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.limits import within_limit

__all__ = ["Model", "Tensor", "TensorInfo", "TensorType"]

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Purpose = Literal["decoder", "encoder-decoder", "embedding", "reranker", "adapter", "projector", "draft"]
PURPOSE_NAMES: dict[Purpose, str] = {
    "decoder": "a text model",
    "encoder-decoder": "an encoder-decoder model",
    "embedding": "an embedding model",
    "reranker": "a reranker",
    "adapter": "an adapter",
    "projector": "a projector",
    "draft": "a draft",
}
DEPENDENT = ("adapter", "projector", "draft")  # these run only with a text model
POOLED = ("embedding", "reranker")  # these give one output for a whole text

# (values, bytes) of one block. The gguf package still has Q8_1's old size, with float32 scales.
BLOCK_SIZES = GGML_QUANT_SIZES | {TensorType.Q8_1: (32, 36)}
FLOAT_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
INTEGER_TYPES = (TensorType.I8, TensorType.I16, TensorType.I32, TensorType.I64)


def _block(tensor_type: TensorType) -> tuple[int, int]:
    """A type that the gguf package lacks carries its own."""
    return vars(tensor_type).get("block") or BLOCK_SIZES[tensor_type]


def block_length(tensor_type: TensorType) -> int:
    return _block(tensor_type)[0]


def file_type_name(number: int) -> str:
    """The preset that a `general.file_type` stands for."""
    names = NEW_FILE_TYPES | {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(number) or f"type {number}"


def decode(data: Bytes, tensor_type: TensorType) -> Floats:
    """Stored rows as float32. All decoding is the gguf package's, so it also checks our encoders."""
    try:
        with np.errstate(all="ignore"):  # callers check for values that are not finite
            return quants.dequantize(data, tensor_type)
    except NotImplementedError as error:
        raise GgufkitError(
            f"The gguf package cannot decode {tensor_type.name} tensors.", "Start from the 16-bit model."
        ) from error


@cache
def can_decode(tensor_type: TensorType) -> bool:
    try:
        decode(np.zeros((1, _block(tensor_type)[1]), np.uint8), tensor_type)
    except GgufkitError:
        return False
    return True


@dataclass(frozen=True)
class TensorInfo:
    """A tensor without its data. The shape is in GGUF order: row length first."""

    name: str
    shape: tuple[int, ...]
    type: TensorType

    @property
    def row_length(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def matrix_count(self) -> int:
        """How many matrices are stacked. The family's roles say whether they are experts."""
        return math.prod(self.shape[2:])

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        values, size = _block(self.type)
        return self.row_length // values * size

    @property
    def byte_count(self) -> int:
        return self.row_bytes * self.row_count

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """To ggml, trailing dimensions of one are no difference."""
        return all(ours == theirs for ours, theirs in zip_longest(self.shape, shape, fillvalue=1))

    def row_ranges(self, weights: int) -> Iterator[tuple[int, int]]:
        """Consecutive (start, stop) of about `weights` weights each, never crossing two matrices."""
        if not self.weight_count:
            return
        matrix_rows = self.row_count // self.matrix_count
        step = max(1, weights // self.row_length)
        step -= step % 16 if step > 16 else 0  # the encoders take 16 rows at once
        for first in range(0, self.row_count, matrix_rows):
            for start in range(first, first + matrix_rows, step):
                yield start, min(start + step, first + matrix_rows)


@dataclass(frozen=True)
class Tensor(TensorInfo):
    """`read(start, stop)` gives those rows as stored: bytes of shape [rows, row_bytes]."""

    read: Callable[[int, int], Bytes] = field(repr=False)
    is_read_whole: bool = field(default=False, kw_only=True)  # its matrices are cached to serve a few rows
    is_remote: bool = field(default=False, kw_only=True)  # a read may wait for a network
    unfolded: "Tensor | None" = field(default=None, kw_only=True)  # a norm before conversion scaled it

    def values(self, start: int = 0, stop: int | None = None) -> Floats:
        return decode(self.read(start, self.row_count if stop is None else stop), self.type)

    def rows(self, first: int, stop: int) -> "Tensor":
        shape = (self.row_length, stop - first)
        return Tensor(self.name, shape, self.type, lambda start, stop: self.read(first + start, first + stop))

    def part(self, index: int) -> "Tensor":
        """One item of the outermost dimension, such as one expert's matrix."""
        rows = self.row_count // self.shape[-1]
        return replace(self.rows(index * rows, (index + 1) * rows), shape=self.shape[:-1])


def file_tensor(info: TensorInfo, path: Path, offset: int) -> Tensor:
    """A tensor stored at `offset`. It is read, not mapped: mapped pages would count as our memory."""

    def read(start: int, stop: int) -> Bytes:
        size = (stop - start) * info.row_bytes
        with file_errors("read", path):
            data = np.fromfile(path, np.uint8, size, offset=offset + start * info.row_bytes)
        if data.size != size:
            raise GgufkitError(f"{path} became shorter while {info.name} was being read.")
        return data.reshape(stop - start, info.row_bytes)

    return Tensor(info.name, info.shape, info.type, read)


def array_tensor(name: str, values: NDArray[np.floating]) -> Tensor:
    """An F32 tensor held in memory."""
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
    return Tensor(name, values.shape[::-1], TensorType.F32, lambda start, stop: rows[start:stop])


def bits_per_weight(tensors: Iterable[TensorInfo]) -> float:
    sizes = [(tensor.byte_count, tensor.weight_count) for tensor in tensors]
    return 8 * sum(size for size, _ in sizes) / max(1, sum(count for _, count in sizes))


@dataclass(frozen=True)
class Model:
    """A GGUF file, a split set or a checkpoint. `files` are those that it was read from.

    Where weights are read from the Hub, their files are not here, and `origin` names their commit instead.
    """

    metadata: Metadata
    tensors: dict[str, Tensor]
    files: tuple[Path, ...] = ()
    origin: str = ""

    @property
    def architecture(self) -> str:
        return self.metadata.scalar("general.architecture", str)

    @property
    def embedding_rows(self) -> int | None:
        embedding = self.tensors.get("token_embd.weight")
        return embedding.row_count if embedding else None

    @property
    def purpose(self) -> Purpose:
        """The kind of model, which decides the programs that can run it."""
        if (kind := self.metadata.get("general.type")) and kind.plain() == "adapter":
            return "adapter"
        prefix = self.metadata["general.architecture"].data if "general.architecture" in self.metadata else ""
        if prefix == "clip":
            return "projector"
        if f"{prefix}.nextn_predict_layers" in self.metadata and self._holds_only_prediction_layers:
            return "draft"
        if f"{prefix}.decoder_start_token_id" in self.metadata or prefix == "t5":
            return "encoder-decoder"
        pooling, causal = (
            self.metadata.get(f"{prefix}.{key}") for key in ("pooling_type", "attention.causal")
        )
        if pooling:
            ranks = pooling.item_type is None and pooling.data == PoolingType.RANK
            return "reranker" if ranks else "embedding"
        if prefix == "t5encoder":  # llama.cpp's converter gives it neither key
            return "embedding"
        if causal and causal.data is False:  # llama.cpp's converter gives a BERT reranker no pooling type
            ranks = f"{prefix}.classifier.output_labels" in self.metadata or "cls.weight" in self.tensors
            return "reranker" if ranks else "embedding"
        return "decoder"

    @property
    def _holds_only_prediction_layers(self) -> bool:
        """llama.cpp, too, knows such a file by what it lacks. Its keys are those of a whole model."""
        return "blk.0.attn_norm.weight" not in self.tensors and any(
            ".nextn." in name for name in self.tensors
        )

    def hparam(self, key: str, default: int = 0, layer: int = 0) -> int:
        """An integer hyperparameter under the architecture's prefix, which may be given for each layer."""
        name = f"{self.architecture}.{key}"
        counts = self.metadata[name].data if name in self.metadata else None
        if isinstance(counts, np.ndarray) and layer < counts.size:
            number = int(counts[layer])
        else:
            number = self.metadata.scalar(name, int, default)
        return within_limit(number, key, f"The key {name}")
