"""A streaming histogram in bounded memory: a hash table whose bins widen when it is full.

A table is a float64 array (ROW_COUNT, 4), with linear probing. A row holds a bin's EDGE, its COUNT,
and the SUM and the sum of SQUARES of ``value - edge``. A value's edge is the value with its lowest
mantissa bits cleared, so bins have a constant relative width, and a wide bin is a union of narrow
ones. The last row holds the number of DROPPED_BITS, which is 0 while each distinct value has its
own bin, and the BIN_COUNT.
"""

import numpy as np

from ..compiler.jit import inline, kernel, subroutine
from ..simd.lanes import view
from ..simd.memory import stack_array

MAX_BINS = 4096
EDGE, COUNT, SUM, SQUARES = range(4)
DROPPED_BITS, BIN_COUNT = range(2)

_SLOT_BITS = 13
_SLOT_COUNT = 1 << _SLOT_BITS
_METADATA_ROW = _SLOT_COUNT
ROW_COUNT = _SLOT_COUNT + 1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIN_DROPPED_BITS = 20  # These are dropped at once, since they hold little but rounding error.
_SCRATCH_ROWS = MAX_BINS + 1


@inline
def _insert(table: np.ndarray, value: float, count: float, total: float, squares: float) -> None:
    """Add `count` samples, whose offsets from `value` sum to `total` and squared to `squares`."""
    dropped_bits = np.uint64(table[_METADATA_ROW, DROPPED_BITS])
    # Adding 0.0 turns -0.0 into 0.0.
    edge = view(view(value, np.uint64) >> dropped_bits << dropped_bits, np.float64) + 0.0
    bits = view(edge, np.uint64)
    slot = np.int64((bits ^ (bits >> 32)) * _HASH_MULTIPLIER >> 64 - _SLOT_BITS)
    while table[slot, EDGE] != edge and table[slot, COUNT]:
        slot = (slot + 1) & (_SLOT_COUNT - 1)
    row, shift = table[np.uint64(slot)], value - edge
    if row[COUNT] == 0.0:
        table[_METADATA_ROW, BIN_COUNT] += 1
    row[EDGE] = edge
    row[COUNT] += count
    row[SUM] += total + count * shift
    row[SQUARES] += squares + shift * (2 * total + count * shift)


@subroutine
def _widen_bins(table: np.ndarray, min_dropped_bits: float) -> None:
    """Rehash `table` with at least `min_dropped_bits`, and more until it has at most MAX_BINS."""
    rows = stack_array(np.float64, _SCRATCH_ROWS, 4)
    while (
        table[_METADATA_ROW, BIN_COUNT] > MAX_BINS
        or table[_METADATA_ROW, DROPPED_BITS] < min_dropped_bits
    ):
        bin_count = 0
        for slot in range(_SLOT_COUNT):
            if table[slot, COUNT]:
                for field in range(4):
                    rows[4 * bin_count + field] = table[slot, field]
                    table[slot, field] = 0.0
                bin_count += 1
        table[_METADATA_ROW, DROPPED_BITS] = max(
            table[_METADATA_ROW, DROPPED_BITS] + 1, _MIN_DROPPED_BITS, min_dropped_bits
        )
        table[_METADATA_ROW, BIN_COUNT] = 0.0
        for start in range(0, 4 * bin_count, 4):
            _insert(
                table, rows[start], rows[start + COUNT], rows[start + SUM], rows[start + SQUARES]
            )


@inline
def add(table: np.ndarray, value: float, count: float) -> None:
    """Add `count` copies of `value` to `table`."""
    _insert(table, value, count, 0.0, 0.0)
    if table[_METADATA_ROW, BIN_COUNT] > MAX_BINS:
        _widen_bins(table, 0.0)


@kernel
def add_all(table: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    """Add ``counts[i]`` copies of each ``values[i]`` to `table`."""
    for index in range(len(values)):
        add(table, values[index], counts[index])


@kernel
def merge_into(table: np.ndarray, part: np.ndarray) -> None:
    """Add the histogram `part` to `table`."""
    _widen_bins(table, part[_METADATA_ROW, DROPPED_BITS])
    for row in part[:_SLOT_COUNT]:
        if row[COUNT]:
            _insert(table, row[EDGE], row[COUNT], row[SUM], row[SQUARES])
            if table[_METADATA_ROW, BIN_COUNT] > MAX_BINS:
                _widen_bins(table, 0.0)


def get_relative_width(table: np.ndarray) -> float:
    """Return the maximum width of a bin relative to its values, or 0 if `table` is exact."""
    dropped_bits = table[_METADATA_ROW, DROPPED_BITS]
    return float(2 ** (dropped_bits - 52)) if dropped_bits else 0.0
