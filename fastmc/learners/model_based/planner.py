"""Finds the best policy of an empirical MDP.

With no horizon that is the exact solver's optimum. A stationary policy cannot see the steps left,
so under a horizon the candidates are the best first actions for several shorter ones, and the
model's value from the start chooses among them.
"""

from contextlib import suppress

import numpy as np

from ...core.policy import make_epsilon_greedy_policy
from ...solvers.discounting import compute_effective_horizon
from ...solvers.linear_system import TOLERANCE
from ...solvers.policy_evaluation import MAX_BACKUP_WORK, evaluate_policy
from ...solvers.policy_iteration import UnboundedValueError, improve_policy
from .model import APPROXIMATE_SWEEPS, APPROXIMATE_TOLERANCE, PlanningModel

_HORIZON_DIVISORS = 16, 4, 2, 1  # Most of an episode has fewer steps left than its start has.
_PLANNING_TOLERANCE = 1e-13
_MAX_ITERATION_WORK = MAX_BACKUP_WORK // 10  # Outcomes times sweeps.


def _solve_infinite_horizon(model: PlanningModel, gamma: float, greedy: np.ndarray) -> np.ndarray:
    """Improve `greedy` to the optimum by policy iteration."""
    greedy = greedy.copy()
    states = model.visited_states
    greedy[states] = improve_policy(model.mdp, gamma, greedy[states])
    return greedy


def plan_horizons(model: PlanningModel, gamma: float, horizon: int) -> list[np.ndarray]:
    """Return the best first actions for `horizon` steps, then those for fractions of it.

    Where value iteration would take too long, a discount of the same mean length replaces the
    horizon.
    """
    iteration = model.make_iteration(gamma, _PLANNING_TOLERANCE)
    max_sweeps = _MAX_ITERATION_WORK // len(model.model.successors)
    policies = []
    for step_count in sorted({horizon // divisor for divisor in _HORIZON_DIVISORS} - {0}):
        iteration.run_until(min(step_count, max_sweeps))
        greedy = iteration.greedy.copy()
        if step_count > max_sweeps and not iteration.has_converged:
            greedy = _solve_infinite_horizon(model, gamma * (1 - 1 / step_count), greedy)
        policies.append(greedy)
    return policies[::-1]


def plan_policy(
    model: PlanningModel, start_weights: np.ndarray, gamma: float, horizon: int | None
) -> np.ndarray:
    """Return the action indices that maximize the model's value from `start_weights`."""
    if horizon is None or horizon >= compute_effective_horizon(gamma):
        iteration = model.make_iteration(gamma, APPROXIMATE_TOLERANCE)
        iteration.run_until(APPROXIMATE_SWEEPS)
        if gamma < 1:
            return _solve_infinite_horizon(model, gamma, iteration.greedy)
        with suppress(UnboundedValueError):
            return _solve_infinite_horizon(model, gamma, iteration.greedy)
        return iteration.greedy  # Sampling noise can give the model a cycle of positive reward.
    policies = plan_horizons(model, gamma, horizon)
    if model.deadline is not None and model.deadline.is_observed:
        return policies[0]
    states = model.visited_states
    distinct = list({greedy.tobytes(): greedy for greedy in policies}.values())
    if len(distinct) == 1:
        return distinct[0]
    mdp = model.mdp
    values = np.array(
        [
            start_weights[states]
            @ evaluate_policy(mdp, make_epsilon_greedy_policy(mdp, x[states], 0), gamma, horizon)
            for x in distinct
        ]
    )
    return distinct[np.argmax(values >= values.max() - TOLERANCE * abs(values.max()))]
