"""The adapter of logged `Episodes`."""

from ...backends.executor import Executor
from ...core import checks
from ...environments.logs.episodes import Episodes
from ..base import EnvironmentAdapter, EstimatorArgument, EvaluationSpec
from ..sampling.registry import check_estimator
from .sampler import LogSampler
from .value_estimators import (
    ImportanceSamplingEstimator,
    LogDifferenceEstimator,
    LogEstimator,
    ModelBasedEstimator,
    UserLogEstimator,
)


class LogAdapter(EnvironmentAdapter[LogSampler]):
    """Makes the samplers and value estimators of a log, which cannot sample new episodes."""

    description = "a log"
    is_generative = False
    env: Episodes
    unsupported = frozendict(
        {
            "replicate": "it is one sample. Use its estimate's interval(method='bootstrap'), or "
            "replicate on MDP.from_episodes(log)",
            "best": "it cannot sample more episodes. Use sweep, or difference for two policies",
            "simulate": "simulate on MDP.from_episodes(log)",
        }
    )

    def make_sampler(self, spec: EvaluationSpec) -> LogSampler:
        return LogSampler(self.env, spec)

    def make_estimator(
        self, sampler: LogSampler, estimator: EstimatorArgument, q: object = None
    ) -> LogEstimator:
        check_estimator(estimator, q)
        if q is not None:
            sampler.set_problem(q)
        if callable(estimator):
            return UserLogEstimator(sampler, estimator)
        if estimator == "model":
            return ModelBasedEstimator(sampler.problem)
        return ImportanceSamplingEstimator(sampler.problem, estimator, q)

    def make_difference_estimator(
        self, sampler_a: LogSampler, sampler_b: LogSampler, estimator: EstimatorArgument
    ) -> LogEstimator:
        return LogDifferenceEstimator(
            self.make_estimator(sampler_a, estimator), self.make_estimator(sampler_b, estimator)
        )

    def resolve_seed(self, seed: int | None) -> int:
        """Return `seed`, or 0. A log's estimates draw nothing, so only the bootstrap uses it."""
        return checks.resolve_seed(seed or 0)

    def check_executor(self, executor: Executor) -> None:
        executor.require_local_cpu("a log, which samples nothing")
