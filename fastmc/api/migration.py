"""Migrates the sweep results that earlier releases stored.

A result is retained if this release would compute the same values. Its standard errors and reasons
are updated where that needs no sampling. Any other result is sampled again, from the same seed.
"""

from typing import cast

import numpy as np

from ..core import reasons
from ..core.mdp import MDP
from ..core.results.base import Fields, Result
from ..core.standard_errors import SampleSummary, compute_error_fields
from ..estimators.sampling.accumulators import join_v_and_q
from ..estimators.sampling.registry import ESTIMATORS
from ..estimators.value_fields import SUFFIXES, make_error_fields
from ..io.store import StoredRun
from ..learners.monte_carlo.base import MonteCarloLearner
from ..learners.monte_carlo.options import ControlOptions
from ..learners.monte_carlo.report import Report
from ..solvers.policy_evaluation import compute_action_values, evaluate_policy
from .adapters import is_casino
from .control import ControlPlan
from .difference import DifferencePlan
from .distribution import DistributionPlan
from .evaluate import EvaluatePlan
from .plan import Plan
from .predict import PredictPlan
from .replicate import ReplicatePlan
lazy from ..estimators.generative_sampler import GenerativeSampler
lazy from ..estimators.mdp.sampler import MDPSampler
lazy from ..estimators.value_estimators import GenerativeEstimator

_MAX_Z_SCORE = 5  # A stored q that is further from exact, in standard errors, is sampled again.

# The `reason` texts in the stores of releases up to 0.3.0.
_REASON_BY_STORED_TEXT = {
    "fewer than two episodes contribute; use more": reasons.TOO_FEW_EPISODES,
    "one episode carries all the weight, or the terms overflow; "
    "use more, or milder ratios": reasons.DEGENERATE_WEIGHTS,
    "the estimator has infinite variance under this behavior; use"
    " one nearer the target": reasons.INFINITE_VARIANCE,
    "the sample lacks the rare episodes that carry most of the "
    "weight; use more, or a behavior nearer the target": reasons.MISSED_RARE_EPISODES,
    "every return was the same, which cannot show how large a "
    "rare one might be; use more": reasons.CONSTANT_RETURNS,
    "the largest terms fall off so slowly that the sample has "
    "probably missed larger ones; use many more episodes, or ask "
    "`distribution` for quantiles": reasons.HEAVY_TAIL,
    "a few episodes carry all the weight, so the effective sample"
    " size is too small; use more, a shorter horizon, or "
    "estimator='model'": reasons.LOW_ESS,
    "the ratios average well below 1, so the sample lacks much of"
    " what the target does; check the behavior's probabilities, "
    "or use estimator='model'": reasons.RATIOS_BELOW_ONE,
    "the first measure was the same in every episode, so its "
    "error is unknown; the other measures that vary have finite "
    "errors, in .measures": reasons.CONSTANT_FIRST_MEASURE,
    "every pair of episodes differed by the same, which cannot "
    "show how large a rare difference might be; use more": reasons.CONSTANT_DIFFERENCES,
    "episodes were cut, and their returns lack their ends; give "
    "horizon=, or use the model": reasons.TRUNCATED_RETURNS,
    "the fitted model cannot continue the truncated episodes: "
    "outcomes depend on the step index as well as the state, or "
    "the log never leaves their last states; give horizon=, or a "
    "gamma below 1": reasons.UNMODELED_TRUNCATION,
    "in the fitted model the target may never end; give horizon=,"
    " or a gamma below 1": reasons.NON_TERMINATING_TARGET,
    "the greedy policy may never end; play more, or give a "
    "horizon or a gamma below 1": reasons.NON_TERMINATING_GREEDY_POLICY,
    "values that are learned one episode at a time have no "
    "standard error; compare several runs": reasons.ONLINE_UPDATES,
    "the observations are not Markov, so q has no finite error; "
    "observe more of the state": reasons.NOT_MARKOV,
}


def migrate_result(plan: Plan[Result], run: StoredRun) -> Fields | None:
    """Return the current fields for a stored `run` of `plan`, or None if it must be sampled again.

    If nothing changes, the result is ``run.fields`` itself.
    """
    if run.labels is None:
        fields = _migrate_from_0_1(plan, run.fields)
        return fields and migrate_reasons(fields)
    if run.fields["version"] == "0.2.0" and not _is_unchanged_since_0_2(plan, run.fields):
        return None
    if run.fields["version"] in ("0.2.0", "0.3.0") and not _is_unchanged_since_0_3(plan):
        return None
    return migrate_reasons(run.fields)


