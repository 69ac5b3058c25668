"""Validates the arguments of `control` for the three Monte Carlo methods."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.policy import Policy, as_probabilities, resolve_policy
from ...core.results.base import Fields
from ...core.results.values import Optimum, Solution
from ...core.space import Space, Start
from ...estimators.base import EnvironmentAdapter
from ...estimators.sampling.registry import make_kernel_estimator, needs_scaling
from ...kernels.stats.updates import EqualWindows, UpdateRule
from ..budget import Budget
from ..problems.base import Exploration
from ..problems.factory import make_control_problem
from ..update_options import Checkpoints, Rate, Schedule, UpdateOptions

MethodName = Literal["model", "exploring_starts", "epsilon_soft", "off_policy"]
Explore = Literal["uniform", "focused"]
DEFAULT_EPSILON = 0.1

# A run can be resumed only with the same values of these.
_RESUMED_SETTINGS = ("method", "epsilon", "behavior", "gamma", "horizon")


def get_initial_actions(space: Space, initial: Policy | Solution) -> np.ndarray:
    """Return the index of the most probable action of `initial` in each state."""
    policy = initial.policy if isinstance(initial, Optimum) else initial
    return np.asarray(as_probabilities(space, policy, "initial policy").argmax(axis=1))


class ControlOptions:
    """The validated arguments of `control`, which documents them.

    Attributes:
        episode_count: the episodes to sample, or an upper bound if the budget counts steps.
        adapts_epsilon: whether epsilon follows the episodes' length, and not `epsilons`.
        decays_weights: whether old returns decay, and a final stage evaluates the fixed policy.
        initial_fields: the fields of the run that `initial` resumes.
        settings: the arguments as the cache key and `parameters` hold them.
    """

    def __init__(
        self,
        adapter: EnvironmentAdapter,
        *,
        budget: Budget,
        method: str,
        epsilon: Schedule | None,
        behavior: Policy | None,
        explore: str,
        start: Start,
        initial: Policy | Solution | None,
        batch: int | None,
        gamma: float,
        horizon: int | None,
        step_size: Schedule | None,
        update: Callable[..., None] | None,
        on_step: Callable[..., None] | None,
        initial_values: object,
        curve: Checkpoints | None,
    ) -> None:
        self.adapter = adapter
        self.start = start
        self.budget = budget
        self.episode_count = budget.size
        self.exploring_starts = method == "exploring_starts"
        self.off_policy = method == "off_policy"
        epsilons = None if epsilon is None else Rate("epsilon", epsilon)
        self.gamma = checks.check_unit_interval("gamma", gamma)
        horizon = checks.check_horizon(horizon)
        self.batch = None if batch is None else checks.check_integer("batch", batch)
        self.focused = checks.check_choice("explore", explore, get_args(Explore)) == "focused"
        if self.focused and not self.exploring_starts:
            raise ValueError("explore='focused' needs method='exploring_starts'")
        if behavior is not None and not self.off_policy:
            raise ValueError("a behavior needs method='off_policy'")
        if epsilon is not None and (self.exploring_starts or behavior is not None):
            raise ValueError(
                "epsilon= would have no effect: it is for method='epsilon_soft', "
                "or for 'off_policy' with no behavior"
            )
        if epsilon == 0 and initial_values is None:
            raise ValueError(f"method={method!r} needs an epsilon above 0, or it would not explore")

        self.problem = problem = make_control_problem(adapter, start, self.gamma, horizon)
        self.space = problem.space
        if self.focused and not problem.can_start_anywhere:
            raise ValueError(
                f"explore='focused' needs an MDP; {adapter.description} starts only from its reset"
            )
        probabilities = (
            self.space.uniform_policy() if behavior is None else self._check_soft(behavior)
        )
        self.exploration = Exploration(self.exploring_starts, self.off_policy, probabilities)
        self.return_window = problem.make_return_window(self.exploration)
        last_episode = self.episode_count + getattr(initial, "episodes", 0)
        self.updates = UpdateOptions(
            self.space, last_episode, step_size, update, on_step, initial_values, curve
        )
        self.decays_weights = not (
            problem.is_short_acyclic or self.batch or self.focused or self.updates.online
        )
        if self.exploring_starts or behavior is not None:
            epsilons = Rate("epsilon", float(self.off_policy))
        self.epsilons = epsilons or Rate("epsilon", DEFAULT_EPSILON)
        self.adapts_epsilon = epsilons is None and self.off_policy and self.decays_weights
        if not budget.counts_steps:
            self.epsilons.get_value(last_episode)  # An invalid schedule fails before any sampling.
        self.settings = {
            "method": method,
            "epsilon": None if behavior is not None or self.adapts_epsilon else self.epsilons.key,
            "behavior": None if behavior is None else compute_fingerprint(probabilities),
            "explore": explore,
            "batch": self.batch,
            "gamma": self.gamma,
            "horizon": horizon,
        }
        self.initial_fields = self._parse_initial(initial)
        self.settings["initial"] = (
            None if initial is None else compute_fingerprint(*self.initial_fields.values())
        )
        self.parameters = {**problem.provenance, **self.settings, **self.updates.parameters}

    def _check_soft(self, behavior: Policy) -> np.ndarray:
        """Return the probabilities of `behavior`, which must take every reachable action."""
        probabilities = resolve_policy(self.space, behavior, "behavior").probabilities
        is_missing = (probabilities == 0) & self.space.allowed & self.problem.reachable[:, None]
        if is_missing.any():
            pair = self.space.describe_state_action(int(np.argmax(is_missing)))
            raise ValueError(f"the behavior must be soft, but it never takes {pair}")
        return probabilities

    def _parse_initial(self, initial: Policy | Solution | None) -> Fields:
        if initial is None:
            return {"episodes": 0, "truncated": 0}
        if not isinstance(initial, Solution) or initial.parameters["method"] == "model":
            greedy = get_initial_actions(self.space, initial)
            return {"greedy": greedy, "episodes": 0, "truncated": 0}
        if initial.parameters.get("env_digest") != self.problem.provenance["env_digest"]:
            raise ValueError(
                "initial is a result for another MDP; to start a new run, pass its .policy"
            )
        if "step_size" in initial.parameters:
            raise ValueError(
                "initial was learned with a step size and cannot be resumed; "
                "pass its .q as initial_values"
            )
        for name in _RESUMED_SETTINGS:
            if initial.parameters[name] != self.settings[name]:
                raise ValueError(
                    f"initial was learned with {name}={initial.parameters[name]!r}, not "
                    f"{self.settings[name]!r}; pass the same, or start a new run from its .policy"
                )
        fields = {
            name: getattr(initial, name) for name in ("greedy", "episodes", "truncated", "tallies")
        }
        return fields | {
            "curve_episodes": initial.curve.episodes,
            "curve_greedy": initial.curve.greedy,
        }

    def make_update_rule(self) -> UpdateRule:
        """Return the rule that averages returns, by weighted importance sampling if off-policy.

        It counts first visits, but every visit on a simulator, and off-policy without weight decay
        as in Sutton and Barto's section 5.7.
        """
        is_scaled, is_short_acyclic = self.off_policy, self.problem.is_short_acyclic
        if is_scaled and is_short_acyclic and not self.epsilons.varies:
            probabilities = self.exploration.probabilities
            min_probability = probabilities[probabilities > 0].min(keepdims=True)
            horizon = self.return_window.get_limits().horizon
            is_scaled = needs_scaling(self.epsilons.get_value(1) * min_probability, horizon)
        estimator = make_kernel_estimator("weighted", self.gamma, self.off_policy, is_scaled)
        every_visit = not self.problem.has_model or (self.off_policy and not self.decays_weights)
        return (UpdateRule if is_short_acyclic else EqualWindows)(estimator, every_visit)
