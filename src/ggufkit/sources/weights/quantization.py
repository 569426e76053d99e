"""Weights that are already quantized. FP8 is multiplied by its scales, MXFP4 stays, the rest is refused."""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Floats, Tensor, TensorInfo, TensorType
from ggufkit.format.views import computed_tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.sources.config import Config
from ggufkit.sources.weights.dtypes import Fp8Tensor
from ggufkit.sources.weights.int4 import is_trained_int4, unpack_int4

_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_FP8_METHODS = ("fp8", "fbgemm_fp8")
_UNPACKED_FORMATS = ("float-quantized", "naive-quantized", "dense")
# Older checkpoints of these methods do not mention them in config.json.
_PACKED_ENDINGS = {".qweight": "GPTQ or AWQ", ".absmax": "bitsandbytes", ".SCB": "bitsandbytes"}
_MLX_FIELDS = {"bits", "group_size", "mode"}  # beside settings for single modules
_ORIGINAL = "Use the 16-bit model that it was made from, which its model card usually names as base_model."
_ORIGINAL_BASE = "Name the 16-bit model that it was made from with --base."
BlockSizes = list[tuple[int, int]]  # the rows and columns that one scale may cover

# These quantize activations and the KV cache at run time, and say nothing of the weights.
_RUNTIME_SCALES = re.compile(
    r"[._](input|output|activation)_(scale|scale_ub|zero_point)$|\.(k|v|q|kv|prob)_(scale|zero_point)$"
)
_SCALES = ("scale", "_scale_inv", "_zero_point")
_FP4_VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_MXFP4_BYTES = 16
_HINT = "Use the model's 16-bit checkpoint."


class Quantization:
    """Raises for a method that cannot be undone, before any weight is downloaded."""

    def __init__(self, config: Config, label: str, *, is_base: bool) -> None:
        self._label, self._is_base = label, is_base
        self._is_int4 = False
        self._fp8_blocks = self._read(config)

    def dequantize(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """With FP8 and Kimi's integers as F32. MXFP4 stays as it is, because GGUF can hold it."""
        for name, tensor in tensors.items():
            if tensor.type is TensorType.I32 and name.removesuffix(".weight") + ".scales" in tensors:
                raise self._refusal("MLX")
            for ending, method in _PACKED_ENDINGS.items():
                if name.endswith(ending):
                    raise self._refusal(method)
        if self._is_int4:
            tensors = unpack_int4(tensors, self._label)
        return _with_scales(tensors, self._fp8_blocks, self._label)

    def _read(self, config: Config) -> BlockSizes | None:
        """None unless the config declares FP8."""
        sections = (
            config.section("quantization_config"),
            config.section("text_config").section("quantization_config"),
            config.section("compression_config"),
        )
        settings = next((section for section in sections if section.fields), None)
        if isinstance(config.fields.get("quantization"), dict) and "bits" in config.section("quantization"):
            raise self._refusal("MLX")
        # MLX leaves its second copy of these settings behind when it dequantizes, so the tensors decide.
        if settings is None or {key for key in settings.fields if "." not in key} <= _MLX_FIELDS:
            return None
        method = settings.text("quant_method", "").lower()
        if method == "mxfp4":
            return None
        if method in _FP8_METHODS or (method == "modelopt" and settings.text("quant_algo", "") == "FP8"):
            return _block_sizes([settings.fields.get("weight_block_size")])
        if method == "compressed-tensors":
            groups = settings.section("config_groups")
            weights = [groups.section(name).section("weights") for name in groups.fields]
            if _is_plain_fp8(settings, weights):
                return _block_sizes(group.fields.get("block_structure") for group in weights)
            if is_trained_int4(config, settings, weights):
                self._is_int4 = True
                return None
            method += f" ({settings.text('format', 'not plain FP8')})"
        if method == "bitsandbytes" or (
            not method and any(settings.flag(f"load_in_{bits}bit", False) for bits in (4, 8))
        ):
            leftover = f"\nIf its weights are in fact 16-bit, delete quantization_config in {config.path}."
            raise self._refusal("bitsandbytes", leftover)
        raise self._refusal(_NAMES.get(method, method) or "an unnamed method")

    def _refusal(self, method: str, advice: str = "") -> GgufkitError:
        if method == "MLX":
            advice = "\nIf there is none, `mlx_lm.convert --dequantize` makes one, with the loss that it has."
        return GgufkitError(
            f"{'The base model ' * self._is_base}{self._label} is already quantized, with {method}, "
            "which GGUF cannot hold and which would be rounded twice.",
            (_ORIGINAL_BASE if self._is_base else _ORIGINAL) + advice,
        )


def is_scale(name: str) -> bool:
    """Of an FP8 weight, or of its activations."""
    return name.endswith(("weight_scale", "_scale_inv", "_zero_point")) or bool(_RUNTIME_SCALES.search(name))


def _is_plain_fp8(settings: Config, weights: list[Config]) -> bool:
    """Rotations and sparse storage change what the stored numbers mean."""
    return (
        settings.text("format", "dense") in _UNPACKED_FORMATS
        and settings.section("sparsity_config").text("format", "dense") == "dense"
        and not settings.section("transform_config").fields
        and all((w.text("type", "int"), w.count("num_bits", 8)) == ("float", 8) for w in weights if w.fields)
    )


def _block_sizes(sizes: Iterable[object]) -> BlockSizes:
    pairs = (size for size in sizes if isinstance(size, list) and len(size) == 2)
    valid = (pair for pair in pairs if all(isinstance(n, int | float) and 1 <= n < 2**32 for n in pair))
    return [(int(rows), int(columns)) for rows, columns in valid]


@cache
def _code_values(encoding: str) -> Floats:
    """The number that each of the 256 bytes stands for."""
    codes = np.arange(256)
    if encoding == "F8_E8M0":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
    if encoding == "F8_E5M2":  # the upper byte of a float16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    # Sign, four exponent bits with a bias of 7, three fraction bits. There is no infinity.
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    size = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7.0)
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -size, size)).astype(np.float32)


