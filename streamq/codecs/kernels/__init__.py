"""numba kernels. Import these late: planning must not pay for numba."""
