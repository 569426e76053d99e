"""What the plain encoders know of a tensor's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufkit.format.model import Bytes, Floats, Tensor, TensorType
from ggufkit.quantize.codecs.codec import QuantizedTensor
from ggufkit.quantize.codecs.encoding import encode_rows
from ggufkit.quantize.codecs.low_rank import LowRankHessian

# From the first row's index, the stored rows, the type, and how many rows' values are wanted.
Encoder = Callable[[int, Bytes, TensorType, int], QuantizedTensor]


@dataclass(frozen=True)
class Importance:
    columns: Floats  # [expert, column]
    components: Callable[[], np.ndarray] | None = None  # reads those of a lone matrix's inputs

    @property
    def hessian(self) -> LowRankHessian | None:
        return (
            LowRankHessian(self.columns[0], self.components)
            if self.components and len(self.columns) == 1
            else None
        )

    def share_left(self) -> float:
        """Of the loss that rounding by the columns alone has."""
        return hessian.share_left() if (hessian := self.hessian) else 1

    def blended(self, other: Floats) -> "Importance":
        """Half and half with other importances. The components explain none of what those add to a column."""
        own, added = (x / x.sum(axis=1, keepdims=True).clip(min=1e-30) for x in (self.columns, other))
        total, read = np.asarray((own + added) / 2, np.float32), self.components
        shares = np.sqrt(own[0] / np.maximum(own[0], total[0]).clip(min=1e-30))
        return Importance(total, (lambda: read() * shares) if read else None)


Importances = Mapping[str, Importance]  # by tensor name


def encoder_of(source: Tensor, importance: Importance | None) -> Encoder:
    """For rows of one expert at a time. It holds the components, so keep it only for that tensor's turn."""
    return partial(_encode, source, importance, importance.hessian if importance else None)


def _encode(
    source: Tensor,
    importance: Importance | None,
    hessian: LowRankHessian | None,
    start: int,
    stored: Bytes,
    kind: TensorType,
    sample_rows: int,
) -> QuantizedTensor:
    columns = importance.columns[start * source.matrix_count // source.row_count] if importance else None
    return encode_rows(source, stored, kind, hessian or columns, sample_rows)
