"""Lazy rearrangements of a checkpoint's tensors into what llama.cpp expects."""

from dataclasses import replace

from ggufkit.format.model import Bytes, Tensor
from ggufkit.forward.settings import Settings


def pair_halves(tensor: Tensor, settings: Settings) -> Tensor:
    """transformers rotates output i of a head with output i + half; llama.cpp's Llama rotates neighbours."""
    head = settings.head_length

    def read_bias(start: int, stop: int) -> Bytes:
        values = tensor.read(start, stop).reshape(-1, 2, head // 2, tensor.row_bytes // tensor.row_length)
        return values.swapaxes(1, 2).reshape(1, -1)

    def read_rows(start: int, stop: int) -> Bytes:
        first, last = start - start % head, stop + -stop % head
        rows = tensor.read(first, last).reshape(-1, 2, head // 2, tensor.row_bytes)
        return rows.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]

    return replace(tensor, read=read_bias if len(tensor.shape) == 1 else read_rows)
