"""Assembles each lane's steps into contiguous episodes, for reducers that need complete ones.

Each lane has its own region of memory, and all lanes write at the same offset in theirs, so a step
buffer is appended by a transposition. A bit mask over the buffer's rows then locates the episodes.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ..compiler.internals import trailing_zeros
from ..compiler.jit import VECTOR_WORDS, allocating, inline, subroutine
from ..program import LANES, Program
from ..simd.lanes import convert, full_like, minimum, where
from ..simd.memory import load, stack_array, store, transpose
from ..sources.alias_table import TERMINAL
from ..stats.updates import Span, Steps
from ..step_buffer import (
    DONE,
    MAX_STEPS_EXCEEDED,
    NO_HORIZON,
    TRUNCATED,
    UNRECORDED,
    SourceConfig,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    decode_pair,
)

MASK_ROWS = 64
"""The rows of a step buffer that `compute_row_masks` reads: one for each bit of a word."""

_MIN_CAPACITY = 4 * MASK_ROWS + 8  # The 8 keeps the lanes' regions out of the same cache sets.
_DRY_RUN_CAPACITY = 1 << 16
_ONE = np.uint64(1)


class EpisodeBuffer(NamedTuple):
    """The episodes in progress. The region of lane k begins at step ``k * capacity``."""

    steps: Steps
    capacity: int
    index_scratch: np.ndarray  # For `UserFunction.make_episode`.


@subroutine
def compute_row_masks(buffer: StepBuffer, masks: np.ndarray) -> None:
    """Fill `masks`, flat (2, LANES) uint64, with bits for the DONE rows and the recorded rows."""
    for first_lane in range(0, LANES, VECTOR_WORDS):
        done = unrecorded = full_like(0, load(masks, first_lane, VECTOR_WORDS))
        for buffer_index in range((MASK_ROWS - 1) * LANES + first_lane, -1, -LANES):
            codes = convert(load(buffer.codes, buffer_index, VECTOR_WORDS), np.uint64)
            done = done + done + (codes & DONE)
            unrecorded = unrecorded + unrecorded + ((codes & UNRECORDED) >> 1)
        store(masks, first_lane, done)
        store(masks, LANES + first_lane, ~unrecorded)


@inline
def _append_rows(rows: np.ndarray, regions: np.ndarray, capacity: int, end: int) -> None:
    """Transpose `rows` (MASK_ROWS, LANES) into `regions` (LANES, capacity), at column `end`."""
    for lane in range(0, LANES, VECTOR_WORDS):
        for row in range(0, MASK_ROWS, VECTOR_WORDS):
            offsets = row * LANES + lane, LANES, lane * capacity + end + row, capacity
            transpose(rows, regions, offsets, VECTOR_WORDS)


@dataclass(frozen=True)
class EpisodeReducer[State](Program):
    """Passes the complete episodes of `source` to `reduce_episode`, each lane's in order.

    In its methods, `starts[lane]` is the offset at which the lane's current episode begins, and
    `starts[LANES]` is the offset at which the steps of all lanes end.
    """

    source: StepSource

    calls_user_functions: ClassVar[bool] = False
    """Whether it needs ratios of 1 on-policy, the state after a truncation, and `index_scratch`."""

    @property
    def reads_pairs(self) -> bool:
        """Whether `reduce_episode` reads the state-action pairs."""
        return True

    def reduce_episode(self, state: State, episodes: EpisodeBuffer, span: Span, lane: int) -> None:
        """Add the episode of `lane` at `span` of `episodes` to `state`."""
        raise NotImplementedError

    @allocating
    def allocate_episodes(self, capacity: int) -> EpisodeBuffer:
        """Return a buffer for `capacity` steps of each lane."""
        size = LANES * capacity
        has_ratios = self.source.off_policy or self.calls_user_functions
        ratios = np.empty(size if has_ratios else 0, np.float64)
        for step in range(0 if self.source.off_policy else len(ratios)):
            ratios[step] = 1.0
        steps = Steps(np.empty(size, np.uint32), np.empty(size, np.float64), ratios)
        index_scratch = np.empty((3, capacity if self.calls_user_functions else 0), np.int64)
        return EpisodeBuffer(steps, capacity, index_scratch)

    @subroutine
    def move_episodes(
        self, old: EpisodeBuffer, new: EpisodeBuffer, starts: np.ndarray, end: int, shift: int
    ) -> None:
        """Copy the steps from `starts` to `end` of `old` into `new`, `shift` steps earlier."""
        old_steps, new_steps = old.steps, new.steps
        for lane in range(LANES):
            for step in range(starts[lane], end):
                old_index = lane * old.capacity + step
                new_index = lane * new.capacity + step - shift
                new_steps.pairs[new_index], new_steps.rewards[new_index] = (
                    old_steps.pairs[old_index],
                    old_steps.rewards[old_index],
                )
                if self.source.off_policy:
                    new_steps.ratios[new_index] = old_steps.ratios[old_index]
            starts[lane] -= shift

    @subroutine
    def reduce_buffer(
        self,
        state: State,
        config: SourceConfig,
        buffer: StepBuffer,
        episodes: EpisodeBuffer,
        starts: np.ndarray,
    ) -> None:
        """Append `buffer` to `episodes`, and reduce the episodes that end in it."""
        masks, pairs = stack_array(np.uint64, 2, LANES), stack_array(np.uint32, MASK_ROWS, LANES)
        end, steps = starts[LANES], episodes.steps
        compute_row_masks(buffer, masks)
        _append_rows(buffer.rewards, steps.rewards, episodes.capacity, end)
        if self.source.off_policy:
            _append_rows(buffer.ratios, steps.ratios, episodes.capacity, end)
        if self.reads_pairs:
            self.source.resolve_pairs(config, buffer, 0, MASK_ROWS)
            for row_start in range(0, MASK_ROWS * LANES, LANES):
                store(pairs, row_start, decode_pair(load(buffer.codes, row_start, LANES)))
            _append_rows(pairs, steps.pairs, episodes.capacity, end)
        for lane in range(LANES):
            done = masks[lane]
            recorded = masks[LANES + lane]
            start = starts[lane]
            region = lane * episodes.capacity
            while True:
                # An episode begins at a recorded step. Others are warm-up or surplus steps.
                start = where(start < end, start, end + np.int64(trailing_zeros(recorded)))
                if done == 0:
                    break
                row = np.int64(trailing_zeros(done))
                if start <= end + row:
                    buffer_index = np.uint64(row * LANES + lane)
                    truncated = buffer.codes[buffer_index] >= TRUNCATED
                    next_state = TERMINAL
                    if self.calls_user_functions and self.reads_pairs and truncated:
                        next_state = buffer.next_states[buffer_index]
                    first_step, stop = region + start, region + end + row + 1
                    recorded_stop = first_step + config.limits.recorded_steps
                    span = Span(first_step, recorded_stop, stop, truncated, next_state)
                    self.reduce_episode(state, episodes, span, lane)
                    start = end
                    recorded = recorded & ~(done ^ (done - _ONE))
                done &= done - _ONE
            starts[lane] = start

    @subroutine
    def exceeds_max_steps(
        self,
        config: SourceConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        buffer: StepBuffer,
    ) -> bool:
        """Sample the block without storing it. Return whether an episode exceeds MAX_STEPS."""
        lane_state = stack_array(np.uint32, self.source.state_rows, LANES)
        self.source.start(config, first_lane, episodes_per_lane, lane_state)
        while self.source.is_running(config, lane_state):
            self.source.advance(config, lane_state, buffer, 0, MASK_ROWS)
        return bool(self.source.finish(config, lane_state) == MAX_STEPS_EXCEEDED)

    @allocating
    def run_lanes(
        self, state: State, config: SourceConfig, first_lane: int, episodes_per_lane: np.ndarray
    ) -> int:
        """Sample `episodes_per_lane` and reduce them into `state`. Return the truncation count."""
        source = self.source
        buffer = allocate_step_buffer(MASK_ROWS, LANES)
        episodes = self.allocate_episodes(_MIN_CAPACITY)
        lane_state = stack_array(np.uint32, source.state_rows, LANES)
        starts = stack_array(np.int64, 2, LANES)
        for lane in range(LANES + 1):
            starts[lane] = 0
        source.start(config, first_lane, episodes_per_lane, lane_state)
        while source.is_running(config, lane_state):
            end = starts[LANES]
            if end + MASK_ROWS > episodes.capacity:
                oldest = end
                for lane in range(LANES):
                    oldest = minimum(oldest, starts[lane])
                oldest, target = oldest & -8, episodes
                if 2 * (end - oldest) + MASK_ROWS > episodes.capacity:
                    capacity = 3 * (end - oldest) + _MIN_CAPACITY
                    unbounded = config.limits.horizon == NO_HORIZON
                    # Before a large allocation, check that the block will not fail anyway.
                    needs_dry_run = unbounded and episodes.capacity < _DRY_RUN_CAPACITY <= capacity
                    if needs_dry_run and self.exceeds_max_steps(
                        config, first_lane, episodes_per_lane, buffer
                    ):
                        source.finish(config, lane_state)
                        return MAX_STEPS_EXCEEDED
                    target = self.allocate_episodes(capacity)
                self.move_episodes(episodes, target, starts, end, oldest)
                episodes, starts[LANES] = target, end - oldest
            source.advance(config, lane_state, buffer, 0, MASK_ROWS)
            self.reduce_buffer(state, config, buffer, episodes, starts)
            starts[LANES] += MASK_ROWS
        return int(source.finish(config, lane_state))
