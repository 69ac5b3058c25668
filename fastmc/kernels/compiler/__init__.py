"""The JIT decorators, the compile cache, and the extensions of Numba that kernels rely on."""
