"""The value estimators of MDPs and simulators. Each is a weighted mean of one term per episode.

`StreamingEstimator` reduces episodes as they are sampled, `UserEstimator` calls a user's function
on each, and `RecordedEstimator` stores them all and evaluates them as a log.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..backends.episode_source import BufferRequirements, EpisodeSource
from ..backends.executor import Executor
from ..core.reasons import CONSTANT_DIFFERENCES, CONSTANT_RETURNS
from ..core.results.base import Fields
from ..core.results.estimate import MEASURE_FIELDS
from ..core.standard_errors import (
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_standard_errors,
    diagnose_weights,
)
from ..environments.logs.episodes import Episodes
from ..kernels.program import LANES
from ..kernels.random.streams import make_root_key
from ..kernels.reducers.record import RecordedEpisodes
from ..kernels.stats.estimators import Estimator
from ..kernels.stats.moments import FIELD_COUNT, VISITS, WW, W, compute_relative_weights, summarize
from .base import (
    MIN_BLOCKS,
    MODEL_FREE_FIRST_ROUND_EPISODES,
    BatchMeans,
    EvaluationSpec,
    ReplicatedEstimates,
    SufficientStatistics,
    ValueEstimator,
)
from .generative_sampler import GenerativeSampler
from .sampling.records import concatenate_records, record_lanes
from .sampling.runs import Runs
lazy from ..environments.compiler.user_functions import compile_user_function, get_function_name
lazy from .log.adapter import LogAdapter
lazy from .log.value_estimators import check_q

type _KernelEstimators = tuple[Estimator, Estimator | None, Estimator]

_MAY_ABANDON = BufferRequirements(may_abandon=True)


def _make_replicated_estimates(
    runs: Runs, summary: SampleSummary, bounds: VarianceBounds, diagnostics: Diagnostics
) -> ReplicatedEstimates:
    """Return the estimates of `summary`, which has a mean for each run and checkpoint of `runs`."""
    shape = runs.layout.run_count, len(runs.layout.checkpoints)
    stderr, reasons = compute_standard_errors(summary, bounds, diagnostics)
    reason = next((reason for reason, mask in reasons.items() if np.all(mask)), None)
    return ReplicatedEstimates(summary.value.reshape(shape), stderr.reshape(shape), reason)


def _summarize_runs(accumulators: np.ndarray, pooled: np.ndarray) -> SampleSummary:
    """Summarize `accumulators` (runs, checkpoints, fields).

    Each has only one bucket of extremes, so the tail's shape comes from all the runs, `pooled`.
    """
    pooled_summary = SampleSummary.from_accumulators(pooled[None], always_fit=True)
    summary = SampleSummary.from_accumulators(accumulators.reshape(-1, accumulators.shape[-1]))
    return summary.with_tail_shape(pooled_summary)


def _select_statistics(
    required: _KernelEstimators, sampled: list[Estimator], accumulators: np.ndarray
) -> SufficientStatistics:
    """Return the rows for `required` of `accumulators`, which has one for each of `sampled`."""
    terms, weights, ess_terms = required
    return SufficientStatistics(
        accumulators[sampled.index(terms), None],
        None if weights is None else accumulators[sampled.index(weights), None],
        accumulators[sampled.index(ess_terms), None],
    )


class GenerativeEstimator[Statistics = Any](ValueEstimator[Statistics]):
    """Estimates the start's value from the episodes of `sampler`. Results call it `name`."""

    def __init__(self, sampler: GenerativeSampler, name: str) -> None:
        self.sampler = sampler
        self.name = name
        self.cache_key = sampler.get_cache_key("evaluate")
        self.estimator_key = (name,)
        self.parameters = sampler.parameters | {"estimator": name}
        self.step_budgets = sampler.step_budgets
        # A model gives the exact variance only of a streaming estimator.
        self.first_round_episodes = (
            MODEL_FREE_FIRST_ROUND_EPISODES if sampler.has_model else sampler.first_round_episodes
        )

    @classmethod
    @abstractmethod
    def replicate(
        cls, estimators: Sequence[Self], runs: Runs, seed: int, executor: Executor
    ) -> Iterable[ReplicatedEstimates]:
        """Sample `runs` once, and return the estimates of each of `estimators`."""

    def make_source(self) -> EpisodeSource:
        """Return the source of complete episodes, with their last states."""
        needs = BufferRequirements(needs_last_states=True)
        source = self.sampler.make_source(self.sampler.get_limits(), needs)
        return source._replace(min_block_count=MIN_BLOCKS)

    def get_episode_cost(self) -> float:
        return self.make_source().episode_cost


