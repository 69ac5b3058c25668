"""Selects the candidate with the highest value, sampling only those that may still be the best.

This is successive elimination (Even-Dar, Mannor and Mansour 2006) on paired differences, as in Kim
and Nelson (2001), except that no candidate is eliminated permanently. Each has a *level*, and each
level doubles its episodes. A candidate is a *contender* while the upper bound of its gap over the
*incumbent* exceeds `within`. Contenders advance a level until none is left.

The selection can be more than `within` below the best only if one of the best's bounds fails. So
the error probability is divided among the other candidates, and among the levels.

A bound is Student's, plus an allowance for a rare outcome. An outcome of probability p is absent
from n episodes with probability below exp(-n * p), so at risk delta it can add up to
size * log(1 / delta) / n to a mean. The outcome is a gain for the contender, or a loss for the
incumbent. `size` is the largest deviation of any candidate's term from that candidate's mean. So
that a poor candidate's noise does not count as a gain for every other, the outcome must also lie
within the range of all the terms, unless some candidate's largest gain exceeds its largest loss by
as much.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from ..backends.executor import Executor
from ..backends.jobs import Job, run_jobs
from ..core.standard_errors import SampleSummary, VarianceBounds, compute_standard_errors
from ..kernels.program import LANES
from .base import BatchMeans, ValueEstimator, derive_round_seed


class _LevelSample(NamedTuple):
    """The `Runnable` that advances one candidate by one level."""

    estimator: ValueEstimator
    episode_count: int

    def run(self, seed: int, executor: Executor) -> BatchMeans:
        return self.estimator.sample_batches(self.episode_count, seed, executor)


class CandidateError(Exception):
    """Sampling the candidate at index `candidate` raised `error`."""

    def __init__(self, candidate: int, error: Exception) -> None:
        super().__init__(candidate, error)
        self.candidate = candidate
        self.error = error


class GapBounds(NamedTuple):
    """Each candidate's comparison with the incumbent, on the episodes that both have sampled."""

    gaps: np.ndarray  # Its value minus the incumbent's.
    stderr: np.ndarray
    bounds: np.ndarray  # Upper confidence bounds on `gaps`.
    paired_margins: np.ndarray  # `bounds - gaps`, if the incumbent's sample were unlimited.
    incumbent_margins: np.ndarray  # The allowance that only the incumbent's episodes can reduce.


