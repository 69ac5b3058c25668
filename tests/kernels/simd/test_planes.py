"""Bit-sliced arithmetic, against NumPy."""

import operator

import numba
import numpy as np

from fastmc.kernels.simd import planes
from fastmc.kernels.simd.lanes import where
from fastmc.kernels.simd.memory import load, store

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def to_masks(rows):
    return np.packbits(np.array(rows, bool), axis=-1, bitorder="little").view(np.uint64)


def from_masks(masks):
    return np.unpackbits(masks.view(np.uint8), axis=-1, bitorder="little")


def split_bits(integers):
    return [integers >> k & 1 for k in range(5)]


@numba.njit
def evaluate_circuits(a_bits, b_bits, coefficients, out):
    a = planes.from_bits(
        (
            load(a_bits, 0, 8),
            load(a_bits, 8, 8),
            load(a_bits, 16, 8),
            load(a_bits, 24, 8),
            load(a_bits, 32, 8),
        )
    )
    b = planes.from_bits(
        (load(b_bits, 0, 8), load(b_bits, 8, 8), load(b_bits, 16, 8), load(b_bits, 24, 8))
    )
    table_mask = planes.evaluate_table(coefficients, b, 16)
    masks = (a < b, a <= b, a > b, a >= b, a == b, a != b, a < 21, table_mask)
    for row, mask in enumerate(masks + planes.to_bits(a + b) + planes.to_bits(where(a < b, a, 9))):
        store(out, 8 * row, mask)


def test_bit_planes_match_numpy_on_every_operand_pair():
    a, b = np.divmod(np.arange(512), 16)
    tables, out = np.random.default_rng(0).random((16, 512)) < 0.5, np.empty((18, 8), np.uint64)
    coefficients = to_masks(planes.to_coefficients(tables))
    evaluate_circuits(to_masks(split_bits(a)), to_masks(split_bits(b)), coefficients, out)
    masks = [*(compare(a, b) for compare in COMPARISONS), a < 21, tables[b, np.arange(512)]]
    np.testing.assert_array_equal(
        from_masks(out), masks + split_bits(a + b) + split_bits(np.where(a < b, a, 9))
    )
