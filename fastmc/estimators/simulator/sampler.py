"""Samples a simulator under a policy. With no model, standard errors rest on the sample alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import cast

import numpy as np

from ...backends.episode_source import (
    NO_RATIOS,
    BufferRequirements,
    EpisodeSource,
    get_paired_length,
)
from ...backends.executor import Executor
from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.policy import Policy, as_probabilities
from ...core.signatures import get_signature
from ...core.standard_errors import (
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_standard_errors,
)
from ...environments.simulator.fingerprints import Fingerprint, get_stable_name
from ...environments.simulator.parameters import iterate_stable_values
from ...environments.simulator.python_rollout import BehaviorSpec
from ...environments.simulator.references import Function
from ...environments.simulator.simulator import Simulator, check_function
from ...kernels.stats import extremes
from ...kernels.step_buffer import StepLimits
from ...solvers.problem import require_policy
from ..base import EvaluationSpec, StepBudgets, SufficientStatistics
from ..generative_sampler import GenerativeSampler
from .backends import make_backend

# A compiled first round takes about as long as the Python overhead of one candidate.
_COMPILED_BUDGETS = StepBudgets(first_round=1 << 16, incumbent=1 << 25, tie=1 << 27)
_PYTHON_BUDGETS = StepBudgets(first_round=1 << 10, incumbent=1 << 20, tie=1 << 18)


def compute_simulator_digest(env: Simulator) -> str:
    """Return a hash of `env`'s function names, parameters and spaces, but not of its code."""
    shape: tuple[object, ...] = env.parts, env.actions, env.time_limit, env.compiled
    shape += (compute_fingerprint(env.allowed, env.terminal),) if env.has_action_mask else ()
    return compute_fingerprint(*env.stable_name(), *iterate_stable_values(env.parameters), shape)


def resolve_horizon(env: Simulator, horizon: object) -> int | None:
    """Validate `horizon`, and return the smaller of it and the time limit of `env`."""
    return min(filter(None, (checks.check_horizon(horizon), env.time_limit)), default=None)


def require_states(env: Simulator, description: str) -> None:
    """Raise unless `env` has observations, which the feature in `description` needs."""
    if not env.has_observations:
        raise ValueError(f"{description} needs a simulator with states=, and perhaps observe=")


def _is_state_policy(policy: object) -> bool:
    """Return whether `policy` is a function of (state, rng), and not of an observation."""
    if hasattr(policy, "py_func") or not callable(policy) or isinstance(policy, Mapping):
        return hasattr(policy, "py_func")
    try:
        get_signature(policy).bind("observation")
    except TypeError:
        return True
    except ValueError:  # A built-in function with no signature.
        pass
    return False


def _as_partial_probabilities(env: Simulator, policy: Policy, name: str) -> np.ndarray:
    """Return `as_probabilities`, with NaN in the states that a dict omits as unreachable."""
    policy = env.table_to_dict(policy)
    if not isinstance(policy, Mapping) or hasattr(policy, "__missing__"):
        return as_probabilities(env, policy, name)
    is_omitted = np.array([label not in policy for label in env.states]) & env.is_decision_state
    first_actions = env.allowed.argmax(axis=1)[is_omitted].tolist()
    placeholders = {
        label: env.actions[action]
        for label, action in zip(env.get_state_labels(is_omitted), first_actions, strict=True)
    }
    probabilities = as_probabilities(env, placeholders | dict(policy), name)
    return np.where(is_omitted[:, None], np.nan, probabilities)


