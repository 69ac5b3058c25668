"""Applies user-defined estimators to sampled and to logged episodes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, subroutine
from ..compiler.static import StaticTuple, make_static_tuple
from ..program import LANES
from ..simd.lanes import where
from ..simd.memory import stack_array
from ..stats.extremes import add_term
from ..stats.moments import Term
from ..stats.updates import Span, Steps
from ..user_functions import (
    ESTIMATOR,
    CallbackContext,
    UserFunction,
    call_user_function,
    record_error,
    should_stop,
)
from .episode_buffer import EpisodeBuffer, EpisodeReducer
from .forward import EvaluationJob, SegmentLayout, get_next_save, plan_segments
from .logged import EpisodeLog, get_episode_span

INVALID_TERM = -1
"""The error code for a value that is NaN, or a weight that is negative, infinite or NaN."""

_NEXT_SAVE, _EPISODE_COUNT = LANES, 2 * LANES  # Offsets in `_BlockState.counters`.


@inline
def _call_estimator(
    estimator: UserFunction,
    context: CallbackContext,
    steps: Steps,
    span: Span,
    index_scratch: np.ndarray,
) -> Term:
    """Return the term of `estimator` for the episode at `span`, and record any error."""
    if should_stop(context.signals):
        return Term(0.0, 0.0, 0.0, False)
    episode = estimator.make_episode(context, steps, span, index_scratch)
    result, error_code = call_user_function(estimator, ESTIMATOR, (episode,))
    value, weight = np.float64(result[0]), np.float64(result[1])
    value = where(weight == 0.0, 0.0, value)
    is_valid = (weight >= 0.0) & (weight < np.inf) & (value == value)
    record_error(context.signals, where(is_valid, error_code, INVALID_TERM))
    return Term(value, weight, 0.0, weight > 0.0)


class _BlockState(NamedTuple):
    context: CallbackContext
    layout: SegmentLayout
    segments: np.ndarray
    counters: np.ndarray  # Flat (3, LANES): each lane's save count, next save and episode count.
    out: np.ndarray


@inline
def _apply_estimator(
    estimator: UserFunction,
    estimator_index: int,
    state: _BlockState,
    episodes: EpisodeBuffer,
    span: Span,
    lane: int,
) -> None:
    term = _call_estimator(estimator, state.context, episodes.steps, span, episodes.index_scratch)
    add_term(state.out[lane, estimator_index, state.counters[lane]], term, False)


@dataclass(frozen=True)
class UserEstimatorReducer(EpisodeReducer[_BlockState]):
    """Fills the same output as `ForwardReducer`, for user-defined `estimators`."""

    estimators: tuple[UserFunction, ...]

    calls_user_functions = True

    @property
    def reads_pairs(self) -> bool:
        return any(estimator.reads_labels for estimator in self.estimators)

    @property
    def static_estimators(self) -> StaticTuple:
        """`estimators`, in the form that a kernel can iterate."""
        return make_static_tuple(self.estimators)

    @subroutine
    def save_checkpoint(self, state: _BlockState, lane: int) -> None:
        """Freeze the accumulators of `lane`, and continue in a copy of them."""
        save_count, episode_count = state.counters[lane], state.counters[_EPISODE_COUNT + lane]
        next_save = get_next_save(state.layout, state.segments, lane, save_count + 1, episode_count)
        state.counters[lane] = save_count + 1
        state.counters[_NEXT_SAVE + lane] = next_save
        for estimator_index in range(state.out.shape[1] if next_save > 0 else 0):
            saves = state.out[lane, estimator_index]
            for field in range(saves.shape[1]):
                saves[save_count + 1, field] = saves[save_count, field]

    @inline
    def reduce_episode(
        self, state: _BlockState, episodes: EpisodeBuffer, span: Span, lane: int
    ) -> None:
        self.static_estimators.for_each(_apply_estimator, (state, episodes, span, lane))
        state.counters[_EPISODE_COUNT + lane] += 1
        if state.counters[_EPISODE_COUNT + lane] == state.counters[_NEXT_SAVE + lane]:
            self.save_checkpoint(state, lane)

    @subroutine
    def run(self, job: tuple[EvaluationJob, CallbackContext], block: int, out: np.ndarray) -> int:
        (config, _, layout), context = job
        segments, counters = stack_array(np.int64, 3, LANES), stack_array(np.int64, 3, LANES)
        plan_segments(layout, block * LANES, segments)
        for lane in range(LANES):
            counters[lane] = counters[_EPISODE_COUNT + lane] = 0
            counters[_NEXT_SAVE + lane] = get_next_save(layout, segments, lane, 0, 0)
        state = _BlockState(context, layout, segments, counters, out)
        return self.run_lanes(state, config, block * LANES, segments)


@inline
def compute_user_terms(
    estimator: UserFunction,
    context: CallbackContext,
    log: EpisodeLog,
    index_scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` (episodes, 2) with the value and weight of each episode of `log`."""
    for episode in range(len(out)):
        span = get_episode_span(log, episode)
        term = _call_estimator(estimator, context, log.steps, span, index_scratch)
        out[episode, 0], out[episode, 1] = term.value, term.weight
