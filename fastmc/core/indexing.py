"""Maps sparse integer keys to dense indices."""

import numpy as np
lazy import pandas as pd

_MIN_LOOKUP_TABLE_SIZE = 1 << 16  # Up to this size, a lookup table always beats hashing.


def factorize_keys(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(indices, distinct_keys)`, sorted so that ``distinct_keys[indices] == keys``.

    `keys` holds integers in ``range(key_count)``.
    """
    if key_count > 4 * len(keys) + _MIN_LOOKUP_TABLE_SIZE:
        return pd.factorize(keys, sort=True)
    is_present = np.zeros(key_count, bool)
    is_present[keys] = True
    indices = keys if is_present.all() else (np.cumsum(is_present, dtype=np.int32) - 1).take(keys)
    return indices, np.flatnonzero(is_present)
