"""The inputs of a compiled simulator's kernel, and the error codes that it reports."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numba import types

from ..compiler.jit import inline
from ..random.draws import ARGUMENT_REQUIREMENTS
from ..simd.lanes import where
from ..step_buffer import StepLimits
from ..user_functions import LoweredCode, UserCode
from .start_states import StartPlan

ERROR_CODES = range(len(ARGUMENT_REQUIREMENTS) + 1, len(ARGUMENT_REQUIREMENTS) + 6)
"""They follow the codes for invalid arguments of `rng`."""
FORBIDDEN_ACTION, INVALID_OBSERVATION, INVALID_REWARD, INVALID_ACTION, UNDEFINED_POLICY = (
    ERROR_CODES
)

# The steps for which a source writes `StepBuffer.next_states`.
NEXT_STATE_NEVER = 0
NEXT_STATE_ON_TRUNCATION = 1
NEXT_STATE_ON_EPISODE_END = 2  # Truncation or termination.
NEXT_STATE_ALWAYS = 3  # Every step that does not terminate.


@inline
def merge_error_codes(first: int, second: int) -> int:
    """Return the larger code, so that an exception takes precedence over the errors it causes."""
    return where(first > second, first, second)


class PolicyTable(NamedTuple):
    """A behavior policy as alias rows of equal width, one for each observation.

    With a warm-up there are three such tables, concatenated: for the episode, for its exploring
    start, and for the warm-up.
    """

    slot_bits: int  # A row has 2**slot_bits slots.
    thresholds: np.ndarray  # uint64
    aliases: np.ndarray  # int32, with -1 where the policy is undefined.
    ratios: np.ndarray  # (pairs,) importance ratios, or empty when on-policy.
    warm_up: int  # An exploring start follows fewer than this many unrecorded steps.
    first_action: int  # The first action of every episode, or -1 to sample it.
    allowed: np.ndarray  # (pairs,) bool, read if the functions are `restricted`.
    time_limit: int = 0  # The maximum steps after a reset, read if the source `has_time_limit`.


class SimulatorConfig(NamedTuple):
    """The configuration of a `SimulatorSource`."""

    key: np.ndarray
    run: int
    limits: StepLimits
    policy: PolicyTable
    parameters: tuple[object, ...]  # Empty, or the extra argument of every user function.
    signals: np.ndarray  # int64: the error code, the stop flag and the invalid value.
    start: tuple[object, ...]  # Empty, or the argument of the "begin" function.
    start_plan: StartPlan  # Determines how episodes begin, unless it has no rows.


class LoweredSimulator(LoweredCode, Protocol):
    """What kernels read of a simulator's compiled code."""

    @property
    def interface_digest(self) -> str:
        """A digest of all that the kernel's helpers depend on."""

    @property
    def state_type(self) -> types.Type:
        """The Numba type of a state."""

    @property
    def state_words(self) -> int:
        """The number of 64-bit words in a state."""

    @property
    def allocates(self) -> bool:
        """Whether the functions need Numba's runtime."""

    @property
    def may_hang(self) -> bool:
        """Whether the functions have a loop with no known bound."""


@dataclass(frozen=True)
class CompiledFunctions(UserCode[LoweredSimulator]):
    """A simulator's compiled functions, with its action and observation spaces."""

    action_count: int
    observation_shape: tuple[int, ...]
    range_starts: tuple[int, ...]  # The first value of each component of an observation.
    range_steps: tuple[int, ...]  # The step of each component's range.
    restricted: bool  # Whether some actions are disallowed.
    side: int = 0  # Distinguishes two sets of functions with the same interface in one kernel.

    def get_type_key(self) -> str:
        return repr(replace(self, digest=self.code.interface_digest))

    @property
    def state_count(self) -> int:
        """The number of observations."""
        return math.prod(self.observation_shape)

    @property
    def action_mask(self) -> int:
        """The bit mask that covers every action index."""
        return (1 << (self.action_count - 1).bit_length()) - 1

    @property
    def has_policy(self) -> bool:
        """Whether one of the functions is the policy, so that no `PolicyTable` row is sampled."""
        return "policy" in self.code.lowered

    @property
    def has_start(self) -> bool:
        """Whether episodes begin at `SimulatorConfig.start` instead of a reset."""
        return "begin" in self.code.lowered

    @property
    def allocates(self) -> bool:
        """Whether the functions need Numba's runtime."""
        return bool(self.code.allocates)

    @property
    def may_vectorize(self) -> bool:
        """False if the functions are certain to step one lane at a time."""
        return not (self.allocates or self.code.may_hang)
