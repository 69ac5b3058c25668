"""The empirical MDP as `control` uses it: its value iteration, and its sampling variances."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.mdp import MDP
from ...core.mdp_builder import MDPParts
from ...core.space import Space
from ...environments.empirical_mdp import Deadline, EmpiricalMDP, Outcomes
from ...kernels.sources.alias_table import TERMINAL
from ...solvers.value_iteration import ValueIteration
from ..action_gaps import UNOBSERVED_COUNT

APPROXIMATE_TOLERANCE, APPROXIMATE_SWEEPS = 1e-5, 300
"""The limits of value iteration where its result only directs sampling, or is a first guess."""


class ActionValues(NamedTuple):
    """The result of value iteration."""

    greedy: np.ndarray
    v: np.ndarray  # (states + 1,). The last is 0, for termination.
    q: np.ndarray  # -inf for an untried action.
    gamma: float


class TargetVariances(NamedTuple):
    """Two parts of the variance (states, actions) of a pair's target.

    `unobserved` allows for an outcome that a pair has not shown. By the rule of three it may have
    probability 3 / visits, and it may be `max_deviation` from the pair's mean: as far as any
    outcome of any pair has been from its own.
    """

    sampled: np.ndarray
    unobserved: np.ndarray
    max_deviation: float

    @property
    def total(self) -> np.ndarray:
        """The sum of both parts."""
        return np.asarray(self.sampled + self.unobserved)


class PlanningModel(EmpiricalMDP):
    """An empirical MDP in which a step into a state with no data leads to `fallback_state`.

    By default that is the first visited state. `default_actions` break ties.

    Attributes:
        is_tried, is_untried: masks (states, actions) of the allowed actions.
        visited_states: the indices of the states that have data.
        is_discovered: the mask of those, and of any others that a step has entered.
        is_frontier: the outcomes of `model` that lead to `fallback_state` for lack of data.
    """

    def __init__(
        self,
        space: Space,
        outcomes: Outcomes,
        deadline: Deadline | None,
        fallback_state: int | None = None,
        default_actions: np.ndarray | None = None,
    ) -> None:
        if fallback_state is None:
            fallback_state = int(outcomes.pairs[0]) // len(space.actions)
        super().__init__(space, outcomes, deadline, fallback_state)
        self.is_tried = self.visits > 0
        self.is_untried = space.allowed & ~self.is_tried & ~space.terminal[:, None]
        self.visited_states = np.flatnonzero(self.is_visited)
        next_states = self.used_outcomes.next_states
        self.is_discovered = self.is_visited.copy()
        self.is_discovered[next_states[next_states >= 0]] = True
        self.is_frontier = self.is_outside_data[self.is_used]
        most_visited = np.where(
            self.is_visited, self.visits.argmax(axis=1), space.allowed.argmax(axis=1)
        )
        self.default_actions = most_visited
        if default_actions is not None:
            is_usable = self.is_tried[np.arange(len(most_visited)), default_actions]
            self.default_actions = np.where(
                is_usable | ~self.is_visited, default_actions, most_visited
            )

    def average_by_pair(self, by_outcome: np.ndarray) -> np.ndarray:
        """Return the expectation (states, actions) of an array over the outcomes of `model`."""
        return self.sum_by_pair(self.model.probabilities * by_outcome)

    def make_iteration(
        self, gamma: float, tolerance: float, rewards: np.ndarray | None = None
    ) -> ValueIteration:
        """Return value iteration on the model, with `rewards` in place of its own if given."""
        model = self.model if rewards is None else self.model._replace(rewards=rewards)
        return ValueIteration(model, gamma, self.default_actions, tolerance)

    def iterate_values(
        self, gamma: float, step_count: int, rewards: np.ndarray | None = None
    ) -> ActionValues:
        """Return approximately the best first actions with `step_count` steps left."""
        iteration = self.make_iteration(gamma, APPROXIMATE_TOLERANCE, rewards)
        iteration.run_until(step_count)
        model, v = iteration.model, iteration.v
        q = self.average_by_pair(model.rewards + gamma * v[model.successors])
        return ActionValues(iteration.greedy, v, np.where(self.is_tried, q, -np.inf), gamma)

    def find_worst_state(self, values: ActionValues) -> int:
        """Return the visited state with the lowest of `values`."""
        return int(self.visited_states[values.v[self.visited_states].argmin()])

    @cached_property
    def mdp(self) -> MDP:
        """The model over `visited_states`, numbered in order."""
        model, indices = self.model, np.cumsum(self.is_visited) - 1
        states, actions = np.divmod(self.used_outcomes.pairs, model.action_count)
        terminates = model.successors == TERMINAL
        parts = MDPParts(
            states=range(len(self.visited_states)),
            actions=range(model.action_count),
            pairs=indices[states] * model.action_count + actions,
            probabilities=model.probabilities,
            next_states=np.where(terminates, -1, indices[model.successors]),
            rewards=model.rewards,
            terminated=terminates,
        )
        return MDP(parts, None, None, "empirical")

    def estimate_variances(self, v: np.ndarray, gamma: float) -> TargetVariances:
        """Return the variances of the target r + `gamma` v(s')."""
        model, used = self.model, self.used_outcomes
        targets = model.rewards + gamma * v[model.successors]
        td_errors = targets - self.average_by_pair(targets).take(used.pairs)
        squares = self.sum_by_pair(used.counts * td_errors**2 + used.squared_deviations)
        deviations = np.maximum(
            td_errors + (used.max_rewards - used.rewards),
            (used.rewards - used.min_rewards) - td_errors,
        )
        max_deviation = deviations.max(initial=0, where=~self.is_frontier)
        if self.visits.max() < 2:
            max_deviation = np.ptp(targets)
        visits = self.visits.clip(1)
        unobserved = (UNOBSERVED_COUNT * max_deviation) ** 2 / visits
        return TargetVariances(squares / visits, unobserved, float(max_deviation))
