"""Builds the alias tables from which `TabularSource` samples an MDP under a policy."""

from functools import partial

import numpy as np

from ...backends.episode_source import NO_RATIOS, PILOT_KEY, BufferRequirements, EpisodeSource
from ...core.mdp import MDP
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.program import CPU_WIDTH
from ...kernels.reducers.acyclic import MAX_HISTOGRAM_BINS
from ...kernels.reducers.pilot import estimate_mean_length
from ...kernels.sources.alias_table import (
    TERMINAL,
    AliasTable,
    BehaviorArrays,
    MDPArrays,
    allocate_table,
    fill_rows,
)
from ...kernels.sources.paired_tabular import Coupling, couple_policies
from ...kernels.sources.tabular import TabularConfig, TabularSource
from ...kernels.step_buffer import StepLimits
from ...solvers.problem import PredictionProblem
from ..sampling.accumulators import AcyclicBounds


def make_empty_table(env: MDP, behavior: BehaviorArrays, one_action: bool = False) -> AliasTable:
    """Return a table with capacity for `behavior`, or for any `one_action` of it in each state."""
    outcome_counts = np.diff(env.model.offsets)
    if behavior.ends_at_zero_ratio:
        outcome_counts = np.where(behavior.ratios > 0, outcome_counts, 1)
    by_state = (outcome_counts * (behavior.action_probabilities > 0)).reshape(env.allowed.shape)
    row_sizes = by_state.max(axis=1) if one_action else by_state.sum(axis=1)
    restart_row_size = outcome_counts[behavior.start_probabilities > 0].sum()
    return allocate_table(
        row_sizes, restart_row_size, len(behavior.ratios) > 0, len(behavior.next_states) > 0
    )


def estimate_episode_length(table: AliasTable, limits: StepLimits) -> float:
    """Return the mean length of a pilot run's episodes from `table`, truncated at `limits`."""
    kernel = specialize_kernel(
        estimate_mean_length, TabularSource(CPU_WIDTH, len(table.ratios) > 0)
    )
    return float(kernel(TabularConfig(PILOT_KEY, 0, table, limits)))


def make_source(table: AliasTable, limits: StepLimits, mean_length: float) -> EpisodeSource:
    """Return the source of the episodes of `table`, which have about `mean_length` steps."""
    return EpisodeSource(
        partial(TabularSource, off_policy=len(table.ratios) > 0),
        lambda key, run: (TabularConfig(key, run, table, limits), None),
        mean_length,
    )


def get_table(
    problem: PredictionProblem, limits: StepLimits, needs: BufferRequirements
) -> tuple[AliasTable, float]:
    """Return the cached table of `problem`'s behavior, and its approximate episode length."""
    env = problem.env
    ends_at_zero_ratio = needs.may_abandon and problem.off_policy

    def build_table() -> AliasTable:
        ratios = problem.compute_importance_ratios().ravel() if problem.off_policy else NO_RATIOS
        starts = problem.start[:, None] * problem.behavior
        behavior = BehaviorArrays(
            problem.behavior.flatten(), starts.ravel(), ratios, ends_at_zero_ratio
        )
        if needs.needs_last_states:
            behavior = behavior._replace(next_states=env.next_states.astype(np.int32))
        table = make_empty_table(env, behavior)
        fill_rows(table, env.model, behavior, np.arange(len(table.links)))
        return table

    table = problem.cached(("table", ends_at_zero_ratio, needs.needs_last_states), build_table)
    mean_length = problem.cached(
        ("length", ends_at_zero_ratio, limits), lambda: estimate_episode_length(table, limits)
    )
    return table, mean_length


def make_paired_tables(
    problem_a: PredictionProblem, problem_b: PredictionProblem
) -> list[AliasTable]:
    """Return a table for each target policy, over the joint outcomes of their coupling.

    Each has an extra last state, in which a terminated episode waits for its partner.
    """
    model, state_count = problem_a.env.model, len(problem_a.start)
    common = np.minimum(problem_a.target, problem_b.target).ravel()
    residuals = np.stack([problem_a.target.ravel(), problem_b.target.ravel()]) - common
    capacity = int(np.diff(model.offsets) @ ((common > 0) + (residuals > 0).sum(axis=0)))
    coupling = Coupling(
        np.zeros(state_count + 1, np.int64), np.empty(capacity), np.empty((2, capacity), np.int64)
    )
    couple_policies(model, common, residuals, coupling)
    outcome_count = coupling.offsets[-1]
    offsets = np.append(coupling.offsets, outcome_count + 1)
    probabilities = np.append(coupling.probabilities[:outcome_count], 1.0)
    row_sizes = np.diff(offsets)
    starts = np.append(problem_a.start, 0.0)
    behavior = BehaviorArrays(np.ones(state_count + 1), starts, NO_RATIOS, False)
    tables = []
    for outcomes in coupling.outcomes[:, :outcome_count]:
        successors = np.append(model.successors[outcomes], np.int32(TERMINAL))
        rewards = np.append(model.rewards[outcomes], 0.0)
        marginal = MDPArrays(1, offsets, probabilities, successors, rewards)
        tables.append(allocate_table(row_sizes, row_sizes[starts > 0].sum(), False, False))
        fill_rows(tables[-1], marginal, behavior, np.arange(state_count + 2))
    return tables


def _compute_return_range(env: MDP, max_steps: int) -> tuple[int, int]:
    """Return a half-open range of integers that holds every undiscounted return of `max_steps`.

    It is (0, 0) if a reward is not an integer, or if the range is too large for a histogram.
    """
    rewards = env.model.rewards
    continues = env.model.successors != TERMINAL
    min_return = rewards.min(initial=0) + (max_steps - 1) * rewards.min(initial=0, where=continues)
    max_return = rewards.max(initial=0) + (max_steps - 1) * rewards.max(initial=0, where=continues)
    is_small = (max_return - min_return + 1) * env.allowed.size <= MAX_HISTOGRAM_BINS
    if is_small and (rewards % 1 == 0).all():
        return int(min_return), int(max_return) + 1
    return 0, 0


def get_acyclic_bounds(env: MDP, depth: int | None) -> AcyclicBounds | None:
    """Return the bounds for episodes of at most `depth` steps, or None if `depth` is None."""
    if not depth:
        return None
    return AcyclicBounds(
        depth, lambda: env.cached(("returns", depth), lambda: _compute_return_range(env, depth))
    )
