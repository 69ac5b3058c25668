"""Binary search of a sorted array, for kernels."""

import numpy as np

from ..compiler.jit import Index, inline


@inline
def find_first_greater(values: np.ndarray, bound: Index) -> int:
    """Return the first index at which the increasing `values` exceed `bound`, or the last index."""
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] <= bound else (low, middle)
    return low
