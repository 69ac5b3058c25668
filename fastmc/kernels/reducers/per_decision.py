"""The weighted per-decision importance sampling estimator, on logged episodes.

With w_it the product of episode i's ratios through step t, and r_it its reward there,

    value = sum_t gamma**t m_t,    m_t = sum_i w_it r_it / sum_i w_it.

An episode that has ended keeps its last weight, with rewards of 0. Arrays whose last axis has
length 3 hold one `WeightedSum` in each row.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel
from ..stats.estimators import Estimator, Suffix, WeightedSum, add_weighted, compute_weighted_mean
from ..stats.scaled import to_float
from .logged import EpisodeLog

_EMPTY_SUM = WeightedSum(0.0, 0.0, 0.0)


class StepStatistics(NamedTuple):
    """The estimator's statistics for each time step t."""

    weighted_sums: np.ndarray  # Of the rewards at t.
    means: np.ndarray  # m_t
    scales: np.ndarray  # gamma**t / sum_i w_it
    tails: np.ndarray  # Weighted sums of scales[k] * m_k over k >= t.


@inline
def _read_sum(sums: np.ndarray, time: int) -> WeightedSum:
    return WeightedSum(sums[time, 0], sums[time, 1], sums[time, 2])


@inline
def _add_to_sum(sums: np.ndarray, time: int, term: Suffix, scaled: bool) -> None:
    total = add_weighted(_read_sum(sums, time), term.value, term.weight, term.exponent, scaled)
    sums[time, 0], sums[time, 1], sums[time, 2] = total


@inline
def accumulate_step_weights(estimator: Estimator, log: EpisodeLog, sums: np.ndarray) -> None:
    """Add to `sums` (2, max length + 1, 3) each step's reward, and each episode's last weight."""
    (steps, offsets, _, _, _), scaled = log, estimator.scaled
    for episode in range(len(offsets) - 1):
        weight, exponent, start = 1.0, 0.0, offsets[episode]
        for step in range(start, offsets[episode + 1]):
            weight, exponent = estimator.multiply_ratio(weight, exponent, steps.ratios[step])
            term = Suffix(steps.rewards[step], weight, exponent)
            _add_to_sum(sums[0], step - start, term, scaled)
        _add_to_sum(sums[1], offsets[episode + 1] - start, Suffix(0.0, weight, exponent), scaled)


@kernel
def compute_weighted_value(parts: np.ndarray, gamma: float, out: StepStatistics) -> float:
    """Fill `out` from `parts`, the stacked sums of `accumulate_step_weights`. Return the value."""
    (sums, means, scales, tails), value, discount, ended = out, 0.0, 1.0, _EMPTY_SUM
    for time in range(len(means)):
        for part in parts:
            _add_to_sum(sums, time, compute_weighted_mean(_read_sum(part[0], time)), True)
            ended = add_weighted(ended, 0.0, part[1, time, 1], part[1, time, 2], True)
        _add_to_sum(sums, time, Suffix(0.0, ended.weight, ended.exponent), True)
        means[time] = compute_weighted_mean(_read_sum(sums, time)).value
        scales[time] = discount / sums[time, 1] if sums[time, 1] else 0.0
        value, discount = value + discount * means[time], discount * gamma
    for time in range(len(means) - 1, -1, -1):
        tails[time, 0], tails[time, 1], tails[time, 2] = _read_sum(tails, time + 1)
        _add_to_sum(tails, time, Suffix(means[time], scales[time], -sums[time, 2]), True)
    return value


@inline
def compute_influences(
    estimator: Estimator, log: EpisodeLog, statistics: StepStatistics, out: np.ndarray
) -> None:
    """Fill `out` (episodes,) with each influence, sum_t gamma**t w_it (r_it - m_t) / sum_j w_jt."""
    (steps, offsets, _, _, _), (sums, means, scales, tails) = log, statistics
    for episode in range(len(offsets) - 1):
        weight = 1.0
        exponent = 0.0
        influence = 0.0
        start = offsets[episode]
        for time in range(offsets[episode + 1] - start):
            ratio = steps.ratios[start + time]
            weight, exponent = estimator.multiply_ratio(weight, exponent, ratio)
            residual = steps.rewards[start + time] - means[time]
            influence += to_float(weight * scales[time] * residual, exponent - sums[time, 2], True)
        tail = _read_sum(tails, offsets[episode + 1] - start)
        out[episode] = influence - to_float(weight * tail.total, exponent + tail.exponent, True)
