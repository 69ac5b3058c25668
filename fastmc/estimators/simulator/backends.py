"""Builds the episode sources of a simulator's functions, as they are when a call is made.

`PythonSimulatorBackend` steps them in Python, and `CompiledSimulatorBackend` links them into the
kernel. `action_probabilities` is (states, actions), with a row of NaN where a policy is undefined.
"""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import cast

import numpy as np

from ...backends.episode_source import NO_RATIOS, PILOT_KEY, EpisodeSource
from ...backends.executor import Executor
from ...backends.supervisor import Supervisor
from ...core.hashing import compute_fingerprint
from ...core.space import normalize_label
from ...environments.compiler.constants import convert_parameters
from ...environments.compiler.differential_check import check_simulator
from ...environments.compiler.simulator_functions import SimulatorCode, compile_simulator
from ...environments.compiler.start_states import convert_start, get_argument_type
from ...environments.simulator.actions import make_action_arguments
from ...environments.simulator.fingerprints import (
    Fingerprint,
    VerifiedFunctions,
    fingerprint_objects,
    fingerprint_parameters,
)
from ...environments.simulator.hidden_state import check_state_is_complete
from ...environments.simulator.paired_rollout import PairedRollout
from ...environments.simulator.parameters import iterate_stable_values, make_read_only
from ...environments.simulator.python_rollout import BehaviorSpec, PythonFunctions, PythonRollout
from ...environments.simulator.references import Function
from ...environments.simulator.simulator import Simulator
from ...kernels.program import CPU_WIDTH, LANES, Width
from ...kernels.random.alias import make_alias_sampler
from ...kernels.sources.callback import CallbackConfig, CallbackSource
from ...kernels.sources.paired_simulator import PairedSimulatorConfig, PairedSimulatorSource
from ...kernels.sources.simulator import SimulatorSource
from ...kernels.sources.simulator_config import (
    NEXT_STATE_ALWAYS,
    NEXT_STATE_NEVER,
    NEXT_STATE_ON_EPISODE_END,
    NEXT_STATE_ON_TRUNCATION,
    PolicyTable,
    SimulatorConfig,
)
from ...kernels.sources.start_states import NO_START_PLAN, StartPlan
from ...kernels.stats.estimators import Estimator, MeanReturn
from ...kernels.step_buffer import SourceConfig, StepLimits
from ..base import FIRST_ROUND_EPISODES, MIN_BLOCKS, MODEL_FREE_FIRST_ROUND_EPISODES
from ..sampling.runs import Runs
from ..step_limits import apply_time_limit

_COMPILED_STEP_COST = 8  # In tabular steps. It makes blocks smaller.
_PYTHON_EPISODE_COST = 1 << 14  # In tabular steps. A pilot run in Python is too expensive.
_MAX_PILOT_STEPS = 1 << 15  # In an episode.
_MAX_CACHED_LENGTHS = 1024
_SLOW_EPISODE_STEPS = 10_000  # With longer episodes, one block could delay Ctrl-C.


