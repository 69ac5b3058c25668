"""The control problem of an MDP, whose known model gives exact variances and bounds."""

import numpy as np

from ...backends.episode_source import NO_RATIOS, EpisodeSource
from ...core.mdp import MDP
from ...core.policy import ResolvedPolicy, make_epsilon_greedy_policy
from ...core.space import Start
from ...core.standard_errors import SampleSummary, VarianceBounds
from ...estimators.mdp import alias_tables
from ...estimators.mdp.exact_variance import compute_visit_variance
from ...estimators.sampling.accumulators import AcyclicBounds
from ...estimators.step_limits import MAX_WINDOW, ReturnWindow
from ...kernels.random.alias import make_alias_sampler
from ...kernels.reducers.acyclic import MAX_EPISODE_LENGTH
from ...kernels.solvers.graph import UNREACHED
from ...kernels.sources.alias_table import TERMINAL, BehaviorArrays, fill_rows
from ...kernels.sources.sequential import StepCallback
from ...kernels.sources.sequential_mdp import TabularEnvironment, TabularSampler
from ...kernels.sources.start_states import StartPlan
from ...kernels.stats.updates import UpdateRule
from ...kernels.step_buffer import NO_HORIZON, StepLimits
from ...solvers import reachability
from ...solvers.policy_evaluation import (
    MarkovChain,
    average_over_outcomes,
    evaluate_rewards,
    find_undefined_states,
    get_next_values,
)
from ...solvers.policy_iteration import check_well_posed
from ...solvers.problem import PredictionProblem, describe_start
from ...solvers.variance import compute_variances
from .base import ControlProblem, Exploration, SequentialSource, Stage, StageSourceFactory

_MAX_SHORT_STEPS = 6  # The expected steps of any policy from any state, in a short MDP.


def is_short_acyclic(env: MDP) -> bool:
    """Return whether no state of `env` can recur, and every policy expects only a few steps."""
    return env.cached("short acyclic", lambda: _test_short_acyclic(env))


def _test_short_acyclic(env: MDP) -> bool:
    if (depth := reachability.get_max_depth(env)) is None or depth > MAX_EPISODE_LENGTH:
        return False
    expected_steps = np.zeros(len(env.states))
    for _ in range(depth):
        expected_steps = 1 + _average_next_values(env, expected_steps).max(axis=1)
    return bool(expected_steps.max() <= _MAX_SHORT_STEPS)


def _average_next_values(env: MDP, values: np.ndarray) -> np.ndarray:
    """Return each pair's expectation of `values` (states,) at the next state."""
    return average_over_outcomes(env, get_next_values(env, values))


def _make_initial_window(
    env: MDP, distances: np.ndarray, gamma: float, horizon: int | None
) -> ReturnWindow:
    """Return the first stage's window, given each state's `distances` from the start.

    Raises ValueError if `env` has no optimal policy.
    """
    depth = reachability.get_max_depth(env)
    window = env.time_limit or 0
    max_distance = int(distances.max())
    if depth and depth <= (horizon or depth):
        return ReturnWindow(gamma, None, window, max_distance, max_episode_length=depth + 1)
    if gamma == 1 and (horizon or MAX_WINDOW) >= MAX_WINDOW:
        may_loop = reachability.find_states_avoiding_termination(env)
        if not (may_loop & (distances != UNREACHED)).any():
            return ReturnWindow(gamma, None, window, max_distance, max_episode_length=NO_HORIZON)
        check_well_posed(env, distances == 0)
        steps_to_terminate = reachability.compute_distances_to(
            env, env.allowed, None, include_termination=True
        )
        window = max(window, 2 * int(steps_to_terminate.max()))
    return ReturnWindow(gamma, horizon, window, max_distance)


