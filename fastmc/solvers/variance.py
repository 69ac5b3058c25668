"""The exact variance of an estimator's terms, including where it is infinite.

From a state, every estimator's term X and weight W follow one recursion. With p the target policy,
b the behavior policy, R = p / b, and primes for the next state,

    X = R (r V + gamma X'),    W = R V,    V = 1 - c + c W'.

The *carry* c is 1 for whole-episode estimators, gamma for discounting-aware ones and 0 for
per-decision ones. The weight's error is U = W - 1. The term's is Z = X - v for an ordinary
estimator and X - v W for a weighted one. Both have mean 0, and Z = e + R (k U' + gamma Z'), where e
is the step's own error and the coefficient k is c (r - v) + gamma v' if weighted, and otherwise
c r. With sums over actions and outcomes,

    E UU = sum b (R - 1)**2 + c**2 sum b R**2 UU'
    E UZ = sum b (R - 1) e  + c sum b R**2 (k UU' + gamma UZ')
    E ZZ = sum b e**2       + sum b R**2 (k**2 UU' + 2 k gamma UZ' + gamma**2 ZZ').

The weights b R**2 may sum to more than 1, and the sums diverge in a cycle whose spectral radius
reaches 1. Central moments, unlike raw ones, stay accurate for a small variance and a large mean.
"""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csgraph

from ..kernels.solvers.variance import UU, UZ, ZZ, V, VarianceRecursion, back_up_moments
from ..kernels.stats.estimators import Estimator, MeanReturn, WholeEpisode
from .linear_system import MACHINE_EPSILON, TOLERANCE, LinearSystem
from .policy_evaluation import (
    BACKUP_OVERHEAD,
    MAX_BACKUP_WORK,
    MarkovChain,
    evaluate_policy,
    make_horizon_error,
)
from .problem import PredictionProblem
from .reachability import find_states_reaching, get_max_depth, get_reverse_topological_order

_CRITICAL_RADIUS = 1 - 1e-10  # A spectral radius this close to 1 is 1 up to rounding.
_MAX_POWER_ITERATIONS = 100
_APPROXIMATE_BITS = 11


class Variances(NamedTuple):
    """The variances of one episode's term. Each is infinite where its sum diverges."""

    start: float  # From the start distribution.
    v: np.ndarray  # From each state.
    q: np.ndarray  # From each state-action pair.
    weight: float  # The variance of the term's weight, from the start distribution.
    max_td_error: float  # The largest magnitude in one step.


def compute_variances(
    problem: PredictionProblem, estimator: Estimator, approximate: bool = False
) -> Variances:
    """Return the variances of the terms of `estimator`, to a few digits if `approximate`."""

    def compute() -> Variances:
        with np.errstate(over="ignore", invalid="ignore"):
            variances = _MomentSolver(problem, estimator, approximate).compute_variances()
        return Variances(*map(_round_mantissa, variances)) if approximate else variances

    carry = estimator.get_carry(problem.gamma)
    key = "variances", estimator.weighted, carry, problem.gamma, problem.horizon, approximate
    return problem.cached(key, compute)


def compute_return_variances(problem: PredictionProblem) -> Variances:
    """Return the approximate variances of the return in the on-policy `problem`."""
    return compute_variances(problem, MeanReturn(), approximate=True)


def compute_importance_sampling_variances(problem: PredictionProblem, weighted: bool) -> Variances:
    """Return the variances of ordinary importance sampling, or `weighted`, in `problem`."""
    return compute_variances(problem, WholeEpisode(weighted=weighted))


def _round_mantissa(value: Any) -> Any:
    """Drop the machine-dependent low bits of the float or array `value`, for reproducibility."""
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.rint(mantissa * 2**_APPROXIMATE_BITS), exponent - _APPROXIMATE_BITS)


