"""What families do to a checkpoint's tensors, as those are read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggufkit.engine.hparams import Hparams
from ggufkit.format.model import BLOCK_SIZES, Bytes, Tensor, TensorType
from ggufkit.format.views import computed
from ggufkit.runtime.errors import GgufkitError

_VALUES, _BLOCK_BYTES = BLOCK_SIZES[TensorType.MXFP4]
_CODE_BYTES = _VALUES // 2
_NAN_SCALE = 0xFF


def permute_qk(tensor: Tensor, hparams: Hparams, inverse: bool = False) -> Tensor:
    """From transformers' NeoX rope, which pairs output i with i + half, to llama.cpp's interleaved one."""
    head = hparams.head_dim
    halves = (head // 2, 2) if inverse else (2, head // 2)

    def read_bias(start: int, stop: int) -> Bytes:
        values = tensor.read(start, stop).reshape(-1, *halves, tensor.row_bytes // tensor.row_length)
        return values.swapaxes(1, 2).reshape(1, -1)

    def read_rows(start: int, stop: int) -> Bytes:
        first, last = start - start % head, stop + -stop % head
        rows = tensor.read(first, last).reshape(-1, *halves, tensor.row_bytes)
        return rows.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

    return replace(tensor, read=read_bias if len(tensor.shape) == 1 else read_rows)


def depthwise_kernels(tensor: Tensor, hparams: Hparams) -> Tensor:
    """A convolution with one kernel for each channel, without its axis of one input."""
    return replace(tensor, shape=(tensor.row_length, tensor.row_count))


def plus_one(tensor: Tensor, hparams: Hparams) -> Tensor:
    """Some families store a norm's scale as its distance from one."""
    return computed(tensor, lambda values: values + 1)


def with_copies(tensor: Tensor, copies: Sequence[Tensor], why_one: str) -> Tensor:
    """A tensor that the checkpoint stores more than once. The copies are compared as it is read."""

    def read(start: int, stop: int) -> Bytes:
        for copy in copies:
            if copy.shape != tensor.shape or not np.array_equal(
                copy.values(start, stop), tensor.values(start, stop), equal_nan=True
            ):
                raise GgufkitError(f"The checkpoint's {copy.name} differs from {tensor.name}.", why_one)
        return tensor.read(start, stop)

    return replace(tensor, read=read)


def with_zeros(tensor: Tensor, zeros: Sequence[Tensor]) -> Tensor:
    """As this tensor is read, others that llama.cpp has no place for are checked to be zero."""

    def read(start: int, stop: int) -> Bytes:
        for other in zeros:
            if other.values(0, other.row_count).any():
                raise GgufkitError(
                    f"The checkpoint's {other.name} is not zero, and llama.cpp has no such tensor."
                )
        return tensor.read(start, stop)

    return replace(tensor, read=read)


def repacked_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Checkpoints' two tensors of bytes as ggml's blocks, each of 32 four-bit codes and an exponent.

    Published, byte i holds codes 2i (low half) and 2i + 1, and the exponents are apart.
    In ggml the exponent comes first, and then byte i holds codes i (low half) and i + 16.
    """
    if {blocks.type, scales.type} != {TensorType.I8} or blocks.shape != (_CODE_BYTES, *scales.shape):
        raise GgufkitError(
            f"{blocks.name} and {scales.name} are not MXFP4: a scale needs {_CODE_BYTES} bytes of codes, "
            f"and their shapes are {list(blocks.shape[::-1])} ({blocks.type.name}) "
            f"and {list(scales.shape[::-1])} ({scales.type.name}).",
            "Use the model as it was published, or its 16-bit checkpoint.",
        )
    row_blocks = scales.row_length

    def read(start: int, stop: int) -> Bytes:
        exponents = scales.read(start, stop).ravel()
        if (exponents == _NAN_SCALE).any():
            raise GgufkitError(f"{scales.name} holds a scale that is NaN.", "Download or copy it again.")
        codes = blocks.read(start * row_blocks, stop * row_blocks)
        early, late = np.hsplit(codes, 2)
        packed = np.empty((len(codes), _BLOCK_BYTES), np.uint8)
        packed[:, 0] = exponents
        packed[:, 1::2] = early & 0x0F | late << 4
        packed[:, 2::2] = early >> 4 | late & 0xF0
        return packed.reshape(stop - start, -1)

    return Tensor(blocks.name, (row_blocks * _VALUES, *scales.shape[1:]), TensorType.MXFP4, read)
