"""Extended-range floats, ``mantissa * 2**exponent``, so that a product of ratios cannot overflow.

An exponent is a float with an integer value. Scaling by a power of two is exact, and uses no libm
call. So a scalar, which defers normalization until it is needed, gives the same results as a
vector, which cannot branch and always normalizes.
"""

import numpy as np

from ..compiler.jit import inline
from ..simd.lanes import FloatLanes, Lanes, any_lane, full_like, is_scalar, view, where

# The low bits of the float 2**52 + k are the integer k, so no conversion instruction is needed.
_EXPONENT_BIAS = 2.0**52 + 1023
_TWO_TO_52_BITS = np.uint64(0x4330000000000000)
_ONE_BITS = np.uint64(0x3FF0000000000000)
_SIGN_AND_FRACTION_MASK = np.uint64(0x800FFFFFFFFFFFFF)
# The biased exponents of the mantissas that need no normalization.
_MIN_SAFE_EXPONENT, _SAFE_EXPONENT_COUNT = np.uint64(1023 - 40), np.uint64(80)
_MIN_RELATIVE_EXPONENT = -400.0  # Above it, squared weights are not subnormal, which would be slow.


@inline
def _make_power_of_two(exponent: FloatLanes) -> Lanes:
    return view(view(exponent + _EXPONENT_BIAS, np.uint64) << 52, np.float64)


@inline
def _clamp_exponent(exponent: FloatLanes) -> Lanes:
    return where(exponent > 1000.0, 1000.0, where(exponent < -1000.0, -1000.0, exponent))


@inline
def normalize(mantissa: FloatLanes, exponent: FloatLanes) -> tuple[Lanes, Lanes]:
    """Return an equal (mantissa, exponent), whose mantissa is 0 or has a magnitude in [1, 2)."""
    bits = view(mantissa, np.uint64)
    shift = view((bits << 1 >> 53) | _TWO_TO_52_BITS, np.float64) - _EXPONENT_BIAS
    fraction = view((bits & _SIGN_AND_FRACTION_MASK) | _ONE_BITS, np.float64)
    is_zero = shift == -1023.0
    return where(is_zero, 0.0, fraction), where(is_zero, 0.0, exponent + shift)


@inline
def keep_in_range(mantissa: FloatLanes, exponent: FloatLanes) -> tuple[Lanes, Lanes]:
    """Like `normalize`, but keep a scalar `mantissa` that is within a factor of 2**40 of 1."""
    if is_scalar(mantissa):
        biased_exponent = view(mantissa, np.uint64) << 1 >> 53
        if any_lane(
            (biased_exponent - _MIN_SAFE_EXPONENT < _SAFE_EXPONENT_COUNT) | (mantissa == 0.0)
        ):
            return mantissa, where(mantissa == 0.0, 0.0, exponent)
    return normalize(mantissa, exponent)


@inline
def to_float(mantissa: FloatLanes, exponent: FloatLanes, scaled: bool) -> Lanes:
    """Return ``mantissa * 2**exponent``, or just `mantissa` if not `scaled`.

    The result overflows or underflows only if the exact value is outside the range of float64.
    """
    if not scaled or (is_scalar(exponent) and any_lane(exponent == 0.0)):
        return mantissa
    clamped = _clamp_exponent(exponent)
    return (
        mantissa
        * _make_power_of_two(clamped)
        * _make_power_of_two(_clamp_exponent(exponent - clamped))
    )


@inline
def _compute_scale_factor(relative_exponent: FloatLanes) -> Lanes:
    """Return ``2**min(relative_exponent, 0)``, or 0 if that is negligible."""
    return where(
        relative_exponent < _MIN_RELATIVE_EXPONENT,
        0.0,
        _make_power_of_two(where(relative_exponent < 0.0, relative_exponent, 0.0)),
    )


@inline
def align(
    first: FloatLanes, first_exponent: FloatLanes, second: FloatLanes, second_exponent: FloatLanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return factors for the mantissas `first` and `second`, and their common exponent."""
    if is_scalar(first_exponent) and any_lane(first_exponent == second_exponent):
        return full_like(1.0, first_exponent), full_like(1.0, first_exponent), first_exponent
    use_second = (first == 0.0) | ((second != 0.0) & (second_exponent > first_exponent))
    exponent = where(use_second, second_exponent, first_exponent)
    return (
        _compute_scale_factor(first_exponent - exponent),
        _compute_scale_factor(second_exponent - exponent),
        exponent,
    )
