"""Online control: at each step, the policy is epsilon-greedy for the current q."""

import math
from collections.abc import Callable
from copy import copy
from typing import cast

import numpy as np

from ...backends.executor import Executor
from ...core.results.base import Fields
from ...estimators.base import EvaluationSpec
from ...estimators.sampling.accumulators import make_discount
from ...estimators.sampling.registry import make_kernel_estimator
from ...estimators.visits import as_read_only
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.random.streams import make_root_key
from ...kernels.reducers.logged import EpisodeLog
from ...kernels.reducers.online import (
    ConstantStepRule,
    EpisodeChunk,
    GreedyPolicy,
    OnlineControl,
    Progress,
    get_step_limit,
    make_span,
    record_checkpoint,
)
from ...kernels.sources.sequential import ControlJob, StepCallback, Workspace, open_sampler_stream
from ...kernels.sources.sequential_simulator import WARM_UP_EPSILON
from ...kernels.stats.moments import CONTRIBUTORS, FIELD_COUNT
from ...kernels.stats.updates import FixedHorizon, Span, Steps, UpdateRule
from ...kernels.step_buffer import MAX_STEPS, MAX_STEPS_EXCEEDED, StepLimits
from ..monte_carlo.base import MonteCarloLearner
from ..monte_carlo.options import ControlOptions
from ..monte_carlo.updaters import allocate_steps, initialize_action_values
from ..problems.base import SequentialSource
from .values import OnlineValues, make_training_fields
lazy from ...environments.simulator.python_rollout import LaneRecord, PythonRollout

_CHUNK_EPISODES = 1 << 16  # The schedules are evaluated for this many at once.

type ChunkRunner = Callable[[np.ndarray, EpisodeChunk], Progress]
"""Learns from the first episodes of a chunk, given a step size for each."""


class _Run:
    """The values and the greedy policy of one run from `seed`.

    Attributes:
        window_limits: the truncation for a policy that may never terminate.
        limits: the truncation now in force.
        warm_up_steps: the mean unrecorded steps before an episode, which `make_runner` sets.
    """

    def __init__(self, options: ControlOptions, seed: int) -> None:
        self.options = options
        self.key = make_root_key(seed)
        window = copy(options.return_window)
        window.lengthen()
        self.discount = make_discount(options.gamma, window.horizon)
        # With a horizon, the built-in rule samples on until late visits have complete returns too.
        self.window_limits = window.get_limits()
        if options.updates.user_rule is not None or not window.horizon:
            max_length = window.horizon or self.window_limits.horizon
            self.window_limits = StepLimits(max_length, max_length)
        estimator = make_kernel_estimator("weighted", options.gamma, options.off_policy)
        rule = (FixedHorizon if window.horizon else UpdateRule)(estimator, False)
        self.values = OnlineValues(options.updates, self.discount, ConstantStepRule(rule, True))
        self.values.q[~options.space.allowed] = -np.inf
        greedy_pairs = initialize_action_values(options, self.key).greedy
        self.policy = GreedyPolicy(self.values.q.ravel(), greedy_pairs)
        self.limits = self.window_limits
        self.warm_up_steps = 0
        # An `on_step` rule can leave a loop within the episode, so it needs no truncation to learn.
        may_loop = not window.horizon and not window.max_episode_length
        if self.values.rule.is_per_step and may_loop and options.problem.can_terminate():
            self.limits = StepLimits(MAX_STEPS, MAX_STEPS)

    def get_greedy_actions(self) -> np.ndarray:
        """Return each state's greedy action index. A tie keeps the previous action."""
        q, previous = self.values.q, self.policy.greedy
        is_beaten = self.policy.q[previous] < q.max(axis=1)
        return np.where(is_beaten, q.argmax(axis=1), previous % q.shape[1])

    def make_runner(self) -> ChunkRunner:
        """Return the function that samples and learns, in a kernel or in Python."""
        options, values, capacity = self.options, self.values, self.limits.horizon
        start_weights = options.problem.find_start_pairs().astype(np.float64)
        callback = cast(StepCallback, values.rule) if values.rule.is_per_step else StepCallback()
        source = options.problem.make_sequential_source(
            options.exploration, start_weights, self.limits, self.key, callback
        )
        self.warm_up_steps = source.warm_up // 2
        if not isinstance(source, SequentialSource):
            return _PythonRunner(self, source).run_chunk
        values.supervisor.wrap(source.supervisor)
        stream, unused = open_sampler_stream(self.key, 0), np.empty(0)
        workspace = Workspace(
            stream, allocate_steps(capacity), values.visits.ravel(), unused, unused
        )
        program = OnlineControl(source.sampler, values.rule, options.off_policy)
        kernel = specialize_kernel(OnlineControl.run_chunk, program)
        environment, action_count = source.environment, len(options.space.actions)

        def run_chunk(step_sizes: np.ndarray, chunk: EpisodeChunk) -> Progress:
            job = ControlJob(environment, action_count, self.discount, self.limits, 1, 0.0)
            state = values.get_update_state(step_sizes, 0 if values.rule.is_per_step else capacity)
            greedy = self.policy.greedy
            progress: Progress = values.supervisor.run(
                lambda: kernel(job, state, greedy, workspace, chunk)
            )
            values.episode_count += progress.episode_count
            return progress

        return run_chunk


