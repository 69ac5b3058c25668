"""Describes the episodes of an environment under a policy, and splits them into blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels import step_buffer
from ..kernels.program import LANES, Width
from ..kernels.step_buffer import EpisodeBlocks, SourceConfig, StepLimits
from .blocks import Host

PILOT_KEY = np.zeros(2, np.uint64)
"""The stream key of pilot runs, since the block sizes they choose must not depend on the seed."""
NO_RATIOS = np.empty(0)

_TARGET_BLOCK_COUNT = 64  # Enough to balance threads. It must not depend on their number.
_MIN_BLOCK_STEPS, _MAX_BLOCK_STEPS = 1 << 16, 1 << 23
_MIN_EPISODES_PER_LANE = 64  # With fewer, lanes spend too long waiting for the slowest.
_DEFAULT_EPISODE_LENGTH = 64
_MIN_STEPS_PER_ACCUMULATOR = 8  # Amortizes a block's cost of clearing and merging accumulators.


class BufferRequirements(NamedTuple):
    """What a reducer requires of the episodes in its step buffer."""

    may_abandon: bool = False  # An episode may stop as soon as its importance ratio is 0.
    needs_last_states: bool = False  # The buffer has `next_states` at each episode's last step.
    needs_transitions: bool = False  # It has them at every step, and a lane's quota counts steps.
    measure_count: int = 1  # The number of reward components that the reducer reads.
    common_random_numbers: bool = False  # Every policy gets the same draws at each step.


class EpisodeSource(NamedTuple):
    """Factories and cost estimates for sampling episodes with any reducer."""

    make_source: Callable[[Width], step_buffer.StepSource]
    make_job: Callable[[np.ndarray, int], tuple[SourceConfig, Host | None]]  # From a key and a run.
    mean_length: float  # An estimate, in steps.
    step_cost: float = 1  # In units of one tabular MDP step.
    min_block_count: int = 1  # For one estimate.

    @property
    def episode_cost(self) -> float:
        """The cost of one episode, in units of one tabular MDP step."""
        return self.mean_length * self.step_cost

    def count_blocks(self, episode_count: int, accumulator_count: int = 0) -> int:
        """Return the number of blocks for `episode_count` episodes.

        Each is large enough to amortize clearing and merging `accumulator_count` accumulators.
        """
        cost = self.episode_cost
        min_size = max(_MIN_BLOCK_STEPS / cost, _MIN_EPISODES_PER_LANE * LANES)
        size = min(max(episode_count / _TARGET_BLOCK_COUNT, min_size), _MAX_BLOCK_STEPS / cost)
        size = max(size, _MIN_STEPS_PER_ACCUMULATOR * accumulator_count / cost, LANES)
        block_count = max(round(episode_count / size), 1)
        # Round up to a multiple of a power of 2, so that threads finish together.
        multiple = 1 << max(min(block_count.bit_length() - 2, 4), block_count > 1)
        return -(-block_count // multiple) * multiple

    def split_into_blocks(
        self, stream: tuple[np.ndarray, int], episode_count: int, accumulator_count: int = 0
    ) -> tuple[EpisodeBlocks, int, Host | None]:
        """Return `(blocks, block_count, host)` for `episode_count` episodes in equal blocks.

        `stream` is the key and the run index. For `accumulator_count`, see `count_blocks`.
        """
        config, host = self.make_job(*stream)
        size = -(-episode_count // self.count_blocks(episode_count, accumulator_count))
        return EpisodeBlocks(config, episode_count, size), -(-episode_count // size), host


def get_paired_length(limits: StepLimits) -> float:
    """Return a nominal episode length under `limits`, so that paired policies get equal blocks."""
    return min(limits.horizon, _DEFAULT_EPISODE_LENGTH)
