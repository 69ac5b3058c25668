"""The result of `evaluate` on a log, with its normal, bootstrap and Bernstein intervals."""

import math
from collections.abc import Callable
from dataclasses import field
from statistics import NormalDist
from typing import Literal

import numpy as np

from ...backends.blocks import Blocks
from ...backends.executor import Executor
from ...core import checks
from ...core.results.base import result_class
from ...core.results.estimate import Estimate, compute_tail_probability
from ...core.standard_errors import Z_95
from ...kernels.random.streams import make_root_key
from ...kernels.reducers.bootstrap import BootstrapJob, Resampler

_MIN_WIDENING_FACTOR = 1.1  # A bootstrap interval that is too narrow by less is not rescaled.


@result_class
class LogEstimate(Estimate):
    """The result of `evaluate` on a log.

    It has the attributes of an `Estimate`, and:

    Attributes
    ----------
    covered : bool
        False if the log shows that it lacks actions which the target takes.
    tail : float
        The bound on the bias from truncated episodes. `stderr` and every interval allow for it.
    horizon : int or None
        The number of steps in a return: as given, or inferred from the log's equal lengths.
    terms : callable
        Returns each episode's value and weight. If passed True, it returns those of the
        corresponding unbiased estimator.
    """

    covered: bool
    tail: float = 0.0
    horizon: int | None = None
    terms: Callable[[bool], np.ndarray] = field(compare=False)

    def _format_summary(self) -> str:
        is_inferred = self.horizon and self.horizon != self.parameters["horizon"]
        suffix = f", over the log's {self.horizon:,} steps" if is_inferred else ""
        return super()._format_summary() + suffix

    def interval(
        self,
        level: float = 0.95,
        method: Literal["normal", "bootstrap", "bernstein"] = "normal",
        *,
        bound: float | tuple[float, float] | None = None,
        resamples: int = 1000,
    ) -> tuple[float, float]:
        """Return a confidence interval, which is infinite if the log cannot support one.

        Parameters
        ----------
        level : float
            The probability that the interval contains the true value.
        method : {"normal", "bootstrap", "bernstein"}
            The bootstrap takes percentiles over resamples of the episodes. Bernstein's bound holds
            at any sample size.
        bound : float or (float, float), optional
            For "bernstein", the maximum absolute value of an episode's term (ratio times return),
            or its (lowest, highest). It must not be taken from the log.
        resamples : int
            The number of bootstrap resamples.

        Returns
        -------
        low, high : float
        """
        tail_probability = compute_tail_probability(level)
        checks.check_choice("method", method, ("normal", "bootstrap", "bernstein"))
        if (bound is not None) != (method == "bernstein"):
            raise ValueError("method='bernstein' needs a bound, and the other methods take none")
        if method == "bernstein" and self.covered:
            low, high = _compute_bernstein_interval(self.terms(True)[:, 0], tail_probability, bound)
            return low - self.tail, high + self.tail
        if not self.stderr < math.inf:
            return super().interval(level)
        # `tail` bounds a bias, so it does not shrink with `level` as the sampling error does.
        stderr = max(self.stderr - self.tail / Z_95, 0.0)
        if method == "bootstrap" and np.ptp(self.terms(False)[:, 0]):
            resample_count = checks.check_integer("resamples", resamples, 2, 10**7)
            low, high = _compute_bootstrap_interval(
                self.terms(False), stderr, tail_probability, resample_count, self.seed or 0
            )
        else:
            margin = -NormalDist().inv_cdf(tail_probability) * stderr
            low, high = self.value - margin, self.value + margin
        return low - self.tail, high + self.tail


def _compute_bootstrap_interval(
    terms: np.ndarray, stderr: float, tail_probability: float, resample_count: int, seed: int
) -> tuple[float, float]:
    """Return the percentile interval for the weighted mean of `terms`, widened to `stderr`."""
    sums = np.column_stack([terms[:, 0] * terms[:, 1], terms[:, 1]])
    job = BootstrapJob(make_root_key(seed), sums)
    blocks = Blocks(Resampler(), job, resample_count, (1,), resample_count)
    with Executor(progress=None) as executor:
        executor.progress_total = resample_count
        executor.progress_unit = "resamples"
        means = np.concatenate([outputs for _, outputs in executor.run_blocks(blocks)])
    # Resamples hold only logged outcomes. If `stderr` allows for unobserved ones, so must they.
    center, bootstrap_stderr = means.mean(), means.std()
    if stderr > _MIN_WIDENING_FACTOR * bootstrap_stderr > 0:
        means = center + (means - center) * (stderr / bootstrap_stderr)
    low, high = np.quantile(means, [tail_probability, 1 - tail_probability]).tolist()
    return low, high


def _compute_bernstein_interval(
    terms: np.ndarray, tail_probability: float, bound: object
) -> tuple[float, float]:
    """Return Maurer and Pontil's empirical Bernstein interval for `terms` within `bound`.

    Each end fails with at most `tail_probability`.
    """
    limits = checks.check_numeric_array("bound", bound)
    if limits.shape not in [(), (2,)]:
        raise ValueError(f"bound must be a number or (lowest, highest), not {bound!r:.80}")
    low, high = limits.tolist() if limits.shape else (-float(limits), float(limits))
    tolerance = 1e-9 * (high - low)
    if not low - tolerance <= terms.min() <= terms.max() <= high + tolerance:
        raise ValueError(
            f"the bound does not hold: terms run from {terms.min():g} to {terms.max():g}"
        )
    if len(terms) < 2:
        return low, high
    term_count, logarithm = len(terms), math.log(2 / tail_probability)
    margin = math.sqrt(2 * terms.var(ddof=1) * logarithm / term_count)
    margin += 7 * (high - low) * logarithm / (3 * (term_count - 1))
    return max(float(terms.mean()) - margin, low), min(float(terms.mean()) + margin, high)
