"""Estimates one value from many episodes in a forward pass, for `evaluate` and `replicate`.

Each run's episodes are split, in order, into *segments* of a fixed length, and one lane samples one
segment. The lane saves its moments at every *checkpoint* (an episode count) inside the segment, and
at its end. `checkpoints` then merges the segments, so that the estimate at checkpoint n uses
exactly the run's first n episodes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, subroutine
from ..compiler.static import Static, StaticTuple, make_static_tuple
from ..program import LANES, Program, Width
from ..simd.lanes import Lanes, any_lane, minimum, where
from ..simd.memory import load, load_record, stack_array, store, store_record
from ..sources.binary_search import find_first_greater
from ..stats import extremes, moments
from ..stats.estimators import EMPTY_PREFIX, Estimator, MeanReturn, Prefix
from ..stats.moments import EMPTY, FIELD_COUNT, Moments
from ..step_buffer import (
    DONE,
    FLAG_BITS,
    SourceConfig,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    replace_rewards,
)
from .return_writer import WRITER_ROWS, ReturnBuffer, ReturnWriter

# The rows of each estimator's state, which has one column for each lane.
_PREFIX, _MOMENTS = 0, len(Prefix._fields)
_NEXT_SAVE, _SAVE_COUNT = _MOMENTS + FIELD_COUNT, _MOMENTS + FIELD_COUNT + 1
_LOW, _HIGH = _SAVE_COUNT + 1, _SAVE_COUNT + 2
_STATE_ROWS = _HIGH + 1

STEP_COUNT_FIELD = extremes.count_fields(1)
"""A saved accumulator that tracks extremes has this extra field: the lane's steps so far."""

type _LaneSums = tuple[Prefix, Moments, Lanes, Lanes]
"""The current episode's prefix, the moments, and the minimum and maximum deviation."""


class SegmentLayout(NamedTuple):
    """Which episodes each lane samples. Lanes are indexed across blocks, run after run."""

    run_count: int
    segment_length: int
    segments_per_run: int
    checkpoints: np.ndarray  # Increasing episode counts. The last is the length of a run.


class EvaluationJob(NamedTuple):
    """A job for `ForwardReducer`."""

    config: SourceConfig
    gamma: float
    layout: SegmentLayout


class _BlockState(NamedTuple):
    """What the estimators of one block share."""

    gamma: float
    layout: SegmentLayout
    buffer: StepBuffer
    estimator_states: np.ndarray  # Flat (estimators, _STATE_ROWS, lanes).
    segments: np.ndarray  # From `plan_segments`.
    row_counts: np.ndarray  # `ReturnBuffer.row_counts`, if the buffer holds returns.
    out: np.ndarray


@inline
def get_segment(layout: SegmentLayout, lane: int) -> tuple[int, int, int]:
    """Return the first episode of the segment of `lane`, its length, and its first checkpoint."""
    if lane >= layout.run_count * layout.segments_per_run:
        return 0, 0, 0
    start = lane % layout.segments_per_run * layout.segment_length
    length = minimum(layout.segment_length, layout.checkpoints[-1] - start)
    return start, length, find_first_greater(layout.checkpoints, start)


@inline
def plan_segments(layout: SegmentLayout, first_lane: int, segments: np.ndarray) -> None:
    """Fill `segments`, flat (3, lanes), with each lane's length, start and first checkpoint."""
    lanes = len(segments) // 3
    for lane in range(lanes):
        start, length, checkpoint = get_segment(layout, first_lane + lane)
        segments[lane] = length
        segments[lanes + lane] = start
        segments[2 * lanes + lane] = checkpoint


@inline
def get_next_save(
    layout: SegmentLayout, segments: np.ndarray, lane: int, save_count: Index, episode_count: float
) -> int:
    """Return the episode count at which `lane` next saves, or -1 if `episode_count` is its last."""
    lanes = len(segments) // 3
    length, start, checkpoint = segments[lane], segments[lanes + lane], segments[2 * lanes + lane]
    return (
        -1
        if episode_count == length
        else minimum(layout.checkpoints[checkpoint + save_count] - start, length)
    )