class _PythonRunner:
    """Learns from a Python simulator's `rollout`, for which it is the `action_probabilities`."""

    def __init__(self, run: _Run, rollout: PythonRollout) -> None:
        self.run = run
        self.rollout = rollout
        self.exploration_probabilities = run.options.exploration.probabilities
        self.action_count = self.exploration_probabilities.shape[1]
        self.epsilon = 0.0
        self.step_size = 0.0
        self._ratio = 1.0  # Of the last action.
        self._pending_lane: LaneRecord | None = None  # `on_step` has not had its last step.
        rollout.action_probabilities = self
        if run.values.rule.is_per_step:
            rollout.on_action = self._record_action

    def _get_target_probabilities(self, state: int) -> np.ndarray:
        """Return the greedy policy's probabilities in `state`. `on_step` breaks ties at random."""
        row = self.run.values.q[state]
        greedy = self.run.policy.greedy
        if row[greedy[state] % len(row)] < row.max():
            greedy[state] = state * len(row) + row.argmax()
        is_best = row == row.max()
        if not self.run.values.rule.is_per_step:
            is_best = np.arange(len(row)) == greedy[state] % len(row)
        return np.asarray(is_best / is_best.sum())

    def __getitem__(self, index: tuple[int, int]) -> np.ndarray:
        """Return the behavior's probabilities for `index`, which is (mode, state).

        The modes are 0 within an episode, 1 for an exploring start, and 2 for the warm-up.
        """
        mode, state = index
        if self._pending_lane is not None and not self.run.values.reads_next_action:
            self._learn_pending_step(state, -1)
        if self.run.options.space.terminal[state]:  # No action is allowed.
            return np.full(self.action_count, np.nan)
        epsilon = (self.epsilon, 1, WARM_UP_EPSILON)[mode]
        return np.asarray(
            epsilon * self.exploration_probabilities[state]
            + (1 - epsilon) * self._get_target_probabilities(state)
        )

    def _compute_ratio(self, pair: int) -> float:
        if not self.run.options.off_policy:
            return 1.0
        state, action = divmod(pair, self.action_count)
        return float(self._get_target_probabilities(state)[action] / self[0, state][action])

    def _learn_pending_step(self, next_state: int, next_action: int) -> None:
        """Pass the last step of `_pending_lane` to the `on_step` rule, if it has not had it."""
        if (lane := self._pending_lane) is not None:
            self._pending_lane = None
            step = lane.pairs[-1], lane.rewards[-1], self._ratio
            self.run.values.learn_step(*step, next_state, next_action, self.step_size)

    def _record_action(self, lane: LaneRecord, pair: int, time: int) -> None:
        """Handle the action of `pair`, which has been drawn and not yet taken."""
        ratio = self._compute_ratio(pair)
        self._learn_pending_step(*divmod(pair, self.action_count))
        self._pending_lane, self._ratio = lane, ratio
        self.rollout.policy_cache.clear()  # So that it calls `__getitem__` for the next state.

    def _learn_episode(self, pairs: list[int], rewards: np.ndarray, span: Span) -> None:
        """Pass a complete episode to a rule that is not `on_step`."""
        ratios = np.array([self._compute_ratio(pair) for pair in pairs])
        steps = Steps(as_read_only(np.array(pairs, np.uint32)), as_read_only(rewards), ratios)
        offsets = as_read_only(np.array([0, len(pairs)], np.int64))
        last_states = np.array([span.next_state], np.int32)
        log = EpisodeLog(steps, offsets, self.run.options.gamma, last_states, span.recorded_stop)
        self.run.values.learn_episodes(log, 0, np.array([self.step_size]), len(pairs))

    def run_chunk(self, step_sizes: np.ndarray, chunk: EpisodeChunk) -> Progress:
        """Learn from the first episode of `chunk`. This is a `ChunkRunner`."""
        run, rollout, values = self.run, self.rollout, self.run.values
        self.epsilon = chunk.epsilons[0]
        self.step_size = step_sizes[0]
        rollout.policy_cache.clear()
        step_limit = get_step_limit(chunk, values.totals[0], run.limits.horizon)
        rollout.limits = run.limits._replace(horizon=step_limit)
        if (lanes := rollout.sample_lanes(values.episode_count, [1])) is None:
            return Progress(0, MAX_STEPS_EXCEEDED, 0, False)
        (lane,) = lanes
        rewards = rollout.validate_rewards(lane.rewards)[:, 0].copy()
        truncated = bool(lane.truncated[0])
        next_state = lane.final_states[0] if truncated else -1
        span = make_span(run.limits, step_limit, run.discount.window, len(rewards), next_state)
        if values.rule.is_per_step:
            self._learn_pending_step(int(span.next_state), -1)
            values.totals[0] += len(rewards)
            values.totals[1] += np.polyval(rewards[::-1], run.options.gamma)
            values.episode_count += 1
        else:
            self._learn_episode(lane.pairs, rewards, span)
        values.totals[0] += chunk.warm_up_steps
        if values.episode_count in chunk.checkpoints[:1]:
            record_checkpoint(chunk, 0, run.policy, values.totals, self.action_count)
        return Progress(1, int(truncated), len(rewards), truncated)


