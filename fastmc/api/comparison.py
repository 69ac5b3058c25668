"""`Comparison`, the result of `compare`, and the confidence margins that it reports.

A margin is Bernstein's inequality. For a mean with variance s2, which one term can shift by at most
b, the probability that the error exceeds

    b L / 3 + sqrt((b L / 3)**2 + 2 s2 L)

in a given direction is at most exp(-L).
"""

import math
from collections.abc import Hashable
from dataclasses import field
from typing import Any, Literal

import numpy as np
lazy import pandas as pd

from ..core.mdp import MDP
from ..core.results.base import Fields, Result, result_class, to_jsonable
from ..core.space import Start
from ..solvers.policy_evaluation import compute_occupancy, evaluate_rewards
from ..solvers.problem import PredictionProblem
from ..solvers.variance import compute_return_variances
from . import exact
from .value_parser import parse_non_negative_values, parse_values

_RELATIVE_TOLERANCE = 1e-6
_MAX_CORRELATION_STEPS = 10_000  # Visits that are further apart are treated as independent.


@result_class
class Comparison(Result):
    """The result of `compare`. Arrays are (states,) for a v or a policy, (states, actions) for a q.

    Attributes
    ----------
    given, exact : ndarray
        The supplied values and the exact ones. For a policy, `given` is its mean of the optimal q.
    margin : ndarray
        The largest distance from `exact` that sampling error explains, for each value.
    bias, bias_margin : float
        The mean error, weighted by visits, and the largest bias that sampling error explains.
    absent : ndarray of bool
        Where a value was expected and none was supplied.
    regret : float or None
        For a policy, the optimal value minus its value, at the start distribution.
    """

    space: MDP = field(compare=False)
    given: np.ndarray
    exact: np.ndarray
    margin: np.ndarray
    absent: np.ndarray
    bias: float = 0.0
    bias_margin: float = 0.0
    regret: float | None = None

    def _compute_outlier_mask(self) -> np.ndarray:
        errors = self.given - self.exact
        is_biased = (abs(self.bias) > self.bias_margin) & (np.sign(errors) == np.sign(self.bias))
        return (np.abs(errors) > self.margin) | is_biased | self.absent

    def _list_labels(self) -> list[Hashable]:
        states, actions = self.space.states, self.space.actions
        if self.given.ndim == 1:
            return list(states)
        return [(state, action) for state in states for action in actions]

    @property
    def outliers(self) -> list[Hashable]:
        """The states, or state-action pairs, that exceed their margin, share a bias, or are absent.

        For a policy, they are the states in which it is not optimal.
        """
        entries = zip(self._list_labels(), self._compute_outlier_mask().flat, strict=True)
        return [label for label, is_outlier in entries if is_outlier]

    @property
    def passed(self) -> bool:
        """Whether there is no outlier."""
        return not self._compute_outlier_mask().any()

    def _format_summary(self) -> str:
        outliers = self.outliers
        compared_count = np.count_nonzero(~np.isnan(self.given + self.exact) | self.absent)
        examples = ", ".join(map(repr, outliers[:3])) + ", ..." * (len(outliers) > 3)
        examples = f": {examples}" if outliers else ""
        fraction = f"{len(outliers):,} of {compared_count:,}"
        if self.regret is not None:
            return f"regret {self.regret:.4g}; not optimal in {fraction} states{examples}"
        notes = f"{self.absent.sum():,} values are missing; " if self.absent.any() else ""
        if abs(self.bias) > self.bias_margin:
            notes += f"the values share a bias of {self.bias:+.3g}; "
        return f"{notes}{fraction} values are outliers{examples}"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"outliers": to_jsonable(self.outliers)}

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each state, or for each state-action pair."""
        arrays = {
            "given": self.given,
            "exact": self.exact,
            "margin": self.margin,
            "outlier": self._compute_outlier_mask(),
        }
        labels = {"state" if self.given.ndim == 1 else "pair": pd.Series(self._list_labels())}
        return pd.DataFrame(labels | {name: array.ravel() for name, array in arrays.items()})


def _compute_rounding_margin(values: np.ndarray) -> np.ndarray:
    """Return the rounding error that float32 arithmetic could add to each of `values`.

    The floor is relative to the median magnitude, so that one huge value widens no other margin.
    """
    magnitudes = np.abs(np.nan_to_num(values))
    median = np.quantile(magnitudes[magnitudes > 0], 0.5, method="lower") if magnitudes.any() else 0
    return _RELATIVE_TOLERANCE * (magnitudes + median)


def _compute_bernstein_margin(
    variance: np.ndarray, max_influence: np.ndarray, log_inverse_risk: float
) -> np.ndarray:
    """Return the margin in the module docstring, whose s2, b and L are the arguments."""
    range_term = max_influence * log_inverse_risk / 3
    return range_term + np.sqrt(range_term * range_term + 2 * variance * log_inverse_risk)


def compare_policy(env: MDP, policy: np.ndarray, start: Start, gamma: float) -> Fields:
    """Return the fields of a `Comparison` of `policy` (states, actions) with the optimal policy."""
    optimum = exact.control(env, gamma=gamma)
    given = np.where(policy > 0, policy * optimum.q, 0.0).sum(axis=1)
    return {
        "given": given,
        "exact": optimum.v,
        "margin": _compute_rounding_margin(optimum.v),
        "absent": np.zeros(len(given), bool),
        "regret": exact.regret(env, policy, start=start, gamma=gamma),
    }


def compare_values(
    problem: PredictionProblem,
    name: Literal["v", "q"],
    values: object,
    visits: object,
    stderr: object,
    tail_probability: float,
) -> Fields:
    """Return the fields of a `Comparison` of `values` with the exact v or q of `problem`.

    `values`, `visits` and `stderr` are the arguments of `compare`. `tail_probability` is the
    probability of a false positive in each direction.
    """
    env, target = problem.env, problem.target
    expected = np.array(getattr(exact.predict(env, target, gamma=problem.gamma), name))
    given, is_supplied = parse_values(env, name, values, expected.shape)
    return_variances = compute_return_variances(problem)
    variance = np.array(getattr(return_variances, name))
    weights = compute_occupancy(env, target, problem.start)
    weights = weights if name == "v" else weights[:, None] * target
    is_required = ~np.isnan(expected) & ~(env.terminal if name == "v" else env.terminal[:, None])
    for state, alias in env.state_aliases.items():
        # If the caller does not distinguish the two states, its value is their weighted mean.
        if not is_supplied[state].any():
            both, is_required[state] = [state, alias], False
            mixture = weights[both] + 1e-300
            mean = np.average(expected[both], 0, mixture)
            squared_errors = variance[both] + np.square(expected[both] - mean)
            variance[alias] = np.average(squared_errors, 0, mixture)
            expected[alias], weights[alias] = mean, mixture.sum(axis=0)
    max_influences = np.zeros(expected.shape)
    if visits is not None:
        weights = parse_non_negative_values(env, "visits", visits, given)
        is_required &= is_supplied if np.isscalar(visits) else weights > 0
        given = np.where(weights > 0, given, np.nan)
        counts = np.fmax(weights, 1)
        variance, max_influences = variance / counts, return_variances.max_td_error / counts
    else:
        errors = parse_non_negative_values(env, "stderr", 0.0 if stderr is None else stderr, given)
        variance = np.square(errors)
        has_stderr_table = not np.isscalar(stderr) and stderr is not None
        is_required &= np.isfinite(variance) & (is_supplied | has_stderr_table)
    is_compared = ~np.isnan(given + expected) & np.isfinite(variance)
    if not (is_compared & is_required).any():  # An empty comparison must not pass.
        is_required = ~np.isnan(expected)
        is_compared = np.zeros(expected.shape, bool)
        given = np.full(expected.shape, np.nan)
    # Half of the false-positive rate is for the individual values (Bonferroni), half for the bias.
    log_inverse_risk = math.log(2 * max(is_compared.sum(), 1) / tail_probability)
    rounding = _compute_rounding_margin(expected)
    fields: Fields = {
        "given": given,
        "exact": expected,
        "margin": _compute_bernstein_margin(variance, max_influences, log_inverse_risk) + rounding,
        "absent": is_required & np.isnan(given),
    }
    if (is_pooled := is_compared & np.isfinite(given) & (weights > 0)).any():
        fractions = weights[is_pooled] / weights[is_pooled].sum()
        # The errors of all the states that one episode visits are correlated.
        length = evaluate_rewards(
            env, target, np.ones(target.shape), problem.gamma, _MAX_CORRELATION_STEPS
        ).max()
        correlated_count = min(2 * length - 1 if name == "v" else 2 * length + 1, is_pooled.sum())
        sampling_margin = _compute_bernstein_margin(
            correlated_count * fractions**2 @ variance[is_pooled],
            correlated_count * (fractions * max_influences[is_pooled]).max(),
            math.log(2 / tail_probability),
        )
        fields["bias"] = float(fractions @ (given - expected)[is_pooled])
        fields["bias_margin"] = float(sampling_margin + fractions @ rounding[is_pooled])
    return fields
