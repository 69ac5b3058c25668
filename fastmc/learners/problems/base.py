"""The interface through which learners sample an MDP or a simulator, and query its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...backends.episode_source import EpisodeSource
from ...core.space import Space
from ...core.standard_errors import SampleSummary, VarianceBounds
from ...estimators.sampling.accumulators import AcyclicBounds
from ...estimators.step_limits import ReturnWindow, get_learning_window
from ...kernels.random.alias import make_alias_sampler
from ...kernels.sources.sequential import ExplorationPolicy, StepCallback
from ...kernels.sources.start_states import StartPlan
from ...kernels.stats.updates import Discount, UpdateRule
from ...kernels.step_buffer import SequentialSampler, StepLimits
lazy from ...backends.supervisor import Supervisor
lazy from ...environments.simulator.fingerprints import Fingerprint
lazy from ...environments.simulator.python_rollout import PythonRollout
lazy from ...kernels.sources.sequential_mdp import TabularEnvironment
lazy from ...kernels.sources.sequential_simulator import SimulatorEnvironment


class Exploration(NamedTuple):
    """How a method explores: with probability epsilon, it draws an action from `probabilities`."""

    exploring_starts: bool
    off_policy: bool
    probabilities: np.ndarray  # (states, actions)

    def make_kernel_policy(self) -> ExplorationPolicy:
        """Return `probabilities` with their alias sampler, for a sequential kernel."""
        probabilities = self.probabilities.flatten()
        action_count = self.probabilities.shape[1]
        offsets = np.arange(0, len(probabilities) + 1, action_count, dtype=np.int64)
        return ExplorationPolicy(make_alias_sampler(offsets, probabilities), probabilities)

    def make_behavior(
        self, greedy_pairs: np.ndarray, epsilon: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the behavior's probability (pairs,) of each pair, and its importance ratio.

        The target policy takes `greedy_pairs` (states,). On-policy, the ratios are empty.
        """
        behavior = epsilon * self.probabilities.ravel()
        behavior[greedy_pairs] += 1 - epsilon
        ratios = np.zeros(len(behavior) * self.off_policy)
        if self.off_policy:
            ratios[greedy_pairs] = 1 / np.maximum(behavior[greedy_pairs], 1e-300)
        return behavior, ratios


class Stage(NamedTuple):
    """The episodes `first` to `stop` of a run, which share their sampling parameters."""

    first: int
    stop: int
    start_weights: np.ndarray  # (states, actions), for exploring starts.
    epsilon: float
    limits: StepLimits
    discount: Discount
    return_length: float  # The mean steps in a return of the previous stage, or 0.


type StageSourceFactory = Callable[[Stage, np.ndarray], EpisodeSource]
"""Returns a stage's episode source, given each state's greedy pair."""


class SequentialSource(NamedTuple):
    """What a kernel needs to sample one episode at a time."""

    sampler: SequentialSampler
    environment: TabularEnvironment | SimulatorEnvironment
    supervisor: Supervisor | None = None  # Of a simulator's compiled functions.
    warm_up: int = 0  # See `ControlProblem.get_warm_up`.


