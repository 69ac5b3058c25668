"""The standard error of a weighted mean of independent terms, which every estimate is.

Let S be the terms' sum of squares about the mean, and L their largest deviation from it. If an MDP
gives the exact variance, it replaces a sample variance that is clearly smaller. Otherwise S is
replaced by

    max(S * (t / z)**2,  S + max(3, 9 * (shape / (1 - shape))**4) * L**2),

where t and z are the 97.5% quantiles of Student's distribution and the normal, and `shape` is the
extreme value index of the terms: the kth largest is about k**-shape times the largest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from ..kernels.stats import extremes
from ..kernels.stats.moments import CONTRIBUTORS, FIELD_COUNT, SCALE, VISITS, WW, W, summarize
from .reasons import (
    CONSTANT_RETURNS,
    DEGENERATE_WEIGHTS,
    HEAVY_TAIL,
    INFINITE_VARIANCE,
    LOW_ESS,
    MISSED_RARE_EPISODES,
    RATIOS_BELOW_ONE,
    TOO_FEW_EPISODES,
)

type Diagnostics = dict[str, np.ndarray | np.bool_ | bool]
"""Maps each reason for an infinite standard error to whether it applies to each mean."""

Z_95 = 1.959963984540054
"""The half-width of a 95% normal interval, in standard errors."""

RULE_OF_THREE_FACTOR = 3**0.5
"""An event that a sample omits may have an expected count of 3 in it. Three equal terms add this
multiple of one term to the standard error, in quadrature."""

# With an exact variance. Both are ratios of the exact standard error to the sample's.
_MIN_EXACT_STDERR_RATIO = 1.2  # Above this, the exact one is reported.
_MAX_OFF_POLICY_STDERR_RATIO = 30.0  # Above this, no normal interval is valid off-policy.

# Without one. docs/benchmarks.md has the miss rates and interval widths that these constants give.
# Unobserved terms beyond L add shape / (1 - shape) times L, and the heavier the tail, the more L
# underestimates their size.
_UNOBSERVED_TAIL_FACTOR = 3.0
# A fitted shape has a standard error of about 1 / sqrt(tail size), and these are multiples of it.
# A small sample overestimates the shape, since its tail includes the bulk. With uneven weights it
# is underestimated, since the sample omits the largest.
_EVEN_WEIGHTS_SHAPE_MARGIN, _UNEVEN_WEIGHTS_SHAPE_MARGIN = -0.75, 2.0
_MAX_STUDENT_ESS = 15  # With more terms, 3 * L**2 always exceeds Student's correction.
_MIN_TAIL_SIZE = 10  # A slope through fewer points is noise.
_TAIL_DIVISOR = 8  # The tail is the largest eighth of the terms.
_MIN_TAIL_FRACTION = 0.005  # Of L**2 in S. With infinite variance, it is hardly ever less.
_HEAVY_TAIL_Z_SCORE = 2.5  # By which a shape must exceed 1/2, where the variance becomes infinite.
_MAX_SHAPE = 0.95  # The correction diverges as the shape nears 1.
# The factors by which sampling noise may flatten a power tail's top quarter and its two halves.
_TOP_SLACK, _UPPER_SLACK, _LOWER_SLACK = 1.4, 1.15, 1.5

# For importance weights.
_MIN_ESS = 30  # Below this, a mean with uneven weights is too skewed for a normal interval.
_UNEVEN_WEIGHTS_RATIO = 5  # Weights are uneven if the term count exceeds this multiple of the ess.
_MEAN_RATIO_Z_SCORE = 4.0  # By which ratios must average below 1. False positives: 1 in 30,000.
_PROBABILITY_ROUNDING = 1e-3  # The rounding of behavior probabilities in files.


class SampleSummary(NamedTuple):
    """The sample statistics of several means. Each array has an entry for each mean."""

    value: np.ndarray
    stderr: np.ndarray  # From the sample variance alone.
    ess: np.ndarray
    term_count: np.ndarray
    contributor_count: np.ndarray  # The terms with nonzero weight.
    max_influence: np.ndarray | float = 0.0  # The largest |w (g - v)| / sum(w) of a term.
    tail_shape: np.ndarray | float = 0.0
    tail_size: np.ndarray | float = 1  # The number of terms to which `tail_shape` was fitted.

    @classmethod
    def from_accumulators(cls, accumulators: np.ndarray, always_fit: bool = False) -> SampleSummary:
        """Summarize `accumulators` (means, fields), including their `extremes` if they have them.

        A tail's shape is fitted only where it could change the error, unless `always_fit` is true.
        """
        value, stderr, ess = summarize(accumulators)
        summary = cls(value, stderr, ess, accumulators[:, VISITS], accumulators[:, CONTRIBUTORS])
        if accumulators.shape[1] == FIELD_COUNT:
            return summary
        max_influence = extremes.compute_max_influences(accumulators)
        tail_shape = np.zeros(len(accumulators))
        tail_size = np.ones(len(accumulators))
        sizes = np.minimum(
            extremes.count_filled_buckets(accumulators) // 2,
            summary.contributor_count // _TAIL_DIVISOR,
        )
        is_fitted = (sizes >= _MIN_TAIL_SIZE) & (
            always_fit | _has_significant_tail(max_influence, stderr)
        )
        if is_fitted.any():
            tail_size[is_fitted] = sizes[is_fitted]
            minima, maxima = extremes.get_bucket_extremes(accumulators[is_fitted])
            tail_shape[is_fitted] = _fit_tail_shapes(minima, maxima, sizes[is_fitted])
        return summary._replace(
            max_influence=max_influence, tail_shape=tail_shape, tail_size=tail_size
        )

    def with_tail_shape(self, pooled: SampleSummary) -> SampleSummary:
        """Return a copy with the tail shape of `pooled`, a larger sample of the same terms."""
        is_significant = _has_significant_tail(self.max_influence, self.stderr)
        tail_shape = np.where(is_significant, pooled.tail_shape, 0.0)
        return self._replace(tail_shape=tail_shape, tail_size=pooled.tail_size)


class VarianceBounds(NamedTuple):
    """What is known about the terms independently of the sample, as scalars or for each mean."""

    exact_variance: np.ndarray | float | None = None  # Of one term.
    off_policy: bool = False
    max_influence: np.ndarray | float = 0.0  # How far one unobserved term could move the mean.
    max_variance: np.ndarray | float = np.inf  # An upper bound on the variance of one term.
    is_deterministic: Callable[[], bool] = lambda: False  # Whether episodes have no randomness.


def _has_significant_tail(max_influence: np.ndarray | float, stderr: np.ndarray) -> np.ndarray:
    """Return where the largest term is a large enough part of the variance for a heavy tail."""
    return max_influence > _MIN_TAIL_FRACTION**0.5 * stderr


def _fit_tail_shapes(minima: np.ndarray, maxima: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return Hill's estimate of each mean's tail shape, from its `sizes` largest bucket extremes.

    `minima` and `maxima` are (means, buckets), with NaN for an empty bucket. A gap between two
    clusters of terms also gives a large slope, so the shape is capped by each part of the tail.
    """
    rows = np.arange(len(minima))
    filled_counts = np.count_nonzero(~np.isnan(minima), axis=1)
    minima, maxima = np.sort(minima, axis=1), -np.sort(-maxima, axis=1)
    # The tail is the side whose extremes spread further, measured from near the other side's end.
    middle = filled_counts // 2
    is_upper = maxima[:, 0] - maxima[rows, middle] >= minima[rows, middle] - minima[:, 0]
    tail = np.where(is_upper[:, None], maxima, -minima)
    opposite = np.where(is_upper[:, None], minima, -maxima)
    distances = (tail - opposite[rows, filled_counts // 10, None])[:, : int(sizes.max()) + 1]
    ranks = np.arange(distances.shape[1])
    with np.errstate(all="ignore"):
        # The expected terms per bucket beyond each rank's extreme, by Benard's median ranks.
        rates = -np.log1p(-(ranks + 0.7) / (filled_counts[:, None] + 0.4))
        slopes = -np.diff(np.log(distances)) / np.diff(np.log(rates))
        in_tail, upper_half, top_quarter = (ranks[:-1] < sizes[:, None] // k for k in (1, 2, 4))
        shapes = mean_slopes = slopes.mean(axis=1, where=in_tail)
        parts = top_quarter, upper_half, in_tail & ~upper_half
        for part, slack in zip(parts, (_TOP_SLACK, _UPPER_SLACK, _LOWER_SLACK), strict=True):
            shapes = np.minimum(shapes, slack * slopes.mean(axis=1, where=part))
    # A non-finite slope means that the tail has too few distinct terms.
    return np.where(np.isfinite(mean_slopes), shapes, 0.0)


def diagnose_weights(accumulators: np.ndarray, are_ratios: bool = True) -> Diagnostics:
    """Return the diagnostics of the weights in a weighted estimator's `accumulators`.

    If `are_ratios` is true the weights are importance ratios, whose mean should be 1.
    """
    term_count = accumulators[:, VISITS]
    scale = accumulators[:, SCALE].astype(np.int64)
    min_ess = np.minimum(_MIN_ESS, term_count / _UNEVEN_WEIGHTS_RATIO)
    diagnostics: Diagnostics = {LOW_ESS: summarize(accumulators)[2] < min_ess}
    if are_ratios:
        with np.errstate(all="ignore"):
            mean = np.ldexp(accumulators[:, W], scale) / term_count
            mean_square = np.ldexp(accumulators[:, WW], 2 * scale) / term_count
            stderr = np.sqrt(np.maximum(mean_square - mean * mean, 0) / (term_count - 1))
            margin = _PROBABILITY_ROUNDING + _MEAN_RATIO_Z_SCORE * stderr
        diagnostics[RATIOS_BELOW_ONE] = mean < 1 - margin
    return diagnostics


def compute_student_factors(ess: np.ndarray) -> np.ndarray:
    """Return t / z for each effective sample size in `ess`, or 1 where it is not small."""
    factors = np.ones(ess.shape)
    if (is_small := (ess > 1) & (ess < _MAX_STUDENT_ESS)).any():
        factors[is_small] = stdtrit(np.maximum(ess[is_small] - 1, 1), 0.975) / Z_95
    return factors


def _apply_exact_variance(
    sample: SampleSummary, bounds: VarianceBounds
) -> tuple[np.ndarray, Diagnostics]:
    """Return the errors of `sample`, or the exact ones from `bounds` where clearly larger."""
    exact_stderr = np.sqrt(bounds.exact_variance / np.maximum(sample.term_count, 1))
    is_far_larger = exact_stderr > _MAX_OFF_POLICY_STDERR_RATIO * sample.stderr
    diagnostics: Diagnostics = {
        INFINITE_VARIANCE: np.isinf(exact_stderr),
        MISSED_RARE_EPISODES: bounds.off_policy & is_far_larger,
    }
    is_larger = exact_stderr > _MIN_EXACT_STDERR_RATIO * sample.stderr
    return np.where(is_larger, exact_stderr, sample.stderr), diagnostics


def _apply_tail_correction(
    sample: SampleSummary, bounds: VarianceBounds
) -> tuple[np.ndarray, Diagnostics]:
    """Return the errors of `sample` by the module's formula, capped by `bounds.max_variance`."""
    factor: np.ndarray | float = RULE_OF_THREE_FACTOR
    if np.any(sample.tail_shape):
        is_uneven = sample.ess < sample.term_count / _UNEVEN_WEIGHTS_RATIO
        margin = np.where(is_uneven, _UNEVEN_WEIGHTS_SHAPE_MARGIN, _EVEN_WEIGHTS_SHAPE_MARGIN)
        shape = np.clip(sample.tail_shape + margin / np.sqrt(sample.tail_size), 0, _MAX_SHAPE)
        factor = np.maximum(
            factor,
            _UNOBSERVED_TAIL_FACTOR * np.square(shape / (1 - shape)) * (sample.tail_shape > 0),
        )
    max_influence = np.maximum(sample.max_influence, bounds.max_influence)
    # The sample variance has Bessel's correction, so the unobserved terms get it too.
    unobserved = factor * max_influence * np.sqrt(sample.ess / np.maximum(sample.ess - 1, 1))
    stderr = np.maximum(
        sample.stderr * compute_student_factors(sample.ess), np.hypot(sample.stderr, unobserved)
    )
    max_stderr = np.sqrt(bounds.max_variance / np.maximum(sample.term_count, 1))
    stderr = np.where(
        sample.stderr < np.inf, np.minimum(stderr, np.maximum(max_stderr, sample.stderr)), stderr
    )
    is_constant = (stderr == 0) & (max_stderr > 0)
    diagnostics: Diagnostics = {
        CONSTANT_RETURNS: is_constant & (is_constant.any() and not bounds.is_deterministic()),
        HEAVY_TAIL: sample.tail_shape > 0.5 + _HEAVY_TAIL_Z_SCORE / np.sqrt(sample.tail_size),
    }
    return stderr, diagnostics


def compute_standard_errors(
    sample: SampleSummary, bounds: VarianceBounds, diagnostics: Diagnostics | None = None
) -> tuple[np.ndarray, Diagnostics]:
    """Return the standard errors of `sample`, and the diagnostics that make some infinite.

    Those are in order of priority, starting with any of the caller's `diagnostics` that apply.
    """
    rule = _apply_tail_correction if bounds.exact_variance is None else _apply_exact_variance
    with np.errstate(all="ignore"):
        stderr, rule_diagnostics = rule(sample, bounds)
    diagnostics = (diagnostics or {}) | rule_diagnostics
    diagnostics[TOO_FEW_EPISODES] = np.isinf(sample.stderr) & (sample.contributor_count < 2)
    diagnostics[DEGENERATE_WEIGHTS] = ~(sample.stderr < np.inf) & (sample.contributor_count >= 2)
    diagnostics = {reason: mask for reason, mask in diagnostics.items() if np.any(mask)}
    for mask in diagnostics.values():
        stderr = np.where(mask, np.inf, stderr)
    return stderr, diagnostics


def compute_error_fields(
    sample: SampleSummary, bounds: VarianceBounds, diagnostics: Diagnostics | None = None
) -> dict[str, Any]:
    """Return the fields "stderr" and "reason" of a single mean, by `compute_standard_errors`."""
    stderr, diagnostics = compute_standard_errors(sample, bounds, diagnostics)
    return {"stderr": stderr.item(), "reason": next(iter(diagnostics), None)}
