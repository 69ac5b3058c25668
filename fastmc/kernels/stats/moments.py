"""The running sums of a weighted mean and its standard error.

Every estimate is a weighted mean of one `Term` for each episode. With weights w and values g, the
estimate is v = sum(w g) / sum(w), and by the delta method

    stderr**2 = k / (k - 1) * sum(w**2 (g - v)**2) / sum(w)**2,    k = sum(w)**2 / sum(w**2).

k is the effective sample size. If all weights are 1, it is the count, and this is the usual
standard error of a mean. An *accumulator* is a float64 row that begins with the `Moments`.
"""

import math
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, kernel
from ..simd.lanes import FloatLanes, Mask, where
from ..simd.memory import load_record, store_record
from .scaled import align

_MAX_FLOAT = float(np.finfo(np.float64).max)


class Term(NamedTuple):
    """One episode's contribution to an estimate."""

    value: FloatLanes
    weight: FloatLanes
    exponent: FloatLanes  # The binary exponent of `weight`.
    contributes: Mask  # False if a zero importance ratio has left the episode no information.


class Moments(NamedTuple):
    """Sums over terms, where d is ``value - pivot`` and w is ``weight / 2**scale``."""

    visits: FloatLanes  # The number of terms.
    contributors: FloatLanes  # The number of terms that contribute.
    pivot: FloatLanes  # The first value. Centering on it avoids cancellation in the variance.
    scale: FloatLanes
    w: FloatLanes  # sum(w)
    ww: FloatLanes  # sum(w**2)
    wd: FloatLanes  # sum(w d)
    wwd: FloatLanes  # sum(w**2 d)
    wwdd: FloatLanes  # sum(w**2 d**2)


FIELD_COUNT = len(Moments._fields)
EMPTY = Moments(*[0.0] * FIELD_COUNT)
VISITS, CONTRIBUTORS, PIVOT, SCALE, W, WW, WD, WWD, WWDD = range(FIELD_COUNT)


@inline
def read(accumulators: np.ndarray, index: Index) -> Moments:
    """Return row `index` of `accumulators` (..., FIELD_COUNT). Row 0 may have more fields."""
    return load_record(accumulators, index * FIELD_COUNT, 1, EMPTY, 1)


@inline
def write(accumulators: np.ndarray, index: Index, moments: Moments) -> None:
    """Store `moments` in row `index` of `accumulators`, with the layout that `read` expects."""
    store_record(accumulators, index * FIELD_COUNT, 1, moments)


@inline
def scale_weights(m: Moments, factor: FloatLanes, scale: FloatLanes) -> Moments:
    """Return `m` with every weight multiplied by `factor`, and with the new `scale`."""
    square = factor * factor
    return Moments(
        m.visits, m.contributors, m.pivot, scale,
        m.w * factor, m.ww * square, m.wd * factor, m.wwd * square, m.wwdd * square,
    )  # fmt: skip


@inline
def add(m: Moments, term: Term, mask: Mask, scaled: bool) -> Moments:
    """Return `m` plus `term` where `mask`. If not `scaled`, `term.exponent` is taken to be 0."""
    count = where(mask, 1.0, 0.0)
    w = where(mask, term.weight, 0.0)
    is_first = m.w == 0.0
    if scaled:
        old_factor, new_factor, scale = align(m.w, m.scale, w, term.exponent)
        m, w = scale_weights(m, old_factor, scale), w * new_factor
        is_first &= (term.value <= _MAX_FLOAT) & (term.value >= -_MAX_FLOAT)
    pivot = where(is_first, term.value, m.pivot)
    wd = where(w == 0.0, 0.0, w * (term.value - pivot)) if scaled else w * (term.value - pivot)
    return Moments(
        m.visits + count, m.contributors + where(term.contributes, count, 0.0),
        pivot, m.scale, m.w + w, m.ww + w * w, m.wd + wd, m.wwd + w * wd, m.wwdd + wd * wd,
    )  # fmt: skip


@inline
def add_unweighted(m: Moments, value: FloatLanes, mask: Mask) -> Moments:
    """Return `m` plus `value` with weight 1 where `mask`, skipping sums that duplicate others."""
    pivot = where(m.visits == 0.0, value, m.pivot)
    d = where(mask, value - pivot, 0.0)
    return Moments(
        m.visits + where(mask, 1.0, 0.0), m.contributors, pivot, m.scale, m.w, m.ww,
        m.wd + d, m.wwd, m.wwdd + d * d,
    )  # fmt: skip


@inline
def finalize_unweighted(m: Moments) -> Moments:
    """Fill in the sums of `m` that `add_unweighted` skips."""
    return Moments(m.visits, m.visits, m.pivot, m.scale, m.visits, m.visits, m.wd, m.wd, m.wwdd)


