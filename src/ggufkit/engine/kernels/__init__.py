"""The Numba code of the integer matmuls. Its modules all import Numba."""