class SimulatorSampler(GenerativeSampler):
    """Samples `env` through its `backend`.

    A policy of (state, rng) is one of the backend's functions, and has no probabilities.
    """

    def __init__(self, env: Simulator, spec: EvaluationSpec) -> None:
        self.env = env
        self.spec = spec
        self.gamma = checks.check_unit_interval("gamma", spec.gamma)
        self.horizon = resolve_horizon(env, spec.horizon)
        policy, behavior = require_policy(env, spec.policy), spec.behavior
        is_state_policy = _is_state_policy(policy)
        if _is_state_policy(behavior) or (is_state_policy and behavior is not None):
            raise ValueError(
                "a policy of (state, rng) has no probabilities for importance ratios, "
                "so it takes no behavior="
            )
        if is_state_policy:
            check_function("policy", policy, env.parameters is not None, env.compiled)
        elif len(env.actions) > 1 and (callable(policy) or isinstance(policy, Mapping)):
            require_states(env, "a policy that is not a function of (state, rng)")
        extra_functions = {"policy": cast(Function, policy)} if is_state_policy else {}
        self.backend = make_backend(env, extra_functions, spec.start, spec.action)
        self.space = self.backend.space
        self.first_round_episodes = self.backend.first_round_episodes
        self.step_budgets = _COMPILED_BUDGETS if env.compiled else _PYTHON_BUDGETS
        self._set_probabilities(None if is_state_policy else policy, behavior)
        self._mean_lengths: dict[StepLimits, float] = {}

        target_parts = get_stable_name(policy) if is_state_policy else (self.target,)
        target_key = compute_fingerprint(*target_parts)
        behavior_key = None if behavior is None else compute_fingerprint(self.behavior)
        self.key = target_key, self.off_policy and behavior_key, *self.backend.key
        self.parameters = {
            "env": env.name,
            "env_digest": self.backend.fingerprint.digest,
            "policy": target_key,
            "behavior": behavior_key,
            "start": self.backend.start_label,
            "gamma": self.gamma,
            "horizon": self.horizon,
        }
        self.parameters |= {} if spec.action is None else {"action": spec.action}

    def _set_probabilities(self, policy: Policy | None, behavior: Policy | None) -> None:
        env = self.env
        self.target = None if policy is None else _as_partial_probabilities(env, policy, "policy")
        self.behavior = self.target
        self.off_policy = False
        if behavior is not None and self.target is not None:
            probabilities = _as_partial_probabilities(env, behavior, "behavior")
            self.off_policy = not np.array_equal(self.target, probabilities, equal_nan=True)
            # A state that either policy omits must not be reached.
            self.behavior = np.where(np.isnan(self.target), np.nan, probabilities)
            if (is_uncovered := (self.target > 0) & (probabilities == 0)).any():
                pair = env.describe_state_action(int(np.argmax(is_uncovered)))
                raise ValueError(f"the behavior does not cover the target: it never takes {pair}")

    def make_source(self, limits: StepLimits, needs: BufferRequirements) -> EpisodeSource:
        ratios = self.compute_ratios().ravel() if self.off_policy else NO_RATIOS
        needs = needs._replace(
            common_random_numbers=needs.common_random_numbers or self.spec.paired
        )
        behavior = BehaviorSpec(self.get_behavior_probabilities()[None], ratios, 0, needs)
        if limits not in self._mean_lengths:
            self.backend.check_functions(behavior.action_probabilities[0], limits)
            self._mean_lengths[limits] = self._estimate_mean_length(behavior, limits)
        return self.backend.make_source(behavior, limits, self._mean_lengths[limits])

    def _estimate_mean_length(self, behavior: BehaviorSpec, limits: StepLimits) -> float:
        if self.spec.paired:
            return get_paired_length(limits)
        names = dict.fromkeys(filter(None, self.get_required_estimators("weighted")))
        return self.backend.run_pilot(
            behavior, limits, list(map(self.make_kernel_estimator, names))
        )

    def make_paired_source(
        self, other: SimulatorSampler, limits: StepLimits, needs: BufferRequirements
    ) -> EpisodeSource:
        # In Python, `PairedRollout` synchronizes the draws.
        needs = needs._replace(common_random_numbers=self.env.compiled)
        first, second = (side.make_source(limits, needs) for side in (self, other))
        return self.backend.pair_sources(first, second)._replace(
            mean_length=max(first.mean_length, second.mean_length), step_cost=2 * first.step_cost
        )

    @cached_property
    def measures(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.backend.get_measure_names(self.get_behavior_probabilities())

    @cached_property
    def _env_digest(self) -> str:
        return compute_simulator_digest(self.env)

    def get_trial_key(self) -> tuple[object, ...]:
        return self._env_digest, self.off_policy

    def compute_ratios(self) -> np.ndarray:
        behavior = self.get_behavior_probabilities()
        target = behavior if self.target is None else self.target
        return np.divide(target, behavior, np.zeros(behavior.shape), where=behavior > 0)

    def get_checkpoint_size(self, estimator_count: int) -> int:
        accumulator_size = 2 * estimator_count * extremes.count_fields(1)
        return super().get_checkpoint_size(estimator_count) + accumulator_size

    def is_deterministic(self) -> bool:
        """Return whether one complete trial episode makes no random draw."""
        limits = self.get_limits(lookahead=self.spec.by_state)
        rollout = self.backend.make_trial_rollout(self.get_behavior_probabilities(), limits)
        return rollout.is_deterministic()

    def get_variance_bounds(self, name: str, summary: SampleSummary) -> VarianceBounds:
        return VarianceBounds(is_deterministic=self.is_deterministic)

    def get_difference_bounds(
        self, other: SimulatorSampler, summary: SampleSummary
    ) -> VarianceBounds:
        has_same_code = self.backend.fingerprint.digest == other.backend.fingerprint.digest
        if self.key == other.key and has_same_code:
            return VarianceBounds(exact_variance=0.0)
        return VarianceBounds(
            is_deterministic=lambda: self.is_deterministic() and other.is_deterministic()
        )

    def compute_visit_stderr(
        self,
        name: str,
        every_visit: bool,
        statistics: SufficientStatistics,
        summary: SampleSummary,
        executor: Executor,
    ) -> tuple[np.ndarray, Diagnostics]:
        bounds = self.get_variance_bounds(name, summary)
        return compute_standard_errors(summary, bounds, statistics.compute_diagnostics())

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        probabilities = self.get_behavior_probabilities()
        return self.backend.get_fingerprints(probabilities, self.get_limits(), traced)
