"""Estimates an index: the count at which the better of two plays changes.

The mean difference of their wins is regressed on the count x, as a + b (x - m) with m the mean
count. The crossing is m - a / b, and its standard error is from the delta method.
"""

import math
from typing import NamedTuple

import numpy as np

_MIN_SLOPE_Z_SCORE = 4.0  # It is strict because hundreds of cells are tested.


class PairedDifference(NamedTuple):
    """One play's win less another's: the sample size, sum and sum of squares at each count."""

    visits: np.ndarray
    sums: np.ndarray
    squares: np.ndarray


class Crossing(NamedTuple):
    """The count at which the mean difference is 0. If `is_rising`, it is positive above that."""

    location: float
    stderr: float
    is_rising: bool


def _fit_line(
    difference: PairedDifference, counts: np.ndarray, is_fitted: np.ndarray
) -> Crossing | None:
    """Return the crossing of a least-squares line through the `counts` that `is_fitted` marks."""
    visits, sums, x = difference.visits[is_fitted], difference.sums[is_fitted], counts[is_fitted]
    if np.count_nonzero(visits) < 2:
        return None
    total = visits.sum()
    mean_x, intercept = (visits * x).sum() / total, sums.sum() / total
    x_squares = (visits * (x - mean_x) ** 2).sum()
    variance = difference.squares[is_fitted].sum() / total
    slope = (sums * (x - mean_x)).sum() / x_squares
    if slope * slope * x_squares <= _MIN_SLOPE_Z_SCORE**2 * variance:
        return None
    root = mean_x - intercept / slope
    stderr = math.sqrt(variance * (1 / total + (root - mean_x) ** 2 / x_squares)) / abs(slope)
    gain = difference.sums[(counts >= root) == (slope > 0)].sum()
    return Crossing(root, stderr, slope > 0) if x[0] < root < x[-1] and gain > 0 else None


def find_crossing(difference: PairedDifference, counts: np.ndarray, radius: int) -> Crossing | None:
    """Return the crossing if it is significant, fitted to the `counts` within `radius` of it."""
    cumulative = np.cumsum(difference.sums)
    center = counts[np.argmax(np.maximum(cumulative, cumulative[-1] - cumulative))] + 0.5
    is_inner = (counts > counts[0]) & (counts < counts[-1])  # The ends pool all counts beyond them.
    for width in radius, 2 * radius, 4 * radius:  # A short run needs more counts to show a slope.
        is_fitted = is_inner & (np.abs(counts - center) <= width)
        if crossing := _fit_line(difference, counts, is_fitted):
            is_fitted = is_inner & (np.abs(counts - crossing.location) <= width)
            return _fit_line(difference, counts, is_fitted) or crossing
    return None
