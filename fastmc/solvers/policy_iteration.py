"""The optimal policy, by policy iteration.

At gamma 1 the search starts from a proper policy, one that terminates with probability 1, and
changes an action only for a strictly better one. So it enters a cycle only if the value is
unbounded.

The first phase compares values directly, and takes improvements that are large relative to them.
The second finds those that rounding hides, as under a large offset in the rewards or in very long
episodes. It computes advantages from differences of values, corrected for the values' own errors.
"""

from typing import NamedTuple

import numpy as np

from ..core.mdp import MDP
from ..core.policy import make_epsilon_greedy_policy
from ..kernels.solvers import backups
from ..kernels.solvers.graph import UNREACHED
from ..kernels.sources.alias_table import TERMINAL
from . import reachability
from .linear_system import MACHINE_EPSILON
from .policy_evaluation import (
    BACKUP_OVERHEAD,
    MAX_BACKUP_WORK,
    MarkovChain,
    average_over_outcomes,
    compute_mean_rewards,
    evaluate_policy,
    get_next_values,
    make_horizon_error,
)
from .value_iteration import ValueIteration

_STOP = -1  # A pseudo-action that terminates with no reward.
_TIE_TOLERANCE = 1e-9
# In-place sweeps propagate improvements more cheaply than exact evaluations. After the kth
# evaluation there are up to k times this many.
_SWEEPS_PER_ITERATION = 6
_ROUNDING_RTOL = 16 * MACHINE_EPSILON


class UnboundedValueError(ValueError):
    """At gamma 1, some policy has an infinite expected return."""


class OptimalPolicy(NamedTuple):
    """An optimal policy and its values. At gamma 1, `v` is NaN where no policy is proper."""

    greedy: np.ndarray
    v: np.ndarray
    gaps: np.ndarray  # (states, actions): the greedy action's value minus each action's.


def solve_optimum(env: MDP, gamma: float, epsilon: float = 0.0) -> OptimalPolicy:
    """Return the best policy of `env` that takes a uniform action with probability `epsilon`."""
    return env.cached(("optimum", gamma, epsilon), lambda: _compute_optimum(env, gamma, epsilon))


def improve_policy(env: MDP, gamma: float, greedy: np.ndarray) -> np.ndarray:
    """Return the optimal actions, by policy iteration from `greedy`.

    At gamma 1, a state with no proper policy keeps its action.
    """
    usable, initial = env.allowed, greedy.copy()
    if gamma == 1:
        usable = _find_proper_actions(env, 0)
        is_greedy = make_epsilon_greedy_policy(env, greedy, 0.0) > 0
        is_trapped = reachability.find_non_terminating_states(env, is_greedy & usable)
        initial = np.where(is_trapped, _choose_terminating_actions(env, usable), greedy)
        initial = np.where(usable.any(axis=1), initial, _STOP)
    improved = _PolicyIteration(env, usable, gamma, 0.0).run(initial).greedy
    return np.where(improved == _STOP, greedy, improved)