@dataclass(frozen=True)
class _Options(Static):
    """What the reduction depends on. It omits the source, so all sources share compiled code."""

    width: Width
    tracks_extremes: bool
    measure_count: int
    first_measure: int  # The estimators from this index on each read one measure.
    holds_returns: bool  # Whether the buffer holds complete episodes instead of steps.


@inline
def _reduce_row(
    estimator: Estimator, options: _Options, block: _BlockState, buffer_index: int, state: _LaneSums
) -> _LaneSums:
    """Return `state` after the steps of one vector of lanes at `buffer_index`."""
    buffer, width = block.buffer, options.width
    prefix, sums, low, high = state
    done = load(buffer.codes, buffer_index, width.reducer_lanes) & DONE != 0
    reward = load(buffer.rewards, buffer_index, width.reducer_lanes)
    ratio = (
        reward if estimator.on_policy else load(buffer.ratios, buffer_index, width.reducer_lanes)
    )
    prefix, episode = estimator.forward(block.gamma, prefix, reward, ratio, done)
    # This branch pays off only where updating the sums is expensive.
    if (estimator.scaled or width.buffer_rows == 1) and not any_lane(done):
        return prefix, sums, low, high
    sums = estimator.add(sums, episode, done)
    if options.tracks_extremes:
        deviation = episode.value - sums.pivot
        if not estimator.on_policy:
            deviation = extremes.compute_deviation(
                estimator.make_term(episode), sums.pivot, estimator.scaled
            )
        deviation = where(done, deviation, 0.0)  # The extremes start at 0, so 0 changes neither.
        low = where(deviation < low, deviation, low)
        high = where(deviation > high, deviation, high)
    return prefix, sums, low, high


@inline
def _get_row_count(options: _Options, block: _BlockState, lane: int) -> int:
    """Return the number of filled buffer rows in the column of `lane`."""
    return (
        block.row_counts[lane & -options.width.group_lanes]
        if options.holds_returns
        else options.width.buffer_rows
    )


@inline
def _reduce_until_save(
    estimator: Estimator, options: _Options, block: _BlockState, offset: int, row: int
) -> int:
    """Reduce the lanes whose state is at `offset`, from `row` until one of them must save.

    Return the next row.
    """
    width, states = options.width, block.estimator_states
    lanes = width.lanes
    first_lane = offset & (lanes - 1)
    row_count = _get_row_count(options, block, first_lane)
    state = (
        load_record(states, offset + _PREFIX * lanes, lanes, EMPTY_PREFIX, width.reducer_lanes),
        load_record(states, offset + _MOMENTS * lanes, lanes, EMPTY, width.reducer_lanes),
        load(states, offset + _LOW * lanes, width.reducer_lanes),
        load(states, offset + _HIGH * lanes, width.reducer_lanes),
    )
    next_save = load(states, offset + _NEXT_SAVE * lanes, width.reducer_lanes)
    # Skip the per-row test if the buffer has one row, or if no lane can reach a checkpoint in it.
    if width.buffer_rows == 1 or not any_lane(
        (next_save > 0.0) & (state[1].visits + row_count >= next_save)
    ):
        for buffer_index in range(row * lanes + first_lane, row_count * lanes, lanes):
            state = _reduce_row(estimator, options, block, buffer_index, state)
        row = row_count
    while row < row_count and not any_lane(state[1].visits == next_save):
        state = _reduce_row(estimator, options, block, row * lanes + first_lane, state)
        row += 1
    store_record(states, offset + _PREFIX * lanes, lanes, state[0])
    store_record(states, offset + _MOMENTS * lanes, lanes, state[1])
    if options.tracks_extremes:
        store(states, offset + _LOW * lanes, state[2])
        store(states, offset + _HIGH * lanes, state[3])
    return row


