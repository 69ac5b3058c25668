"""Accumulates recorded episodes of a large MDP, with the accumulators sharded across blocks.

Each block of a `BackwardReducer` has private accumulators, and clearing and merging them can cost
more than sampling a short batch. Here every block reads all episodes and updates only its shard.
Each accumulator receives its terms in episode order, so results do not depend on the block count.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import allocating
from ..program import Program
from ..stats.updates import Span, Steps, UpdateRule
from .record import RecordedEpisodes
from .visits import AccumulatorLayout, EpisodeScratch, accumulate_episode


class ShardedJob(NamedTuple):
    """A job for `ShardedReducer`."""

    episodes: RecordedEpisodes  # Their `weights` are the importance ratios.
    max_visit_steps: int  # Only this many steps of an episode count as visits.
    layout: AccumulatorLayout
    scratch_terms: np.ndarray  # `EpisodeScratch.terms`, shared by all blocks.
    accumulators: np.ndarray
    block_count: int


@dataclass(frozen=True)
class ShardedReducer(Program):
    """Adds to `ShardedJob.accumulators` in place, under a windowed `rule`."""

    rule: UpdateRule

    @allocating
    def run(self, job: ShardedJob, block: int, out: np.ndarray) -> int:
        action_count, pair_count, state_count, discount, _ = job.layout
        episodes = job.episodes
        size = len(job.accumulators)
        shard = size * block // job.block_count, size * (block + 1) // job.block_count
        layout = AccumulatorLayout(action_count, pair_count, state_count, discount, shard)
        steps = Steps(episodes.pairs, episodes.rewards, episodes.weights)
        touched = np.empty(min(job.max_visit_steps, size) + 1, np.uint32)
        scratch = EpisodeScratch(job.scratch_terms, touched)
        for episode in range(len(episodes.truncated)):
            start, stop = episodes.offsets[episode], episodes.offsets[episode + 1]
            span = Span(start, start + job.max_visit_steps, stop, episodes.truncated[episode], -1)
            accumulate_episode(self.rule, layout, steps, span, scratch, job.accumulators)
        return 0