def migrate_reasons(fields: Fields) -> Fields:
    """Return `fields` with the current `reason` texts, or `fields` itself if it has them.

    Results compare reasons by value. A field may join several, so substrings are replaced.
    """
    changes = {}
    for name, stored_text in fields.items():
        if "reason" in name and isinstance(stored_text, str):
            text = stored_text
            for old_reason, reason in _REASON_BY_STORED_TEXT.items():
                text = text.replace(old_reason, reason)
            if text != stored_text:
                changes[name] = text
    return fields | changes if changes else fields


def _get_monte_carlo_options(plan: Plan[Result]) -> ControlOptions | None:
    """Return the options of `plan`, if it is `control` by one of Sutton and Barto's methods."""
    if isinstance(plan, ControlPlan) and isinstance(plan.learner, MonteCarloLearner):
        return plan.learner.options
    return None


def _migrate_from_0_1(plan: Plan[Result], fields: Fields) -> Fields | None:
    """Recompute the standard errors, which 0.1.0 did not widen by the exact variance."""
    if isinstance(plan, EvaluatePlan):
        return _migrate_estimate(plan, fields)
    if isinstance(plan, PredictPlan):
        return _migrate_values(plan, fields)
    options = _get_monte_carlo_options(plan)
    return None if options is None else _migrate_solution(options, fields)


def _migrate_estimate(plan: EvaluatePlan, fields: Fields) -> Fields:
    episode_count = fields.get("episodes", plan.episode_count)
    statistics = fields["value"], fields["stderr"], fields["ess"], episode_count, episode_count
    summary = SampleSummary(*np.array(statistics)[:, None])
    sampler = cast("GenerativeSampler", plan.samplers[0])
    estimator = cast("GenerativeEstimator", plan.estimator)
    errors = compute_error_fields(summary, sampler.get_variance_bounds(estimator.name, summary))
    if fields["reason"]:
        errors["reason"] = fields["reason"]
    return fields | errors | {"episodes": episode_count}


def _migrate_values(plan: PredictPlan, fields: Fields) -> Fields:
    value, stderr, visits, ess = (
        join_v_and_q(fields[f"v{suffix}"], fields[f"q{suffix}"]) for suffix in SUFFIXES
    )
    summary = SampleSummary(value, stderr, ess, visits, visits)
    sampler = cast("MDPSampler", plan.sampler)
    errors = sampler.compute_visit_stderr(
        plan.estimator_name, plan.every_visit, None, summary, None
    )
    return fields | make_error_fields(sampler, summary, *errors)


def _migrate_solution(options: ControlOptions, fields: Fields) -> Fields | None:
    accumulators = fields["tallies"].reshape(options.space.allowed.size, -1)
    report = Report(options, fields["curve_greedy"][-1], accumulators, options.episode_count)
    report.adjust_for_rare_returns(
        0.0 if options.adapts_epsilon else options.epsilons.get_value(options.episode_count)
    )
    # Only sampling can measure drift, which is needed only if q is far from the exact values.
    mdp = MDP.check(options.space)
    v = evaluate_policy(mdp, report.policy, options.gamma)
    exact_q = compute_action_values(mdp, v, options.gamma)
    is_stale = np.abs(report.q - exact_q) > _MAX_Z_SCORE * report.stderr + 1e-9 * np.abs(exact_q)
    return None if is_stale.any() else fields | report.make_fields()


def _is_unchanged_since_0_2(plan: Plan[Result], fields: Fields) -> bool:
    """Return whether 0.3.0 computes the `fields` that 0.2.0 stored for `plan`."""
    is_casino_estimate = is_casino(plan.adapter.env) and isinstance(plan, EvaluatePlan)
    if is_casino_estimate or not plan.adapter.is_generative or isinstance(plan, DifferencePlan):
        return False  # Their standard errors had another formula.
    if isinstance(plan, DistributionPlan):  # Bins had a fixed width.
        return not (fields["resolution"] or fields.get("lengths resolution"))
    if isinstance(plan, ReplicatePlan):
        # No reasons were stored, and some standard errors came from recorded episodes.
        return all(
            cast("GenerativeEstimator", estimator).name in ESTIMATORS
            and np.isfinite(fields[f"stderr {name}"]).any()
            for name, estimator in plan.estimators.items()
        )
    return _get_monte_carlo_options(plan) is None  # `undecided` had another definition.


def _is_unchanged_since_0_3(plan: Plan[Result]) -> bool:
    """Return whether this release computes the values that 0.3.0 stored for `plan`."""
    if plan.get_fingerprints(False):  # Compiled user code could silently differ from its Python.
        return False
    env = plan.adapter.env
    if not plan.adapter.is_generative:
        return not isinstance(plan, ControlPlan) and not (env.truncated.any() or env.horizon)
    if isinstance(plan, PredictPlan):
        return not plan.updates.online  # Unvisited states had a value.
    if isinstance(plan, ControlPlan) and not is_casino(env):
        options = _get_monte_carlo_options(plan)
        return options is not None and not (options.updates.online or options.budget.counts_steps)
    return True