def _find_divergent_states(
    problem: PredictionProblem, chain: MarkovChain, excess: np.ndarray
) -> np.ndarray:
    """Return the states in strongly connected components of `chain` with spectral radius >= 1.

    `excess` is the amount by which each state's weights exceed 1.
    """
    if (
        problem.get_max_depth()
        or not excess.any()
        or chain.system.exit_probabilities.min() > 1 - _CRITICAL_RADIUS
    ):
        return np.zeros(len(excess), bool)
    entries = chain.system.matrix.tocoo(copy=True)
    count, components = csgraph.connected_components(entries, connection="strong")
    entries.data *= (components[entries.row] == components[entries.col]) / _CRITICAL_RADIUS
    # A component with no excess is on-policy, so it terminates.
    entries.data *= (np.bincount(components, excess, count) > 0)[components[entries.row]]
    matrix, x = entries.tocsr(), np.ones(len(components))
    for _ in range(_MAX_POWER_ITERATIONS):
        # Collatz and Wielandt: for any positive x, the radius lies within the range of Mx / x.
        image = matrix @ x
        diverges = np.bincount(components, image < x, count) == 0
        is_undecided = (np.bincount(components, image >= x, count) > 0) & ~diverges
        if not is_undecided.any():
            return diverges[components]
        x += image
        x = np.maximum(x / np.bincount(components, x, count)[components], 1e-300)
    # The radius is below 1 exactly when x = 1 + Mx has a positive solution.
    states = np.flatnonzero(is_undecided[components])
    submatrix = matrix[states][:, states].tocoo()
    system = LinearSystem(submatrix.row, submatrix.col, submatrix.data, 1 - submatrix.sum(axis=1))
    is_positive = system.solve(np.ones(len(states)), approximate=True) > 0
    diverges[components[states[~is_positive]]] = True
    return diverges[components]


