"""Scalar draws from standard distributions, with one lane's generator.

The common distributions use inverse transform sampling on a single random word, so that two
policies with common random numbers stay synchronized.

An `rng` points to three words. Two are the generator's state. The third is an error code, which
identifies a draw that had invalid arguments: raising at once would stop LLVM from vectorizing.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple, Protocol, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ..compiler.constancy import is_constant
from ..compiler.internals import BaseContext, IntrinsicDefinition, cgutils
from ..compiler.jit import JIT_OPTIONS, Index, inline, subroutine
from ..compiler.linking import register_helper
from ..simd.lanes import where
from .elementary import exp, log, log_complement, normal_quantile, to_unit_interval
from .streams import Generator, next_bits
from .ziggurat import standard_normal

_MAX_INTEGER_RANGE = 1 << 48  # The relative bias of an integer draw is up to its range over 2**64.
_MAX_POISSON_MEAN = 1e15
_MAX_COUNT = 2.0**63 - 1024  # The largest float64 that fits in an int64.
_MAX_INVERSION_MEAN = 10  # Up to this mean, Poisson and binomial draws invert the CDF.
_MAX_INVERSION_TERMS = 48  # At that mean, the remaining tail is below the resolution of `random`.
_RECIPROCALS = 1 / np.arange(1, _MAX_INVERSION_TERMS + 1)
_FACTORIALS = np.array([math.factorial(k) for k in range(19)], np.float64)  # Each is exact.

ARGUMENT_REQUIREMENTS = {
    "integers": "low < high, at most 2**48 apart",
    "choice": (
        "a large enough population, and probabilities that are not negative, match it in length "
        "and sum to 1"
    ),
    "uniform": "low <= high",
    "triangular": "left <= mode <= right, and left < right",
    "normal": "a scale that is not negative",
    "lognormal": "a sigma that is not negative",
    "exponential": "a scale that is not negative",
    "gamma": "a shape and a scale that are not negative",
    "beta": "a and b above 0",
    "poisson": "a mean from 0 to 1e15",
    "binomial": "an n that is not negative, and p from 0 to 1",
    "geometric": "p above 0, and at most 1",
    "weibull": "an a that is not negative",
    "pareto": "an a above 0",
}
"""The valid arguments of each method of `rng`. Its error code is its position here, from 1."""
(
    _INTEGERS, _CHOICE, _UNIFORM, _TRIANGULAR, _NORMAL, _LOGNORMAL, _EXPONENTIAL, _GAMMA, _BETA,
    _POISSON, _BINOMIAL, _GEOMETRIC, _WEIBULL, _PARETO,
) = range(1, len(ARGUMENT_REQUIREMENTS) + 1)  # fmt: skip

_INT64 = ir.IntType(64)


class RngState(Protocol):
    """An `rng`. In compiled code it is only the pointer, of the Numba type `RNG`."""

    address: int


class RngType(types.Type):
    """The Numba type of an `rng`: a pointer to its three words."""

    def __init__(self) -> None:
        super().__init__("rng")


RNG = RngType()
register_model(RngType)(
    lambda manager, rng: models.PrimitiveModel(manager, rng, _INT64.as_pointer())
)


@intrinsic
def allocate_rng(_: object, first: types.Integer, second: types.Integer) -> IntrinsicDefinition:
    """Return an `rng` on the caller's stack, with the generator state (`first`, `second`)."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        words = cgutils.alloca_once(builder, _INT64, size=3)
        for index, word in enumerate((*values, _INT64(0))):
            builder.store(word, builder.gep(words, [_INT64(index)]))
        return words

    return RNG(first, second), lower


@intrinsic
def _get_words(_: object, rng: RngType) -> IntrinsicDefinition:
    return types.CPointer(types.uint64)(rng), lambda context, builder, _, values: values[0]


@inline
def get_generator(rng: RngState) -> Generator:
    """Return the current generator state of `rng`."""
    return _get_words(rng)[0], _get_words(rng)[1]


@inline
def get_error_code(rng: RngState) -> np.int64:
    """Return the error code of the last draw from `rng` that had invalid arguments, or 0."""
    return np.int64(_get_words(rng)[2])


@inline
def _next_word(rng: RngState) -> np.uint64:
    """Advance `rng`, and return 64 random bits."""
    words = _get_words(rng)
    (words[0], words[1]), bits = next_bits(get_generator(rng))
    return bits


@inline
def _validate(rng: RngState, is_valid: bool, error_code: int) -> bool:
    """Return `is_valid`. If it is False, store `error_code` in `rng`."""
    _get_words(rng)[2] = where(is_valid, _get_words(rng)[2], np.uint64(error_code))
    return is_valid


