"""A vectorized alternative to `backward`, for short episodes that visit no state twice.

Every visit is then a first visit, so whole rows of the step buffer are reduced at once, with no
branch at the end of an episode. The estimators must be `WholeEpisode` ones that are not `scaled`.
"""

from dataclasses import dataclass

import numpy as np

from ..compiler.jit import VECTOR_WORDS, allocating, inline, subroutine
from ..compiler.static import StaticTuple, make_static_tuple
from ..program import LANES, Program
from ..simd.lanes import full_like, minimum, where
from ..simd.memory import flat_view, load, stack_array, store
from ..stats import moments
from ..stats.estimators import Estimator, MeanReturn, Suffix
from ..step_buffer import (
    DONE,
    UNRECORDED,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    decode_pair,
    start_block,
)
from .backward import PredictionJob
from .visits import AccumulatorLayout

MAX_EPISODE_LENGTH = 48
MAX_HISTOGRAM_BINS = 1 << 15
"""The limit on returns times pairs for `AcyclicHistogramReducer`. Each block clears every bin."""

_ROWS = 64  # Reduced at a time. The buffer's later rows hold the ends of their episodes.
_BUFFER_ROWS = _ROWS + MAX_EPISODE_LENGTH
_RETURN_ROWS = _ROWS + 1
_VECTOR_LANES = 2 * VECTOR_WORDS
_UNDISCOUNTED = MeanReturn(discounted=False)


@inline
def _compute_returns(
    estimator: Estimator, job: PredictionJob, buffer: StepBuffer, returns: StepBuffer
) -> None:
    """Write each step's return to `returns.rewards`, and its weight for q to `returns.ratios`."""
    for first_lane in range(0, LANES, _VECTOR_LANES):
        zero = full_like(0.0, load(buffer.rewards, first_lane, _VECTOR_LANES))
        value, weight = zero, zero
        last_row = _ROWS + job.max_episode_length - 2
        for buffer_index in range(last_row * LANES + first_lane, -1, -LANES):
            done = load(buffer.codes, buffer_index, _VECTOR_LANES) & DONE != 0
            next_suffix = Suffix(where(done, 0.0, value), where(done, 1.0, weight), zero)
            reward = load(buffer.rewards, buffer_index, _VECTOR_LANES)
            q_suffix = estimator.backward(job.layout.discount.gamma, next_suffix, reward)
            value = q_suffix.value
            # All rows from _ROWS on write to one spare row, which keeps the stack small.
            index = minimum(buffer_index, _ROWS * LANES + first_lane)
            store(returns.rewards, index, value)
            if not estimator.on_policy:
                ratio = load(buffer.ratios, buffer_index, _VECTOR_LANES)
                weight = estimator.apply_ratio(q_suffix, ratio).weight
                store(returns.ratios, index, q_suffix.weight)


@inline
def _add_suffix(
    estimator: Estimator, accumulators: np.ndarray, index: np.uint32, suffix: Suffix
) -> None:
    """Add the term of `suffix` to row `index` of `accumulators`."""
    sums = estimator.add(moments.read(accumulators, index), suffix, True)
    moments.write(accumulators, index, sums)


