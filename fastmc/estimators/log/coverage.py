"""Detects a support violation: actions that the target takes, and that a log lacks."""

import numpy as np

from ...kernels.stats.estimators import PerDecision
from ...kernels.stats.moments import summarize
from .importance_weights import WeightedLog

_PROBABILITY_TOLERANCE = 1e-3  # Files hold rounded probabilities.
_MAX_VARIANCE_RATIO = 10.0  # The unobserved standard error is then three times the observed one.


def find_support_violation(weighted_log: WeightedLog) -> str | None:
    """Return a `reason` that names a state where the target takes unlogged actions, or None.

    Let p be the target's probability of those actions, and b the most that the behavior leaves for
    them. They would add at least p**2 / b to the squared ratios. If that far exceeds the logged
    squared ratios, the unobserved error far exceeds the observed one too.
    """
    problem, log = weighted_log.problem, weighted_log.log
    shape, is_logged = log.space.allowed.shape, log.met
    if problem.target is None:
        return None
    unlogged_mass = (1 - (problem.target * is_logged).sum(axis=1)) * is_logged.any(axis=1)
    if not (unlogged_mass > 1e-9).any():
        return None
    min_propensities = np.ones(is_logged.size)
    np.minimum.at(min_propensities, log.pairs, problem.get_propensities())
    min_propensities = min_propensities.reshape(shape) * is_logged
    remainder = 1 - min_propensities.sum(axis=1)
    # Probabilities that sum above 1 come from a behavior that changed, or that observed more.
    remainder = np.where(
        remainder < -_PROBABILITY_TOLERANCE, 1 - min_propensities.max(axis=1), remainder
    )
    unlogged_squares = np.where(
        unlogged_mass > 1e-9, unlogged_mass * unlogged_mass / np.maximum(remainder, 1e-30), 0.0
    )

    squared_ratios = weighted_log.ratios * weighted_log.ratios
    previous_squares = np.roll(squared_ratios, 1)
    previous_squares[log.offsets[:-1]] = 1

    def compute_second_moment(squares: np.ndarray) -> float:
        kernel_log = weighted_log.to_kernel_log(squares, previous_squares, problem.gamma**2)
        return float(summarize(weighted_log.reduce(PerDecision(False), kernel_log)[0])[0, 0])

    unobserved = compute_second_moment(unlogged_squares[log.pairs // shape[1]])
    if not unobserved > _MAX_VARIANCE_RATIO * compute_second_moment(squared_ratios):
        return None
    state = log.states[int(unlogged_squares.argmax())]
    return (
        f"in state {state!r} the target takes an action that the behavior never or hardly ever "
        "does; log that action too, or change the target there"
    )
