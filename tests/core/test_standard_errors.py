"""Confidence intervals cover the true value, or are infinite."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies
from scipy.stats import binom

import fastmc as mc
from fastmc.estimators.sampling.registry import make_kernel_estimator
from fastmc.solvers.problem import PredictionProblem
from fastmc.solvers.variance import compute_variances
from problems import control_families, coverage_problems, distributions
from problems.small_mdps import (
    BLACKJACK,
    STICK_20,
    load_gymnasium_mdp,
    make_one_state_mdp,
    make_random_problem,
)
from tests import reference_implementation
from tests.common import (
    ESTIMATORS,
    ROOT,
    assert_sample_mean,
    assert_within_stderrs,
    mark_long,
    seeds,
)

RUN_COUNT = 400
UNDERCOVERED_LOGS = {
    "lake, from 0.1-greedy play": "weighted_per_decision misses in 55 of 400 seeds",
    "a reward in 3 episodes of a loop": "predict with visits='every' misses in 60 of 400 seeds",
}
RARE_REWARD = make_one_state_mdp([(1e-7, 1e8, True), (1 - 1e-7, 0, True)])


def assert_interval_coverage(name, logged):
    """Assert that no call's intervals miss, or are infinite, too often at significance 1e-4."""
    problem = coverage_problems.get_problems()[name]
    finite, misses = coverage_problems.measure_intervals(problem, logged, range(RUN_COUNT))
    miss_rate = 0.08 if problem.is_hard else 0.05
    assert misses.sum(axis=1).max() <= binom.isf(1e-4, RUN_COUNT, miss_rate), "too many misses"
    assert problem.is_hard or (~finite).sum(axis=1).max() <= binom.isf(1e-4, RUN_COUNT, 0.01)


@pytest.mark.parametrize("logged", [False, True], ids=["model", "log"])
@pytest.mark.parametrize("name", coverage_problems.get_problems())
@pytest.mark.long
def test_intervals_cover_on_coverage_problems(name, logged, request):
    if logged and name in UNDERCOVERED_LOGS:
        request.applymarker(pytest.mark.xfail(reason=UNDERCOVERED_LOGS[name], strict=True))
    assert_interval_coverage(name, logged)


@pytest.mark.parametrize(
    ("name", "logged", "scale"),
    [
        ("lake", False, 0.75),
        mark_long("lake", True, 0.75),
        mark_long("rewards with a power tail", True, 1.0),
        mark_long("a reward in 3 episodes of a loop", False, 1.0),
    ],
)
def test_coverage_check_detects_narrow_intervals(name, logged, scale, monkeypatch):
    """Inject a bug: the sample's stderr times `scale`, with no correction for rare terms."""
    for rule in "_apply_exact_variance", "_apply_tail_correction":
        monkeypatch.setattr(
            f"fastmc.core.standard_errors.{rule}",
            lambda sample, bounds: (scale * sample.stderr, {}),
        )
    with pytest.raises(AssertionError, match="too many misses"):
        assert_interval_coverage(name, logged)


def test_stderr_is_infinite_if_one_episode_has_all_weight():
    lake = load_gymnasium_mdp("FrozenLake-v1")
    policy, options = mc.exact.control(lake, gamma=0.99).policy, {"horizon": 100, "episodes": 1e6}
    result = mc.evaluate(lake, policy, behavior=lake.uniform_policy(), seed=2, **options)
    assert (result.value, result.stderr) == (1, np.inf)
    assert "rare episodes" in result.reason


def test_stderr_includes_unobserved_rare_reward():
    expected = pytest.approx(1e8 * (1e-7 / 1e6) ** 0.5, rel=1e-3)
    result = mc.evaluate(RARE_REWARD, [0], episodes=1e6, seed=0)
    assert (result.value, result.stderr, result.reason) == (0, expected, None)
    assert mc.predict(RARE_REWARD, [0], episodes=1e6, seed=0).v_stderr[0] == expected
    assert (
        mc.replicate(RARE_REWARD, [0], runs=1, episodes=1e6, seed=0).stderr["weighted"][0, 0]
        == expected
    )


def test_stderr_of_card_kernel_includes_rare_reward():
    game = mc.Blackjack("book", natural_pays=1e6)
    estimates = [mc.evaluate(game, STICK_20, episodes=10, seed=seed) for seed in range(20)]
    assert min(result.stderr for result in estimates) > 1e4


