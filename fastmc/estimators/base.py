"""The interfaces through which the API estimates a policy's value in any environment.

An evaluation has five steps, and each object depends only on those before it::

    sampler = adapter.make_sampler(spec)                      # Validate.
    estimator = adapter.make_estimator(sampler, "weighted")
    statistics = estimator.sample(episode_count, seed, executor)  # Run the kernels, and reduce.
    fields = estimator.report(statistics)                     # Compute the standard error.
    estimate = estimator.make_result(fields)
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.executor import Executor
from ..core import checks
from ..core.results.base import Fields
from ..core.results.estimate import Estimate
from ..core.standard_errors import (
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_error_fields,
    diagnose_weights,
)
from ..kernels.stats.extremes import merge_into
from ..kernels.stats.moments import VISITS, summarize
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.fingerprints import Fingerprint

type EstimatorArgument = str | Callable[..., object]
"""The `estimator` keyword: the name of a built-in estimator, or a user's function."""

FIRST_ROUND_EPISODES = 256
"""The size of the first round of a call that samples until it reaches a target standard error."""
MODEL_FREE_FIRST_ROUND_EPISODES = 100_000
"""The same without a model. An event of probability 1e-4 is then expected ten times."""
MIN_BLOCKS = 4
"""The minimum block count without a model, which gives a lane to each bucket of extremes."""


class EvaluationSpec(NamedTuple):
    """The user's arguments that define a value, before an adapter validates them."""

    policy: Any
    behavior: Any = None
    start: Any = None
    gamma: float = 1.0
    horizon: int | None = None
    action: Any = None
    by_state: bool = False  # Whether to estimate every state's value, and not only the start's.
    paired: bool = False  # Whether specs with the same seed must use common random numbers.


def derive_round_seed(seed: int, round_index: int) -> int:
    """Return the seed of round `round_index`. No valid `seed` equals that of a later round."""
    return seed + (round_index << 129)


class SufficientStatistics(NamedTuple):
    """The accumulators (means, fields) of one or more weighted means. `+` merges two samples.

    Attributes:
        terms: those of the estimator's terms.
        weights: off-policy without a model, those whose importance weights are diagnosed.
        ess_terms: those that give the effective sample size, if `terms` do not.
        measures: one for each measure, if the reward has measures.
        batches: one for each measure in each of some independent parts of the sample.
    """

    terms: np.ndarray
    weights: np.ndarray | None = None
    ess_terms: np.ndarray | None = None
    measures: np.ndarray | None = None
    batches: np.ndarray | None = None

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:  # type: ignore[override]
        totals = [None if accumulators is None else accumulators.copy() for accumulators in self]
        for total, addend in zip(totals, other, strict=True):
            if total is not None and addend is not None:
                merge_into(total, addend[None])
        return SufficientStatistics._make(totals)

    def compute_diagnostics(self) -> Diagnostics:
        """Return the importance-weight diagnostics that make `stderr` infinite."""
        return {} if self.weights is None else diagnose_weights(self.weights)

    def compute_ess(self) -> np.ndarray:
        """Return the effective sample size of each mean."""
        return np.asarray(summarize(self.terms if self.ess_terms is None else self.ess_terms)[2])

    def to_fields(
        self, summary: SampleSummary, bounds: VarianceBounds, diagnostics: Diagnostics | None = None
    ) -> Fields:
        """Return the fields of an `Estimate` for a single mean, whose terms have `summary`."""
        diagnostics = (diagnostics or {}) | self.compute_diagnostics()
        return {
            "value": summary.value.item(),
            "ess": self.compute_ess().item(),
            "episodes": int(self.terms[0, VISITS]),
            **compute_error_fields(summary, bounds, diagnostics),
        }


class BatchMeans(NamedTuple):
    """A sample in LANES independent batches. Paired estimators share each batch's draws."""

    totals: np.ndarray  # The weighted sum of each batch's terms.
    weights: np.ndarray
    episode_count: int
    min_term: float  # Or a bound on it.
    max_term: float
    step_count: int = 0  # 0 if the environment does not count steps.


class StepBudgets(NamedTuple):
    """Sample sizes of `best` in steps, for an environment whose rare outcomes no model bounds."""

    first_round: int  # For each candidate.
    incumbent: int  # The selected candidate needs this many, or `first_round_episodes` if fewer.
    tie: int  # The minimum, over all candidates, before a tie is reported.


class ReplicatedEstimates(NamedTuple):
    """One estimator's values and standard errors, each of shape (runs, checkpoints)."""

    values: np.ndarray
    stderr: np.ndarray
    reason: str | None = None  # Set only if it makes every standard error infinite.


