"""Samples episodes and stores their steps. A first pass counts the steps, to size the arrays."""

import numpy as np

from ...backends.blocks import Blocks
from ...backends.episode_source import EpisodeSource
from ...backends.executor import Executor
from ...core import checks
from ...kernels.program import CPU_WIDTH, LANES
from ...kernels.reducers.record import RecordedEpisodes, Recorder, RecordingJob

_STEP_BYTES, _EPISODE_BYTES = 20, 21


def _check_size(step_count: float, episode_count: int) -> None:
    byte_count = _STEP_BYTES * step_count + _EPISODE_BYTES * episode_count
    checks.check_memory_limit("these episodes", byte_count, "simulate fewer")


def _allocate_record(step_count: int, episode_count: int) -> RecordedEpisodes:
    return RecordedEpisodes(
        pairs=np.empty(step_count, np.uint32),
        rewards=np.empty(step_count),
        weights=np.empty(step_count),
        offsets=np.zeros(episode_count + 1, np.int64),
        truncated=np.empty(episode_count, bool),
        last_states=np.empty(episode_count, np.int32),
    )


def record_lanes(
    source: EpisodeSource,
    pair_weights: np.ndarray,
    episodes_per_lane: np.ndarray,
    key: np.ndarray,
    executor: Executor,
    first_block: int = 0,
    run: int = 0,
) -> RecordedEpisodes:
    """Record `episodes_per_lane` (blocks, LANES) from `source`, which must give last states.

    Each step's weight is the entry of `pair_weights` (states, actions) for its state and action.
    """
    config, host = source.make_job(key, run)
    block_count, episode_count = len(episodes_per_lane), int(episodes_per_lane.sum())
    program = Recorder(source.make_source(CPU_WIDTH))
    write_offsets = np.zeros(
        (block_count, 2, LANES), np.int64
    )  # Of each lane's steps and episodes.

    def run_pass(record: RecordedEpisodes, executor: Executor) -> np.ndarray:
        weights = pair_weights.flatten()
        job = RecordingJob(config, first_block, episodes_per_lane, write_offsets, weights, record)
        blocks = Blocks(program, job, block_count, (LANES,), episode_count, host)
        outputs = [counts for _, counts in executor.run_blocks_locally(blocks)]
        return np.concatenate(outputs).astype(np.int64)

    steps_per_lane = run_pass(_allocate_record(0, 0), executor.copy_without_progress())
    _check_size(steps_per_lane.sum(), episode_count)
    for row, counts in enumerate([steps_per_lane, episodes_per_lane]):
        write_offsets[:, row] = np.cumsum(counts).reshape(counts.shape) - counts
    run_pass(record := _allocate_record(steps_per_lane.sum(), episode_count), executor)
    return record


def record_episodes(
    source: EpisodeSource,
    pair_weights: np.ndarray,
    episode_count: int,
    key: np.ndarray,
    executor: Executor,
    run: int = 0,
) -> RecordedEpisodes:
    """Divide `episode_count` episodes into equal blocks, and call `record_lanes` on them."""
    _check_size(episode_count * source.mean_length / 2, episode_count)  # The length is approximate.
    block_size = -(-episode_count // source.count_blocks(episode_count))
    block_starts = np.arange(0, episode_count, block_size, dtype=np.int64)
    block_sizes = np.minimum(episode_count - block_starts, block_size)[:, None]
    episodes_per_lane = block_sizes // LANES + (np.arange(LANES) < block_sizes % LANES)
    return record_lanes(source, pair_weights, episodes_per_lane, key, executor, 0, run)


def concatenate_records(records: list[RecordedEpisodes]) -> RecordedEpisodes:
    """Return one record that has the episodes of all `records`, in order."""
    if len(records) == 1:
        return records[0]
    combined = RecordedEpisodes(*map(np.concatenate, zip(*records, strict=True)))
    lengths = np.concatenate([np.diff(record.offsets) for record in records])
    return combined._replace(offsets=np.append(0, np.cumsum(lengths)))
