"""Tests whether a simulator's observations are Markov.

If they are, the TD error r + gamma v(s') - q(s, a) of a state-action pair has the same mean after
any history. Steps are grouped by pair and by a feature of their history. With S and Q the sum and
the sum of squares of a group's errors, S**2 - Q then has mean 0, and the test normalizes its total.
"""

import numpy as np

from ...core.indexing import factorize_keys
from ...kernels.reducers.transitions import NEXT_STATE, PAIR, REWARD, TIME
from ...kernels.sources.alias_table import TERMINAL

# For a single group the statistic is (chi-squared - 1) / sqrt(2), which passes this once in 2,000.
_MAX_STATISTIC = 8.0
_TIME_BINS = 8
_ROUNDING_TOLERANCE = 1e-9


def _compute_statistic(td_errors: np.ndarray, groups: np.ndarray) -> float:
    """Return the sum over `groups` of S**2 - Q, in standard errors."""
    squares = np.square(td_errors)
    sums, square_sums = (np.bincount(groups, x) for x in (td_errors, squares))
    variance = 2 * (square_sums @ square_sums - squares @ squares)
    return float((sums @ sums - squares.sum()) / np.sqrt(variance)) if variance > 0 else 0.0


def detect_hidden_state(records: np.ndarray, v: np.ndarray, gamma: float, horizon: int) -> bool:
    """Return whether TD errors under `v` depend on the previous pair, or on the time.

    `records` holds complete episodes in order, truncated at `horizon`. `v` ends with a 0.
    """
    previous_pairs = np.where(records[:, TIME] > 0, np.roll(records[:, PAIR], 1) + 1, 0)
    is_retained = (records[:, NEXT_STATE] >= TERMINAL) & (records[:, TIME] < horizon - 1)
    if not is_retained.any():
        return False
    records, previous_pairs = records[is_retained], previous_pairs[is_retained]
    targets = records[:, REWARD].view(np.float64) + gamma * v[records[:, NEXT_STATE]]
    targets /= np.abs(targets).max() or 1.0
    pairs, distinct_pairs = factorize_keys(records[:, PAIR], int(records[:, PAIR].max()) + 1)
    td_errors = targets - (np.bincount(pairs, targets) / np.bincount(pairs))[pairs]
    td_errors[np.abs(td_errors) < _ROUNDING_TOLERANCE] = 0
    time_bins = _TIME_BINS * records[:, TIME] // (records[:, TIME].max() + 1)
    for feature in previous_pairs, time_bins:
        keys = feature * len(distinct_pairs) + pairs
        groups = factorize_keys(keys, int(keys.max()) + 1)[0]
        if _compute_statistic(td_errors, groups) > _MAX_STATISTIC:
            return True
    return False
