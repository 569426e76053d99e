"""The bytes of each type's block, as ggml-common.h declares them. Every array has one row for each block."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Bytes

Parts = list[NDArray[Any]]  # a block's packed fields, in order


class ScalarFields(NamedTuple):
    codes: Bytes
    d: Bytes  # the two bytes of a float16, or an exponent
    dmin: Bytes
    scales: Bytes  # two's complement where they are signed
    mins: Bytes


def side_by_side(parts: Parts) -> Bytes:
    """Each part of a block is copied as one item, where `np.concatenate` would loop over its few bytes."""
    items = [np.ascontiguousarray(part).view(f"V{part[0].nbytes}")[:, 0] for part in parts]
    blocks = np.empty(len(items[0]), [(str(index), item.dtype) for index, item in enumerate(items)])
    for index, item in enumerate(items):
        blocks[str(index)] = item
    return blocks.view(np.uint8)


def _bits(values: Bytes, first: int, count: int, run: int) -> Bytes:
    """Pack `count` bits of each value, from bit `first` up.

    All of ggml's scalar types work this way: `run` consecutive values take the lowest bits of `run`
    bytes, the next `run` values the bits above, and so on until those bytes are full.
    """
    from ggufkit.quantize.codecs.kernels.bits import gather_bits, merge_runs  # imports Numba

    if count == run == 1:
        gathered = np.empty(values.size // 8, np.uint8)
        gather_bits(np.ascontiguousarray(values).view(np.uint64).reshape(-1), first, gathered)
        return gathered.reshape(len(values), -1)
    word = np.dtype(f"u{min(run, 8)}")
    words, mask = np.ascontiguousarray(values).view(word).reshape(-1), 0x0101010101010101 * (2**count - 1)
    merged = np.empty(len(words) * count // 8, word)
    merge_runs(words, 8 // count, run // word.itemsize, first, np.uint64(mask), merged)
    return merged.view(np.uint8).reshape(len(values), -1)


def _six_bit_pairs(f: ScalarFields) -> Parts:
    """Eight scales and eight mins in 12 bytes. The last four of each keep their top bits in the first."""
    (scales, last_scales), (mins, last_mins) = (
        each.view(np.uint32).T[:, :, None] for each in (f.scales, f.mins)
    )
    return [
        scales | (last_scales & 0x30303030) << 2,
        mins | (last_mins & 0x30303030) << 2,
        last_scales & 0x0F0F0F0F | (last_mins & 0x0F0F0F0F) << 4,
    ]


def _negated(half: Bytes) -> NDArray[np.uint16]:
    return half.view(np.uint16) ^ np.uint16(0x8000)


def q4_0(f: ScalarFields) -> Parts:  # 18 bytes: d | 32 × 4 bits. IQ4_NL has the same.
    return [f.d, _bits(f.codes, 0, 4, 16)]


def q4_1(f: ScalarFields) -> Parts:  # 20 bytes: d | m, the value of code 0 | 32 × 4 bits
    return [f.d, _negated(f.dmin), _bits(f.codes, 0, 4, 16)]


def q5_0(f: ScalarFields) -> Parts:  # 22 bytes: d | 32 high bits | 32 × low 4 bits
    return [f.d, _bits(f.codes, 4, 1, 1), _bits(f.codes, 0, 4, 16)]


def q5_1(f: ScalarFields) -> Parts:  # 24 bytes: d | m | 32 high bits | 32 × low 4 bits
    return [f.d, _negated(f.dmin), _bits(f.codes, 4, 1, 1), _bits(f.codes, 0, 4, 16)]


def q8_0(f: ScalarFields) -> Parts:  # 34 bytes: d | 32 × int8
    return [f.d, f.codes - np.uint8(127)]


def mxfp4(f: ScalarFields) -> Parts:  # 17 bytes: exponent | 32 × (3-bit magnitude, sign)
    return [f.d, _bits(np.where(f.codes < 7, 15 - f.codes, f.codes.clip(8) - 8), 0, 4, 16)]


def q2_k(f: ScalarFields) -> Parts:  # 84 bytes: 16 × (4-bit scale, 4-bit min) | 256 × 2 bits | d | dmin
    return [f.scales | (f.mins << 4), _bits(f.codes, 0, 2, 32), f.d, f.dmin]


def q3_k(f: ScalarFields) -> Parts:  # 110 bytes: 256 high bits | 256 × low 2 bits | 16 × 6-bit scale | d
    scales = f.scales + np.uint8(32)  # all their low 4 bits, then all their high 2
    packed_scales = _bits(scales, 0, 4, 8), _bits(scales, 4, 2, 4)
    return [_bits(f.codes, 2, 1, 32), _bits(f.codes, 0, 2, 32), *packed_scales, f.d]


def q4_k(f: ScalarFields) -> Parts:  # 144 bytes: d | dmin | 8 × (6-bit scale, 6-bit min) | 256 × 4 bits
    return [f.d, f.dmin, *_six_bit_pairs(f), _bits(f.codes, 0, 4, 32)]


def q5_k(f: ScalarFields) -> Parts:  # 176 bytes: as Q4_K, with 256 high bits before the low 4
    return [f.d, f.dmin, *_six_bit_pairs(f), _bits(f.codes, 4, 1, 32), _bits(f.codes, 0, 4, 32)]


def q6_k(f: ScalarFields) -> Parts:  # 210 bytes: 256 × low 4 bits | 256 × high 2 bits | 16 × int8 scale | d
    return [_bits(f.codes, 0, 4, 64), _bits(f.codes, 4, 2, 32), f.scales, f.d]


def iq4_xs(f: ScalarFields) -> Parts:  # 136 bytes: d | 8 × 6-bit scale | 256 × 4 bits
    scales = f.scales + np.uint8(32)  # all their high 2 bits, then all their low 4
    return [f.d, _bits(scales, 4, 2, 1), _bits(scales, 0, 4, 1), _bits(f.codes, 0, 4, 16)]


class CodebookFields(NamedTuple):
    codes: NDArray[np.uint16]
    d: NDArray[np.uint16]  # the bits of a float16
    scales: Bytes  # n stands for 2n + 1
    signs: Bytes  # a bit for each weight, set where it is negative
    delta_signs: NDArray[np.uint16]  # for each entry, whether its delta is negative

    @property
    def low_bytes(self) -> Bytes:
        return self.codes.astype(np.uint8)


def _joined(values: np.ndarray, bits: int, count: int, dtype: type = np.uint8) -> np.ndarray:
    """Put each `count` neighbours in one number, the first lowest."""
    joined: np.ndarray = values[:, ::count].astype(dtype)
    for place in range(1, count):
        joined |= values[:, place::count].astype(dtype) << (place * bits)
    return joined


def _signs_and_scale(f: CodebookFields) -> np.ndarray:
    """32 bits for each 32 weights: 4 × 7 signs, then the 4-bit scale."""
    return np.asarray(_joined(f.signs & 127, 7, 4, np.uint32) | f.scales.astype(np.uint32) << 28)


def iq1_s(f: CodebookFields) -> Parts:
    # 50 bytes: d | 32 low bytes of codes | 8 × (4 × high 3 bits, 3-bit scale, sign of delta)
    high = _joined(f.codes >> 8, 3, 4, np.uint16)
    return [f.d, f.low_bytes, high | f.scales.astype(np.uint16) << 12 | f.delta_signs[:, ::4] << 15]


def iq1_m(f: CodebookFields) -> Parts:
    # 56 bytes: 32 low bytes of codes | 32 × (high 3 bits, sign of delta) | 4 × (4 × 3-bit scale, 4 bits of d)
    scales = _joined(f.scales, 3, 4, np.uint16) | f.d >> np.array([0, 4, 8, 12], np.uint16) << 12
    return [f.low_bytes, _joined(f.codes >> 8 | f.delta_signs << 3, 4, 2), scales]


def iq2_xxs(f: CodebookFields) -> Parts:  # 66 bytes: d | 8 × (4 codes, their signs and scale)
    return [f.d, np.stack([f.low_bytes.view(np.uint32), _signs_and_scale(f)], axis=2).reshape(len(f.d), -1)]


def iq2_xs(f: CodebookFields) -> Parts:  # 74 bytes: d | 32 × (9-bit code, 7 signs) | 16 × 4-bit scale
    return [f.d, f.codes | f.signs.astype(np.uint16) << 9, _joined(f.scales, 4, 2)]


def iq2_s(f: CodebookFields) -> Parts:
    # 82 bytes: d | 32 low bytes of codes | 256 signs | 32 × high 2 bits | 16 × 4-bit scale
    return [f.d, f.low_bytes, f.signs, _joined(f.codes >> 8, 2, 4), _joined(f.scales, 4, 2)]


def iq3_xxs(f: CodebookFields) -> Parts:  # 98 bytes: d | 64 codes | 8 × (signs and scale)
    return [f.d, f.low_bytes, _signs_and_scale(f)]


def iq3_s(f: CodebookFields) -> Parts:
    # 110 bytes: d | 64 low bytes of codes | 64 high bits | 256 signs | 8 × 4-bit scale
    return [f.d, f.low_bytes, _joined(f.codes >> 8, 1, 8), f.signs, _joined(f.scales, 4, 2)]
