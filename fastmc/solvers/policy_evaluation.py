"""Exact policy evaluation, v = r + gamma P v, and state occupancy, d = start + gamma d P.

A `policy` is an array of probabilities (states, actions). A `horizon` of None is infinite.
"""

import numpy as np

from ..core.mdp import MDP
from ..kernels.sources.alias_table import TERMINAL
from .linear_system import LinearSystem
from .reachability import find_non_terminating_states, find_states_reaching, get_max_depth

MAX_BACKUP_WORK = 10**10
"""The limit on outcomes times steps, for a horizon within which values do not converge."""
BACKUP_OVERHEAD = 2000
"""The Python overhead of one backup, in units of one outcome."""

_MAX_BACKUP_DEPTH = 64  # Up to this depth, repeated backups are exact and faster than solving.
_MAX_SQUARING_STATES = 3000
_CONVERGENCE_RTOL = 1e-13


def get_next_values(env: MDP, values: np.ndarray, terminal_value: float = 0.0) -> np.ndarray:
    """Return, for each outcome, the entry of `values` for its next state, or `terminal_value`."""
    return np.append(values, terminal_value)[env.model.successors]


def average_over_outcomes(env: MDP, by_outcome: np.ndarray) -> np.ndarray:
    """Return the expectation (states, actions) of `by_outcome` over each pair's outcomes."""
    sums = np.bincount(env.outcome_pairs, env.model.probabilities * by_outcome, env.allowed.size)
    return sums.reshape(env.allowed.shape)


def compute_mean_rewards(env: MDP) -> np.ndarray:
    """Return the expected reward (states, actions) of each state-action pair."""
    return average_over_outcomes(env, env.model.rewards)


def compute_action_values(env: MDP, v: np.ndarray, gamma: float) -> np.ndarray:
    """Return q = E[r + `gamma` `v`(s')], which is NaN for an action that is not allowed."""
    q = average_over_outcomes(env, env.model.rewards + gamma * get_next_values(env, v))
    return np.where(env.allowed, q, np.nan)


def make_horizon_error(horizon: int) -> ValueError:
    """Return the error for a `horizon` that is too long to iterate, and too short to ignore."""
    return ValueError(
        f"a horizon of {horizon:,} steps is too long to compute exactly on this MDP, whose values "
        "do not converge within the work limit; use a shorter one, or none"
    )


class MarkovChain:
    """The matrix M[s, t] = `discount` * sum over a of ``weights[s, a]`` * P(t | s, a).

    Terminating outcomes are excluded. A row of `weights` is 0, or sums to 1 plus its `excess`,
    which is passed separately since the sum's rounding could exceed the termination probability.
    """

    def __init__(
        self, env: MDP, weights: np.ndarray, discount: float = 1.0, excess: np.ndarray | float = 0.0
    ) -> None:
        self.env = env
        probabilities = discount * weights.ravel()[env.outcome_pairs] * env.model.probabilities
        terminates = env.model.successors == TERMINAL
        exits = np.bincount(env.outcome_states, probabilities * terminates, len(weights)) + (
            1 - discount - discount * excess
        )
        continues = (probabilities > 0) & ~terminates
        self.system = LinearSystem(
            env.outcome_states[continues],
            env.model.successors[continues],
            probabilities[continues],
            np.where(weights.any(axis=1), exits, 1.0),
        )

    def solve(
        self, constant: np.ndarray, step_count: int | None = None, approximate: bool = False
    ) -> np.ndarray:
        """Return the sum of M**k `constant` over k < `step_count`, or over all k for None.

        For `approximate`, see `LinearSystem.solve`.
        """
        depth, system = get_max_depth(self.env), self.system
        if not constant.any():
            return np.zeros(len(constant))
        if depth and depth <= min(step_count or depth, _MAX_BACKUP_DEPTH):
            return self._sum_by_backups(constant, depth)
        if step_count is None or (depth and depth <= step_count):
            return system.solve(constant, approximate)
        backup_cost = step_count * (len(system.probabilities) + BACKUP_OVERHEAD)
        if (
            len(constant) <= _MAX_SQUARING_STATES
            and step_count.bit_length() * len(constant) ** 3 / 50 < backup_cost
        ):
            return self._sum_by_squaring(constant, step_count)
        return self._sum_by_backups(constant, step_count)

    def _sum_by_backups(self, constant: np.ndarray, step_count: int) -> np.ndarray:
        """Add the terms of `solve` one at a time, stopping once the rest are negligible."""
        x = np.zeros(len(constant))
        term = constant
        system = self.system
        min_exit = system.exit_probabilities.min()
        max_mean_length = 1 / min_exit if min_exit > 0 else np.inf
        max_steps = MAX_BACKUP_WORK // (len(system.probabilities) + BACKUP_OVERHEAD)
        for step in range(step_count):
            x += term
            term = system.multiply(term)
            if not term.any():
                break
            if step % 64 == 63:
                max_remainder = np.abs(term).max() * min(step_count - step, max_mean_length)
                min_magnitude = np.abs(x).min(initial=np.inf, where=(x != 0) | (term != 0))
                if max_remainder <= _CONVERGENCE_RTOL * min_magnitude:
                    break
                if step > max_steps / 10 and step_count > max_steps:
                    raise make_horizon_error(step_count)
        return x

    def _sum_by_squaring(self, constant: np.ndarray, step_count: int) -> np.ndarray:
        """Compute `solve` by repeated squaring of M. Exit probabilities renormalize each row."""
        power = self.system.to_dense()
        exits = self.system.exit_probabilities
        x = np.zeros(len(constant))
        while True:
            if step_count & 1:
                x = constant + power @ x
            if not (step_count := step_count >> 1):
                return x
            constant = constant + power @ constant
            exits = exits + power @ exits
            power = power @ power
            totals = power.sum(axis=1) + exits
            power, exits = power / totals[:, None], exits / totals