def solve_finite_horizon(env: MDP, gamma: float, horizon: int) -> np.ndarray:
    """Return the optimal v with `horizon` steps left, over policies that depend on the time."""
    max_sweeps = MAX_BACKUP_WORK // (len(env.outcome_pairs) + BACKUP_OVERHEAD)
    iteration = ValueIteration(env.model, gamma, env.allowed.argmax(axis=1), 0.0)
    iteration.run_until(horizon if horizon <= max_sweeps else max_sweeps // 10)
    if horizon <= max_sweeps or iteration.has_converged:
        return iteration.v[:-1]
    if env.is_decision_state.any():
        raise make_horizon_error(horizon)
    return evaluate_policy(env, env.uniform_policy(), gamma, horizon)


def check_well_posed(env: MDP, start: np.ndarray) -> None:
    """Raise ValueError if `env` has no optimal policy from the distribution `start` at gamma 1."""
    _raise_if_improper(env, ~_find_proper_actions(env, 0).any(axis=1) & (start > 0))
    can_cycle = reachability.find_states_avoiding_termination(env)
    may_leave = reachability.find_pairs_with_outcome(env, ~(get_next_values(env, can_cycle) > 0))
    if (compute_mean_rewards(env)[~may_leave & can_cycle[:, None]] > 0).any():
        _raise_if_unbounded(env)


def _raise_if_improper(env: MDP, no_proper_policy: np.ndarray) -> None:
    """Raise ValueError if the mask `no_proper_policy` holds any state."""
    if no_proper_policy.any():
        state = env.get_state_labels(no_proper_policy)[0]
        raise ValueError(
            f"no policy terminates with probability 1 from state {state!r}, so its value at "
            "gamma 1 is undefined or unbounded; use a horizon or a gamma below 1"
            + reachability.make_absorbing_state_hint(env)
        )


def _raise_if_unbounded(env: MDP) -> None:
    """Raise UnboundedValueError if some policy has an infinite return at gamma 1."""
    _PolicyIteration(env, env.allowed, 1.0, 0.0).run(np.full(len(env.states), _STOP))


def _compute_optimum(env: MDP, gamma: float, epsilon: float) -> OptimalPolicy:
    usable = _find_proper_actions(env, epsilon) if gamma == 1 else env.allowed
    no_proper_policy = ~usable.any(axis=1)  # Every state allows an action, so this needs gamma 1.
    if no_proper_policy.any():
        if epsilon == 0:  # The search below would miss unbounded values in these states.
            _raise_if_unbounded(env)
        _raise_if_improper(env, no_proper_policy & (env.start > 0))
    initial = np.where(no_proper_policy, _STOP, _choose_terminating_actions(env, usable))
    greedy, v, gaps = _PolicyIteration(env, usable, gamma, epsilon).run(initial)
    greedy = np.where(no_proper_policy, env.allowed.argmax(axis=1), greedy)
    return OptimalPolicy(greedy, np.where(no_proper_policy, np.nan, v), gaps)


def _find_proper_actions(env: MDP, epsilon: float) -> np.ndarray:
    """Return the pairs after which some `epsilon`-soft policy terminates with probability 1."""
    usable = env.allowed
    while True:
        is_trapped = reachability.find_non_terminating_states(env, usable)
        if epsilon:
            return usable & ~reachability.find_states_reaching(env, usable, is_trapped)[:, None]
        usable, previous = usable & ~reachability.find_pairs_entering(env, is_trapped), usable
        if np.array_equal(usable, previous):
            return usable


def _choose_terminating_actions(env: MDP, usable: np.ndarray) -> np.ndarray:
    """Return each state's `usable` action that is likeliest to reduce the steps to termination."""
    distances = reachability.compute_distances_to(env, usable, None, include_termination=True)
    distances = np.where(distances == UNREACHED, np.inf, distances)
    is_closer = get_next_values(env, distances) < distances[env.outcome_states]
    return np.where(usable, average_over_outcomes(env, is_closer), -1).argmax(axis=1)


def _compute_postorder(env: MDP) -> np.ndarray:
    """Return the state indices of `env` in depth-first postorder."""
    state_count = len(env.states)
    order, stack = np.empty(state_count, np.int64), np.empty((2, state_count), np.int64)
    backups.compute_postorder(env.model, order, stack, np.zeros(state_count, bool))
    return order


class _PolicyIteration:
    """Policy iteration over `epsilon`-greedy policies whose greedy actions are `usable`."""

    def __init__(self, env: MDP, usable: np.ndarray, gamma: float, epsilon: float) -> None:
        self.env = env
        self.usable = usable
        self.gamma = gamma
        self.epsilon = epsilon
        self.rewards = compute_mean_rewards(env)
        self.states = np.arange(len(usable))

    def run(self, greedy: np.ndarray) -> OptimalPolicy:
        """Return the optimum, starting from the actions `greedy`, which are modified in place."""
        env = self.env
        order = _compute_postorder(env)
        visited_policies = set()
        exploration = (self.epsilon * env.uniform_policy()).ravel()
        search = backups.PolicySearch(
            self.gamma, self.epsilon, self.usable.flatten(), exploration, greedy, _TIE_TOLERANCE
        )
        while True:
            chain, v = self._evaluate_policy(greedy)
            key = hash(greedy.tobytes())
            values, unchanged_sweeps = np.append(v, 0.0), 0
            # A policy can recur only if an apparent improvement was rounding error.
            if key in visited_policies or not backups.improve_policy(
                env.model, search, order, values, values
            ):
                return self._refine_policy(greedy, chain, v)
            visited_policies.add(key)
            for _ in range(_SWEEPS_PER_ITERATION * len(visited_policies)):
                order = order[::-1].copy()
                has_changed = backups.improve_policy(env.model, search, order, values, values)
                unchanged_sweeps = 0 if has_changed else unchanged_sweeps + 1
                if unchanged_sweeps > 2:
                    break

    def _make_policy(self, greedy: np.ndarray) -> np.ndarray:
        """Return the probabilities for `greedy`, with a row of zeros for _STOP."""
        policy = make_epsilon_greedy_policy(self.env, greedy, self.epsilon)
        return policy * (greedy != _STOP)[:, None]

    def _find_trapped_states(self, greedy: np.ndarray) -> np.ndarray:
        """Return the states from which the undiscounted policy for `greedy` never terminates."""
        if self.gamma < 1 or reachability.get_max_depth(self.env):
            return np.zeros(len(greedy), bool)
        is_taken, stops = self._make_policy(greedy) > 0, greedy == _STOP
        return reachability.compute_distances_to(self.env, is_taken, stops, True) == UNREACHED

    def _evaluate_policy(self, greedy: np.ndarray) -> tuple[MarkovChain, np.ndarray]:
        """Return the chain and the exact v of the policy for `greedy`."""
        if (is_trapped := self._find_trapped_states(greedy)).any():
            state = self.env.get_state_labels(is_trapped)[0]
            raise UnboundedValueError(
                f"the optimal value is unbounded: from state {state!r} "
                "a policy has an infinite return; use a horizon or a gamma below 1"
            )
        policy = self._make_policy(greedy)
        chain = MarkovChain(self.env, policy, self.gamma)
        return chain, chain.solve((policy * self.rewards).sum(axis=1))

    def _compute_gains(self, greedy: np.ndarray, chain: MarkovChain, v: np.ndarray) -> np.ndarray:
        """Return each action's advantage over `greedy`, or 0 where rounding could explain it.

        `chain` and `v` come from `_evaluate_policy`. An action that is not usable gets -inf.
        """
        env = self.env
        gamma = self.gamma
        policy = self._make_policy(greedy)
        terminates = env.model.successors == TERMINAL
        exits = np.where(terminates, 1.0, 1 - gamma)

        def compute_advantages(
            rewards: np.ndarray | float, x: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            """Return E[r + gamma x' - x], from the differences x' - x, and its terms' magnitude."""
            current = x[env.outcome_states]
            change = gamma * np.where(terminates, 0.0, x[env.model.successors] - current)
            net = rewards - exits * current  # At termination, this is exact where it is small.
            magnitudes = np.abs(net) + np.abs(change) + (exits < 1) * exits * np.abs(current)
            return average_over_outcomes(env, net + change), average_over_outcomes(env, magnitudes)

        gains, magnitudes = compute_advantages(env.model.rewards, v)
        # One step of iterative refinement gives the rounding error of v.
        v_correction = chain.solve((policy * gains).sum(axis=1), approximate=True)
        corrections, correction_magnitudes = compute_advantages(0.0, v_correction)
        gains = gains + corrections
        noise = _ROUNDING_RTOL * magnitudes + 1e-3 * correction_magnitudes
        has_action = (greedy != _STOP)[:, None]
        gains = gains - has_action * gains[self.states, greedy, None]
        noise = noise + has_action * noise[self.states, greedy, None]
        return np.where(self.usable, np.where(np.abs(gains) > noise, gains, 0.0), -np.inf)

    def _refine_policy(
        self, greedy: np.ndarray, chain: MarkovChain, v: np.ndarray
    ) -> OptimalPolicy:
        """Run the second phase from `greedy`. Of equally good policies, return the earliest."""
        gains, visited_policies = self._compute_gains(greedy, chain, v), set()
        best = OptimalPolicy(greedy, v, np.maximum(-gains, 0))
        while (can_improve := gains.max(axis=1) > 0).any():
            if (key := hash(greedy.tobytes())) in visited_policies:
                break
            visited_policies.add(key)
            proposed = np.where(can_improve, gains.argmax(axis=1), greedy)
            # A change that closes a cycle is undone: a gain this small cannot be told from a tie.
            while (is_undone := self._find_trapped_states(proposed) & (proposed != greedy)).any():
                proposed[is_undone] = greedy[is_undone]
            greedy = proposed
            chain, v = self._evaluate_policy(proposed)
            gains = self._compute_gains(greedy, chain, v)
            if (v > best.v + _ROUNDING_RTOL * np.abs(v)).any():
                best = OptimalPolicy(greedy, v, np.maximum(-gains, 0))
        return best