@inline
def from_repeated_value(value: FloatLanes, count: FloatLanes) -> Moments:
    """Return the moments of `count` copies of `value`, each with weight 1."""
    return Moments(count, count, value, 0.0, count, count, 0.0, 0.0, 0.0)


@inline
def merge(a: Moments, b: Moments) -> Moments:
    """Return the moments of the union of the samples `a` and `b`, whose fields are scalars."""
    a_factor, b_factor, scale = align(a.w, a.scale, b.w, b.scale)
    a, b = scale_weights(a, a_factor, scale), scale_weights(b, b_factor, scale)
    pivot = b.pivot if a.w == 0.0 else a.pivot
    shift = 0.0 if b.w == 0.0 else b.pivot - pivot
    return Moments(
        a.visits + b.visits, a.contributors + b.contributors, pivot, scale, a.w + b.w, a.ww + b.ww,
        a.wd + b.wd + shift * b.w,
        a.wwd + b.wwd + shift * b.ww,
        a.wwdd + b.wwdd + shift * (2.0 * b.wwd + shift * b.ww),
    )  # fmt: skip


@inline
def mean(m: Moments) -> float:
    """Return the weighted mean of `m`, which is defined as 0 if the weights sum to 0."""
    # Dividing last keeps equal means of integers exactly equal, so that control detects the tie.
    return 0.0 if m.w == 0.0 else where(m.wd == 0.0, m.pivot, (m.pivot * m.w + m.wd) / m.w)


@inline
def effective_size(m: Moments) -> float:
    """Return the effective sample size of `m`, ``sum(w)**2 / sum(w**2)``."""
    return 0.0 if m.w == 0.0 else m.w * (m.w / m.ww)


@inline
def standard_error(m: Moments) -> float:
    """Return the standard error of ``mean(m)``, or infinity if it cannot be estimated."""
    ess, offset = effective_size(m), m.wd / m.w
    squares = m.wwdd - offset * (2.0 * m.wwd - offset * m.ww)
    if m.contributors < 2.0 or not (ess > 1.0 and squares <= _MAX_FLOAT):
        return np.inf
    return np.sqrt(where(squares < 0.0, 0.0, squares) * ess / (ess - 1.0)) / m.w


@inline
def compute_statistics(m: Moments) -> tuple[float, float, float]:
    """Return the mean, standard error and effective sample size of `m`."""
    return mean(m), standard_error(m), effective_size(m)


@kernel
def _fill_summary(accumulators: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(accumulators)):
        out[0, index], out[1, index], out[2, index] = compute_statistics(
            read(accumulators[index], 0)
        )


def summarize(accumulators: np.ndarray) -> np.ndarray:
    """Return the mean, stderr and ess (3, n) of `accumulators` (n, fields)."""
    summary = np.empty((3, len(accumulators)))
    _fill_summary(np.require(accumulators, requirements=["C", "W"]), summary)
    return summary


def decay_weights(accumulators: np.ndarray, factor: float | np.ndarray) -> None:
    """Multiply the weights in `accumulators` (n, fields) by `factor`, a scalar or (n,)."""
    field_factors = map(np.asarray, scale_weights(Moments(*[1.0] * FIELD_COUNT), factor, 1.0))
    accumulators[:, :FIELD_COUNT] *= np.column_stack(np.broadcast_arrays(*field_factors))


def accumulate_counts(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the accumulator (1, FIELD_COUNT) of ``counts[i]`` copies of each ``values[i]``."""
    total = math.fsum(counts)
    center = math.fsum(values * counts) / total
    squares = math.fsum((values - center) * (values - center) * counts)
    return np.array([Moments(total, total, center, 0.0, total, total, 0.0, 0.0, squares)])


def compute_mean_and_stderr(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `terms` along axis 0, and its standard error, or infinity on overflow."""
    with np.errstate(all="ignore"):
        means = terms.mean(axis=0)
        stderr = np.sqrt(np.square(terms - means).sum(axis=0) / (len(terms) - 1) / len(terms))
    return means, np.where(np.isnan(stderr), np.inf, stderr)


def compute_relative_weights(accumulators: np.ndarray) -> np.ndarray:
    """Return the fraction of the total weight that is in each of `accumulators` (n, fields)."""
    scales = np.where(accumulators[:, W] > 0, accumulators[:, SCALE], accumulators[:, SCALE].min())
    weights = np.ldexp(accumulators[:, W], (scales - scales.max()).astype(np.int64))
    return np.asarray(weights / (weights.sum() or 1.0))
