"""One backup of the recursion for an estimator's exact variance.

`fastmc.solvers.variance` derives the recursion, and defines U, Z, the carry c, and e and k.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel
from ..sources.alias_table import MDPArrays

V, UU, UZ, ZZ = range(4)
"""The columns of a moments array (states + 1, 4). Its last row, for termination, is 0."""

_ROUNDING_RTOL = 64 * float(np.finfo(np.float64).eps)


class VarianceRecursion(NamedTuple):
    """A prediction problem, and the constants of an estimator."""

    model: MDPArrays
    target: np.ndarray  # (pairs,) float64: action probabilities.
    behavior: np.ndarray  # (pairs,) float64
    gamma: float
    carry: float
    weighted: bool
    has_values: bool  # Whether column V is already solved, and must not be updated.
    rtol: float  # If so, these bound its relative and its absolute error.
    max_error: float


@inline
def _multiply_moment(factor: float, moment: float) -> float:
    """Return ``factor * moment``, where 0 times infinity is 0."""
    return factor * moment if factor else 0.0


@inline
def _compute_outcome_terms(
    recursion: VarianceRecursion, reward: float, next_moments: np.ndarray, value: float
) -> tuple[float, float, float]:
    """Return an outcome's TD error e from `value`, its coefficient k, and E (k U' + gamma Z')**2.

    An e or k that is within the numerical error of the values is set to 0.
    """
    next_value = recursion.gamma * next_moments[V]
    magnitude, td_error = abs(reward) + abs(next_value) + abs(value), reward + next_value - value
    tolerance = max(
        _ROUNDING_RTOL * magnitude, min(recursion.rtol * magnitude, recursion.max_error)
    )
    k = (
        recursion.carry * (reward - value) + next_value
        if recursion.weighted
        else recursion.carry * reward
    )
    k = 0.0 if recursion.weighted and abs(k) <= tolerance else k
    weight_terms = (
        _multiply_moment(k * k, next_moments[UU]) + 2 * recursion.gamma * k * next_moments[UZ]
    )
    return (
        0.0 if abs(td_error) <= tolerance else td_error,
        k,
        weight_terms + _multiply_moment(recursion.gamma * recursion.gamma, next_moments[ZZ]),
    )


@kernel
def back_up_moments(
    recursion: VarianceRecursion, order: np.ndarray, old: np.ndarray, new: np.ndarray, q: np.ndarray
) -> float:
    """Back up the moments `old` into `new`, for the states in `order`. They may be one array.

    Write each pair's variance to `q` (pairs,). Return the largest magnitude of a TD error.
    """
    model, gamma, carry, max_td_error = recursion.model, recursion.gamma, recursion.carry, 0.0
    for state in order:
        pairs = range(state * model.action_count, (state + 1) * model.action_count)
        v = 0.0
        for pair in pairs:
            q[pair] = 0.0  # It holds the action value until the second loop.
            for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
                next_value = old[model.successors[outcome], V]
                q[pair] += model.probabilities[outcome] * (
                    model.rewards[outcome] + gamma * next_value
                )
            v += recursion.target[pair] * q[pair]
        v = old[state, V] if recursion.has_values else v
        uu = 0.0
        uz = 0.0
        zz = 0.0
        for pair in pairs:
            behavior = recursion.behavior[pair]
            action_value = q[pair]
            q[pair] = 0.0
            ratio = recursion.target[pair] / behavior if behavior else 0.0
            uu += behavior * (ratio - 1) * (ratio - 1)
            for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
                probability, reward = model.probabilities[outcome], model.rewards[outcome]
                next_moments = old[model.successors[outcome]]
                td_error, _, future_variance = _compute_outcome_terms(
                    recursion, reward, next_moments, action_value
                )
                q[pair] += probability * (td_error * td_error + future_variance)
                max_td_error = max(max_td_error, abs(td_error))
                td_error, k, future_variance = _compute_outcome_terms(
                    recursion, reward, next_moments, v
                )
                max_td_error = (
                    max(max_td_error, abs(td_error)) if recursion.target[pair] else max_td_error
                )
                error = ratio * td_error + (0.0 if recursion.weighted else (ratio - 1) * v)
                # The outcome's weights b and b R**2 in the recursion's sums.
                step_weight, future_weight = (
                    probability * behavior,
                    probability * recursion.target[pair] * ratio,
                )
                uu += _multiply_moment(future_weight * carry * carry, next_moments[UU])
                uz += step_weight * (ratio - 1) * error
                uz += _multiply_moment(
                    future_weight * carry,
                    _multiply_moment(k, next_moments[UU]) + gamma * next_moments[UZ],
                )
                zz += _multiply_moment(step_weight, error * error) + _multiply_moment(
                    future_weight, future_variance
                )
        # ZZ is infinite wherever it depends on an infinite UZ, so 0 can replace such a UZ.
        new[state, V], new[state, UU], new[state, ZZ] = v, uu, zz
        new[state, UZ] = uz if abs(uz) < np.inf else 0.0
    return max_td_error
