"""Vector gathers, against NumPy."""

import numba
import numpy as np
import pytest

from fastmc.kernels.program import CPU_WIDTH, GPU_WIDTH
from fastmc.kernels.simd.memory import gather, gather_fields, store


@pytest.mark.parametrize("width", [CPU_WIDTH, GPU_WIDTH], ids=["wide", "narrow"])
def test_gathers_match_array_indexing(width):
    @numba.njit
    def apply_gathers(table, offsets, out):
        store(out, 0, gather(table, offsets, 1, width.group_lanes))
        for field, lanes in enumerate(gather_fields(table, offsets, 1, width, np.uint32)):
            store(out, (field + 1) * width.group_lanes, lanes)

    table = np.arange(400, dtype=np.uint32) ** 2
    offsets = 4 * np.random.default_rng(0).integers(0, 99, width.group_lanes + 1, np.uint32)
    apply_gathers(table, offsets, out := np.empty((5, width.group_lanes), np.uint32))
    np.testing.assert_array_equal(out, [table[offsets[1:] + k] for k in (0, 0, 1, 2, 3)])
