"""Samples transitions, and counts them by state-action pair and next state."""

import math
from collections import deque

import numpy as np

from ...backends.blocks import Blocks
from ...backends.episode_source import EpisodeSource
from ...backends.executor import Executor
from ...environments.empirical_mdp import Outcomes
from ...kernels.program import CPU_WIDTH, LANES
from ...kernels.reducers.transition_counts import (
    COUNT,
    KEY,
    MAX_REWARD,
    MIN_REWARD,
    PIVOT,
    SLOT_FIELDS,
    SQUARES,
    SUM,
    Shard,
    count_records,
    rehash_slots,
    split_keys,
)
from ...kernels.reducers.transitions import (
    TransitionJob,
    TransitionRecorder,
    record_times,
    save_states,
)
from ...kernels.step_buffer import NO_HORIZON

_BLOCK_STEPS = 1 << 15  # Their records stay in the second-level cache.
_MAX_LANE_STEPS = 1 << 20
_INITIAL_SLOTS = 1 << 10
_MIN_PARALLEL_RECORDS = 1 << 17  # With fewer, starting threads costs more than it saves.
_MAX_RETAINED_STEPS = 1 << 19


class TransitionCounts:
    """A hash table of transitions, with a shard for each of up to `threads` threads.

    `shape` is (states, actions), and `state_words` is the size of a saved simulator state.

    Attributes:
        start_counts: the episodes that began in each state, other than those that resumed.
        step_ranges: for each state, the minimum and maximum index of a step from it in those.
        saved_states: the words of one visited state for each observation, where `is_saved`.
        trajectories: if `retains_steps`, the latest records, with each episode's contiguous.
    """

    def __init__(
        self, shape: tuple[int, ...], state_words: int, threads: int, retains_steps: bool = False
    ) -> None:
        state_count, self.action_count = shape
        self.start_counts = np.zeros(state_count, np.int64)
        self.step_ranges = np.tile([NO_HORIZON, -1], (state_count, 1))
        self.trajectories: deque[np.ndarray] = deque()
        self._retains_steps = retains_steps
        self.saved_states = np.zeros((state_count, state_words), np.int64)
        self.is_saved = np.zeros(state_count, bool)
        shard_count = 1 << (threads.bit_length() - 1)
        self._shards = [
            _allocate_shard(index, shard_count, _INITIAL_SLOTS, 0) for index in range(shard_count)
        ]

    def add(self, records: np.ndarray, executor: Executor, resumed: bool = False) -> int:
        """Count `records` (steps, columns), and return the number of episodes that begin in them.

        If `resumed`, they began in saved states, and not in the start distribution.
        """

        def update_shard(index: int) -> None:
            shard, counted = self._shards[index], 0
            while (counted := count_records(shard, records, counted)) < len(records):
                slot_count = 4 * len(shard.slots)
                larger = _allocate_shard(index, shard.shard_count, slot_count, shard.used_count[0])
                rehash_slots(shard, larger)
                self._shards[index] = shard = larger

        indices = list(range(len(self._shards)))
        if len(records) < _MIN_PARALLEL_RECORDS:
            for index in indices:
                update_shard(index)
        else:
            executor.map(update_shard, indices)
        if not resumed:
            record_times(records, self.action_count, self.step_ranges, self.start_counts)
        return int(save_states(records, self.action_count, self.saved_states, self.is_saved))

    def _retain_blocks(self, blocks: np.ndarray) -> None:
        """Append `blocks` (blocks, steps, lanes, columns) to `trajectories`, one by one."""
        for block in blocks:
            self.trajectories.append(block.swapaxes(0, 1).copy().reshape(-1, block.shape[-1]))
        excess = sum(map(len, self.trajectories)) - _MAX_RETAINED_STEPS
        while excess >= len(self.trajectories[0]):
            excess -= len(self.trajectories.popleft())

    def sample(
        self,
        source: EpisodeSource,
        stream: tuple[np.ndarray, int],
        max_steps: int,
        executor: Executor,
        resumed: bool = False,
    ) -> tuple[int, int]:
        """Sample and count up to `max_steps` of `source`. Return the step and episode counts."""
        block_count, lane_count, lane_steps = _compute_layout(max_steps, source.mean_length)
        config, host = source.make_job(*stream)
        job = TransitionJob(config, lane_count, lane_steps)
        program = TransitionRecorder(source.make_source(CPU_WIDTH))
        column_count = program.column_count
        shape = lane_steps * lane_count, column_count
        step_count, episode_count = block_count * shape[0], 0
        blocks = Blocks(program, job, block_count, shape, step_count, host)
        for _, outputs in executor.run_blocks(blocks):
            records = outputs.view(np.int64).reshape(-1, column_count)
            episode_count += self.add(records, executor, resumed)
            if self._retains_steps:
                self._retain_blocks(records.reshape(-1, lane_steps, lane_count, column_count))
        return step_count, episode_count

    def get_outcomes(self) -> Outcomes:
        """Return every counted transition with its reward statistics, sorted by key."""
        slots = np.concatenate([shard.slots[shard.slots[:, COUNT] > 0] for shard in self._shards])
        slots = slots.take(slots.view(np.int64)[:, KEY].argsort(), axis=0)
        pairs, next_states = split_keys(slots.view(np.int64)[:, KEY])
        counts = slots[:, COUNT].copy()
        shifts = slots[:, SUM] / counts
        squares = (slots[:, SQUARES] - shifts * slots[:, SUM]).clip(0)
        extremes = slots[:, MIN_REWARD], slots[:, MAX_REWARD]
        return Outcomes(pairs, next_states, counts, slots[:, PIVOT] + shifts, squares, *extremes)


def _compute_layout(max_steps: int, mean_length: float) -> tuple[int, int, int]:
    """Return the blocks, lanes per block and steps per lane that hold up to `max_steps`."""
    mean_length = min(mean_length, _MAX_LANE_STEPS)
    block_count = -int(-max_steps // max(_BLOCK_STEPS, mean_length))
    # Each lane has the steps for a complete episode, so that late states are visited too.
    lane_count = int(min(max(max_steps // block_count // mean_length, 1), LANES))
    return block_count, lane_count, max_steps // block_count // lane_count


def round_step_count(max_steps: int, mean_length: float) -> int:
    """Return how many of `max_steps` `TransitionCounts.sample` takes, at that `mean_length`."""
    return math.prod(_compute_layout(max_steps, mean_length))


def _allocate_shard(shard_index: int, shard_count: int, slot_count: int, used_count: int) -> Shard:
    slots = np.zeros((slot_count, SLOT_FIELDS))
    return Shard(shard_index, shard_count, slots, np.array([used_count], np.int64))
