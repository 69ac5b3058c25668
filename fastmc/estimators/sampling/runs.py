"""Samples independent runs of estimators of the start's value, each read at given checkpoints."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from ...backends.blocks import Blocks
from ...backends.episode_source import EpisodeSource
from ...backends.executor import Executor
from ...kernels.program import CPU_WIDTH, LANES, Program
from ...kernels.random.streams import make_root_key
from ...kernels.reducers.checkpoints import (
    CheckpointAccumulators,
    add_lane_totals,
    merge_into_batches,
    merge_segments,
    merge_segments_with_extremes,
)
from ...kernels.reducers.forward import (
    STEP_COUNT_FIELD,
    EvaluationJob,
    SegmentLayout,
    make_forward_reducer,
)
from ...kernels.stats import extremes
from ...kernels.stats.estimators import Estimator
from ...kernels.stats.moments import FIELD_COUNT
lazy from ...backends.supervisor import Supervisor
lazy from ...kernels.reducers.user_estimators import UserEstimatorReducer
lazy from ...kernels.user_functions import CallbackContext, UserFunction

type Estimators = Sequence[Estimator] | Sequence[UserFunction]

_MAX_SEGMENT_CHECKPOINTS = 1024  # It bounds the size of a block's output.


class Runs:
    """Divides each of `run_count` runs into segments of consecutive episodes, one for each lane.

    `checkpoints` are increasing episode counts, the last of which is the length of a run. A seed
    gives built-in estimators and users' estimators the same episodes.
    """

    def __init__(
        self,
        source: EpisodeSource,
        gamma: float,
        action_count: int,
        run_count: int,
        checkpoints: Sequence[int] | np.ndarray,
    ) -> None:
        self.source = source
        self.gamma = gamma
        self.action_count = action_count
        checkpoints = np.array(checkpoints, np.int64)
        run_length = int(checkpoints[-1])
        block_count = max(source.count_blocks(run_count * run_length), source.min_block_count)
        lanes_per_run = -(-(block_count * LANES) // run_count)
        segment_length = -(-run_length // lanes_per_run)
        if len(checkpoints) > _MAX_SEGMENT_CHECKPOINTS:
            spans = checkpoints[_MAX_SEGMENT_CHECKPOINTS:] - checkpoints[:-_MAX_SEGMENT_CHECKPOINTS]
            segment_length = min(segment_length, int(spans.min()))
        self.outputs_per_segment = 1
        if len(checkpoints) > 1:
            segments = (checkpoints - 1) // segment_length
            self.outputs_per_segment += int(np.unique(segments, return_counts=True)[1].max())
        segments_per_run = -(-run_length // segment_length)
        self.layout = SegmentLayout(run_count, segment_length, segments_per_run, checkpoints)

    def _run_segments(
        self, estimators: Estimators, tracks_extremes: bool, seed: int, executor: Executor
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each launch's first lane and accumulators (lanes, estimators, outputs, fields)."""
        layout = self.layout
        source = self.source.make_source(executor.backend.width)
        config, host = self.source.make_job(make_root_key(seed), 0)
        job: tuple[object, ...] = EvaluationJob(config, self.gamma, layout)
        program: Program
        if isinstance(estimators[0], Estimator):
            built_in = cast(tuple[Estimator, ...], tuple(estimators))
            program = make_forward_reducer(
                source, self.source.mean_length, built_in, tracks_extremes
            )
        else:
            if source.width != CPU_WIDTH:
                raise ValueError("a user-defined estimator cannot run on a GPU; omit device=")
            functions = cast("tuple[UserFunction, ...]", tuple(estimators))
            program = UserEstimatorReducer(source, functions)
            may_hang = any(function.code.may_hang for function in functions)
            host = Supervisor(None, may_hang, host)
            job = job, CallbackContext(self.action_count, self.gamma, host.signals)
        block_count = -(-layout.run_count * layout.segments_per_run // LANES)
        field_count = STEP_COUNT_FIELD + 1 if tracks_extremes else FIELD_COUNT
        shape = LANES, len(estimators), self.outputs_per_segment, field_count
        episode_count = layout.run_count * int(layout.checkpoints[-1])
        blocks = Blocks(program, job, block_count, shape, episode_count, host)
        for first_block, outputs in executor.run_blocks(blocks):
            if tracks_extremes:
                executor.step_count += int(outputs[:, :, 0, :, STEP_COUNT_FIELD].max(axis=-1).sum())
            yield first_block * LANES, outputs.reshape(-1, *outputs.shape[2:])

    def sample(
        self, estimators: Estimators, seed: int, executor: Executor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample the runs of `estimators`.

        Return the values and standard errors (2, estimators, runs, checkpoints), and the last run's
        accumulators (estimators, fields).
        """
        layout = self.layout
        totals = np.zeros((len(estimators), FIELD_COUNT))
        estimates = np.empty((2, len(estimators), layout.run_count, len(layout.checkpoints)))
        for first_lane, outputs in self._run_segments(estimators, False, seed, executor):
            merge_segments(layout, first_lane, outputs, totals, estimates)
        return estimates, totals

    def sample_with_extremes(
        self,
        estimators: Estimators,
        seed: int,
        executor: Executor,
        batches: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample the runs of `estimators`, tracking the extreme terms.

        Return the accumulators (estimators, runs, checkpoints, fields), and those of all the runs
        pooled (estimators, fields). With a single checkpoint, the lanes are also added round-robin
        to `batches` (batches, estimators, fields).
        """
        layout, count, field_count = self.layout, len(estimators), extremes.count_fields(1)
        accumulators = CheckpointAccumulators(
            checkpoints=np.zeros((count, layout.run_count, len(layout.checkpoints), field_count)),
            current=np.zeros((count, field_count)),
            pooled=np.zeros((count, extremes.count_fields(extremes.DEFAULT_BUCKET_COUNT))),
        )
        for first_lane, outputs in self._run_segments(estimators, True, seed, executor):
            merge_segments_with_extremes(layout, first_lane, outputs, accumulators)
            if batches is not None:
                merge_into_batches(first_lane, outputs, batches)
        return accumulators.checkpoints, accumulators.pooled

    def sample_by_lane(
        self, estimator: Estimator, seed: int, executor: Executor
    ) -> tuple[np.ndarray, float, float]:
        """Return the lanes' totals and weights (2, LANES), and `estimator`'s min and max term."""
        sums, min_term, max_term = np.zeros((2, LANES)), np.inf, -np.inf
        for _, outputs in self._run_segments([estimator], True, seed, executor):
            launch_min, launch_max = add_lane_totals(outputs, sums)
            min_term, max_term = min(min_term, launch_min), max(max_term, launch_max)
        return sums, min_term, max_term

    def get_lane_episodes(self, run: int) -> tuple[int, np.ndarray]:
        """Return the first block of `run`, and its episode count in each lane (blocks, LANES)."""
        _, segment_length, segment_count, checkpoints = self.layout
        first_block, first_lane = divmod(run * segment_count, LANES)
        segment_starts = segment_length * np.arange(segment_count, dtype=np.int64)
        lengths = np.minimum(checkpoints[-1] - segment_starts, segment_length)
        padding = first_lane, -(first_lane + segment_count) % LANES
        return first_block, np.pad(lengths, padding).reshape(-1, LANES)
