"""Generalized policy iteration in stages: q is the mean of the returns, and the policy is greedy.

Where episodes are long, old returns decay, so that episode n has a weight proportional to n**3. The
best recent policy is then selected by a race, and a final stage estimates its q.
"""

import math
from collections.abc import Callable

import numpy as np

from ...backends.executor import Executor
from ...core.results.base import Fields
from ...kernels.random.streams import make_root_key
from ...kernels.reducers.sequential import Checkpoints
from ...kernels.stats import extremes, moments
from ..action_gaps import make_focused_starts
from ..policy_evaluation import PolicyEvaluator
from .base import MonteCarloLearner
from .options import ControlOptions
from .report import Report, make_target_policy
from .schedule import CURVE_SPACING, StageSchedule
from .updaters import BatchUpdater, SequentialUpdater, break_ties, initialize_action_values
from .weight_decay import DecayedUpdater

_RACED_POLICIES = 12  # The last of the curve. They go back to a sixteenth of the episodes.
_RACE_FRACTION = 0.1  # Of the steps that learning took.


class _Run:
    """The state of one run from `seed`, of at most `max_steps` steps.

    Attributes:
        episode_count: the episodes so far, including those of a resumed run.
        curve_episodes, curve_greedy: the episode counts recorded so far, and the actions at each.
    """

    def __init__(
        self, options: ControlOptions, max_steps: float, seed: int, executor: Executor
    ) -> None:
        self.seed = seed
        self.options = options
        self.executor = executor
        self.key = make_root_key(seed)
        self.schedule = StageSchedule(options, max_steps)
        self.values = initialize_action_values(options, self.key)
        self.sequential_updater = SequentialUpdater(options, self.values, self.key)
        self.batch_updater = BatchUpdater(options, self.values, self.key)
        self.decayed_updater = DecayedUpdater(self.batch_updater)
        self.episode_count: int = options.initial_fields["episodes"]
        self.action_count = len(options.space.actions)
        self.curve_episodes = list(options.initial_fields.get("curve_episodes", []))
        self.curve_greedy = list(options.initial_fields.get("curve_greedy", []))
        self.action_type = np.min_scalar_type(-self.action_count)
        self.initial_greedy = self.get_greedy_actions()

    def make_curve_fields(self) -> Fields:
        """Return the curve at the requested checkpoints, or else at every recorded count."""
        counts, policies = np.array(self.curve_episodes, np.int64), np.array(self.curve_greedy)
        if (checkpoints := self.options.updates.checkpoints) is None:
            return {"curve_episodes": counts, "curve_greedy": policies}
        checkpoints = checkpoints[checkpoints <= self.schedule.stop]
        indices = np.searchsorted(counts, checkpoints, "right")
        return {
            "curve_episodes": checkpoints,
            "curve_greedy": np.array([self.initial_greedy, *policies])[indices],
            "greedy": policies[-1],
        }

    def get_greedy_actions(self) -> np.ndarray:
        """Return each state's greedy action index."""
        return (self.values.greedy % self.action_count).astype(self.action_type)

    def _decay_returns(self, stop: int) -> None:
        """Decay the returns so far, relative to those of the episodes up to `stop`."""
        moments.decay_weights(self.values.accumulators, math.prod([self.episode_count / stop] * 3))

    def _run_stage(self) -> None:
        options, schedule, first = self.options, self.schedule, self.episode_count
        size, previous_truncations = schedule.get_stage_size(first), self.executor.truncation_count
        if options.focused and first:
            start_pairs = options.problem.find_start_pairs()
            schedule.start_weights = make_focused_starts(self.values, start_pairs)
        stage = schedule.make_stage(first, min(first + size, schedule.learning_stop))
        if options.decays_weights and first:
            self._decay_returns(stage.stop)
            if schedule.is_searching(first) and not options.exploring_starts:
                break_ties(self.values, self.key, first, schedule.tie_tolerance)
        is_parallel = (options.batch or size) >= schedule.min_parallel_episodes
        parallel_updater = self.decayed_updater if options.decays_weights else self.batch_updater
        updater = parallel_updater if is_parallel else self.sequential_updater
        updater.run_stage(stage, self.executor)
        truncation_count = self.executor.truncation_count - previous_truncations
        schedule.adapt(stage, self.values.accumulators, truncation_count)
        self.episode_count = stop = stage.stop
        records_every_stage = options.batch and not is_parallel and not options.focused
        if (
            records_every_stage
            or stop == schedule.stop
            or not self.curve_episodes
            or schedule.get_next_checkpoint(stop) < stop + schedule.get_stage_size(stop)
            or (stop == schedule.learning_stop and options.updates.checkpoints is not None)
            or stop >= self.curve_episodes[-1] * CURVE_SPACING
        ):
            self.curve_episodes.append(stop)
            self.curve_greedy.append(self.get_greedy_actions())

    def _get_stage_stop(self, first: int) -> int:
        return min(first + self.schedule.get_stage_size(first), self.schedule.learning_stop)

    def _run_fused_stages(self, max_episodes: int) -> None:
        """Run the stages up to `max_episodes` in one kernel call, which also records the curve."""
        stops = [self.episode_count]
        while stops[-1] < (stop := self._get_stage_stop(stops[-1])) <= max_episodes:
            stops.append(stop)
        if len(stops) > 1:
            policies = np.empty((len(stops) - 1, len(self.initial_greedy)), self.action_type)
            stage = self.schedule.make_stage(self.episode_count, stops[-1])
            checkpoints = Checkpoints(np.array(stops[1:], np.int64), policies)
            self.sequential_updater.run_stage(stage, self.executor, checkpoints)
            self.schedule.count_steps(stage, self.values.accumulators, 0)
            self.episode_count = stops[-1]
            self.curve_episodes += stops[1:]
            self.curve_greedy += list(policies)

    def _learn_until(self, get_max_episodes: Callable[[], int]) -> None:
        """Run the stages that end by `get_max_episodes()`, which each stage may change."""
        options = self.options
        is_sequential = 0 < (options.batch or 0) < self.schedule.min_parallel_episodes
        is_adaptive = options.focused or options.epsilons.varies or options.budget.counts_steps
        if is_sequential and not is_adaptive and options.problem.is_short_acyclic:
            self._run_fused_stages(get_max_episodes())
        while self.episode_count < self._get_stage_stop(self.episode_count) <= get_max_episodes():
            self._run_stage()

    def _select_best_policy(self) -> None:
        """Race the recent policies, since a later one may be worse, and adopt the winner."""
        options, schedule = self.options, self.schedule
        candidates = [self.get_greedy_actions(), *self.curve_greedy[: -_RACED_POLICIES - 1 : -1]]
        executor = self.executor.copy_without_progress()
        evaluator = PolicyEvaluator(
            options.adapter, options.start, options.problem, schedule.return_length, executor
        )
        policies = [
            make_target_policy(options, greedy.astype(np.int64), schedule.stop)
            for greedy in candidates
        ]
        best = evaluator.select_best(policies, int(_RACE_FRACTION * schedule.step_count), self.seed)
        self.values.greedy[:] = np.arange(len(candidates[0])) * self.action_count + candidates[best]
        schedule.step_count += evaluator.step_count

    def _run_final_stage(self) -> Report:
        """Fix the best policy, and report its q from the remaining episodes alone."""
        schedule, history = self.schedule, self.values.accumulators
        self._select_best_policy()
        schedule.start_evaluation()
        field_count = moments.FIELD_COUNT
        if not self.options.problem.has_model:  # Its standard errors need the extremes.
            episode_count = schedule.stop - self.episode_count
            field_count = extremes.count_table_fields(len(history), episode_count)
        final = np.zeros((len(history), field_count))
        if self.episode_count < schedule.stop:
            stage = schedule.make_stage(self.episode_count, schedule.stop)
            previous_truncations = self.executor.truncation_count
            self.batch_updater.accumulate_stage(stage, self.executor, final)
            truncation_count = self.executor.truncation_count - previous_truncations
            schedule.count_steps(stage, final, truncation_count)
            self._decay_returns(schedule.stop)
        if self.curve_episodes[-1:] == [schedule.stop]:  # The budget left this stage no episode.
            del self.curve_episodes[-1], self.curve_greedy[-1]
        self.curve_episodes.append(schedule.stop)
        self.curve_greedy.append(self.get_greedy_actions())
        report = Report(self.options, self.get_greedy_actions(), final[:-1], schedule.stop)
        report.fill_missing_values(history[:-1])
        extremes.merge_into(history, final[None])
        return report

    def run_all_stages(self) -> Report:
        """Spend the whole budget, and return the final policy's report."""
        options, schedule, accumulators = self.options, self.schedule, self.values.accumulators
        self._learn_until(lambda: schedule.final_start)
        if options.decays_weights:
            unreported_truncations = self.executor.truncation_count
            report = self._run_final_stage()
            first_reported = schedule.final_start
        else:
            unreported_truncations, first_reported = 0, options.initial_fields["episodes"]
            earlier, earlier_greedy = accumulators[:-1].copy(), self.get_greedy_actions()
            self._learn_until(lambda: schedule.stop)
            report = Report(options, self.get_greedy_actions(), accumulators[:-1], schedule.stop)
            report.adjust_for_drift(earlier, earlier_greedy)
        is_adapted = options.adapts_epsilon
        report.adjust_for_rare_returns(
            schedule.epsilon if is_adapted else options.epsilons.get_value(schedule.stop)
        )
        truncation_count = self.executor.truncation_count - unreported_truncations
        if options.gamma == 1 and not schedule.return_window.horizon and truncation_count > 0:
            truncated_fraction = truncation_count / (schedule.stop - first_reported)
            report.adjust_for_truncation(schedule.return_window.window, truncated_fraction)
        return report


class AveragingLearner(MonteCarloLearner):
    """Monte Carlo control that averages returns, after each episode or in batches."""

    def check_executor(self, executor: Executor) -> None:
        if 0 < (self.options.batch or 0) < StageSchedule(self.options).min_parallel_episodes:
            executor.require_local_cpu("so small a batch, which runs on one core")

    def sample(self, seed: int, executor: Executor) -> Fields:
        run = _Run(self.options, self.get_learning_steps(), seed, executor)
        fields = run.run_all_stages().make_fields()
        accumulators = run.values.accumulators[:-1, : moments.FIELD_COUNT]
        fields |= {
            "tallies": accumulators.reshape(-1, run.action_count, moments.FIELD_COUNT),
            "episodes": run.schedule.stop,
            "truncated": self.options.initial_fields["truncated"] + executor.truncation_count,
            "steps": round(run.schedule.step_count),
            **run.make_curve_fields(),
        }
        return self.add_estimate(fields, run.get_greedy_actions(), seed, executor)
