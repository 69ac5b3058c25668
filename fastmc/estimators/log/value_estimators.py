"""The value estimators of a log. Each is expressed as a weighted mean of independent terms.

An array of `terms` has shape (terms, 2), with the value and the weight of each.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...backends.executor import Executor
from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.reasons import (
    LOW_ESS,
    NON_TERMINATING_TARGET,
    RATIOS_BELOW_ONE,
    TRUNCATED_RETURNS,
    UNMODELED_TRUNCATION,
)
from ...core.results.base import Fields
from ...core.space import Space
from ...core.standard_errors import (
    Diagnostics,
    SampleSummary,
    VarianceBounds,
    compute_error_fields,
    diagnose_weights,
)
from ...kernels.compiler.jit import specialize_kernel
from ...kernels.stats.extremes import accumulate_terms
from ...kernels.stats.moments import summarize
from ..base import ValueEstimator
from ..sampling.registry import ESTIMATORS, get_diagnostic_estimator
from .coverage import find_support_violation
from .importance_weights import WeightedLog
from .intervals import LogEstimate
from .problem import LogProblem
from .sampler import LogSampler
from .terms import compute_doubly_robust, compute_weighted_per_decision
from .truncation_bias import bound_model_bias, bound_start_bias, widen_stderr
lazy from ...backends.supervisor import Supervisor
lazy from ...environments.compiler.user_functions import compile_user_function, get_function_name
lazy from ...kernels.reducers.user_estimators import compute_user_terms
lazy from ...kernels.user_functions import CallbackContext
lazy from .model_based import FittedModel


def check_q(space: Space, q: object) -> np.ndarray | None:
    """Validate the model `q` for "doubly_robust". Return it as (states, actions), or None."""
    if q is None:
        return None
    shape = space.allowed.shape
    if isinstance(rows := space.table_to_dict(q), dict):
        q = [
            [rows.get(state, {}).get(action, 0.0) for action in space.actions]
            for state in space.states
        ]
    array = checks.check_numeric_array("q", q)
    if array.shape not in [(), shape]:
        raise ValueError(f"q must have shape {shape}, not {array.shape}")
    array = np.where(np.isnan(array), 0.0, np.broadcast_to(array, shape)).astype(np.float64)
    checks.check_rewards(
        array.ravel(), lambda pair: f"that q expects of {space.describe_state_action(pair)}"
    )
    return array


class LogStatistics(NamedTuple):
    """An estimate from a log, with the inputs to its standard error."""

    value: float
    get_terms: Callable[[], np.ndarray]
    ess: float
    diagnostics: Diagnostics
    support_violation: str | None = None  # The `reason`, if the target leaves the log.
    truncation_bias: float = 0.0  # See `LogEstimate.tail`.
    unobserved_influence: float = 0.0  # See `VarianceBounds.max_influence`.
    summary: SampleSummary | None = None  # If it is available without the terms.


def _add_unit_weights(values: np.ndarray) -> np.ndarray:
    return np.column_stack([values, np.ones(len(values))])


def _merge_groups(terms: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return one term for each of `groups`, with the same weighted mean as `terms`."""
    if groups is None:
        return terms
    values, weights = terms.T
    totals = np.bincount(groups, np.where(weights > 0, values * weights, 0))
    weights = np.bincount(groups, weights)
    means = np.divide(totals, weights, np.zeros(len(totals)), where=weights > 0)
    return np.column_stack([means, weights])[np.bincount(groups) > 0]


def _summarize_terms(terms: np.ndarray) -> SampleSummary:
    return SampleSummary.from_accumulators(accumulate_terms(*terms.T))


class LogEstimator(ValueEstimator[Fields]):
    """The estimator `name` on a log. It has only one round, so `sample` returns the fields."""

    is_deterministic: Callable[[], bool] = staticmethod(lambda: False)

    def __init__(self, problem: LogProblem, name: str, q: np.ndarray | None = None) -> None:
        self.problem = problem
        self.log = problem.log
        self.name = name
        self.horizon = problem.horizon
        q_digest = None if q is None else compute_fingerprint(q)
        self.parameters = problem.parameters | {"estimator": name, "q": q_digest}
        self.cache_key = tuple(self.parameters.values())

    @abstractmethod
    def compute_statistics(self, executor: Executor) -> LogStatistics:
        """Read the log on the threads of `executor`."""

    def compute_unbiased_terms(self) -> np.ndarray:
        """Return the terms of the corresponding unbiased estimator, for Bernstein's bound."""
        raise ValueError(f"Bernstein's bound does not hold for estimator={self.name!r}")

    def compute_terms(self, unbiased: bool) -> np.ndarray:
        """Return one term for each group or episode, or the `unbiased` estimator's terms."""
        if unbiased and self.log.groups is not None:
            raise ValueError(
                "Bernstein's bound needs independent episodes, and these are in groups"
            )
        if unbiased:
            return self.compute_unbiased_terms()
        return _merge_groups(self.compute_statistics(Executor(1)).get_terms(), self.log.groups)

    def sample(self, episode_count: int, seed: int, executor: Executor) -> Fields:
        with np.errstate(over="ignore", invalid="ignore"):
            statistics = self.compute_statistics(executor)
            summary = statistics.summary
            if summary is None:
                summary = _summarize_terms(_merge_groups(statistics.get_terms(), self.log.groups))
        violation, bias = statistics.support_violation, statistics.truncation_bias
        diagnostics = {violation or "": bool(violation)} | statistics.diagnostics
        truncation_reason = UNMODELED_TRUNCATION if self.name == "model" else TRUNCATED_RETURNS
        diagnostics[truncation_reason] = bias == math.inf
        bounds = VarianceBounds(
            max_influence=statistics.unobserved_influence, is_deterministic=self.is_deterministic
        )
        fields = compute_error_fields(summary, bounds, diagnostics)
        executor.record_progress(episode_count)
        return fields | {
            "value": statistics.value,
            "stderr": widen_stderr(fields["stderr"], bias),
            "ess": statistics.ess,
            "episodes": len(self.log),
            "covered": not (violation or fields["reason"] == RATIOS_BELOW_ONE),
            "tail": bias,
        }

    def report(self, statistics: Fields) -> Fields:
        return statistics

    def make_result(self, fields: Fields) -> LogEstimate:
        return LogEstimate(
            parameters=self.parameters, terms=self.compute_terms, horizon=self.horizon, **fields
        )


