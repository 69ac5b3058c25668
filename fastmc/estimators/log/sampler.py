"""Reads a log's episodes under a target policy, where other samplers generate theirs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...backends.executor import Executor
from ...core import checks
from ...core.reasons import TRUNCATED_RETURNS
from ...core.standard_errors import (
    Z_95,
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_standard_errors,
)
from ...environments.logs.episodes import Episodes
from ...kernels.reducers.logged import EpisodeLog
from ...kernels.stats import extremes
from ...kernels.stats.estimators import Estimator, MeanReturn
from ...kernels.stats.moments import FIELD_COUNT, SCALE, W, summarize
from ...kernels.stats.updates import UpdateRule
from ...kernels.user_functions import Episode
from ..base import EvaluationSpec, SufficientStatistics
from ..sampling.histograms import make_histograms
from ..visits import VisitSampler, as_episodes
from . import truncation_bias
from .importance_weights import WeightedLog, slice_episodes
from .problem import LogProblem

_CHUNK_STEPS = 1 << 19
_NEGLIGIBLE_BIAS = 0.01  # Of a distribution's mean, in its standard deviations.
_MAX_FOLDS = 128  # Groups are assigned to folds, each of which needs a pass over the accumulators.
_TRIAL_KEY_STEPS = 128


class LogSampler(VisitSampler):
    """Reads `env`. `problem` holds the validated `spec`, and `log` the selected episodes."""

    def __init__(self, env: Episodes, spec: EvaluationSpec) -> None:
        self.env = env
        self.spec = spec
        self.set_problem()
        if spec.by_state:
            self.problem.check_ratios()

    def set_problem(self, q: object = None) -> None:
        """Validate `spec`. The space grows to include any states and actions that only `q` has."""
        self.problem = problem = LogProblem(self.env, self.spec, q)
        self.log = problem.log
        self.space = problem.log.space
        self.gamma = problem.gamma
        self.horizon = problem.horizon
        self.target = problem.target
        self.parameters = problem.parameters

    @cached_property
    def weighted_log(self) -> WeightedLog:
        """The log with its ratios, cached because `predict` reads them several times."""
        return WeightedLog(self.problem, Executor(1))

    @property
    def off_policy(self) -> bool:  # type: ignore[override]
        return self.weighted_log.off_policy

    @property
    def window(self) -> int | None:
        is_complete = self.log.longest <= (self.horizon or 0) and not self.log.truncated.any()
        return None if is_complete else self.horizon

    def get_cache_key(self, function_name: str) -> tuple[object, ...]:
        return tuple(self.parameters.values())

    def check_episode_count(self, episodes: object, stderr: object = None) -> int:
        if episodes is not None:
            raise TypeError("a log takes no episodes=; to use its first n, pass log[:n]")
        checks.check_default_arguments("a log, which samples nothing", {"stderr": stderr})
        return len(self.log)

    def count_truncations(self, executor: Executor) -> int:
        return int(np.count_nonzero(self.log.truncated))

    def sample_histograms(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        checks.check_default_arguments(
            "a log, whose returns are those of its own policy", {"policy": self.spec.policy}
        )
        problem = LogProblem(replace(self.env, target_prob=None), self.spec)
        weighted_log = WeightedLog(problem, executor)
        returns = weighted_log.reduce(MeanReturn(discounted=self.gamma < 1), column_count=1)[1]
        tolerance = returns.std() * max(Z_95 / episode_count**0.5, _NEGLIGIBLE_BIAS)
        bias = truncation_bias.bound_start_bias(weighted_log)
        if bias > tolerance + 1e-9 * np.abs(returns).max():
            is_incomplete = problem.find_incomplete_episodes()
            raise ValueError(
                f"{is_incomplete.sum():,} of {episode_count:,} episodes are truncated, and their "
                "remaining rewards could change the distribution of returns; pass "
                f"horizon={problem.log.lengths[is_incomplete].min()} or less, or a smaller gamma"
            )
        executor.record_progress(episode_count)
        return make_histograms(returns.ravel(), np.ones(episode_count), problem.log.lengths)

    def make_kernel_estimator(self, name: str) -> Estimator:
        return self.weighted_log.make_kernel_estimator(name)

    def accumulate_visits(
        self,
        rules: list[UpdateRule],
        episodes: range,
        seed: int,
        executor: Executor,
        totals: np.ndarray,
    ) -> None:
        self.weighted_log.executor = executor
        episode_slice = slice(episodes.start, episodes.stop)
        for rule, total in zip(rules, totals, strict=True):
            self.weighted_log.accumulate_visits(rule, self.accumulator_layout, episode_slice, total)
        executor.record_progress(len(episodes))

    def _summarize_groups(
        self, groups: np.ndarray, rule: UpdateRule, accumulator_count: int, executor: Executor
    ) -> SampleSummary:
        """Summarize each q and v, with its means in folds of complete `groups` as the terms."""
        folds = np.unique(groups, return_inverse=True)[1] % _MAX_FOLDS
        weighted_log = WeightedLog(self.problem.with_log(self.log[np.argsort(folds)]), executor)
        stops = np.cumsum(np.bincount(folds)).tolist()
        by_fold = np.empty((3, len(stops), accumulator_count))
        for fold, (first, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            totals = np.zeros((accumulator_count, FIELD_COUNT))
            weighted_log.accumulate_visits(
                rule, self.accumulator_layout, slice(first, stop), totals
            )
            by_fold[:, fold] = summarize(totals)[0], totals[:, W], totals[:, SCALE]
        values, weights, scales = by_fold
        weights = np.ldexp(weights, (scales - scales.max(axis=0)).astype(np.int64))
        field_count = extremes.count_table_fields(accumulator_count, len(stops))
        accumulators = np.zeros((accumulator_count, field_count))
        extremes.add_terms(accumulators, values, weights)
        return SampleSummary.from_accumulators(accumulators)

    def compute_visit_stderr(
        self,
        name: str,
        every_visit: bool,
        statistics: SufficientStatistics,
        summary: SampleSummary,
        executor: Executor,
    ) -> tuple[np.ndarray, Diagnostics]:
        accumulator_count = len(statistics.terms)
        diagnostics = statistics.compute_diagnostics()
        bias: np.ndarray | float = 0.0
        if self.log.groups is not None:
            rule = self.make_update_rule(name, every_visit)
            summary = self._summarize_groups(self.log.groups, rule, accumulator_count, executor)
        if (marked := truncation_bias.mark_truncations(self.weighted_log)) is not None:
            rule, layout = self.make_update_rule("weighted", every_visit), self.accumulator_layout
            fractions = np.zeros((accumulator_count, FIELD_COUNT))
            self.weighted_log.accumulate_visits(rule, layout, slice(None), fractions, marked)
            bias = truncation_bias.bound_accumulated_bias(self.weighted_log, fractions)
            diagnostics[TRUNCATED_RETURNS] = bias == np.inf
        stderr, reasons = compute_standard_errors(summary, VarianceBounds(), diagnostics)
        return truncation_bias.widen_stderr(stderr, bias), reasons

    def iterate_chunks(
        self, episode_count: int, seed: int, executor: Executor, lookahead: bool
    ) -> Iterator[EpisodeLog]:
        if self.horizon is None:
            log = self.log.with_known_cuts()
        else:
            log = self.log if lookahead else self.log.cut(self.horizon)
        episodes = WeightedLog(self.problem.with_log(log), executor).to_user_log()
        if self.horizon:
            last_states = np.where(log.lengths >= self.horizon, np.int32(-1), episodes.last_states)
            episodes = episodes._replace(last_states=last_states)
        chunk_size = max(_CHUNK_STEPS * episode_count // log.steps, 1)
        for first in range(0, episode_count, chunk_size):
            yield slice_episodes(episodes, slice(first, first + chunk_size))

    def get_trial_episodes(self, step_count: int) -> list[Episode]:
        episode_count = max(int(np.searchsorted(self.log.offsets[:-1], step_count)), 1)
        weighted_log = WeightedLog(self.problem.with_log(self.log[:episode_count]), Executor(1))
        return as_episodes(weighted_log.to_user_log(), len(self.space.actions), step_count)

    def get_trial_key(self) -> tuple[object, ...]:
        """Return a cheap key, since hashing a large log would take longer than the call."""
        first_rewards = self.log.rewards[:_TRIAL_KEY_STEPS].tobytes()
        return self.log.steps, first_rewards, self.problem.off_policy
