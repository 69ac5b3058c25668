"""The result of `distribution`: a discrete distribution of returns, with quantiles and CVaR."""

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from .. import checks
from .base import Fields, Result, result_class

_RTOL = 1e-12  # Values this close differ only by rounding.


def _check_probabilities(name: str, value: ArrayLike) -> np.ndarray:
    """Return the argument `value` as a float64 array with entries in [0, 1]."""
    probabilities = checks.check_numeric_array(name, value).astype(np.float64)
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError(f"{name} must be from 0 to 1, not {value!r:.80}")
    return probabilities


def _unwrap_scalar(array: np.ndarray) -> np.ndarray | float:
    """Return `array` as a float if it has no axes."""
    return array if np.ndim(array) else float(array)


@result_class
class Distribution(Result):
    """The distribution of an episode's return.

    Attributes
    ----------
    mean, std : float
    values, probabilities : ndarray
        The distinct returns in increasing order, and the fraction of episodes with each.
    resolution : float
        0 if `values` are the returns themselves. Otherwise each is the mean of the returns in a
        bin, and this is the maximum relative width of a bin.
    lengths : Distribution or None
        The distribution of episode lengths. None for a casino.
    episodes, truncated : int or None
        The numbers of sampled and of truncated episodes. None for an exact result.
    """

    mean: float
    std: float
    values: np.ndarray
    probabilities: np.ndarray
    resolution: float
    lengths: Distribution | None = None
    episodes: int | None = None
    truncated: int | None = None

    def _format_summary(self) -> str:
        bins = (
            f"in bins of {100 * self.resolution:.2g}%"
            if self.resolution
            else f"{len(self.values):,} values"
        )
        source = "exact" if self.episodes is None else f"from {self.episodes:,} episodes"
        source += f", {self.truncated:,} truncated" if self.truncated else ""
        return f"mean {self.mean:.5g}, std {self.std:.5g}, {bins}, {source}"

    @property
    def counts(self) -> np.ndarray | None:
        """The number of episodes with each of the `values`. None for an exact result."""
        if self.episodes is None:
            return None
        return np.rint(self.probabilities * self.episodes).astype(np.int64)

    def _compute_cumulative(self) -> np.ndarray:
        """Return the CDF at each of the `values`. The last entry is exactly 1."""
        return np.append(np.cumsum(self.probabilities)[:-1].clip(max=1), 1)

    def cdf(self, x: ArrayLike) -> np.ndarray | float:
        """Return the probability that the return is at most `x`, which may be an array."""
        x = checks.check_numeric_array("x", x)
        indices = np.searchsorted(self.values - _RTOL * np.abs(self.values), x, side="right")
        probabilities = np.append(0, self._compute_cumulative())[indices]
        return _unwrap_scalar(np.where(np.isnan(x), np.nan, probabilities))

    def quantile(self, p: ArrayLike) -> np.ndarray | float:
        """Return the smallest return whose `cdf` is at least `p`, which may be an array."""
        levels = _check_probabilities("p", p) * (1 - _RTOL)
        return _unwrap_scalar(self.values[np.searchsorted(self._compute_cumulative(), levels)])

    def cvar(self, p: ArrayLike) -> np.ndarray | float:
        """Return the mean of the lowest fraction `p` of the returns. `p` may be an array."""
        # CVaR = x - E[max(x - G, 0)] / p, where x is the p quantile of the return G.
        levels, quantiles = _check_probabilities("p", p), self.quantile(p)
        shortfalls = np.subtract.outer(quantiles, self.values).clip(0) @ self.probabilities
        return _unwrap_scalar(quantiles - shortfalls / np.where(levels > 0, levels, 1))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each of the `values`, with its probability and CDF."""
        columns = {"value": self.values, "probability": self.probabilities}
        return pd.DataFrame(columns | {"cdf": self._compute_cumulative()})


def make_distribution_fields(
    values: np.ndarray, weights: np.ndarray, within_bin_squares: float = 0.0
) -> Fields:
    """Return the fields of a `Distribution` of `values` with unnormalized `weights`.

    Values that differ only by rounding are merged. If they are the means of bins,
    `within_bin_squares` is the sum of squared deviations from those means.
    """
    order, total_weight = np.argsort(values), weights.sum()
    values, weights = values[order], weights[order]
    mean = (values * weights).sum() / total_weight
    variance = (((values - mean) ** 2 * weights).sum() + within_bin_squares) / total_weight
    tolerances = _RTOL * np.maximum(np.abs(values[1:]), np.median(np.abs(values)))
    group_starts = np.flatnonzero(np.append(True, np.diff(values) > tolerances))
    # In a group, the value with the shortest repr is the likeliest to have no rounding error.
    distinct_values = [
        min(group.tolist(), key=lambda x: len(repr(x)))
        for group in np.split(values, group_starts[1:])
    ]
    return {
        "mean": float(mean),
        "std": float(np.sqrt(variance)),
        "values": np.array(distinct_values, np.float64),
        "probabilities": np.add.reduceat(weights, group_starts) / total_weight,
    }
