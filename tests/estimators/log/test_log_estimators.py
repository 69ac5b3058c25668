"""The estimators and intervals on logged episodes."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies

import fastmc as mc
from problems.small_mdps import BLACKJACK, STICK_20, UNIFORM_POLICY, make_random_problem
from tests import reference_implementation
from tests.common import LOG_ESTIMATORS, assert_within_stderr, assert_within_stderrs, seeds

parametrize_estimators = pytest.mark.parametrize("estimator", LOG_ESTIMATORS)
EXACT_VALUE = mc.exact.evaluate(BLACKJACK, STICK_20)


def make_log(*episodes):
    """Return a one-state log of `episodes`, each a list of (importance ratio, reward)."""
    rows = [
        (k, 0, 0, r, 0.25, 0.25 * ratio) for k, steps in enumerate(episodes) for ratio, r in steps
    ]
    columns = ["episode", "state", "action", "reward", "behavior_prob", "target_prob"]
    return mc.read_episodes(pd.DataFrame(rows, columns=columns))


@pytest.mark.parametrize(
    ("gamma", "values"),
    [
        (1, [23 / 6, 23 / 9, 11 / 3, 23 / 6, 23 / 9, 397 / 153]),
        (0.5, [7 / 3, 14 / 9, 13 / 6, 107 / 48, 107 / 67, 241 / 153]),
    ],
)
def test_estimators_match_closed_forms_on_three_episodes(gamma, values):
    log = make_log([(2, 1)], [(1 / 2, 1), (3, 2)], [(3 / 2, 1), (1 / 2, 0), (4 / 3, 4)])
    estimates = [mc.evaluate(log, estimator=name, gamma=gamma) for name in LOG_ESTIMATORS[:-1]]
    assert [estimate.value for estimate in estimates] == pytest.approx(values, rel=1e-14)
    assert [estimate.ess for estimate in estimates] == pytest.approx([81 / 29] * 6, rel=1e-14)
    robust = mc.evaluate(log, estimator="doubly_robust", q=0, gamma=gamma)
    assert robust.value == pytest.approx(values[2], rel=1e-14)


@pytest.mark.parametrize("ratio", [2, 0.5])
@pytest.mark.parametrize("estimator", [name for name in LOG_ESTIMATORS if "weighted" in name])
def test_weighted_estimators_handle_ratios_beyond_float64(ratio, estimator):
    log = make_log(*([(ratio, 0)] * 1099 + [(ratio, last)] for last in (1, 0)))
    assert mc.evaluate(log, estimator=estimator).value == 0.5
    assert mc.predict(log).v[0] == 0.5


def test_predict_distinguishes_first_and_every_visit():
    log = make_log([(1, 1)] * 10)
    assert [mc.predict(log, visits=visits).v[0] for visits in ("first", "every")] == [10, 5.5]


@given(seeds, strategies.sampled_from([0.7, 1.0]))
def test_two_pass_estimators_match_the_reference_implementation(seed, gamma):
    env, target, behavior = make_random_problem(seed)
    log = mc.simulate(env, behavior, episodes=40, seed=seed)
    episodes = reference_implementation.split_episodes(log, target)
    q = np.random.default_rng(seed).normal(size=target.shape)
    estimate = mc.evaluate(log, target, estimator="weighted_per_decision", gamma=gamma)
    assert estimate.value == pytest.approx(
        reference_implementation.compute_weighted_per_decision(episodes, gamma)
    )
    estimate = mc.evaluate(log, target, estimator="doubly_robust", q=q, gamma=gamma)
    assert estimate.value == pytest.approx(
        reference_implementation.compute_doubly_robust(episodes, target, q, gamma)
    )


@pytest.mark.parametrize("estimator", LOG_ESTIMATORS[:-1])
def test_on_policy_estimates_equal_the_mean_return(estimator):
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=1000, seed=0)
    log_without_propensities = mc.read_episodes(log.to_frame().drop(columns="behavior_prob"))
    for estimate in (
        mc.evaluate(log, UNIFORM_POLICY, estimator=estimator),
        mc.evaluate(log_without_propensities, estimator=estimator),
    ):
        assert estimate.value == pytest.approx(log.rewards.sum() / 1000)


@parametrize_estimators
def test_estimators_agree_with_the_exact_value_on_a_large_log(estimator):
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=1e6, seed=0)
    assert_within_stderr(mc.evaluate(log, STICK_20, estimator=estimator), EXACT_VALUE)


def test_doubly_robust_has_a_smaller_stderr_with_action_values():
    log, q = (
        mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=200_000, seed=0),
        mc.exact.predict(BLACKJACK, STICK_20).q,
    )
    errors = [
        mc.evaluate(log, STICK_20, estimator="doubly_robust", q=x).stderr for x in (0, None, q)
    ]
    assert max(errors[1:]) < 0.9 * errors[0]


@parametrize_estimators
def test_intervals_have_nominal_coverage(estimator):
    env, target, behavior = make_random_problem(1)
    expected, covered = mc.exact.evaluate(env, target, gamma=0.9), []
    for seed in range(400):
        log = mc.simulate(env, behavior, episodes=1000, seed=seed)
        estimate = mc.evaluate(log, target, estimator=estimator, gamma=0.9)
        intervals = estimate.interval(), estimate.interval(method="bootstrap", resamples=400)
        covered.append([low < expected < high for low, high in intervals])
    assert_within_stderrs(np.mean(covered, axis=0), math.sqrt(0.95 * 0.05 / 400), 0.95)


def test_bernstein_interval_matches_its_formula():
    returns = [1, 0, 0, 1] * 250
    estimate = mc.evaluate(make_log(*([(1, reward)] for reward in returns)))
    margin = math.sqrt(2 * np.var(returns, ddof=1) * math.log(80) / 1000) + 7 * math.log(80) / 2997
    assert estimate.interval(method="bernstein", bound=(0, 1)) == pytest.approx(
        (0.5 - margin, 0.5 + margin)
    )
    with pytest.raises(ValueError, match="bound does not hold"):
        estimate.interval(method="bernstein", bound=0.5)
    with pytest.raises(ValueError, match="needs a bound"):
        estimate.interval(method="bernstein")


@parametrize_estimators
@pytest.mark.parametrize(
    "behavior",
    [
        BLACKJACK.stick_on(17),
        lambda state: [1, 0] if state[0] == 19 else [0.5, 0.5],
        lambda state: [0.999, 0.001],
    ],
    ids=["another fixed policy", "one action missing", "rarely hits"],
)
def test_intervals_are_infinite_without_support_for_the_target(estimator, behavior):
    log = mc.simulate(BLACKJACK, behavior, episodes=20_000, seed=0)
    estimate = mc.evaluate(log, STICK_20, estimator=estimator)
    assert estimate.reason
    assert estimate.interval() == estimate.interval(method="bootstrap") == (-math.inf, math.inf)


def test_evaluate_applies_start_and_horizon_to_the_log():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=1e6, seed=0)
    for options in {"start": (13, 10, False)}, {"horizon": 1}:
        assert_within_stderr(
            mc.evaluate(log, STICK_20, **options), mc.exact.evaluate(BLACKJACK, STICK_20, **options)
        )


def test_evaluate_reports_missing_inputs():
    frame = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=5000, seed=0).to_frame()
    log_without_propensities = mc.read_episodes(frame.drop(columns="behavior_prob"), env=BLACKJACK)
    with pytest.raises(ValueError, match="has no behavior_prob"):
        mc.evaluate(log_without_propensities, STICK_20)
    assert_within_stderr(
        mc.evaluate(log_without_propensities, STICK_20, behavior=UNIFORM_POLICY), EXACT_VALUE
    )
    with pytest.raises(ValueError, match="which the behavior never takes"):
        mc.evaluate(log_without_propensities, STICK_20, behavior=STICK_20)
    with pytest.raises(ValueError, match=r"does not cover state \(12, 1, False\)"):
        mc.evaluate(mc.read_episodes(frame), {(13, 2, True): 1})
    with pytest.raises(TypeError, match="takes no episodes"):
        mc.evaluate(log_without_propensities, episodes=10)


def test_simulate_rejects_a_log_too_large_for_memory():
    with pytest.raises(ValueError, match="GiB of memory"):
        mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=1e12)
