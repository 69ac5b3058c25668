"""Content fingerprints, for cache keys, store keys and provenance."""

import hashlib

import numpy as np


def compute_fingerprint(*parts: object) -> str:
    """Return a 32-digit hexadecimal digest of `parts` that is the same in every process.

    An array is hashed by its dtype, shape and bytes, and any other value by its repr.
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(f"{part!r};".encode())
    return digest.hexdigest()[:32]