class _MomentSolver:
    """Solves this module's equations for one `problem` and `estimator`.

    An array of moments is (states + 1, 4), with the columns V, UU, UZ and ZZ, and a last row of
    zeros for termination. Each backup also sets `q` and `max_td_error`.
    """

    def __init__(self, problem: PredictionProblem, estimator: Estimator, approximate: bool) -> None:
        self.problem = problem
        self.env = problem.env
        self.gamma = problem.gamma
        self.approximate = approximate
        self.weighted = estimator.weighted
        self.carry = estimator.get_carry(problem.gamma)
        self.q = np.empty(problem.target.size)
        self.states = np.arange(len(problem.start))
        self.recursion = VarianceRecursion(
            self.env.model,
            problem.target.flatten(),
            problem.behavior.flatten(),
            self.gamma,
            float(self.carry),
            self.weighted,
            has_values=False,
            rtol=0.0,
            max_error=0.0,
        )

    def compute_variances(self) -> Variances:
        """Return the variances from the start, from each state and from each pair."""
        problem = self.problem
        depth = get_max_depth(self.env)
        is_start = problem.start > 0
        if depth and depth <= (problem.horizon or depth):
            order = get_reverse_topological_order(self.env)
            moments = self._back_up(np.zeros((len(is_start) + 1, 4)), order)[:-1]
        elif problem.horizon:
            moments = self._solve_finite_horizon(problem.horizon)[:-1]
        else:
            moments = self._solve_infinite_horizon()[:-1]
        # The law of total variance, over the start states.
        probabilities = problem.start[is_start]
        v, uu, uz, zz = moments[is_start].T
        deviations = v - v[0] - probabilities @ (v - v[0])
        deviations = np.where(
            np.abs(deviations) > 64 * MACHINE_EPSILON * np.abs(v), deviations, 0.0
        )
        squares = zz + deviations * deviations
        if self.weighted:
            squares += deviations * deviations * np.where(deviations, uu, 0.0) + 2 * deviations * uz
        variances = probabilities @ squares, moments[:, ZZ], self.q.reshape(len(moments), -1)
        start, v, q = (np.where(np.isnan(x), np.inf, np.maximum(x, 0)) for x in variances)
        return Variances(float(start), v, q, float(probabilities @ uu), self.max_td_error)

    def _back_up(self, next_moments: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
        """Return the moments one step before `next_moments`.

        Given a reverse topological `order`, it updates them in place, which solves the equations.
        """
        moments = np.zeros(next_moments.shape) if order is None else next_moments
        states = self.states if order is None else order
        self.max_td_error = back_up_moments(self.recursion, states, next_moments, moments, self.q)
        return moments

    def _solve_finite_horizon(self, horizon: int) -> np.ndarray:
        """Return the moments with `horizon` steps left."""
        moments = np.zeros((len(self.states) + 1, 4))
        max_steps = MAX_BACKUP_WORK // (30 * (len(self.env.outcome_pairs) + BACKUP_OVERHEAD))
        for step in range(max(min(horizon, max_steps // 20), 1) if self.approximate else horizon):
            next_moments, moments = moments, self._back_up(moments)
            if np.array_equal(moments, next_moments):
                break
            if step > max_steps / 10 and horizon > max_steps:
                raise make_horizon_error(horizon)
        return moments

    def _solve_infinite_horizon(self) -> np.ndarray:
        """Return the moments with no horizon, by solving the linear system of each in turn.

        A moment's constant term is the result of a backup while that moment is still 0.
        """
        problem = self.problem
        carry = self.carry
        gamma = self.gamma
        ratios = problem.compute_importance_ratios()
        self.weights = problem.target * ratios
        self.excess = (problem.behavior * np.square(ratios - 1)).sum(axis=1)
        moments = np.zeros((len(self.states) + 1, 4))
        is_undefined = problem.find_undefined_values()[0]
        moments[:-1, V] = v = np.nan_to_num(evaluate_policy(self.env, problem.target, gamma))
        self.recursion = self.recursion._replace(has_values=True)
        if len(v) > 150:  # Larger systems use the fast solvers, whose values are less accurate.
            self.recursion = self.recursion._replace(
                rtol=64 * TOLERANCE, max_error=TOLERANCE * float(np.ptp(v))
            )
        if problem.off_policy:
            uu = self._solve_moment(self.excess, carry * carry, is_undefined)
            moments[:-1, UU] = np.where(uu < np.inf, uu, 0.0)
            constant = self._back_up(moments)[:-1, UZ]
            uz = self._solve_moment(constant, carry * gamma, is_undefined | np.isinf(uu))
            moments[:-1, UU], moments[:-1, UZ] = uu, uz
        constant = self._back_up(moments)[:-1, ZZ]
        moments[:-1, ZZ] = self._solve_moment(constant, gamma * gamma, is_undefined)
        self._back_up(moments)  # Sets q.
        return moments

    def _solve_moment(
        self, constant: np.ndarray, discount: float, is_skipped: np.ndarray
    ) -> np.ndarray:
        """Return x = `constant` + `discount` sum b R**2 x', or 0 where `is_skipped` is true.

        It is infinite in states that can reach a divergent cycle or a non-finite constant.
        """
        env = self.env
        is_taken = self.problem.target > 0
        is_active = find_states_reaching(env, is_taken, (constant != 0) & ~is_skipped) & ~is_skipped
        if not is_active.any() or discount == 0:
            return constant * is_active
        chain = MarkovChain(env, self.weights * is_active[:, None], discount, self.excess)
        diverges = _find_divergent_states(self.problem, chain, self.excess * is_active)
        is_source = (~np.isfinite(constant) | diverges) & is_active
        is_infinite = find_states_reaching(env, is_taken, is_source)
        is_finite = is_active & ~is_infinite
        if is_infinite.any():
            chain = MarkovChain(env, self.weights * is_finite[:, None], discount, self.excess)
        x = chain.solve(np.where(is_finite, constant, 0.0), approximate=self.approximate)
        return np.where(is_infinite, np.inf, x)
