"""Adds one complete episode, sampled or logged, to the accumulator of every q and v that it visits.

The accumulator array has one row for each state-action pair, optionally followed by one for each
state. An episode adds at most one term to a row. For every-visit estimates that term pools the
episode's visits, which are correlated, so that the standard error is computed over episodes.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, allocating, inline, subroutine
from ..simd.lanes import minimum, where
from ..simd.memory import prefetch
from ..stats import extremes, moments
from ..stats.estimators import (
    EMPTY_SUFFIX,
    Suffix,
    WeightedSum,
    add_weighted,
    compute_weighted_mean,
)
from ..stats.moments import FIELD_COUNT, PIVOT, VISITS, WD, WWDD, Term
from ..stats.updates import Discount, Span, Steps, UpdateRule

SCRATCH_FIELDS = 5
_TOTAL, _WEIGHT, _EXPONENT, _COUNT, _CONTRIBUTES = range(SCRATCH_FIELDS)
# The scratch fields for first visits. `moments.add_unweighted` leaves fields 1 and 3 unused.
_FIRST_WEIGHT, _FIRST_TIME, _FIRST_EXPONENT, _FIRST_VALUE = range(4)

_MAX_CACHED_ROWS = 10_000
_MAX_PREFETCHED_STEPS = 1000  # The cache lines of many more would evict each other.


class AccumulatorLayout(NamedTuple):
    """The rows of the accumulator array, and the return that they average."""

    action_count: int
    pair_count: int
    state_count: int  # 0 to omit v.
    discount: Discount
    shard: tuple[int, int] = (0, 1 << 32)  # A windowed rule updates only this range of rows.


class EpisodeScratch(NamedTuple):
    """One episode's terms, before they reach the accumulators. It is cleared after each episode."""

    terms: np.ndarray  # (rows, SCRATCH_FIELDS)
    touched: np.ndarray  # (2 * rows + 2,) uint32: the rows that have a term.


@allocating
def allocate_scratch(rule: UpdateRule, row_count: int) -> EpisodeScratch:
    """Return cleared scratch. A `rule` with unit weights stages terms in the accumulators."""
    return EpisodeScratch(
        np.zeros((0 if rule.has_unit_weight_returns else row_count, SCRATCH_FIELDS), np.float64),
        np.empty(2 * row_count + 2, np.uint32),
    )


@inline
def _stage_visit(
    rule: UpdateRule, scratch: EpisodeScratch, touched_count: int, row: np.uint32, term: Term
) -> int:
    """Add one visit's `term` to `row` of `scratch`. Return the new `touched_count`."""
    entry = scratch.terms[row]
    scratch.touched[touched_count] = row  # Overwritten unless the row is new, which saves a branch.
    touched_count += entry[_COUNT] == 0.0
    if rule.every_visit:
        sums = WeightedSum(entry[_TOTAL], entry[_WEIGHT], entry[_EXPONENT])
        sums = add_weighted(sums, term.value, term.weight, term.exponent, rule.estimator.scaled)
        entry[_TOTAL], entry[_WEIGHT], entry[_EXPONENT] = sums
        entry[_COUNT] += 1.0
        entry[_CONTRIBUTES] += term.contributes
    else:  # The pass runs backward, so the first visit writes last.
        entry[_TOTAL], entry[_WEIGHT], entry[_EXPONENT] = term.value, term.weight, term.exponent
        entry[_COUNT], entry[_CONTRIBUTES] = 1.0, term.contributes
    return touched_count


@inline
def _commit_entry(rule: UpdateRule, entry: np.ndarray, accumulator: np.ndarray) -> None:
    """Add the scratch `entry` to `accumulator` as one term, and clear it."""
    sums = WeightedSum(entry[_TOTAL], entry[_WEIGHT], entry[_EXPONENT])
    value = compute_weighted_mean(sums).value if rule.every_visit else sums.total
    term = Term(value, sums.weight, sums.exponent, entry[_CONTRIBUTES] > 0.0)
    extremes.add_term(accumulator, term, rule.estimator.scaled)
    accumulator[VISITS] += entry[_COUNT] - 1.0
    entry[_TOTAL] = entry[_WEIGHT] = entry[_COUNT] = entry[_CONTRIBUTES] = 0.0


