"""Samples transitions in stages, each directed by the model of all the steps before it."""

import math

import numpy as np

from ...backends.executor import Executor
from ...environments.empirical_mdp import find_deadline
from ...estimators.sampling.transitions import TransitionCounts, round_step_count
from ...kernels.random.streams import GOLDEN_GAMMA, make_root_key, splitmix
from ...kernels.reducers.transitions import UNKNOWN
from ...kernels.sources.start_states import NO_START_PLAN, StartPlan, make_start_plan
from ...kernels.step_buffer import StepLimits
from ..action_gaps import MIN_RETURNS
from ..problems.base import ControlProblem
from . import exploration
from .model import APPROXIMATE_SWEEPS, ActionValues, PlanningModel

_FIRST_STAGE_STEPS = 512
_GROWTH = 0.3  # A stage has this fraction of the steps so far.
# After a stage that adds a fraction of the known pairs, the growth is that fraction, up to the
# maximum. New pairs then get the mean visits before the search goes deeper. Less is ignored.
_MIN_DISCOVERY, _MAX_DISCOVERY = 0.005, 0.05

# The fraction of a stage that follows the best policy. Where episodes can resume, that only
# measures the episode length, so it gets two episodes' steps, between these limits.
_EXPLOITING_FRACTION = 0.6
_EXPLOITING_FRACTIONS_IF_RESUMED = 0.01, 0.15
_WALK_STEPS = 8
_CLOSING_ROUNDS = 3  # Each may discover new states, and each costs a solution.


