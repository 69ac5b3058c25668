"""`distribution` and `exact.distribution`."""

import tracemalloc

import numpy as np
import pytest

import fastmc as mc
from problems.casino_strategies import COUNTER, SHOE
from problems.small_mdps import (
    STICK_20,
    load_gymnasium_mdp,
    make_one_state_mdp,
    make_random_problem,
)
from tests.common import assert_within_stderrs

LAKE = load_gymnasium_mdp("FrozenLake-v1")
LAKE_POLICY = mc.exact.control(LAKE, gamma=0.99).policy


@pytest.mark.parametrize(
    ("env", "policy", "spec"),
    [
        (mc.Blackjack("casino", 1.5), STICK_20, {}),
        (LAKE, LAKE_POLICY, {"gamma": 0.9}),
        (load_gymnasium_mdp("Taxi-v4"), None, {"horizon": 20}),
    ],
)
def test_distribution_matches_the_exact_distribution(env, policy, spec):
    policy = env.uniform_policy() if policy is None else policy
    exact = mc.exact.distribution(env, policy, **spec)
    result = mc.distribution(env, policy, episodes=1e6, seed=0, **spec)
    assert exact.mean == pytest.approx(mc.exact.evaluate(env, policy, **spec))
    assert (result.resolution, result.counts.sum()) == (0, 1e6)
    assert result == mc.distribution(env, policy, episodes=1e6, seed=0, threads=1, **spec)
    for sampled, expected in (result, exact), (result.lengths, exact.lengths):
        probabilities = expected.cdf(sampled.values)
        assert_within_stderrs(
            sampled.cdf(sampled.values),
            np.sqrt(probabilities * (1 - probabilities) / 1e6) + 2e-6,
            probabilities,
        )


def test_distribution_computes_cdf_quantile_and_cvar():
    result = mc.exact.distribution(
        make_one_state_mdp(
            [(0.1, -10, True), (0.4, 0.1 + 0.2, True), (0.2, 0.3, True), (0.3, 5, True)]
        )
    )
    assert result.values.tolist() == [-10, 0.3, 5]
    assert result.cdf([-11, -10, 0.3, 9]) == pytest.approx([0, 0.1, 0.7, 1])
    assert result.quantile([0, 0.1, 0.11, 1]).tolist() == [-10, -10, 0.3, 5]
    assert result.cvar([0, 0.1, 0.2, 1]) == pytest.approx([-10, -10, -4.85, result.mean])
    assert result.plot().collections
    with pytest.raises(ValueError, match="p must be from 0 to 1"):
        result.quantile(95)
    with pytest.raises(ValueError, match="too many values"):
        mc.exact.distribution(make_random_problem(0)[0], make_random_problem(0)[2], gamma=0.9)


@pytest.mark.long
def test_distribution_bins_many_values_in_bounded_memory():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, 1e6 + rng.random(), True), 1, states=1)
    peaks = []
    for episodes in 1e3, 2e7, 1e8:
        tracemalloc.start()
        result = mc.distribution(env, episodes=episodes, seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**26
    assert (result.resolution, len(result.values)) == (
        2**-31,
        4096,
    )  # Of 1e6, which is about 2**19.
    assert_within_stderrs(result.mean, 12**-0.5 / 1e4, 1e6 + 0.5)
    assert result.std == pytest.approx(12**-0.5, rel=2e-4)
    assert result.quantile(0.25) - 1e6 == pytest.approx(0.25, abs=2**-11)
    assert result.cvar(0.5) - 1e6 == pytest.approx(0.25, abs=1e-4)
    assert result.plot().patches


def test_distribution_matches_evaluate_on_logs_and_casinos():
    log = mc.simulate(mc.RandomWalk(), episodes=999, seed=0)
    result = mc.distribution(log, gamma=0.5)
    assert result.mean == pytest.approx(mc.evaluate(log, gamma=0.5).value)
    assert result.lengths.quantile(1) == log.longest
    result, estimate = (
        function(SHOE, COUNTER, episodes=1e6, seed=0) for function in (mc.distribution, mc.evaluate)
    )
    assert (result.mean, result.std) == pytest.approx((estimate.value, estimate.sd))
