"""Selects the value estimator for an MDP or a simulator, and replicates several together."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from ..backends.episode_source import BufferRequirements
from ..backends.executor import Executor
from ..core import checks
from .base import EnvironmentAdapter, EstimatorArgument, ReplicatedEstimates, ValueEstimator
from .generative_sampler import GenerativeSampler
from .sampling.registry import ESTIMATORS, check_estimator
from .value_estimators import (
    GenerativeEstimator,
    RecordedEstimator,
    StreamingEstimator,
    UserEstimator,
)


class GenerativeAdapter[SamplerType: GenerativeSampler](EnvironmentAdapter[SamplerType]):
    """The adapter of an environment whose sampler is a `GenerativeSampler`."""

    def make_estimator(
        self, sampler: SamplerType, estimator: EstimatorArgument, q: object = None
    ) -> ValueEstimator:
        check_estimator(estimator, q)
        if callable(estimator):
            return UserEstimator(sampler, estimator)
        if estimator in ESTIMATORS:
            return StreamingEstimator(sampler, estimator)
        self.check_supported("simulate")
        return RecordedEstimator(sampler, estimator, q)

    def make_difference_estimator(
        self, sampler_a: SamplerType, sampler_b: SamplerType, estimator: EstimatorArgument
    ) -> ValueEstimator:
        checks.check_default_arguments(
            f"difference on {self.description}, which samples both policies",
            {"estimator": estimator, "behavior": sampler_a.spec.behavior},
        )
        return StreamingEstimator(sampler_a, "weighted", baseline=sampler_b)

    def make_replicated_estimator(
        self, sampler: SamplerType, estimator: EstimatorArgument
    ) -> ValueEstimator:
        """Return a `GenerativeEstimator`, since a subclass's faster kernel has no checkpoints."""
        return GenerativeAdapter.make_estimator(self, sampler, estimator)

    def replicate(
        self,
        sampler: SamplerType,
        estimators: Sequence[ValueEstimator],
        run_count: int,
        checkpoints: np.ndarray,
        seed: int,
        executor: Executor,
    ) -> Iterator[ReplicatedEstimates]:
        """Sample the same episodes once for each class among `estimators`."""
        groups: dict[type[GenerativeEstimator], list[GenerativeEstimator]] = {}
        for estimator in cast(Sequence[GenerativeEstimator], estimators):
            groups.setdefault(type(estimator), []).append(estimator)
        is_streaming = all(estimator_type is StreamingEstimator for estimator_type in groups)
        needs = BufferRequirements(may_abandon=is_streaming, needs_last_states=not is_streaming)
        source = sampler.make_source(sampler.get_limits(), needs)
        runs = sampler.make_runs(source, run_count, checkpoints)
        results: dict[ValueEstimator, ReplicatedEstimates] = {}
        executor.progress_total *= len(groups)
        for estimator_type, group in groups.items():
            results |= zip(
                group, estimator_type.replicate(group, runs, seed, executor), strict=True
            )
        return (results[estimator] for estimator in estimators)
