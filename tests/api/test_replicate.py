"""`replicate`: many independent runs in one call."""

import math

import numpy as np
import pytest
from hypothesis import given, strategies

import fastmc as mc
from problems.small_mdps import (
    BLACKJACK,
    ONE_STATE_LOOP,
    SOFT_13,
    SOFT_13_VALUE,
    STICK_20,
    UNIFORM_POLICY,
    make_random_problem,
)
from tests import reference_implementation
from tests.common import ESTIMATORS, assert_sample_mean, assert_within_stderrs, seeds

FIGURE_5_3_KEYWORDS = {
    "start": SOFT_13,
    "behavior": UNIFORM_POLICY,
    "estimator": ["ordinary", "weighted"],
    "seed": 0,
}


@given(seeds, strategies.sets(strategies.integers(1, 127)))
def test_replicate_checkpoint_uses_the_first_episodes_of_the_run(seed, counts):
    env, target, behavior = make_random_problem(seed)
    counts, options = [*sorted(counts), 128], {"behavior": behavior, "gamma": 0.9, "seed": seed}
    result = mc.replicate(env, target, runs=1, episodes=counts, estimator=ESTIMATORS, **options)
    episodes = reference_implementation.split_episodes(
        mc.simulate(env, behavior, episodes=128, seed=seed), target
    )
    for name in ESTIMATORS:
        expected = [
            reference_implementation.evaluate(episodes[:count], name, 0.9)[0] for count in counts
        ]
        np.testing.assert_allclose(result.estimates[name][0], expected, atol=1e-12)


def test_replicate_matches_the_exact_error_curves():
    counts = np.array([1, 10, 100, 1000, 10_000])
    result = mc.replicate(BLACKJACK, STICK_20, runs=20_000, episodes=counts, **FIGURE_5_3_KEYWORDS)
    assert result.exact == pytest.approx(SOFT_13_VALUE)
    assert_within_stderrs(
        result.mse["ordinary"], result.mse_stderr["ordinary"], 10.1562126 / counts
    )
    assert_within_stderrs(result.bias["ordinary"], result.bias_stderr["ordinary"], 0)
    mse, stderr = result.mse["weighted"][[0, -1]], result.mse_stderr["weighted"][[0, -1]]
    assert_within_stderrs(mse, stderr, [0.1923483, 9.578028e-4])
    for name, estimates in result.estimates.items():
        np.testing.assert_allclose(result.variance[name], estimates.var(axis=0, ddof=1))
        assert_sample_mean(
            np.abs(estimates[:, -1] - result.exact) < 1.96 * result.stderr[name][:, -1], 0.95
        )


def test_replicate_records_every_count_at_any_thread_count():
    options = {"runs": 100, "episodes": range(1, 10_001), **FIGURE_5_3_KEYWORDS}
    one, two = (mc.replicate(BLACKJACK, STICK_20, threads=threads, **options) for threads in (1, 2))
    assert one.estimates["weighted"].shape == (100, 10_000)
    np.testing.assert_array_equal(one.estimates["weighted"], two.estimates["weighted"])
    # Each term is one episode's importance ratio times its return.
    terms = np.diff(one.estimates["ordinary"] * one.episodes)
    assert set(np.abs(terms).round(6).ravel()) <= {0, *(2**k for k in range(20))}


def test_replicate_early_checkpoints_do_not_favor_short_episodes():
    outcomes = [(0.95, 0, 1, False), (0.05, 0, 1, True)]
    env = mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1)
    result = mc.replicate(env, [0], runs=20_000, episodes=[1, 2, 5, 33], seed=0)
    assert_within_stderrs(result.bias["weighted"], result.bias_stderr["weighted"], 0)


def test_replicate_weighted_estimate_of_the_loop_jumps_to_one():
    options = {
        "behavior": ONE_STATE_LOOP.uniform_policy(),
        "estimator": ["ordinary", "weighted"],
        "seed": 0,
    }
    result = mc.replicate(ONE_STATE_LOOP, [0], runs=50, episodes=range(1, 500), **options)
    np.testing.assert_array_equal(result.estimates["weighted"], result.estimates["ordinary"] > 0)
    assert result.mse_stderr["ordinary"][-1] == math.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [10, 5]}, "strictly increasing"),
        ({"episodes": []}, "strictly increasing"),
        ({"runs": 0}, "runs must be"),
        ({"estimator": []}, "estimator must be"),
        ({"runs": 1e9, "episodes": range(1, 10**9)}, "GiB of memory"),
    ],
)
def test_replicate_names_an_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        mc.replicate(BLACKJACK, STICK_20, **{"runs": 2, "episodes": 10} | options)