def test_stderr_of_constant_returns_is_zero_on_mdp_and_infinite_on_log():
    deterministic = make_one_state_mdp([(1, 3, True)])
    assert mc.evaluate(deterministic, [0], episodes=100, seed=0).stderr == 0
    result = mc.evaluate(mc.simulate(deterministic, [0], episodes=100, seed=0))
    for method in "normal", "bootstrap":
        assert result.interval(method=method) == (-np.inf, np.inf)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@settings(max_examples=4)
@given(seeds, strategies.sampled_from([None, 3]))
def test_exact_variance_matches_sample_variance(estimator, seed, horizon):
    env, target, behavior = make_random_problem(seed)
    problem = PredictionProblem(env, target, behavior, None, 0.8, horizon)
    log = mc.simulate(env, behavior, episodes=20_000, horizon=horizon, seed=seed)
    numerators, denominators = np.array(
        [
            reference_implementation.compute_ratio_terms(e, estimator, 0.8)
            for e in reference_implementation.split_episodes(log, target)
        ]
    ).T
    result = compute_variances(problem, make_kernel_estimator(estimator, 0.8, True))
    assert_sample_mean(
        np.square(numerators - problem.compute_exact_value() * denominators), result.start
    )


def compare_prediction(seed, shift=0.0, size_name="visits"):
    prediction = mc.predict(BLACKJACK, STICK_20, episodes=1e4, seed=seed)
    return mc.compare(
        BLACKJACK,
        STICK_20,
        v=prediction.v + shift,
        **{size_name: getattr(prediction, f"v_{size_name}")},
    )


@pytest.mark.parametrize("size_name", ["visits", "stderr"])
def test_compare_detects_shared_bias(size_name):
    assert not any(compare_prediction(seed, 0.1, size_name).passed for seed in range(20))
    assert "share a bias of +0." in repr(compare_prediction(0, 0.1, size_name))
    assert sum(
        not compare_prediction(seed, size_name=size_name).passed for seed in range(200)
    ) <= binom.isf(1e-4, 200, 0.01)


def test_compare_allows_for_correlated_states():
    lake = load_gymnasium_mdp("FrozenLake8x8-v1")
    policy = mc.exact.control(lake, gamma=0.99).policy
    runs = (mc.predict(lake, policy, episodes=1000, seed=seed) for seed in range(100))
    false_positives = sum(
        not mc.compare(lake, policy, v=run.v, visits=run.v_visits).passed for run in runs
    )
    assert false_positives <= binom.isf(1e-4, 100, 0.01)


@pytest.mark.parametrize("sizes", [{}, {"visits": 100}, {"visits": 0}, {"stderr": np.inf}])
@pytest.mark.parametrize("v", [{}, np.full(200, np.nan)], ids=["empty", "NaN"])
def test_compare_fails_if_all_values_are_missing(v, sizes):
    result = mc.compare(BLACKJACK, STICK_20, v=v, **sizes)
    assert (result.passed, len(result.outliers)) == (False, 200)
    assert "200 values are missing" in repr(result)


def test_compare_reports_missing_visited_value():
    prediction = mc.predict(BLACKJACK, STICK_20, episodes=500, seed=0)
    v = dict(zip(BLACKJACK.states, prediction.v, strict=True))
    assert np.isnan(prediction.v).any()
    assert mc.compare(BLACKJACK, STICK_20, v=v, visits=prediction.v_visits).passed
    del v[20, 10, False]
    assert mc.compare(BLACKJACK, STICK_20, v=v, visits=prediction.v_visits).outliers == [
        (20, 10, False)
    ]


def make_bandit_log(rewards, **columns):
    return mc.read_episodes(pd.DataFrame({"action": 0, "reward": rewards, **columns}))


@pytest.mark.parametrize("successes", [1, 9, 25, 29])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1000, 1), (-3, -1e-6)])
def test_stderr_of_proportion_is_affine_equivariant(successes, offset, scale):
    result = mc.evaluate(make_bandit_log(offset + scale * (np.arange(1000) < successes)))
    assert result.stderr == pytest.approx(abs(scale) * (successes + 3) ** 0.5 / 1000, rel=0.03)