@inline
def _prefetch_rows(
    layout: AccumulatorLayout, pairs: np.ndarray, scratch: EpisodeScratch, accumulators: np.ndarray
) -> None:
    """Prefetch the rows that `pairs` will update, so that their cache misses overlap."""
    for visited in pairs:
        in_shard = (visited >= layout.shard[0]) & (visited < layout.shard[1])
        pair = where(in_shard, visited, layout.shard[0])
        for row in (
            np.int64(pair),
            layout.pair_count + pair // layout.action_count if layout.state_count else pair,
        ):
            if len(scratch.terms):
                prefetch(scratch.terms, row * SCRATCH_FIELDS)
                prefetch(scratch.terms, row * SCRATCH_FIELDS + SCRATCH_FIELDS - 1)
            prefetch(accumulators, row * accumulators.shape[1])
            prefetch(accumulators, row * accumulators.shape[1] + FIELD_COUNT - 1)


@inline
def record_episode_length(accumulators: np.ndarray, span: Span) -> None:
    """For `EqualWindows`: add the length of `span`, unless truncated, to the last accumulator."""
    if not span.truncated:
        length = float(span.stop - span.start)
        extremes.add_term(accumulators[len(accumulators) - 1], Term(length, 1.0, 0.0, True), False)


@inline
def record_late_visit(accumulators: np.ndarray, pair: Index) -> None:
    """For `EqualWindows`: count a visit to `pair` that is too late to have a term."""
    accumulators[pair, VISITS] += 1.0


@inline
def _add_first_visit(
    rule: UpdateRule, accumulators: np.ndarray, row: Index, suffix: Suffix
) -> None:
    """Add the term of `suffix` to `row` of `accumulators`, preserving any staged fields."""
    accumulator = accumulators[row]
    if rule.estimator.on_policy:
        sums = moments.add_unweighted(moments.read(accumulator, 0), suffix.value, True)
        accumulator[VISITS], accumulator[PIVOT] = sums.visits, sums.pivot
        accumulator[WD], accumulator[WWDD] = sums.wd, sums.wwdd
        extremes.track_extremes(accumulator, Term(suffix.value, 1.0, 0.0, True), False)
    else:
        extremes.add_term(accumulator, rule.estimator.make_term(suffix), rule.estimator.scaled)


@inline
def _accumulate_first_visits(
    rule: UpdateRule,
    layout: AccumulatorLayout,
    steps: Steps,
    span: Span,
    scratch: EpisodeScratch,
    accumulators: np.ndarray,
) -> None:
    """`accumulate_episode` for a first-visit `rule` that is not windowed.

    In the backward pass each step overwrites its pair's entry, so the first visit's remains. An
    entry's time counts from the episode's end, and is 0 only if the entry is clear. A state's first
    visit is the earliest of its pairs' first visits.
    """
    # Unweighted sums leave some fields unused, and staging there saves a second cache line.
    terms = accumulators if rule.has_unit_weight_returns else scratch.terms
    touched = scratch.touched
    unweighted = rule.has_unit_weight_returns
    v_suffix, pairs_stop, time = EMPTY_SUFFIX, np.uint64(0), 0.0
    for step in range(span.stop - 1, span.start - 1, -1):
        step_index = np.uint64(step)
        pair = steps.pairs[step_index]
        q_suffix = rule.compute_q_suffix(layout.discount, v_suffix, steps, step, span.stop)
        v_suffix = rule.compute_v_suffix(q_suffix, 1.0 if unweighted else steps.ratios[step_index])
        time = time + 1
        if step < span.recorded_stop:
            entry, touched[pairs_stop] = terms[pair], pair
            pairs_stop += np.uint64(entry[_FIRST_TIME] == 0.0)
            entry[_FIRST_VALUE], entry[_FIRST_TIME] = q_suffix.value, time
            if not unweighted:
                entry[_FIRST_WEIGHT], entry[_FIRST_EXPONENT] = q_suffix.weight, q_suffix.exponent
    # `touched` now lists the pairs up to `pairs_stop`. The states' rows are appended after them.
    states_stop, inverse_action_count = pairs_stop, 1.0 / layout.action_count
    for index in range(pairs_stop):
        pair, entry = touched[index], terms[touched[index]]
        value = entry[_FIRST_VALUE]
        time = entry[_FIRST_TIME]
        entry[_FIRST_TIME] = 0.0
        q_suffix = (
            Suffix(value, 1.0, 0.0)
            if unweighted
            else Suffix(value, entry[_FIRST_WEIGHT], entry[_FIRST_EXPONENT])
        )
        _add_first_visit(rule, accumulators, pair, q_suffix)
        if layout.state_count:
            touched[states_stop] = state_row = np.uint32(
                layout.pair_count + np.int64((pair + 0.5) * inverse_action_count)
            )
            state_entry = terms[state_row]
            states_stop += np.uint64(state_entry[_FIRST_TIME] == 0.0)
            is_earlier = time > state_entry[_FIRST_TIME]
            state_entry[_FIRST_VALUE], state_entry[_FIRST_TIME] = (
                where(is_earlier, value, state_entry[_FIRST_VALUE]),
                where(is_earlier, time, state_entry[_FIRST_TIME]),
            )
            if not unweighted:
                state_entry[_FIRST_WEIGHT] = where(
                    is_earlier, q_suffix.weight, state_entry[_FIRST_WEIGHT]
                )
                state_entry[_FIRST_EXPONENT] = where(
                    is_earlier, q_suffix.exponent, state_entry[_FIRST_EXPONENT]
                )
    for index in range(pairs_stop, states_stop):
        entry = terms[touched[index]]
        v_suffix = Suffix(entry[_FIRST_VALUE], 1.0, 0.0)
        time = entry[_FIRST_TIME]
        entry[_FIRST_TIME] = 0.0
        if not unweighted:
            ratio = steps.ratios[np.uint64(span.stop - np.int64(time))]
            v_suffix = rule.compute_v_suffix(
                Suffix(v_suffix.value, entry[_FIRST_WEIGHT], entry[_FIRST_EXPONENT]), ratio
            )
        _add_first_visit(rule, accumulators, touched[index], v_suffix)


