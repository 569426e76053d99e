"""What every codec does, and what it yields."""

from dataclasses import dataclass

from ggufkit.format.model import Bytes, Floats


@dataclass(frozen=True)
class QuantizedTensor:
    """Rows of a tensor as the file stores them."""

    data: Bytes
    intended: Floats | Bytes  # what the first rows must read back as: their values, or the bytes of a copy


class Codec:
    """Writes one tensor type. Decoding is left to the gguf package, which thereby checks the codec."""

    max_magnitude: float  # the largest that can be stored with either sign
    needs_imatrix = False  # as in llama-quantize, for types that lose far more without one


@dataclass
class FloatCodec(Codec):
    """Its rows need only a cast."""

    max_magnitude: float