class ControlProblem(ABC):
    """An environment with a start distribution, a discount and a horizon.

    Attributes:
        start: the probability of each first state, or zeros if only `reset` defines them.
        reachable: the mask of the states that are not known to be unreachable.
        cache_key: what else determines a result, other than the environment and `start`.
        is_short_acyclic: whether episodes take only a few steps, and visit no state twice.
        has_model: whether the transition probabilities are known.
        can_start_anywhere: whether an episode can start at any state-action pair.
        can_resume: whether one can start at a visited state, saved in `snapshot_words` words.
        is_partially_observed: whether an observation may omit part of the state.
        is_compiled: whether steps run in a kernel, and not in Python.
    """

    space: Space
    gamma: float
    horizon: int | None
    start: np.ndarray
    reachable: np.ndarray
    provenance: Mapping[str, object]
    cache_key: tuple[object, ...] = ()
    is_short_acyclic = False
    has_model = False
    can_start_anywhere = False
    can_resume = True
    snapshot_words = 0
    is_partially_observed = False
    is_compiled = True

    @property
    def window(self) -> int:
        """The number of steps of an episode that matter for ranking policies."""
        return get_learning_window(self.gamma, self.horizon)

    @abstractmethod
    def can_terminate(self) -> bool:
        """Return whether a policy that tries every action terminates, as far as is known."""

    @abstractmethod
    def make_return_window(self, exploration: Exploration) -> ReturnWindow:
        """Return the initial truncation of Monte Carlo control under `exploration`."""

    @abstractmethod
    def make_source_factory(self, exploration: Exploration) -> StageSourceFactory:
        """Return a factory that builds each stage's source under `exploration`, for one run."""

    @abstractmethod
    def make_sequential_source(
        self,
        exploration: Exploration,
        start_weights: np.ndarray,
        limits: StepLimits,
        key: np.ndarray,
        callback: StepCallback | None = None,
    ) -> SequentialSource | PythonRollout:
        """Return a source for a policy that changes between episodes, on the stream `key`.

        `start_weights` (states, actions) is for exploring starts. With a `callback`, the greedy
        action is recomputed at each step. The result is a rollout unless `is_compiled`.
        """

    @abstractmethod
    def make_transition_source(
        self, policy: np.ndarray, limits: StepLimits, mean_length: float, start_plan: StartPlan
    ) -> EpisodeSource:
        """Return a source of `policy`'s episodes that records the next state of every step."""

    @abstractmethod
    def get_variance_bounds(
        self,
        policy: np.ndarray,
        behavior: np.ndarray | None,
        rule: UpdateRule,
        summary: SampleSummary,
    ) -> VarianceBounds:
        """Return bounds for `summary`, the q of `policy` that `rule` estimated under `behavior`."""

    def compute_target_variances(self, v: np.ndarray, is_visited: np.ndarray) -> np.ndarray | None:
        """Return the variances (states, actions) of r + gamma `v`(s'), if the model is known.

        `v` holds only in the states that `is_visited` marks.
        """
        return None

    def get_warm_up(self, exploration: Exploration, stage: Stage) -> int:
        """Return the exclusive upper bound of the unrecorded steps before an episode of `stage`."""
        return 0

    def get_acyclic_bounds(self) -> AcyclicBounds | None:
        """Return the maximum episode length and return range if `is_short_acyclic`, or None."""
        return None

    def bound_future_gains(self, policy: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Bound the discounted total of `gains` (states,) after each pair, under `policy`."""
        bound = gains.max() * self.gamma / (1 - self.gamma) if self.gamma < 1 else np.inf
        return np.full(policy.shape, bound)

    def bound_next_values(self, values: np.ndarray) -> np.ndarray:
        """Bound each pair's discounted expectation of `values` (states,) at the next state."""
        return np.full(self.space.allowed.shape, self.gamma * values.max())

    def bound_value_gain(self, q: np.ndarray) -> float:
        """Return the most by which any state's value may exceed the estimates `q`."""
        return float(np.ptp(q[self.space.allowed]))

    def is_non_terminating(self, greedy: np.ndarray) -> bool:
        """Return whether the actions `greedy` are known to leave the start's value undefined."""
        return False

    def compute_truncation_risk(
        self, policy: np.ndarray, window: int, truncated_fraction: float
    ) -> tuple[np.ndarray, float]:
        """Return the probability that each pair's return outlasts `window`, and its minimum loss.

        `truncated_fraction` of the sampled episodes of `policy` did.
        """
        return np.full(policy.shape, truncated_fraction), 0.0

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        """Return the fingerprints of the environment's code. See `Sampler.get_fingerprints`."""
        return []

    def find_start_pairs(self) -> np.ndarray:
        """Return the mask (states, actions) of the pairs that exploring starts may draw."""
        start_pairs = self.space.allowed & (self.reachable & ~self.space.terminal)[:, None]
        return start_pairs if start_pairs.any() else self.space.allowed