@subroutine
def _save_checkpoints(
    estimator: Estimator,
    estimator_index: int,
    options: _Options,
    block: _BlockState,
    buffer_index: int,
    earlier_steps: int,
) -> None:
    """Save the moments of the lanes that reached a checkpoint in the vector at `buffer_index`."""
    width, states = options.width, block.estimator_states
    lanes = width.lanes
    first_lane, row = buffer_index & (lanes - 1), buffer_index // lanes
    for lane in range(first_lane, first_lane + width.reducer_lanes):
        offset = estimator_index * _STATE_ROWS * lanes + lane
        sums = load_record(states, offset + _MOMENTS * lanes, lanes, EMPTY, 1)
        if sums.visits == states[offset + _NEXT_SAVE * lanes]:
            save_count = np.int64(states[offset + _SAVE_COUNT * lanes])
            accumulator = block.out[lane, estimator_index, save_count]
            moments.write(accumulator, 0, estimator.finalize(sums))
            if options.tracks_extremes:
                code = block.buffer.codes[row * lanes + lane]
                accumulator[STEP_COUNT_FIELD] = earlier_steps + (
                    code >> FLAG_BITS if options.holds_returns else row + 1
                )
                accumulator[extremes.COUNT] = 1.0
                accumulator[extremes.LOW] = states[offset + _LOW * lanes]
                accumulator[extremes.HIGH] = states[offset + _HIGH * lanes]
            states[offset + _SAVE_COUNT * lanes] += 1.0
            next_save = get_next_save(
                block.layout, block.segments, lane, save_count + 1, sums.visits
            )
            states[offset + _NEXT_SAVE * lanes] = next_save


@subroutine
def _reduce_buffer(
    estimator: Estimator,
    estimator_index: int,
    options: _Options,
    block: _BlockState,
    earlier_steps: int,
) -> None:
    """Apply `estimator` to `block.buffer`, before which each lane took `earlier_steps` steps."""
    width = options.width
    if options.measure_count > 1 and estimator_index > options.first_measure:
        measure = estimator_index - options.first_measure
        rewards = block.buffer.rewards[measure * len(block.buffer.codes) :]
        block = _BlockState(
            block.gamma,
            block.layout,
            replace_rewards(block.buffer, rewards),
            block.estimator_states,
            block.segments,
            block.row_counts,
            block.out,
        )
    for first_lane in range(0, width.lanes, width.reducer_lanes):
        offset, row = estimator_index * _STATE_ROWS * width.lanes + first_lane, 0
        while row < _get_row_count(options, block, first_lane):
            row = _reduce_until_save(estimator, options, block, offset, row)
            states = block.estimator_states
            episode_counts = load(states, offset + _MOMENTS * width.lanes, width.reducer_lanes)
            next_save = load(states, offset + _NEXT_SAVE * width.lanes, width.reducer_lanes)
            if any_lane(episode_counts == next_save):
                buffer_index = (row - 1) * width.lanes + first_lane
                _save_checkpoints(
                    estimator, estimator_index, options, block, buffer_index, earlier_steps
                )