def _compiled_draw[Function: Callable[..., object]](function: Function) -> Function:
    """Register `function` as `inline` does, except that Python also calls the compiled code."""

    @wraps(function)
    def call_from_python(*arguments: object) -> object:
        return compiled(*arguments)

    compiled = register_helper(
        function, called_as=call_from_python, forceinline=True, **JIT_OPTIONS
    )
    return cast(Function, call_from_python)


@_compiled_draw
def random(rng: RngState) -> float:
    """Return a uniform draw from the open interval (0, 1)."""
    return to_unit_interval(_next_word(rng))


@inline
def integer_below(rng: RngState, stop: Index) -> np.int64:
    """Return a uniform integer in [0, `stop`).

    It is the high word of the 128-bit product ``bits * stop``, computed from 32-bit halves.
    """
    bits = _next_word(rng)
    size = np.uint64(stop)
    low_mask = np.uint64(2**32 - 1)
    high_low = (bits >> 32) * (size & low_mask) + ((bits & low_mask) * (size & low_mask) >> 32)
    low_high = (bits & low_mask) * (size >> 32) + (high_low & low_mask)
    return np.int64((bits >> 32) * (size >> 32) + (high_low >> 32) + (low_high >> 32))


@_compiled_draw
def integer_between(rng: RngState, low: int, stop: int) -> np.int64:
    """Return a uniform integer in [`low`, `stop`)."""
    size = stop - low
    is_valid = _validate(rng, (size > 0) & (size <= _MAX_INTEGER_RANGE), _INTEGERS)
    return low + integer_below(rng, where(is_valid, size, 1))


@_compiled_draw
def uniform_index(rng: RngState, count: int) -> np.int64:
    """Return a uniform index into a population of `count` items."""
    return integer_below(rng, where(_validate(rng, count > 0, _CHOICE), count, 1))


@_compiled_draw
def weighted_index(rng: RngState, count: int, probabilities: np.ndarray) -> int:
    """Return an index below `count` with these `probabilities`, by a linear scan of the CDF."""
    u = random(rng)
    is_valid = len(probabilities) == count
    cumulative = 0.0
    selected = last_positive = 0
    for index in range(len(probabilities)):
        probability = probabilities[index]
        cumulative += probability
        is_valid &= probability >= 0
        selected += cumulative <= u
        last_positive = where(probability > 0, index, last_positive)
    # The CDF may round to less than `u`, so the index is clipped.
    return where(
        _validate(rng, is_valid & (abs(cumulative - 1) < 1e-6), _CHOICE),
        min(selected, last_positive),
        0,
    )


@_compiled_draw
def uniform(rng: RngState, low: float, high: float) -> float:
    """Return a uniform draw between `low` and `high`."""
    _validate(rng, low <= high, _UNIFORM)
    return low + (high - low) * random(rng)


@_compiled_draw
def triangular(rng: RngState, left: float, mode: float, right: float) -> float:
    """Return a draw from the triangular distribution on [`left`, `right`] with this `mode`."""
    _validate(rng, (left <= mode) & (mode <= right) & (left < right), _TRIANGULAR)
    u, width = random(rng), right - left
    is_below_mode = u * width <= mode - left
    distance = math.sqrt(width * where(is_below_mode, u * (mode - left), (1 - u) * (right - mode)))
    return where(is_below_mode, left + distance, right - distance)


@_compiled_draw
def normal(rng: RngState, loc: float, scale: float) -> float:
    """Return a normal draw with mean `loc` and standard deviation `scale`."""
    _validate(rng, scale >= 0, _NORMAL)
    return loc + scale * normal_quantile(random(rng))


@_compiled_draw
def lognormal(rng: RngState, mean: float, sigma: float) -> float:
    """Return a draw whose logarithm is normal with this `mean` and standard deviation `sigma`."""
    _validate(rng, sigma >= 0, _LOGNORMAL)
    return exp(mean + sigma * normal_quantile(random(rng)))


@_compiled_draw
def exponential(rng: RngState, scale: float) -> float:
    """Return an exponential draw with mean `scale`."""
    _validate(rng, scale >= 0, _EXPONENTIAL)
    return -scale * log(1 - random(rng))


@_compiled_draw
def weibull(rng: RngState, a: float) -> float:
    """Return a Weibull draw with shape `a` and scale 1."""
    _validate(rng, a >= 0, _WEIBULL)
    return where(a > 0, exp(log(exponential(rng, 1.0)) / a), 0.0)


