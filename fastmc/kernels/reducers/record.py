"""Stores the sampled steps themselves, for `simulate`.

A job runs twice on the same streams: once to count each lane's steps, and once to write them at
the offsets that those counts give.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.internals import trailing_zeros
from ..compiler.jit import subroutine
from ..program import LANES, Program
from ..simd.memory import stack_array
from ..step_buffer import (
    TRUNCATED,
    SourceConfig,
    StepBuffer,
    StepSource,
    allocate_step_buffer,
    decode_pair,
)
from .episode_buffer import MASK_ROWS, compute_row_masks

_ONE = np.uint64(1)


class RecordedEpisodes(NamedTuple):
    """Episodes, ordered by lane. Episode k is steps ``offsets[k]`` to ``offsets[k + 1]``."""

    pairs: np.ndarray  # (steps,)
    rewards: np.ndarray  # (steps,)
    weights: np.ndarray  # (steps,): `RecordingJob.pair_weights` of each step's pair.
    offsets: np.ndarray  # (episodes + 1,)
    truncated: np.ndarray  # (episodes,) bool
    last_states: np.ndarray  # (episodes,): the state after the last step, or -1.


class RecordingJob(NamedTuple):
    """A job for `Recorder`."""

    config: SourceConfig
    first_block: int
    episodes_per_lane: np.ndarray  # (blocks, LANES)
    write_offsets: np.ndarray  # (blocks, 2, LANES): each lane's first step and first episode.
    pair_weights: np.ndarray  # (pairs,), such as action probabilities or importance ratios.
    episodes: RecordedEpisodes  # Empty in the counting pass.


@subroutine
def _write_lane(
    job: RecordingJob, buffer: StepBuffer, lane: int, masks: np.ndarray, offsets: np.ndarray
) -> None:
    """Write the recorded rows of `lane`, which are a prefix of `buffer`, and advance `offsets`."""
    out = job.episodes
    step = np.uint64(offsets[lane])
    episode = np.uint64(offsets[LANES + lane])
    done = masks[lane] & masks[LANES + lane]
    row_count = trailing_zeros(~masks[LANES + lane])
    for row in range(row_count):
        buffer_index = row * np.uint64(LANES) + np.uint64(lane)
        pair = np.uint32(decode_pair(buffer.codes[buffer_index]))
        out.pairs[step + row], out.weights[step + row] = pair, job.pair_weights[pair]
        out.rewards[step + row] = buffer.rewards[buffer_index]
    while done:
        row, done = trailing_zeros(done), done & done - _ONE
        buffer_index = row * np.uint64(LANES) + np.uint64(lane)
        out.truncated[episode], out.last_states[episode] = (
            buffer.codes[buffer_index] >= TRUNCATED,
            buffer.next_states[buffer_index],
        )
        episode += _ONE
        out.offsets[episode] = step + row + _ONE
    offsets[lane], offsets[LANES + lane] = step + row_count, episode


@dataclass(frozen=True)
class Recorder(Program):
    """Counts each lane's steps into `out` (LANES,), and writes them if the job has capacity."""

    source: StepSource

    @subroutine
    def run(self, job: RecordingJob, block: int, out: np.ndarray) -> int:
        source = self.source
        config = job.config
        writes = len(job.episodes.pairs) > 0
        lane_state = stack_array(np.uint32, source.state_rows, LANES)
        buffer = allocate_step_buffer(MASK_ROWS, LANES)
        masks, offsets = stack_array(np.uint64, 2, LANES), stack_array(np.int64, 2, LANES)
        for index in range(2 * LANES):
            offsets[index] = job.write_offsets[block, index // LANES, index % LANES]
        first_lane = (job.first_block + block) * LANES
        source.start(config, first_lane, job.episodes_per_lane[block], lane_state)
        while source.is_running(config, lane_state):
            source.advance(config, lane_state, buffer, 0, MASK_ROWS)
            source.resolve_pairs(config, buffer, 0, MASK_ROWS if writes else 0)
            compute_row_masks(buffer, masks)
            for lane in range(LANES):
                out[lane] += trailing_zeros(~masks[LANES + lane])
                if writes:
                    _write_lane(job, buffer, lane, masks, offsets)
        return int(source.finish(config, lane_state))
