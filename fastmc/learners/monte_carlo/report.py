"""The q of Monte Carlo control and its standard errors, as values of the returned policy.

Returns of earlier policies are biased for that. So either the last episodes follow the final policy
and are reported alone, or the standard errors include the drift of the averages.
"""

from statistics import NormalDist

import numpy as np

from ...core.policy import make_epsilon_greedy_policy
from ...core.reasons import CONSTANT_RETURNS
from ...core.results.base import Fields
from ...core.standard_errors import (
    RULE_OF_THREE_FACTOR,
    SampleSummary,
    compute_standard_errors,
    diagnose_weights,
)
from ...kernels.stats.moments import CONTRIBUTORS, SCALE, VISITS, W, summarize
from ..action_gaps import (
    MARGIN,
    MIN_RETURNS,
    UNOBSERVED_COUNT,
    ActionGaps,
    compute_z_scores,
    find_undecided_states,
)
from .options import ControlOptions

_MAX_TRUNCATION_PROBABILITY = 0.01  # A pair whose returns exceed it has an infinite stderr.
_DRIFT_FALSE_POSITIVE_RATE = 1e-3  # The probability of detecting drift in converged averages.


def make_target_policy(
    options: ControlOptions, greedy: np.ndarray, episode_count: int
) -> np.ndarray:
    """Return `greedy` as probabilities: for "epsilon_soft", with epsilon at `episode_count`."""
    epsilon = 0.0 if options.off_policy else options.epsilons.get_value(episode_count)
    return make_epsilon_greedy_policy(options.space, greedy, epsilon)


