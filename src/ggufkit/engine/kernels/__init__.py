"""The Numba code of the int16 matmul. Its modules all import Numba."""
