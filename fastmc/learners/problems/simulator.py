"""The control problem of a simulator.

An observation may omit part of the state, such as a clock. First visits of a rare action would then
come later than those of a common one, and have another distribution. So every visit counts; or,
with exploring starts, only the first step. That step is a uniform action after a warm-up of random
length, under a policy with a large epsilon.
"""

import math
from functools import cached_property
from typing import cast

import numpy as np

from ...backends.episode_source import NO_RATIOS, BufferRequirements, EpisodeSource
from ...backends.supervisor import Supervisor
from ...core.policy import make_epsilon_greedy_policy
from ...core.space import Start
from ...core.standard_errors import SampleSummary, VarianceBounds
from ...environments.simulator.fingerprints import Fingerprint
from ...environments.simulator.python_rollout import BehaviorSpec, PythonRollout
from ...environments.simulator.simulator import Simulator
from ...estimators.simulator.backends import make_backend
from ...estimators.step_limits import ReturnWindow, get_step_limits
from ...kernels.program import Width
from ...kernels.sources.sequential import StepCallback
from ...kernels.sources.sequential_simulator import (
    WARM_UP_EPSILON,
    SequentialSimulatorSampler,
    SimulatorEnvironment,
)
from ...kernels.sources.simulator import SimulatorSource
from ...kernels.sources.simulator_config import SimulatorConfig
from ...kernels.sources.start_states import StartPlan
from ...kernels.stats.updates import UpdateRule
from ...kernels.step_buffer import NO_HORIZON, StepLimits
from .base import ControlProblem, Exploration, SequentialSource, Stage, StageSourceFactory

_MAX_PILOT_STEPS = 1 << 14  # In one episode of the pilot run.
_WINDOW_FACTOR = 4  # The first window, in mean episode lengths.


def _compute_warm_up(mean_length: float) -> int:
    """Return a warm-up that lets an exploring start be any step of an episode of `mean_length`."""
    return math.ceil(2 * mean_length) + 1


class SimulatorProblem(ControlProblem):
    """Control of the simulator `env` from `start`, or from its `reset` if that is None."""

    def __init__(self, env: Simulator, start: Start, gamma: float, horizon: int | None) -> None:
        self.backend = make_backend(env, {}, start)
        self.cache_key = self.backend.key
        self.is_compiled = env.compiled
        self.snapshot_words = self.backend.copied_words
        self.can_resume = self.snapshot_words > 0
        self.is_partially_observed = not env.is_fully_observed
        self._is_checked = False
        self.space = self.backend.space
        self.gamma = gamma
        self.horizon = horizon
        self.start = np.zeros(len(env.states))
        self.reachable = np.ones(len(env.states), bool)
        self.provenance = {
            "env": env.name,
            "env_digest": self.backend.fingerprint.digest,
            "start": self.backend.start_label,
        }

    @cached_property
    def mean_length(self) -> float:
        """The approximate number of steps in a return of the uniform policy."""
        limits = StepLimits(min(self.horizon or _MAX_PILOT_STEPS, _MAX_PILOT_STEPS), NO_HORIZON)
        self.backend.check_functions(self.space.uniform_policy(), limits)
        return self.backend.estimate_mean_length(self.space.uniform_policy(), limits)

    def can_terminate(self) -> bool:
        return self.mean_length < _MAX_PILOT_STEPS  # At least one pilot episode was not truncated.

    def make_return_window(self, exploration: Exploration) -> ReturnWindow:
        if self.gamma == 1 and not self.horizon and self.mean_length > _MAX_PILOT_STEPS / 2:
            raise ValueError(
                f"episodes of the uniform policy exceed {_MAX_PILOT_STEPS // 2:,} steps, and "
                "may never terminate; use a horizon, a time_limit or a gamma below 1"
            )
        initial_window = math.ceil(_WINDOW_FACTOR * self.mean_length)
        time_limit = self.backend.space.time_limit
        window = ReturnWindow(self.gamma, self.horizon, initial_window, 0, time_limit=time_limit)
        window.only_first_step = exploration.exploring_starts
        return window

    def _estimate_stage_length(self, stage: Stage) -> float:
        return min(max(stage.return_length, self.mean_length), stage.limits.horizon)

    def get_warm_up(self, exploration: Exploration, stage: Stage) -> int:
        return _compute_warm_up(self._estimate_stage_length(stage)) * exploration.exploring_starts

    def make_source_factory(self, exploration: Exploration) -> StageSourceFactory:
        def make_source(stage: Stage, greedy_pairs: np.ndarray) -> EpisodeSource:
            length = self._estimate_stage_length(stage)
            probabilities, ratios = exploration.make_behavior(greedy_pairs, stage.epsilon)
            behavior = BehaviorSpec(probabilities.reshape(1, *self.space.allowed.shape), ratios, 0)
            if exploration.exploring_starts:
                greedy = greedy_pairs % len(self.space.actions)
                # The policies for the episode, for its first action, and for the warm-up.
                modes = [
                    make_epsilon_greedy_policy(self.space, greedy, epsilon)
                    for epsilon in (0, 1, WARM_UP_EPSILON)
                ]
                behavior = BehaviorSpec(np.array(modes), ratios, _compute_warm_up(length))
            return self.backend.make_source(behavior, stage.limits, length + behavior.warm_up / 2)

        return make_source

    def make_sequential_source(
        self,
        exploration: Exploration,
        start_weights: np.ndarray,
        limits: StepLimits,
        key: np.ndarray,
        callback: StepCallback | None = None,
    ) -> SequentialSource | PythonRollout:
        warm_up = _compute_warm_up(self.mean_length) * exploration.exploring_starts
        requirements = BufferRequirements(needs_last_states=True)
        behavior = BehaviorSpec(self.space.uniform_policy()[None], NO_RATIOS, 0, requirements)
        source = self.backend.make_source(behavior, limits, self.mean_length)
        config, host = source.make_job(key, 0)
        if isinstance(host, PythonRollout):
            host.warm_up = warm_up
            return host
        kernel_source = cast(SimulatorSource, source.make_source(Width(lanes=1)))
        sampler = SequentialSimulatorSampler(kernel_source, callback or StepCallback())
        policy = exploration.make_kernel_policy()
        environment = SimulatorEnvironment(cast(SimulatorConfig, config), policy, warm_up)
        return SequentialSource(sampler, environment, cast(Supervisor, host), warm_up)

    def make_transition_source(
        self, policy: np.ndarray, limits: StepLimits, mean_length: float, start_plan: StartPlan
    ) -> EpisodeSource:
        if not self._is_checked:
            self.backend.check_functions(self.space.uniform_policy(), limits)
            self._is_checked = True
        requirements = BufferRequirements(needs_last_states=True, needs_transitions=True)
        behavior = BehaviorSpec(policy[None], NO_RATIOS, 0, requirements)
        return self.backend.make_source(behavior, limits, mean_length, start_plan)

    def get_variance_bounds(
        self,
        policy: np.ndarray,
        behavior: np.ndarray | None,
        rule: UpdateRule,
        summary: SampleSummary,
    ) -> VarianceBounds:
        rollout = self.backend.make_trial_rollout(policy, get_step_limits(self.gamma, self.horizon))
        return VarianceBounds(is_deterministic=rollout.is_deterministic)

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        limits = get_step_limits(self.gamma, self.horizon)
        return self.backend.get_fingerprints(self.space.uniform_policy(), limits, traced)