class Report:
    """`q` and `stderr` (states, actions) of the actions `greedy`, from `accumulators`.

    Attributes:
        accumulators: (pairs, fields), of the returns to report.
        history: the accumulators that show which states were visited.
        max_deviation: the largest distance of a return from its pair's mean, if there is no model.
    """

    def __init__(
        self,
        options: ControlOptions,
        greedy: np.ndarray,
        accumulators: np.ndarray,
        episode_count: int,
    ) -> None:
        self.options = options
        self.problem = options.problem
        self.greedy = greedy
        self.accumulators = accumulators
        self.history = accumulators
        self.max_deviation = 0.0
        self.policy = make_target_policy(options, greedy, episode_count)
        self.shape = options.space.allowed.shape
        self.q, self.stderr, _ = summarize(accumulators).reshape(3, *self.shape)
        self.return_counts = accumulators[:, CONTRIBUTORS].reshape(self.shape)

    def fill_missing_values(self, history: np.ndarray) -> None:
        """Take q from the accumulators `history` where there is no return. `stderr` is infinite."""
        self.history = history
        self.q = np.where(self.return_counts > 0, self.q, summarize(history)[0].reshape(self.shape))

    def adjust_for_drift(self, earlier: np.ndarray, earlier_greedy: np.ndarray) -> None:
        """Widen `stderr` by the change since the accumulators `earlier` and `earlier_greedy`.

        If the earlier returns hold a fraction f of the weight, the later returns differ from the
        overall mean by (q - earlier q) * f / (1 - f).
        """
        earlier_q, earlier_stderr, _ = summarize(earlier).reshape(3, *self.shape)
        with np.errstate(all="ignore"):
            shift = (earlier[:, SCALE] - self.accumulators[:, SCALE]).astype(np.int64)
            fraction = np.ldexp(earlier[:, W] / self.accumulators[:, W], shift).reshape(self.shape)
            drift = np.abs(self.q - earlier_q) * fraction / (1 - fraction)
            drift = np.nan_to_num(drift, posinf=0.0)
            drift_stderr = np.maximum(self.stderr, earlier_stderr * np.sqrt(fraction))
            drift_stderr = drift_stderr * np.sqrt(fraction / (1 - fraction))
            is_testable = (self.return_counts >= 30) & (drift_stderr > 0) & (drift_stderr < np.inf)
            scores = ((self.q - earlier_q) * fraction / (1 - fraction) / drift_stderr)[is_testable]
        limit = -NormalDist().inv_cdf(_DRIFT_FALSE_POSITIVE_RATE / 2 / max(len(scores), 1))
        # The factor 2 allows for the correlation of the scores.
        has_common_drift = abs(scores.sum()) > 2 * limit * np.sqrt(len(scores))
        if not self.problem.is_short_acyclic or has_common_drift or (np.abs(scores) > limit).any():
            self.stderr = np.hypot(
                self.stderr / np.sqrt(np.maximum(1 - np.nan_to_num(fraction), 0.1)), drift
            )
        # The returns of its predecessors do not yet include an action that became greedy late.
        states = np.arange(len(earlier_q))
        z_scores = compute_z_scores(self.q, self.stderr, self.return_counts, self.greedy)
        gains = self.q[states, self.greedy] - self.q[states, earlier_greedy]
        gains *= z_scores[states, earlier_greedy] > MARGIN
        if gains.any():
            self.stderr = np.hypot(self.stderr, self.problem.bound_future_gains(self.policy, gains))

    def adjust_for_truncation(self, window: int, truncated_fraction: float) -> None:
        """At gamma 1, widen `stderr` for the `truncated_fraction` of returns that pass `window`."""
        probabilities, min_loss = self.problem.compute_truncation_risk(
            self.policy, window, truncated_fraction
        )
        is_unknown = probabilities > _MAX_TRUNCATION_PROBABILITY
        loss = max(np.abs(self.q[~is_unknown]).max(initial=0), min_loss)
        self.stderr = np.where(is_unknown, np.inf, np.maximum(self.stderr, probabilities * loss))

    def adjust_for_rare_returns(self, epsilon: float) -> None:
        """Apply `compute_standard_errors` to `stderr`, for a behavior with that `epsilon`."""
        options, rule = self.options, self.options.make_update_rule()
        behavior, diagnostics = None, {}
        if options.off_policy:
            behavior = self.policy + epsilon * (options.exploration.probabilities - self.policy)
            if not self.problem.has_model:
                diagnostics = diagnose_weights(self.accumulators, are_ratios=False)
        term_counts = self.accumulators[:, VISITS if rule.every_visit else CONTRIBUTORS]
        summary = SampleSummary.from_accumulators(self.accumulators)._replace(
            stderr=self.stderr.ravel(), term_count=term_counts
        )
        bounds = self.problem.get_variance_bounds(self.policy, behavior, rule, summary)
        stderr, reasons = compute_standard_errors(summary, bounds, diagnostics)
        if not self.problem.has_model:
            self.max_deviation = np.nanmax(summary.max_influence * summary.ess, initial=0)
        self.stderr = stderr.reshape(self.shape)
        is_constant = np.broadcast_to(reasons.get(CONSTANT_RETURNS, False), stderr.shape)
        self.has_constant_returns = is_constant.reshape(self.shape)

    def make_fields(self) -> Fields:
        """Return "q", "q_stderr" and "in_doubt". Call `adjust_for_rare_returns` first."""
        space, reachable = self.options.space, self.problem.reachable
        if not self.problem.has_model:
            reachable = np.asarray(self.history[:, VISITS].reshape(self.shape).any(axis=1))
        counts = self.return_counts.clip(1)
        # Where the returns are constant, the other pairs show how large a rare one might be.
        constant_stderr = RULE_OF_THREE_FACTOR * np.ptp(self.q[space.allowed]) / counts
        stderr = np.where(self.has_constant_returns, constant_stderr, self.stderr)
        stderr = np.hypot(stderr, UNOBSERVED_COUNT * self.max_deviation / counts)
        variances = np.where(self.return_counts < MIN_RETURNS, np.inf, stderr * stderr)
        gap_stderr = np.sqrt(variances + variances[np.arange(len(self.q)), self.greedy, None])
        gaps = ActionGaps(self.q, gap_stderr, self.greedy, space.allowed)
        has_choice = reachable & space.is_decision_state
        max_gains = gaps.compute_gain_upper_bounds().max(axis=1)
        unknown_gains = np.minimum(max_gains, self.problem.bound_value_gain(self.q)) * has_choice
        is_undecided = find_undecided_states(gaps, unknown_gains, self.problem.bound_next_values)
        return {"q": self.q, "q_stderr": self.stderr, "in_doubt": is_undecided & has_choice}
