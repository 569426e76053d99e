"""The Numba code, and the constants that it shares with its callers. All but `sweep` import Numba."""

RUN = 8  # the weights of a codebook type whose signs are stored together, and its longest entry
HALF_MAX = 65504.0  # the largest float16
HALF_LEAST = 2.0**-24  # the smallest positive one