@pytest.mark.long
@pytest.mark.parametrize("family", distributions.FAMILIES)
def test_intervals_cover_on_generated_distributions(family):
    problem, seed_count = distributions.make_member(family, 6), 150
    for call_path in "evaluate", "predict", "replicate", "log":
        finite_rate, miss_rate, width = distributions.score_intervals(
            problem, call_path, seed_count
        )
        max_miss_rate = 0.08 if family in distributions.HARD else 0.07
        assert miss_rate * seed_count <= binom.isf(1e-4, seed_count, max_miss_rate)
        if family in distributions.ORDINARY:
            assert (1 - finite_rate) * seed_count <= binom.isf(1e-4, seed_count, 0.01)
            assert width < (2 if problem.episodes < 30 else 1.3) * (1 + 4 / (2 * seed_count) ** 0.5)


def test_stderr_of_one_state_ignores_scale_of_another():
    def step(state, action, rng):
        return state, (1000.0 if state else 1.0) * (rng.random() < 0.5), True

    env = mc.Simulator(lambda rng: rng.integers(2), step, 1, states=2)
    result = mc.predict(env, episodes=1000, seed=0)
    assert result.v_stderr == pytest.approx([0.022, 22], rel=0.1)


def test_stderr_target_observes_rare_loss():
    env = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, 1 - 1000 * (rng.random() < 1e-3), True), 1
    )
    result = mc.evaluate(env, stderr=0.01, seed=0)
    assert_within_stderrs(result.value, result.stderr, 0)


def test_diagnostics_apply_to_replicate_and_user_estimators():
    heavy_tailed = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, rng.random() ** -0.9, True), 1)
    runs = mc.replicate(heavy_tailed, runs=100, episodes=20_000, seed=0)
    assert (np.abs(runs.estimates["weighted"] - 10) > 1.96 * runs.stderr["weighted"]).mean() <= 0.08

    def ordinary_estimator(episode):
        return episode.rewards.sum() * episode.ratios.prod(), 1.0

    call = {"behavior": [[0.5, 0.5]], "episodes": 1e4, "seed": 0}
    assert (
        mc.evaluate(mc.OneStateLoop(), [0], estimator=ordinary_estimator, **call).stderr == np.inf
    )


def test_stderr_is_clustered_by_group():
    def covers_zero(seed):
        rng = np.random.default_rng(seed)
        users = rng.integers(200, size=10_000)
        result = mc.evaluate(
            make_bandit_log(rng.normal(size=200)[users] + rng.normal(size=10_000), user_id=users)
        )
        assert "200 groups" in repr(result)
        return abs(result.value) < 1.96 * result.stderr

    assert 100 - sum(map(covers_zero, range(100))) <= binom.isf(1e-3, 100, 0.05)


@pytest.mark.parametrize("episodes", [1, 3])
def test_stderr_of_model_estimator_uses_transitions(episodes):
    env, policy = control_families.make_garnet(6, 2).mdp, np.full((6, 2), 0.5)
    logs = (mc.simulate(env, policy, episodes=episodes, horizon=5000, seed=x) for x in range(200))
    runs = [mc.evaluate(log, policy, estimator="model", gamma=0.9) for log in logs]
    values, stderrs = np.array([(run.value, run.stderr) for run in runs]).T
    misses = np.abs(values - mc.exact.evaluate(env, policy, gamma=0.9)) > 1.96 * stderrs
    assert misses.sum() <= binom.isf(1e-3, 200, 0.05)
    assert np.median(stderrs) < 1.5 * values.std()


def test_stderr_of_two_stage_trial_matches_reference():
    log = mc.read_episodes(ROOT / "tests/data/inputs/two-stage-trial.csv")
    assert 0.2 < mc.evaluate(log, {"start": 1, "nr": 1}).stderr < 1.3 * 0.24


def test_distribution_is_accurate_in_both_tails():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, rng.lognormal(0, 2), True), 1)
    result = mc.distribution(env, episodes=1e6, seed=0)
    assert result.quantile([0.05, 0.95]) == pytest.approx(np.exp([-3.2897, 3.2897]), rel=0.03)
    assert result.cvar(0.05) == pytest.approx(0.0198, rel=0.03)
