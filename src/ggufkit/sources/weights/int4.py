"""Kimi K2's experts, which were trained as 4-bit integers and are published in no other form."""

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Floats, Tensor, TensorInfo, TensorType
from ggufkit.format.views import computed_tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.sources.config import Config

_GROUP, _IN_A_WORD = 32, 8  # values that share a scale, and that one int32 holds


def is_trained_int4(config: Config, settings: Config, weights: list[Config]) -> bool:
    """Of compressed-tensors' packed models, the others were rounded from a 16-bit one."""
    return (
        any(part.text("model_type", "") == "kimi_k2" for part in (config, config.section("text_config")))
        and settings.text("format", "") == "pack-quantized"
        and not settings.section("transform_config").fields
        and all(
            (w.text("type", "int"), w.count("num_bits", 8), w.real("group_size", 0)) == ("int", 4, _GROUP)
            and w.flag("symmetric", True)
            and not w.fields.get("actorder")
            for w in weights
        )
    )


def unpack_int4(tensors: dict[str, Tensor], label: str) -> dict[str, Tensor]:
    """Each `weight_packed` becomes an F32 `weight`."""
    result = dict(tensors)
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith(".weight_packed")]:
        packed, scales = result.pop(f"{name}_packed"), result.pop(f"{name}_scale", None)
        result.pop(f"{name}_shape", None)
        if not (
            scales
            and scales.type in FLOAT_TYPES
            and packed.type is TensorType.I32
            and len(scales.shape) == 2
            and packed.shape == (scales.row_length * _GROUP // _IN_A_WORD, scales.row_count)
        ):
            raise GgufkitError(
                f"In {label}, {packed.name} is not 4-bit integers with a scale for each {_GROUP}.",
                "Download or copy it again.",
            )
        result[name] = _unpacked(name, packed, scales)
    return result


def _unpacked(name: str, packed: Tensor, scales: Tensor) -> Tensor:
    def rows(start: int, stop: int) -> Floats:
        """A byte has two values, the low nibble first, each stored plus 8."""
        pairs = packed.read(start, stop)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(stop - start, -1, _GROUP)
        values: Floats = (codes - np.float32(8)) * scales.rows(start, stop).values().reshape(
            stop - start, -1, 1
        )
        return values.reshape(stop - start, -1)

    shape = (scales.row_length * _GROUP, scales.row_count)
    return computed_tensor(TensorInfo(name, shape, TensorType.F32), rows)