@_compiled_draw
def pareto(rng: RngState, a: float) -> float:
    """Return a Pareto II (Lomax) draw with shape `a`, whose support begins at 0."""
    _validate(rng, a > 0, _PARETO)
    return exp(exponential(rng, 1.0) / a) - 1


@_compiled_draw
def geometric(rng: RngState, p: float) -> np.int64:
    """Return the number of trials up to and including the first success, of probability `p`."""
    is_degenerate = ~_validate(rng, (p > 0) & (p <= 1), _GEOMETRIC) | (p == 1)
    failures = where(is_degenerate, 0.0, log(1 - random(rng)) / log_complement(p))
    return np.int64(where(failures < _MAX_COUNT, failures, _MAX_COUNT)) + 1


@subroutine
def _sample_standard_gamma(rng: RngState, shape: float) -> float:
    """Return a gamma draw for `shape` >= 1, by Marsaglia and Tsang (2000), in their notation."""
    words, d = _get_words(rng), shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        (words[0], words[1]), x = standard_normal(get_generator(rng))
        u = random(rng)
        cube_root = 1 + c * x
        v = cube_root * cube_root * cube_root
        if cube_root > 0 and (
            u < 1 - 0.0331 * (x * x) * (x * x) or log(u) < x * x / 2 + d * (1 - v + log(v))
        ):
            return d * v


@inline
def _sample_gamma_factors(rng: RngState, shape: float) -> tuple[float, float]:
    """Return a gamma draw as (x, y), for ``x * exp(y)``, which may underflow if `shape` < 1."""
    if shape >= 1:
        return _sample_standard_gamma(rng, shape), 0.0
    return _sample_standard_gamma(rng, shape + 1), log(random(rng)) / shape


@_compiled_draw
def gamma(rng: RngState, shape: float, scale: float) -> float:
    """Return a gamma draw with this `shape` and `scale`."""
    if not _validate(rng, 0 <= shape < math.inf and scale >= 0, _GAMMA):
        return 0.0
    factor, exponent = _sample_gamma_factors(rng, shape)
    return scale * factor * (exp(exponent) if exponent else 1.0)


@_compiled_draw
def beta(rng: RngState, a: float, b: float) -> float:
    """Return a beta draw, X / (X + Y) for gamma draws X and Y with the shapes `a` and `b`."""
    if not _validate(rng, 0 < a < math.inf and 0 < b < math.inf, _BETA):
        return 0.0
    x, x_exponent = _sample_gamma_factors(rng, a)
    y, y_exponent = _sample_gamma_factors(rng, b)
    return x / (x + y * exp(y_exponent - x_exponent))


class _CdfScan(NamedTuple):
    """The state of a linear scan for the quantile u of a discrete distribution."""

    quantile: int  # The number of CDF values so far that are below u.
    k: int  # The last value scanned.
    pmf: float  # P(X = k)
    cdf: float  # P(X <= k)


@inline
def _advance_scan(scan: _CdfScan, u: float, rate: float, slope: float) -> _CdfScan:
    """Advance `scan` by eight terms, without a branch. See `_invert_cdf` for the parameters."""
    quantile, k, pmf, cdf = scan
    for offset in range(8):
        quantile += u > cdf
        pmf *= (rate - (k + offset) * slope) * _RECIPROCALS[k + offset]
        cdf = where(cdf + pmf > cdf, cdf + pmf, math.inf)  # Rounding could keep it below u.
    return _CdfScan(quantile, k + 8, pmf, cdf)


