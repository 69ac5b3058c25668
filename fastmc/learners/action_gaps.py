"""Action gaps, q(s, greedy) - q(s, a), and the states whose best action they leave undecided."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels.reducers.sequential import ActionValueState
from ..kernels.stats.moments import CONTRIBUTORS, summarize

MARGIN = 3.0
"""An action's value may exceed its estimate by this many standard errors."""

UNOBSERVED_COUNT = 3 / MARGIN
"""By the rule of three, an outcome that n samples lack may have probability 3 / n. A standard
error of this many times its size over n puts that at the margin."""

MIN_RETURNS = 30
"""The smallest sample with a usable standard error. Fewer returns may all be equal by chance."""

_FOCUSED_FRACTION = 0.9  # Of the exploring starts, for the undecided states.
_TIE_FRACTION = 0.005  # Of the range of the state values. A smaller gain is a tie.
_MAX_BACKUPS = 256  # The steps over which uncertainty is propagated back.
_UNBOUNDED_GAIN = 1e9  # In ranges of q. It replaces an infinite gain.


class ActionGaps(NamedTuple):
    """A policy's q (states, actions), and the `stderr` of its gaps below the `greedy` action's."""

    q: np.ndarray
    stderr: np.ndarray
    greedy: np.ndarray
    allowed: np.ndarray

    def compute_gain_upper_bounds(self) -> np.ndarray:
        """Return q(s, a) - q(s, greedy) + MARGIN * stderr, which is infinite where q is unknown."""
        greedy_pairs = np.arange(len(self.q)), self.greedy
        gains = self.q - self.q[greedy_pairs][:, None]
        bounds = np.where(np.isnan(gains), np.inf, gains + MARGIN * self.stderr)
        bounds[greedy_pairs] = 0
        return np.where(self.allowed, bounds, -np.inf)


def find_undecided_states(
    gaps: ActionGaps, unknown_gains: np.ndarray, discount_next: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the mask of the states in which another action could beat the greedy one.

    A state's true value may exceed its estimate by `unknown_gains` (states,), and that is backed up
    to its predecessors. `discount_next` maps an array over the states to each pair's discounted
    expectation of it at the next state.
    """
    q, greedy_pairs = gaps.q, (np.arange(len(gaps.q)), gaps.greedy)
    v = q[greedy_pairs]
    if np.isnan(v).all():
        return np.ones(len(q), bool)
    tolerance = _TIE_FRACTION * (np.nanmax(v) - np.nanmin(v)) + 1e-12 * np.nanmax(np.abs(q))
    max_gain = _UNBOUNDED_GAIN * (np.nanmax(q) - np.nanmin(q) or 1.0)
    unknown_gains = np.minimum(unknown_gains, max_gain)
    losses = np.where(gaps.allowed, np.nan_to_num(v[:, None] - q).clip(0), np.inf)
    local_bounds = gaps.compute_gain_upper_bounds()
    is_undecided, state_gains = (local_bounds > tolerance).any(axis=1), unknown_gains
    for _ in range(_MAX_BACKUPS if unknown_gains.max() > tolerance else 0):
        next_gains = discount_next(state_gains)
        bounds = local_bounds + next_gains
        bounds[greedy_pairs] = 0
        is_undecided |= (bounds > tolerance).any(axis=1)
        previous_gains = state_gains
        state_gains = np.maximum(unknown_gains, (next_gains - losses).max(axis=1))
        if is_undecided.all() or (state_gains - previous_gains).max() <= tolerance:
            break
    return np.asarray(is_undecided)


def compute_z_scores(
    q: np.ndarray, stderr: np.ndarray, return_counts: np.ndarray, greedy: np.ndarray
) -> np.ndarray:
    """Return each action's gap below its state's `greedy` action, in standard errors.

    `q`, `stderr`, `return_counts` and the result are (states, actions).
    """
    variances = np.where(return_counts < MIN_RETURNS, np.inf, stderr * stderr)
    greedy_pairs = np.arange(len(q)), greedy
    gaps = q[greedy_pairs][:, None] - q
    with np.errstate(divide="ignore", invalid="ignore"):
        gap_stderr = np.sqrt(variances[greedy_pairs][:, None] + variances)
        z_scores = np.where(gaps == 0, 0.0, gaps / gap_stderr)
    z_scores[greedy_pairs] = np.inf
    return z_scores


def make_focused_starts(values: ActionValueState, start_pairs: np.ndarray) -> np.ndarray:
    """Return start probabilities (states, actions) over the mask `start_pairs`.

    They favor the states with a gap below MARGIN standard errors, or else the smallest gap.
    """
    q, stderr, _ = summarize(values.accumulators[:-1]).reshape(3, *start_pairs.shape)
    return_counts = values.accumulators[:-1, CONTRIBUTORS].reshape(q.shape)
    z_scores = compute_z_scores(q, stderr, return_counts, values.greedy % q.shape[1])
    min_z_scores = z_scores.min(axis=1, initial=np.inf, where=start_pairs)
    is_focused = start_pairs & (min_z_scores <= max(MARGIN, min_z_scores.min()))[:, None]
    return (
        _FOCUSED_FRACTION * is_focused / is_focused.sum()
        + (1 - _FOCUSED_FRACTION) * start_pairs / start_pairs.sum()
    )
