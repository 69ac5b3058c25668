"""Computes the importance ratio of each logged step, and runs the reducer kernels over the log."""

from collections.abc import Callable

import numpy as np

from ...backends.episode_source import NO_RATIOS
from ...backends.executor import Executor
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.reducers.logged import (
    EpisodeLog,
    accumulate_episodes,
    compute_episode_terms,
    find_ratio_range,
)
from ...kernels.reducers.visits import AccumulatorLayout
from ...kernels.sources.alias_table import NO_STATES
from ...kernels.stats.estimators import Estimator
from ...kernels.stats.extremes import merge_into
from ...kernels.stats.moments import FIELD_COUNT, SCALE
from ...kernels.stats.updates import Steps, UpdateRule
from ..sampling.registry import make_kernel_estimator, needs_scaling
from ..visits import as_read_only
from .problem import LogProblem

_MIN_CHUNK_STEPS = 1 << 17
_STEPS_PER_ACCUMULATOR = 256  # In a chunk, to amortize clearing and merging its accumulators.
_MAX_CHUNKS = 512


class WeightedLog:
    """The log of `problem` with its `ratios`. It is `off_policy` if some ratio is not 1."""

    def __init__(self, problem: LogProblem, executor: Executor) -> None:
        self.problem = problem
        self.log = problem.log
        self.executor = executor
        self._start_accumulators: dict[Estimator, np.ndarray] = {}
        self.ratios = np.empty(self.log.steps) if problem.off_policy else NO_RATIOS
        extremes = np.array(self.map_chunks(self._fill_ratios) if problem.off_policy else [1.0])
        self.off_policy = bool((extremes != 1).any())
        self._scaled = needs_scaling(extremes.ravel(), self.log.longest)

    def _fill_ratios(self, chunk: slice) -> tuple[float, float, float]:
        """Write the ratios of the episodes in `chunk`, and return their `find_ratio_range`."""
        problem, log = self.problem, self.log
        steps = slice(log.offsets[chunk.start], log.offsets[chunk.stop])
        target, behavior = (
            column[steps] if table is None else table.take(log.pairs[steps])  # type: ignore[index]
            for table, column in (
                (problem.target, log.target_prob),
                (problem.behavior, log.behavior_prob),
            )
        )
        return find_ratio_range(np.divide(target, behavior, out=self.ratios[steps]))

    def map_chunks[Value](
        self,
        function: Callable[[slice], Value],
        episodes: slice = slice(None),
        accumulator_count: int = 0,
    ) -> list[Value]:
        """Call `function` on chunks of `episodes`, each sized for `accumulator_count` outputs.

        The chunks do not depend on the thread count, and so nor does any sum over them.
        """
        first, stop, stride = episodes.indices(len(self.log))
        chunk_steps = max(
            _MIN_CHUNK_STEPS,
            _STEPS_PER_ACCUMULATOR * accumulator_count,
            self.log.steps // _MAX_CHUNKS,
        )
        size = 2 * stride * max(chunk_steps * len(self.log) // self.log.steps // 2, 1)
        chunks = [
            slice(start, min(start + size, stop), stride) for start in range(first, stop, size)
        ]
        return self.executor.map(function, chunks)

    def make_kernel_estimator(self, name: str) -> Estimator:
        """Return the kernel's form of the estimator `name`."""
        return make_kernel_estimator(name, self.problem.gamma, self.off_policy, self._scaled)

    def to_kernel_log(
        self,
        rewards: np.ndarray | None = None,
        ratios: np.ndarray | None = None,
        gamma: float | None = None,
    ) -> EpisodeLog:
        """Return the kernels' view of the log, with any other `rewards`, `ratios` or `gamma`."""
        rewards = self.log.rewards if rewards is None else rewards
        if ratios is None:
            ratios = self.ratios if self.off_policy else NO_RATIOS
        steps = Steps(as_read_only(self.log.pairs), as_read_only(rewards), ratios)
        gamma = self.problem.gamma if gamma is None else gamma
        offsets = as_read_only(self.log.offsets)
        return EpisodeLog(steps, offsets, gamma, NO_STATES, self.problem.recorded_steps)

    def to_user_log(self) -> EpisodeLog:
        """Return the view for users' functions, with ratios even on-policy, and last states."""
        log = self.log
        ratios = self.ratios if self.off_policy else np.ones(self.log.steps)
        # If the state after a truncation is unknown, that of the last step replaces it.
        fallback_states = log.pairs[log.offsets[1:] - 1] // len(log.actions)
        last_states = np.where(log.last_states < 0, fallback_states, log.last_states)
        last_states = np.where(log.truncated, last_states, -1).astype(np.int32)
        return self.to_kernel_log(ratios=ratios)._replace(last_states=last_states)

    def reduce(
        self, estimator: Estimator, kernel_log: EpisodeLog | None = None, column_count: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `estimator` to each episode of `kernel_log`, which by default is the log itself.

        Return the terms' accumulator (1, FIELD_COUNT), and the first `column_count` of each term's
        value, weight and exponent.
        """
        episodes = kernel_log or self.to_kernel_log()
        episode_count = len(episodes.offsets) - 1
        kernel = specialize_kernel(compute_episode_terms, estimator)
        terms = np.empty((episode_count if column_count else 0, column_count))
        total = np.zeros((1, FIELD_COUNT))

        def reduce_chunk(chunk: slice) -> np.ndarray:
            accumulator = np.empty((1, FIELD_COUNT))
            kernel(slice_episodes(episodes, chunk), accumulator, terms[chunk])
            return accumulator

        merge_into(total, np.array(self.map_chunks(reduce_chunk, slice(episode_count))))
        if column_count > 1:  # Express each weight in the accumulator's scale.
            terms[:, 1] = np.ldexp(terms[:, 1], (terms[:, 2] - total[0, SCALE]).astype(np.int32))
        return total, terms

    def get_start_accumulator(self, name: str) -> np.ndarray:
        """Return the cached accumulator (1, FIELD_COUNT) of the estimator `name`."""
        if (estimator := self.make_kernel_estimator(name)) not in self._start_accumulators:
            self._start_accumulators[estimator] = self.reduce(estimator)[0]
        return self._start_accumulators[estimator]

    def accumulate_visits(
        self,
        rule: UpdateRule,
        layout: AccumulatorLayout,
        episodes: slice,
        totals: np.ndarray,
        kernel_log: EpisodeLog | None = None,
    ) -> None:
        """Add the visits of `episodes` under `rule` to `totals` (accumulators, fields)."""
        log = kernel_log or self.to_kernel_log()
        kernel = specialize_kernel(accumulate_episodes, rule)

        def accumulate_chunk(chunk: slice) -> np.ndarray:
            accumulators = np.zeros(totals.shape)
            kernel(layout, slice_episodes(log, chunk), chunk.step, accumulators)
            return accumulators

        for accumulators in self.map_chunks(accumulate_chunk, episodes, totals.size // FIELD_COUNT):
            merge_into(totals, accumulators[None])


def slice_episodes(log: EpisodeLog, episodes: slice) -> EpisodeLog:
    """Return a view of `log` from `episodes.start` to `episodes.stop`, ignoring any stride."""
    first, stop = episodes.start, episodes.stop
    return log._replace(
        offsets=log.offsets[first : stop + 1], last_states=log.last_states[first:stop]
    )