class StreamingEstimator(GenerativeEstimator[SufficientStatistics]):
    """The built-in estimator `name`, which reduces each episode as it is sampled.

    With a `baseline`, it estimates the value under `sampler` minus that under `baseline`, from
    pairs of episodes on common random numbers.
    """

    def __init__(
        self, sampler: GenerativeSampler, name: str, baseline: GenerativeSampler | None = None
    ) -> None:
        super().__init__(sampler, name)
        self.baseline = baseline
        self.first_round_episodes = sampler.first_round_episodes
        if baseline is not None:
            self.cache_key = sampler.key, *baseline.get_cache_key("difference")
            self.estimator_key = ()
            self.parameters |= {"other": baseline.parameters["policy"], "estimator": "difference"}

    def make_source(self, needs: BufferRequirements = _MAY_ABANDON) -> EpisodeSource:
        """Return the source of the episodes, or of their paired differences, for `needs`."""
        limits = self.sampler.get_limits()
        if self.baseline is None:
            return self.sampler.make_source(limits, needs)
        return self.sampler.make_paired_source(self.baseline, limits, needs)

    def make_kernel_estimators(self) -> _KernelEstimators:
        """Return the estimators for `SufficientStatistics.terms`, `.weights` and `.ess_terms`."""
        make = self.sampler.make_kernel_estimator
        terms, weights, ess_terms = self.sampler.get_required_estimators(self.name)
        return make(terms), None if weights is None else make(weights), make(ess_terms)

    def sample(self, episode_count: int, seed: int, executor: Executor) -> SufficientStatistics:
        if self.sampler.measures:
            return self._sample_measures(episode_count, seed, executor)
        runs = self.sampler.make_runs(self.make_source(), 1, [episode_count])
        return self.sample_run(runs, seed, executor)

    def sample_run(self, runs: Runs, seed: int, executor: Executor) -> SufficientStatistics:
        """Return the statistics of `runs`, which has one run and one checkpoint."""
        required = self.make_kernel_estimators()
        distinct = list(dict.fromkeys(filter(None, required)))
        tracks_extremes = self.sampler.spec.paired or not self.sampler.has_model
        sample = runs.sample_with_extremes if tracks_extremes else runs.sample
        return _select_statistics(required, distinct, sample(distinct, seed, executor)[1])

    def _sample_measures(
        self, episode_count: int, seed: int, executor: Executor
    ) -> SufficientStatistics:
        """Apply the estimator to every measure, and its auxiliary estimators to the first."""
        measure_count = len(self.sampler.measures)
        required = self.make_kernel_estimators()
        auxiliary = [other for other in dict.fromkeys(required) if other and other != required[0]]
        estimators = [*auxiliary, *[required[0]] * measure_count]
        source = self.make_source(BufferRequirements(measure_count=measure_count))
        runs = self.sampler.make_runs(source, 1, [episode_count])
        batches = np.zeros((MIN_BLOCKS * LANES, len(estimators), FIELD_COUNT))
        accumulators = runs.sample_with_extremes(estimators, seed, executor, batches)[1]
        return _select_statistics(required, estimators, accumulators)._replace(
            measures=accumulators[-measure_count:],
            batches=batches[:, -measure_count:].reshape(-1, FIELD_COUNT),
        )

    def sample_batches(self, episode_count: int, seed: int, executor: Executor) -> BatchMeans:
        source = self.make_source()._replace(min_block_count=1)
        runs = self.sampler.make_runs(source, 1, [episode_count])
        initial_step_count = executor.step_count
        sums, min_term, max_term = runs.sample_by_lane(
            self.make_kernel_estimators()[0], seed, executor
        )
        step_count = executor.step_count - initial_step_count
        return BatchMeans(sums[0], sums[1], episode_count, min_term, max_term, step_count)

    def bound_unobserved_deviation(self, episode_count: int) -> float:
        return self.sampler.bound_unobserved_deviation(self.name, episode_count)

    def _report_terms(self, statistics: SufficientStatistics, terms: np.ndarray) -> Fields:
        """Return the fields for the accumulator `terms` (1, fields) of `statistics`."""
        summary = SampleSummary.from_accumulators(terms)
        if self.baseline is None:
            bounds = self.sampler.get_variance_bounds(self.name, summary)
        else:
            bounds = self.sampler.get_difference_bounds(self.baseline, summary)
        return statistics.to_fields(summary, bounds)

    def report(self, statistics: SufficientStatistics) -> Fields:
        fields = self._report_terms(statistics, statistics.terms)
        if self.baseline is not None and fields["reason"] == CONSTANT_RETURNS:
            fields["reason"] = CONSTANT_DIFFERENCES
        measures, batches = statistics.measures, statistics.batches
        if measures is None or batches is None:
            return fields
        for name, accumulator in zip(self.sampler.measures, measures, strict=True):
            measure = self._report_terms(statistics, accumulator[None])
            fields |= {f"measure {name} {field}": measure[field] for field in MEASURE_FIELDS}
        return fields | {
            "batches": summarize(batches)[0].reshape(-1, len(measures)),
            "batch_weights": compute_relative_weights(batches[:: len(measures)]),
        }

    @classmethod
    def summarize_runs(
        cls, estimators: Sequence[Self], runs: Runs, seed: int, executor: Executor
    ) -> Iterator[tuple[SampleSummary, VarianceBounds, Diagnostics]]:
        """Sample `runs`, and yield the arguments of `compute_standard_errors` by estimator."""
        sampler, checkpoints = estimators[0].sampler, runs.layout.checkpoints
        required = [estimator.make_kernel_estimators()[:2] for estimator in estimators]
        distinct = list(dict.fromkeys(member for pair in required for member in pair if member))
        if sampler.has_model:
            values, stderrs = runs.sample(distinct, seed, executor)[0]
        else:
            accumulators, pooled = runs.sample_with_extremes(distinct, seed, executor)
        for estimator, (terms, weights) in zip(estimators, required, strict=True):
            index, diagnostics = distinct.index(terms), {}
            if sampler.has_model:
                counts = checkpoints, checkpoints, checkpoints
                summary = SampleSummary(values[index], stderrs[index], *counts)
            else:
                summary = _summarize_runs(accumulators[index], pooled[index])
            if weights:
                rows = accumulators[distinct.index(weights)].reshape(len(summary.value), -1)
                diagnostics = diagnose_weights(rows)
            yield summary, sampler.get_variance_bounds(estimator.name, summary), diagnostics

    @classmethod
    def replicate(
        cls, estimators: Sequence[Self], runs: Runs, seed: int, executor: Executor
    ) -> list[ReplicatedEstimates]:
        summaries = cls.summarize_runs(estimators, runs, seed, executor)
        return [_make_replicated_estimates(runs, *arguments) for arguments in summaries]