@dataclass(frozen=True)
class ForwardReducer(Program):
    """Fills `out` (LANES, estimators, saves, fields) with each lane's saved accumulators."""

    source: StepSource
    estimators: tuple[Estimator, ...]
    tracks_extremes: bool = False  # Whether each accumulator has one bucket of `extremes`.

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return LANES // self.source.width.lanes

    @property
    def state_rows(self) -> int:
        """The rows of all the estimators' states."""
        return _STATE_ROWS * len(self.estimators)

    @property
    def options(self) -> _Options:
        """The compile-time options of the reduction."""
        measure_count = self.source.measure_count
        first_measure = len(self.estimators) - measure_count
        holds_returns = isinstance(self.source.writer, ReturnWriter)
        return _Options(
            self.source.width, self.tracks_extremes, measure_count, first_measure, holds_returns
        )

    @property
    def reward_rows(self) -> int:
        """The rows of the buffer's rewards, for all measures."""
        return self.source.measure_count * self.source.width.buffer_rows

    @property
    def static_estimators(self) -> StaticTuple:
        """`estimators`, in the form that a kernel can iterate."""
        return make_static_tuple(self.estimators)

    @subroutine
    def run(self, job: EvaluationJob, part: int, out: np.ndarray) -> int:
        source, width = self.source, self.source.width
        states = stack_array(np.float64, self.state_rows, width.lanes)
        segments = stack_array(np.int64, 3, width.lanes)
        rewards = stack_array(np.float64, self.reward_rows, width.lanes)
        buffer = replace_rewards(allocate_step_buffer(width.buffer_rows, width.lanes), rewards)
        row_counts = stack_array(np.int64, 1, width.lanes)
        block = _BlockState(job.gamma, job.layout, buffer, states, segments, row_counts, out)
        plan_segments(job.layout, part * width.lanes, segments)
        for lane in range(width.lanes):
            for offset in range(lane, len(states), _STATE_ROWS * width.lanes):
                store_record(states, offset + _PREFIX * width.lanes, width.lanes, EMPTY_PREFIX)
                store_record(states, offset + _MOMENTS * width.lanes, width.lanes, EMPTY)
                next_save = get_next_save(job.layout, segments, lane, 0, 0.0)
                states[offset + _NEXT_SAVE * width.lanes] = next_save
                for row in _SAVE_COUNT, _LOW, _HIGH:
                    states[offset + row * width.lanes] = 0.0
        lane_state = stack_array(np.uint32, source.state_rows, width.lanes)
        source.start(job.config, part * width.lanes, segments, lane_state)
        self.run_lanes(job, lane_state, block)
        return source.finish(job.config, lane_state)

    @inline
    def run_lanes(self, job: EvaluationJob, lane_state: np.ndarray, block: _BlockState) -> None:
        """Sample and reduce, until every lane has completed its segment."""
        source, earlier_steps = self.source, 0
        while source.is_running(job.config, lane_state):
            source.advance(job.config, lane_state, block.buffer, 0, source.width.buffer_rows)
            self.static_estimators.for_each(_reduce_buffer, (self.options, block, earlier_steps))
            earlier_steps += source.width.buffer_rows


@dataclass(frozen=True)
class _ReturnReducer(ForwardReducer):
    """A `ForwardReducer` for a source whose writer is a `ReturnWriter`."""

    @property
    def writer(self) -> ReturnWriter:
        """The source's writer."""
        assert isinstance(self.source.writer, ReturnWriter)
        return self.source.writer

    @inline
    def run_lanes(self, job: EvaluationJob, lane_state: np.ndarray, block: _BlockState) -> None:
        source, width, earlier_steps = self.source, self.source.width, 0
        lane_sums = stack_array(np.float64, WRITER_ROWS, width.lanes)
        pending_codes = stack_array(np.uint32, 1, width.lanes)
        codes, rewards, ratios, next_states = block.buffer
        returns = ReturnBuffer(
            codes,
            rewards,
            ratios,
            next_states,
            lane_sums,
            pending_codes,
            block.row_counts,
            job.gamma,
        )
        self.writer.start(returns)
        while source.is_running(job.config, lane_state):
            # The source touches the extra fields of `returns` only through its writer.
            source.advance(job.config, lane_state, returns, 0, width.buffer_rows)  # type: ignore[arg-type]
            self.writer.flush(returns)
            self.static_estimators.for_each(_reduce_buffer, (self.options, block, earlier_steps))
            earlier_steps += width.buffer_rows
            for group in range(0, width.lanes, width.group_lanes):
                block.row_counts[group] = 0


def make_forward_reducer(
    source: StepSource,
    mean_length: float,
    estimators: tuple[Estimator, ...],
    tracks_extremes: bool,
) -> ForwardReducer:
    """Return the faster reducer for episodes of about `mean_length` steps. Both give equal bits."""
    sums_returns = len(estimators) == 1 and estimators[0].on_policy and source.measure_count == 1
    # A GPU's buffer is in registers. A source that steps whole groups fills a buffer so cheaply
    # that a `ReturnWriter` is faster only if few of a group's steps end an episode.
    if source.lanes_per_write > 1:
        sums_returns &= mean_length >= 2 * source.lanes_per_write
    if not (sums_returns and source.lanes_per_write and source.width.buffer_rows > 1):
        return ForwardReducer(source, estimators, tracks_extremes)
    writer = ReturnWriter(estimators[0], source.width, source.lanes_per_write)
    return _ReturnReducer(
        replace(source, writer=writer), (MeanReturn(discounted=False),), tracks_extremes
    )