def find_undefined_states(env: MDP, policy: np.ndarray, gamma: float) -> np.ndarray:
    """Return the states with no value: if `gamma` is 1, those where `policy` may not terminate."""
    if gamma < 1 or get_max_depth(env) is not None:
        return np.zeros(len(policy), bool)
    return find_states_reaching(env, policy > 0, find_non_terminating_states(env, policy > 0))


def evaluate_rewards(
    env: MDP,
    policy: np.ndarray,
    rewards_by_pair: np.ndarray,
    gamma: float,
    horizon: int | None = None,
) -> np.ndarray:
    """Return `evaluate_policy` for `rewards_by_pair` (states, actions) in place of the MDP's."""
    is_undefined = (
        np.zeros(len(policy), bool) if horizon else find_undefined_states(env, policy, gamma)
    )
    policy = policy * ~is_undefined[:, None]
    constant = (policy * rewards_by_pair).sum(axis=1)
    if len(policy) > _MAX_BACKUP_DEPTH and get_max_depth(env) is None:
        # Disconnect the states whose value is exactly 0, which then need no error bound.
        policy = policy * find_states_reaching(env, policy > 0, constant != 0)[:, None]
    return np.where(is_undefined, np.nan, MarkovChain(env, policy, gamma).solve(constant, horizon))


def evaluate_policy(
    env: MDP, policy: np.ndarray, gamma: float, horizon: int | None = None
) -> np.ndarray:
    """Return the exact v of `policy`. With no `horizon` it is NaN in `find_undefined_states`."""
    return evaluate_rewards(env, policy, compute_mean_rewards(env), gamma, horizon)


def compute_values_by_horizon(
    env: MDP, policy: np.ndarray, system: LinearSystem, horizon: int
) -> list[np.ndarray]:
    """Return v with 0 to `horizon` steps left. `system` is from the `MarkovChain` of `policy`."""
    values = [np.zeros(len(policy))]
    rewards = (policy * compute_mean_rewards(env)).sum(axis=1)
    for _ in range(horizon):
        values.append(rewards + system.multiply(values[-1]))
    return values


def compute_occupancy(
    env: MDP, policy: np.ndarray, start: np.ndarray, step_count: int = 200
) -> np.ndarray:
    """Return the expected visits to each state in the first `step_count` steps from `start`."""
    system = MarkovChain(env, policy).system
    visits = np.zeros(len(start))
    distribution = start
    for _ in range(min(step_count, get_max_depth(env) or step_count)):
        visits += distribution
        distribution = system.multiply_left(distribution)
    return visits


def solve_occupancy(system: LinearSystem, start: np.ndarray, is_defined: np.ndarray) -> np.ndarray:
    """Return approximately the d with d = `start` + d M, for the matrix M of `system`.

    States outside the mask `is_defined`, whose visits may be infinite, are left out of the chain.
    """
    is_used = is_defined[system.rows]
    columns = system.columns[is_used]
    exits = 1 - np.bincount(columns, system.probabilities[is_used], len(start))
    order = np.flatnonzero(is_used)[np.argsort(columns, kind="stable")]
    transposed = LinearSystem(
        system.columns[order], system.rows[order], system.probabilities[order], exits
    )
    return transposed.solve(start * is_defined, approximate=True)
