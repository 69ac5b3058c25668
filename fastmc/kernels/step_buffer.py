"""The step buffer, which a source of episodes writes and a reducer reads, and their base classes.

The buffer has a row for each step and a column for each *lane*. A lane samples episodes one after
another, and its number of episodes is fixed in advance. Any steps that it takes after those, while
other lanes are still running, are flagged UNRECORDED.

A source's `config` is a NamedTuple of the arrays and scalars that it reads. Each subclass defines
its own class for that, so the base classes annotate it as `Any`.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numba import types
from numba.extending import intrinsic

from .compiler.internals import IntrinsicDefinition
from .compiler.jit import Index, inline
from .compiler.static import Static
from .program import LANES, Width
from .simd.lanes import FloatLanes, IntegerLanes, Lanes, Mask
from .simd.memory import emit_stack_array, stack_array, store_record

MAX_STEPS = 10_000_000
"""The maximum length of an episode."""
MAX_REWARD = 1e100
"""The maximum magnitude of a reward, so that squares of returns cannot overflow."""
NO_HORIZON = MAX_STEPS + 1
MAX_STEPS_EXCEEDED = -1
"""Replaces a kernel's truncation count once an episode is longer than MAX_STEPS."""

DONE, UNRECORDED, FLAG_BITS, TRUNCATED = 1, 2, 2, 1 << 31
"""A step's *code* is ``pair << FLAG_BITS`` plus flags, where pair = state * action_count + action.

The last step of an episode is DONE, and also TRUNCATED if the episode did not terminate. An
UNRECORDED step does not count as a visit.
"""


class StepBuffer(NamedTuple):
    """Steps of all lanes. Each array has the shape (rows, lanes), flattened."""

    codes: np.ndarray  # uint32
    rewards: np.ndarray  # float64: one (rows, lanes) array for each measure, concatenated.
    ratios: np.ndarray  # float64: target over behavior probability. Not written on-policy.
    next_states: np.ndarray  # int32: the state after an episode's last step, or -1. Optional.


class StepLimits(NamedTuple):
    """Limits on the steps of an episode."""

    horizon: int  # The length at which it is truncated. At most NO_HORIZON.
    recorded_steps: int  # The number of its first steps that count as visits.


class SourceConfig(Protocol):
    """What the `config` of every `StepSource` has."""

    @property
    def limits(self) -> StepLimits: ...


class EpisodeBlocks(NamedTuple):
    """Episodes to sample, in blocks of equal size. The last block may be smaller."""

    config: Any  # The source's, which is a `SourceConfig`.
    episode_count: int
    episodes_per_block: int


@dataclass(frozen=True)
class StepWriter(Static):
    """Passes a source's steps to a reducer. This class stores every step in a `StepBuffer`.

    A subclass may take another class of `buffer`. `buffer_index` is ``row * lanes + lane``.
    """

    @inline
    def write(
        self, buffer: Any, buffer_index: Index, code: IntegerLanes, reward: FloatLanes, done: Mask
    ) -> None:
        """Write the step of one lane, or of a group of lanes, at `buffer_index`."""
        store_record(buffer.codes, buffer_index, 0, (code,))
        store_record(buffer.rewards, buffer_index, 0, (reward,))

    @inline
    def finish_group(self, buffer: Any, buffer_index: Index, done: Mask) -> None:
        """Called after a group's steps are written. A source may skip it if no lane is `done`."""

    @inline
    def clear(self, buffer: Any, start: Index, stop: Index) -> None:
        """Mark the buffer indices from `start` to `stop` as empty, so that reducers ignore them."""
        for buffer_index in range(start, stop):
            buffer.codes[buffer_index] = UNRECORDED
            for reward_index in range(buffer_index, len(buffer.rewards), len(buffer.codes)):
                buffer.rewards[reward_index] = 0.0