@dataclass(frozen=True)
class _UserStatistics:
    """The statistics of a user's estimator, and of its built-in reference if it has one."""

    user: SufficientStatistics
    reference: SufficientStatistics | None = None

    def __add__(self, other: _UserStatistics) -> _UserStatistics:
        if self.reference is None or other.reference is None:
            return _UserStatistics(self.user + other.user)
        return _UserStatistics(self.user + other.user, self.reference + other.reference)


class UserEstimator(GenerativeEstimator[_UserStatistics]):
    """The mean of a user's `function` of each episode. Its weights give the effective sample size.

    If its terms scale with the importance ratios, they are no more reliable than those of the most
    similar built-in estimator. That *reference* then samples the same episodes, for diagnostics.
    """

    def __init__(self, sampler: GenerativeSampler, function: Callable[..., object]) -> None:
        self.function = compile_user_function("estimator", function)
        super().__init__(sampler, get_function_name(function))
        self.estimator_key = self.function.code.stable_name
        self.fingerprints = [self.function.code.fingerprint]

    def _make_reference(self, accumulators: np.ndarray) -> StreamingEstimator | None:
        """Return the reference that is weighted as `accumulators` are, if one is needed."""
        if not (self.sampler.off_policy and self.function.code.scales_with_ratios):
            return None
        visits = accumulators[:, VISITS]
        is_unweighted = (accumulators[:, W] == visits) & (accumulators[:, WW] == visits)
        return StreamingEstimator(self.sampler, "ordinary" if is_unweighted.all() else "weighted")

    def _diagnose_weights(self, accumulators: np.ndarray) -> Diagnostics:
        return diagnose_weights(accumulators, are_ratios=False) if self.sampler.off_policy else {}

    def _get_variance_bounds(self) -> VarianceBounds:
        return VarianceBounds(is_deterministic=self.sampler.is_deterministic)

    def sample(self, episode_count: int, seed: int, executor: Executor) -> _UserStatistics:
        self.sampler.check_user_function(self.function)
        runs = self.sampler.make_runs(self.make_source(), 1, [episode_count])
        user = SufficientStatistics(runs.sample_with_extremes([self.function], seed, executor)[1])
        if (reference := self._make_reference(user.terms)) is None:
            return _UserStatistics(user)
        return _UserStatistics(
            user, reference.sample_run(runs, seed, executor.copy_without_progress())
        )

    def report(self, statistics: _UserStatistics) -> Fields:
        user = statistics.user
        summary = SampleSummary.from_accumulators(user.terms)
        diagnostics = self._diagnose_weights(user.terms)
        if statistics.reference is not None and (reference := self._make_reference(user.terms)):
            reason = reference.report(statistics.reference)["reason"]
            if reason is not None:  # It comes first, and holds whatever the user's weights show.
                diagnostics = {reason: True} | diagnostics | {reason: True}
        return user.to_fields(summary, self._get_variance_bounds(), diagnostics)

    @classmethod
    def replicate(
        cls, estimators: Sequence[Self], runs: Runs, seed: int, executor: Executor
    ) -> Iterator[ReplicatedEstimates]:
        for estimator in estimators:
            estimator.sampler.check_user_function(estimator.function)
        functions = [estimator.function for estimator in estimators]
        results = runs.sample_with_extremes(functions, seed, executor)
        for estimator, accumulators, pooled in zip(estimators, *results, strict=True):
            summary = _summarize_runs(accumulators, pooled)
            diagnostics = estimator._diagnose_weights(accumulators.reshape(len(summary.value), -1))
            if reference := estimator._make_reference(pooled[None]):
                (arguments,) = StreamingEstimator.summarize_runs(
                    [reference], runs, seed, executor.copy_without_progress()
                )
                diagnostics |= {
                    reason: np.broadcast_to(mask, arguments[0].value.shape).ravel()
                    for reason, mask in compute_standard_errors(*arguments)[1].items()
                }
            bounds = estimator._get_variance_bounds()
            yield _make_replicated_estimates(runs, summary, bounds, diagnostics)