class _StageTable:
    """An alias table with capacity for any greedy policy. A stage refills the rows that change."""

    def __init__(self, problem: MDPProblem, exploration: Exploration) -> None:
        self.problem = problem
        self.exploration = exploration
        self._stage: Stage | None = None

    def _allocate(self) -> None:
        problem, env = self.problem, self.problem.space
        exploring_starts, off_policy, _ = self.exploration
        start_pairs = (
            problem.find_start_pairs() if exploring_starts else problem.start[:, None] * env.allowed
        )
        ratios = np.ones(1) if off_policy else NO_RATIOS
        support = BehaviorArrays(env.allowed.ravel(), start_pairs.ravel(), ratios, False)
        self._table = alias_tables.make_empty_table(env, support, one_action=exploring_starts)
        self._greedy_pairs = np.full(len(env.states), -1)

    def __call__(self, stage: Stage, greedy_pairs: np.ndarray) -> EpisodeSource:
        if (previous := self._stage) is None:
            self._allocate()
        start = self.problem.start
        has_new_starts = previous is None or stage.start_weights is not previous.start_weights
        # The table has a row for each state, and a last row for the start.
        is_changed = np.append(greedy_pairs != self._greedy_pairs, has_new_starts)
        is_changed |= previous is None or stage.epsilon != previous.epsilon
        self._greedy_pairs = greedy_pairs.copy()
        self._stage = stage
        if is_changed.any():
            behavior, ratios = self.exploration.make_behavior(greedy_pairs, stage.epsilon)
            start_weights = stage.start_weights
            if not self.exploration.exploring_starts:
                start_weights = start[:, None] * behavior.reshape(start_weights.shape)
                is_changed[-1] |= is_changed[:-1][start > 0].any()
            arrays = BehaviorArrays(behavior, start_weights.ravel(), ratios, False)
            fill_rows(self._table, self.problem.space.model, arrays, np.flatnonzero(is_changed))
        if previous is None or is_changed.any() or stage.limits != previous.limits:
            self._mean_length = alias_tables.estimate_episode_length(self._table, stage.limits)
        return alias_tables.make_source(self._table, stage.limits, self._mean_length)