class OnlineLearner(MonteCarloLearner):
    """Control that updates q by a step size, or by a user's `update` or `on_step` rule."""

    def __init__(self, options: ControlOptions) -> None:
        super().__init__(options)
        if options.batch not in (None, 1) or options.focused or "tallies" in options.initial_fields:
            raise ValueError(
                "step_size=, update= and on_step= learn online, so they take no batch, "
                "no focused starts and no Solution as initial; see initial_values="
            )
        if options.updates.user_rule is not None:
            names = options.updates.user_rule.code.referenced_names
            if "v" in names and "q" not in names:
                raise ValueError(
                    "control chooses actions by learner.q, and this rule changes only learner.v"
                )

    def _evaluate_schedules(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the step sizes and epsilons of one or more episodes after the first `first`.

        A step budget may end before any later episode, so only the next one's error is raised.
        """
        options, count = self.options, min(self.episode_count - first, _CHUNK_EPISODES)
        while True:
            try:
                step_sizes = options.updates.step_size.get_values(first, first + count)
                return step_sizes, options.epsilons.get_values(first, first + count)
            except Exception:
                if count == 1 or not options.budget.counts_steps:
                    raise
                count //= 2

    def _train(
        self, run: _Run, curve: tuple[np.ndarray, np.ndarray, np.ndarray], executor: Executor
    ) -> int:
        """Spend the budget, and return the number of episodes that it did not truncate.

        `curve` is the `checkpoints` of an `EpisodeChunk`, and the `greedy` and `totals` to fill.
        """
        values, run_chunk = run.values, run.make_runner()
        counts_steps, max_steps = self.options.budget.counts_steps, math.inf
        if counts_steps:
            executor.progress_total = math.ceil(self.get_learning_steps())
            executor.progress_unit = "steps"
            max_steps = float(max(executor.progress_total, run.warm_up_steps + 1))
        step_sizes = epsilons = np.empty(0)
        while (
            values.episode_count < self.episode_count
            and values.totals[0] + run.warm_up_steps < max_steps
        ):
            if not len(epsilons):
                step_sizes, epsilons = self._evaluate_schedules(values.episode_count)
            index = int(np.searchsorted(curve[0], values.episode_count, "right"))
            remaining_curve = (array[index:] for array in curve)
            chunk = EpisodeChunk(
                values.episode_count, epsilons, max_steps, run.warm_up_steps, *remaining_curve
            )
            previous_steps = values.totals[0]
            count, truncation_count, length, truncated = run_chunk(step_sizes, chunk)
            work = int(values.totals[0] - previous_steps) if counts_steps else count
            executor.record_progress(work, truncation_count)
            step_sizes, epsilons = step_sizes[count:], epsilons[count:]
            if truncated and length == run.limits.horizon:  # The policy may never terminate.
                run.limits = run.window_limits
            elif truncated and values.totals[0] == max_steps:
                return values.episode_count - 1
        return values.episode_count

    def sample(self, seed: int, executor: Executor) -> Fields:
        options, space, updates = self.options, self.options.space, self.options.updates
        run = _Run(options, seed)
        values = run.values
        if updates.user_rule is not None:
            spec = EvaluationSpec(
                space.uniform_policy(), gamma=options.gamma, horizon=run.window_limits.horizon
            )
            values.check_user_rule(options.adapter.make_sampler(spec))
        checkpoints = np.asarray(updates.checkpoints)
        action_type = np.min_scalar_type(-len(space.actions))
        policies = np.zeros((len(checkpoints), len(space.states)), action_type)
        policies[:] = run.get_greedy_actions()
        totals = np.zeros((len(checkpoints), 2))
        is_reached = checkpoints <= self._train(run, (checkpoints, policies, totals), executor)
        values.check_finite()
        greedy = run.get_greedy_actions()
        accumulators = np.zeros((*values.q.shape, FIELD_COUNT))
        accumulators[..., CONTRIBUTORS] = values.visits
        # A scalar `initial_values` only sets the exploration. A table holds earlier values.
        has_value = values.find_learned()[1] | updates.find_tabulated_pairs()
        problem = options.problem
        reachable = problem.reachable if problem.has_model else values.visits.any(axis=1)
        fields = make_training_fields(checkpoints[is_reached], totals[is_reached]) | {
            "q": np.where(space.allowed, np.where(has_value, values.q, np.nan), 0.0),
            "q_stderr": np.full(values.q.shape, np.inf),
            "in_doubt": space.is_decision_state & reachable,
            "tallies": accumulators,
            "episodes": values.episode_count,
            "steps": int(values.totals[0]),
            "truncated": executor.truncation_count,
            "curve_episodes": checkpoints[is_reached],
            "curve_greedy": policies[is_reached],
            "greedy": greedy,
        }
        return self.add_estimate(fields, greedy, seed, executor)
