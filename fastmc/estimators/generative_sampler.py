"""The sampler that MDPs and simulators share: every statistic comes from an `EpisodeSource`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from ..backends.episode_source import PILOT_KEY, BufferRequirements, EpisodeSource
from ..backends.executor import Executor
from ..core.standard_errors import SampleSummary, VarianceBounds
from ..environments.logs.episodes import Episodes
from ..kernels.random.streams import make_root_key
from ..kernels.reducers.logged import EpisodeLog
from ..kernels.reducers.record import RecordedEpisodes
from ..kernels.stats.estimators import Estimator
from ..kernels.stats.updates import Steps, UpdateRule
from ..kernels.step_buffer import NO_HORIZON, StepLimits
from ..kernels.user_functions import Episode
from .base import EvaluationSpec, StepBudgets
from .sampling.accumulators import AcyclicBounds, VisitAccumulator
from .sampling.histograms import sample_histograms
from .sampling.records import record_episodes
from .sampling.registry import make_kernel_estimator, needs_scaling
from .sampling.runs import Runs
from .step_limits import get_step_limits
from .visits import VisitSampler, as_episodes, as_read_only

_CHUNK_STEPS = 1 << 19
_MAX_TRIAL_EPISODES = 64
_WITH_LAST_STATES = BufferRequirements(needs_last_states=True)


class GenerativeSampler(VisitSampler):
    """Samples new episodes under the behavior policy.

    Attributes:
        key: identifies the policies and the start.
        behavior: action probabilities (states, actions), or None for a policy that has none.
        measures: the names of the reward's measures, if it has any.
    """

    spec: EvaluationSpec
    key: tuple[object, ...]
    behavior: np.ndarray | None
    measures: tuple[str, ...] = ()
    step_budgets: StepBudgets | None = None

    @abstractmethod
    def make_source(self, limits: StepLimits, needs: BufferRequirements) -> EpisodeSource:
        """Return the source of the behavior's episodes, truncated at `limits`."""

    @abstractmethod
    def make_paired_source(
        self, other: Self, limits: StepLimits, needs: BufferRequirements
    ) -> EpisodeSource:
        """Return a source of this policy's rewards minus `other`'s, on common random numbers."""

    @abstractmethod
    def compute_ratios(self) -> np.ndarray:
        """Return target / behavior (states, actions), with 0 where the behavior is 0."""

    @abstractmethod
    def get_variance_bounds(self, name: str, summary: SampleSummary) -> VarianceBounds:
        """Return what is known beyond `summary` of the start's value by estimator `name`."""

    @abstractmethod
    def get_difference_bounds(self, other: Self, summary: SampleSummary) -> VarianceBounds:
        """Return what is known beyond `summary` of this policy's value minus `other`'s."""

    def bound_unobserved_deviation(self, name: str, episode_count: int) -> float:
        """Return `ValueEstimator.bound_unobserved_deviation` for the estimator `name`."""
        return 0.0

    def get_acyclic_bounds(self) -> AcyclicBounds | None:
        """Return the maximum episode length and return range, or None if a state may recur."""
        return None

    def check_termination(self) -> None:
        """Raise if an episode may never terminate, where that is known before sampling."""

    def get_limits(self, lookahead: bool = False) -> StepLimits:
        """Return `get_step_limits`, after checking that episodes without a limit terminate."""
        limits = get_step_limits(self.gamma, self.horizon, lookahead)
        if limits.horizon == NO_HORIZON:
            self.check_termination()
        return limits

    @property
    def window(self) -> int | None:
        bounds = self.get_acyclic_bounds()
        steps = get_step_limits(self.gamma, None).horizon
        max_length = steps if bounds is None else min(steps, bounds.depth)
        return self.horizon if self.horizon and self.horizon < max_length else None

    def get_cache_key(self, function_name: str) -> tuple[object, ...]:
        if function_name == "predict":
            self.get_limits(lookahead=True)  # It validates termination.
            return self.key, self.gamma, *([self.horizon] if self.horizon else [])
        return self.key, self.gamma, self.get_limits().horizon

    def make_kernel_estimator(self, name: str) -> Estimator:
        bounds = self.get_acyclic_bounds()
        limits = get_step_limits(self.gamma, self.horizon, self.spec.by_state)
        max_length = min(NO_HORIZON if bounds is None else bounds.depth, limits.horizon)
        scaled = self.off_policy and needs_scaling(self.compute_ratios(), max_length)
        return make_kernel_estimator(name, self.gamma, self.off_policy, scaled)

    def make_runs(
        self, source: EpisodeSource, run_count: int, checkpoints: Sequence[int] | np.ndarray
    ) -> Runs:
        """Return `run_count` independent runs of `source`, read at `checkpoints` episodes."""
        return Runs(source, self.gamma, len(self.space.actions), run_count, checkpoints)

    def sample_histograms(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        source = self.make_source(self.get_limits(), BufferRequirements())
        return sample_histograms(source, self.gamma, episode_count, seed, executor)

    def accumulate_visits(
        self,
        rules: list[UpdateRule],
        episodes: range,
        seed: int,
        executor: Executor,
        totals: np.ndarray,
    ) -> None:
        source = self.make_source(self.get_limits(lookahead=True), BufferRequirements())
        stream = make_root_key(seed), episodes.start
        accumulator = VisitAccumulator(rules, self.accumulator_layout, self.get_acyclic_bounds())
        accumulator.accumulate(source, stream, len(episodes), executor, totals)

    def _as_episode_log(self, record: RecordedEpisodes, max_visit_steps: int) -> EpisodeLog:
        """Return the kernels' view of `record`, whose weights are importance ratios."""
        steps = Steps(as_read_only(record.pairs), as_read_only(record.rewards), record.weights)
        last_states = np.where(record.truncated, record.last_states, np.int32(-1))
        offsets = as_read_only(record.offsets)
        return EpisodeLog(steps, offsets, self.gamma, last_states, max_visit_steps)

    def iterate_chunks(
        self, episode_count: int, seed: int, executor: Executor, lookahead: bool
    ) -> Iterator[EpisodeLog]:
        """Yield the episodes lane by lane, so that their order is independent of their length."""
        max_steps, recorded_steps = self.get_limits(lookahead and self.window is not None)
        source = self.make_source(StepLimits(max_steps, max_steps), _WITH_LAST_STATES)
        chunk_size = max(int(_CHUNK_STEPS / source.mean_length / source.step_cost), 64)
        for chunk_index, first in enumerate(range(0, episode_count, chunk_size)):
            size = min(chunk_size, episode_count - first)
            ratios, key = self.compute_ratios(), make_root_key(seed)
            record = record_episodes(
                source, ratios, size, key, executor.copy_without_progress(), chunk_index
            )
            chunk = self._as_episode_log(record, recorded_steps)
            yield chunk._replace(last_states=np.full(size, -1, np.int32)) if self.window else chunk

    def get_trial_episodes(self, step_count: int) -> list[Episode]:
        limits = self.get_limits()
        source = self.make_source(limits, _WITH_LAST_STATES)
        size = min(int(step_count / source.mean_length) + 1, _MAX_TRIAL_EPISODES)
        record = record_episodes(source, self.compute_ratios(), size, PILOT_KEY, Executor(1))
        log = self._as_episode_log(record, limits.horizon)
        return as_episodes(log, len(self.space.actions), step_count)

    def get_behavior_probabilities(self) -> np.ndarray:
        """Return `behavior`, or a uniform placeholder if the policy has no probabilities."""
        return self.space.uniform_policy() if self.behavior is None else self.behavior

    def make_log(self, record: RecordedEpisodes, seed: int | None = None) -> Episodes:
        """Return the log of `record`, whose weights are `get_behavior_probabilities`."""
        return Episodes._from_valid_fields(
            self.space,
            np.arange(len(record.truncated)),
            record.offsets,
            record.pairs,
            record.rewards,
            None if self.behavior is None else record.weights,
            None,
            seed,
            truncated=record.truncated,
            last_states=record.last_states,
        )

    def simulate(self, episode_count: int, seed: int, executor: Executor) -> Episodes:
        source = self.make_source(self.get_limits(), _WITH_LAST_STATES)
        weights, key = self.get_behavior_probabilities(), make_root_key(seed)
        return self.make_log(record_episodes(source, weights, episode_count, key, executor), seed)