class RecordedEstimator(GenerativeEstimator[list[RecordedEpisodes]]):
    """The built-in estimator `name` that needs all episodes at once. It evaluates them as a log."""

    def __init__(self, sampler: GenerativeSampler, name: str, q: object) -> None:
        super().__init__(sampler, name)
        self.q = check_q(sampler.space, q)
        self.estimator_key += () if q is None else (self.q,)

    def _evaluate_log(self, log: Episodes) -> Fields:
        sampler, target = self.sampler, self.sampler.target
        if target is not None:  # A row of NaN marks a state that is never reached.
            target = np.where(np.isnan(target), sampler.space.uniform_policy(), target)
        spec = EvaluationSpec(target, gamma=sampler.gamma, horizon=sampler.get_limits().horizon)
        adapter = LogAdapter(log)
        estimator = adapter.make_estimator(adapter.make_sampler(spec), self.name, self.q)
        estimator.is_deterministic = sampler.is_deterministic
        fields = estimator.sample(len(log), 0, Executor(1))
        return {name: fields[name] for name in ("value", "stderr", "ess", "reason", "episodes")}

    def _record_run(self, runs: Runs, run: int, seed: int, executor: Executor) -> RecordedEpisodes:
        executor.require_local_cpu(f"estimator={self.name!r}, which stores every episode")
        first_block, episodes_per_lane = runs.get_lane_episodes(run)
        weights, key = self.sampler.get_behavior_probabilities(), make_root_key(seed)
        return record_lanes(runs.source, weights, episodes_per_lane, key, executor, first_block)

    def sample(self, episode_count: int, seed: int, executor: Executor) -> list[RecordedEpisodes]:
        runs = self.sampler.make_runs(self.make_source(), 1, [episode_count])
        return [self._record_run(runs, 0, seed, executor)]

    def report(self, statistics: list[RecordedEpisodes]) -> Fields:
        return self._evaluate_log(self.sampler.make_log(concatenate_records(statistics)))

    @classmethod
    def replicate(
        cls, estimators: Sequence[Self], runs: Runs, seed: int, executor: Executor
    ) -> list[ReplicatedEstimates]:
        checkpoints, first = runs.layout.checkpoints.tolist(), estimators[0]
        estimates = np.empty((len(estimators), 2, runs.layout.run_count, len(checkpoints)))
        if executor.client is not None:  # Record locally. Other estimators may still use it.
            executor = Executor(executor.threads)
        for run in range(runs.layout.run_count):
            log = first.sampler.make_log(first._record_run(runs, run, seed, executor))
            for checkpoint, episode_count in enumerate(checkpoints):
                for index, estimator in enumerate(estimators):
                    fields = estimator._evaluate_log(log[:episode_count])
                    estimates[index, :, run, checkpoint] = fields["value"], fields["stderr"]
        return [ReplicatedEstimates(*arrays) for arrays in estimates]
