"""`evaluate` and `predict` on MDPs, against the reference implementation and the exact solution."""

import math
import tracemalloc
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import fastmc as mc
from fastmc.core import reasons, standard_errors
from fastmc.estimators.base import SufficientStatistics
from problems.small_mdps import (
    BLACKJACK,
    ONE_STATE_LOOP,
    SOFT_13,
    SOFT_13_VALUE,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_chain_mdp,
    make_random_problem,
)
from tests import reference_implementation as reference
from tests.common import (
    ESTIMATORS,
    assert_sample_mean,
    assert_within_stderr,
    assert_within_stderrs,
    mark_long,
    seeds,
)

each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS)
each_visit_rule = pytest.mark.parametrize("visits", ["first", "every"])
gammas = strategies.sampled_from([0.6, 0.95, 1.0])

# With one block, and the same number of episodes in each lane, a seed gives `simulate`, `evaluate`
# and `predict` the same episodes.
ONE_BLOCK = 128


def use_sample_stderr(test):
    """Decorate `test` to disable the standard error's corrections and weight diagnostics."""
    for name in "_apply_exact_variance", "_apply_tail_correction":
        test = mock.patch.object(standard_errors, name, lambda sample, _: (sample.stderr, {}))(test)
    no_diagnostics = mock.Mock(return_value={})
    return mock.patch.object(SufficientStatistics, "compute_diagnostics", no_diagnostics)(test)


def get_entry(values, key):
    """Return the value, stderr and visits in `values` of `key`: a state, or (state, action)."""
    name = "q" if isinstance(key, tuple) else "v"
    return [getattr(values, name + suffix)[key] for suffix in ("", "_stderr", "_visits")]


@each_estimator
@use_sample_stderr
@given(seeds, gammas, strategies.booleans(), strategies.booleans())
def test_evaluate_equals_the_reference_implementation(estimator, seed, gamma, cyclic, on_policy):
    env, target, behavior = make_random_problem(seed, cyclic)
    behavior = target if on_policy else behavior
    log = mc.simulate(env, behavior, episodes=ONE_BLOCK, seed=seed)
    episodes = reference.split_episodes(log, target)
    options = {"estimator": estimator, "gamma": gamma}
    sampled = mc.evaluate(env, target, behavior=behavior, episodes=ONE_BLOCK, seed=seed, **options)
    ratios = np.array([math.prod(step.ratio for step in steps) for steps in episodes])
    for estimate in sampled, mc.evaluate(log, target, **options):
        expected = reference.evaluate(episodes, **options)
        assert (estimate.value, estimate.stderr) == pytest.approx(expected)
        assert estimate.ess == pytest.approx(ratios.sum() ** 2 / (ratios**2).sum())


@pytest.mark.parametrize(
    ("estimator", "visits"),
    [
        case if case in [("weighted", "first"), ("weighted", "every")] else mark_long(*case)
        for case in product(ESTIMATORS, ["first", "every"])
    ],
)
@use_sample_stderr
@given(seeds, gammas, strategies.booleans(), strategies.sampled_from(["on", "soft", "greedy"]))
@pytest.mark.slow
def test_predict_equals_the_reference_implementation(
    estimator, visits, seed, gamma, cyclic, target_type
):
    env, target, behavior = make_random_problem(seed, cyclic)
    greedy = np.eye(len(env.actions))[target.argmax(axis=1)]
    target = {"on": behavior, "soft": target, "greedy": greedy}[target_type]
    log = mc.simulate(env, behavior, episodes=ONE_BLOCK, seed=seed)
    options = {"estimator": estimator, "gamma": gamma, "visits": visits}
    sampled = mc.predict(env, target, behavior=behavior, episodes=ONE_BLOCK, seed=seed, **options)
    expected = reference.predict(reference.split_episodes(log, target), **options)
    for values in sampled, mc.predict(log, target, **options):
        for key, (value, stderr, count) in expected.items():
            actual = get_entry(values, key)
            assert actual[::2] == pytest.approx([value, count])
            if target_type != "greedy" and values is sampled:
                assert actual[1] == pytest.approx(stderr)
        assert values.v_visits.sum() + values.q_visits.sum() == sum(x[2] for x in expected.values())


@use_sample_stderr
@given(seeds, strategies.sampled_from([None, -3.0, 2.0]))
def test_predict_with_integer_returns_equals_the_reference_implementation(seed, reward):
    env = (
        make_chain_mdp(7, reward)
        if reward
        else make_random_problem(seed, cyclic=False, integer_rewards=True)[0]
    )
    policy = env.uniform_policy()
    log = mc.simulate(env, policy, episodes=ONE_BLOCK, seed=seed)
    values = mc.predict(env, policy, episodes=ONE_BLOCK, seed=seed)
    options = {"estimator": "weighted", "gamma": 1.0, "visits": "first"}
    episodes = reference.split_episodes(log, policy)
    for key, expected in reference.predict(episodes, **options).items():
        assert get_entry(values, key) == pytest.approx(list(expected), abs=1e-7)