@subroutine
def finalize_accumulators(rule: UpdateRule, accumulators: np.ndarray) -> None:
    """Fill the fields that `accumulate_episode` skips, in `accumulators` that started at zero."""
    for row in range(len(accumulators) if rule.has_unit_weight_returns else 0):
        if accumulators[row, VISITS]:
            sums = moments.finalize_unweighted(moments.read(accumulators[row], 0))
            moments.write(accumulators[row], 0, moments.scale_weights(sums, 1.0, 0.0))


@subroutine
def accumulate_episode(
    rule: UpdateRule,
    layout: AccumulatorLayout,
    steps: Steps,
    span: Span,
    scratch: EpisodeScratch,
    accumulators: np.ndarray,
) -> None:
    """Add the episode at `span` of `steps` to `accumulators` (rows, fields), under `rule`."""
    (start, recorded_stop, stop, _, _), estimator = span, rule.estimator
    if len(accumulators) > _MAX_CACHED_ROWS:
        prefetch_stop = minimum(minimum(recorded_stop, stop), start + _MAX_PREFETCHED_STEPS)
        _prefetch_rows(layout, steps.pairs[start:prefetch_stop], scratch, accumulators)
    if not rule.every_visit and not rule.windowed:
        _accumulate_first_visits(rule, layout, steps, span, scratch, accumulators)
        return
    v_suffix, touched_count = EMPTY_SUFFIX, 0
    for step in range(stop - 1, start - 1, -1):
        step_index = np.uint64(step)  # An unsigned index needs no check for negative wraparound.
        pair = steps.pairs[step_index]
        q_suffix = rule.compute_q_suffix(layout.discount, v_suffix, steps, step, stop)
        v_suffix = rule.compute_v_suffix(
            q_suffix, 1.0 if estimator.on_policy else steps.ratios[step_index]
        )
        if rule.windowed and not layout.shard[0] <= pair < layout.shard[1]:
            continue
        if step >= recorded_stop:
            if rule.windowed:
                record_late_visit(accumulators, pair)
        elif not rule.windowed or rule.has_weight(q_suffix):
            q_term = rule.make_term(layout.discount, q_suffix)
            touched_count = _stage_visit(rule, scratch, touched_count, pair, q_term)
            if layout.state_count:
                state_row = np.uint32(layout.pair_count + pair // np.uint32(layout.action_count))
                v_term = rule.make_term(layout.discount, v_suffix)
                touched_count = _stage_visit(rule, scratch, touched_count, state_row, v_term)
    for index in range(touched_count):
        row = scratch.touched[index]
        _commit_entry(rule, scratch.terms[row], accumulators[row])
    if rule.windowed and len(accumulators) <= layout.shard[1]:
        record_episode_length(accumulators, span)
