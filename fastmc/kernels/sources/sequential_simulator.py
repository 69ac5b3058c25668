"""Samples one episode of a compiled simulator at a time, under a changing epsilon-greedy policy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, subroutine
from ..random.streams import Generator, next_bits
from ..simd.memory import stack_array
from ..step_buffer import DONE, TRUNCATED, SequentialSampler, allocate_step_buffer
from ..user_functions import record_error, should_stop
from .lane_words import ACTION, OBSERVATION, TIME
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
from .simulator import SimulatorSource
from .simulator_config import UNDEFINED_POLICY, SimulatorConfig

WARM_UP_EPSILON = 0.25
"""A simulator's exploring start is a uniform action, after a warm-up with this epsilon."""


class SimulatorEnvironment(NamedTuple):
    """The configuration of a `SequentialSimulatorSampler`."""

    config: SimulatorConfig
    exploration_policy: ExplorationPolicy
    warm_up: int  # An exploring start follows fewer than this many steps. 0 disables it.


@dataclass(frozen=True)
class SequentialSimulatorSampler(SequentialSampler):
    """Samples from a `source` that has a single lane. Its state is a generator."""

    source: SimulatorSource
    callback: StepCallback

    @inline
    def load_state(self, config: SimulatorEnvironment, stream: np.ndarray) -> Generator:
        return stream[0], stream[1]

    @inline
    def save_state(self, state: Generator, stream: np.ndarray) -> None:
        stream[0], stream[1] = state

    @subroutine
    def sample_episode(
        self, job: ControlJob, learner: ActionValues, workspace: Workspace, state: Generator
    ) -> tuple[Generator, Index, Index]:
        environment: SimulatorEnvironment = job.environment
        source, (config, exploration, warm_up), steps = self.source, environment, workspace.steps
        lane_words = stack_array(np.int64, source.state_rows, 1)
        buffer = allocate_step_buffer(1, 1)
        generator, first_word = next_bits(state)
        generator, second_word = next_bits(generator)
        generator, bits = next_bits(generator)
        for index in range(len(lane_words)):
            lane_words[index] = 0
        source.seed_lane(lane_words, 0, (first_word, second_word))
        length = -(np.int64(bits >> 32) * warm_up >> 32)  # Negative during the warm-up.
        needs_reset = True
        while True:
            if needs_reset:
                record_error(config.signals, source.reset_lane(config, lane_words, 0))
            if should_stop(config.signals):
                source.release_states(lane_words)
                return generator, np.int64(0), np.int32(-1)
            observation = np.uint32(lane_words[OBSERVATION])
            if length == job.limits.horizon:  # The step budget is below the source's horizon.
                source.release_states(lane_words)
                return generator, np.int64(length), np.int32(observation)
            if length > 0:
                self.callback.before_action(learner, steps, np.uint64(length - 1), observation)
            epsilon = job.epsilon
            if warm_up and length <= 0:
                epsilon = 1.0 if length == 0 else WARM_UP_EPSILON
                lane_words[TIME] = 0
            if self.callback.is_per_step:
                generator = improve_state_with_random_ties(
                    learner, observation, job.action_count, generator
                )
            else:
                improve_state(learner, observation, job.action_count)
            greedy_pair = learner.greedy[observation]
            generator, pair, probability = sample_epsilon_greedy(
                self.callback, exploration, epsilon, greedy_pair, observation, generator
            )
            if length > 0:
                self.callback.after_action(learner, steps, np.uint64(length - 1), pair)
            lane_words[ACTION] = pair - observation * job.action_count
            is_disallowed = source.functions.restricted and not config.policy.allowed[pair]
            error_code = (
                UNDEFINED_POLICY
                if is_disallowed
                else source.step_lane(config, lane_words, buffer, 0, 0)
            )
            if error_code:
                record_error(config.signals, error_code)
                needs_reset = False
                continue
            needs_reset = buffer.codes[0] & DONE != 0
            length = length + 1
            if length > 0:
                step = np.uint64(length - 1)
                steps.pairs[step], steps.rewards[step] = pair, buffer.rewards[0]
                steps.ratios[step] = probability
                workspace.visits[pair] += 1
                if needs_reset:
                    truncated = buffer.codes[0] >= TRUNCATED
                    next_state = buffer.next_states[0] if truncated else np.int32(-1)
                    return generator, np.int64(length), next_state