class PythonSimulatorBackend:
    """Steps the functions of `env`, and `extra_functions` by role, in Python.

    Attributes:
        key: identifies `start` and the first `action`, and is empty if both are None.
        code_fingerprint: that of the functions.
        fingerprint: that of the functions, the parameters and the action mask.
        copied_words: the size of a state from which an episode can resume, or 0 if none can.
    """

    first_round_episodes = FIRST_ROUND_EPISODES
    copied_words = 0

    def __init__(
        self, env: Simulator, extra_functions: dict[str, Function], start: object, action: object
    ) -> None:
        if start is not None and not env.takes_a_start:
            raise ValueError(f"{env.name} starts only from its reset, so it takes no start=")
        self.space = env.labels_alone()
        self.is_fully_observed = env.is_fully_observed
        self.functions: dict[str, Function] = VerifiedFunctions(env.functions | extra_functions)
        self.parameters = () if env.parameters is None else (make_read_only(env.parameters),)
        self.passed_actions = make_action_arguments(env.actions, self.functions, self.parameters)
        self.start: tuple[object, ...] = () if start is None else (deepcopy(start),)
        self.first_action = -1 if action is None else env.action_index(normalize_label(action))
        self.start_label = normalize_label(start)
        self.key: tuple[str, ...] = ()
        if start is not None or action is not None:
            start_values = iterate_stable_values(self.start_label)
            self.key = (compute_fingerprint(*start_values, self.first_action),)
        self.code_fingerprint = code = env.fingerprint(extra_functions)
        data = fingerprint_parameters(self.parameters, *[env.allowed] * env.has_action_mask)
        self.fingerprint = Fingerprint(
            digest=compute_fingerprint(code.digest, data.digest),
            is_opaque=code.is_opaque or data.is_opaque,
            generators=code.generators + data.generators,
            external_randomness=None,
        )

    @property
    def python_functions(self) -> PythonFunctions:
        """The functions and their arguments, as `PythonRollout` takes them."""
        return PythonFunctions(
            space=self.space,
            functions=self.functions,
            parameters=self.parameters,
            generators=self.fingerprint.generators,
            is_fully_observed=self.is_fully_observed,
            start=self.start,
            first_action=self.first_action,
            action_arguments=self.passed_actions,
        )

    def _mask_terminal_states(self, behavior: BehaviorSpec) -> BehaviorSpec:
        """Return `behavior` with NaN probabilities in the states that allow no action."""
        if not self.space.terminal.any():
            return behavior
        masked = np.where(self.space.terminal[:, None], np.nan, behavior.action_probabilities)
        return behavior._replace(action_probabilities=masked)

    def make_rollout(
        self, behavior: BehaviorSpec, stream: tuple[np.ndarray, int], limits: StepLimits
    ) -> PythonRollout:
        """Return the Python rollout of `behavior` on `stream`, which is a root key and a run."""
        functions, behavior = self.python_functions, self._mask_terminal_states(behavior)
        if self.start and not self.space.compiled:
            check_state_is_complete(
                functions, behavior.action_probabilities[0], limits, self.code_fingerprint.digest
            )
        return PythonRollout(functions, behavior, stream, limits)

    def make_trial_rollout(
        self, action_probabilities: np.ndarray, limits: StepLimits
    ) -> PythonRollout:
        """Return an on-policy rollout of `action_probabilities` on the fixed pilot stream."""
        behavior = BehaviorSpec(action_probabilities[None], NO_RATIOS, 0)
        return self.make_rollout(behavior, (PILOT_KEY, 0), limits)

    def get_measure_names(self, action_probabilities: np.ndarray) -> tuple[str, ...]:
        """Return the names of the reward's measures, from one step of `action_probabilities`."""
        return self.make_trial_rollout(action_probabilities, StepLimits(1, 1)).get_measure_names()

    def get_fingerprints(
        self, action_probabilities: np.ndarray, limits: StepLimits, traced: bool
    ) -> list[Fingerprint]:
        """Return `Sampler.get_fingerprints`. A trace follows `action_probabilities`."""
        if not traced:
            return [self.fingerprint]
        try:
            trace = self.make_trial_rollout(action_probabilities, limits).compute_trace_digest()
        except (ValueError, TypeError) as error:  # Sampling raises it, if it gets that far.
            trace = str(error)
        # Sampling may have changed what the functions refer to, but a trace always resets it.
        current = fingerprint_objects(dict(self.functions), self.parameters, trace)
        return [current._replace(generators=[])]

    def check_functions(self, action_probabilities: np.ndarray, limits: StepLimits) -> None:
        """Raise if a trial rollout of `action_probabilities` is not reproducible."""
        rollout = self.make_trial_rollout(action_probabilities, limits)
        rollout.check_repeatable(self.code_fingerprint.digest)

    def run_pilot(
        self, behavior: BehaviorSpec, limits: StepLimits, estimators: list[Estimator]
    ) -> float:
        """Return 1 as the `mean_length` for `make_source`, since a pilot is too expensive."""
        return 1

    def make_source(
        self,
        behavior: BehaviorSpec,
        limits: StepLimits,
        mean_length: float,
        start_plan: StartPlan = NO_START_PLAN,
    ) -> EpisodeSource:
        """Return the source of `behavior`'s episodes, which have about `mean_length` steps.

        Only the compiled backend accepts a `start_plan` that has rows.
        """
        limits = apply_time_limit(limits, self.space.time_limit)
        off_policy = len(behavior.ratios) > 0
        make_source = partial(_make_callback_source, off_policy, behavior.needs.measure_count)

        def make_job(key: np.ndarray, run: int) -> tuple[CallbackConfig, PythonRollout]:
            return CallbackConfig(limits), self.make_rollout(behavior, (key, run), limits)

        step_cost = _PYTHON_EPISODE_COST / mean_length
        return EpisodeSource(make_source, make_job, mean_length, step_cost, MIN_BLOCKS)

    def estimate_mean_length(self, action_probabilities: np.ndarray, limits: StepLimits) -> float:
        """Return the approximate mean episode length under `action_probabilities`."""
        return self.make_trial_rollout(action_probabilities, limits).estimate_mean_length()

    def pair_sources(self, first: EpisodeSource, second: EpisodeSource) -> EpisodeSource:
        """Return a source whose rewards are those of `first` minus those of `second`."""

        def make_job(key: np.ndarray, run: int) -> tuple[SourceConfig, PairedRollout]:
            config, first_rollout = first.make_job(key, run)
            second_rollout = second.make_job(key, run)[1]
            return config, PairedRollout(
                cast(PythonRollout, first_rollout), cast(PythonRollout, second_rollout)
            )

        return first._replace(make_job=make_job)