class Race:
    """Successive elimination among `estimators`, which must use common random numbers.

    Attributes:
        first_level_episodes: the episodes of each candidate at level 0.
        within: the largest gap that does not matter.
        risk: the probability of a wrong selection. If None, each bound is one standard error above
            its gap, which suits a small budget.
        min_episodes, min_incumbent_episodes: what `run` requires of every candidate, and of the
            incumbent.
        min_outcome_size: the size of a rare outcome, even if no candidate's terms vary as much.
    """

    def __init__(
        self,
        estimators: Sequence[ValueEstimator],
        first_level_episodes: int,
        within: float,
        risk: float | None,
        seed: int,
    ) -> None:
        candidate_count = len(estimators)
        self.estimators = estimators
        self.first_level_episodes = first_level_episodes
        self.within = within
        self.risk = risk
        self.seed = seed
        self.incumbent = 0
        self.min_episodes = self.min_incumbent_episodes = 0
        self.min_outcome_size = 0.0
        self.levels = np.full(candidate_count, -1)
        self.episode_counts, self.step_counts = np.zeros((2, candidate_count), np.int64)
        self._deviations, self._unobserved_deviations = np.zeros((2, candidate_count))
        self._values = np.full(candidate_count, np.nan)
        self._min_terms = np.full(candidate_count, np.inf)
        self._max_terms = np.full(candidate_count, -np.inf)
        # By candidate and level: the cumulative totals and weights, (2, LANES).
        self._sums: list[list[np.ndarray]] = [[] for _ in estimators]

    def run(
        self, executor: Executor, get_stop_reason: Callable[[np.ndarray, bool], str | None]
    ) -> str | None:
        """Advance until no candidate needs more episodes, and then return None.

        Before each round, `get_stop_reason(candidates, has_contenders)` may end the race early by
        returning a reason, which this returns. Without contenders, the `candidates` are those that
        have fewer episodes than their minimum.
        """
        while True:
            candidates = self.find_active_candidates()
            has_contenders = len(candidates) > 0
            if not has_contenders and not len(candidates := self._find_undersampled()):
                return None
            if (reason := get_stop_reason(candidates, has_contenders)) is not None:
                return reason
            self.advance(candidates, executor)

    def get_next_level_episodes(self, candidates: np.ndarray) -> np.ndarray:
        """Return the number of episodes that would advance each of `candidates` by one level."""
        return np.asarray(self.first_level_episodes << self.levels[candidates].clip(0))

    def advance(self, candidates: np.ndarray, executor: Executor) -> None:
        """Advance each of `candidates` by one level, and then update the incumbent."""
        indices, sizes = candidates.tolist(), self.get_next_level_episodes(candidates).tolist()
        samples = [
            _LevelSample(self.estimators[index], size)
            for index, size in zip(indices, sizes, strict=True)
        ]
        jobs = [
            Job("", position, 0, derive_round_seed(self.seed, level + 2))
            for position, level in enumerate(self.levels[candidates].tolist())
        ]
        with closing(run_jobs(samples, jobs, executor)) as job_results:
            for results in job_results:
                for job, result in results:
                    candidate = indices[job.configuration_index]
                    if isinstance(result, Exception):
                        raise CandidateError(candidate, result)
                    self._add_level(candidate, result)
                    executor.record_progress(result.episode_count)
        # Only a candidate with as large a sample as any other is eligible, to limit selection bias.
        other_levels = np.delete(self.levels, self.incumbent)
        is_eligible = self.levels >= min(other_levels.max(initial=0), self.levels[self.incumbent])
        gaps = np.nan_to_num(self.compute_gap_bounds(is_eligible).gaps, nan=-np.inf)
        gaps = np.where(is_eligible, gaps, -np.inf)
        self.incumbent = int(gaps.argmax()) if gaps.max() > 0 else self.incumbent

    def _add_level(self, candidate: int, batches: BatchMeans) -> None:
        history = self._sums[candidate]
        sums = np.array([batches.totals, batches.weights])
        history.append(history[-1] + sums if history else sums)
        self.levels[candidate] += 1
        self.episode_counts[candidate] += batches.episode_count
        self.step_counts[candidate] += batches.step_count
        self._min_terms[candidate] = low = min(self._min_terms[candidate], batches.min_term)
        self._max_terms[candidate] = high = max(self._max_terms[candidate], batches.max_term)
        total, weight = history[-1].sum(axis=1).tolist()
        if weight:
            self._values[candidate] = value = total / weight
            # The mean of equal terms may differ from them by rounding.
            self._deviations[candidate] = max(high - value, value - low) if high > low else 0.0
        if self.risk is not None:  # Analyzing a model can cost far more than sampling it.
            estimator, episodes = self.estimators[candidate], int(self.episode_counts[candidate])
            self._unobserved_deviations[candidate] = estimator.bound_unobserved_deviation(episodes)

    def get_values(self) -> np.ndarray:
        """Return each candidate's mean over all of its episodes."""
        return self._values.copy()

    def get_max_deviation(self) -> float:
        """Return the incumbent's largest deviation from its mean, or if that is 0, any other's."""
        incumbent = self.incumbent
        deviation = max(self._deviations[incumbent], self._unobserved_deviations[incumbent])
        return float(deviation or self._get_outcome_size())

    def _get_outcome_size(self) -> float:
        return float(max(self._deviations.max(), self.min_outcome_size))

    def compute_gap_bounds(self, mask: np.ndarray | bool = True) -> GapBounds:
        """Compare the candidates in `mask` with the incumbent. Others, and unsampled, get NaN."""
        columns = np.full((len(GapBounds._fields), len(self.estimators)), np.nan)
        common_levels = np.where(mask, np.minimum(self.levels, self.levels[self.incumbent]), -1)
        for level in np.unique(common_levels[common_levels >= 0]).tolist():
            members = np.flatnonzero(common_levels == level)
            columns[:, members] = self._compare_at_level(members, level)
        columns[:, self.incumbent] = 0
        return GapBounds(*columns)

    def _compare_at_level(self, members: np.ndarray, level: int) -> GapBounds:
        sums = np.array([self._sums[index][level] for index in (*members.tolist(), self.incumbent)])
        totals, weights = sums[:, 0], sums[:, 1]
        batch_count = max(int(np.count_nonzero(weights.any(axis=0))), 2)
        with np.errstate(all="ignore"):
            weight = weights.sum(axis=1, keepdims=True)
            values = totals.sum(axis=1, keepdims=True) / weight
            influences = (totals - values * weights) / weight  # Of each batch on the mean.
        gaps = (values[:-1] - values[-1]).ravel()
        influences = influences[:-1] - influences[-1]
        sample_stderr = np.sqrt(np.square(influences).sum(axis=1) * batch_count / (batch_count - 1))
        counts = np.full(len(members), batch_count)
        max_influences = np.abs(influences).max(axis=1)
        summary = SampleSummary(gaps, sample_stderr, counts, counts, counts, max_influences)
        # The incumbent has the largest sample, so it has shown terms that these episodes may lack.
        deviations = np.maximum(self.get_max_deviation(), self._unobserved_deviations[members])
        variance_bounds = VarianceBounds(
            max_influence=deviations / (self.first_level_episodes << level),
            is_deterministic=lambda: True,
        )
        stderr = compute_standard_errors(summary, variance_bounds)[0]
        if self.risk is None:
            return GapBounds(gaps, stderr, gaps + stderr, stderr, np.zeros(len(members)))
        # The levels' fractions of the risk, 1/2, 1/6, 1/12 and so on, sum to 1.
        risk = self.risk / max(len(self.estimators) - 1, 1) / ((level + 1) * (level + 2))
        student = -float(stdtrit(batch_count - 1, risk)) * sample_stderr
        paired_shifts, incumbent_shift = self._compute_rare_shifts(members, level)
        paired, incumbent = -math.log(risk) * paired_shifts, -math.log(risk) * incumbent_shift
        # The risk is that of missing all the outcomes, so the allowances do not add.
        bounds = gaps + student + np.maximum(paired, incumbent)
        return GapBounds(gaps, stderr, bounds, student + paired, np.full(len(members), incumbent))

    def _compute_rare_shifts(self, members: np.ndarray, level: int) -> tuple[np.ndarray, float]:
        """Return how far one more rare outcome could raise the gaps of `members` at `level`.

        The first result is for an outcome that the paired episodes lack: a member's gain, or a loss
        that the incumbent has shown. The second is for a loss that all its episodes lack.
        """
        size, incumbent, values = self._get_outcome_size(), self.incumbent, self._values
        with np.errstate(invalid="ignore"):  # NaN for a candidate that has no term yet.
            skew = np.fmax.reduce(self._max_terms + self._min_terms - 2 * values)
        gains = np.clip(self._max_terms.max() - values[members], min(skew, size), size)
        observed_loss = min(
            self._deviations[incumbent], values[incumbent] - self._min_terms[incumbent]
        )
        unobserved_loss = min(size, values[incumbent] - self._min_terms.min())
        model_deviations = np.maximum(
            self._unobserved_deviations[members], self._unobserved_deviations[incumbent]
        )
        paired = np.maximum(np.maximum(gains, observed_loss), model_deviations)
        return (
            paired / (self.first_level_episodes << level),
            unobserved_loss / self.episode_counts[incumbent],
        )

    def count_contenders(self) -> int:
        """Return the number of candidates that may exceed the incumbent by more than `within`."""
        return int(np.count_nonzero(~(self.compute_gap_bounds().bounds <= self.within)))

    def find_active_candidates(self) -> np.ndarray:
        """Return the contenders to sample next, and the incumbent if it would fall behind one.

        A trailing contender waits while most of its margin is the incumbent's to reduce.
        """
        incumbent_level = self.levels[self.incumbent]
        if self.levels.min() < 0:
            return np.flatnonzero(self.levels < 0)
        if incumbent_level < self.levels.max():
            return np.array([self.incumbent])
        gaps, _, bounds, paired_margins, incumbent_margins = self.compute_gap_bounds()
        is_contender = ~(bounds <= self.within)
        is_waiting = is_contender & (gaps <= 0) & (incumbent_margins > paired_margins)
        is_active = is_contender & ~is_waiting
        if is_active.any():
            is_active[self.incumbent] = (self.levels[is_active] == incumbent_level).any()
        else:
            is_active[self.incumbent] = is_waiting.any()
        return np.flatnonzero(is_active)

    def _find_undersampled(self) -> np.ndarray:
        """Return the candidates that have fewer episodes than a decision requires."""
        minimums = np.full(len(self.estimators), self.min_episodes)
        minimums[self.incumbent] = max(self.min_episodes, self.min_incumbent_episodes)
        return np.flatnonzero(self.episode_counts < minimums)


def round_up_to_lanes(episode_count: float) -> int:
    """Return the smallest positive multiple of LANES that is at least `episode_count`."""
    return LANES * max(-int(-episode_count // LANES), 1)
