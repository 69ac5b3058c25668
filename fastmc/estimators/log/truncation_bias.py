"""Bounds the bias of a value whose truncated episodes lack their remaining rewards.

The bound is the discounted fraction of truncated episodes, at its upper confidence limit, times a
bound on the return that follows a truncation.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from ...core.standard_errors import Z_95
from ...kernels.reducers.logged import EpisodeLog
from ...kernels.stats.moments import summarize
from .importance_weights import WeightedLog
from .problem import LogProblem
from .survival import bound_remaining_reward, find_unmodeled_truncations

_MAX_EXTRAPOLATED_FRACTION = 0.05  # Of the episodes, at gamma 1 with no horizon.


def mark_truncations(weighted_log: WeightedLog) -> EpisodeLog | None:
    """Return the episodes with a reward of gamma at each truncation, or None if there is none."""
    log, is_incomplete = weighted_log.log, weighted_log.problem.find_incomplete_episodes()
    if not is_incomplete.any():
        return None
    marks = np.zeros(log.steps)
    marks[log.offsets[1:][is_incomplete] - 1] = weighted_log.problem.gamma
    return weighted_log.to_kernel_log(marks)


def _bound_bias(
    problem: LogProblem, fraction: ArrayLike, stderr: ArrayLike, ratios: np.ndarray | None
) -> np.ndarray:
    """Return the bias bound for values whose discounted truncated `fraction` has that `stderr`."""
    fraction = np.nan_to_num(fraction)
    max_fraction = np.fmin(fraction + Z_95 * np.asarray(stderr), 1) * (fraction > 0)
    gamma = problem.gamma
    max_steps = min(problem.horizon or math.inf, 1 / (1 - gamma) if gamma < 1 else math.inf)
    if max_steps < math.inf:
        return np.asarray(max_fraction * max_steps * np.abs(problem.log.rewards).max())
    bias = np.where(fraction > _MAX_EXTRAPOLATED_FRACTION, math.inf, max_fraction)
    if (is_extrapolated := (bias > 0) & (bias < math.inf)).any():
        bias[is_extrapolated] *= bound_remaining_reward(problem.log, ratios)
    return bias


def bound_accumulated_bias(weighted_log: WeightedLog, accumulators: np.ndarray) -> np.ndarray:
    """Return the bias bound for each of the weighted `accumulators` of `mark_truncations`."""
    with np.errstate(all="ignore"):
        fraction, stderr, _ = summarize(accumulators)
    ratios = weighted_log.ratios if weighted_log.off_policy else None
    return _bound_bias(weighted_log.problem, fraction, stderr, ratios)


def bound_start_bias(weighted_log: WeightedLog) -> float:
    """Return the bias bound for the value from the start of `weighted_log`."""
    if (marked := mark_truncations(weighted_log)) is None:
        return 0.0
    accumulators = weighted_log.reduce(weighted_log.make_kernel_estimator("weighted"), marked)[0]
    return float(bound_accumulated_bias(weighted_log, accumulators)[0])


def bound_model_bias(problem: LogProblem) -> float:
    """Return the bias bound for the MDP fitted to `problem`. It uses the behavior's truncations."""
    if not (is_incomplete := problem.find_incomplete_episodes()).any():
        return 0.0
    is_unmodeled = is_incomplete & find_unmodeled_truncations(problem.full_log)[problem.selection]
    marks = is_unmodeled * problem.gamma**problem.log.lengths
    return float(_bound_bias(problem, [marks.mean()], marks.std() / len(marks) ** 0.5, None)[0])


def widen_stderr[Value: (float, np.ndarray)](stderr: Value, bias: Value | float) -> Value:
    """Return the standard error whose 95% interval is longer by `bias` at each end."""
    return stderr + bias / Z_95
