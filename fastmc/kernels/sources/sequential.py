"""The types and the action selection of samplers whose policy changes between or within episodes.

Every control method acts by one rule: with probability `epsilon` sample from the exploration
policy e, and otherwise take the greedy action. So

    b(a|s) = epsilon e(a|s) + (1 - epsilon) [a is greedy in s].

Exploring starts has epsilon 0, and a fixed behavior policy has epsilon 1.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..compiler.jit import Index, inline
from ..compiler.static import Static
from ..random.alias import AliasSampler, sample_alias
from ..random.streams import Generator, next_bits, open_stream
from ..stats.updates import Discount, Steps
from ..step_buffer import StepLimits

_STREAM_INDEX = 1 << 63  # Far from the stream index of any block.


class ControlJob(NamedTuple):
    """The parameters of sequential control."""

    environment: Any  # The sampler's configuration, whose type depends on the sampler.
    action_count: int
    discount: Discount
    limits: StepLimits
    batch_size: int  # The number of episodes between policy improvements.
    epsilon: float


class Workspace(NamedTuple):
    """The memory of sequential control, which persists between kernel calls."""

    stream: np.ndarray  # (4,) uint64, from `open_sampler_stream`.
    steps: Steps  # The current episode. Until it is learned from, `ratios` holds b(a|s).
    visits: np.ndarray  # (pairs,): the visits in the unprocessed part of the episode.
    pending_states: np.ndarray  # A count, and then the states to improve when the batch ends.
    is_pending: np.ndarray  # (states,) bool


class ActionValues(Protocol):
    """What a sampler reads of a learner."""

    @property
    def q(self) -> np.ndarray:
        """The (pairs,) action values."""

    @property
    def greedy(self) -> np.ndarray:
        """The (states,) uint32 greedy pair of each state."""


class ExplorationPolicy(NamedTuple):
    """The policy that exploratory actions are sampled from."""

    sampler: AliasSampler  # One row for each state, over its pairs.
    probabilities: np.ndarray  # (pairs,)


@dataclass(frozen=True)
class StepCallback(Static):
    """Receives each step as it is sampled. The base class ignores it, for per-episode rules."""

    is_per_step = False
    off_policy: bool = False
    reads_next_action: bool = False

    @inline
    def before_action(
        self, learner: ActionValues, steps: Steps, time: Index, next_state: Index
    ) -> None:
        """Handle the step at `time`, before the action in `next_state` is sampled."""

    @inline
    def after_action(
        self, learner: ActionValues, steps: Steps, time: Index, next_pair: Index
    ) -> None:
        """Handle the step at `time`, after the action of `next_pair` is sampled."""


def open_sampler_stream(key: np.ndarray, run: int) -> np.ndarray:
    """Return (4,) uint64: a generator, and the bits for the next start and its first outcome."""
    # Use arrays, because NumPy warns when scalar arithmetic wraps around.
    generator, start_bits = next_bits(
        open_stream(key[:, None], np.array([run], np.uint64), np.array([_STREAM_INDEX], np.uint64))
    )
    generator, outcome_bits = next_bits(generator)
    return np.concatenate([*generator, start_bits, outcome_bits])


@inline
def improve_state(learner: ActionValues, state: Index, action_count: int) -> None:
    """Set the greedy pair of `state` to the argmax of `learner.q`. A tie keeps the current one."""
    first_pair = np.uint64(state * action_count)
    best_value = learner.q[learner.greedy[state]]
    for pair in range(first_pair, first_pair + np.uint64(action_count)):
        if learner.q[pair] > best_value:  # Changes soon become rare, so this branch predicts well.
            learner.greedy[state], best_value = pair, learner.q[pair]


@inline
def improve_state_with_random_ties(
    learner: ActionValues, state: Index, action_count: int, generator: Generator
) -> Generator:
    """Like `improve_state`, but break ties uniformly. Return the advanced `generator`."""
    first_pair: Index = np.uint64(state * action_count)
    best_pair, best_value, tie_count = first_pair, learner.q[first_pair], 1
    for pair in range(first_pair + np.uint64(1), first_pair + np.uint64(action_count)):
        is_better = learner.q[pair] > best_value
        tie_count = 1 if is_better else tie_count + (learner.q[pair] == best_value)
        best_pair, best_value = (pair, learner.q[pair]) if is_better else (best_pair, best_value)
    if tie_count > 1:
        generator, bits = next_bits(generator)
        ties_to_skip = np.int64(bits >> 32) * tie_count >> 32
        while ties_to_skip:
            best_pair += np.uint64(1)
            ties_to_skip -= learner.q[best_pair] == best_value
    learner.greedy[state] = best_pair
    return generator


@inline
def sample_epsilon_greedy(
    callback: StepCallback,
    exploration: ExplorationPolicy,
    epsilon: float,
    greedy_pair: np.uint32,
    state: np.uint32,
    generator: Generator,
) -> tuple[Generator, np.uint32, float]:
    """Sample a pair in `state`. Return the generator, the pair, and its entry for `Steps.ratios`.

    That entry is b(a|s). For an off-policy per-step `callback` it is the importance ratio, which
    must be computed before the greedy policy changes.
    """
    (generator, bits), pair = next_bits(generator), greedy_pair
    if np.int64(bits >> 11) < epsilon * 2.0**53:
        generator, bits = next_bits(generator)
        pair = np.uint32(sample_alias(exploration.sampler, state, bits))
    is_greedy = pair == greedy_pair
    probability = epsilon * exploration.probabilities[pair] + (1.0 - epsilon) * is_greedy
    needs_ratio = callback.is_per_step and callback.off_policy
    return generator, pair, is_greedy / probability if needs_ratio else probability
