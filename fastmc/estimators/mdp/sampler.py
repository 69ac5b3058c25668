"""Samples an MDP under a policy. Its model gives the exact variance that checks the sample's."""

from functools import partial
from typing import Any

import numpy as np

from ...backends.episode_source import BufferRequirements, EpisodeSource, get_paired_length
from ...backends.executor import Executor
from ...core.mdp import MDP
from ...core.standard_errors import (
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_standard_errors,
)
from ...kernels.sources.paired_tabular import PairedTabularConfig, PairedTabularSource
from ...kernels.stats.moments import FIELD_COUNT
from ...kernels.step_buffer import StepLimits
from ...solvers.problem import PredictionProblem
from ...solvers.variance import Variances, compute_variances
from ..base import FIRST_ROUND_EPISODES, EvaluationSpec, SufficientStatistics
from ..generative_sampler import GenerativeSampler
from ..sampling.accumulators import AcyclicBounds, join_v_and_q
from ..sampling.registry import make_kernel_estimator
from . import alias_tables, exact_variance


class MDPSampler(GenerativeSampler):
    """Samples `env` from alias tables. `problem` holds the validated `spec`."""

    has_model = True
    first_round_episodes = FIRST_ROUND_EPISODES

    def __init__(self, env: MDP, spec: EvaluationSpec) -> None:
        self.spec = spec
        self.problem = problem = PredictionProblem(
            env, spec.policy, spec.behavior, spec.start, spec.gamma, spec.horizon, spec.action
        )
        problem.check_coverage()
        self.env = env
        self.space = problem.env
        self.key = problem.key
        self.gamma = problem.gamma
        self.horizon = problem.horizon
        self.target = problem.target
        self.behavior = problem.behavior
        self.off_policy = problem.off_policy
        self.parameters = problem.parameters

    def make_source(self, limits: StepLimits, needs: BufferRequirements) -> EpisodeSource:
        table, mean_length = alias_tables.get_table(self.problem, limits, needs)
        if self.spec.paired:
            mean_length = get_paired_length(limits)
        return alias_tables.make_source(table, limits, mean_length)

    def make_paired_source(
        self, other: MDPSampler, limits: StepLimits, needs: BufferRequirements
    ) -> EpisodeSource:
        build = partial(alias_tables.make_paired_tables, self.problem, other.problem)
        table_a, table_b = self.problem.cached(("paired", other.key), build)

        def make_job(key: np.ndarray, run: int) -> tuple[PairedTabularConfig, None]:
            return PairedTabularConfig(key, run, table_a, table_b, limits), None

        mean_length = max(
            side.make_source(limits, BufferRequirements()).mean_length for side in (self, other)
        )
        make_source = partial(PairedTabularSource, off_policy=False)
        return EpisodeSource(make_source, make_job, mean_length, step_cost=2)

    def compute_ratios(self) -> np.ndarray:
        return self.problem.compute_importance_ratios()

    def get_acyclic_bounds(self) -> AcyclicBounds | None:
        return alias_tables.get_acyclic_bounds(self.problem.env, self.problem.get_max_depth())

    def check_termination(self) -> None:
        self.problem.check_termination()

    def get_trial_key(self) -> tuple[object, ...]:
        return self.env.digest, self.off_policy

    def get_accumulator_width(self, episode_count: int) -> int:
        return FIELD_COUNT

    def find_undefined(self) -> np.ndarray:
        return join_v_and_q(*self.problem.find_undefined_values())

    def is_deterministic(self) -> bool:
        return self.problem.is_deterministic()

    def _compute_variances(self, name: str) -> Variances:
        estimator = make_kernel_estimator(name, self.gamma, self.off_policy)
        return compute_variances(self.problem, estimator, approximate=True)

    def get_variance_bounds(self, name: str, summary: SampleSummary) -> VarianceBounds:
        estimator = make_kernel_estimator(name, self.gamma, self.off_policy)
        return exact_variance.compute_start_variance(self.problem, estimator, summary)

    def bound_unobserved_deviation(self, name: str, episode_count: int) -> float:
        variances = self._compute_variances(name)
        # A TD error that is too rare to be sampled is still bounded by the total variance.
        deviation = min(variances.max_td_error, (variances.start * episode_count) ** 0.5)
        return float(np.float32(deviation))

    def get_difference_bounds(self, other: MDPSampler, summary: SampleSummary) -> VarianceBounds:
        return exact_variance.compute_difference_variance(
            self.problem, other.problem, self.get_limits().horizon, summary
        )

    def compute_visit_stderr(
        self,
        name: str,
        every_visit: bool,
        statistics: SufficientStatistics | None,
        summary: SampleSummary,
        executor: Executor | None,
    ) -> tuple[np.ndarray, Diagnostics]:
        variances = self._compute_variances(name)
        variance = join_v_and_q(variances.v, variances.q)
        if every_visit and self.problem.get_max_depth() is None:
            variance = exact_variance.compute_visit_variance(variances, variance, summary)
        return compute_standard_errors(summary, VarianceBounds(variance, self.off_policy))

    def compute_exact_value(self) -> float:
        return self.problem.compute_exact_value()

    def get_exact_arguments(self) -> dict[str, Any]:
        problem = self.problem
        return {
            "env": problem.env,
            "behavior": problem.behavior,
            "start": problem.start,
            "gamma": problem.gamma,
            "policy": problem.target,
            "horizon": problem.horizon,
        }
