"""The cache key, value estimate and `Solution` that all Monte Carlo control methods share."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ...backends.executor import Executor
from ...core.hashing import compute_fingerprint
from ...core.reasons import NON_TERMINATING_GREEDY_POLICY
from ...core.results.base import Fields
from ...core.results.estimate import Estimate
from ...core.results.values import Curve, Solution
from ...kernels.stats import moments
from ..base import Learner
from ..policy_evaluation import ESTIMATE_FRACTION, PolicyEvaluator, pop_estimate
from .options import ControlOptions
from .report import make_target_policy
lazy from ...environments.simulator.fingerprints import Fingerprint

_REVISION = 2  # Of the algorithm for long episodes. It is part of a stored result's key.
_CURVE_FIELDS = "episodes", "greedy", "steps", "returns"
_MIN_ESTIMATE_STEPS = 100_000  # For an MDP's estimate, which is not charged to the budget.


def _estimate_on_demand(
    evaluator: PolicyEvaluator,
    parameters: Mapping[str, object],
    policy: np.ndarray,
    step_count: int,
    seed: int,
) -> Estimate:
    """Return the value of an MDP's `policy`, when `Solution.estimate` is first read."""
    evaluator.executor = Executor()
    fields = evaluator.estimate_value(policy, max(step_count, _MIN_ESTIMATE_STEPS), seed)
    estimate = pop_estimate(parameters, fields | {"seed": seed})
    assert estimate is not None
    return estimate


class MonteCarloLearner(Learner[Solution]):
    """Learns q from sampled returns, with a policy that is greedy for q."""

    def __init__(self, options: ControlOptions) -> None:
        problem, space = options.problem, options.space
        self.options = options
        self.episode_count = options.episode_count
        self.cache_key = (
            compute_fingerprint(problem.start),
            self.episode_count,
            *options.settings.values(),
            *(() if problem.is_short_acyclic else (_REVISION, options.adapter.digest)),
            *options.updates.cache_key,
            *problem.cache_key,
            *("steps",) * options.budget.counts_steps,
        )
        self.result_bytes = options.updates.curve_bytes
        self.result_bytes += 128 * space.allowed.size + 100 * len(space.states)

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        options = self.options
        return [
            *options.problem.get_fingerprints(traced),
            *options.updates.fingerprints,
            *options.epsilons.fingerprints,
        ]

    def check_executor(self, executor: Executor) -> None:
        self.options.updates.check_executor(executor)

    def get_learning_steps(self) -> float:
        """Return the step budget less the estimate's part, or infinity for a budget of episodes."""
        budget = self.options.budget
        reserved_fraction = ESTIMATE_FRACTION * (not self.options.problem.is_compiled)
        return budget.size * (1 - reserved_fraction) if budget.counts_steps else math.inf

    def add_estimate(
        self, fields: Fields, greedy: np.ndarray, seed: int, executor: Executor
    ) -> Fields:
        """Return `fields` with an estimate of the policy's value. An MDP's is made on demand."""
        options = self.options
        if options.problem.has_model:
            return fields
        evaluator = self._make_evaluator(fields, executor.copy_without_progress())
        policy = make_target_policy(options, greedy, fields["episodes"])
        estimate = evaluator.estimate_value(policy, fields["steps"], seed, options.budget)
        if evaluator.is_unbounded and (policy.max(axis=1) < 1).any():
            # Exploration leaves any loop, so termination is tested on the greedy policy.
            estimate["reason"] = evaluator.estimate_value(greedy, 0, seed)["reason"]
        return fields | estimate | {"steps": fields["steps"] + evaluator.step_count}

    def _make_evaluator(self, fields: Fields, executor: Executor) -> PolicyEvaluator:
        options = self.options
        episode_count = fields["episodes"] - options.initial_fields["episodes"]
        length = fields.get("steps", episode_count) / episode_count
        return PolicyEvaluator(options.adapter, options.start, options.problem, length, executor)

    def make_result(self, fields: Fields) -> Solution:
        options, space = self.options, self.options.space
        fields = dict(fields)
        curve = Curve(*(fields.pop(f"curve_{name}", None) for name in _CURVE_FIELDS))
        greedy = np.asarray(
            fields.pop("greedy") if "greedy" in fields else curve.greedy[-1], np.int64
        )
        q = fields.pop("q")
        if options.problem.is_non_terminating(greedy):
            fields["reason"] = NON_TERMINATING_GREEDY_POLICY
        policy = make_target_policy(options, greedy, fields["episodes"])
        estimate_source: Estimate | Callable[[], Estimate] | None
        estimate_source = pop_estimate(options.parameters, fields)
        if estimate_source is None:
            evaluator = self._make_evaluator(fields, Executor(1))
            step_count = int(fields.get("steps") or fields["episodes"])
            estimate_source = partial(
                _estimate_on_demand,
                evaluator,
                options.parameters,
                policy,
                step_count,
                fields["seed"],
            )
        visits = fields["tallies"][..., moments.CONTRIBUTORS].astype(np.int64)
        has_value = visits > 0
        if options.updates.online:  # A rule may also update pairs that it did not visit.
            has_value = space.allowed & ~np.isnan(q)
        weights = policy * has_value
        with np.errstate(invalid="ignore"):
            v = (weights * np.where(has_value, q, 0.0)).sum(axis=1) / weights.sum(axis=1)
        return Solution(
            parameters=options.parameters,
            space=space,
            start=options.problem.start,
            v=np.where(space.terminal, 0.0, v),
            q=np.where(has_value, q, np.nan),
            policy=policy,
            greedy=greedy,
            q_visits=visits,
            curve=curve,
            estimate_source=estimate_source,
            **fields,
        )
