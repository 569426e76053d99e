"""The palettes' Numba kernels. Importing one imports Numba."""