def _add_log_checks(statistics: LogStatistics, weighted_log: WeightedLog) -> LogStatistics:
    """Return `statistics` with the support and truncation checks of importance sampling."""
    violation = find_support_violation(weighted_log) if weighted_log.off_policy else None
    return statistics._replace(
        support_violation=violation, truncation_bias=bound_start_bias(weighted_log)
    )


class ImportanceSamplingEstimator(LogEstimator):
    """A built-in estimator that weights episodes by their importance ratios."""

    def __init__(self, problem: LogProblem, name: str, q: object) -> None:
        problem.check_ratios()
        self.q = q = check_q(problem.log.space, q)
        if q is not None and problem.target is None and (q != q[:, :1]).any():
            raise ValueError(
                "q needs a policy to average it; "
                "target_prob has only the logged action's probability"
            )
        super().__init__(problem, name, q)

    def _estimate(self, weighted_log: WeightedLog, name: str) -> tuple[float, np.ndarray]:
        """Return the value and the terms of the estimator `name`."""
        if name == "doubly_robust":
            values = compute_doubly_robust(weighted_log, self.q)
            return float(values.mean()), _add_unit_weights(values)
        if name == "weighted_per_decision" and weighted_log.off_policy:
            value, values = compute_weighted_per_decision(weighted_log)
            return value, _add_unit_weights(values)
        estimator = weighted_log.make_kernel_estimator(name)
        accumulator, columns = weighted_log.reduce(estimator, column_count=3)
        return summarize(accumulator)[0].item(), columns[:, :2]

    def compute_unbiased_terms(self) -> np.ndarray:
        name = self.name.removeprefix("weighted").removeprefix("_") or "ordinary"
        return self._estimate(WeightedLog(self.problem, Executor(1)), name)[1]

    def _estimate_in_one_pass(self, weighted_log: WeightedLog) -> LogStatistics:
        """Estimate without storing the terms, except once per problem for the tail's shape."""

        def get_terms() -> np.ndarray:
            return self._estimate(weighted_log, self.name)[1]

        summary = SampleSummary.from_accumulators(weighted_log.get_start_accumulator(self.name))
        tail = self.problem.get_cached(("tail", self.name), lambda: _summarize_terms(get_terms()))
        summary = summary._replace(
            max_influence=tail.max_influence, tail_shape=tail.tail_shape, tail_size=tail.tail_size
        )
        return LogStatistics(summary.value.item(), get_terms, 0.0, {}, summary=summary)

    def compute_statistics(self, executor: Executor) -> LogStatistics:
        weighted_log = WeightedLog(self.problem, executor)
        if self.name in ESTIMATORS and self.log.groups is None:
            statistics = self._estimate_in_one_pass(weighted_log)
        else:
            value, terms = self._estimate(weighted_log, self.name)
            statistics = LogStatistics(value, lambda: terms, 0.0, {})
        diagnostics = {}
        if weighted_log.off_policy:
            weights = weighted_log.get_start_accumulator(get_diagnostic_estimator(self.name))
            diagnostics = diagnose_weights(weights)
        ess = summarize(weighted_log.get_start_accumulator("weighted"))[2].item()
        return _add_log_checks(statistics._replace(ess=ess, diagnostics=diagnostics), weighted_log)