@given(seeds, gammas)
def test_predict_weighted_q_equals_the_incremental_rule(seed, gamma):
    env, target, behavior = make_random_problem(seed)
    target = np.eye(len(env.actions))[target.argmax(axis=1)]
    log = mc.simulate(env, behavior, episodes=ONE_BLOCK, seed=seed)
    options = {"behavior": behavior, "gamma": gamma, "episodes": ONE_BLOCK, "seed": seed}
    q = mc.predict(env, target, visits="every", **options).q
    expected = reference.compute_incremental_q(reference.split_episodes(log, target), gamma)
    assert {pair: q[pair] for pair in expected} == pytest.approx(expected)


@each_estimator
@settings(max_examples=10)
@given(seeds, gammas, strategies.booleans(), strategies.sampled_from(["first", "every"]))
def test_estimators_converge_to_the_exact_solution(estimator, seed, gamma, cyclic, visits):
    env, target, behavior = make_random_problem(seed, cyclic)
    options = {"behavior": behavior, "estimator": estimator, "gamma": gamma, "episodes": 200_000}
    assert_within_stderr(
        mc.evaluate(env, target, seed=seed, **options), mc.exact.evaluate(env, target, gamma=gamma)
    )
    values = mc.predict(env, target, visits=visits, seed=seed, **options)
    expected = mc.exact.predict(env, target, gamma=gamma)
    assert_within_stderrs(values.v, values.v_stderr, expected.v)
    assert_within_stderrs(values.q[:-1], values.q_stderr[:-1], expected.q[:-1])


@each_estimator
def test_evaluate_matches_the_blackjack_reference_value_off_policy(estimator):
    options = {"start": SOFT_13, "behavior": UNIFORM_POLICY, "estimator": estimator}
    estimate = mc.evaluate(BLACKJACK, STICK_20, episodes=1e7, seed=0, **options)
    assert_within_stderr(estimate, SOFT_13_VALUE)
    assert estimate.ess == pytest.approx(1e7 / 10.7905883, rel=0.05)


def test_simulate_matches_the_known_fraction_of_positive_ratios():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, start=SOFT_13, episodes=1e6, seed=0)
    assert_sample_mean(np.minimum.reduceat(STICK_20.flat[log.pairs], log.offsets[:-1]), 0.1415173)


@each_visit_rule
@pytest.mark.parametrize("estimator", [None, *ESTIMATORS])
def test_predict_intervals_have_nominal_coverage(estimator, visits):
    env, target, behavior = make_random_problem(1)
    options = {"gamma": 0.9, "episodes": 4000, "visits": visits}
    options |= {"behavior": behavior, "estimator": estimator} if estimator else {}
    expected, covered = mc.exact.predict(env, target, gamma=0.9).v[0], []
    for seed in range(1000):
        values = mc.predict(env, target, seed=seed, **options)
        assert values.v_ess[0] > 1000
        covered.append(abs(values.v[0] - expected) < 1.96 * values.v_stderr[0])
    assert_within_stderrs(np.mean(covered), math.sqrt(0.95 * 0.05 / 1000), 0.95)


def test_estimators_are_accurate_on_long_episodes():
    cliff = load_gymnasium_mdp("CliffWalking-v1")
    estimate = mc.evaluate(cliff, cliff.uniform_policy(), episodes=5000, seed=0)
    assert_within_stderr(estimate, -65375.13)
    values = mc.predict(cliff, cliff.uniform_policy(), episodes=3000, visits="every", seed=0)
    assert_within_stderrs(values.v[36], values.v_stderr[36], -65375.13)
    assert_within_stderrs(values.v_visits.sum() / 3000, 6453 / math.sqrt(3000), 6453)


@each_estimator
@pytest.mark.parametrize("probability", [0.01, 0.99])
def test_estimators_stay_finite_over_thousands_of_ratios(estimator, probability):
    env = make_chain_mdp(3000, reward=0.5)
    behavior = np.tile([probability, 1 - probability], (3000, 1))
    options = {"behavior": behavior, "estimator": estimator}
    value = mc.evaluate(env, env.uniform_policy(), episodes=64, seed=0, **options).value
    v = mc.predict(env, env.uniform_policy(), episodes=64, seed=0, **options).v
    assert np.isfinite([value, *v]).all()
    if estimator.startswith("weighted"):
        assert [value, v[0]] == pytest.approx([1500, 1500])


