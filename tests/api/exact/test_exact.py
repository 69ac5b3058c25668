"""The exact solutions, against known values and brute force."""

import math
import pkgutil
from itertools import product

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import sparse

import fastmc as mc
from fastmc.api import exact
from problems.small_mdps import (
    BLACKJACK,
    ONE_STATE_LOOP,
    SOFT_13,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_random_problem,
)
from tests.common import assert_sample_mean, seeds


@pytest.mark.parametrize(
    ("name", "gamma", "value"),
    [
        ("FrozenLake-v1", 1, 14 / 17),
        ("FrozenLake-v1", 0.99, 0.5420259),
        ("CliffWalking-v1", 1, -13),
        ("Taxi-v4", 1, 7.93),
    ],
)
def test_control_achieves_known_optima(name, gamma, value):
    env = load_gymnasium_mdp(name)
    optimum = mc.exact.control(env, gamma=gamma)
    assert env.start @ optimum.v == pytest.approx(value, abs=1e-7)
    assert mc.exact.evaluate(env, optimum.policy, gamma=gamma) == pytest.approx(value, abs=1e-7)


def test_evaluate_matches_known_values_of_the_uniform_policy():
    lake, cliff = load_gymnasium_mdp("FrozenLake-v1"), load_gymnasium_mdp("CliffWalking-v1")
    assert mc.exact.evaluate(lake, lake.uniform_policy()) == pytest.approx(0.0139398, abs=1e-7)
    assert mc.exact.evaluate(cliff, cliff.uniform_policy()) == pytest.approx(-65375.13, abs=0.01)


def test_control_breaks_ties_toward_termination():
    lake = load_gymnasium_mdp("FrozenLake-v1", is_slippery=False)
    optimum = mc.exact.control(lake)
    assert optimum.q[0].tolist() == [1, 1, 1, 1]
    assert mc.exact.evaluate(lake, optimum.policy) == 1
    left = np.zeros(16, int)
    with pytest.raises(ValueError, match="state 0, from which it never terminates"):
        mc.exact.evaluate(lake, left)
    assert np.isnan(mc.exact.predict(lake, left).v[0])
    assert mc.exact.regret(lake, left) == 1


def test_control_rejects_unbounded_values():
    env = mc.MDP.from_step(lambda _, action: [(1, 0, 1, action == 1)], start=0, actions=2)
    with pytest.raises(ValueError, match="unbounded"):
        mc.exact.control(env)
    assert mc.exact.control(env, gamma=0.5).v[0] == pytest.approx(2)


@given(seeds, strategies.sampled_from([0, 0.5, 1]), strategies.sampled_from([0, 0.3]))
def test_control_finds_the_best_of_all_policies(seed, gamma, epsilon):
    env, _, _ = make_random_problem(seed)
    rows = (1 - epsilon) * np.eye(len(env.actions)) + epsilon / len(env.actions)
    policies = product(range(len(env.actions)), repeat=len(env.states) - 1)
    optimal_v = np.max(
        [mc.exact.predict(env, rows[list(actions)], gamma=gamma).v for actions in policies], axis=0
    )
    np.testing.assert_allclose(
        mc.exact.control(env, gamma=gamma, epsilon=epsilon).v, optimal_v, atol=1e-9
    )


@given(seeds, strategies.integers(1, 4))
def test_evaluate_with_a_horizon_sums_over_every_path(seed, horizon):
    env, policy, _ = make_random_problem(seed)

    def compute_value(state, steps):
        return steps and sum(
            policy[state, action]
            * probability
            * (reward + (0 if terminated else 0.9 * compute_value(next_state, steps - 1)))
            for action in env.actions
            for probability, next_state, reward, terminated in env.outcomes(state, action)
        )

    value = mc.exact.evaluate(env, policy, start=0, gamma=0.9, horizon=horizon)
    assert value == pytest.approx(compute_value(0, horizon))


@pytest.mark.parametrize("mixing", [True, False])
def test_predict_satisfies_the_bellman_equation_on_large_systems(mixing):
    state_count, generator = 20_000, np.random.default_rng(0)
    states = np.arange(state_count)
    steps = (
        generator.integers(0, state_count, (2, state_count)) if mixing else np.array([[-1], [1]])
    )
    columns = np.clip(
        (states + steps) % state_count if mixing else states + steps, 0, state_count - 1
    ).ravel()
    P = sparse.coo_array(
        (np.full(2 * state_count, 0.5), (np.tile(states, 2), columns)), (state_count, state_count)
    )
    env = mc.MDP.from_arrays(P, np.ones((state_count, 1)), terminal=states[::1000])
    v = mc.exact.predict(env, env.uniform_policy()).v
    np.testing.assert_allclose(v, np.where(env.terminal, 0, 1 + P @ v), rtol=1e-9)


def test_diagnose_matches_known_variances():
    diagnosis = mc.exact.diagnose(BLACKJACK, STICK_20, behavior=UNIFORM_POLICY, start=SOFT_13)
    assert diagnosis.covered
    assert diagnosis.variance == pytest.approx({"ordinary": 10.1562126, "weighted": 9.578028})
    assert 1 / diagnosis.efficiency == pytest.approx(10.7905883)
    assert diagnosis.episodes_for(0.01, "ordinary") == 101_563
    on_policy = mc.exact.diagnose(BLACKJACK, STICK_20, behavior=STICK_20, start=SOFT_13)
    assert on_policy.variance["ordinary"] == pytest.approx(0.8734897)


@pytest.mark.parametrize(("left", "variance"), [(0.5, math.inf), (0.9, math.inf), (0.95, 1)])
def test_diagnose_finds_finite_variance_on_the_loop_only_above_nine_tenths(left, variance):
    diagnosis = mc.exact.diagnose(ONE_STATE_LOOP, [0], behavior=[[left, 1 - left]])
    assert diagnosis.value == pytest.approx(1)
    assert diagnosis.variance == pytest.approx({"ordinary": variance, "weighted": 0}, abs=1e-9)


def test_diagnose_reports_an_uncovered_target():
    diagnosis = mc.exact.diagnose(ONE_STATE_LOOP, [0], behavior=[1])
    assert not diagnosis.covered
    assert diagnosis.uncovered == "action 'left' in state 0"
    assert diagnosis.episodes_for(0.1) == math.inf


@given(seeds, strategies.sampled_from([0.8, 1]), strategies.sampled_from([None, 3]))
def test_diagnose_variances_match_the_sampled_errors(seed, gamma, horizon):
    env, target, behavior = make_random_problem(seed)
    options = {"behavior": behavior, "gamma": gamma, "horizon": horizon}
    variances = mc.exact.diagnose(env, target, **options).variance
    runs = mc.replicate(
        env, target, runs=400, episodes=2000, estimator=list(variances), seed=seed, **options
    )
    for name, variance in variances.items():
        assert_sample_mean(2000 * (runs.estimates[name][:, 0] - runs.exact) ** 2, variance)


def test_exact_has_no_module_that_shadows_a_function():
    modules = {module.name for module in pkgutil.iter_modules(exact.__path__)}
    assert modules
    assert not modules & set(exact.__all__)
    assert all(callable(getattr(mc.exact, name)) for name in mc.exact.__all__)