def _make_callback_source(off_policy: bool, measure_count: int, width: Width) -> CallbackSource:
    if width != CPU_WIDTH:
        raise ValueError("a simulator that steps in Python cannot run on a GPU")
    return CallbackSource(width, off_policy, measure_count)


class CompiledSimulatorBackend(PythonSimulatorBackend):
    """Compiles the functions. Traces and checks still run their copies in Python."""

    first_round_episodes = MODEL_FREE_FIRST_ROUND_EPISODES

    def __init__(
        self, env: Simulator, extra_functions: dict[str, Function], start: object, action: object
    ) -> None:
        super().__init__(env, extra_functions, start, action)
        self.compiled_parameters = convert_parameters(self.parameters)
        try:
            self.compiled_functions = compile_simulator(
                dict(self.functions),
                self.code_fingerprint,
                self.parameters,
                self.space,
                bool(self.start),
            )
        except TypeError:
            self._check_step_in_python()
            raise
        code = self.code
        self.functions, self.passed_actions = code.functions, code.action_arguments
        self.compiled_start = tuple(
            convert_start(state, get_argument_type(code.state_type)) for state in self.start
        )
        self.start = tuple(code.executables["begin"](state) for state in self.compiled_start)
        # With hidden state, resuming would bias its distribution given the observation.
        # A copy of an array's words would only point at memory that is later freed.
        can_resume = self.is_fully_observed and not code.holds_arrays
        self.copied_words = code.state_words if can_resume else 0

    @property
    def code(self) -> SimulatorCode:
        """The compiler's output for the functions."""
        return cast(SimulatorCode, self.compiled_functions.code)

    def _check_step_in_python(self) -> None:
        """Raise if `step` returns the wrong values, which is clearer than the compiler's error."""
        with suppress(ValueError):
            super().get_measure_names(self.space.uniform_policy())

    def get_measure_names(self, action_probabilities: np.ndarray) -> tuple[str, ...]:
        return tuple(self.code.measure_names)

    def check_functions(self, action_probabilities: np.ndarray, limits: StepLimits) -> None:
        """Raise if the compiled functions differ from Python under `action_probabilities`."""
        behavior = self._mask_terminal_states(BehaviorSpec(action_probabilities, NO_RATIOS, 0))
        probabilities = behavior.action_probabilities
        case = self.fingerprint.digest, compute_fingerprint(probabilities), self.key
        horizon = apply_time_limit(limits, self.space.time_limit).horizon
        check_simulator(self.code, self.python_functions, probabilities, horizon, case)

    def run_pilot(
        self, behavior: BehaviorSpec, limits: StepLimits, estimators: list[Estimator]
    ) -> float:
        """Return the cached mean length of LANES episodes of `behavior`.

        The pilot runs the kernel for `estimators`, which most calls must compile anyway.
        """
        cache = self.code.pilot_lengths
        max_steps = min(limits.horizon, _MAX_PILOT_STEPS)
        policy_digest = compute_fingerprint(behavior.action_probabilities)
        case = self.fingerprint.digest, policy_digest, self.key, max_steps
        if self.fingerprint.is_opaque or (mean_length := cache.get(case)) is None:
            behavior = behavior._replace(needs=behavior.needs._replace(measure_count=1))
            source = self.make_source(behavior, StepLimits(max_steps, max_steps), max_steps)
            runs = Runs(source._replace(mean_length=1, min_block_count=1), 1.0, 0, 1, [LANES])
            runs.sample_with_extremes(estimators, 0, executor := Executor(1))
            if len(cache) >= _MAX_CACHED_LENGTHS:
                cache.clear()
            cache[case] = mean_length = executor.step_count / LANES
        return float(mean_length)

    def make_source(
        self,
        behavior: BehaviorSpec,
        limits: StepLimits,
        mean_length: float,
        start_plan: StartPlan = NO_START_PLAN,
    ) -> EpisodeSource:
        needs = behavior.needs
        limits = apply_time_limit(limits, self.space.time_limit)
        # A warm-up counts toward the time limit. A sequential one comes with `needs_last_states`.
        may_warm_up = (
            behavior.warm_up > 0 or needs.needs_last_states
        ) and not needs.needs_transitions
        behavior = self._mask_terminal_states(behavior)
        # With common random numbers, `mean_length` may be only nominal.
        expected_length = limits.horizon if needs.common_random_numbers else mean_length
        is_slow = self.code.may_hang or expected_length >= _SLOW_EPISODE_STEPS
        policy, deterministic = self._make_policy_table(behavior)
        if needs.needs_transitions:
            next_state_mode = NEXT_STATE_ALWAYS
        elif not needs.needs_last_states:
            next_state_mode = NEXT_STATE_NEVER
        elif self.is_fully_observed:
            next_state_mode = NEXT_STATE_ON_EPISODE_END
        else:  # A user's `observe` need not accept a terminal state.
            next_state_mode = NEXT_STATE_ON_TRUNCATION
        make_source = partial(
            SimulatorSource,
            off_policy=len(behavior.ratios) > 0,
            functions=self.compiled_functions,
            deterministic=deterministic,
            has_warm_up=behavior.warm_up > 0,
            next_state_mode=next_state_mode,
            measure_count=needs.measure_count,
            forces_first_action=self.first_action >= 0,
            common_random_numbers=needs.common_random_numbers,
            has_time_limit=may_warm_up and self.space.time_limit is not None,
            snapshot_words=self.copied_words * needs.needs_transitions,
        )

        def make_job(key: np.ndarray, run: int) -> tuple[SimulatorConfig, Supervisor]:
            host = Supervisor(self.space, is_slow)
            arguments = self.compiled_parameters, host.signals, self.compiled_start, start_plan
            return SimulatorConfig(key, run, limits, policy, *arguments), host

        return EpisodeSource(make_source, make_job, mean_length, _COMPILED_STEP_COST, MIN_BLOCKS)

    def estimate_mean_length(self, action_probabilities: np.ndarray, limits: StepLimits) -> float:
        behavior = BehaviorSpec(action_probabilities[None], NO_RATIOS, 0)
        return self.run_pilot(behavior, limits, [MeanReturn(discounted=False)])

    def pair_sources(self, first: EpisodeSource, second: EpisodeSource) -> EpisodeSource:
        def make_source(width: Width) -> PairedSimulatorSource:
            sides = (cast(SimulatorSource, side.make_source(width)) for side in (first, second))
            return PairedSimulatorSource.from_sources(*sides)

        def make_job(key: np.ndarray, run: int) -> tuple[SourceConfig, Supervisor]:
            (first_config, host), (second_config, second_host) = (
                cast(tuple[SimulatorConfig, Supervisor], side.make_job(key, run))
                for side in (first, second)
            )
            host.is_slow |= second_host.is_slow
            second_config = second_config._replace(signals=first_config.signals)
            return cast(SourceConfig, PairedSimulatorConfig(first_config, second_config)), host

        return first._replace(make_source=make_source, make_job=make_job)

    def _make_policy_table(self, behavior: BehaviorSpec) -> tuple[PolicyTable, bool]:
        """Return the kernel's form of `behavior`, and whether that is deterministic."""
        space, probabilities = self.space, behavior.action_probabilities
        rows = probabilities.reshape(-1, probabilities.shape[-1])
        is_undefined = np.isnan(rows[:, 0])
        allowed = (space.allowed & ~space.terminal[:, None]).ravel()
        options = (
            behavior.ratios,
            behavior.warm_up,
            self.first_action,
            allowed,
            space.time_limit or 0,
        )
        may_skip_draws = not (behavior.warm_up or behavior.needs.needs_transitions)
        if may_skip_draws and ((rows.max(axis=1) == 1) | is_undefined).all():
            actions = np.where(is_undefined, -1, rows.argmax(axis=1)).astype(np.int32)
            return PolicyTable(0, np.empty(0, np.uint64), actions, *options), True
        offsets = np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int64)
        sampler = make_alias_sampler(offsets, np.nan_to_num(rows, nan=1.0).ravel())
        slot_bits = 64 - int(sampler.shifts[0])
        undefined_slots = np.repeat(is_undefined, 1 << slot_bits)
        sampler.thresholds[undefined_slots], sampler.aliases[undefined_slots] = 0, -1
        return PolicyTable(slot_bits, sampler.thresholds, sampler.aliases, *options), False


def make_backend(
    env: Simulator,
    extra_functions: dict[str, Function],
    start: object = None,
    action: object = None,
) -> PythonSimulatorBackend:
    """Return the backend that `env.compiled` selects."""
    backend_type = CompiledSimulatorBackend if env.compiled else PythonSimulatorBackend
    return backend_type(env, extra_functions, start, action)