@dataclass(frozen=True)
class StepSource(Static):
    """Samples episodes of a fixed policy into a `StepBuffer`.

    The lanes keep their state in `lane_state`, a uint32 array of (state_rows, lanes), flattened.
    A reducer calls `start`, then `advance` while `is_running`, and then `finish`.
    """

    width: Width
    off_policy: bool  # Whether it writes importance ratios.
    writer: StepWriter = field(default=StepWriter(), kw_only=True)

    state_rows: ClassVar[int]
    """The number of items of `lane_state` for each lane."""
    measure_count = 1
    """The number of components of a reward."""
    snapshot_words = 0
    """The number of words that `copy_state` and `copy_next_state` write."""
    lanes_per_write = 0
    """The number of lanes in each call of `writer.write`, or 0 if it fills the buffer directly."""

    def start(
        self, config: Any, first_lane: int, episodes_per_lane: np.ndarray, lane_state: np.ndarray
    ) -> None:
        """Initialize `lane_state` to sample `episodes_per_lane` (int64) episodes in each lane.

        The random streams derive from the lanes' indices in the job, which begin at `first_lane`.
        """
        raise NotImplementedError

    def advance(
        self, config: Any, lane_state: np.ndarray, buffer: StepBuffer, start: int, stop: int
    ) -> None:
        """Fill rows `start` to `stop` of `buffer`. The codes need not hold their pairs yet."""
        raise NotImplementedError

    def resolve_pairs(self, config: Any, buffer: StepBuffer, start: int, stop: int) -> None:
        """Write the pairs into the codes of rows `start` to `stop`, and any `next_states`."""
        raise NotImplementedError

    @inline
    def copy_state(self, lane_state: np.ndarray, lane: Index, words: np.ndarray) -> None:
        """Copy to `words` what is needed, beside the state index, to resume from `lane`'s state."""

    @inline
    def copy_next_state(self, lane_state: np.ndarray, lane: Index, words: np.ndarray) -> None:
        """Like `copy_state`, for the state that `lane`'s last step reached, even if truncated."""

    def is_running(self, config: Any, lane_state: np.ndarray) -> bool:
        """Return whether `advance` must be called again."""
        raise NotImplementedError

    def finish(self, config: Any, lane_state: np.ndarray) -> int:
        """Free what the lanes hold. Return the truncation count, or a negative error status."""
        raise NotImplementedError


@dataclass(frozen=True)
class SequentialSampler(Static):
    """Samples one episode at a time, for a policy that changes too often for a `StepBuffer`.

    Its `state` is a tuple that stays in registers, and whose type the subclass defines.
    """

    def load_state(self, config: Any, stream: np.ndarray) -> Any:
        """Return the state that `save_state` wrote to `stream` (uint64)."""
        raise NotImplementedError

    def save_state(self, state: Any, stream: np.ndarray) -> None:
        """Write `state` to `stream`, for the next call of the kernel."""
        raise NotImplementedError

    def sample_episode(
        self, job: Any, learner: Any, workspace: Any, state: Any
    ) -> tuple[Any, Index, Index]:
        """Sample an episode into `workspace`, under the current policy of `learner`.

        `job` and `workspace` are the `ControlJob` and `Workspace` of `sources.sequential`. Return
        the new state, the episode's length, and the index of the state at which it was truncated,
        or -1. A length of 0 means that a user function failed.
        """
        raise NotImplementedError


@inline
def distribute_episodes(job: EpisodeBlocks, block: int, episodes_per_lane: np.ndarray) -> None:
    """Divide the episodes of `block` evenly into `episodes_per_lane` (LANES,)."""
    remaining = job.episode_count - block * job.episodes_per_block
    episode_count = remaining if remaining < job.episodes_per_block else job.episodes_per_block
    for lane in range(LANES):
        episodes_per_lane[lane] = episode_count // LANES + (lane < episode_count % LANES)


@inline
def start_block(source: StepSource, job: EpisodeBlocks, block: int, lane_state: np.ndarray) -> None:
    """Initialize `lane_state` to sample the episodes of `block`."""
    episodes_per_lane = stack_array(np.int64, 1, LANES)
    distribute_episodes(job, block, episodes_per_lane)
    source.start(job.config, block * LANES, episodes_per_lane, lane_state)


@inline
def decode_pair(code: IntegerLanes) -> Lanes:
    """Return the index of the state-action pair in a step's `code`."""
    return (code & (TRUNCATED - 1)) >> FLAG_BITS


@intrinsic(prefer_literal=True)
def allocate_step_buffer(
    _: object, rows: types.IntegerLiteral, lanes: types.IntegerLiteral
) -> IntrinsicDefinition:
    """Return a `StepBuffer` on the caller's stack. `rows` and `lanes` must be constants."""
    array_types = types.uint32[::1], types.float64[::1], types.float64[::1], types.int32[::1]
    buffer_type = types.NamedTuple(array_types, StepBuffer)
    size = rows.literal_value * lanes.literal_value
    return buffer_type(rows, lanes), lambda context, builder, *_: context.make_tuple(
        builder,
        buffer_type,
        [emit_stack_array(context, builder, array_type, size) for array_type in array_types],
    )


@inline
def replace_rewards(buffer: StepBuffer, rewards: np.ndarray) -> StepBuffer:
    """Return ``buffer._replace(rewards=rewards)``, which Numba does not support."""
    return StepBuffer(buffer.codes, rewards, buffer.ratios, buffer.next_states)
