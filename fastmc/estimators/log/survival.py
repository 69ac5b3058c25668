"""Survival analysis of a log's episodes, to bound the rewards that truncated ones omit."""

import math

import numpy as np
lazy from scipy.special import gammaincinv

from ...core.standard_errors import Z_95
from ...environments.logs.episodes import Episodes, compute_step_indices

_MIN_TERMINATIONS = 5  # With fewer, a termination rate has no useful lower bound.
_MAX_LOOPING_EPISODES = 3  # The rule of three: no estimate allows for rarer episodes.
_MAX_MARKOV_SCORE = 4.0  # In standard errors. Noise exceeds it once in 16,000 logs.


def _compute_step_weights(log: Episodes, ratios: np.ndarray | None) -> np.ndarray:
    """Return each step's cumulative product of `ratios` within its episode, up to one factor."""
    if ratios is None:
        return np.ones(log.steps)

    def sum_prefixes(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return np.asarray(sums - np.repeat((sums - values)[log.offsets[:-1]], log.lengths))

    is_zero = ratios == 0
    log_weights = sum_prefixes(np.log(np.where(is_zero, 1, ratios)))
    log_weights[sum_prefixes(is_zero.astype(np.int64)) > 0] = -np.inf
    return np.asarray(np.exp(log_weights - log_weights.max(initial=0)))


def _sum_suffixes(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]


def bound_remaining_reward(log: Episodes, ratios: np.ndarray | None = None) -> float:
    """Return an upper bound on the mean absolute reward that follows a truncation, at gamma 1.

    If terminated episodes are longer than truncated ones, it is the largest total of any episode.
    Otherwise the late steps' reward per termination is extrapolated, at its upper 97.5% limit. It
    is infinite if the log contradicts that extrapolation. `ratios` reweight steps to the target.
    """
    magnitudes = np.abs(log.rewards)
    max_total = float(np.add.reduceat(magnitudes, log.offsets[:-1]).max())
    weights = _compute_step_weights(log, ratios)
    if _has_absorbing_loop(log, weights > 0):
        return math.inf
    last_steps, final_weights = log.lengths - 1, weights[log.offsets[1:] - 1]
    terminations, truncations, squares = (
        np.bincount(last_steps, values, log.longest)
        for values in (
            final_weights * ~log.truncated,
            final_weights * log.truncated,
            final_weights**2 * ~log.truncated,
        )
    )
    later_terminations = _sum_suffixes(terminations)
    if (_sum_suffixes(truncations) <= later_terminations - terminations).all():
        return max_total
    counts = np.square(later_terminations) / _sum_suffixes(squares).clip(1e-300)
    if not (has_enough := counts >= _MIN_TERMINATIONS).any():
        return math.inf
    steps = compute_step_indices(log)
    exposures = np.bincount(steps, weights)
    first = min(np.flatnonzero(exposures)[-1] // 2, np.flatnonzero(has_enough)[-1])
    if _is_rate_falling(terminations[first:], exposures[first:], counts[first]):
        return math.inf
    later_rewards = _sum_suffixes(np.bincount(steps, weights * magnitudes))[has_enough]
    counts = counts[has_enough]
    min_terminations = later_terminations[has_enough] * gammaincinv(counts, 0.025) / counts
    return max(max_total, float((later_rewards / min_terminations).max()))


def _is_rate_falling(terminations: np.ndarray, exposures: np.ndarray, count: float) -> bool:
    """Return whether the `count` terminations come earlier than a constant rate would put them."""
    if len(gaps := np.diff(np.flatnonzero(terminations))) > 1:
        # A random walk, for one, terminates only at every other step. The others carry no risk.
        period, phase = np.gcd.reduce(gaps), np.flatnonzero(terminations)[0]
        exposures = exposures * ((np.arange(len(exposures)) - phase) % period == 0)
    steps = np.arange(len(exposures))
    expected = np.average(steps, weights=exposures)
    variance = np.average((steps - expected) ** 2, weights=exposures)
    variance *= 1 - terminations.sum() / exposures.sum()
    observed = np.average(steps, weights=terminations)
    return bool(expected - observed > Z_95 * (variance / count) ** 0.5)


def _has_absorbing_loop(log: Episodes, is_counted: np.ndarray) -> bool:
    """Return whether truncated episodes keep returning to a state that terminated ones avoid."""
    state_count = len(log.states)
    states = log.pairs // len(log.actions)
    in_truncated = np.repeat(log.truncated, log.lengths)
    terminated_visits = np.bincount(states[is_counted & ~in_truncated], minlength=state_count)
    steps = np.flatnonzero(is_counted & in_truncated)
    keys = np.searchsorted(log.offsets, steps, side="right") * state_count + states[steps]
    keys, visit_counts = np.unique(keys, return_counts=True)
    revisits = np.bincount(keys % state_count, visit_counts - 1, state_count)
    return bool(revisits[revisits > terminated_visits].sum() > _MAX_LOOPING_EPISODES * log.longest)


def find_unmodeled_truncations(log: Episodes) -> np.ndarray:
    """Return a mask of the truncated episodes that an MDP fitted to `log` cannot continue.

    Those are all of them if the state is not Markov, and otherwise those that stop where the log
    shows no further step.
    """
    if depends_on_step_index(log):
        return np.asarray(log.truncated)
    last_steps = log.offsets[1:] - 1
    is_continued = np.zeros(log.space.allowed.size, bool)
    is_continued[np.delete(log.pairs, last_steps)] = True
    has_next_step = np.where(
        log.last_states < 0,
        is_continued[log.pairs[last_steps]],
        (log.met.any(axis=1) | log.space.terminal)[log.last_states],
    )
    return np.asarray(log.truncated & ~has_next_step)


def depends_on_step_index(log: Episodes) -> bool:
    """Return whether termination or reward has a trend over the steps, given state and action.

    This is Mantel's stratified trend test, on the logarithm of the step index.
    """
    counts = np.bincount(log.pairs)

    def center_by_pair(values: np.ndarray) -> np.ndarray:
        return np.asarray(values - (np.bincount(log.pairs, values) / counts.clip(1))[log.pairs])

    times = center_by_pair(np.log1p(compute_step_indices(log)))
    time_squares = np.bincount(log.pairs, times**2)
    terminated = np.zeros(log.steps)
    terminated[log.offsets[1:] - 1] = ~log.truncated
    for outcomes in terminated, log.rewards:
        residuals = center_by_pair(outcomes)
        variance = np.bincount(log.pairs, residuals**2) / (counts - 1).clip(1) @ time_squares
        rounding = 1e-9 * np.abs(outcomes).max() * log.steps
        if abs(residuals @ times) > _MAX_MARKOV_SCORE * variance**0.5 + rounding:
            return True
    return False
