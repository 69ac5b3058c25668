"""Samples a stage and improves the policy: one episode at a time, or in a parallel batch."""

import math

import numpy as np

from ...backends.blocks import Blocks
from ...backends.executor import Executor
from ...estimators.sampling.accumulators import VisitAccumulator
from ...estimators.sampling.records import record_episodes
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.random.streams import splitmix
from ...kernels.reducers.sequential import (
    ActionValueState,
    Checkpoints,
    SequentialControl,
    improve_policy,
)
from ...kernels.reducers.sharded import ShardedJob, ShardedReducer
from ...kernels.reducers.visits import SCRATCH_FIELDS, AccumulatorLayout
from ...kernels.sources.sequential import ControlJob, Workspace, open_sampler_stream
from ...kernels.stats import extremes
from ...kernels.stats.moments import CONTRIBUTORS, FIELD_COUNT, summarize
from ...kernels.stats.updates import Steps
from ...kernels.step_buffer import SequentialSampler
from ..problems.base import SequentialSource, Stage
from .options import ControlOptions

_MIN_SHARDED_PAIRS = 1 << 15  # From this size, threads share one set of accumulators.
_CHUNK_STEPS = 1 << 21  # The steps that are recorded at once for them.
_NO_POLICIES = np.empty((1, 0), np.int8)


def allocate_steps(capacity: int) -> Steps:
    """Return uninitialized arrays for an episode of up to `capacity` steps."""
    return Steps(np.empty(capacity, np.uint32), np.empty(capacity), np.empty(capacity))


def _sample_tied_actions(is_tied: np.ndarray, key: np.ndarray, episode_count: int) -> np.ndarray:
    """Return a random action for each state, from the mask `is_tied` (states, actions)."""
    seed = key[0] ^ key[1] ^ np.uint64(episode_count)
    random_keys = splitmix(seed, np.arange(is_tied.size, dtype=np.uint64)) | 1
    return (random_keys.reshape(is_tied.shape) * is_tied).argmax(axis=1)


def break_ties(
    values: ActionValueState, key: np.ndarray, episode_count: int, tolerance: float
) -> None:
    """Redraw each greedy action among those within the relative `tolerance` of its q.

    Where all actions have the same value, nothing else would change the policy.
    """
    q = values.q.reshape(len(values.greedy), -1)
    best = values.q[values.greedy, None]
    actions = _sample_tied_actions(q >= best - tolerance * np.abs(best), key, episode_count)
    values.greedy[:] = np.arange(0, q.size, q.shape[1]) + actions


def initialize_action_values(options: ControlOptions, key: np.ndarray) -> ActionValueState:
    """Return the accumulators, q and greedy pairs before the first episode of the run `key`."""
    allowed, initial_fields = options.space.allowed, options.initial_fields
    state_count, action_count = allowed.shape
    # With no model, the standard errors of the reported returns need their extremes.
    tracks_extremes = not (options.problem.has_model or options.decays_weights)
    field_count = extremes.count_fields(1) if tracks_extremes else FIELD_COUNT
    accumulators = np.zeros((allowed.size + 1, field_count))
    if "tallies" in initial_fields:
        accumulators[:-1, :FIELD_COUNT] = initial_fields["tallies"].reshape(-1, FIELD_COUNT)
    q, is_tied = summarize(accumulators[:-1])[0], allowed
    if options.updates.has_initial:
        initial = options.updates.make_initial_values()
        q = np.where(accumulators[:-1, CONTRIBUTORS], q, initial.q.ravel())
        is_tied = allowed & (initial.q == initial.v[:, None])
    q = np.where(allowed.ravel(), q, -np.inf)
    if (greedy := initial_fields.get("greedy")) is None:
        # A tie keeps the current action, so the same action everywhere might never reach a reward.
        greedy = _sample_tied_actions(is_tied, key, 0)
    greedy_pairs = np.arange(state_count) * action_count + greedy
    return ActionValueState(accumulators, q, greedy_pairs.astype(np.uint32))


