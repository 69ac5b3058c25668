"""Detects the hardware that some tests and benchmarks need."""

from functools import cache

from fastmc.backends import gpu


@cache
def has_gpu():
    """Return whether the CUDA bindings, a driver and at least one GPU are present."""
    try:
        return bool(gpu.get_context(0))
    except OSError, ModuleNotFoundError:
        return False
