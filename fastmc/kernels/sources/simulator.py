"""Samples episodes from a user's compiled simulator, in parallel lanes.

Each lane has its own generator, and each scalar of the state has its own row of `lane_words`. One
time step is a few loops over the lanes: sample actions, step, and then count and reset the lanes
whose episodes ended. If the user's functions are simple, LLVM vectorizes those loops.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..compiler.jit import Index, inline, subroutine
from ..program import FAILED, Width
from ..random.streams import open_stream
from ..simd.lanes import where
from ..simd.memory import flat_view, load
from ..step_buffer import MAX_STEPS, MAX_STEPS_EXCEEDED, StepBuffer, StepWriter
from ..user_functions import (
    ERROR_CODE,
    INVALID_VALUE,
    OBSERVE,
    call_user_function,
    record_error,
    should_stop,
)
from .lane_words import (
    ACTION,
    CURSOR,
    END_REASON,
    EPISODES_LEFT,
    OBSERVATION,
    STATE,
    TIME,
    TRUNCATION_COUNT,
    as_integers,
    take_state,
)
from .simulator_config import (
    INVALID_OBSERVATION,
    UNDEFINED_POLICY,
    SimulatorConfig,
    merge_error_codes,
)
from .simulator_lane import SimulatorLane, inline_with_refcounts
from .start_states import seek_episode


class _RowSource[Config](Protocol):
    """A source whose steps can fail."""

    @property
    def width(self) -> Width: ...

    @property
    def writer(self) -> StepWriter: ...

    def fill_row(self, config: Config, state: np.ndarray, buffer: StepBuffer, row: int, /) -> int:
        """Fill `row` of `buffer`. Return an error code, or 0."""


@inline
def fill_rows_until_stopped[Config](
    source: _RowSource[Config],
    config: Config,
    signals: np.ndarray,
    state: np.ndarray,
    buffer: StepBuffer,
    start: int,
    stop: int,
) -> None:
    """Fill rows `start` to `stop` of `buffer`. After an error or a stop request, clear the rest."""
    row = start
    while row < stop and not should_stop(signals):
        error_code = source.fill_row(config, state, buffer, row)
        record_error(signals, error_code)
        row += error_code == 0
    source.writer.clear(buffer, row * source.width.lanes, stop * source.width.lanes)


@dataclass(frozen=True)
class SimulatorSource(SimulatorLane):
    """Runs `functions` under `SimulatorConfig.policy`, or under their own policy function."""

    lanes_per_write = 1

    @property
    def state_rows(self) -> int:  # type: ignore[override]
        return 2 * (STATE + self.functions.code.state_words + self.snapshot_words)

    @inline
    def copy_state(self, lane_state: np.ndarray, lane: Index, words: np.ndarray) -> None:
        lane_words = flat_view(lane_state, np.int64)
        for word in range(self.snapshot_words):
            words[word] = lane_words[(STATE + word) * self.width.lanes + lane]

    @inline
    def copy_next_state(self, lane_state: np.ndarray, lane: Index, words: np.ndarray) -> None:
        lane_words = flat_view(lane_state, np.int64)
        for word in range(self.snapshot_words):
            words[word] = lane_words[(STATE + self.snapshot_words + word) * self.width.lanes + lane]

    @inline
    def is_active(self, lane_words: np.ndarray, lane: int) -> bool:
        """Return whether `lane` steps. A finished lane does only if the loop may be vectorized."""
        return (
            self.functions.may_vectorize or lane_words[EPISODES_LEFT * self.width.lanes + lane] >= 0
        )

    @inline
    def sample_actions(
        self,
        config: SimulatorConfig,
        lane_words: np.ndarray,
        buffer: StepBuffer,
        row: int,
        skips_done: bool,
    ) -> int:
        """Sample all actions for `row`, unless the policy is a function. Return an error code or 0.

        A lane that takes no step has no observation, so the policy need not be defined for it. With
        `skips_done` those are the lanes whose episode has ended, and otherwise the inactive lanes.
        """
        action_bits, lanes = 0, self.width.lanes
        for lane in range(0 if self.functions.has_policy else lanes):
            action = self.sample_action(config, lane_words, buffer, row * lanes + lane, lane)
            is_idle = (
                lane_words[END_REASON * lanes + lane] != 0
                if skips_done
                else not self.is_active(lane_words, lane)
            )
            lane_words[ACTION * lanes + lane] = action = where(is_idle, 0, action)
            action_bits |= action
        return where(action_bits < 0, UNDEFINED_POLICY, 0)

    @subroutine
    def reset_done_lanes(self, config: SimulatorConfig, lane_words: np.ndarray) -> int:
        """Reset each active lane whose episode has ended. Return an error code, or 0."""
        error_code = 0
        for lane in range(self.width.lanes):
            needs_reset = lane_words[END_REASON * self.width.lanes + lane] and self.is_active(
                lane_words, lane
            )
            if needs_reset and not self.must_abort(error_code):
                error_code = merge_error_codes(
                    error_code, self.reset_lane(config, lane_words, lane)
                )
        return error_code

    @inline
    def start(
        self,
        config: SimulatorConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        lane_state: np.ndarray,
    ) -> None:
        lane_words = flat_view(lane_state, np.int64)
        lanes = self.width.lanes
        for index in range(self.state_rows // 2 * lanes):
            lane_words[index] = 0
        for lane in range(lanes):
            generator = open_stream(config.key, config.run, np.uint64(first_lane + lane))
            self.seed_lane(lane_words, lane, generator)
            lane_words[TIME * lanes + lane] = lane_words[END_REASON * lanes + lane] = 1
            lane_words[EPISODES_LEFT * lanes + lane] = episodes_per_lane[lane] - 1
        if self.has_start_plan(config):
            # Skip the episodes of earlier blocks, assuming that all of them reach the horizon.
            first_episode = first_lane * episodes_per_lane[0] // config.limits.horizon
            seek_episode(config.start_plan, lane_words[CURSOR * lanes :], first_episode)
        record_error(config.signals, self.reset_done_lanes(config, lane_words))

    @inline
    def fill_row(
        self, config: SimulatorConfig, lane_words: np.ndarray, buffer: StepBuffer, row: int
    ) -> int:
        """Step every lane, and fill `row` of `buffer`. Return an error code, or 0."""
        lanes = self.width.lanes
        error_code = self.sample_actions(config, lane_words, buffer, row, False)
        if error_code:
            return error_code
        any_done = 0
        for lane in range(lanes):
            if self.is_active(lane_words, lane) and not self.must_abort(error_code):
                error_code = merge_error_codes(
                    error_code, self.step_lane(config, lane_words, buffer, row * lanes + lane, lane)
                )
                any_done |= lane_words[END_REASON * lanes + lane]
            else:
                lane_words[END_REASON * lanes + lane] = 0
                self.writer.clear(buffer, row * lanes + lane, row * lanes + lane + 1)
        if error_code or not any_done:
            return error_code
        for lane in range(lanes):
            self.count_episode_end(lane_words, lane)
        for group in range(0, lanes, self.width.group_lanes):
            done = load(lane_words, END_REASON * lanes + group, self.width.group_lanes) != 0
            self.writer.finish_group(buffer, row * lanes + group, done)
        return self.reset_done_lanes(config, lane_words)

    @inline
    def advance(
        self,
        config: SimulatorConfig,
        lane_state: np.ndarray,
        buffer: StepBuffer,
        start: int,
        stop: int,
    ) -> None:
        lane_words = flat_view(lane_state, np.int64)
        fill_rows_until_stopped(self, config, config.signals, lane_words, buffer, start, stop)

    @inline
    def resolve_pairs(
        self, config: SimulatorConfig, buffer: StepBuffer, start: int, stop: int
    ) -> None:
        pass

    @inline
    def count_truncations(self, config: SimulatorConfig, lane_words: np.ndarray) -> int:
        """Return the number of truncated episodes so far, or MAX_STEPS_EXCEEDED."""
        count = 0
        for lane in range(self.width.lanes):
            count += lane_words[TRUNCATION_COUNT * self.width.lanes + lane]
        return MAX_STEPS_EXCEEDED if count and config.limits.horizon > MAX_STEPS else count

    @inline
    def is_running(self, config: SimulatorConfig, lane_state: np.ndarray) -> bool:
        lane_words, common_bits = flat_view(lane_state, np.int64), -1
        for lane in range(
            self.width.lanes
        ):  # The sign bit remains only if every lane has finished.
            common_bits &= lane_words[EPISODES_LEFT * self.width.lanes + lane]
        running = (
            common_bits >= 0 and self.count_truncations(config, lane_words) != MAX_STEPS_EXCEEDED
        )
        return running and not should_stop(config.signals)

    @inline_with_refcounts
    def release_states(self, lane_words: np.ndarray) -> None:
        """Free the arrays that the states in `lane_words` still own."""
        for lane in range(self.width.lanes if self.functions.allocates else 0):
            take_state(self, lane_words, lane)

    @inline_with_refcounts
    def record_invalid_observation(self, config: SimulatorConfig, lane_words: np.ndarray) -> None:
        """If a lane's observation caused the error, write 1 and the observation to the signals."""
        lanes, error_code = self.width.lanes, config.signals[ERROR_CODE]
        for lane in range(lanes):
            is_invalid = (
                error_code == INVALID_OBSERVATION and lane_words[OBSERVATION * lanes + lane] < 0
            )
            is_undefined = error_code == UNDEFINED_POLICY and lane_words[ACTION * lanes + lane] < 0
            if (
                (is_invalid or is_undefined)
                and self.is_active(lane_words, lane)
                and not config.signals[INVALID_VALUE]
            ):
                config.signals[INVALID_VALUE] = 1
                state = take_state(self, lane_words, lane)
                components = as_integers(
                    call_user_function(self.functions, OBSERVE, (state, *config.parameters))[0]
                )
                for index in range(len(components)):
                    config.signals[INVALID_VALUE + 1 + index] = components[index]

    @inline
    def finish(self, config: SimulatorConfig, lane_state: np.ndarray) -> int:
        lane_words = flat_view(lane_state, np.int64)
        if config.signals[ERROR_CODE]:
            self.record_invalid_observation(config, lane_words)
        self.release_states(lane_words)
        return FAILED if should_stop(config.signals) else self.count_truncations(config, lane_words)
