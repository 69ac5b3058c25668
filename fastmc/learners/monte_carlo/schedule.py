"""Divides a run of Monte Carlo control into stages, and adapts their epsilon and truncation.

Between stages the learner improves its policy, decays old returns and records its curve.
"""

import math
from copy import copy

import numpy as np

from ...kernels.stats import moments
from ..policy_evaluation import ESTIMATE_FRACTION
from ..problems.base import Stage
from .options import DEFAULT_EPSILON, ControlOptions

CURVE_SPACING = 10**0.1
"""The ratio of consecutive episode counts in the default curve."""

_FINAL_FRACTION = 0.2  # Of a call's episodes. They evaluate the policy, or test for drift.
_GROWTH, _SLOW_GROWTH = 0.1, 0.02  # A stage's episodes, as a fraction of those so far.
_MIN_STAGE_EPISODES = 64  # In a default stage.
_MIN_TABLE_EPISODES = 1024  # Smaller batches do not repay rebuilding an alias table.
_MAX_CACHED_PAIRS = 1 << 16  # With more, the sequential kernel misses the cache at every step.
_EXPLORATORY_STEPS = 1.5  # Per episode, for an epsilon that adapts to the episodes' length.
_MAX_WEIGHT_EXPONENT = 4.0  # While learning. One huge weight would outweigh all later returns.
# The stages between two that are nearly greedy, unless the last such stage found a loop.
_NEARLY_GREEDY_INTERVAL = 7
_SEARCH_EPISODES = 50_000  # See `is_searching`.
_LENGTH_DEVIATIONS = 8  # Hardly an episode is this many standard deviations longer than the mean.
# The relative tolerances within which actions tie, if any episode terminates and if none does.
_ROUNDING_TOLERANCE, _PLATEAU_TOLERANCE = 1e-9, 0.02
_MIN_LATE_VISITS = 30  # This many unrecorded visits to a state with no return extend the recording.


