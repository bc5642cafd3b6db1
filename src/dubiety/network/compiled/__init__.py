"""Dense networks on Numba kernels."""
