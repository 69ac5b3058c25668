"""Counts a log's transitions, and builds its empirical MDP from them."""

from functools import cached_property

import numpy as np
lazy import pandas as pd

from ...core.indexing import factorize_keys
from ...core.mdp import MDP
from ...kernels.reducers.transitions import UNKNOWN
from ...kernels.sources.alias_table import TERMINAL
from ...kernels.step_buffer import NO_HORIZON
from ..empirical_mdp import Deadline, EmpiricalMDP, Outcomes, find_deadline
from .episodes import Episodes, compute_step_indices

# Outcomes are split by reward only if that gives at most this many for each (state, action, next
# state), plus the allowance. Otherwise each keeps only its mean reward.
_MAX_REWARDS_PER_TRANSITION, _OUTCOME_ALLOWANCE = 8, 1 << 16


class LogCounts:
    """The distinct outcomes of `log`, for returns over `horizon` steps, by default `log.horizon`.

    Attributes:
        outcome_indices: for each step, its index in `outcomes`.
        merges_rewards: whether rewards are so varied that an outcome has only their mean.
    """

    def __init__(self, log: Episodes, horizon: int | None = None) -> None:
        self.horizon = horizon or log.horizon
        self.log = log = log.cut_at_its_horizon()
        state_count, action_count = log.space.allowed.shape
        next_states = np.roll(log.pairs // np.uint32(action_count), -1).view(np.int32)
        last_states = np.where(log.last_states < 0, UNKNOWN, log.last_states)
        next_states[log.offsets[1:] - 1] = np.where(log.truncated, last_states, TERMINAL)
        # One integer for each (pair, next state). UNKNOWN is the smallest next state.
        keys = log.pairs * np.int64(state_count + 2) - UNKNOWN
        keys += next_states
        self.outcome_indices, keys = factorize_keys(
            keys, log.space.allowed.size * (state_count + 2)
        )
        self.merges_rewards = False
        rewards = np.empty(len(keys))
        rewards[self.outcome_indices] = log.rewards
        if not np.array_equal(rewards.take(self.outcome_indices), log.rewards):
            keys, rewards = self._split_by_reward(keys)
        pairs, next_states = np.divmod(keys, state_count + 2)
        counts = np.bincount(self.outcome_indices)
        spread = self._compute_reward_spread(rewards)
        self.outcomes = Outcomes(pairs, next_states + UNKNOWN, counts, rewards, *spread)

    def _split_by_reward(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `keys` and rewards of outcomes that differ in reward, if those are few."""
        indices = self.outcome_indices
        codes, values = pd.factorize(self.log.rewards, sort=True)
        split_indices, split_keys = factorize_keys(
            indices * np.int64(len(values)) + codes, len(keys) * len(values)
        )
        if len(split_keys) > _MAX_REWARDS_PER_TRANSITION * len(keys) + _OUTCOME_ALLOWANCE:
            self.merges_rewards = True
            return keys, np.bincount(indices, self.log.rewards) / np.bincount(indices)
        self.outcome_indices = split_indices
        return keys[split_keys // len(values)], values[split_keys % len(values)]

    def _compute_reward_spread(
        self, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each outcome's squared deviations from `means`, and its extreme rewards."""
        if not self.merges_rewards:
            return np.zeros(len(means)), means, means
        indices, rewards = self.outcome_indices, self.log.rewards
        minima, maxima = means.copy(), means.copy()
        np.minimum.at(minima, indices, rewards)
        np.maximum.at(maxima, indices, rewards)
        return np.bincount(indices, np.square(rewards - means.take(indices))), minima, maxima

    def find_deadline(self) -> Deadline | None:
        """Return the deadline that `horizon` sets, if the log's states show it."""
        log = self.log
        if self.horizon is None or log.lengths.max() < self.horizon:
            return None
        states = log.pairs // np.uint32(len(log.actions))
        step_indices = compute_step_indices(log)
        earliest, latest = np.full(len(log.states), NO_HORIZON), np.full(len(log.states), -1)
        np.minimum.at(earliest, states, step_indices)
        np.maximum.at(latest, states, step_indices)
        times = np.column_stack([earliest, latest])
        deadline = find_deadline(log.space, self.outcomes, times, self.horizon)
        return deadline if deadline.is_observed else None

    @cached_property
    def empirical(self) -> EmpiricalMDP:
        """The model in which a step into a state with no data is censored."""
        return EmpiricalMDP(self.log.space, self.outcomes, self.find_deadline())


class FittedMDP(MDP):
    """The empirical MDP of `counts`, with the log's start distribution. See `MDP.from_episodes`.

    Attributes:
        visits: int64 (states, actions), the number of steps whose outcomes are known.
    """

    def __init__(self, counts: LogCounts) -> None:
        log, empirical = counts.log, counts.empirical
        self.visits = empirical.visits.astype(np.int64)
        start = np.bincount(log.first_states, minlength=len(log.states)) * empirical.is_visited
        if not start.any():
            raise ValueError(
                f"no start state has a transition with a known outcome: all {len(log):,} episodes "
                "are truncated too early"
            )
        name = f"MDP fitted to {log.steps:,} steps"
        grid_shape = getattr(log.space, "grid_shape", None)
        super().__init__(empirical.to_parts(), start / start.sum(), None, name, grid_shape)


def fit_mdp(log: object) -> MDP:
    """Return the empirical MDP of `log`, which must be an `Episodes`."""
    if not isinstance(log, Episodes):
        raise TypeError(f"log must be Episodes, from read_episodes or simulate, got {log!r:.80}")
    return FittedMDP(LogCounts(log))