class MDPProblem(ControlProblem):
    """Control of the MDP `env` from `start`."""

    space: MDP
    has_model = True
    can_start_anywhere = True

    def __init__(self, env: MDP, start: Start, gamma: float, horizon: int | None) -> None:
        self.space = env
        self.gamma = gamma
        self.horizon = horizon
        self.start = env.start_from(start)
        self.provenance = env.provenance() | {"start": describe_start(start, self.start)}
        self._distances = reachability.compute_distances_from(env, env.allowed, self.start)
        self.reachable = self._distances != UNREACHED
        self._return_window = _make_initial_window(env, self._distances, gamma, horizon)
        if self._return_window.max_episode_length:
            self.is_short_acyclic = is_short_acyclic(env)

    def make_return_window(self, exploration: Exploration) -> ReturnWindow:
        return self._return_window

    def can_terminate(self) -> bool:
        is_stuck = reachability.find_non_terminating_states(self.space, self.space.allowed)
        return not (is_stuck & self.reachable).any()

    def compute_target_variances(self, v: np.ndarray, is_visited: np.ndarray) -> np.ndarray:
        env = self.space
        step_count = self.horizon or (len(v) if self.gamma == 1 else self.window)
        # An unvisited state's value may be as large as any return, unless the horizon precedes it.
        bound = min(step_count, self.window) * np.abs(env.model.rewards).max()
        next_values = get_next_values(env, np.where(is_visited, v, bound))
        if self.horizon is not None:
            next_values *= self._distances[env.outcome_states] < self.horizon - 1
        targets = env.model.rewards + self.gamma * next_values
        td_errors = targets - average_over_outcomes(env, targets).take(env.outcome_pairs)
        return average_over_outcomes(env, np.square(td_errors))

    def make_source_factory(self, exploration: Exploration) -> StageSourceFactory:
        return _StageTable(self, exploration)

    def make_sequential_source(
        self,
        exploration: Exploration,
        start_weights: np.ndarray,
        limits: StepLimits,
        key: np.ndarray,
        callback: StepCallback | None = None,
    ) -> SequentialSource:
        model = self.space.model
        outcome_sampler = self.space.cached(
            "outcomes", lambda: make_alias_sampler(model.offsets.copy(), model.probabilities.copy())
        )
        weights = (start_weights if exploration.exploring_starts else self.start).flatten()
        start_sampler = make_alias_sampler(np.array([0, len(weights)], np.int64), weights)
        environment = TabularEnvironment(
            model, outcome_sampler, exploration.make_kernel_policy(), start_sampler
        )
        recomputes_greedy = callback is not None
        sampler = TabularSampler(
            exploration.exploring_starts, recomputes_greedy, callback or StepCallback()
        )
        return SequentialSource(sampler, environment)

    def make_transition_source(
        self, policy: np.ndarray, limits: StepLimits, mean_length: float, start_plan: StartPlan
    ) -> EpisodeSource:
        env = self.space
        start_probabilities = (self.start[:, None] * policy).ravel()
        if len(start_plan.pairs):  # An alias table draws its first pairs, in these proportions.
            counts = np.bincount(start_plan.pairs, start_plan.get_episode_counts(), policy.size)
            start_probabilities = counts / start_plan.stops[-1]
        next_states = env.next_states.astype(np.int32)
        arrays = BehaviorArrays(
            policy.flatten(), start_probabilities, NO_RATIOS, False, next_states
        )
        table = alias_tables.make_empty_table(env, arrays)
        fill_rows(table, env.model, arrays, np.arange(len(table.links)))
        return alias_tables.make_source(table, limits, mean_length)

    def get_acyclic_bounds(self) -> AcyclicBounds | None:
        depth = reachability.get_max_depth(self.space) if self.is_short_acyclic else None
        return alias_tables.get_acyclic_bounds(self.space, depth)

    def get_variance_bounds(
        self,
        policy: np.ndarray,
        behavior: np.ndarray | None,
        rule: UpdateRule,
        summary: SampleSummary,
    ) -> VarianceBounds:
        behavior_policy = None if behavior is None else ResolvedPolicy.from_probabilities(behavior)
        target_policy = ResolvedPolicy.from_probabilities(policy)
        horizon = self._return_window.horizon
        prediction = PredictionProblem(
            self.space, target_policy, behavior_policy, None, self.gamma, horizon
        )
        variances = compute_variances(prediction, rule.estimator, approximate=True)
        q_variance = variances.q.ravel()
        if rule.every_visit and not self.is_short_acyclic:
            q_variance = compute_visit_variance(variances, q_variance, summary)
        return VarianceBounds(q_variance, behavior is not None)

    def bound_future_gains(self, policy: np.ndarray, gains: np.ndarray) -> np.ndarray:
        totals = evaluate_rewards(self.space, policy, gains[:, None], self.gamma, self.horizon)
        return np.nan_to_num(self.bound_next_values(totals), nan=np.inf, posinf=np.inf)

    def bound_next_values(self, values: np.ndarray) -> np.ndarray:
        return self.gamma * _average_next_values(self.space, values)

    def bound_value_gain(self, q: np.ndarray) -> float:
        rewards = self.space.model.rewards
        is_terminal = self.space.model.successors == TERMINAL
        step_count: float = reachability.get_max_depth(self.space) or self.window
        step_count = min(step_count, 1 / (1 - self.gamma)) if self.gamma < 1 else step_count
        max_step_reward = rewards.max(initial=0, where=~is_terminal)
        max_return = step_count * max_step_reward + rewards.max(initial=0, where=is_terminal)
        return float(max_return - q[self.space.allowed].min())

    def is_non_terminating(self, greedy: np.ndarray) -> bool:
        policy = make_epsilon_greedy_policy(self.space, greedy, 0.0)
        is_undefined = find_undefined_states(self.space, policy, self.gamma)
        return self.horizon is None and bool(is_undefined[self.start > 0].any())

    def compute_truncation_risk(
        self, policy: np.ndarray, window: int, truncated_fraction: float
    ) -> tuple[np.ndarray, float]:
        env = self.space
        system = MarkovChain(env, policy).system
        is_undefined = find_undefined_states(env, policy, 1.0)
        survival = (~is_undefined).astype(np.float64)
        for step in range(window - 1):
            survival = system.multiply(survival)
            if step % 16 == 0 and survival.max() < 1e-12:
                break
        probabilities = _average_next_values(env, survival)
        typical_loss = window * np.abs(env.model.rewards).mean()
        may_not_terminate = reachability.find_pairs_entering(env, is_undefined)
        return np.where(may_not_terminate, 1.0, probabilities), typical_loss