@subroutine
def _accumulate_rows(
    estimator: Estimator,
    estimator_index: int,
    job: PredictionJob,
    buffer: StepBuffer,
    returns: StepBuffer,
    out: np.ndarray,
) -> None:
    """Add the visits in the first _ROWS rows of `buffer` to ``out[estimator_index]``."""
    _compute_returns(estimator, job, buffer, returns)
    layout, accumulators = job.layout, out[estimator_index]
    for buffer_index in range(np.uint64(_ROWS * LANES)):
        code = buffer.codes[buffer_index]
        if code & UNRECORDED:
            continue
        pair = np.uint32(decode_pair(code))
        value = returns.rewards[buffer_index]
        weight = returns.ratios[buffer_index]
        _add_suffix(estimator, accumulators, pair, Suffix(value, weight, 0.0))
        if layout.state_count and not estimator.on_policy:
            state_row = np.uint32(layout.pair_count + pair // np.uint32(layout.action_count))
            v_suffix = Suffix(value, weight * buffer.ratios[buffer_index], 0.0)
            _add_suffix(estimator, accumulators, state_row, v_suffix)


@subroutine
def _finalize_on_policy(layout: AccumulatorLayout, accumulators: np.ndarray) -> None:
    """Finalize each pair's row of `accumulators`, and merge it into its state's row."""
    for pair in range(layout.pair_count):
        if accumulators[pair, moments.VISITS]:
            sums = moments.finalize_unweighted(moments.read(accumulators, pair))
            moments.write(accumulators, pair, sums)
            if layout.state_count:
                state_row = layout.pair_count + pair // layout.action_count
                merged = moments.merge(moments.read(accumulators, state_row), sums)
                moments.write(accumulators, state_row, merged)


@dataclass(frozen=True)
class _AcyclicReducer(Program):
    source: StepSource

    def reduce_rows(
        self, job: PredictionJob, buffer: StepBuffer, returns: StepBuffer, sums: np.ndarray
    ) -> None:
        """Add the first _ROWS rows of `buffer` to `sums`, using `returns` as scratch."""
        raise NotImplementedError

    @inline
    def reduce_block(self, job: PredictionJob, block: int, sums: np.ndarray) -> int:
        """Sample `block` and reduce it into `sums`. Return the truncation count."""
        source = self.source
        config = job.blocks.config
        lookahead = job.max_episode_length - 1
        lane_state = stack_array(np.uint32, source.state_rows, LANES)
        buffer = allocate_step_buffer(_BUFFER_ROWS, LANES)
        returns = allocate_step_buffer(_RETURN_ROWS, LANES)
        start_block(source, job.blocks, block, lane_state)
        filled_rows, running = 0, True
        while running:
            # Iterate once more after the source stops, to reduce the lookahead rows.
            running = source.is_running(config, lane_state)
            source.advance(config, lane_state, buffer, filled_rows, _ROWS + lookahead)
            source.resolve_pairs(config, buffer, filled_rows, _ROWS + lookahead)
            self.reduce_rows(job, buffer, returns, sums)
            for index in range(0, lookahead * LANES, LANES):
                store(buffer.codes, index, load(buffer.codes, _ROWS * LANES + index, LANES))
                store(buffer.rewards, index, load(buffer.rewards, _ROWS * LANES + index, LANES))
                if source.off_policy:
                    store(buffer.ratios, index, load(buffer.ratios, _ROWS * LANES + index, LANES))
            filled_rows = lookahead
        return int(source.finish(config, lane_state))


@dataclass(frozen=True)
class AcyclicMomentReducer(_AcyclicReducer):
    """Adds each visit's term to its accumulator, for each of the `estimators`."""

    estimators: tuple[Estimator, ...]

    @property
    def static_estimators(self) -> StaticTuple:
        """`estimators`, in the form that a kernel can iterate."""
        return make_static_tuple(self.estimators)

    @inline
    def reduce_rows(
        self, job: PredictionJob, buffer: StepBuffer, returns: StepBuffer, sums: np.ndarray
    ) -> None:
        self.static_estimators.for_each(_accumulate_rows, (job, buffer, returns, sums))

    @subroutine
    def run(self, job: PredictionJob, block: int, out: np.ndarray) -> int:
        truncation_count = self.reduce_block(job, block, out)
        if not self.source.off_policy:
            _finalize_on_policy(job.layout, out[0])
        return truncation_count


@dataclass(frozen=True)
class AcyclicHistogramReducer(_AcyclicReducer):
    """For on-policy returns that are small integers: each visit only increments a counter.

    The counters are (returns + 1, pairs). The last row takes the unrecorded steps.
    """

    @subroutine
    def reduce_rows(
        self, job: PredictionJob, buffer: StepBuffer, returns: StepBuffer, sums: np.ndarray
    ) -> None:
        _compute_returns(_UNDISCOUNTED, job, buffer, returns)
        min_return, stop_return = job.return_range
        for index in range(0, _ROWS * LANES, _VECTOR_LANES):
            unrecorded = load(buffer.codes, index, _VECTOR_LANES) & UNRECORDED != 0
            value = where(unrecorded, stop_return, load(returns.rewards, index, _VECTOR_LANES))
            # The low bits of the float 2**52 + k are the integer k.
            store(returns.rewards, index, (value - min_return) * job.layout.pair_count + 2.0**52)
        row_offsets = flat_view(returns.rewards, np.uint64)
        for step in range(np.uint64(_ROWS * LANES)):
            returns.codes[step] = np.uint32(row_offsets[step]) + np.uint32(
                decode_pair(buffer.codes[step])
            )
        for step in range(np.uint64(_ROWS * LANES)):  # Separate, so that the loop above vectorizes.
            sums[returns.codes[step]] += 1

    @allocating
    def run(self, job: PredictionJob, block: int, out: np.ndarray) -> int:
        min_return, stop_return = job.return_range
        pair_count = job.layout.pair_count
        accumulators = out[0]
        counts = np.zeros((stop_return - min_return + 1) * pair_count, np.uint32)
        truncation_count = self.reduce_block(job, block, counts)
        for value in range(min_return, stop_return):
            for pair in range(pair_count):
                count = counts[(value - min_return) * pair_count + pair]
                if count:
                    sums = moments.from_repeated_value(float(value), float(count))
                    merged = moments.merge(moments.read(accumulators, pair), sums)
                    moments.write(accumulators, pair, merged)
        _finalize_on_policy(job.layout, accumulators)
        return truncation_count
