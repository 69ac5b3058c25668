"""Samples two compiled simulators with common random numbers, for the difference of their values.

The step buffer receives the first one's reward minus the second's. An episode that ends waits for
the other, so both are always at the same time step, and the buffer's return is the difference of
their returns.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, subroutine
from ..simd.memory import flat_view, stack_array
from ..step_buffer import (
    DONE,
    MAX_STEPS_EXCEEDED,
    TRUNCATED,
    UNRECORDED,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    replace_rewards,
)
from .lane_words import END_REASON, TRUNCATION_COUNT
from .simulator import SimulatorSource, fill_rows_until_stopped
from .simulator_config import SimulatorConfig, merge_error_codes


class PairedSimulatorConfig(NamedTuple):
    """The configuration of a `PairedSimulatorSource`. Both have the same key and signals."""

    first: SimulatorConfig
    second: SimulatorConfig


@subroutine
def _step_running_lanes(
    source: SimulatorSource, config: SimulatorConfig, lane_words: np.ndarray, buffer: StepBuffer
) -> int:
    """Step the lanes whose episode has not ended, into a one-row `buffer`. Return an error code."""
    error_code = 0
    for lane in range(source.width.lanes):
        if lane_words[END_REASON * source.width.lanes + lane] or source.must_abort(error_code):
            source.writer.clear(buffer, lane, lane + 1)
        else:
            error_code = merge_error_codes(
                error_code, source.step_lane(config, lane_words, buffer, lane, lane)
            )
            source.count_episode_end(lane_words, lane)
    return error_code


@dataclass(frozen=True)
class PairedSimulatorSource(StepSource):
    """Steps two sources in lockstep. Both must have `common_random_numbers`."""

    first: SimulatorSource
    second: SimulatorSource

    @classmethod
    def from_sources(cls, first: SimulatorSource, second: SimulatorSource) -> PairedSimulatorSource:
        """Pair `first` and `second`, giving their functions distinct symbols if they differ."""
        is_same = first.functions == second.functions
        functions = first.functions if is_same else replace(second.functions, side=1)
        return cls(first.width, False, first, replace(second, functions=functions))

    @property
    def measure_count(self) -> int:  # type: ignore[override]
        return self.first.measure_count

    @property
    def words_per_source(self) -> int:
        """The number of int64 words that one source has for each lane."""
        return self.first.state_rows // 2

    @property
    def state_rows(self) -> int:  # type: ignore[override]
        return 2 * (2 * self.words_per_source + TRUNCATION_COUNT + 1)

    @inline
    def split_state(self, lane_state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lane words of each source, and those that count the pair's truncations."""
        words = flat_view(lane_state, np.int64)
        size = self.words_per_source * self.width.lanes
        return words[:size], words[size : 2 * size], words[2 * size :]

    @inline
    def start(
        self,
        config: PairedSimulatorConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        lane_state: np.ndarray,
    ) -> None:
        words_a, words_b, joint_words = self.split_state(lane_state)
        self.first.start(config.first, first_lane, episodes_per_lane, flat_view(words_a, np.uint32))
        self.second.start(
            config.second, first_lane, episodes_per_lane, flat_view(words_b, np.uint32)
        )
        for lane in range(self.width.lanes):
            joint_words[TRUNCATION_COUNT * self.width.lanes + lane] = 0
            index = END_REASON * self.width.lanes + lane
            words_a[index] = words_b[index] = not self.first.is_active(words_a, lane)

    @inline
    def fill_row(
        self, config: PairedSimulatorConfig, lane_state: np.ndarray, buffer: StepBuffer, row: int
    ) -> int:
        """Step both sources, and fill `row` of `buffer`. Return an error code, or 0."""
        words_a, words_b, joint_words = self.split_state(lane_state)
        lanes = self.width.lanes
        end_offset = END_REASON * lanes
        buffer_a = replace_rewards(
            allocate_step_buffer(1, lanes), stack_array(np.float64, self.measure_count, lanes)
        )
        buffer_b = replace_rewards(
            allocate_step_buffer(1, lanes), stack_array(np.float64, self.measure_count, lanes)
        )
        error_code = self.first.sample_actions(config.first, words_a, buffer_a, 0, True)
        error_code = merge_error_codes(
            error_code, self.second.sample_actions(config.second, words_b, buffer_b, 0, True)
        )
        error_code = error_code or _step_running_lanes(self.first, config.first, words_a, buffer_a)
        error_code = error_code or _step_running_lanes(
            self.second, config.second, words_b, buffer_b
        )
        for lane in range(0 if error_code else lanes):
            done = (words_a[end_offset + lane] != 0) & (words_b[end_offset + lane] != 0)
            buffer.codes[row * lanes + lane] = done * DONE
            for measure in range(self.measure_count):
                index = measure * lanes + lane
                buffer_index = measure * len(buffer.codes) + row * lanes + lane
                buffer.rewards[buffer_index] = buffer_a.rewards[index] - buffer_b.rewards[index]
            truncated = buffer_a.codes[lane] & TRUNCATED + UNRECORDED == TRUNCATED
            truncated |= buffer_b.codes[lane] & TRUNCATED + UNRECORDED == TRUNCATED
            joint_words[TRUNCATION_COUNT * lanes + lane] += truncated
            if done and self.first.is_active(words_a, lane):
                error_code = merge_error_codes(
                    error_code, self.first.reset_lane(config.first, words_a, lane)
                )
                error_code = merge_error_codes(
                    error_code, self.second.reset_lane(config.second, words_b, lane)
                )
                words_a[end_offset + lane] = words_b[end_offset + lane] = 0
        return error_code

    @subroutine
    def advance(
        self,
        config: PairedSimulatorConfig,
        lane_state: np.ndarray,
        buffer: StepBuffer,
        start: int,
        stop: int,
    ) -> None:
        fill_rows_until_stopped(self, config, config.first.signals, lane_state, buffer, start, stop)

    @inline
    def finish(self, config: PairedSimulatorConfig, lane_state: np.ndarray) -> int:
        words_a, words_b, joint_words = self.split_state(lane_state)
        self.second.release_states(words_b)
        status = self.first.finish(config.first, flat_view(words_a, np.uint32))
        return status if status < 0 else self.first.count_truncations(config.first, joint_words)

    @inline
    def is_running(self, config: PairedSimulatorConfig, lane_state: np.ndarray) -> bool:
        words_a, words_b, joint_words = self.split_state(lane_state)
        running = self.first.is_running(config.first, flat_view(words_a, np.uint32))
        running |= self.second.is_running(config.second, flat_view(words_b, np.uint32))
        return (
            running
            and self.first.count_truncations(config.first, joint_words) != MAX_STEPS_EXCEEDED
        )
