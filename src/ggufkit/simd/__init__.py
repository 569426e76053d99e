"""What Numba kernels are built from. Its modules all import Numba."""

LANES = 16  # the rows that a kernel takes at once, one in each lane of a vector