def test_evaluate_resolves_a_small_variance_beside_a_large_mean():
    outcomes = [(0.5, 0, 1e12, True), (0.5, 0, 1e12 + 2, True)]
    env = mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1)
    assert mc.evaluate(env, [0], episodes=1e6, seed=0).stderr == pytest.approx(1e-3, rel=1e-3)


def test_stderr_is_infinite_under_infinite_variance():
    env = ONE_STATE_LOOP
    options = {"behavior": env.uniform_policy(), "episodes": 1e5, "seed": 0}
    ordinary = mc.evaluate(env, [0], estimator="ordinary", **options)
    assert ordinary.interval() == (-math.inf, math.inf)
    assert ordinary.reason == reasons.INFINITE_VARIANCE
    assert mc.predict(env, [0], estimator="ordinary", **options).v_stderr[0] == math.inf
    weighted = mc.evaluate(env, [0], **options)
    assert (weighted.value, weighted.stderr) == (1, 0)
    finite_horizon = mc.evaluate(env, [0], estimator="ordinary", horizon=5, **options)
    assert_within_stderr(finite_horizon, 1 - 0.9**5)


def test_stderr_is_infinite_with_too_few_episodes():
    estimate = mc.evaluate(ONE_STATE_LOOP, [0], behavior=[[1e-9, 1 - 1e-9]], episodes=100, seed=0)
    assert (estimate.value, estimate.stderr, estimate.ess) == (0, math.inf, 0)
    single = mc.evaluate(BLACKJACK, UNIFORM_POLICY, episodes=1, seed=0)
    assert single.reason == reasons.TOO_FEW_EPISODES


def test_predict_gives_nan_if_unvisited_and_zero_if_terminal():
    values = mc.predict(BLACKJACK, STICK_20, start=(20, 5, False), episodes=100, seed=0)
    row = BLACKJACK.index((20, 5, False))
    assert values.v_visits.sum() == values.q_visits[row, 0] == 100
    assert np.isnan(values.v).sum() == 199
    assert np.isnan(values.q).sum() == 399
    lake = load_gymnasium_mdp("FrozenLake-v1")
    assert not mc.predict(lake, lake.uniform_policy(), episodes=10, seed=0).v[[5, 15]].any()


def test_evaluate_accepts_a_start_distribution():
    start = {SOFT_13: 0.25, (20, 10, False): 0.75}
    estimate = mc.evaluate(BLACKJACK, STICK_20, start=start, episodes=1e6, seed=0)
    expected = sum(p * mc.exact.evaluate(BLACKJACK, STICK_20, start=s) for s, p in start.items())
    assert_within_stderr(estimate, expected)


def test_predict_gives_nan_for_q_with_an_uncovered_continuation():
    """The target never reaches state 1, where the behavior policy does not cover it."""
    env = mc.MDP.from_step(lambda s, a: [(1, 1, a, s == 1 or a == 0)], start=0, actions=2)
    values = mc.predict(env, [0, 1], behavior=[[0.5, 0.5], [1, 0]], episodes=100, seed=0)
    np.testing.assert_array_equal([values.v, values.q[0]], [[0, np.nan], [0, np.nan]])


@pytest.mark.parametrize("function", [mc.evaluate, mc.predict, mc.simulate])
def test_sampling_rejects_a_non_terminating_policy(function):
    lake = load_gymnasium_mdp("FrozenLake-v1", is_slippery=False)
    with pytest.raises(ValueError, match=r"state 0, from which it never terminates; use a horizon"):
        function(lake, np.zeros(16, int), episodes=10)


def test_discounting_truncates_non_terminating_episodes_without_bias():
    env = mc.MDP.from_step(lambda *_: [(1, 0, 1, False)], start=0, actions=1)
    estimate = mc.evaluate(env, [0], gamma=0.9, episodes=10, seed=0)
    assert (estimate.value, estimate.truncated) == (pytest.approx(10, abs=1e-10), 10)
    assert mc.predict(env, [0], gamma=0.9, episodes=10, visits="every").v[0] == pytest.approx(
        10, abs=1e-10
    )


@pytest.mark.parametrize("function", [mc.evaluate, mc.predict])
def test_sampling_raises_if_an_episode_exceeds_max_steps(function):
    outcomes = [(1 - 1e-12, 0, 1, False), (1e-12, 0, 0, True)]
    with pytest.raises(ValueError, match="limit of 10,000,000 steps"):
        function(mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1), [0], episodes=1, seed=0)


@pytest.mark.parametrize("function", [mc.evaluate, mc.predict])
def test_sampling_memory_does_not_grow_with_episodes(function):
    def measure_peak_bytes(episode_count):
        tracemalloc.start()
        function(BLACKJACK, UNIFORM_POLICY, episodes=episode_count, seed=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1e7)
    assert measure_peak_bytes(2e8) < measure_peak_bytes(1e7) + 2**23
