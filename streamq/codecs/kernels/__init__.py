"""numba kernels. Call them through `catalog`, which imports numba only to compile."""
