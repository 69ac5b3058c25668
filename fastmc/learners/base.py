"""The interface that every method of `control` implements."""

from abc import ABC, abstractmethod
from typing import Any

from ..backends.executor import Executor
from ..core.results.base import Fields
lazy from ..environments.simulator.fingerprints import Fingerprint


class Learner[SolutionType = Any](ABC):
    """An algorithm that learns a policy, with its validated arguments.

    Attributes:
        episode_count: the size of the budget.
        cache_key: the values that determine the result, other than the environment and the seed.
        result_bytes: the approximate size of one result.
    """

    episode_count: int
    cache_key: tuple[object, ...]
    result_bytes = 0

    @abstractmethod
    def sample(self, seed: int, executor: Executor) -> Fields:
        """Run the algorithm from `seed` on `executor`, and return the fields of its solution."""

    @abstractmethod
    def make_result(self, fields: Fields) -> SolutionType:
        """Return the solution for `fields`: those of `sample`, with the seed and the version."""

    def check_executor(self, executor: Executor) -> None:
        """Raise if `executor` has a Dask client that the algorithm cannot use."""
        return None

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        """Return the fingerprints of the user code that it runs. See `Sampler.get_fingerprints`."""
        return []