class SequentialUpdater:
    """Samples an MDP on one thread, and improves `values` after every `batch` episodes."""

    def __init__(self, options: ControlOptions, values: ActionValueState, key: np.ndarray) -> None:
        self.options = options
        self.values = values
        self.key = key
        self.batch = options.batch or 1
        self._start_weights: np.ndarray | None = None

    def _prepare_kernel(self, stage: Stage, sampler: SequentialSampler) -> None:
        space = self.options.space
        control = SequentialControl(sampler, self.options.make_update_rule(), self.batch > 1)
        self._kernel = specialize_kernel(SequentialControl.run_to_checkpoints, control)
        self._workspace = Workspace(
            open_sampler_stream(self.key, stage.first),
            allocate_steps(0),
            np.zeros(space.allowed.size, np.uint32),
            np.zeros(len(space.states) + 2, np.uint32),
            np.zeros(len(space.states), bool),
        )

    def run_stage(
        self, stage: Stage, executor: Executor, checkpoints: Checkpoints | None = None
    ) -> None:
        """Sample `stage`, recording the policy at any `checkpoints`, whose last is its stop."""
        options, limits = self.options, stage.limits
        if stage.start_weights is not self._start_weights:
            source = options.problem.make_sequential_source(
                options.exploration, stage.start_weights, limits, self.key
            )
            assert isinstance(source, SequentialSource)
            self._environment = source.environment
            if self._start_weights is None:
                self._prepare_kernel(stage, source.sampler)
            self._start_weights = stage.start_weights
        if len(self._workspace.steps.pairs) < limits.horizon:
            self._workspace = self._workspace._replace(steps=allocate_steps(limits.horizon))
        action_count = len(options.space.actions)
        job = ControlJob(
            self._environment, action_count, stage.discount, limits, self.batch, stage.epsilon
        )
        checkpoints = checkpoints or Checkpoints(np.array([stage.stop], np.int64), _NO_POLICIES)
        episode_count = stage.first
        while episode_count < stage.stop:
            new_count, truncation_count = self._kernel(
                job, self.values, self._workspace, episode_count, checkpoints
            )
            executor.record_progress(new_count - episode_count, truncation_count)
            episode_count = new_count


class BatchUpdater:
    """Samples a whole stage under one policy, in parallel, and then improves `values`."""

    def __init__(self, options: ControlOptions, values: ActionValueState, key: np.ndarray) -> None:
        self.options = options
        self.values = values
        self.key = key
        self._rule = options.make_update_rule()
        self._make_source = options.problem.make_source_factory(options.exploration)
        is_large = options.space.allowed.size >= _MIN_SHARDED_PAIRS and options.problem.has_model
        self._is_sharded = is_large and self._rule.windowed
        self._scratch = np.empty((0, SCRATCH_FIELDS))

    def accumulate_stage(self, stage: Stage, executor: Executor, accumulators: np.ndarray) -> None:
        """Add the returns of `stage` to `accumulators` (pairs + 1, fields)."""
        action_count = len(self.options.space.actions)
        layout = AccumulatorLayout(action_count, len(self.values.q), 0, stage.discount)
        if self._is_sharded:
            self._accumulate_sharded(stage, layout, executor, accumulators)
            return
        source = self._make_source(stage, self.values.greedy)
        bounds = self.options.problem.get_acyclic_bounds()
        VisitAccumulator([self._rule], layout, bounds).accumulate(
            source, (self.key, stage.first), stage.stop - stage.first, executor, accumulators[None]
        )

    def _accumulate_sharded(
        self, stage: Stage, layout: AccumulatorLayout, executor: Executor, accumulators: np.ndarray
    ) -> None:
        """Record chunks of episodes, and let each thread update its shard of `accumulators`."""
        limits, thread_count = stage.limits, executor.threads
        fully_recorded = stage._replace(limits=limits._replace(recorded_steps=limits.horizon))
        source = self._make_source(fully_recorded, self.values.greedy)
        if len(self._scratch) < len(accumulators):
            self._scratch = np.zeros((len(accumulators), SCRATCH_FIELDS))
        # On-policy nothing reads the steps' weights, so any array of the right size will do.
        ratios = self.values.q
        if self.options.off_policy:
            ratios = self.options.exploration.make_behavior(self.values.greedy, stage.epsilon)[1]
        chunk_size = math.ceil(_CHUNK_STEPS / source.mean_length)
        for first in range(stage.first, stage.stop, chunk_size):
            episode_count = min(chunk_size, stage.stop - first)
            episodes = record_episodes(source, ratios, episode_count, self.key, executor, first)
            job = ShardedJob(
                episodes, limits.recorded_steps, layout, self._scratch, accumulators, thread_count
            )
            blocks = Blocks(ShardedReducer(self._rule), job, thread_count, (1,), 0)
            list(executor.run_blocks_locally(blocks))

    def run_stage(self, stage: Stage, executor: Executor) -> None:
        """Sample `stage`, and then improve the policy."""
        previous_counts = self.values.accumulators[:, CONTRIBUTORS].copy()
        self.accumulate_stage(stage, executor, self.values.accumulators)
        improve_policy(self.values, previous_counts, len(self.options.space.actions))
