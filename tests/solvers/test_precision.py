"""The exact solvers have a relative error below 1e-8, or raise an error."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.sparse import coo_array

import fastmc as mc
from fastmc.solvers import linear_system, policy_iteration
from problems.small_mdps import (
    BLACKJACK,
    load_gymnasium_mdp,
    make_inventory_mdp,
    make_one_state_mdp,
    make_random_problem,
)
from tests.common import ROOT, seeds
from tests.solvers import rational_solver


def approx(value, rel=1e-8):
    return pytest.approx(value, rel=rel, abs=0)


def make_biased_walk(length, quit_reward=None):
    """Return a walk that moves up with probability 0.4, to a reward of 1. Action 1 quits."""

    def step(state, action):
        is_top = state + 1 == length
        walk = [(0.4, state + 1, float(is_top), is_top), (0.6, max(state - 1, 0), 0.0, False)]
        return [(1, state, quit_reward, True)] if action else walk

    return mc.MDP.from_step(step, start=0, actions=1 if quit_reward is None else 2)


def make_stiff_mdp(seed, states, actions=2):
    """Return an MDP whose probabilities span 18 orders of magnitude, so episodes can be long."""
    rng = np.random.default_rng(seed)
    P = 10 ** rng.uniform(-12, 0, (states + 1, actions, states + 1))
    P[..., -1] *= 10 ** rng.uniform(-6, 0)
    R = -rng.random(P.shape)
    P /= P.sum(axis=2, keepdims=True)
    return mc.MDP.from_arrays(P, R, terminal=[states], layout="states_first")


@pytest.mark.parametrize("length", [100, 1000])
def test_evaluate_handles_walk_of_1e18_steps(length):
    assert mc.exact.evaluate(make_biased_walk(length), lambda _: 0) == approx(1)


def test_evaluate_rejects_ill_conditioned_walk():
    with pytest.raises(ValueError, match="too rarely"):
        mc.exact.evaluate(make_biased_walk(3000), lambda _: 0)


def test_evaluate_handles_rarely_terminating_policy():
    cliff, policy = (
        load_gymnasium_mdp("CliffWalking-v1"),
        np.tile([0.025, 0.025, 0.025, 0.925], (48, 1)),
    )
    expected = float(rational_solver.evaluate_policy(cliff, policy, 1)[36])
    assert expected == approx(-6.19e19, 1e-3)
    assert mc.exact.evaluate(cliff, policy) == approx(expected)
    assert mc.exact.regret(cliff, policy) == approx(-expected)


@given(seeds, strategies.sampled_from([1.0, 1 - 1e-12, 0.9]), strategies.sampled_from([None, 9]))
def test_evaluate_matches_rational_arithmetic(seed, gamma, horizon):
    env = make_stiff_mdp(seed, 5)
    policy = np.random.default_rng(seed).dirichlet([0.3, 0.3], 6)
    expected = env.start @ np.array(
        rational_solver.evaluate_policy(env, policy, gamma, horizon), float
    )
    assert mc.exact.evaluate(env, policy, gamma=gamma, horizon=horizon) == approx(expected)


@given(seeds, strategies.sampled_from([1.0, 1 - 1e-9]))
def test_control_matches_rational_arithmetic(seed, gamma):
    env = make_stiff_mdp(seed, 3)
    expected = np.array(rational_solver.compute_optimal_values(env, gamma), float)
    assert mc.exact.control(env, gamma=gamma).v == approx(expected)


@given(seeds, strategies.sampled_from([1e-2, 1e-9, 1e-20]))
def test_linear_system_matches_dense_elimination(seed, exit_probability):
    rng, size = np.random.default_rng(seed), 400
    rows = np.repeat(np.arange(size), 3)
    columns = (rows + np.tile([1, -1, 0], size) + (rng.random(3 * size) < 0.02) * 77) % size
    exits = exit_probability * (np.arange(size) % 50 == 0)
    probabilities = (rng.dirichlet(np.ones(3), size) * (1 - exits[:, None])).ravel()
    system, constant = (
        linear_system.LinearSystem(rows, columns, probabilities, exits),
        1.0 * (np.arange(size) == 0),
    )
    assert system.solve(constant) == approx(
        linear_system._invert_dense(system.to_dense(), exits) @ constant
    )


@pytest.mark.parametrize("horizon", [10_000_001, 10**9, 10**15])
def test_evaluate_handles_huge_horizon(horizon):
    env = make_one_state_mdp([(1e-8, 1, True), (1 - 1e-8, 0, False)])
    assert mc.exact.evaluate(env, [0], horizon=horizon) == approx(
        -np.expm1(horizon * np.log1p(-1e-8))
    )


def test_regret_rejects_infeasible_horizon():
    env = make_one_state_mdp([(1, 1, False)], [(1, 2, False)])
    with pytest.raises(ValueError, match="horizon of 1,000,000,000,000 steps is too long"):
        mc.exact.regret(env, [0], horizon=10**12)


def test_control_finds_small_gain_beside_huge_value():
    R = np.array([[0, 0.05], [-1e9, -1e9], [0, 0]])
    env = mc.MDP.from_arrays(np.tile([0.0, 0, 1], (3, 2, 1)), R, terminal=[2], start=0)
    assert mc.exact.control(env).greedy[0] == 1
    assert mc.exact.regret(env, [0, 0, 0]) == approx(0.05)
    assert mc.compare(env, [0, 0, 0]).outliers == [0]


@pytest.mark.parametrize(("offset", "gamma"), [(1e9, 0.99), (1e6, 0.9999)])
@pytest.mark.parametrize("seed", range(5))
def test_control_is_invariant_to_reward_offset(offset, gamma, seed):
    rng = np.random.default_rng(seed)
    P, R = rng.dirichlet(np.ones(30), (30, 4)), rng.normal(size=(30, 4))
    original_env, offset_env = (mc.MDP.from_arrays(P, R + x) for x in (0, offset))
    greedy = mc.exact.control(original_env, gamma=gamma).greedy
    np.testing.assert_array_equal(mc.exact.control(offset_env, gamma=gamma).greedy, greedy)
    regrets = [
        mc.exact.regret(env, np.zeros(30), gamma=gamma) for env in (original_env, offset_env)
    ]
    assert regrets[1] == approx(regrets[0], 1e-4)


def test_control_finds_gain_in_very_long_episodes():
    env = make_one_state_mdp([(1, 1, True)], [(1e-15, 2, True), (1 - 1e-15, 0, False)])
    assert mc.exact.control(env).v == approx([2])
    assert mc.exact.control(make_biased_walk(100, quit_reward=0.5)).v[0] == approx(1)


@pytest.mark.parametrize("horizon", [None, 5])
def test_diagnose_resolves_small_variance_beside_large_mean(horizon):
    env = make_one_state_mdp([(0.5, 1e9 - 1, True), (0.5, 1e9 + 1, True)])
    assert mc.exact.diagnose(env, [0], horizon=horizon).variance == {"ordinary": 1, "weighted": 1}


@pytest.mark.parametrize("slip", [0.0, 0.1])
def test_policy_iteration_needs_few_evaluations_on_long_chain(monkeypatch, slip):
    size, order = 16_000, np.random.default_rng(0).permutation(16_000)

    def step(label, action):
        state = int(order[label])
        forward = (
            1 - slip,
            int(labels[(state + 1) % size]),
            float(state + 1 == size),
            state + 1 == size,
        )
        return (
            [forward, (slip, int(labels[max(state - 1, 0)]), 0, False)]
            if action
            else [(1, 0, 0, True)]
        )

    labels, evaluations, original = (
        np.argsort(order),
        [],
        policy_iteration._PolicyIteration._evaluate_policy,
    )
    env = mc.MDP.from_step(step, start=int(labels[0]), actions=2)
    monkeypatch.setattr(
        policy_iteration._PolicyIteration,
        "_evaluate_policy",
        lambda *a: evaluations.append(1) or original(*a),
    )
    assert mc.exact.control(env).v == approx(np.ones(size))
    assert len(evaluations) < 6


def make_large_grid(side=700):
    """Return a random walk on a grid, whose LU factorization takes seconds."""
    states = np.arange(side * side)
    moves = np.stack([(states + step) % len(states) for step in (1, -1, side, -side)], axis=1)
    P = coo_array((np.full(moves.size, 0.25), (np.repeat(states, 4), moves.ravel())))
    return mc.MDP.from_arrays(P, np.ones((len(states), 1)), terminal=[0])


@pytest.mark.long
def test_factorization_is_interruptible():
    code = (
        "import signal, fastmc as mc; from scipy.sparse import linalg\n"
        "from tests.solvers.test_precision import make_large_grid\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "factor, env = linalg.splu, make_large_grid()\n"
        "linalg.splu = lambda m: (print(flush=True), factor(m), print('factored', flush=True))[1]\n"
        "mc.exact.evaluate(env, env.uniform_policy())"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        time.sleep(0.2)
        child.send_signal(signal.SIGINT)
        stdout, stderr = child.communicate(timeout=60)
    assert "KeyboardInterrupt" in stderr
    assert "factored" not in stdout


@pytest.mark.parametrize(
    ("name", "steps", "optimal_value"),
    [
        ("FrozenLake-v1", 20, 0.1991327),
        ("FrozenLake-v1", 100, 0.7441903),
        ("FrozenLake8x8-v1", 200, 0.9132202),
        ("inventory", 52, -773.794599),
    ],
)
def test_limited_matches_reference_values(name, steps, optimal_value):
    env = make_inventory_mdp() if name == "inventory" else load_gymnasium_mdp(name)
    limited, policy = env.limited(steps), mc.exact.control(env, gamma=0.99).policy
    assert limited.start @ mc.exact.control(limited).v == approx(optimal_value, 3e-7)
    value = mc.exact.evaluate(env, policy, horizon=steps)
    assert mc.exact.regret(env, policy, horizon=steps) == pytest.approx(
        optimal_value - value, abs=1e-6
    )
    assert mc.exact.evaluate(limited, np.repeat(policy, steps, axis=0)) == approx(value)


@given(seeds, strategies.integers(1, 6))
def test_limited_equals_finite_horizon(seed, steps):
    env, target, _ = make_random_problem(seed)
    limited = env.limited(steps)
    assert limited.states[-1] == (env.states[-1], steps)
    assert mc.exact.regret(limited, lambda state: target[state[0]], gamma=0.9) == pytest.approx(
        mc.exact.regret(env, target, gamma=0.9, horizon=steps)
    )


def test_learning_curve_uses_start_of_solution():
    solution = mc.control(BLACKJACK, episodes=300, start=(13, 2, True), seed=0)
    regrets = [
        mc.exact.regret(BLACKJACK, solution.greedy, start=start) for start in ((13, 2, True), None)
    ]
    assert mc.exact.learning_curve(solution)[-1] == regrets[0] != regrets[1]