class DataCollector:
    """Samples one run. After each stage, `model` and `values` are of all the steps so far.

    The first stage follows the actions `baseline`, if given, and those break ties later.

    Attributes:
        mean_length: the mean steps in an episode of the best policy so far.
    """

    model: PlanningModel
    values: ActionValues

    def __init__(
        self, problem: ControlProblem, baseline: np.ndarray | None, seed: int, executor: Executor
    ) -> None:
        self.problem = problem
        self.baseline = baseline
        self.executor = executor
        self.key = make_root_key(seed)
        shape = problem.space.allowed.shape
        self.counts = TransitionCounts(
            shape, problem.snapshot_words, executor.threads, problem.is_partially_observed
        )
        self.mean_length = float(min(problem.window, _FIRST_STAGE_STEPS // 16))
        self.step_count = 0
        self.episode_count = 0
        self._stage_steps = _FIRST_STAGE_STEPS
        self._pair_count = 0
        pairs = np.arange(math.prod(shape), dtype=np.uint64)
        self._next_words = splitmix(self.key[:1] ^ self.key[1], pairs)  # See `make_start_plan`.

    def _sample_steps(
        self, policy: np.ndarray, step_count: int, horizon: int, plan: StartPlan = NO_START_PLAN
    ) -> float:
        """Sample up to `step_count` steps under `policy`. Return the mean episode length."""
        resumed = len(plan.pairs) > 0
        # Twice the mean, so that most episodes fit in a lane, and a lane that none fits grows.
        length = horizon if resumed else min(2 * self.mean_length, horizon)
        source = self.problem.make_transition_source(
            policy, StepLimits(horizon, horizon), length, plan
        )
        stream = self.key, self.step_count
        steps, episodes = self.counts.sample(source, stream, step_count, self.executor, resumed)
        self.step_count += steps
        self.episode_count += episodes
        return steps / max(episodes, 1)

    def _resume_episodes(self, policy: np.ndarray, counts: np.ndarray, horizon: int) -> None:
        """Sample ``counts[pair]`` episodes of at most `horizon` steps from each pair."""
        pairs = np.flatnonzero(counts)
        states = self.counts.saved_states[pairs // self.model.model.action_count]
        plan = make_start_plan(pairs, counts[pairs], self._next_words[pairs], states)
        if horizon == 1:
            self._next_words[pairs] += counts[pairs].astype(np.uint64) * GOLDEN_GAMMA
        self._sample_steps(policy, horizon * int(plan.stops[-1]), horizon, plan)

    def _exploit_policy(self, step_count: int) -> None:
        policy = exploration.make_exploiting_policy(self.model, self.values.greedy)
        length = self._sample_steps(policy, step_count, self.problem.window)
        none_terminated = length == step_count
        self.mean_length = max(length, self.mean_length) if none_terminated else length

    def _walk_from_frontier(self, policy: np.ndarray, max_steps: int) -> None:
        """Sample short episodes from the pairs at the frontier, within the horizon."""
        model, walk_steps = self.model, min(_WALK_STEPS, math.ceil(self.mean_length))
        counts = exploration.allocate_walks(model, max_steps // walk_steps)
        lengths = np.full(len(counts), walk_steps)
        if model.deadline is not None:
            steps_left = model.deadline.horizon - model.deadline.min_times
            lengths = lengths.clip(max=steps_left.repeat(model.model.action_count))
        for length in np.unique(lengths[counts > 0]).tolist():
            self._resume_episodes(policy, counts * (lengths == length), length)

    def _sample_by_resuming(self, step_count: int) -> None:
        """Look for new first states, walk from the frontier, and sample single steps."""
        model, start_counts = self.model, self.counts.start_counts
        stop = self.step_count + step_count
        min_steps, max_steps = (
            fraction * step_count for fraction in _EXPLOITING_FRACTIONS_IF_RESUMED
        )
        self._exploit_policy(math.ceil(min(max(2 * self.mean_length, min_steps), max_steps)))
        policy = exploration.make_untried_first_policy(model)
        if reset_count := exploration.count_resets(start_counts, stop - self.step_count):
            self._sample_steps(policy, reset_count, 1)
        self._walk_from_frontier(policy, stop - self.step_count)
        if stop > self.step_count:
            remaining = round_step_count(stop - self.step_count, 1)
            counts = exploration.allocate_single_steps(model, self.values, start_counts, remaining)
            self._resume_episodes(policy, counts, 1)

    def _sample_from_start(self, step_count: int) -> None:
        exploiting_steps = math.ceil(_EXPLOITING_FRACTION * step_count)
        self._exploit_policy(exploiting_steps)
        if step_count > exploiting_steps:
            policy = exploration.make_count_bonus_policy(self.model, self.mean_length)
            self._sample_steps(policy, step_count - exploiting_steps, self.problem.window)

    def _update_model(self, fallback_state: int | None) -> None:
        problem, outcomes = self.problem, self.counts.get_outcomes()
        space, deadline = problem.space, None
        if problem.horizon is not None:
            deadline = find_deadline(space, outcomes, self.counts.step_ranges, problem.horizon)
        self.model = model = PlanningModel(space, outcomes, deadline, fallback_state, self.baseline)
        if problem.can_resume and UNKNOWN in model.outcomes.next_states:
            pair = int(outcomes.pairs[np.argmax(model.outcomes.next_states == UNKNOWN)])
            description = space.describe_state_action(pair)
            raise ValueError(f"step returned a state outside states= after {description}")
        self.values = model.iterate_values(problem.gamma, min(problem.window, APPROXIMATE_SWEEPS))

    def sample_untried_actions(self, max_steps: int) -> None:
        """Try each untried action of a discovered state, if `max_steps` suffice.

        One such action, in however rare a state, would leave all its predecessors undecided.
        """
        stop = self.step_count + max_steps
        for _ in range(_CLOSING_ROUNDS if self.problem.can_resume else 0):
            model = self.model
            counts = MIN_RETURNS * (model.is_untried & model.is_discovered[:, None]).ravel()
            if not 0 < counts.sum() <= stop - self.step_count:
                return
            self._resume_episodes(exploration.make_untried_first_policy(model), counts, 1)
            self._update_model(model.find_worst_state(self.values))

    def run_stage(self, max_steps: int) -> None:
        """Sample up to `max_steps` steps, and solve the model again."""
        problem, space = self.problem, self.problem.space
        step_count = min(max(self._stage_steps, int(4 * self.mean_length)), max_steps)
        if self.step_count:
            sample = self._sample_by_resuming if problem.can_resume else self._sample_from_start
            sample(step_count)
            self._update_model(self.model.find_worst_state(self.values))
        else:
            policy = exploration.make_first_policy(space, self.baseline)
            self.mean_length = self._sample_steps(policy, step_count, problem.window)
            self._update_model(None)
        pair_count = int(space.allowed[self.model.is_discovered].sum())
        discovery = 1 - self._pair_count / pair_count
        growth = min(discovery, _MAX_DISCOVERY) if discovery >= _MIN_DISCOVERY else _GROWTH
        # Solving takes time for every pair, so a stage has at least one step for each.
        self._stage_steps = max(_FIRST_STAGE_STEPS, pair_count, int(growth * self.step_count))
        self._pair_count = pair_count
