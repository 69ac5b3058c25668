"""Samples episodes of an uncompiled simulator, and copies them into a kernel's step buffer.

The kernel's `CallbackSource` calls `PythonRollout.start` once for each block, and then
`PythonRollout.fill` until no rows remain. So every reducer works with Python simulators too.
"""

import math
import random
import threading
import traceback
from bisect import bisect
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...backends.episode_source import BufferRequirements
from ...backends.supervisor import (
    MAX_MEASURES,
    make_kernel_error,
    make_step_error,
    wrap_user_exception,
)
from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.seeding import (
    RandomGenerator,
    preserve_generator_states,
    seed_generators,
    serialize_generator_states,
)
from ...core.space import normalize_label
from ...kernels.program import LANES
from ...kernels.sources import callback
from ...kernels.sources.simulator_config import (
    FORBIDDEN_ACTION,
    INVALID_ACTION,
    INVALID_OBSERVATION,
    INVALID_REWARD,
    UNDEFINED_POLICY,
)
from ...kernels.step_buffer import (
    DONE,
    FLAG_BITS,
    MAX_REWARD,
    MAX_STEPS,
    MAX_STEPS_EXCEEDED,
    UNRECORDED,
    StepBuffer,
    StepLimits,
    decode_pair,
)
from ...kernels.step_buffer import TRUNCATED as TRUNCATED_FLAG
from .fingerprints import fingerprint_objects
from .references import Function
from .space import ObservationSpace

TRUNCATED = sentinel("TRUNCATED")
"""The `done` of a step at which the environment truncates its own episode."""

_PILOT_EPISODES = 8
_TRACE_STEPS = 100
_MAX_DETERMINISTIC_STEPS = 100_000
_BEHAVIOR_MODE, _EXPLORING_START_MODE, _WARM_UP_MODE = range(3)
_repeatable_digests: deque[str] = deque(maxlen=256)
_ROLLOUT_LOCK = threading.RLock()  # Uncompiled functions may have state, so calls are serialized.

type _PolicyRow = tuple[int, list[float]]
"""A state's first state-action index, and its cumulative action probabilities without the last."""


class _MaxStepsExceeded(Exception):
    """An episode ran for more than `MAX_STEPS` steps."""


class PythonFunctions(NamedTuple):
    """A simulator's `functions`, by role, and the values needed to call them in Python."""

    space: ObservationSpace
    functions: dict[str, Function]
    parameters: tuple[object, ...]  # Empty, or the last argument of every function.
    generators: list[RandomGenerator]  # Those that the functions hold. Each stream seeds them.
    is_fully_observed: bool
    start: tuple[object, ...]  # Empty, or the initial state of every episode.
    first_action: int  # The index of a forced first action, or -1.
    action_arguments: Sequence[Hashable]  # The argument of `step` for each action index.


class ActionProbabilities(Protocol):
    """Maps (mode, state) to a vector of action probabilities, which may be computed on demand."""

    def __getitem__(self, index: tuple[int, int], /) -> np.ndarray: ...


class BehaviorSpec(NamedTuple):
    """The behavior policy of a rollout, and what its steps must record.

    Attributes:
        action_probabilities: (modes, states, actions), or an `ActionProbabilities`. Mode 0 is the
            behavior policy. With a warm-up, mode 1 selects the exploring start and mode 2 the
            warm-up's actions. A row of NaN marks a state where the policy is undefined.
        ratios: (pairs,) importance ratios, or an empty array on-policy.
        warm_up: each episode is preceded by a uniform number of unrecorded steps below this.
        needs: the requirements of the reducer.
    """

    action_probabilities: Any
    ratios: np.ndarray
    warm_up: int
    needs: BufferRequirements = BufferRequirements()


class LaneRecord(NamedTuple):
    """The episodes of one lane. The first two lists are by step, and the others by episode."""

    pairs: list[int]  # State-action indices.
    rewards: list[Any]  # As `step` returned them: numbers, or NamedTuples of measures.
    episode_stops: list[int]  # One past the index of the episode's last step.
    truncated: list[bool]
    final_states: list[int]  # Observation indices, or -1 where not observed.


