"""Sums returns inside a source's step loop, so that an on-policy mean needs no buffer of steps.

When an episode ends, its return becomes *pending* in its lane. Only when a lane with a pending
return ends another episode are its group's pending returns flushed to a row of the buffer. The
reducer reads each as an episode of one step, and so has few rows to read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline
from ..program import Width
from ..simd.lanes import Lanes, any_lane, full_like, where
from ..simd.memory import load, load_record, store, store_record
from ..stats.estimators import EMPTY_PREFIX, Estimator, Prefix
from ..step_buffer import DONE, FLAG_BITS, StepWriter

# The rows of `ReturnBuffer.lane_sums` that follow those of each lane's `Prefix`.
_CURRENT_RETURN, _PENDING_RETURN = len(Prefix._fields), len(Prefix._fields) + 1
WRITER_ROWS = _PENDING_RETURN + 1


class ReturnBuffer(NamedTuple):
    """A `StepBuffer` of complete episodes. Instead of a pair, a code holds its step's row + 1."""

    codes: np.ndarray
    rewards: np.ndarray
    ratios: np.ndarray
    next_states: np.ndarray
    lane_sums: np.ndarray  # Flat (WRITER_ROWS, lanes) float64.
    pending_codes: np.ndarray  # (lanes,) uint32: the code of the pending return, or 0.
    row_counts: np.ndarray  # (lanes,) int64: each group's filled rows, at its first lane.
    gamma: float


@dataclass(frozen=True)
class ReturnWriter(StepWriter):
    """Writes to a `ReturnBuffer`, for a source that steps `lanes_per_write` lanes at once."""

    estimator: Estimator
    width: Width
    lanes_per_write: int

    @inline
    def start(self, buffer: ReturnBuffer) -> None:
        """Clear the lanes' sums and pending returns in `buffer`."""
        lanes = self.width.lanes
        for lane in range(lanes):
            store_record(buffer.lane_sums, lane, lanes, EMPTY_PREFIX)
            buffer.lane_sums[_PENDING_RETURN * lanes + lane] = 0.0
            buffer.pending_codes[lane] = buffer.row_counts[lane] = 0

    @inline
    def write(
        self, buffer: ReturnBuffer, buffer_index: Index, code: Lanes, reward: Lanes, done: Lanes
    ) -> None:
        lanes = self.width.lanes
        lane = buffer_index & (lanes - 1)
        prefix = load_record(buffer.lane_sums, lane, lanes, EMPTY_PREFIX, self.lanes_per_write)
        prefix, episode = self.estimator.forward(buffer.gamma, prefix, reward, reward, done)
        store_record(buffer.lane_sums, lane, lanes, prefix)
        store_record(buffer.lane_sums, _CURRENT_RETURN * lanes + lane, 0, (episode.value,))

    @inline
    def flush_group(self, buffer: ReturnBuffer, group: Index) -> None:
        """Move the pending returns of the group that starts at lane `group` to its next row."""
        lanes, size = self.width.lanes, self.width.group_lanes
        returns = load(buffer.lane_sums, _PENDING_RETURN * lanes + group, size)
        codes = load(buffer.pending_codes, group, size)
        buffer_index = buffer.row_counts[np.uint64(group)] * lanes + group
        buffer.row_counts[np.uint64(group)] += 1
        store(buffer.rewards, buffer_index, returns)
        store(buffer.codes, buffer_index, codes)
        store(buffer.lane_sums, _PENDING_RETURN * lanes + group, full_like(0.0, returns))
        store(buffer.pending_codes, group, full_like(0, codes))

    @inline
    def finish_group(self, buffer: ReturnBuffer, buffer_index: Index, done: Lanes) -> None:
        lanes, size = self.width.lanes, self.width.group_lanes
        group = buffer_index & (lanes - 1)
        if any_lane(done & (load(buffer.pending_codes, group, size) != 0)):
            self.flush_group(buffer, group)
        current = load(buffer.lane_sums, _CURRENT_RETURN * lanes + group, size)
        pending = load(buffer.lane_sums, _PENDING_RETURN * lanes + group, size)
        store(buffer.lane_sums, _PENDING_RETURN * lanes + group, where(done, current, pending))
        code = (np.uint64(buffer_index) // np.uint64(lanes) + np.uint64(1)) << FLAG_BITS | DONE
        codes = where(done, code, load(buffer.pending_codes, group, size))
        store(buffer.pending_codes, group, codes)

    @inline
    def clear(self, buffer: ReturnBuffer, start: Index, stop: Index) -> None:
        pass

    @inline
    def flush(self, buffer: ReturnBuffer) -> None:
        """Move every pending return to the rows of `buffer`."""
        for group in range(0, self.width.lanes, self.width.group_lanes):
            if any_lane(load(buffer.pending_codes, group, self.width.group_lanes) != 0):
                self.flush_group(buffer, group)
