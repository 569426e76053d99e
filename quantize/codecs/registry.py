"""The codec of each tensor type that ggufkit writes."""

import math
from functools import partial

import numpy as np
from gguf import quants

from ggufkit.format.model import Floats
from ggufkit.format.model import TensorType as T
from ggufkit.quantize.codecs import layouts
from ggufkit.quantize.codecs.blocks import BlockCodec
from ggufkit.quantize.codecs.codebook import CodebookCodec, Signs
from ggufkit.quantize.codecs.codec import Codec, FloatCodec
from ggufkit.quantize.codecs.kernels import HALF_MAX
from ggufkit.quantize.codecs.scalar import FLOAT16, POWER_OF_TWO, ScalarCodec, insets, peaks


def _tenths(*pairs: tuple[int, int]) -> Floats:
    return np.array(pairs, np.float32) / np.float32(10)


_levels, _floats = partial(np.arange, dtype=np.float32), partial(np.array, dtype=np.float32)
_IQ4 = _floats(quants.IQ4_NL.kvalues), peaks(-123, (-140, -110, 4), (100, 125, 4))
_FP4 = _floats(sorted(quants.MXFP4.kvalues)), _floats([8.485, 16.97])
# A greedy search chose these for the least error on real matrices, with and without an imatrix. An even grid
# needs nearly twice as many.
_Q4_0_PEAKS = _floats([-8.1, -10, -8.9, -8.5, -7.8, -6.9, -6.1, 7.3])
_Q5_0_PEAKS = _floats([-16.2, -18, -16.7, -15.8, -15.2, -14.8, -14.1, -13.2, -12.6])
_Q3_K_PEAKS = _floats([-3.7, -7.5, -5, -4.6, -4.3, -4, -3.3, 3, 4.5])
_Q4_K_INSETS = _tenths((-3, -2), (6, 0), (-1, 6), (3, 3), (0, -9), (-1, 2), (2, -11), (3, 0), (3, -3), (1, 5))
_Q5_K_INSETS = _tenths(
    (-4, -2), (3, -10), (3, -1), (0, 3), (0, -10), (-8, -11), (-3, 4), (6, -1), (-12, 0), (-12, -9), (0, -3),
    (-9, 0), (3, 4),
)  # fmt: skip
_Q4_1_INSETS = _tenths(
    (0, -1), (3, -3), (-3, 4), (1, -9), (3, 3), (7, 0), (0, 6), (-8, -1), (-10, -9), (3, 0), (0, 3), (-12, 3),
    (6, 6), (-2, 0),
)  # fmt: skip
_Q5_1_INSETS = _tenths(
    (0, -2), (0, -9), (-3, 2), (3, -3), (-9, -10), (-9, -3), (3, 3), (-8, -13), (3, 0), (0, 3), (-12, -9),
    (-12, 3), (-9, 0), (-1, 6), (7, 0), (-1, 0),
)  # fmt: skip
_DELTA = 0.125  # IQ1S_DELTA in ggml
_coarse = partial(CodebookCodec, restores_norms=True)

# Each starts with the weights in a sub-block, the sub-blocks in a block, the scale limit, and the layout.
BLOCK_CODECS: dict[T, BlockCodec] = {
    # Then the levels and the candidates. The first candidate also sets d and dmin, so it asks for a slightly
    # larger step than most sub-blocks take. Longer lists lower the error by one or two percent more, and
    # cost time in proportion.
    T.Q4_1: ScalarCodec(32, 1, FLOAT16, layouts.q4_1, _levels(16), _Q4_1_INSETS),
    T.Q5_1: ScalarCodec(32, 1, FLOAT16, layouts.q5_1, _levels(32), _Q5_1_INSETS),
    T.Q2_K: ScalarCodec(16, 16, 15, layouts.q2_k, _levels(4), insets(0.1, -0.1, 0.7, 3), restores_norms=True),
    T.Q4_K: ScalarCodec(32, 8, 63, layouts.q4_k, _levels(16), _Q4_K_INSETS),
    T.Q5_K: ScalarCodec(32, 8, 63, layouts.q5_k, _levels(32), _Q5_K_INSETS),
    T.Q4_0: ScalarCodec(32, 1, FLOAT16, layouts.q4_0, _levels(-8, 8), _Q4_0_PEAKS),
    T.Q5_0: ScalarCodec(32, 1, FLOAT16, layouts.q5_0, _levels(-16, 16), _Q5_0_PEAKS),
    T.Q8_0: ScalarCodec(32, 1, FLOAT16, layouts.q8_0, _levels(-127, 128), peaks(-127, (-126, -124, 3))),
    T.Q3_K: ScalarCodec(16, 16, 32, layouts.q3_k, _levels(-4, 4), _Q3_K_PEAKS),
    T.Q6_K: ScalarCodec(16, 16, 128, layouts.q6_k, _levels(-32, 32), peaks(-28.6, (-32.5, -27, 8))),
    T.IQ4_NL: ScalarCodec(32, 1, FLOAT16, layouts.q4_0, *_IQ4),
    T.IQ4_XS: ScalarCodec(32, 8, 32, layouts.iq4_xs, *_IQ4),
    T.MXFP4: ScalarCodec(32, 1, POWER_OF_TWO, layouts.mxfp4, *_FP4),
    # Then the codebook and its divisor, the signs, the typical level, and any deltas.
    # A shorter shortlist is for the types that llama-quantize is quickest with.
    T.IQ1_S: _coarse(
        32, 8, 15, layouts.iq1_s, quants.IQ1_S, 1, Signs.NONE, 0.95, ((_DELTA,), (-_DELTA,)), shortlist=3
    ),
    T.IQ1_M: _coarse(
        16, 16, 15, layouts.iq1_m, quants.IQ1_M, 1, Signs.NONE, 0.95, ((_DELTA, -_DELTA),), shortlist=7
    ),
    T.IQ2_XXS: _coarse(32, 8, 31, layouts.iq2_xxs, quants.IQ2_XXS, 8, Signs.EVEN, 3.8),
    T.IQ2_XS: _coarse(16, 16, 31, layouts.iq2_xs, quants.IQ2_XS, 8, Signs.EVEN, 3.8),
    T.IQ2_S: _coarse(16, 16, 31, layouts.iq2_s, quants.IQ2_S, 8, Signs.FREE, 3.8, shortlist=4),
    T.IQ3_XXS: CodebookCodec(32, 8, 31, layouts.iq3_xxs, quants.IQ3_XXS, 4, Signs.EVEN, 8.5),
    T.IQ3_S: CodebookCodec(
        32, 8, 31, layouts.iq3_s, quants.IQ3_S, 1, Signs.FREE, 7.9, needs_imatrix=False, shortlist=4
    ),
}
CODECS: dict[T, Codec] = {
    T.F32: FloatCodec(math.inf),
    T.F16: FloatCodec(HALF_MAX),
    T.BF16: FloatCodec(3.38e38),
    **BLOCK_CODECS,
}
