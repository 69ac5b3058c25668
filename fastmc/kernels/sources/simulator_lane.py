"""Resets and steps one lane of a compiled simulator, by calling the user's functions.

`lane_words` is the array that the module of that name describes. An error code of 0 means success.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..compiler.jit import JIT_OPTIONS, inline
from ..compiler.linking import register_helper
from ..random.draws import RngState, allocate_rng, get_error_code, get_generator, integer_below
from ..random.streams import Generator, force_next_bits, next_bits, splitmix
from ..simd.lanes import where
from ..step_buffer import (
    DONE,
    FLAG_BITS,
    MAX_REWARD,
    TRUNCATED,
    UNRECORDED,
    StepBuffer,
    StepSource,
)
from ..user_functions import BEGIN, OBSERVE, POLICY, RESET, STEP, call_user_function
from .lane_words import (
    ACTION,
    CURSOR,
    END_REASON,
    EPISODES_LEFT,
    OBSERVATION,
    RNG_FIRST,
    RNG_SECOND,
    STATE,
    STEPS_LEFT,
    TIME,
    TRUNCATION_COUNT,
    as_floats,
    encode_observation,
    put_state,
    take_state,
)
from .simulator_config import (
    FORBIDDEN_ACTION,
    INVALID_ACTION,
    INVALID_OBSERVATION,
    INVALID_REWARD,
    NEXT_STATE_ALWAYS,
    NEXT_STATE_ON_EPISODE_END,
    CompiledFunctions,
    SimulatorConfig,
    merge_error_codes,
)
from .start_states import read_next_start

_FOR_RESET, _FOR_ACTION, _FOR_STEP = range(3)  # The purposes of a generator.
_TIME_BITS = 25  # Enough for MAX_STEPS.
_TERMINATION, _TRUNCATION = 1, 2  # The nonzero values of END_REASON.


def inline_with_refcounts[Function: Callable[..., object]](method: Function) -> Function:
    """Like `inline`, but enable Numba's runtime for `method` if the user's functions allocate."""
    options = JIT_OPTIONS | {"_nrt": lambda self: self.value.functions.allocates}
    register_helper(method, forceinline=True, **options)
    return method


@inline
def _check_observation(observation_index: int, error_code: int) -> int:
    """Merge INVALID_OBSERVATION into `error_code` if `observation_index` is negative."""
    return merge_error_codes(error_code, where(observation_index < 0, INVALID_OBSERVATION, 0))


@inline
def _prefer_rng_error(rng: RngState, error_code: int) -> int:
    """Return the error code of `rng` if it has one: an invalid draw causes any other error."""
    return where(get_error_code(rng) != 0, get_error_code(rng), error_code)


@dataclass(frozen=True)
class SimulatorLane(StepSource):
    """The single-lane operations of `SimulatorSource`, which adds the loops over lanes."""

    functions: CompiledFunctions
    deterministic: bool  # Whether the `PolicyTable` needs no draw.
    has_warm_up: bool
    next_state_mode: int  # One of the NEXT_STATE_* constants.
    measure_count: int = 1
    forces_first_action: bool = False  # Whether the `PolicyTable` has a `first_action`.
    common_random_numbers: bool = False  # Whether draws depend only on lane, episode and time.
    snapshot_words: int = 0  # All the words of a state, which must then hold no arrays, or 0.
    has_time_limit: bool = False  # Whether warm-up steps count toward `PolicyTable.time_limit`.

    @inline
    def load_generator(self, lane_words: np.ndarray, lane: int, purpose: int) -> Generator:
        """Return the generator of `lane` for `purpose`."""
        lanes = self.width.lanes
        first_word = np.uint64(lane_words[RNG_FIRST * lanes + lane])
        second_word = np.uint64(lane_words[RNG_SECOND * lanes + lane])
        if not self.common_random_numbers:
            return first_word, second_word
        # Counter-based: the lane's words are a constant key, and each use has a unique counter.
        time = 0 if purpose == _FOR_RESET else lane_words[TIME * lanes + lane]
        episodes_left = lane_words[EPISODES_LEFT * lanes + lane]
        counter = np.uint64((episodes_left << _TIME_BITS | time) << 2 | purpose)
        return splitmix(first_word, counter), splitmix(second_word, counter)

    @inline
    def seed_lane(self, lane_words: np.ndarray, lane: int, generator: Generator) -> None:
        """Write the words of `generator` to `lane`."""
        lane_words[RNG_FIRST * self.width.lanes + lane] = generator[0]
        lane_words[RNG_SECOND * self.width.lanes + lane] = generator[1]

    @inline
    def save_generator(self, lane_words: np.ndarray, lane: int, generator: Generator) -> None:
        """Write back the advanced `generator`, unless the lane's words are a constant key."""
        if not self.common_random_numbers:
            self.seed_lane(lane_words, lane, generator)

    @inline_with_refcounts
    def observe_state(self, config: SimulatorConfig, state: object) -> tuple[int, int]:
        """Return the observation index of `state` or -1, and an error code."""
        arguments = (state, *config.parameters)
        observation, error_code = call_user_function(self.functions, OBSERVE, arguments)
        return encode_observation(self.functions, observation), error_code

    @inline_with_refcounts
    def store_state(
        self, config: SimulatorConfig, lane_words: np.ndarray, lane: int, state: object
    ) -> int:
        """Write `state` and its observation index to `lane`. Return an error code."""
        put_state(self, lane_words, lane, state)
        observation_index, error_code = self.observe_state(config, state)
        lane_words[OBSERVATION * self.width.lanes + lane] = observation_index
        return _check_observation(observation_index, error_code)

    @inline
    def snapshot_next_state(self, lane_words: np.ndarray, lane: int) -> None:
        """Copy the state of `lane` to the rows after it, which a reset does not overwrite."""
        lanes = self.width.lanes
        for row in range(STATE, STATE + self.snapshot_words):
            lane_words[(row + self.snapshot_words) * lanes + lane] = lane_words[row * lanes + lane]

    @inline
    def must_abort(self, error_code: int) -> bool:
        """Return whether `error_code` must abort a step.

        After an error, a state may hold null arrays or make a loop run forever.
        """
        return not self.functions.may_vectorize and error_code != 0

    @property
    def make_initial_state(self) -> Callable[..., tuple[object, int]]:
        """The method that returns an episode's first state and an error code."""
        return self.copy_start if self.functions.has_start else self.call_reset

    @inline_with_refcounts
    def call_reset(self, config: SimulatorConfig, rng: RngState) -> tuple[object, int]:
        """Return a state from the user's `reset`, and an error code."""
        return call_user_function(self.functions, RESET, (rng, *config.parameters))

    @inline_with_refcounts
    def copy_start(self, config: SimulatorConfig, rng: RngState) -> tuple[object, int]:
        """Return a copy of `config.start`, and an error code."""
        return call_user_function(self.functions, BEGIN, config.start)

    @inline
    def has_start_plan(self, config: SimulatorConfig) -> bool:
        """Return whether episodes begin as `config.start_plan` specifies."""
        return self.snapshot_words > 0 and len(config.start_plan.stops) > 0

    @inline_with_refcounts
    def reset_from_plan(self, config: SimulatorConfig, lane_words: np.ndarray, lane: int) -> int:
        """Begin an episode in `lane` from the next planned start. Return an error code."""
        lanes, plan = self.width.lanes, config.start_plan
        is_recorded = lane_words[EPISODES_LEFT * lanes + lane] >= 0
        row, bits = read_next_start(plan, lane_words[CURSOR * lanes :], is_recorded)
        for word in range(self.snapshot_words):
            lane_words[(STATE + word) * lanes + lane] = plan.states[row, word]
        # Longer episodes end at different times, so a planned word could be used twice.
        if config.limits.horizon == 1:
            generator = self.load_generator(lane_words, lane, _FOR_STEP)
            self.seed_lane(lane_words, lane, force_next_bits(generator, bits))
        lane_words[TIME * lanes + lane] = 0
        error_code = self.store_state(config, lane_words, lane, take_state(self, lane_words, lane))
        first_pair = lane_words[OBSERVATION * lanes + lane] * self.functions.action_count
        lane_words[ACTION * lanes + lane] = plan.pairs[row] - first_pair
        return error_code

    @inline_with_refcounts
    def reset_lane(self, config: SimulatorConfig, lane_words: np.ndarray, lane: int) -> int:
        """Begin an episode in `lane`, which must own no state. Return an error code."""
        if self.has_start_plan(config):
            return self.reset_from_plan(config, lane_words, lane)
        rng = allocate_rng(*self.load_generator(lane_words, lane, _FOR_RESET))
        time_index = TIME * self.width.lanes + lane
        state, error_code = self.make_initial_state(config, rng)
        if self.must_abort(error_code):
            return error_code
        if self.has_time_limit:
            lane_words[STEPS_LEFT * self.width.lanes + lane] = config.policy.time_limit
        if not self.has_warm_up:
            lane_words[time_index] = 0
        elif lane_words[time_index] > 0:  # Otherwise the warm-up continues in the new episode.
            lane_words[time_index] = -integer_below(rng, config.policy.warm_up)
        error_code = merge_error_codes(
            error_code, self.store_state(config, lane_words, lane, state)
        )
        self.save_generator(lane_words, lane, get_generator(rng))
        return _prefer_rng_error(rng, error_code)

    @inline
    def is_action_forced(self, lane_words: np.ndarray, lane: int) -> bool:
        """Return whether the next action of `lane` is `PolicyTable.first_action`."""
        return self.forces_first_action and lane_words[TIME * self.width.lanes + lane] == 0

    @inline
    def sample_action(
        self,
        config: SimulatorConfig,
        lane_words: np.ndarray,
        buffer: StepBuffer,
        buffer_index: int,
        lane: int,
    ) -> int:
        """Sample the action of `lane` from `config.policy`, and write its importance ratio.

        Return the action, or -1 if the policy is undefined for the lane's observation.
        """
        policy, lanes = config.policy, self.width.lanes
        if self.has_start_plan(config) and lane_words[TIME * lanes + lane] == 0:
            return lane_words[ACTION * lanes + lane]
        observation_index = row = lane_words[OBSERVATION * lanes + lane]
        if self.has_warm_up:
            time = lane_words[TIME * lanes + lane]
            row += self.functions.state_count * (np.int64(time <= 0) + np.int64(time < 0))
        if self.deterministic:
            action = np.int64(policy.aliases[np.uint64(row)])
        else:
            generator, bits = next_bits(self.load_generator(lane_words, lane, _FOR_ACTION))
            self.save_generator(lane_words, lane, generator)
            column = bits >> np.uint64(64 - policy.slot_bits)
            slot = np.uint64(row << policy.slot_bits) + column
            action = where(
                bits < policy.thresholds[slot], np.int64(column), np.int64(policy.aliases[slot])
            )
        forced = self.is_action_forced(lane_words, lane)
        lane_words[ACTION * lanes + lane] = action = where(forced, policy.first_action, action)
        if self.off_policy:
            pair = observation_index * self.functions.action_count + where(action > 0, action, 0)
            ratio = policy.ratios[np.uint64(pair)]
            buffer.ratios[np.uint64(buffer_index)] = where(forced, 1.0, ratio)
        return action

    @inline_with_refcounts
    def call_policy(
        self, config: SimulatorConfig, state: object, rng: RngState, forced: bool
    ) -> tuple[int, int]:
        """Return the action of the user's policy in `state` unless `forced`, and an error code."""
        arguments = (state, rng, *config.parameters)
        selected, error_code = call_user_function(self.functions, POLICY, arguments)
        action = where(forced, config.policy.first_action, np.int64(selected))
        is_valid = np.uint64(action) < np.uint64(self.functions.action_count)
        # The mask proves to LLVM that the action fits 32 bits, which AVX2 needs to convert it to
        # a float.
        action = where(is_valid, action, 0) & self.functions.action_mask
        error_code = merge_error_codes(error_code, where(is_valid, 0, INVALID_ACTION))
        return action, _prefer_rng_error(rng, error_code)

    @inline_with_refcounts
    def step_lane(
        self,
        config: SimulatorConfig,
        lane_words: np.ndarray,
        buffer: StepBuffer,
        buffer_index: int,
        lane: int,
    ) -> int:
        """Take one step in `lane` and write it at `buffer_index`. Return an error code."""
        functions, lanes = self.functions, self.width.lanes
        horizon, recorded_steps = config.limits
        rng = allocate_rng(*self.load_generator(lane_words, lane, _FOR_STEP))
        state = take_state(self, lane_words, lane)
        # The mask changes no valid action. It gives LLVM the range, which removes overflow checks.
        action, error_code = lane_words[ACTION * lanes + lane] & functions.action_mask, 0
        first_pair = lane_words[OBSERVATION * lanes + lane] * functions.action_count
        if functions.has_policy:
            policy_rng = (
                allocate_rng(*self.load_generator(lane_words, lane, _FOR_ACTION))
                if self.common_random_numbers
                else rng
            )
            forced = self.is_action_forced(lane_words, lane)
            action, error_code = self.call_policy(config, state, policy_rng, forced)
        if functions.restricted and not config.policy.allowed[np.uint64(first_pair + action)]:
            error_code = merge_error_codes(error_code, FORBIDDEN_ACTION)
        (next_state, reward, terminated), call_error = call_user_function(
            functions, STEP, (state, action, rng, *config.parameters)
        )
        error_code = merge_error_codes(error_code, call_error)
        if self.must_abort(error_code):
            return _prefer_rng_error(rng, error_code)
        self.save_generator(lane_words, lane, get_generator(rng))

        time = lane_words[TIME * lanes + lane] + 1
        episodes_left = lane_words[EPISODES_LEFT * lanes + lane]
        done = bool(terminated) | (time == horizon)
        if self.has_time_limit:
            lane_words[STEPS_LEFT * lanes + lane] -= 1
            done |= lane_words[STEPS_LEFT * lanes + lane] == 0
        truncated = done & ~bool(terminated)
        is_counted = (episodes_left >= 0) & (time > 0)
        code = (first_pair + action) << FLAG_BITS
        code |= where(is_counted & (time <= recorded_steps), 0, UNRECORDED)
        code |= where(done, DONE, 0) | where(truncated, TRUNCATED, 0)
        self.writer.write(buffer, buffer_index, np.uint32(code), as_floats(reward)[0], done)
        for measure in range(self.measure_count):
            value = as_floats(reward)[measure]
            if measure:
                buffer.rewards[np.uint64(buffer_index + measure * len(buffer.codes))] = value
            error_code = merge_error_codes(
                error_code, where(abs(value) <= MAX_REWARD, 0, INVALID_REWARD)
            )
        lane_words[TIME * lanes + lane] = time
        lane_words[END_REASON * lanes + lane] = where(
            bool(terminated), _TERMINATION, where(done, _TRUNCATION, 0)
        )
        if self.next_state_mode:
            buffer.next_states[np.uint64(buffer_index)] = -1
            if truncated | (done & (self.next_state_mode == NEXT_STATE_ON_EPISODE_END)):
                last_index, call_error = self.observe_state(config, next_state)
                buffer.next_states[np.uint64(buffer_index)] = last_index
                error_code = merge_error_codes(error_code, call_error)
        # Stores conditional on `done` would be masked stores, which are slow on some processors.
        if not (done and functions.allocates):
            put_state(self, lane_words, lane, next_state)
        self.snapshot_next_state(lane_words, lane)
        observation_index = 0
        if not done:
            observation_index, call_error = self.observe_state(config, next_state)
            error_code = merge_error_codes(
                error_code, _check_observation(observation_index, call_error)
            )
            if self.next_state_mode == NEXT_STATE_ALWAYS:
                buffer.next_states[np.uint64(buffer_index)] = observation_index
        lane_words[OBSERVATION * lanes + lane] = observation_index
        return _prefer_rng_error(rng, error_code)

    @inline
    def count_episode_end(self, lane_words: np.ndarray, lane: int) -> None:
        """Update the counters of `lane` if its last step ended one of its recorded episodes."""
        lanes = self.width.lanes
        end_reason = lane_words[END_REASON * lanes + lane]
        episodes_left = lane_words[EPISODES_LEFT * lanes + lane]
        is_counted = (episodes_left >= 0) & (lane_words[TIME * lanes + lane] > 0)
        lane_words[EPISODES_LEFT * lanes + lane] = episodes_left - (is_counted & (end_reason != 0))
        lane_words[TRUNCATION_COUNT * lanes + lane] += is_counted & (end_reason == _TRUNCATION)
