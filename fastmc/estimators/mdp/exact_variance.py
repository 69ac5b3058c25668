"""Computes from an MDP's probabilities the variance that an estimate should have.

A sample that lacks a rare outcome underestimates its own variance. The exact variance corrects the
standard error in that case. The estimate itself never changes.
"""

import math

import numpy as np

from ...core.mdp import MDP
from ...core.standard_errors import SampleSummary, VarianceBounds
from ...kernels.sources.alias_table import TERMINAL
from ...kernels.stats.estimators import Estimator, MeanReturn
from ...solvers.policy_evaluation import evaluate_policy
from ...solvers.problem import PredictionProblem
from ...solvers.reachability import find_reachable_states, get_max_depth
from ...solvers.variance import Variances, compute_variances

# If the sample's sum of squares equals this many of the largest possible terms, none is missing.
_MIN_EXTREME_TERMS = 100


def _compute_reward_bounds(env: MDP) -> tuple[float, float, float]:
    """Return the terminal rewards' range, the largest other |reward|, and min P(termination)."""
    rewards = env.model.rewards
    is_terminal = env.model.successors == TERMINAL
    exit_probabilities = np.bincount(
        env.outcome_pairs, env.model.probabilities * is_terminal, env.allowed.size
    )
    return (
        rewards.max(initial=0, where=is_terminal) - rewards.min(initial=0, where=is_terminal),
        np.abs(rewards).max(initial=0, where=~is_terminal),
        exit_probabilities[env.allowed.ravel()].min(),
    )


def _is_sample_variance_reliable(problem: PredictionProblem, summary: SampleSummary) -> bool:
    """Return whether no missing term could matter. Most on-policy calls then skip the solver."""
    if problem.off_policy:
        return False
    env = problem.env
    return_range, max_step_reward, min_exit_probability = env.cached(
        "reward bounds", lambda: _compute_reward_bounds(env)
    )
    if max_step_reward:
        decay_rate = 1 - problem.gamma * (1 - min_exit_probability)
        max_steps = min(problem.horizon or np.inf, get_max_depth(env) or np.inf)
        effective_steps = min(max_steps, 1 / decay_rate if decay_rate > 0 else np.inf)
        return_range += 2 * max_step_reward * effective_steps
    return bool(
        (summary.stderr * summary.term_count).min() > _MIN_EXTREME_TERMS**0.5 * return_range
    )


def compute_start_variance(
    problem: PredictionProblem, estimator: Estimator, summary: SampleSummary
) -> VarianceBounds:
    """Return the exact variance of `estimator` at the start, or 0 if `summary` needs no check."""
    if _is_sample_variance_reliable(problem, summary):
        return VarianceBounds(exact_variance=0.0)
    variances = compute_variances(problem, estimator, approximate=True)
    return VarianceBounds(variances.start, problem.off_policy)


def compute_visit_variance(
    variances: Variances, first_visit_variance: np.ndarray, summary: SampleSummary
) -> np.ndarray:
    """Return the variance per visit of an every-visit estimator.

    An episode's visits are correlated, which `summary` shows unless the variance comes from a few
    rare TD errors. In that case each episode is assumed to repeat its TD error at every visit.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        threshold = _MIN_EXTREME_TERMS / 4 * variances.max_td_error**2
        is_rare = summary.ess * first_visit_variance < threshold
    repeats = np.maximum(summary.term_count, 1) / np.maximum(summary.ess, 1)
    inflated = first_visit_variance * np.maximum(2 * repeats - 1, 1)
    return np.where(is_rare, inflated, first_visit_variance)


def compute_difference_variance(
    problem_a: PredictionProblem, problem_b: PredictionProblem, horizon: int, summary: SampleSummary
) -> VarianceBounds:
    """Bound the variance and the largest term of the paired difference of two policies' returns.

    The exact variance of their coupling is unknown, but it is at most (sd_a + sd_b)**2.
    """
    env, problems = problem_a.env, (problem_a, problem_b)
    is_reached = problem_a.cached(
        ("reachable", horizon),
        lambda: find_reachable_states(env, problem_a.target > 0, problem_a.start, horizon),
    )
    if np.array_equal(problem_a.target[is_reached], problem_b.target[is_reached]):
        return VarianceBounds(exact_variance=0.0)
    estimator = MeanReturn(discounted=problem_a.gamma < 1)
    variances = [compute_variances(problem, estimator, approximate=True) for problem in problems]
    v_a, v_b = (
        evaluate_policy(env, problem.target, problem.gamma, problem.horizon) for problem in problems
    )
    max_gap = np.abs(np.nan_to_num((v_a - v_b)[is_reached])).max()
    # In single precision, since the solvers' last digits differ between machines.
    max_term = np.float32(sum(variance.max_td_error for variance in variances) + max_gap)
    max_variance = sum(math.sqrt(variance.start) for variance in variances) ** 2
    return VarianceBounds(
        max_influence=float(max_term) / summary.term_count, max_variance=max_variance
    )
