"""Applies the estimators to logged episodes."""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import allocating, inline, kernel
from ..simd.lanes import any_lane, minimum, view, where
from ..simd.memory import flat_view, gather, load, load_record, stack_array, store, store_record
from ..stats import moments
from ..stats.estimators import EMPTY_PREFIX, Estimator, Suffix
from ..stats.moments import EMPTY, FIELD_COUNT
from ..stats.updates import Span, Steps, UpdateRule
from .visits import AccumulatorLayout, accumulate_episode, allocate_scratch, finalize_accumulators

_LANES = 8  # Results depend on it, so it must not follow the processor's vector width.


class EpisodeLog(NamedTuple):
    """Logged episodes. Episode k is steps ``offsets[k]`` to ``offsets[k + 1]``."""

    steps: Steps  # If `ratios` is empty, every ratio is 1.
    offsets: np.ndarray  # (episodes + 1,) int64
    gamma: float
    last_states: np.ndarray  # (episodes,) or empty: the state after a truncation, or -1.
    max_visit_steps: int = 1 << 62  # Only this many steps of an episode count as visits.


@kernel
def find_ratio_range(ratios: np.ndarray) -> tuple[float, float, float]:
    """Return the minimum, the nonzero minimum and the maximum of `ratios` and 1."""
    # Nonnegative floats have the same order as their bits, and integer loops vectorize.
    # Subtracting 1 from the bits of 0 gives the largest word, which excludes it from a minimum.
    bits, one = flat_view(ratios, np.uint64), np.uint64(1)
    low = high = view(1.0, np.uint64)
    below_nonzero = low - one
    for step in range(len(bits)):
        word = bits[step] << one >> one  # Clear the sign bit, which -0.0 has.
        low = minimum(low, word)
        high = where(high > word, high, word)
        below_nonzero = minimum(below_nonzero, word - one)
    return view(low, np.float64), view(below_nonzero + one, np.float64), view(high, np.float64)


@inline
def get_episode_span(log: EpisodeLog, episode: int) -> Span:
    """Return the span of `episode` in `log`, which must have `last_states`."""
    next_state = int(log.last_states[episode])
    start = log.offsets[episode]
    stop = log.offsets[episode + 1]
    return Span(start, start + log.max_visit_steps, stop, next_state >= 0, next_state)


@inline
def _scatter_terms(indices: np.ndarray, records: np.ndarray, terms: np.ndarray) -> None:
    """Copy each active lane's column of `records` to its episode's row of `terms`."""
    for lane in range(_LANES):
        episode = np.int64(indices[_LANES + lane]) // 2 - 1
        for field in range(terms.shape[1] if episode >= 0 else 0):
            terms[episode, field] = records[field * _LANES + lane]


@inline
def compute_episode_terms(
    estimator: Estimator, log: EpisodeLog, accumulator: np.ndarray, terms: np.ndarray
) -> None:
    """Fill `accumulator` (1, FIELD_COUNT) and, unless it is empty, `terms` (episodes, 1 or 3).

    A row of `terms` is a value, optionally followed by its weight and that weight's exponent. Each
    SIMD lane reduces a range of consecutive episodes.
    """
    steps, offsets, gamma, _, _ = log
    offset_halves = flat_view(log.offsets, np.uint32)
    indices = stack_array(np.uint32, 3, _LANES)
    records = stack_array(np.float64, FIELD_COUNT, _LANES)
    for lane in range(_LANES):  # Each lane's first step, first episode and stop episode.
        first_episode = (len(offsets) - 1) * lane // _LANES
        indices[lane] = offsets[first_episode]
        indices[_LANES + lane] = first_episode
        indices[2 * _LANES + lane] = (len(offsets) - 1) * (lane + 1) // _LANES
    step, episode = load(indices, 0, _LANES), load(indices, _LANES, _LANES)
    stop_episode = load(indices, 2 * _LANES, _LANES)
    for lane in range(_LANES):
        store_record(records, lane, _LANES, EMPTY_PREFIX)
    prefix = load_record(records, 0, _LANES, EMPTY_PREFIX, _LANES)
    for lane in range(_LANES):
        store_record(records, lane, _LANES, EMPTY)
    sums = load_record(records, 0, _LANES, EMPTY, _LANES)
    while any_lane(episode < stop_episode):
        active = episode < stop_episode  # The other lanes read step 0, as an uncounted episode.
        store(indices, 0, where(active, step, 0))
        # The episode stops at the next offset, whose low half has this index in `offset_halves`.
        store(indices, _LANES, where(active, 2 * episode + 2, 0))
        reward = gather(steps.rewards, indices, 0, _LANES)
        on_policy = len(steps.ratios) == 0
        ratio = reward if on_policy else gather(steps.ratios, indices, 0, _LANES)
        step += 1
        done = active & (step == gather(offset_halves, indices, _LANES, _LANES))
        ratio = where(on_policy, 1.0, ratio)
        prefix, suffix = estimator.forward(gamma, prefix, reward, ratio, done | ~active)
        sums = estimator.add(sums, suffix, done)
        episode = where(done, episode + 1, episode)
        if len(terms):  # Every step writes, so the episode's last step determines the row.
            term = estimator.make_term(suffix)
            store_record(records, 0, _LANES, Suffix(term.value, term.weight, term.exponent))
            _scatter_terms(indices, records, terms)
    store_record(records, 0, _LANES, sums)
    total = EMPTY
    for lane in range(_LANES):
        lane_sums = load_record(records, lane, _LANES, EMPTY, 1)
        total = moments.merge(total, estimator.finalize(lane_sums))
    moments.write(accumulator, 0, total)


@allocating
def accumulate_episodes(
    rule: UpdateRule,
    layout: AccumulatorLayout,
    log: EpisodeLog,
    stride: int,
    accumulators: np.ndarray,
) -> None:
    """Fill the zeroed `accumulators` (rows, fields) from every `stride`-th episode of `log`."""
    scratch = allocate_scratch(rule, len(accumulators))
    for episode in range(0, len(log.offsets) - 1, stride):
        start, stop = log.offsets[episode], log.offsets[episode + 1]
        span = Span(start, start + log.max_visit_steps, stop, False, -1)
        accumulate_episode(rule, layout, log.steps, span, scratch, accumulators)
    finalize_accumulators(rule, accumulators)


@kernel
def compute_td_errors(
    models: np.ndarray, log: EpisodeLog, td_errors: np.ndarray, start_values: np.ndarray
) -> None:
    """Fill `td_errors` (steps,) with r + gamma v' - q, and `start_values` (episodes,) with v.

    `models` (2, pairs, 3) holds each pair's q, its state's v and 0, for even and for odd episodes.
    """
    steps, offsets, gamma, _, _ = log
    episode = len(log.offsets) - 2
    next_value = 0.0
    for step in range(offsets[-1] - 1, offsets[0] - 1, -1):
        step_index, episode_index = np.uint64(step), np.uint64(episode)
        model = models[episode & 1, steps.pairs[step_index]]
        is_first = step == offsets[episode_index]
        td_errors[step_index], start_values[episode_index] = (
            steps.rewards[step_index] + gamma * next_value - model[0],
            model[1],
        )
        next_value, episode = model[1 + is_first], episode - is_first  # A branch would mispredict.