class PythonRollout:
    """A `Host` that samples a whole block when its kernel starts, and then serves it row by row.

    `stream` is the (key, run) from which all random streams are derived.
    """

    serial = True

    def __init__(
        self,
        simulator: PythonFunctions,
        behavior: BehaviorSpec,
        stream: tuple[np.ndarray, int],
        limits: StepLimits,
    ) -> None:
        self.simulator = simulator
        self.space = simulator.space
        self.stream = stream
        self.limits = limits
        self.action_probabilities: ActionProbabilities = behavior.action_probabilities
        self.ratios = behavior.ratios
        self.warm_up = behavior.warm_up
        self.needs = behavior.needs
        self.measure_count = self.needs.measure_count
        self.error: BaseException | None = None  # Raised in a callback, and re-raised by `run`.
        self.policy_cache: dict[Hashable, _PolicyRow] = {}  # Mode 0, by observation.
        # Called with (lane, pair, time) after an action is selected and before it is taken.
        self.on_action: Callable[[LaneRecord, int, int], None] | None = None
        self._action_arguments = simulator.action_arguments
        parameters = simulator.parameters
        self.functions: dict[str, Function] = {
            role: partial(_call_with_parameters, function, *parameters) if parameters else function
            for role, function in simulator.functions.items()
        }
        if simulator.start:
            self.functions["reset"] = lambda rng: deepcopy(simulator.start[0])

    def run[Result](self, launch: Callable[[], Result]) -> Result:
        """Call `launch` with this rollout serving its callbacks, and re-raise their exception."""
        with _ROLLOUT_LOCK:
            callback.thread_state.rollout = self
            self.error = None
            result = launch()
            if self.error is not None:
                raise self.error
            return result

    def _get_state_index(self, observation: object) -> int:
        try:
            return self.space.index(observation)
        except ValueError:
            error = make_kernel_error(self.space, INVALID_OBSERVATION, f"{observation!r:.80}")
            raise error from None

    def _compute_policy_row(self, mode: int, observation: object) -> _PolicyRow:
        state = self._get_state_index(observation)
        if np.isnan(cumulative := np.cumsum(self.action_probabilities[mode, state]))[-1]:
            raise make_kernel_error(self.space, UNDEFINED_POLICY, repr(observation))
        return state * len(cumulative), (cumulative[:-1] / cumulative[-1]).tolist()

    def _get_policy_row(self, observation: Hashable) -> _PolicyRow:
        """Return the cached row of `observation`, which may hold an unhashable `LabeledIndex`."""
        try:
            return self.policy_cache[observation]
        except KeyError, TypeError:
            row = self._compute_policy_row(_BEHAVIOR_MODE, observation)
            self.policy_cache[self.space.states[self._get_state_index(observation)]] = row
            return row

    def _get_action_index(self, action: object) -> int:
        try:
            return self._action_arguments.index(normalize_label(action))
        except ValueError, TypeError:
            raise make_kernel_error(self.space, INVALID_ACTION, f"{action!r:.80}") from None

    def _observe_final_state(self, state: object, is_truncated: bool) -> int:
        """Return the observation index of `state`, or -1. `observe` may fail on a terminal one."""
        if "observe" in self.functions and (is_truncated or self.simulator.is_fully_observed):
            observation = self.functions["observe"](state)
            with suppress(ValueError):
                return self.space.index(observation)
        return -1

    def sample_lane(
        self, episode_count: int, rng: np.random.Generator, uniform: Callable[[], float]
    ) -> LaneRecord:
        """Sample `episode_count` episodes, or that many steps if transitions are required.

        `rng` and `uniform` are the result of `open_streams`.
        """
        reset, step = self.functions["reset"], self.functions["step"]
        observe, policy = self.functions.get("observe"), self.functions.get("policy")
        policy_cache, arguments = self.policy_cache, self._action_arguments
        horizon = self.limits.horizon
        pairs, rewards, episode_stops, truncated, final_states = lane = LaneRecord(
            [], [], [], [], []
        )

        def sample_action(state: object, mode: int) -> int:
            row = self._compute_policy_row(mode, observe(state) if observe else 0)
            return bisect(row[1], uniform())

        first_action, has_action_mask = self.simulator.first_action, self.space.has_action_mask
        time_limit = self.space.time_limit or math.inf
        max_steps = episode_count if self.needs.needs_transitions else math.inf
        stream_count = episode_count * self.needs.common_random_numbers
        stream_indices = rng.integers(2**63, size=stream_count).tolist()
        for episode in range(episode_count):
            if len(pairs) >= max_steps:
                break
            if stream_indices:
                rng, uniform = self.open_streams(stream_indices[episode])
            state, done, remaining_steps = reset(rng), False, time_limit
            for _ in range(int(uniform() * self.warm_up)):
                state, _, done = step(state, arguments[sample_action(state, _WARM_UP_MODE)], rng)
                remaining_steps -= 1
                if done or not remaining_steps:
                    state, remaining_steps = reset(rng), time_limit
            for time in range(int(min(horizon, remaining_steps, max_steps - len(pairs)))):
                observation = observe(state) if observe else 0
                if first_action >= 0 and not time:
                    first_pair = self._get_state_index(observation) * len(arguments)
                    action = first_action
                else:
                    try:
                        first_pair, cumulative = policy_cache[observation]
                    except KeyError, TypeError:
                        first_pair, cumulative = self._get_policy_row(normalize_label(observation))
                    if policy:
                        action = self._get_action_index(policy(state, rng))
                    else:
                        action = bisect(cumulative, uniform())
                if self.warm_up and not time:
                    action = sample_action(state, _EXPLORING_START_MODE)
                if has_action_mask and not self.space.allowed.flat[first_pair + action]:
                    description = self.space.describe_state_action(first_pair + action)
                    raise make_kernel_error(self.space, FORBIDDEN_ACTION, description)
                if self.on_action:
                    self.on_action(lane, first_pair + action, time)
                result = step(state, arguments[action], rng)
                try:
                    state, reward, done = result
                except ValueError, TypeError:
                    value_count = len(result) if isinstance(result, tuple) else 0
                    raise make_step_error(f"{result!r:.80}", value_count) from None
                pairs.append(first_pair + action)
                rewards.append(reward)
                if done:
                    break
            episode_stops.append(len(pairs))
            truncated.append(not done or done is TRUNCATED)
            is_observed = self.needs.needs_last_states
            final_states.append(
                self._observe_final_state(state, truncated[-1]) if is_observed else -1
            )
            if not done and horizon > MAX_STEPS:
                raise _MaxStepsExceeded
        return lane

    def open_streams(self, stream_index: int) -> tuple[np.random.Generator, Callable[[], float]]:
        """Seed every generator. Return the functions' `rng`, and a faster `uniform` for actions."""
        key, run = self.stream
        rng = np.random.Generator(np.random.PCG64([*key.tolist(), run, stream_index]))
        seed_generators(self.simulator.generators, rng)
        return rng, random.Random(int(rng.integers(2**63))).random

    @contextmanager
    def isolate_calls(self) -> Iterator[None]:
        """Exclude other threads, restore the generators, and name the function that raises."""
        try:
            with _ROLLOUT_LOCK, preserve_generator_states(self.simulator.generators):
                yield
        except Exception as error:
            role_by_code = {
                getattr(getattr(function, "py_func", function), "__code__", None): role
                for role, function in self.simulator.functions.items()
            }
            codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            if role := next((role_by_code[code] for code in codes if code in role_by_code), None):
                raise wrap_user_exception(role, error) from error
            raise

    def sample_lanes(
        self, stream_index: int, episodes_per_lane: list[int]
    ) -> list[LaneRecord] | None:
        """Sample the lanes in turn from one stream. Return None if `MAX_STEPS` is exceeded."""
        parameters_digest = fingerprint_objects(self.simulator.parameters).digest
        with self.isolate_calls():
            streams = self.open_streams(stream_index)
            try:
                lanes = [self.sample_lane(count, *streams) for count in episodes_per_lane]
            except _MaxStepsExceeded:
                return None
        if fingerprint_objects(self.simulator.parameters).digest != parameters_digest:
            raise ValueError("the simulator changed its parameters, which are read-only")
        return lanes

    def _sample_pilot_lane(self, stream_index: int, episode_count: int) -> LaneRecord:
        """Sample one lane. `limits.horizon` must not exceed `MAX_STEPS`."""
        lanes = self.sample_lanes(stream_index, [episode_count])
        assert lanes is not None
        return lanes[0]

    def compute_trace_digest(self) -> str:
        """Return a digest of the pairs and rewards of a few short episodes. Overwrites `limits`."""
        self.limits = StepLimits(*[min(self.limits.horizon, _TRACE_STEPS)] * 2)
        steps: list[tuple[int, list[float]]] = []
        for stream_index in range(_PILOT_EPISODES):
            if len(steps) < _TRACE_STEPS:
                lane = self._sample_pilot_lane(stream_index, 1)
                steps += zip(lane.pairs, self.validate_rewards(lane.rewards).tolist(), strict=True)
        return compute_fingerprint(steps)

    def check_repeatable(self, digest: str) -> None:
        """Raise ValueError if one seed gives two traces. A pass is cached under `digest`."""
        if digest not in _repeatable_digests:
            if self.compute_trace_digest() != self.compute_trace_digest():
                raise ValueError(
                    "the simulator gave different episodes for the same seed: it keeps state "
                    "between episodes, as NormalizeReward does, or creates its own random "
                    "generator. Keep that in the state, and draw from rng"
                )
            _repeatable_digests.append(digest)

    def is_deterministic(self) -> bool:
        """Return whether a complete episode uses no randomness. Overwrites `limits`."""
        horizon = self.limits.horizon
        # Most stochastic simulators draw early, so try a short prefix first.
        for max_steps in _TRACE_STEPS, _MAX_DETERMINISTIC_STEPS:
            self.limits = StepLimits(*[min(horizon, max_steps)] * 2)
            with self.isolate_calls():
                rng, uniform = self.open_streams(0)
                generators = [rng, *self.simulator.generators]
                initial_states = serialize_generator_states(generators)
                lane = self.sample_lane(1, rng, uniform)
                has_drawn = serialize_generator_states(generators) != initial_states
            probabilities = np.asarray(self.action_probabilities)[_BEHAVIOR_MODE].ravel()[
                lane.pairs
            ]
            probabilities = probabilities[self.simulator.first_action >= 0 :]
            if has_drawn or ("policy" not in self.functions and (probabilities < 1).any()):
                return False
            if len(lane.pairs) < max_steps or horizon <= max_steps:
                return True
        return False

    def estimate_mean_length(self) -> float:
        """Return the mean number of steps of a few pilot episodes."""
        lane = self._sample_pilot_lane(0, _PILOT_EPISODES)
        return len(lane.pairs) / _PILOT_EPISODES

    def get_measure_names(self) -> tuple[str, ...]:
        """Return the field names of the first step's reward, if any. Overwrites `limits`."""
        self.limits = StepLimits(1, 1)
        lane = self._sample_pilot_lane(0, 1)
        return getattr(lane.rewards[0], "_fields", ())

    def validate_rewards(self, rewards: Sequence[Any]) -> np.ndarray:
        """Return a lane's `rewards` as a float64 array of shape (steps, measures)."""
        array = checks.check_numeric_array("the rewards of step", rewards).astype(np.float64)
        has_measures = hasattr(rewards[0], "_fields") and len(rewards[0]) <= MAX_MEASURES
        if array.ndim > 1 + has_measures:
            raise TypeError(
                f"step's reward must be a number, or a NamedTuple of up to {MAX_MEASURES} "
                f"numbers, not {rewards[0]!r:.80}"
            )
        if not (np.abs(array) <= MAX_REWARD).all():
            raise make_kernel_error(self.space, INVALID_REWARD)
        return array.reshape(len(array), -1)

    def start(self, first_lane: int, episodes_per_lane: list[int]) -> tuple[int, int]:
        """Sample a block. Return its row count, and its truncation count or an error code."""
        if self.error is not None:
            return 0, 0
        if (lanes := self.sample_lanes(first_lane, episodes_per_lane)) is None:
            return 0, MAX_STEPS_EXCEEDED
        self._encode_lanes(lanes)
        return len(self._codes), sum(sum(lane.truncated) for lane in lanes)

    def _encode_lanes(self, lanes: list[LaneRecord]) -> None:
        """Store `lanes` as the columns of arrays in the format of a `StepBuffer`."""
        shape = max(len(lane.pairs) for lane in lanes), LANES
        self._codes = np.full(shape, UNRECORDED, np.uint32)
        self._rewards = np.zeros((self.measure_count, *shape))
        self._next_states = np.full(shape, -1, np.int32)
        for column, (pairs, rewards, stops, truncated, final_states) in enumerate(lanes):
            if pairs:
                lengths = np.diff(stops, prepend=0)
                last_steps = np.array(stops) - 1
                times = np.arange(len(pairs)) - np.repeat(stops - lengths, lengths)
                codes = np.array(pairs, np.int64) << FLAG_BITS
                codes[last_steps] |= DONE | TRUNCATED_FLAG * np.array(truncated, np.int64)
                codes[times >= self.limits.recorded_steps] |= UNRECORDED
                self._codes[: len(codes), column] = codes
                by_measure = self.validate_rewards(rewards).T[: self.measure_count]
                self._rewards[:, : len(codes), column] = by_measure
                next_states = np.array(pairs[1:]) // len(self._action_arguments)
                self._next_states[: len(codes) - 1, column] = next_states
                self._next_states[last_steps, column] = final_states

    def fill(self, buffer: StepBuffer) -> int:
        """Move the next rows of the block into `buffer`, and return the number that remain."""
        row_count = len(buffer.codes) // LANES
        codes = self._codes[:row_count].ravel()
        size = len(codes)
        buffer.codes[:size] = codes
        buffer.codes[size:] = UNRECORDED
        buffer.rewards[:] = 0.0
        rewards = self._rewards[:, :row_count].reshape(self.measure_count, -1)
        buffer.rewards.reshape(self.measure_count, -1)[:, :size] = rewards
        buffer.next_states[:size] = self._next_states[:row_count].ravel()
        if len(self.ratios):
            buffer.ratios[:] = self.ratios[decode_pair(buffer.codes)]
        self._codes = self._codes[row_count:]
        self._rewards = self._rewards[:, row_count:]
        self._next_states = self._next_states[row_count:]
        return len(self._codes)


def _call_with_parameters(function: Function, parameters: object, *arguments: object) -> object:
    return function(*arguments, parameters)
