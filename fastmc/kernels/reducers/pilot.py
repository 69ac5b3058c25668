"""Estimates the mean episode length from a short pilot run, to choose the block size."""

import numpy as np

from ..compiler.jit import Index, inline
from ..program import LANES
from ..simd.memory import stack_array
from ..step_buffer import DONE, SourceConfig, StepSource, allocate_step_buffer

_BUFFER_ROWS, _MAX_ROWS = 64, 1 << 17


@inline
def estimate_mean_length(source: StepSource, config: SourceConfig) -> float:
    """Return the approximate mean number of steps in an episode of `source` under `config`."""
    lane_state = stack_array(np.uint32, source.state_rows, LANES)
    buffer = allocate_step_buffer(_BUFFER_ROWS, LANES)
    episodes_per_lane, starts = stack_array(np.int64, 1, LANES), stack_array(np.int32, 1, LANES)
    for lane in range(LANES):
        episodes_per_lane[lane], starts[lane] = _MAX_ROWS + 1, 0
    source.start(config, 0, episodes_per_lane, lane_state)
    episode_count: Index = 0
    row_count = oldest_start = 0
    # Continue while an unfinished episode spans a quarter of the rows: it may be a long one.
    while (
        row_count < _MAX_ROWS
        and row_count - oldest_start >= row_count // 4
        and source.is_running(config, lane_state)
    ):
        source.advance(config, lane_state, buffer, 0, _BUFFER_ROWS)
        for row in range(_BUFFER_ROWS):
            row_count += 1
            for lane in range(LANES):
                done = np.int64(buffer.codes[np.uint64(row * LANES + lane)] & DONE)
                starts[lane] = row_count if done else starts[lane]
                episode_count = episode_count + done
        oldest_start = row_count
        for lane in range(LANES):
            oldest_start = starts[lane] if starts[lane] < oldest_start else oldest_start
    source.finish(config, lane_state)
    return LANES * row_count / (episode_count if episode_count else 1)