class Sampler(ABC):
    """An environment's episodes under one validated `EvaluationSpec`."""

    gamma: float = 1.0
    horizon: int | None = None
    first_round_episodes = MODEL_FREE_FIRST_ROUND_EPISODES
    parameters: dict[str, Any]  # As results record them.

    @abstractmethod
    def get_cache_key(self, function_name: str) -> tuple[object, ...]:
        """Return the parts of the spec that determine the result of `function_name`."""

    @abstractmethod
    def sample_histograms(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        """Return the histograms of the returns and of the lengths of `episode_count` episodes."""

    def check_episode_count(self, episodes: object, stderr: object = None) -> int:
        """Validate and return `episodes`, which is an optional cap if `stderr` is given."""
        if episodes is None and stderr is None:
            raise TypeError(
                "pass episodes=, the number to sample, or stderr=, the target standard error"
            )
        return checks.check_integer(
            "episodes", checks.MAX_EPISODES if episodes is None else episodes
        )

    def count_truncations(self, executor: Executor) -> int:
        """Return the number of truncated episodes in the call that `executor` has run."""
        return executor.truncation_count

    def get_checkpoint_size(self, estimator_count: int) -> int:
        """Return the floats that `replicate` holds per run and checkpoint, with working copies."""
        return 2 * estimator_count + 3

    def compute_exact_value(self) -> float:
        """Return the policy's exact value, or NaN if no model gives it."""
        return math.nan

    def get_exact_arguments(self) -> dict[str, Any] | None:
        """Return the arguments of `exact.diagnose` for this spec, or None without a model."""
        return None

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        """Return the fingerprints of the user's code. If `traced`, they cover a trial rollout."""
        return []

    def is_deterministic(self) -> bool:
        """Return whether the episodes are known to depend on no random draw."""
        return False

    def simulate(self, episode_count: int, seed: int, executor: Executor) -> Episodes:
        """Return a log of `episode_count` episodes, if the adapter supports "simulate"."""
        raise NotImplementedError


class ValueEstimator[Statistics = Any](ABC):
    """Estimates one value. The `Statistics` of two samples merge with `+`."""

    cache_key: tuple[object, ...]  # What determines the value, other than the environment.
    estimator_key: tuple[
        object, ...
    ] = ()  # What identifies the estimator, if `cache_key` omits it.
    parameters: dict[str, Any]  # As its result records them.
    fingerprints: Sequence[Fingerprint] = ()  # Of a user's estimator.
    first_round_episodes = FIRST_ROUND_EPISODES
    step_budgets: StepBudgets | None = None
    result_bytes = 0

    @abstractmethod
    def sample(self, episode_count: int, seed: int, executor: Executor) -> Statistics:
        """Sample `episode_count` episodes, and reduce them to statistics."""

    @abstractmethod
    def report(self, statistics: Statistics) -> Fields:
        """Return the fields of `statistics`, including "episodes", "stderr" and "reason"."""

    def sample_batches(self, episode_count: int, seed: int, executor: Executor) -> BatchMeans:
        """Sample about `episode_count` episodes, for a paired comparison with other estimators."""
        raise ValueError(
            "best requires a built-in streaming estimator, such as 'weighted'; "
            f"got estimator={self.parameters.get('estimator')!r}"
        )

    def bound_unobserved_deviation(self, episode_count: int) -> float:
        """Return the largest deviation from the mean that `episode_count` episodes may omit.

        It is 0 unless a model gives it.
        """
        return 0.0

    def get_episode_cost(self) -> float:
        """Return the cost of one episode, in units of one tabular MDP step."""
        return 1.0

    def make_result(self, fields: Fields) -> Estimate:
        """Return the `Estimate` that has `fields`."""
        return Estimate.of(self.parameters, fields)


class EnvironmentAdapter[SamplerType: Sampler = Any](ABC):
    """Makes the samplers and value estimators of one environment type."""

    description: str  # How error messages name the type.
    unsupported: Mapping[str, str] = frozendict()  # A hint for each API function that it rejects.
    is_generative = True  # Whether it can sample new episodes.

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def digest(self) -> str:
        """A hash of the environment that is the same in every process and version of Python."""
        return str(self.env.digest)

    @abstractmethod
    def make_sampler(self, spec: EvaluationSpec) -> SamplerType:
        """Validate `spec`, and return its sampler."""

    @abstractmethod
    def make_estimator(
        self, sampler: SamplerType, estimator: EstimatorArgument, q: object = None
    ) -> ValueEstimator:
        """Return the estimator of the policy's value. `q` is the model for "doubly_robust"."""

    @abstractmethod
    def make_difference_estimator(
        self, sampler_a: SamplerType, sampler_b: SamplerType, estimator: EstimatorArgument
    ) -> ValueEstimator:
        """Return the estimator of the value under `sampler_a` minus that under `sampler_b`."""

    def make_replicated_estimator(
        self, sampler: SamplerType, estimator: EstimatorArgument
    ) -> ValueEstimator:
        """Return a value estimator that `replicate` accepts."""
        return self.make_estimator(sampler, estimator)

    def replicate(
        self,
        sampler: SamplerType,
        estimators: Sequence[ValueEstimator],
        run_count: int,
        checkpoints: np.ndarray,
        seed: int,
        executor: Executor,
    ) -> Iterator[ReplicatedEstimates]:
        """Yield each estimator's `run_count` independent runs, read at `checkpoints` episodes."""
        increments = np.diff(checkpoints, prepend=0).tolist()
        for estimator in estimators:
            estimates = np.empty((2, run_count, len(checkpoints)))
            for run in range(run_count):
                statistics = None
                for checkpoint, episode_count in enumerate(increments):
                    round_seed = derive_round_seed(seed, run * len(checkpoints) + checkpoint)
                    addend = estimator.sample(episode_count, round_seed, executor)
                    statistics = addend if statistics is None else statistics + addend
                    fields = estimator.report(statistics)
                    estimates[:, run, checkpoint] = fields["value"], fields["stderr"]
            yield ReplicatedEstimates(*estimates)

    def resolve_seed(self, seed: int | None) -> int:
        """Validate and return `seed`, or return a fresh one if it is None."""
        return checks.resolve_seed(seed)

    def check_executor(self, executor: Executor) -> None:
        """Raise if `executor` has a Dask client or a GPU that the environment cannot use."""
        return None

    def resolve_policy(self, policy: object, name: str) -> object:
        """Return argument `name`'s `policy` in a form that a sweep's configurations can share."""
        return policy

    def check_supported(self, function_name: str) -> None:
        """Raise if the API function `function_name` does not accept the environment."""
        if function_name in self.unsupported:
            hint = self.unsupported[function_name]
            raise TypeError(f"{function_name} does not take {self.description}; {hint}")