@intrinsic
def _bisect_cdf(
    _: object, u: types.Type, pmf: types.Type, rate: types.Type, slope: types.Type
) -> IntrinsicDefinition:
    """Return the same quantile as a complete `_advance_scan`, by a branchless binary search."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        u, pmf, rate, slope = values
        double, infinity, cdf_values = pmf.type, pmf.type(math.inf), [pmf]
        for k, reciprocal in enumerate(_RECIPROCALS[:-1].tolist()):
            factor = builder.fsub(rate, builder.fmul(double(k), slope))
            pmf = builder.fmul(pmf, builder.fmul(factor, double(reciprocal)))
            cdf = builder.fadd(cdf_values[-1], pmf)
            cdf_values.append(
                builder.select(builder.fcmp_ordered(">", cdf, cdf_values[-1]), cdf, infinity)
            )

        def select_cdf(index: int, decisions: list[tuple[int, ir.Value]]) -> ir.Value:
            if index >= len(cdf_values) or not decisions:
                return cdf_values[index] if index < len(cdf_values) else infinity
            (stride, is_above), *rest = decisions
            return builder.select(
                is_above, select_cdf(index + stride, rest), select_cdf(index, rest)
            )

        quantile, decisions = _INT64(0), list[tuple[int, ir.Value]]()
        for stride in (1 << bit for bit in reversed(range(_MAX_INVERSION_TERMS.bit_length()))):
            is_above = builder.fcmp_ordered(">", u, select_cdf(stride - 1, decisions))
            quantile = builder.or_(quantile, builder.select(is_above, _INT64(stride), _INT64(0)))
            decisions.append((stride, is_above))
        return quantile

    return types.int64(*[types.float64] * 4), lower


@inline
def _invert_cdf(u: float, zero_probability: float, rate: float, slope: float) -> int:
    """Return the quantile `u` of the distribution on 0, 1, 2, ... that has

    P(0) = zero_probability,    P(k + 1) = P(k) * (rate - k * slope) / (k + 1).
    """
    if is_constant(zero_probability):  # The CDF folds to constants, and the draw vectorizes.
        return _bisect_cdf(u, zero_probability, rate, slope)
    scan = _advance_scan(_CdfScan(0, 0, zero_probability, zero_probability), u, rate, slope)
    while u > scan.cdf and scan.k < _MAX_INVERSION_TERMS:
        scan = _advance_scan(scan, u, rate, slope)
    return scan.quantile


@_compiled_draw
def poisson(rng: RngState, lam: float) -> int:
    """Return a Poisson draw with mean `lam`."""
    if not _validate(rng, 0 <= lam <= _MAX_POISSON_MEAN, _POISSON):
        return 0
    if lam > _MAX_INVERSION_MEAN:
        return _sample_large_poisson(rng, lam)
    return _invert_cdf(random(rng), exp(-lam), lam, 0.0)


@subroutine
def _sample_large_poisson(rng: RngState, mean: float) -> int:
    """Return a Poisson draw by Hörmann's transformed rejection (1993), in his notation.

    Numba's implementation allocates a list, which a GPU cannot do.
    """
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = 0.02483 * b - 0.059
    v_r = 0.9277 - 3.6224 / (b - 2)
    while True:
        u, v = random(rng) - 0.5, random(rng)
        u_s = 0.5 - abs(u)
        k = math.floor((2 * a / u_s + b) * u + mean + 0.43)
        if u_s >= 0.07 and v <= v_r:
            return k
        if k >= 0 and (u_s >= 0.013 or v <= u_s):
            scaled_v = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (u_s * u_s) + b)
            if log(scaled_v) <= _compute_poisson_log_pmf(k, mean):
                return k


@inline
def _compute_poisson_log_pmf(count: int, mean: float) -> float:
    """Return log P(`count`), by Stirling's series, arranged to avoid canceling large terms."""
    if count < len(_FACTORIALS):
        return count * log(mean) - mean - log(_FACTORIALS[count])
    k, excess = float(count), count - mean
    series = (1 / 12 - (1 / 360 - 1 / (1260 * k * k)) / (k * k)) / k
    return excess + k * log_complement(excess / k) - log(2 * math.pi * k) / 2 - series


@_compiled_draw
def binomial(rng: RngState, trials: int, probability: float) -> int:
    """Return the number of successes in `trials` trials, each of this `probability`."""
    if not _validate(rng, trials >= 0 and 0 <= probability <= 1, _BINOMIAL):
        return 0
    successes = 0
    # The median of `trials` uniform draws has a beta distribution, and decides half of the trials.
    while trials * min(probability, 1 - probability) > _MAX_INVERSION_MEAN:
        rank = trials // 2 + 1
        median = beta(rng, float(rank), float(trials + 1 - rank))
        if median < probability:
            successes += rank
            trials -= rank
            probability = (probability - median) / (1 - median)
        else:
            trials = rank - 1
            probability /= median
    return successes + _sample_small_binomial(rng, trials, probability)


@inline
def _sample_small_binomial(rng: RngState, trials: int, probability: float) -> int:
    """Return a binomial draw, by inverting the CDF of the rarer of successes and failures."""
    u, counts_failures = random(rng), probability > 0.5
    rare_probability = where(counts_failures, 1 - probability, probability)
    odds = rare_probability / (1 - rare_probability)
    zero_probability = exp(trials * log_complement(rare_probability))
    count = _invert_cdf(where(counts_failures, 1 - u, u), zero_probability, trials * odds, odds)
    return where(counts_failures, trials - count, count)
