"""Tracks the extreme terms of a mean, from which its tail is estimated when no model is known.

An accumulator that tracks extremes has more fields after its `Moments`: a count of insertions, and
then the minimum and maximum of each of several *buckets*. Terms go to the buckets round-robin, so
these are block maxima. A term is stored as its *deviation*, ``weight * (value - pivot)``.
"""

import math

import numpy as np

from ..compiler.jit import inline, kernel
from ..simd.lanes import FloatLanes, Lanes, minimum, where
from . import moments
from .moments import FIELD_COUNT, PIVOT, SCALE, WD, WW, Moments, Term, W
from .scaled import to_float

COUNT, LOW, HIGH = FIELD_COUNT, FIELD_COUNT + 1, FIELD_COUNT + 2
"""Field indices. Bucket b has its minimum at ``LOW + 2 * b``, and maximum at ``HIGH + 2 * b``."""

DEFAULT_BUCKET_COUNT = 256
"""For a single mean. Half of the buckets estimate the tail's shape parameter to about 10%."""

# For a table of accumulators.
_MAX_BUCKETS_PER_ACCUMULATOR, _MAX_TOTAL_BUCKETS = 128, 1 << 24


def count_fields(bucket_count: int) -> int:
    """Return the number of fields of an accumulator that has `bucket_count` buckets."""
    return LOW + 2 * bucket_count


def count_table_fields(accumulator_count: int, episode_count: int) -> int:
    """Return the number of fields of each accumulator in a table of `accumulator_count`.

    Each of the `episode_count` episodes adds at most one term to an accumulator.
    """
    memory_limit = _MAX_TOTAL_BUCKETS // accumulator_count
    return count_fields(max(min(_MAX_BUCKETS_PER_ACCUMULATOR, memory_limit, episode_count), 1))


@inline
def compute_deviation(term: Term, pivot: FloatLanes, scaled: bool) -> Lanes:
    """Return ``weight * (value - pivot)`` for `term`, or 0 if its weight is 0."""
    weight = to_float(term.weight, term.exponent, scaled)
    return where(weight == 0.0, 0.0, weight * (term.value - pivot))


@inline
def _update_next_bucket(accumulator: np.ndarray, low: float, high: float) -> None:
    """Extend the range of the next bucket of `accumulator` to include `low` and `high`."""
    count = np.int64(accumulator[COUNT])
    bucket_count = (len(accumulator) - LOW) >> 1
    # The bucket count is usually a power of two, for which a mask is faster than a remainder.
    bucket = (
        count & (bucket_count - 1)
        if bucket_count & (bucket_count - 1) == 0
        else count % bucket_count
    )
    low_index = np.uint64(LOW + 2 * bucket)
    high_index = low_index + np.uint64(1)
    accumulator[low_index] = low if count < bucket_count else minimum(accumulator[low_index], low)
    accumulator[high_index] = (
        high
        if count < bucket_count
        else where(high > accumulator[high_index], high, accumulator[high_index])
    )
    accumulator[COUNT] += 1.0


@inline
def track_extremes(accumulator: np.ndarray, term: Term, scaled: bool) -> None:
    """Put `term`, which has just been added to `accumulator`, in its buckets, if it has any."""
    if len(accumulator) > FIELD_COUNT:
        deviation = compute_deviation(term, accumulator[PIVOT], scaled)
        _update_next_bucket(accumulator, deviation, deviation)


@inline
def _shift_deviation(deviation: float, sums: Moments, pivot_shift: float) -> float:
    """Return the `deviation` of a term of `sums`, after their pivot decreases by `pivot_shift`.

    The term's weight is not stored, so it is estimated from the magnitude of `deviation`. That is
    exact if the weights are equal, or if this weight dominates the others.
    """
    if not sums.w:
        return deviation
    mean_weight = to_float(sums.w / max(sums.contributors, 1.0), sums.scale, True)
    size_biased_weight = to_float(sums.ww / sums.w, sums.scale, True)
    weight = abs(deviation) * math.sqrt(sums.ww / sums.wwdd) if sums.wwdd else size_biased_weight
    return deviation + pivot_shift * min(max(weight, mean_weight), size_biased_weight)


