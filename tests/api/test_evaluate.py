"""`evaluate` with a target standard error."""

import math

import numpy as np
import pytest

import fastmc as mc
from fastmc.cli import reference_simulators
from problems.casino_strategies import COUNTER, SHOE
from problems.small_mdps import (
    BLACKJACK,
    ONE_STATE_LOOP,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_one_state_mdp,
)
from tests.common import assert_within_stderrs

LAKE = load_gymnasium_mdp("FrozenLake-v1")
LAKE_POLICY = mc.exact.control(LAKE, gamma=0.99).policy
RARE_REWARD = make_one_state_mdp([(1e-4, 1.0, True), (1 - 1e-4, 0.0, True)])
STDERR_CASES = {
    "cards": ((BLACKJACK, STICK_20), {}, 0.01),
    "off-policy": ((BLACKJACK, STICK_20), {"behavior": UNIFORM_POLICY}, 0.02),
    "rare": ((RARE_REWARD,), {}, 1e-5),
    "simulator": ((reference_simulators.make_frozen_lake(), LAKE_POLICY), {}, 0.001),
    "casino": ((SHOE, COUNTER), {}, 0.01),
}


@pytest.mark.parametrize(
    ("arguments", "options", "stderr"), STDERR_CASES.values(), ids=STDERR_CASES
)
@pytest.mark.long
def test_evaluate_reaches_the_target_stderr_with_valid_intervals(arguments, options, stderr):
    seed_count = 60 if arguments[0] is SHOE else 200
    runs = [
        mc.evaluate(*arguments, stderr=stderr, seed=seed, **options) for seed in range(seed_count)
    ]
    reference = mc.evaluate(*arguments, episodes=200 * runs[0].episodes, seed=999, **options)
    required_episodes = reference.episodes * (reference.stderr / stderr) ** 2
    assert max(run.stderr for run in runs) <= stderr
    assert np.quantile([run.episodes for run in runs], 0.9) < 1.3 * required_episodes
    coverage = np.mean([abs(run.value - reference.value) < 1.96 * run.stderr for run in runs])
    assert_within_stderrs(coverage, math.sqrt(0.95 * 0.05 / seed_count), 0.95)
    assert runs[0] == mc.evaluate(*arguments, stderr=stderr, seed=0, threads=1, **options)


def test_evaluate_continues_past_a_spuriously_zero_stderr():
    def step(state, action, rng):
        return state, float(rng.random() < 1e-5), True

    estimate = mc.evaluate(mc.Simulator(lambda rng: 0, step, 1, states=1), stderr=1e-6, seed=0)
    assert_within_stderrs(estimate.value, estimate.stderr, 1e-5)
    assert mc.evaluate(make_one_state_mdp([(1, 3.0, True)]), stderr=1e-9).stderr == 0


def test_evaluate_stops_if_the_target_stderr_is_unreachable():
    keywords = {
        "behavior": ONE_STATE_LOOP.uniform_policy(),
        "estimator": "ordinary",
        "stderr": 0.01,
        "seed": 0,
    }
    assert "infinite variance" in mc.evaluate(ONE_STATE_LOOP, [0], **keywords).reason
    constant_reward = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, 0.0 * rng.random(), True), 1, states=1
    )
    assert mc.evaluate(constant_reward, stderr=0.01).stderr == math.inf
    assert mc.evaluate(BLACKJACK, STICK_20, stderr=1e-5, episodes=5000).episodes == 5000
    with pytest.raises(ValueError, match="would take about"):
        mc.evaluate(BLACKJACK, STICK_20, stderr=1e-12)
    with pytest.raises(ValueError, match="stderr must be a number above 0"):
        mc.evaluate(BLACKJACK, STICK_20, stderr=0)
