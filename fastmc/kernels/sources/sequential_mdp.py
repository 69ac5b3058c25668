"""Samples one episode of an MDP at a time, under an epsilon-greedy policy that keeps changing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline
from ..random.alias import AliasSampler, sample_alias
from ..random.streams import Generator, next_bits
from ..step_buffer import SequentialSampler
from .alias_table import TERMINAL, MDPArrays
from .sequential import (
    ActionValues,
    ControlJob,
    ExplorationPolicy,
    StepCallback,
    Workspace,
    improve_state,
    improve_state_with_random_ties,
    sample_epsilon_greedy,
)


class TabularEnvironment(NamedTuple):
    """The configuration of a `TabularSampler`."""

    model: MDPArrays
    outcome_sampler: AliasSampler  # One row for each pair.
    exploration_policy: ExplorationPolicy
    start_sampler: AliasSampler  # One row: over pairs with exploring starts, otherwise over states.


class _EpisodeStart(NamedTuple):
    start: np.uint32  # A pair with exploring starts, and otherwise a state.
    outcome: np.uint64  # The first outcome with exploring starts, and otherwise its random bits.


type _SamplerState = tuple[Generator, _EpisodeStart]

_NO_CALLBACK = StepCallback()


@dataclass(frozen=True)
class TabularSampler(SequentialSampler):
    """Samples from a `TabularEnvironment`. Its state is a generator and the next start."""

    exploring_starts: bool
    recomputes_greedy: bool = False  # Whether q may have changed since a state was last improved.
    callback: StepCallback = _NO_CALLBACK

    @inline
    def sample_pair(
        self, job: ControlJob, learner: ActionValues, state: np.uint32, generator: Generator
    ) -> tuple[Generator, np.uint32, float]:
        """Update the greedy pair of `state` if needed, and return as `sample_epsilon_greedy`."""
        if self.callback.is_per_step:
            generator = improve_state_with_random_ties(learner, state, job.action_count, generator)
        elif self.recomputes_greedy:
            improve_state(learner, state, job.action_count)
        greedy_pair = learner.greedy[state]
        if self.exploring_starts:
            return generator, greedy_pair, 1.0
        exploration = job.environment.exploration_policy
        return sample_epsilon_greedy(
            self.callback, exploration, job.epsilon, greedy_pair, state, generator
        )

    @inline
    def sample_start(
        self, environment: TabularEnvironment, start_bits: np.uint64, outcome_bits: np.uint64
    ) -> _EpisodeStart:
        """Sample a start. An exploring start's outcome is independent of the policy, so add it."""
        start = np.uint32(sample_alias(environment.start_sampler, 0, start_bits))
        return _EpisodeStart(
            start,
            sample_alias(environment.outcome_sampler, start, outcome_bits)
            if self.exploring_starts
            else outcome_bits,
        )

    @inline
    def load_state(self, config: TabularEnvironment, stream: np.ndarray) -> _SamplerState:
        return (stream[0], stream[1]), self.sample_start(config, stream[2], stream[3])

    @inline
    def save_state(self, state: _SamplerState, stream: np.ndarray) -> None:
        stream[0], stream[1] = state[0]

    @inline
    def sample_episode(
        self, job: ControlJob, learner: ActionValues, workspace: Workspace, state: _SamplerState
    ) -> tuple[_SamplerState, int, int]:
        environment: TabularEnvironment = job.environment
        steps, (generator, (pair, outcome)), probability = workspace.steps, state, 1.0
        # Sampling each start one episode ahead keeps it off the path of a mispredicted branch.
        generator, workspace.stream[2] = next_bits(generator)
        generator, workspace.stream[3] = next_bits(generator)
        next_start = self.sample_start(environment, workspace.stream[2], workspace.stream[3])
        if not self.exploring_starts:  # Then `pair` holds a state, and `outcome` random bits.
            generator, pair, probability = self.sample_pair(job, learner, pair, generator)
            outcome = sample_alias(environment.outcome_sampler, pair, outcome)
        length = 0
        while True:
            step = np.uint64(length)
            steps.pairs[step], steps.rewards[step] = pair, environment.model.rewards[outcome]
            steps.ratios[step] = probability
            workspace.visits[pair] += 1
            length += 1
            next_state = environment.model.successors[outcome]
            if next_state == TERMINAL or length == job.limits.horizon:
                return (generator, next_start), length, next_state
            self.callback.before_action(learner, steps, step, next_state)
            generator, pair, probability = self.sample_pair(
                job, learner, np.uint32(next_state), generator
            )
            self.callback.after_action(learner, steps, step, pair)
            generator, bits = next_bits(generator)
            outcome = sample_alias(environment.outcome_sampler, pair, bits)