@inline
def merge_accumulator(total: np.ndarray, part: np.ndarray) -> None:
    """Add the accumulator `part` to `total`, including its buckets if both have buckets."""
    sums = moments.read(part, 0)
    moments.write(total, 0, moments.merge(moments.read(total, 0), sums))
    if len(part) > FIELD_COUNT and len(total) > FIELD_COUNT:
        pivot_shift = sums.pivot - total[PIVOT]
        for bucket in range(minimum(np.int64(part[COUNT]), (len(part) - LOW) >> 1)):
            low, high = part[LOW + 2 * bucket], part[HIGH + 2 * bucket]
            _update_next_bucket(
                total,
                _shift_deviation(low, sums, pivot_shift),
                _shift_deviation(high, sums, pivot_shift),
            )


@kernel
def merge_into(total: np.ndarray, parts: np.ndarray) -> None:
    """Add `parts` (blocks, accumulators, fields) to `total` (accumulators, fields), in order."""
    for block in range(len(parts)):
        for index in range(len(total)):
            if parts[block, index, moments.VISITS]:
                merge_accumulator(total[index], parts[block, index])


@inline
def add_term(accumulator: np.ndarray, term: Term, scaled: bool) -> None:
    """Add `term` to the moments and buckets of `accumulator` (fields,)."""
    moments.write(accumulator, 0, moments.add(moments.read(accumulator, 0), term, True, scaled))
    track_extremes(accumulator, term, scaled)


@kernel
def add_terms(accumulators: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    """Add `values` with `weights`, both (terms, n), to `accumulators` (n, fields)."""
    for term_index in range(len(values)):
        for index in range(len(accumulators)):
            weight = weights[term_index, index]
            value = values[term_index, index] if weight else 0.0
            add_term(accumulators[index], Term(value, weight, 0.0, weight > 0.0), False)


def accumulate_terms(
    values: np.ndarray, weights: np.ndarray | None = None, bucket_count: int = DEFAULT_BUCKET_COUNT
) -> np.ndarray:
    """Return an accumulator (1, fields) of `values`, whose `weights` default to 1.

    One bucket is enough if the terms are bounded.
    """
    accumulator = np.zeros((1, count_fields(bucket_count)))
    columns = values, np.ones(len(values)) if weights is None else weights
    add_terms(accumulator, *(np.require(x, np.float64, ["C", "W"]).reshape(-1, 1) for x in columns))
    return accumulator


def count_filled_buckets(accumulators: np.ndarray) -> np.ndarray:
    """Return the number of nonempty buckets in each of `accumulators` (n, fields)."""
    return np.asarray(np.minimum(accumulators[:, COUNT], (accumulators.shape[1] - LOW) // 2))


def get_bucket_extremes(accumulators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minima and maxima (n, buckets) of `accumulators`, with NaN for empty buckets."""
    is_empty = np.arange((accumulators.shape[1] - LOW) // 2) >= accumulators[:, COUNT, None]
    return (
        np.where(is_empty, np.nan, accumulators[:, LOW::2]),
        np.where(is_empty, np.nan, accumulators[:, HIGH::2]),
    )


@kernel
def _fill_max_influences(accumulators: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(accumulators)):
        row = accumulators[index]
        if row[W]:
            center = row[WD] / row[W] * to_float(row[WW] / row[W], row[SCALE], True)
            for bucket in range(minimum(np.int64(row[COUNT]), (len(row) - LOW) >> 1)):
                distance = max(row[HIGH + 2 * bucket] - center, center - row[LOW + 2 * bucket])
                out[index] = max(out[index], to_float(distance / row[W], -row[SCALE], True))


def compute_max_influences(accumulators: np.ndarray) -> np.ndarray:
    """Return the largest ``|w (g - v)| / sum(w)`` of any term, for each of `accumulators`."""
    _fill_max_influences(
        np.require(accumulators, requirements=["C", "W"]), influences := np.zeros(len(accumulators))
    )
    return influences
