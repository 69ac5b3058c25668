"""Merges the accumulators that the lanes of a `ForwardReducer` saved, in episode order.

`saves` is (lanes, estimators, saves, fields), for consecutive lanes from `first_lane` on.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import kernel
from ..program import LANES
from ..stats import extremes, moments
from ..stats.moments import EMPTY
from ..stats.scaled import to_float
from .forward import SegmentLayout, get_segment


@kernel
def merge_segments(
    layout: SegmentLayout,
    first_lane: int,
    saves: np.ndarray,
    totals: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Merge `saves`, and write the statistics at each of their checkpoints to `summary`.

    `totals` (estimators, FIELD_COUNT) carries the current run from one call to the next. `summary`
    (statistics, estimators, runs, checkpoints) takes a prefix of `moments.compute_statistics`.
    """
    for estimator in range(len(totals)):
        total = moments.read(totals, estimator)
        for lane in range(len(saves)):
            start, length, checkpoint = get_segment(layout, first_lane + lane)
            earlier_sums = total if start else EMPTY
            run = (first_lane + lane) // layout.segments_per_run
            for save in range(saves.shape[2] if length else 0):
                sums = moments.read(saves[lane, estimator], save)
                total = moments.merge(earlier_sums, sums)
                if total.visits == layout.checkpoints[checkpoint + save]:
                    statistics = moments.compute_statistics(total)
                    for index in range(len(summary)):
                        summary[index, estimator, run, checkpoint + save] = statistics[index]
                if sums.visits == length:
                    break
        moments.write(totals, estimator, total)


class CheckpointAccumulators(NamedTuple):
    """Accumulators that track extremes, for each estimator."""

    checkpoints: np.ndarray  # (estimators, runs, checkpoints, fields)
    current: np.ndarray  # (estimators, fields): the current run, carried between calls.
    pooled: np.ndarray  # (estimators, fields): all runs together.


@kernel
def merge_segments_with_extremes(
    layout: SegmentLayout, first_lane: int, saves: np.ndarray, out: CheckpointAccumulators
) -> None:
    """Like `merge_segments`, but write each checkpoint's complete accumulator to `out`."""
    for estimator in range(len(out.current)):
        current = out.current[estimator]
        for lane in range(len(saves)):
            start, length, checkpoint = get_segment(layout, first_lane + lane)
            run = (first_lane + lane) // layout.segments_per_run
            for field in range(0 if start else len(current)):
                current[field] = 0.0
            for save in range(saves.shape[2] if length else 0):
                saved = saves[lane, estimator, save]
                if start + saved[moments.VISITS] == layout.checkpoints[checkpoint + save]:
                    accumulator = out.checkpoints[estimator, run, checkpoint + save]
                    for field in range(len(current)):
                        accumulator[field] = current[field]
                    extremes.merge_accumulator(accumulator, saved)
                if saved[moments.VISITS] == length:
                    extremes.merge_accumulator(current, saved)
                    extremes.merge_accumulator(out.pooled[estimator], saved)
                    break


@kernel
def merge_into_batches(first_lane: int, saves: np.ndarray, batches: np.ndarray) -> None:
    """Merge each lane's first save into `batches` (batches, estimators, fields), round-robin."""
    for lane in range(len(saves)):
        for estimator in range(saves.shape[1]):
            if saves[lane, estimator, 0, moments.VISITS]:
                batch = batches[(first_lane + lane) % len(batches), estimator]
                extremes.merge_accumulator(batch, saves[lane, estimator, 0])


@kernel
def add_lane_totals(saves: np.ndarray, sums: np.ndarray) -> tuple[float, float]:
    """Add complete blocks of one estimator to `sums` (2, LANES): each lane's total and weight.

    Return the minimum and the maximum term, or (inf, -inf) if no term has weight.
    """
    low, high = np.inf, -np.inf
    for lane in range(len(saves)):
        accumulator = saves[lane, 0, 0]
        if accumulator[moments.W]:
            weight = to_float(accumulator[moments.W], accumulator[moments.SCALE], True)
            sums[0, lane % LANES] += moments.mean(moments.read(accumulator, 0)) * weight
            sums[1, lane % LANES] += weight
            low = min(low, accumulator[moments.PIVOT] + accumulator[extremes.LOW])
            high = max(high, accumulator[moments.PIVOT] + accumulator[extremes.HIGH])
    return low, high
