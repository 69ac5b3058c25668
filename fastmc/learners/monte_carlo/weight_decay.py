"""Batch updates for long episodes, which guard against stale returns and maximization bias."""

import math

import numpy as np

from ...backends.executor import Executor
from ...kernels.reducers.sequential import improve_policy
from ...kernels.stats.extremes import merge_into
from ...kernels.stats.moments import CONTRIBUTORS, SCALE, W, decay_weights, summarize
from ..problems.base import Stage
from .updaters import BatchUpdater

# A truncated fraction above the offset plus the factor times the previous one shows a new loop.
_LOOP_OFFSET, _LOOP_FACTOR = 0.003, 4
_MAX_TRUNCATED_FRACTION = 0.5  # Above it the policy seldom terminates, so any change is safe.
_MIN_RETURNS = 30
_MIN_SHIFT, _SHIFT_DECAY = 0.5, 0.001  # In standard deviations, and the weight left to old returns.
# The gap that a new action needs, in standard errors. It shrinks past that many returns.
_MIN_Z_SCORE, _FULL_MARGIN_RETURNS = 2, 60


def _has_mean_shifted(history: np.ndarray, latest: np.ndarray) -> bool:
    """Return whether the returns in `latest` exceed those in `history` by _MIN_SHIFT deviations.

    Both are accumulators (pairs, fields). It happens when a policy first terminates.
    """
    pairs = np.flatnonzero(latest[:, CONTRIBUTORS] >= _MIN_RETURNS)
    (old_q, _, old_ess), (new_q, stderr, ess) = summarize(history[pairs]), summarize(latest[pairs])
    is_comparable = (ess >= _MIN_RETURNS) & (old_ess > 0)
    weights = ess[is_comparable]
    shifts = (new_q - old_q)[is_comparable]
    deviations = stderr[is_comparable] * np.sqrt(weights)
    return math.fsum(weights * shifts) > _MIN_SHIFT * math.fsum(weights * deviations)


class DecayedUpdater:
    """Samples each stage with `batch_updater`, and filters and reweights its returns."""

    def __init__(self, batch_updater: BatchUpdater) -> None:
        self.batch_updater = batch_updater
        self.values = batch_updater.values
        self._latest = np.empty(self.values.accumulators.shape)
        self._accepted_greedy = self.values.greedy.copy()  # The last policy that closed no loop.
        self._truncated_fraction = 1.0  # Under that policy.

    def run_stage(self, stage: Stage, executor: Executor) -> None:
        """Sample `stage`, and then improve the policy."""
        accumulators, greedy = self.values.accumulators, self.values.greedy
        options, latest = self.batch_updater.options, self._latest
        old_greedy = greedy.copy()
        previous_truncations = executor.truncation_count
        latest.fill(0)
        self.batch_updater.accumulate_stage(stage, executor, latest)
        truncation_count = executor.truncation_count - previous_truncations
        truncated_fraction = truncation_count / (stage.stop - stage.first)
        is_changed = greedy != self._accepted_greedy
        loop_threshold = _LOOP_OFFSET + _LOOP_FACTOR * self._truncated_fraction
        if is_changed.any() and truncated_fraction > loop_threshold:
            # The new actions closed a loop. Keep only their returns, not their predecessors'.
            latest[np.setdiff1d(np.arange(len(self.values.q)), greedy[is_changed])] = 0
            self._truncated_fraction += truncated_fraction / 100  # An optimal loop passes in time.
        else:
            self._accepted_greedy = old_greedy
            self._truncated_fraction = truncated_fraction
            if _has_mean_shifted(accumulators[:-1], latest[:-1]):
                decay_weights(accumulators, _SHIFT_DECAY)
        previous_counts = accumulators[:, CONTRIBUTORS].copy()
        merge_into(accumulators, latest[None])
        improve_policy(self.values, previous_counts, len(options.space.actions))
        states = np.flatnonzero(greedy != old_greedy)
        is_mostly_truncated = truncated_fraction > _MAX_TRUNCATED_FRACTION
        if options.exploring_starts or options.off_policy or is_mostly_truncated:
            self._cap_weights(old_greedy[states], greedy[states])
        else:
            reverted = states[self._is_gap_insignificant(old_greedy[states], greedy[states])]
            greedy[reverted] = old_greedy[reverted]

    def _cap_weights(self, old_pairs: np.ndarray, new_pairs: np.ndarray) -> None:
        """Cap the accumulated weight of each of `old_pairs` at that of its match in `new_pairs`.

        A pair that was greedy has far more weight, so its stale returns would take longer to decay.
        """
        accumulators = self.values.accumulators
        old, new = accumulators[old_pairs], accumulators[new_pairs]
        shift = (new[:, SCALE] - old[:, SCALE]).astype(np.int64)
        with np.errstate(all="ignore"):
            factors = np.ldexp(new[:, W] / old[:, W], shift)
        decay_weights(old, np.where(factors > 0, np.fmin(factors, 1), 1))
        accumulators[old_pairs] = old

    def _is_gap_insignificant(self, old_pairs: np.ndarray, new_pairs: np.ndarray) -> np.ndarray:
        """Return whether sampling noise could explain the gain of `new_pairs` over `old_pairs`.

        A soft policy explores out of a loop before a truncation reveals it, so it needs this test.
        """
        old_q, old_stderr, old_ess = summarize(self.values.accumulators[old_pairs])
        new_q, _, new_ess = summarize(self.values.accumulators[new_pairs])
        with np.errstate(all="ignore"):  # A few returns understate their variance, so use the old.
            margins = _MIN_Z_SCORE * np.fmin(1, np.sqrt(_FULL_MARGIN_RETURNS / new_ess))
            return (old_ess >= _MIN_RETURNS) & (
                new_q - old_q < margins * old_stderr * np.sqrt(old_ess / new_ess)
            )