class UserLogEstimator(LogEstimator):
    """The mean of a user's `function` of each episode, with the checks of `UserEstimator`."""

    def __init__(self, sampler: LogSampler, function: Callable[..., object]) -> None:
        sampler.problem.check_ratios()
        self.sampler = sampler
        self.function = compile_user_function("estimator", function)
        super().__init__(sampler.problem, get_function_name(function))
        self.estimator_key = self.function.code.stable_name
        self.fingerprints = [self.function.code.fingerprint]

    def _apply_function(self, weighted_log: WeightedLog) -> np.ndarray:
        """Return the term of each episode of `weighted_log`."""
        self.sampler.check_user_function(self.function)
        log = self.log
        host = Supervisor(None, self.function.code.may_hang)
        context = CallbackContext(len(log.actions), self.problem.gamma, host.signals)
        index_scratch, terms = np.empty((3, log.longest), np.int64), np.empty((len(log), 2))
        kernel = specialize_kernel(compute_user_terms, self.function)
        host.run(lambda: kernel(context, weighted_log.to_user_log(), index_scratch, terms))
        return terms

    def compute_unbiased_terms(self) -> np.ndarray:
        terms = self._apply_function(WeightedLog(self.problem, Executor(1)))
        if (terms[:, 1] != 1).any():
            raise ValueError("Bernstein's bound needs an estimator whose weights are all 1")
        return terms

    def compute_statistics(self, executor: Executor) -> LogStatistics:
        weighted_log = WeightedLog(self.problem, executor)
        terms = self._apply_function(weighted_log)
        accumulator = accumulate_terms(*terms.T)
        value, _, ess = summarize(accumulator).ravel().tolist()
        diagnostics: Diagnostics = {}
        if weighted_log.off_policy:
            diagnostics[LOW_ESS] = diagnose_weights(accumulator)[LOW_ESS]
        if weighted_log.off_policy and self.function.code.scales_with_ratios:
            name = "ordinary" if (terms[:, 1] == 1).all() else "weighted"
            reference = ImportanceSamplingEstimator(self.problem, name, None)
            if reason := reference.sample(0, 0, executor)["reason"]:
                diagnostics[reason] = True
        summary = SampleSummary.from_accumulators(accumulator) if self.log.groups is None else None
        statistics = LogStatistics(value, lambda: terms, ess, diagnostics, summary=summary)
        return _add_log_checks(statistics, weighted_log)


class ModelBasedEstimator(LogEstimator):
    """``estimator="model"``. It needs no propensities, but it assumes that the state is Markov."""

    def __init__(self, problem: LogProblem) -> None:
        if problem.target is None and problem.log.target_prob is not None:
            raise ValueError(
                "the model needs a policy; target_prob has only the logged action's probability"
            )
        super().__init__(problem, "model")
        self.log = problem.full_log
        self.horizon = problem.horizon or self.log.horizon

    def compute_statistics(self, executor: Executor) -> LogStatistics:
        model = FittedModel(self.problem)
        value, influences, unobserved_influence = model.compute_influences()
        terms = _add_unit_weights(value + len(influences) * influences)
        return LogStatistics(
            value=value,
            get_terms=lambda: terms,
            ess=float(len(self.log)),
            diagnostics={NON_TERMINATING_TARGET: math.isnan(value)},
            truncation_bias=bound_model_bias(self.problem),
            support_violation=model.find_support_violation(),
            unobserved_influence=unobserved_influence,
        )


class LogDifferenceEstimator(LogEstimator):
    """`estimator_a` minus `estimator_b`. A term's influence is the difference of its two."""

    def __init__(self, estimator_a: LogEstimator, estimator_b: LogEstimator) -> None:
        super().__init__(estimator_a.problem, estimator_a.name)
        self.operands = estimator_a, estimator_b
        self.log = estimator_a.log
        self.horizon = estimator_a.horizon
        self.fingerprints = estimator_a.fingerprints
        self.estimator_key = estimator_a.estimator_key
        self.parameters["other"] = estimator_b.parameters["policy"]
        self.cache_key = tuple(self.parameters.values())
        self._has_equal_policies = self.parameters["other"] == self.parameters["policy"]
        self.is_deterministic = lambda: self._has_equal_policies

    def __reduce__(self) -> tuple[object, ...]:
        return LogDifferenceEstimator, self.operands

    def compute_unbiased_terms(self) -> np.ndarray:
        values_a, values_b = (operand.compute_unbiased_terms()[:, 0] for operand in self.operands)
        return _add_unit_weights(values_a - values_b)

    def compute_statistics(self, executor: Executor) -> LogStatistics:
        first, second = (operand.compute_statistics(executor) for operand in self.operands)
        influences = []
        for statistics in first, second:
            values, weights = statistics.get_terms().T
            deviations = values - statistics.value
            influences.append(np.where(weights > 0, deviations * weights / weights.mean(), 0))
        value = first.value - second.value
        terms = _add_unit_weights(value + (influences[0] - influences[1]))
        if self._has_equal_policies:
            return LogStatistics(value, lambda: terms, first.ess, {})
        diagnostics = {
            reason: first.diagnostics.get(reason, False) | second.diagnostics.get(reason, False)
            for reason in first.diagnostics | second.diagnostics
        }
        return LogStatistics(
            value=value,
            get_terms=lambda: terms,
            ess=min(first.ess, second.ess),
            diagnostics=diagnostics,
            support_violation=first.support_violation or second.support_violation,
            truncation_bias=first.truncation_bias + second.truncation_bias,
            unobserved_influence=max(first.unobserved_influence, second.unobserved_influence),
        )
