"""Counts episodes by return and by length, for `distribution`."""

from dataclasses import dataclass

import numpy as np

from ..compiler.internals import trailing_zeros
from ..compiler.jit import inline, subroutine
from ..program import LANES, Program
from ..simd.lanes import view
from ..simd.memory import load, load_record, stack_array, store, store_record
from ..stats import histogram
from ..stats.estimators import EMPTY_PREFIX, Estimator
from ..step_buffer import (
    DONE,
    EpisodeBlocks,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    start_block,
)
from .episode_buffer import MASK_ROWS, compute_row_masks

# A short episode with a small integer return has a direct-indexed counter, and needs no search.
_DIRECT_RETURNS, _DIRECT_LENGTHS = 16, 512
_COUNTER_COUNT = _DIRECT_RETURNS * _DIRECT_LENGTHS
_MIN_RETURN = -_DIRECT_RETURNS // 2
_PREFIX_ROWS = len(EMPTY_PREFIX)


@dataclass(frozen=True)
class HistogramReducer(Program):
    """Fills `out` with two `histogram` tables: of the returns, and of the lengths."""

    source: StepSource
    estimator: Estimator

    @inline
    def compute_running_returns(
        self, gamma: float, buffer: StepBuffer, prefixes: np.ndarray
    ) -> None:
        """Replace each reward in `buffer` by its episode's return so far. Update `prefixes`."""
        size = self.source.width.reducer_lanes
        for first_lane in range(0, LANES, size):
            prefix = load_record(prefixes, first_lane, LANES, EMPTY_PREFIX, size)
            for buffer_index in range(first_lane, MASK_ROWS * LANES, LANES):
                done = load(buffer.codes, buffer_index, size) & DONE != 0
                reward = load(buffer.rewards, buffer_index, size)
                prefix, episode = self.estimator.forward(gamma, prefix, reward, reward, done)
                store(buffer.rewards, buffer_index, episode.value)
            store_record(prefixes, first_lane, LANES, prefix)

    @subroutine
    def count_episodes(
        self, buffer: StepBuffer, last_done_rows: np.ndarray, counters: np.ndarray, out: np.ndarray
    ) -> None:
        """Add the episodes that end in `buffer` to `counters`, or else to `out`.

        `last_done_rows` (LANES,) holds each lane's last DONE row, relative to `buffer`.
        """
        masks = stack_array(np.uint64, 2, LANES)
        compute_row_masks(buffer, masks)
        for lane in range(LANES):
            done = masks[lane] & masks[LANES + lane]
            last_row = last_done_rows[lane]
            while done:
                row = np.int64(trailing_zeros(done))
                done = done & done - np.uint64(1)
                value = buffer.rewards[np.uint64(row * LANES + lane)]
                length = row - last_row
                last_row = row
                # The low bits of the float 2**52 + k are the integer k.
                shifted = value + (2.0**52 - _MIN_RETURN)
                column = view(shifted, np.int64) - view(2.0**52, np.int64)
                in_range = (np.uint64(column) < np.uint64(_DIRECT_RETURNS)) & (
                    length < _DIRECT_LENGTHS
                )
                if in_range and shifted - (2.0**52 - _MIN_RETURN) == value:
                    counters[np.uint64(length * _DIRECT_RETURNS + column)] += 1
                else:
                    histogram.add(out[0], value, 1.0)
                    histogram.add(out[1], float(length), 1.0)
            last_done_rows[lane] = last_row - MASK_ROWS

    @subroutine
    def run(self, job: tuple[EpisodeBlocks, float], block: int, out: np.ndarray) -> int:
        source = self.source
        blocks, gamma = job
        returns = out[0]
        lengths = out[1]
        lane_state = stack_array(np.uint32, source.state_rows, LANES)
        buffer = allocate_step_buffer(MASK_ROWS, LANES)
        prefixes = stack_array(np.float64, _PREFIX_ROWS, LANES)
        last_done_rows = stack_array(np.int64, 1, LANES)
        counters = stack_array(np.uint32, 1, _COUNTER_COUNT)
        for index in range(_COUNTER_COUNT):
            counters[index] = 0
        for lane in range(LANES):
            store_record(prefixes, lane, LANES, EMPTY_PREFIX)
            last_done_rows[lane] = -1
        start_block(source, blocks, block, lane_state)
        while source.is_running(blocks.config, lane_state):
            source.advance(blocks.config, lane_state, buffer, 0, MASK_ROWS)
            self.compute_running_returns(gamma, buffer, prefixes)
            self.count_episodes(buffer, last_done_rows, counters, out)
        for index in range(_COUNTER_COUNT):
            if counters[index]:
                value = float(index % _DIRECT_RETURNS + _MIN_RETURN)
                histogram.add(returns, value, float(counters[index]))
                histogram.add(lengths, float(index // _DIRECT_RETURNS), float(counters[index]))
        return int(source.finish(blocks.config, lane_state))
