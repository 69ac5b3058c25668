"""Accumulates the returns that follow visits: an accumulator for every q, then for every v."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...backends.blocks import Blocks
from ...backends.episode_source import EpisodeSource
from ...backends.executor import Executor
from ...core.space import Space
from ...kernels import step_buffer
from ...kernels.program import CPU_WIDTH, Program
from ...kernels.reducers import acyclic, backward
from ...kernels.reducers.visits import AccumulatorLayout
from ...kernels.stats.estimators import MeanReturn
from ...kernels.stats.extremes import merge_into
from ...kernels.stats.moments import FIELD_COUNT
from ...kernels.stats.updates import Discount, UpdateRule


def _compute_power(base: float, exponent: int) -> float:
    """Return `base**exponent` by squaring, which unlike libm gives the same bits everywhere."""
    if exponent == 0:
        return 1.0
    return _compute_power(base * base, exponent // 2) * (base if exponent % 2 else 1)


def make_discount(gamma: float, window: int | None) -> Discount:
    """Return the discount for returns of `window` steps, or of complete episodes if it is None."""
    return Discount(gamma, window, _compute_power(gamma, window - 1)) if window else Discount(gamma)


def make_accumulator_layout(space: Space, discount: Discount) -> AccumulatorLayout:
    """Return the layout with an accumulator for every q and every v of `space`."""
    return AccumulatorLayout(len(space.actions), space.allowed.size, len(space.states), discount)


def join_v_and_q(v: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Concatenate `v` (states,) and `q` (states, actions) in the order of the accumulators."""
    return np.concatenate([q.ravel(), v])


class AcyclicBounds(NamedTuple):
    """The bounds that allow faster kernels in an environment where no state can recur."""

    depth: int  # The maximum episode length.
    get_return_range: Callable[[], tuple[int, int]]  # (0, 0) unless returns are a few integers.


def _select_program(
    source: step_buffer.StepSource, rules: list[UpdateRule], bounds: AcyclicBounds | None
) -> tuple[Program, tuple[int, int]]:
    """Return the fastest program that accumulates visits under `rules`, and its return range."""
    estimators = tuple(rule.estimator for rule in rules)
    is_simple = all(type(rule) is UpdateRule and not rule.estimator.scaled for rule in rules)
    if bounds is None or bounds.depth > acyclic.MAX_EPISODE_LENGTH or not is_simple:
        return backward.BackwardReducer(source, tuple(rules)), (0, 0)
    if estimators == (MeanReturn(discounted=False),):
        return_range = bounds.get_return_range()
        if return_range != (0, 0):
            return acyclic.AcyclicHistogramReducer(source), return_range
    return acyclic.AcyclicMomentReducer(source, estimators), (0, 0)


class VisitAccumulator(NamedTuple):
    """Adds the return after each visit to its accumulator in `layout`, under each of `rules`."""

    rules: list[UpdateRule]
    layout: AccumulatorLayout
    bounds: AcyclicBounds | None

    def accumulate(
        self,
        source: EpisodeSource,
        stream: tuple[np.ndarray, int],
        episode_count: int,
        executor: Executor,
        totals: np.ndarray,
    ) -> None:
        """Add `episode_count` episodes of `source` to `totals` (rules, accumulators, fields).

        `stream` is the root key and the run index.
        """
        layout, field_count = self.layout, totals.shape[-1]
        kernel_source = source.make_source(CPU_WIDTH)
        program, return_range = _select_program(kernel_source, self.rules, self.bounds)
        merge_cost = (layout.pair_count + layout.state_count) * field_count // FIELD_COUNT
        episodes, block_count, host = source.split_into_blocks(stream, episode_count, merge_cost)
        depth = self.bounds.depth if self.bounds else 0
        job = backward.PredictionJob(episodes, layout, depth, return_range)
        blocks = Blocks(program, job, block_count, totals.shape, episode_count, host)
        for _, outputs in executor.run_blocks(blocks):
            merge_into(
                totals.reshape(-1, field_count), outputs.reshape(len(outputs), -1, field_count)
            )
