"""The logarithm, the exponential and the normal quantile, from basic arithmetic.

They have no branch and call no library, so they vectorize, and give the same bits on any device.
"""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..compiler.internals import BaseContext, IntrinsicDefinition, cgutils
from ..compiler.jit import inline
from ..simd.lanes import view, where

_MANTISSA_MASK = np.uint64(2**52 - 1)
_SQRT_HALF_BITS = np.float64(0.5**0.5).view(np.uint64)
_ONE_BITS = np.float64(1).view(np.uint64)
_TWO_TO_52_BITS = np.float64(2**52).view(np.uint64)
_ROUNDING_OFFSET = 1.5 * 2**52  # Adding it rounds to an integer, which is then in the low bits.

_LOG_2 = 0.6931471805599453
# _LOG_2 as a sum. The high part has so few digits that its product with a small integer is exact.
_LOG_2_HIGH = 0.693145751953125
_LOG_2_LOW = 1.4286068203094173e-06

_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in range(9))
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13))

# A rational fit of quantile / (2u - 1) in sqrt(8 - log(4u(1 - u))), to 6e-10 for any 53-bit u.
_QUANTILE_NUMERATOR = (
    -1.2326643474719563, 3.1430276229607337, -3.385274968132612, 2.010369266048204,
    -0.7069038471375978, 0.14428520981927398, -0.014542313444813467, 0.00018128159386766228,
    6.352924427303166e-05,
)  # fmt: skip
_QUANTILE_DENOMINATOR = (
    1.0, -1.546282886625086, 1.0570731413764067, -0.399349330942559, 0.08513115076207091,
    -0.00875071612883696, 7.139114274671101e-05, 4.607561053473558e-05,
)  # fmt: skip


@intrinsic
def _evaluate_polynomial(
    _: object, x: types.Type, coefficients: types.UniTuple
) -> IntrinsicDefinition:
    """Return ``sum(coefficients[k] * x**k)`` by Estrin's scheme, unrolled so that it vectorizes."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        power = values[0]
        terms = list(cgutils.unpack_tuple(builder, values[1]))
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            combined = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs]
            terms = combined + terms[2 * len(combined) :]
            power = builder.fmul(power, power)
        return terms[0]

    return types.float64(types.float64, coefficients), lower


@inline
def to_unit_interval(word: np.uint64) -> float:
    """Map the top 52 bits of `word` to u in the open interval (0, 1). ``1 - u`` is also exact."""
    # AVX2 cannot convert a 64-bit integer to a float, so the bits become the mantissa of one.
    return view(word >> 12 | _ONE_BITS, np.float64) - (1 - 2.0**-53)


@inline
def log(x: float) -> float:
    """Return the logarithm of a positive, normal float `x`.

    With x = m * 2**e and m near 1, it is e * log(2) + 2 * atanh((m - 1) / (m + 1)).
    """
    bits = view(x, np.uint64) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = view(bits >> 52 | _TWO_TO_52_BITS, np.float64) - (2.0**52 + 1023)
    mantissa = view((bits & _MANTISSA_MASK) + _SQRT_HALF_BITS, np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return exponent * _LOG_2 + ratio * _evaluate_polynomial(ratio * ratio, _ATANH_SERIES)


@inline
def log_complement(p: float) -> float:
    """Return ``log1p(-p)`` for `p` < 1. The last factor corrects for the rounding of ``1 - p``."""
    complement = 1 - p
    return where(complement == 1, -p, log(complement) * (p / (1 - complement)))


@inline
def _make_power_of_two(exponent: float) -> float:
    return view(view(exponent + (_ROUNDING_OFFSET + 1023), np.uint64) << 52, np.float64)


@inline
def exp(x: float) -> float:
    """Return e**x, as a power of two times a Taylor series in the remainder."""
    x = where(x > 710.0, 710.0, where(x < -746.0, -746.0, x))
    exponent = x * (1 / _LOG_2) + _ROUNDING_OFFSET - _ROUNDING_OFFSET
    series = _evaluate_polynomial(x - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW, _EXP_SERIES)
    # 2**exponent is applied as two factors, so that each is a normal float.
    half_exponent = exponent * 0.5 + _ROUNDING_OFFSET - _ROUNDING_OFFSET
    return series * _make_power_of_two(half_exponent) * _make_power_of_two(exponent - half_exponent)


@inline
def normal_quantile(u: float) -> float:
    """Return the standard normal quantile of `u`, a result of `to_unit_interval`."""
    root = math.sqrt(8 - log(4 * u * (1 - u)))
    return (
        (2 * u - 1)
        * _evaluate_polynomial(root, _QUANTILE_NUMERATOR)
        / _evaluate_polynomial(root, _QUANTILE_DENOMINATOR)
    )
