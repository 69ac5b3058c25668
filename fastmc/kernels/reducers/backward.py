"""Estimates every q and v by a backward pass over each episode, for `predict` and `control`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import allocating, inline
from ..compiler.static import StaticTuple, make_static_tuple
from ..program import LANES
from ..simd.memory import stack_array
from ..stats.updates import Span, UpdateRule
from ..step_buffer import EpisodeBlocks, distribute_episodes
from .episode_buffer import EpisodeBuffer, EpisodeReducer
from .visits import (
    AccumulatorLayout,
    EpisodeScratch,
    accumulate_episode,
    allocate_scratch,
    finalize_accumulators,
)


class PredictionJob(NamedTuple):
    """A job whose output is (rules, accumulators, fields). Only `acyclic` reads the last two."""

    blocks: EpisodeBlocks
    layout: AccumulatorLayout
    max_episode_length: int
    return_range: tuple[int, int]  # If all returns are integers, a half-open range that holds them.


class _BlockState(NamedTuple):
    layout: AccumulatorLayout
    scratch: EpisodeScratch
    out: np.ndarray


@inline
def _apply_rule(
    rule: UpdateRule, rule_index: int, state: _BlockState, episodes: EpisodeBuffer, span: Span
) -> None:
    accumulators = state.out[rule_index]
    accumulate_episode(rule, state.layout, episodes.steps, span, state.scratch, accumulators)


@dataclass(frozen=True)
class BackwardReducer(EpisodeReducer[_BlockState]):
    """Accumulates one block of episodes under each of the `rules`."""

    rules: tuple[UpdateRule, ...]

    @property
    def static_rules(self) -> StaticTuple:
        """`rules`, in the form that a kernel can iterate."""
        return make_static_tuple(self.rules)

    @property
    def first_rule(self) -> UpdateRule:
        """The rules differ only in their estimators, and an on-policy rule is always alone."""
        return self.rules[0]

    @inline
    def reduce_episode(
        self, state: _BlockState, episodes: EpisodeBuffer, span: Span, lane: int
    ) -> None:
        self.static_rules.for_each(_apply_rule, (state, episodes, span))

    @allocating
    def run(self, job: PredictionJob, block: int, out: np.ndarray) -> int:
        scratch = allocate_scratch(self.first_rule, out.shape[1])
        episodes_per_lane = stack_array(np.int64, 1, LANES)
        distribute_episodes(job.blocks, block, episodes_per_lane)
        state = _BlockState(job.layout, scratch, out)
        truncation_count = self.run_lanes(
            state, job.blocks.config, block * LANES, episodes_per_lane
        )
        finalize_accumulators(self.first_rule, out[0])
        return truncation_count
