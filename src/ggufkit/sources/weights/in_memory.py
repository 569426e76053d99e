"""Torch tensors as a checkpoint's, read where they are: in main memory or on a GPU, with any strides."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ggufkit.format.model import Bytes, Tensor, TensorInfo
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.weights.pickle_file import as_tensors
from ggufkit.sources.weights.state_dict import read_weights

_LABEL = Path("The model in memory")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # numpy has no bfloat16


def read_state_dict(state: Mapping[str, torch.Tensor], reporter: Reporter) -> dict[str, Tensor]:
    for device in {values.device for values in state.values() if values.is_cuda}:
        torch.cuda.synchronize(device)  # our threads do not wait for the caller's stream
    return read_weights([_LABEL], reporter, lambda path, _: as_tensors(path, dict(state), _open_rows))


def _open_rows(values: torch.Tensor, info: TensorInfo) -> Tensor:
    return Tensor(info.name, info.shape, info.type, partial(_read, values.detach(), info))


def _read(values: torch.Tensor, info: TensorInfo, start: int, stop: int) -> Bytes:
    """A copy, so that no reader can change the model."""
    data = np.empty((stop - start, info.row_bytes), np.uint8)
    if data.size:
        _copy_rows(values if values.ndim > 1 else values.reshape(1, -1), start, data)
    return data


def _copy_rows(values: torch.Tensor, start: int, into: Bytes) -> None:
    if values.ndim == 2 or values.is_contiguous():
        rows = values.reshape(-1, values.shape[-1])[start : start + len(into)]
        bits = rows.cpu().view(_INTEGERS[values.element_size()]).numpy()
        into.view(bits.dtype)[:] = bits
        return
    each = values[0].numel() // values.shape[-1]  # flattening it would copy all of it
    for first in range(start - start % each, start + len(into), each):
        part = into[max(0, first - start) : first + each - start]
        _copy_rows(values[first // each], max(0, start - first), part)