def _with_scales(tensors: dict[str, Tensor], block_sizes: BlockSizes | None, label: str) -> dict[str, Tensor]:
    """The product is kept as F32, so it is rounded only when written. The scales are left out."""
    fp8 = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Fp8Tensor)}
    if not fp8 and block_sizes is None:
        return tensors
    result = {name: tensor for name, tensor in tensors.items() if not _RUNTIME_SCALES.search(name)}
    weights = {name: tensor for name, tensor in fp8.items() if name in result and not name.endswith(_SCALES)}
    unscaled = []
    for name, weight in weights.items():
        zero_point = result.pop(f"{name}_zero_point", None)
        if zero_point and zero_point.read(0, zero_point.row_count).any():
            raise GgufkitError(f"{label} stores {name} as FP8 with an offset, which is unknown.", _HINT)
        spellings = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale")
        # Despite its name, weight_scale_inv multiplies too.
        scale = next((result.pop(spelling) for spelling in spellings if spelling in result), None)
        if scale is None:
            unscaled.append(name)
        result[name] = _scaled(weight, scale, block_sizes or [], label)
    # A model that was merely cast to FP8 has no scales at all.
    if unscaled and (block_sizes is not None or len(unscaled) < len(weights)):
        raise GgufkitError(f"{label} lacks the scales of these FP8 tensors: {listing(unscaled)}.", _HINT)
    return result


def _scaled(weight: Fp8Tensor, scale: Tensor | None, block_sizes: BlockSizes, label: str) -> Tensor:
    info = TensorInfo(weight.name, weight.shape, TensorType.F32)
    table = _code_values(weight.encoding)
    if scale is None:
        return computed_tensor(info, lambda start, stop: table[weight.read(start, stop)])
    height = weight.row_count // max(1, weight.matrix_count)
    grid = _scale_grid(weight, scale)
    block = grid and _block_size((height, weight.row_length), grid[1:], block_sizes)
    if not grid or not block or scale.type not in (*FLOAT_TYPES, TensorType.I8):
        raise GgufkitError(
            f"In {label}, {scale.name} ({scale.type.name}, {list(scale.shape[::-1])}) does not fit "
            f"{weight.name} ({list(weight.shape[::-1])}) by tensor, by row or by the config's blocks.",
            _HINT,
        )

    def rows(start: int, stop: int) -> Floats:
        matrix, row = np.divmod(np.arange(start, stop), height)
        factors = _scale_values(scale).reshape(grid)[matrix % grid[0], row // block[0]]
        if grid[2] > 1:
            factors = np.repeat(factors, block[1], axis=1)[:, : weight.row_length]
        values: Floats = table[weight.read(start, stop)]
        values *= factors
        return values

    return computed_tensor(info, rows)


def _scale_values(scale: Tensor) -> Floats:
    if scale.type in FLOAT_TYPES:
        return scale.values()
    # A scale in a plain byte is an exponent.
    encoding = scale.encoding if isinstance(scale, Fp8Tensor) else "F8_E8M0"
    return _code_values(encoding)[scale.read(0, scale.row_count)]


def _scale_grid(weight: Tensor, scale: Tensor) -> tuple[int, int, int] | None:
    """How many scales there are along the matrices, the rows and the columns."""
    if scale.weight_count == 1:
        return 1, 1, 1
    stored, scales = weight.shape[::-1], scale.shape[::-1]
    if len(scales) < len(stored) and scales == stored[: len(scales)]:
        scales += (1,) * (len(stored) - len(scales))
    if len(stored) not in (2, 3) or len(scales) != len(stored) or scales[:-2] != stored[:-2]:
        return None
    return weight.matrix_count, scales[-2], scales[-1]


def _block_size(
    matrix: tuple[int, int], grid: tuple[int, ...], block_sizes: BlockSizes
) -> tuple[int, int] | None:
    """The config's block comes first: where the last one is partial, the shapes do not tell its size."""
    for block in block_sizes:
        if all(-(-size // side) == count for size, side, count in zip(matrix, block, grid, strict=True)):
            return block
    if all(count and size % count == 0 for size, count in zip(matrix, grid, strict=True)):
        return matrix[0] // grid[0], matrix[1] // grid[1]
    return None


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """As BF16, which holds each value exactly. A byte has two codes, the low nibble first."""
    if {blocks.type, scales.type} != {TensorType.I8} or blocks.shape != (_MXFP4_BYTES, *scales.shape):
        raise GgufkitError(f"{blocks.name} and {scales.name} are not MXFP4.", "Download or copy them again.")
    count = scales.row_length

    def rows(start: int, stop: int) -> Floats:
        packed = blocks.read(start * count, stop * count)
        codes = np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)
        exponents = scales.read(start, stop).reshape(-1, 1).astype(np.int32) - 127
        values: Floats = np.ldexp(_FP4_VALUES[codes], exponents).reshape(stop - start, -1)
        return values

    shape = (2 * _MXFP4_BYTES * count, *scales.shape[1:])
    return computed_tensor(TensorInfo(blocks.name, shape, TensorType.BF16), rows)
