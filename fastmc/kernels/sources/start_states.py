"""Schedules episodes that begin at a planned state and action.

A single-step episode also has its first random word planned. The words of a state-action pair are
a golden-ratio low-discrepancy sequence: each adds 2**64 / phi to the last. From a random offset
each word is uniform, and consecutive words are almost evenly spaced. If a step depends only on its
first draw, the error of its outcome frequencies is about 1 / n instead of 1 / sqrt(n).
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline
from ..random.streams import GOLDEN_GAMMA
from .binary_search import find_first_greater


class StartPlan(NamedTuple):
    """One row for each starting state-action pair. Episodes are indexed row after row."""

    pairs: np.ndarray  # (rows,) int64
    stops: np.ndarray  # (rows,) int64: the index after the row's last episode.
    first_words: np.ndarray  # (rows,) uint64: the word that episode 0 would have in this row.
    states: np.ndarray  # (rows, words) int64, from `StepSource.copy_state`.

    def get_episode_counts(self) -> np.ndarray:
        """Return the number of episodes in each row."""
        return np.diff(self.stops, prepend=0)


_EMPTY = np.empty(0, np.int64)
NO_START_PLAN = StartPlan(_EMPTY, _EMPTY, np.empty(0, np.uint64), np.empty((0, 0), np.int64))

_EPISODE, _ROW = range(2)  # The two words of a cursor.


def make_start_plan(
    pairs: np.ndarray, counts: np.ndarray, words: np.ndarray, states: np.ndarray
) -> StartPlan:
    """Plan `counts` episodes for each of `pairs`, whose sequences continue from `words`."""
    stops = np.cumsum(counts)
    first_words = words - (stops - counts).astype(np.uint64) * GOLDEN_GAMMA
    return StartPlan(pairs, stops, first_words, states)


@inline
def seek_episode(plan: StartPlan, cursor: np.ndarray, episode: Index) -> None:
    """Point `cursor` at `episode` of `plan`. Indices past the last episode wrap around."""
    cursor[_EPISODE] = episode % plan.stops[-1]
    cursor[_ROW] = find_first_greater(plan.stops, cursor[_EPISODE])


@inline
def read_next_start(plan: StartPlan, cursor: np.ndarray, advances: bool) -> tuple[int, np.uint64]:
    """Return the row and first random word of the episode at `cursor`, which then `advances`."""
    episode, row = cursor[_EPISODE], cursor[_ROW]
    cursor[_EPISODE] += advances
    cursor[_ROW] += cursor[_EPISODE] == plan.stops[row]
    if cursor[_ROW] == len(plan.stops):
        cursor[_EPISODE] = cursor[_ROW] = 0
    return row, plan.first_words[row] + np.uint64(episode) * GOLDEN_GAMMA
