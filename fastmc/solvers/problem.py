"""A validated prediction problem on an MDP: the policies, the start, the discount, the horizon."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from ..core import checks
from ..core.hashing import compute_fingerprint
from ..core.mdp import MDP
from ..core.mdp_builder import MDPParts
from ..core.policy import Policy, ResolvedPolicy, resolve_policy
from ..core.space import Space, Start, normalize_label
from . import reachability
from .policy_evaluation import evaluate_policy


def describe_start(start: Start, probabilities: np.ndarray) -> Hashable:
    """Return what a result records of `start`: its label, or a fingerprint of `probabilities`."""
    is_distribution = isinstance(start, Mapping | list | np.ndarray) or checks.is_pandas(start)
    return compute_fingerprint(probabilities) if is_distribution else normalize_label(start)


def require_policy[PolicyType](env: Space, policy: PolicyType | None) -> PolicyType | np.ndarray:
    """Return `policy`. It may be None only if `env` has one possible policy, which is returned."""
    if policy is None and env.is_decision_state.any():
        raise TypeError("a policy is needed, unless the environment has only one action")
    return env.uniform_policy() if policy is None else policy


def _add_initial_state(env: MDP, start: np.ndarray, action: int) -> MDP:
    """Return `env` with an extra, initial state that takes the index `action` from `start`."""
    state_count, action_count = env.allowed.shape
    if (is_forbidden := (start > 0) & ~env.allowed[:, action]).any():
        pair = int(is_forbidden.argmax()) * action_count + action
        raise ValueError(f"{env.describe_state_action(pair)} is not allowed")
    parts = env.parts(np.ones(len(env.outcome_pairs), bool))
    first = env.parts(
        (env.outcome_pairs % action_count == action) & (start[env.outcome_states] > 0)
    )
    first = first._replace(
        pairs=np.full(len(first.pairs), state_count * action_count + action),
        probabilities=first.probabilities * start[first.pairs // action_count],
    )
    outcomes = map(np.concatenate, zip(parts[2:], first[2:], strict=True))
    extended = MDPParts((*env.states, "the start"), env.actions, *outcomes)
    return MDP(extended, np.append(np.zeros(state_count), 1.0), None, env.name)


class PredictionProblem:
    """The validated arguments that `evaluate`, `predict`, `replicate` and `exact` share.

    Attributes
    ----------
    target, behavior : ndarray, (states, actions)
        The policies' probabilities, which are equal unless `off_policy` is true.
    start : ndarray, (states,)
    key : tuple
        Identifies the policies, the start and the first action in the cache of `env`.
    parameters : dict
        The arguments as a result records them.
    """

    def __init__(
        self,
        env: object,
        policy: Policy | ResolvedPolicy | None,
        behavior: Policy | ResolvedPolicy | None = None,
        start: Start = None,
        gamma: float = 1.0,
        horizon: int | None = None,
        action: object = None,
    ) -> None:
        self.env = env = MDP.check(env)
        self.target, target_digest = resolve_policy(env, require_policy(env, policy))
        self.behavior, behavior_digest = (
            (self.target, None) if behavior is None else resolve_policy(env, behavior, "behavior")
        )
        self.off_policy = behavior_digest not in (None, target_digest)
        self.start = env.start_from(start)
        self.key: tuple[Hashable, ...] = (
            target_digest,
            self.off_policy and behavior_digest,
            compute_fingerprint(self.start),
        )
        self.gamma = checks.check_unit_interval("gamma", gamma)
        self.horizon = checks.check_horizon(horizon)
        self.parameters = env.provenance() | {
            "policy": target_digest,
            "behavior": behavior_digest,
            "start": describe_start(start, self.start),
            "gamma": self.gamma,
            "horizon": self.horizon,
        }
        if action is not None:
            self._force_first_action(normalize_label(action))

    def _force_first_action(self, action: Hashable) -> None:
        """Replace `env` by an MDP whose new initial state allows only the label `action`."""
        env = self.env
        start = self.start
        action_index = env.action_index(action)
        self.key += (action_index,)
        self.parameters["action"] = action
        self.env = env.cached(
            ("first action", self.key[2:]), lambda: _add_initial_state(env, start, action_index)
        )
        self.start = self.env.start
        row = self.env.allowed[-1:]
        self.target = np.concatenate([self.target, row])
        self.behavior = np.concatenate([self.behavior, row]) if self.off_policy else self.target

    def cached[Value](self, name: Hashable, build: Callable[[], Value]) -> Value:
        """Return the cached ``build()``, which may depend only on `name`, policies and start."""
        return self.env.cached((name, self.key), build)

    def compute_importance_ratios(self) -> np.ndarray:
        """Return target / behavior (states, actions), or 0 where the behavior is 0."""
        is_taken = self.behavior > 0
        return np.divide(self.target, self.behavior, np.zeros(is_taken.shape), where=is_taken)

    def get_max_depth(self) -> int | None:
        """Return a bound on the length of the behavior's episodes, or None if they can cycle."""
        return reachability.get_max_depth(self.env) or self.cached(
            "depth",
            lambda: reachability.compute_max_episode_length(
                self.env, self.behavior > 0, self.start
            ),
        )

    def compute_exact_value(self) -> float:
        """Return the target policy's value from the start."""
        v = evaluate_policy(self.env, self.target, self.gamma, self.horizon)
        return float(self.start[self.start > 0] @ v[self.start > 0])

    def is_deterministic(self) -> bool:
        """Return whether every episode of the behavior policy is the same."""
        env, is_taken = self.env, self.behavior > 0
        is_reachable = reachability.find_reachable_states(env, is_taken, self.start, self.horizon)
        is_taken &= is_reachable[:, None]
        outcome_counts = (np.diff(env.model.offsets).reshape(is_taken.shape) * is_taken).sum(axis=1)
        has_one_start = np.count_nonzero(self.start) == 1
        return has_one_start and bool((outcome_counts[~env.terminal] <= 1).all())

    def _find_uncovered_pairs(self) -> np.ndarray:
        """Return the mask of the pairs that the target takes and the behavior does not."""
        return (self.target > 0) & (self.behavior == 0)

    def find_uncovered_action(self) -> str | None:
        """Describe a reachable action of the target that the behavior never takes, if any."""
        if not self.off_policy or not (is_uncovered := self._find_uncovered_pairs()).any():
            return None
        distances = self.cached(
            "distances",
            lambda: reachability.compute_distances_from(self.env, self.target > 0, self.start),
        )
        is_uncovered &= reachability.is_within_horizon(distances, self.horizon)[:, None]
        if not is_uncovered.any():
            return None
        return self.env.describe_state_action(int(np.argmax(is_uncovered)))

    def check_coverage(self) -> None:
        """Raise ValueError if the behavior policy does not cover the target."""
        if action := self.find_uncovered_action():
            raise ValueError(f"the behavior does not cover the target: it never takes {action}")

    def check_termination(self) -> None:
        """Raise ValueError if either policy can reach a state from which it never terminates."""
        if reachability.get_max_depth(self.env) is None and (
            description := self.cached("non-termination", self._describe_non_termination)
        ):
            hint = reachability.make_absorbing_state_hint(self.env)
            raise ValueError(f"{description}; use a horizon or a smaller gamma{hint}")

    def _describe_non_termination(self) -> str | None:
        """Describe a reachable state from which a policy never terminates, if any."""
        policies = {"policy": self.target} | (
            {"behavior": self.behavior} if self.off_policy else {}
        )
        for name, policy in policies.items():
            is_trapped = reachability.find_non_terminating_states(self.env, policy > 0)
            if is_trapped.any():
                is_trapped &= reachability.find_reachable_states(self.env, policy > 0, self.start)
            if is_trapped.any():
                state = self.env.states[int(np.argmax(is_trapped))]
                return f"the {name} can reach state {state!r}, from which it never terminates"
        return None

    def find_undefined_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the v and the q after which the target is uncovered or may not end."""
        needs_termination = self.gamma == 1 and self.horizon is None

        def compute_masks() -> tuple[np.ndarray, np.ndarray]:
            is_invalid = np.asarray(self._find_uncovered_pairs().any(axis=1))
            if needs_termination and reachability.get_max_depth(self.env) is None:
                is_invalid |= reachability.find_non_terminating_states(self.env, self.target > 0)
            states = reachability.find_states_reaching(self.env, self.target > 0, is_invalid)
            return states, reachability.find_pairs_entering(self.env, states)

        return self.cached(("undefined", needs_termination), compute_masks)
