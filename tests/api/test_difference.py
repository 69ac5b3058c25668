"""`difference`: two policies on common random numbers."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

import fastmc as mc
from fastmc.cli import reference_simulators
from problems.casino_strategies import COUNTER, H17, S17
from problems.small_mdps import BLACKJACK, UNIFORM_POLICY, load_gymnasium_mdp, make_random_problem
from tests.common import assert_within_stderrs, mark_long, seeds

LAKE = load_gymnasium_mdp("FrozenLake-v1")
LAKE_POLICY = mc.exact.control(LAKE, gamma=0.99).policy


def test_difference_halves_the_stderr_of_independent_runs():
    a, b, keywords = BLACKJACK.stick_on(16), BLACKJACK.stick_on(17), {"episodes": 1e6, "seed": 0}
    estimate = mc.difference(BLACKJACK, a, b, **keywords)
    assert_within_stderrs(estimate.value, estimate.stderr, mc.exact.difference(BLACKJACK, a, b))
    assert (
        estimate.stderr
        < math.hypot(*(mc.evaluate(BLACKJACK, policy, **keywords).stderr for policy in (a, b))) / 2
    )
    assert estimate == mc.difference(BLACKJACK, a, b, threads=1, **keywords)
    same = mc.difference(BLACKJACK, UNIFORM_POLICY, UNIFORM_POLICY, **keywords)
    assert (same.value, same.stderr) == (0, 0)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seeds)
def test_difference_matches_exact_on_random_mdps(seed):
    env, a, b = make_random_problem(seed)
    spec = [{"gamma": 0.9}, {"horizon": 3}, {}][seed % 3]
    estimate = mc.difference(env, a, b, episodes=3e5, seed=seed, **spec)
    assert_within_stderrs(estimate.value, estimate.stderr, mc.exact.difference(env, a, b, **spec))


def test_difference_widens_the_stderr_for_a_rare_outcome():
    def list_outcomes(_, action):
        return [(1e-9, None, 1e9 * (1 - 2 * action), True), (1 - 1e-9, None, 0.0, True)]

    estimate = mc.difference(
        mc.MDP.from_step(list_outcomes, start=0, actions=2), [0], [1], episodes=1e6, seed=0
    )
    assert (estimate.value, estimate.stderr > 1) == (0, True)


def step_with_array_state(stock, action, rng):
    stock = stock + np.array([rng.random(), 1.0])
    return stock, stock[0] * (1 + 0.01 * action), stock[1] > 2 + action


@pytest.mark.parametrize("kind", ["compiled", "python", mark_long("arrays")])
def test_difference_matches_exact_on_simulators(kind):
    if kind == "arrays":
        env = mc.Simulator(
            lambda rng: np.zeros(2), step_with_array_state, 2, lambda stock: 0, states=1
        )
        estimate = mc.difference(env, [1], [0], episodes=1001, seed=0)
        assert_within_stderrs(estimate.value, estimate.stderr, 1.01 * 5 - 3)
        assert estimate.stderr < 0.02
        return
    env = (
        reference_simulators.make_frozen_lake()
        if kind == "compiled"
        else mc.Simulator.from_gymnasium("FrozenLake-v1")
    )
    keywords = {"episodes": 1e5 if kind == "compiled" else 1500, "horizon": 30, "seed": 0}
    estimate = mc.difference(env, LAKE_POLICY, 0.98 * LAKE_POLICY + 0.005, **keywords)
    exact = mc.exact.difference(LAKE, LAKE_POLICY, 0.98 * LAKE_POLICY + 0.005, horizon=30)
    assert_within_stderrs(estimate.value, estimate.stderr, exact)
    assert estimate.stderr < 0.8 * mc.evaluate(env, LAKE_POLICY, **keywords).stderr
    assert 0 < estimate.truncated < estimate.episodes


def test_difference_matches_exact_in_a_casino():
    estimate = mc.difference(mc.Casino(), S17, H17, episodes=1e7, seed=0)
    assert_within_stderrs(
        estimate.value, estimate.stderr, mc.exact.difference(mc.Casino(), S17, H17)
    )
    assert estimate.stderr < 1e-4
    casino = mc.Casino(1, 52)
    paired = mc.difference(casino, COUNTER, S17, episodes=1e7, seed=0)
    a, b = (
        mc.evaluate(casino, policy, episodes=3e7, seed=seed)
        for seed, policy in enumerate([COUNTER, S17])
    )
    assert_within_stderrs(
        paired.value, math.hypot(paired.stderr, a.stderr, b.stderr), a.value - b.value
    )
