"""Vector operations, against NumPy."""

import operator

import numba
import numpy as np
import pytest
from hypothesis import given, strategies

from fastmc.kernels.simd.lanes import any_lane, count_bits, sum_lanes, view, where
from fastmc.kernels.simd.memory import load, store

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


@pytest.mark.parametrize(
    ("dtype", "operation"),
    [(np.uint32, op) for op in ARITHMETIC + BITWISE + COMPARISONS[:1]]
    + [(np.float64, op) for op in [*ARITHMETIC, operator.truediv, *COMPARISONS]]
    + [(np.int32, operator.lt)],
)
def test_operators_are_elementwise(dtype, operation):
    is_comparison = operation in COMPARISONS

    @numba.njit
    def apply_operation(a, b, out):
        left = load(a, 0, 16)
        for row, result in enumerate((operation(left, load(b, 0, 16)), operation(left, 3))):
            store(out, 16 * row, where(result, left, 7) if is_comparison else result)

    generator, out = np.random.default_rng(0), np.empty((2, 16), dtype)
    a = generator.integers(-(2**31), 2**31, 16).astype(dtype)
    b = generator.integers(1, 32, 16).astype(dtype)
    a[:3] = b[0], 3, 2
    apply_operation(a, b, out)
    expected = np.array([operation(a, b), operation(a, dtype(3))])
    np.testing.assert_array_equal(out, np.where(expected, a, 7) if is_comparison else expected)


@numba.njit
def apply_reductions_and_view(words, halves):
    lanes = load(words, 0, 8)
    store(halves, 0, view(lanes, np.uint32))
    return sum_lanes(count_bits(lanes)), any_lane(lanes == 0)


@given(strategies.lists(strategies.integers(0, 2**64 - 1), min_size=8, max_size=8))
def test_reductions_and_view_match_python(integers):
    words, halves = np.array(integers, np.uint64), np.empty(16, np.uint32)
    expected = sum(integer.bit_count() for integer in integers), 0 in integers
    assert apply_reductions_and_view(words, halves) == expected
    np.testing.assert_array_equal(halves, words.view(np.uint32))
