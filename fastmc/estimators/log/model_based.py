"""Computes a policy's value on the MDP that is fitted to a log, with jackknife influences.

The jackknife omits each block of the log in turn. To first order that needs no new fit: a step's
influence is its TD error, r + gamma * v' - q, times the target's discounted occupancy of its
state-action pair, over the pair's remaining step count. TD errors are uncorrelated, so a block may
be part of an episode.
"""

import numpy as np

from ...core.standard_errors import compute_student_factors
from ...environments.logs.counts import FittedMDP, LogCounts
from ...solvers import policy_evaluation
from ...solvers.discounting import compute_effective_horizon
from ...solvers.reachability import find_reachable_states
from .problem import LogProblem

_MAX_STORED_VALUES = 1 << 26
_MIN_JACKKNIFE_BLOCKS = 1024  # With this many, the standard error's own noise is about 2%.


class FittedModel:
    """The fitted MDP of `problem`.

    Attributes:
        requested_target: the target policy, or the estimated behavior if there is none.
        target: that policy, renormalized over the logged actions.
        takes_unlogged_action: a mask of the states in which the two differ.
    """

    def __init__(self, problem: LogProblem) -> None:
        self.problem = problem
        self.gamma = problem.gamma
        self.horizon = problem.horizon or problem.full_log.horizon
        self.counts = counts = LogCounts(problem.full_log, self.horizon)
        self.empirical = counts.empirical
        self.outcomes = counts.empirical.outcomes
        self.env = env = FittedMDP(counts)
        self.first_states = problem.log.first_states
        self.start = np.bincount(self.first_states, minlength=len(env.states)) / len(problem.log)
        self.requested_target = (
            problem.target if problem.target is not None else problem.estimate_behavior()
        )
        logged = self.requested_target * (env.visits > 0)
        totals = logged.sum(axis=1, keepdims=True)
        self.target = np.where(totals > 0, logged / totals.clip(1e-300), env.uniform_policy())
        self.takes_unlogged_action = totals.ravel() < 1 - 1e-9

    def find_support_violation(self) -> str | None:
        """Return a `reason` that names a pair at which the target leaves the data, or None."""
        env, empirical = self.env, self.empirical
        pairs, next_states = self.outcomes[:2]
        is_reached = find_reachable_states(env, self.target > 0, self.start, self.horizon)
        # A truncation may also lead to a state in which no action was logged.
        is_taken = (self.target * is_reached[:, None]).take(pairs) > 0
        if self.problem.target is not None and self.horizon is None:
            is_reached[next_states[is_taken & ~empirical.is_used & (next_states >= 0)]] = True
        if not (is_violation := is_reached & self.takes_unlogged_action).any():
            if self.horizon or not (is_censored := is_taken & empirical.is_outside_data).any():
                return None
            pair = env.describe_state_action(int(pairs[is_censored.argmax()]))
            return (
                f"the log never shows where {pair} leads if it does not terminate; log next_state"
            )
        state = int(is_violation.argmax())
        if (unlogged := self.requested_target[state] * (env.visits[state] == 0)).any():
            pair = env.describe_state_action(state * len(env.actions) + int(unlogged.argmax()))
        else:
            pair = f"an action that is nowhere in the log, in state {env.states[state]!r}"
        return f"the target takes {pair}, whose outcome the log does not show; log it too"

    def _compute_td_errors(self, next_v: np.ndarray) -> np.ndarray:
        """Return r + gamma * v' - q for each outcome, where v' comes from `next_v` (states,)."""
        pairs, next_states, _, rewards = self.outcomes[:4]
        q = np.nan_to_num(policy_evaluation.compute_action_values(self.env, next_v, self.gamma))
        next_values = np.where(next_states < 0, 0.0, next_v[next_states.clip(0)])
        td_errors = rewards + self.gamma * next_values - q.take(pairs)
        return np.asarray(td_errors * self.empirical.is_used)

    def solve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return v, each pair's discounted occupancy, and each outcome's occupancy * TD error."""
        env, target, horizon, pairs = self.env, self.target, self.horizon, self.outcomes.pairs
        system = policy_evaluation.MarkovChain(env, target, self.gamma).system
        if horizon is None or horizon >= compute_effective_horizon(self.gamma):
            v = policy_evaluation.evaluate_policy(env, target, self.gamma)
            by_state = policy_evaluation.solve_occupancy(system, self.start, ~np.isnan(v))
            occupancy = by_state[:, None] * target
            return v, occupancy, occupancy.take(pairs) * self._compute_td_errors(np.nan_to_num(v))
        if horizon * (len(self.start) + policy_evaluation.BACKUP_OVERHEAD) > _MAX_STORED_VALUES:
            raise policy_evaluation.make_horizon_error(horizon)
        values = policy_evaluation.compute_values_by_horizon(env, target, system, horizon)
        distribution = self.start
        occupancy, weighted_errors = np.zeros(target.shape), np.zeros(len(pairs))
        for next_v in values[-2::-1]:
            step_occupancy = distribution[:, None] * target
            occupancy += step_occupancy
            weighted_errors += step_occupancy.take(pairs) * self._compute_td_errors(next_v)
            distribution = system.multiply_left(distribution)
        return values[-1], occupancy, weighted_errors

    def _get_block_offsets(self) -> np.ndarray:
        """Return each jackknife block's first step. Few and ungrouped episodes are subdivided."""
        log = self.problem.full_log
        if len(log) >= _MIN_JACKKNIFE_BLOCKS or log.groups is not None:
            return log.offsets[:-1]
        block_steps = -(-log.steps // _MIN_JACKKNIFE_BLOCKS)
        return np.union1d(log.offsets[:-1], np.arange(0, log.steps, block_steps))

    def compute_influences(self) -> tuple[float, np.ndarray, float]:
        """Return `(value, influences, unobserved_influence)`.

        These are the plug-in estimate, each block's jackknife influence, and a bound on the
        influence of a transition that the log lacks.
        """
        v, occupancy, weighted_errors = self.solve()
        log, visits, outcome_indices = (
            self.problem.full_log,
            self.env.visits,
            self.counts.outcome_indices,
        )
        value = float(self.start[self.start > 0] @ v[self.start > 0])
        pairs, is_used = self.outcomes.pairs, self.empirical.is_used
        error_sums = self.empirical.sum_by_pair((weighted_errors * self.outcomes.counts)[is_used])
        weighted_errors -= (error_sums / visits.clip(1)).take(pairs) * is_used
        other_visits = (visits - 1).clip(1).take(pairs)
        step_influences = (weighted_errors / other_visits).take(outcome_indices)
        if self.counts.merges_rewards:
            reward_weights = occupancy.take(pairs) * is_used / other_visits
            reward_noise = log.rewards - self.outcomes.rewards.take(outcome_indices)
            step_influences += reward_weights.take(outcome_indices) * reward_noise
        # The start distribution has one sample per episode, however many steps there are.
        start_count = len(self.first_states)
        student_factor = compute_student_factors(np.array([start_count], float))
        start_scale = student_factor / max(start_count * (start_count - 1), 1) ** 0.5
        first_steps = log.offsets[:-1][self.problem.selection]
        step_influences[first_steps] += (v[self.first_states] - value) * start_scale
        # Any pair may have an unobserved outcome, with the largest TD error that any pair has.
        with np.errstate(all="ignore"):
            max_td_error = np.nanmax(np.abs(weighted_errors / occupancy.take(pairs)), initial=0)
        squares = np.square(occupancy / visits.clip(1) * (max_td_error or np.ptp(log.rewards)))
        unobserved_influence = max(squares.max(), np.sum(squares / visits.clip(1))) ** 0.5
        influences = np.add.reduceat(step_influences, self._get_block_offsets())
        return value, influences, float(unobserved_influence)