class StageSchedule:
    """The stages of one run. With a finite `max_steps`, the stops follow the episodes' length.

    Attributes:
        stop: the episode count at which the run ends.
        final_start: the count at which its final phase starts.
        learning_stop: the count at which policy improvement ends.
        step_count: the steps so far.
        min_parallel_episodes: a smaller batch is sampled sequentially.
        return_length: the mean steps in a return of the last stage.
    """

    def __init__(self, options: ControlOptions, max_steps: float = math.inf) -> None:
        self.options = options
        self.max_steps = max_steps
        self.step_count = 0.0
        self.return_window = copy(options.return_window)
        episode_count, pair_count = options.episode_count, options.space.allowed.size
        self.stop: int = options.initial_fields["episodes"] + episode_count
        self.final_start = self.stop - int(_FINAL_FRACTION * episode_count)
        self.learning_stop = self.final_start if options.decays_weights else self.stop
        self.start_weights = options.problem.find_start_pairs().astype(np.float64)
        self.epsilon = options.epsilons.get_value(1)
        self._stages_until_greedy = _NEARLY_GREEDY_INTERVAL
        self.tie_tolerance = _ROUNDING_TOLERANCE
        self.min_parallel_episodes = max(
            _MIN_TABLE_EPISODES, pair_count // (2 if pair_count < _MAX_CACHED_PAIRS else 8)
        )
        self.min_parallel_episodes *= options.problem.has_model  # Only an MDP runs sequentially.
        self.return_length = 0.0
        self._mean_steps = self._truncated_fraction = 0.0  # Of the last stage.
        if not options.decays_weights:  # Every return is then reported.
            self.return_window.lengthen()

    def get_stage_size(self, episode_count: int) -> int:
        """Return the number of episodes in the stage that follows the first `episode_count`."""
        options, batch = self.options, self.options.batch
        if batch is not None and batch >= self.min_parallel_episodes:
            return batch
        if batch is not None and not options.focused:
            size = max(math.ceil(episode_count * (CURVE_SPACING - 1)), 1)
        else:
            growth = _GROWTH if options.problem.is_short_acyclic else _SLOW_GROWTH
            pair_count = options.space.allowed.size
            size = max(math.ceil(episode_count * growth), _MIN_STAGE_EPISODES, pair_count // 8)
        if self.max_steps < math.inf and not self.return_window.max_episode_length:
            max_length = self.return_window.get_limits().horizon  # Every episode may reach it.
            size = min(size, math.ceil(_GROWTH * self.max_steps / max_length))
        if options.epsilons.varies:
            size = min(size, max(math.ceil(episode_count * _SLOW_GROWTH), 1))
        size += -(episode_count + size) % (batch or 1)
        if (batch or size) >= self.min_parallel_episodes:
            return size
        # The policy changes within a sequential stage, so that must end at a checkpoint.
        return min(size, self.get_next_checkpoint(episode_count + 1) - episode_count)

    def get_next_checkpoint(self, episode_count: int) -> int:
        """Return the first count in `curve` that is at least `episode_count`, or a huge number."""
        checkpoints = self.options.updates.checkpoints
        if checkpoints is None or episode_count > checkpoints[-1]:
            return 1 << 62
        return int(checkpoints[np.searchsorted(checkpoints, episode_count)])

    def is_searching(self, episode_count: int) -> bool:
        """Return whether ties are still broken at random, to find a reward or a terminal state."""
        is_early = episode_count < min(_SEARCH_EPISODES, self.final_start // 2)
        is_on_plateau = self.tie_tolerance == _PLATEAU_TOLERANCE
        return is_early or (is_on_plateau and episode_count < self.final_start // 4)

    def make_stage(self, first: int, stop: int) -> Stage:
        """Return the stage of the episodes `first` to `stop`, with the current parameters."""
        epsilon = self.epsilon
        limits = self.return_window.get_limits()
        discount = self.return_window.get_discount()
        is_learning = first < self.learning_stop
        if self.options.epsilons.varies:
            epsilon = self.options.epsilons.get_value(first + 1 if is_learning else stop)
        if self.options.adapts_epsilon and is_learning:
            discount = discount._replace(max_exponent=_MAX_WEIGHT_EXPONENT)
            if self._stages_until_greedy == 0:
                # A greedy action that loops gets a return only from a window with no exploration.
                epsilon = min(epsilon, 1 / discount.window)
        return Stage(first, stop, self.start_weights, epsilon, limits, discount, self.return_length)

    def count_steps(self, stage: Stage, accumulators: np.ndarray, truncation_count: int) -> float:
        """Add the steps of `stage`, which filled `accumulators`. Return its mean episode length."""
        options = self.options
        previous_steps, episode_count = self.step_count, stage.stop - stage.first
        if options.problem.is_short_acyclic:
            initial = options.initial_fields.get("tallies", np.zeros(moments.FIELD_COUNT))
            initial_steps = initial[..., moments.VISITS].sum()
            self.step_count = accumulators[:, moments.VISITS].sum() - initial_steps
        else:
            length = moments.summarize(accumulators[-1:])[0, 0]
            truncated_steps = stage.limits.horizon * truncation_count
            self.step_count += length * (episode_count - truncation_count) + truncated_steps
            warm_up = options.problem.get_warm_up(options.exploration, stage)
            self.step_count += episode_count * warm_up / 2
        return (self.step_count - previous_steps) / episode_count

    def _update_stops(self, episode_count: int, mean_length: float) -> None:
        """Move the stops to where episodes of `mean_length` steps exhaust `max_steps`."""
        if self.max_steps < math.inf and episode_count < self.learning_stop:
            has_final_stage = self.options.decays_weights
            learning_steps = self.max_steps * (1 - _FINAL_FRACTION * has_final_stage)
            remaining_episodes = max(int((learning_steps - self.step_count) / mean_length), 0)
            self.learning_stop = episode_count + remaining_episodes
            final_episodes = math.ceil(_FINAL_FRACTION * self.max_steps / mean_length)
            self.stop = self.learning_stop + final_episodes * has_final_stage
            self.final_start = self.stop - final_episodes

    def adapt(self, stage: Stage, accumulators: np.ndarray, truncation_count: int) -> None:
        """Update the stops, the window and epsilon after `stage`.

        The last of `accumulators` holds the lengths of its terminated episodes, and is reset.
        """
        options = self.options
        episode_count = stage.stop - stage.first
        self._mean_steps = self.count_steps(stage, accumulators, truncation_count)
        self._truncated_fraction = truncation_count / episode_count
        if truncation_count and self._mean_steps > self.max_steps:
            min_steps = math.ceil(self._mean_steps / (1 - ESTIMATE_FRACTION))
            raise ValueError(
                f"steps={options.budget.size:,} is less than one episode of this method; "
                f"pass at least steps={min_steps:,}, or method='model'"
            )
        self._update_stops(stage.stop, self._mean_steps)
        if options.problem.is_short_acyclic:
            return
        (length,), (stderr,), (terminated_count,) = moments.summarize(accumulators[-1:]).tolist()
        accumulators[-1] = 0
        self.tie_tolerance = _ROUNDING_TOLERANCE if terminated_count else _PLATEAU_TOLERANCE
        has_late_visits = not options.exploring_starts and self._has_late_visits(
            accumulators, stage
        )
        deviation = stderr * math.sqrt(terminated_count) if terminated_count > 1 else 0.0
        max_length = length + _LENGTH_DEVIATIONS * deviation
        self.return_window.adapt(stage.stop, max_length, self._truncated_fraction, has_late_visits)
        window = self.return_window.window
        total_length = min(length, window) * terminated_count + window * truncation_count
        self.return_length = total_length / episode_count
        if options.adapts_epsilon:
            # One exploratory action zeroes a return's weight, so long returns need a small epsilon.
            self.epsilon = min(DEFAULT_EPSILON, _EXPLORATORY_STEPS / self.return_length)
            if self._stages_until_greedy:
                self._stages_until_greedy -= 1
            else:
                self._stages_until_greedy = 1 if truncation_count else _NEARLY_GREEDY_INTERVAL

    def _has_late_visits(self, accumulators: np.ndarray, stage: Stage) -> bool:
        """Return whether some state is visited mostly after the recorded steps of `stage`."""
        visits, returns = (accumulators[:-1, x] for x in (moments.VISITS, moments.CONTRIBUTORS))
        excess = (visits - stage.limits.horizon * returns).reshape(len(self.start_weights), -1)
        return bool((np.einsum("sa->s", excess) >= _MIN_LATE_VISITS).any())

    def start_evaluation(self) -> None:
        """Switch to the parameters of the final stage, which estimates q for a fixed policy."""
        previous_horizon = self.return_window.get_limits().horizon
        self.return_window.lengthen()
        if self.max_steps < math.inf:
            added_steps = self.return_window.get_limits().horizon - previous_horizon
            length = self._mean_steps + self._truncated_fraction * added_steps
            self.stop = self.final_start + max(int((self.max_steps - self.step_count) / length), 0)
        if self.options.adapts_epsilon:
            self.epsilon /= 4 * _EXPLORATORY_STEPS  # Weights are not clipped now, so keep them low.
