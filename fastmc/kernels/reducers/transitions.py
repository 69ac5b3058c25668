"""Writes each sampled step as a transition *record*, for the empirical MDP."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import kernel, subroutine
from ..program import LANES, Program
from ..simd.memory import flat_view, stack_array
from ..sources.alias_table import TERMINAL
from ..step_buffer import (
    DONE,
    TRUNCATED,
    UNRECORDED,
    SourceConfig,
    StepSource,
    allocate_step_buffer,
    decode_pair,
)

PAIR, NEXT_STATE, REWARD, TIME, STATE = range(5)
"""The columns of a record, all int64 except REWARD. TIME is the step's index in its episode.
From STATE on come the words of the states before and after the step, if the source copies them."""

UNKNOWN, SKIPPED = -2, -3
"""Values of NEXT_STATE besides TERMINAL: a truncation with no observation, and an empty record."""

_BUFFER_ROWS = 32


class TransitionJob(NamedTuple):
    """A job for `TransitionRecorder`. In each block, `lane_count` lanes take `step_count` steps."""

    config: SourceConfig
    lane_count: int
    step_count: int


@dataclass(frozen=True)
class TransitionRecorder(Program):
    """Fills `out` (steps * lanes, columns) with records. `source` must write every next state.

    A lane stops after its last step, even within an episode. That would bias a return, but it does
    not bias the transition frequencies.
    """

    source: StepSource

    @property
    def column_count(self) -> int:
        """The number of columns in a record."""
        return STATE + 2 * self.source.snapshot_words

    @property
    def buffer_rows(self) -> int:
        """The rows of the step buffer. A state can be copied only between calls of `advance`."""
        return 1 if self.source.snapshot_words else _BUFFER_ROWS

    @subroutine
    def run(self, job: TransitionJob, block: int, out: np.ndarray) -> int:
        source = self.source
        config = job.config
        records = flat_view(out, np.int64)
        lane_state = stack_array(np.uint32, source.state_rows, LANES)
        buffer = allocate_step_buffer(self.buffer_rows, LANES)
        episodes_per_lane, times = stack_array(np.int64, 1, LANES), stack_array(np.int64, 1, LANES)
        for lane in range(LANES):
            episodes_per_lane[lane] = job.step_count if lane < job.lane_count else 0
            times[lane] = 0
        for offset in range(NEXT_STATE, len(records), self.column_count):
            records[offset] = SKIPPED
        source.start(config, block * LANES, episodes_per_lane, lane_state)
        steps_taken = 0
        while steps_taken < job.step_count and source.is_running(config, lane_state):
            for lane in range(job.lane_count if source.snapshot_words else 0):
                offset = (steps_taken * job.lane_count + lane) * self.column_count
                source.copy_state(lane_state, lane, records[offset + STATE :])
            row_count = min(self.buffer_rows, job.step_count - steps_taken)
            source.advance(config, lane_state, buffer, 0, row_count)
            source.resolve_pairs(config, buffer, 0, row_count)
            for row in range(row_count):
                for lane in range(job.lane_count):
                    buffer_index = row * LANES + lane
                    record_index = (steps_taken + row) * job.lane_count + lane
                    code = buffer.codes[buffer_index]
                    offset = record_index * self.column_count
                    observed = buffer.next_states[buffer_index]
                    next_state = UNKNOWN if observed < 0 else np.int64(observed)
                    next_state = TERMINAL if code & (DONE | TRUNCATED) == DONE else next_state
                    records[offset + PAIR] = decode_pair(code)
                    records[offset + NEXT_STATE] = SKIPPED if code & UNRECORDED else next_state
                    records[offset + TIME] = times[lane]
                    out[record_index, REWARD] = buffer.rewards[buffer_index]
                    source.copy_next_state(
                        lane_state, lane, records[offset + STATE + source.snapshot_words :]
                    )
                    times[lane] = 0 if code & DONE else times[lane] + 1
            steps_taken += row_count
        return int(source.finish(config, lane_state))


@kernel
def record_times(
    records: np.ndarray, action_count: int, times: np.ndarray, starts: np.ndarray
) -> None:
    """Count start states in `starts`, and update `times` (states, 2): the earliest and latest."""
    for index in range(len(records)):
        if records[index, NEXT_STATE] != SKIPPED:
            state = np.uint32(records[index, PAIR]) // np.uint32(action_count)
            time = records[index, TIME]
            starts[state] += time == 0
            if time < times[state, 0]:
                times[state, 0] = time
            if time > times[state, 1]:
                times[state, 1] = time


@kernel
def save_states(
    records: np.ndarray, action_count: int, saved: np.ndarray, is_saved: np.ndarray
) -> int:
    """Copy each state's latest words to `saved` (states, words). Return the episodes that begin.

    A state from which no step has been taken keeps the words with which it was first reached.
    """
    episode_count = 0
    word_count = saved.shape[1]
    for index in range(len(records)):
        next_state = records[index, NEXT_STATE]
        if next_state != SKIPPED:
            state = np.uint32(records[index, PAIR]) // np.uint32(action_count)
            episode_count += records[index, TIME] == 0
            is_saved[state] = True
            for word in range(word_count):
                saved[state, word] = records[index, STATE + word]
        if next_state >= 0 and not is_saved[next_state]:
            is_saved[next_state] = True
            for word in range(word_count):
                saved[next_state, word] = records[index, STATE + word_count + word]
    return episode_count
