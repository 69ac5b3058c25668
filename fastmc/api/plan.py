"""`Plan`: a call of a public function that has been validated and has not yet sampled anything."""

from abc import ABC, abstractmethod

from ..backends.executor import Executor
from ..core.hashing import compute_fingerprint
from ..core.results.base import Fields
from ..core.results.estimate import Estimate
from ..core.version import STREAM_VERSION, __version__
from ..estimators.base import Sampler, ValueEstimator
from ..estimators.stopping_rule import make_cache_key, make_stopping_rule, run_estimator
from .adapters import get_adapter
from .argument_types import Environment
lazy from ..environments.simulator.fingerprints import Fingerprint


class Plan[ResultType](ABC):
    """A validated call. Its arguments are the public function's, except the seed and `Executor`'s.

    A sweep plans all its configurations before it runs any, so a plan holds no alias tables.

    Attributes:
        function_name: the public function, which store keys include.
        episode_count: the number of episodes to sample, or an upper bound on it.
        cache_key: what determines the result, other than the environment, seed and user code.
        result_bytes: the size of the result's arrays.
    """

    function_name: str
    supports_gpu = False
    episode_count: int
    cache_key: tuple[object, ...]
    result_bytes = 0

    def __init__(self, env: Environment) -> None:
        self.adapter = get_adapter(env)
        self.adapter.check_supported(self.function_name)

    @abstractmethod
    def sample(self, seed: int, executor: Executor) -> Fields:
        """Sample the episodes, and reduce them to the result's fields."""

    @abstractmethod
    def make_result(self, fields: Fields) -> ResultType:
        """Return the result for the `fields` that `run` returned."""

    @abstractmethod
    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        """Return the fingerprints of user code. See `Sampler.get_fingerprints`."""

    def compute_key(self) -> str:
        """Return a digest of all but the seed and user code, equal in every version of Python."""
        return compute_fingerprint(
            STREAM_VERSION, self.adapter.digest, self.function_name, *self.cache_key
        )

    def check_executor(self, executor: Executor) -> None:
        """Raise an error if `executor` has a Dask client or a GPU that this call cannot use."""
        if executor.device != "cpu" and not self.supports_gpu:
            raise ValueError(f"{self.function_name} cannot run on a GPU; omit device=")
        self.adapter.check_executor(executor)

    def run(self, seed: int, executor: Executor) -> Fields:
        """Return the fields of `sample`, with the seed and the package version."""
        return self.sample(seed, executor) | {"seed": seed, "version": __version__}

    def execute(self, seed: int | None, executor: Executor) -> ResultType:
        """Validate `executor`, run the plan, and return its result."""
        self.check_executor(executor)
        with executor:
            executor.progress_total = self.episode_count
            return self.make_result(self.run(self.adapter.resolve_seed(seed), executor))


class EstimatePlan(Plan[Estimate]):
    """A call that runs one estimator until a stopping rule is met."""

    supports_gpu = True

    def set_estimator(
        self, samplers: list[Sampler], estimator: ValueEstimator, episodes: object, stderr: object
    ) -> None:
        """Set the `estimator` of `samplers`, and validate `episodes` and `stderr` as its rule."""
        self.samplers = samplers
        self.estimator = estimator
        self.stopping_rule = make_stopping_rule(samplers[0], episodes, stderr)
        self.episode_count = self.stopping_rule.max_episodes
        self.cache_key = make_cache_key(estimator, self.stopping_rule)
        self.result_bytes = estimator.result_bytes

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return [
            *self.estimator.fingerprints,
            *(item for sampler in self.samplers for item in sampler.get_fingerprints(traced)),
        ]

    def sample(self, seed: int, executor: Executor) -> Fields:
        fields = run_estimator(self.estimator, self.stopping_rule, seed, executor)
        return fields | {"truncated": self.samplers[0].count_truncations(executor)}

    def make_result(self, fields: Fields) -> Estimate:
        return self.estimator.make_result(fields)
