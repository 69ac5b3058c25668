"""Monte Carlo control on long, non-terminating or truncated episodes: its policy and its errors."""

import numpy as np
import pytest

import fastmc as mc
from fastmc.api.adapters import get_adapter
from fastmc.backends.executor import Executor
from fastmc.kernels.random.streams import make_root_key
from fastmc.learners.budget import Budget
from fastmc.learners.monte_carlo import updaters
from fastmc.learners.monte_carlo.options import ControlOptions
from fastmc.learners.monte_carlo.schedule import StageSchedule
from fastmc.learners.monte_carlo.updaters import BatchUpdater, initialize_action_values
from problems.small_mdps import (
    load_gymnasium_mdp,
    make_chain_mdp,
    make_inventory_mdp,
    make_one_state_mdp,
)
from tests.common import assert_within_stderrs

METHODS = ["exploring_starts", "epsilon_soft", "off_policy"]
parametrize_method = pytest.mark.parametrize("method", METHODS)


def assert_q_within_stderr(solution, expected):
    """Check each q of `solution` that has a finite standard error against `expected`."""
    is_finite = np.isfinite(solution.q_stderr) & (solution.q_visits > 0)
    assert_within_stderrs(solution.q[is_finite], solution.q_stderr[is_finite], expected[is_finite])


@parametrize_method
@pytest.mark.parametrize("gamma", [0.99, 1.0])
@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1"]
)
@pytest.mark.long
def test_control_defaults_learn_the_untruncated_mdp(name, gamma, method):
    env = load_gymnasium_mdp(name)
    starts = env.start > 0
    solution = mc.control(env, episodes=5e6, method=method, gamma=gamma, seed=0)
    best = (
        mc.exact.control(env, gamma=gamma, epsilon=0.1 * (method == "epsilon_soft"))
        .v[starts]
        .mean()
    )
    expected = mc.exact.predict(env, solution.policy, gamma=gamma)
    tolerance = 0.02 if method != "off_policy" else 0.1 if "8x8" in name else 0.05
    if (name, gamma, method) == ("Taxi-v4", 0.99, "epsilon_soft"):
        tolerance = 0.03  # The best value is only 1.02. Over seeds, the regret is 1.1% ± 0.4%.
    assert expected.v[starts].mean() >= best - tolerance * abs(best)
    assert_q_within_stderr(solution, expected.q)


@pytest.mark.parametrize("batch", [1, 5000])
@parametrize_method
def test_q_stderr_covers_stale_returns_with_a_fixed_batch(method, batch):
    gamma = 0.5 if method == "off_policy" else 0.99  # Near 1, its ratios have infinite variance.
    lake = load_gymnasium_mdp("FrozenLake-v1")
    solution = mc.control(lake, episodes=300_000, method=method, batch=batch, gamma=gamma, seed=5)
    expected = mc.exact.predict(lake, solution.policy, gamma=gamma).q
    assert np.isfinite(solution.q_stderr[~lake.terminal]).any()
    assert not (np.abs(solution.q - expected) > 5 * solution.q_stderr + 1e-9).any()


@pytest.mark.parametrize("batch", [None, 1, 2000])
def test_q_stderr_covers_poor_early_policies_on_a_short_mdp(batch):
    lock = mc.MDP.from_step(
        lambda s, a: [(1, s + 1, a and s == 4, not a or s == 4)], start=0, actions=2
    )
    solution = mc.control(lock, episodes=100_000, initial=np.zeros(5), batch=batch, seed=0)
    assert solution.greedy.all()
    assert_q_within_stderr(solution, mc.exact.predict(lock, solution.policy).q)


@parametrize_method
@pytest.mark.parametrize("batch", [None, 1])
def test_control_with_a_horizon_compares_returns_of_equal_length(method, batch):
    env = make_one_state_mdp(*([(1, -cost, False)] for cost in (1, 2, 3)))
    for seed in range(10):
        solution = mc.control(
            env, episodes=20_000, method=method, horizon=20, batch=batch, seed=seed
        )
        assert solution.greedy.tolist() == [0]
    if batch is None:
        mean = solution.policy[0] @ [-1, -2, -3]
        assert_q_within_stderr(solution, np.array([[-1, -2, -3]]) + 19 * mean)


@pytest.mark.parametrize(
    ("name", "steps", "best"),
    [("inventory", 52, -773.794599), ("FrozenLake8x8-v1", 200, 0.9132202)],
)
@pytest.mark.parametrize("method", ["model", "exploring_starts"])
def test_control_with_a_horizon_approaches_the_time_dependent_optimum(name, steps, best, method):
    env = make_inventory_mdp() if name == "inventory" else load_gymnasium_mdp(name)
    solution = mc.control(
        env, method=method, episodes=5e6 if method != "model" else 2e4, horizon=steps, seed=0
    )
    assert mc.exact.regret(env, solution.greedy, horizon=steps) < 0.04 * abs(best)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("forward", [1.0, 0.1])
def test_control_learns_every_visited_state(method, forward):
    def step(state, action):
        return [(forward, state + 1, action, state == 29), (1 - forward, state, action, False)]

    corridor = mc.MDP.from_step(step, start=0, actions=2)
    solution = mc.control(corridor, method=method, episodes=50_000, gamma=0.9, seed=0)
    assert (solution.unvisited, solution.greedy.all()) == ([], True)


@pytest.mark.parametrize("name", ["CliffWalking-v1", "Taxi-v4"])
def test_off_policy_leaves_an_initial_policy_that_loops(name):
    for seed in range(3):
        solution = mc.control(
            load_gymnasium_mdp(name), method="off_policy", episodes=1e5, gamma=0.99, seed=seed
        )
        assert mc.exact.regret(load_gymnasium_mdp(name), solution.greedy, gamma=0.99) < 0.5


def test_control_leaves_a_state_with_a_rare_reward_undecided():
    env = make_one_state_mdp([(1, 1, True)], [(1e-7, 1e8, True), (1 - 1e-7, 0, True)])
    assert mc.control(env, episodes=1e6, seed=0).undecided == [0]


def test_control_rejects_an_mdp_with_no_optimal_policy():
    with pytest.raises(ValueError, match=r"no policy terminates with probability 1.*use a horizon"):
        mc.control(make_inventory_mdp(), episodes=10)
    with pytest.raises(ValueError, match="has an infinite return"):
        mc.control(make_one_state_mdp([(1, 1, False)], [(1, 0, True)]), episodes=10)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(("gamma", "horizon"), [(1.0, 3), (0.8, 4), (0.9, None)])
def test_batch_updater_matches_a_reference_loop(method, gamma, horizon):
    env = mc.MDP.from_step(
        lambda s, a: [(0.6, (s + a) % 3, s - a / 2, False), (0.3, 0, 1, False), (0.1, 0, -2, True)],
        start=0,
        actions=2,
    )
    arguments = {
        "behavior": None,
        "explore": "uniform",
        "start": None,
        "batch": 200,
        "budget": Budget(200, False),
        **dict.fromkeys(["step_size", "update", "on_step", "initial_values", "curve"]),
        "initial": [0, 1, 1],
    }
    options = ControlOptions(
        get_adapter(env), method=method, epsilon=0.4, gamma=gamma, horizon=horizon, **arguments
    )
    values = initialize_action_values(options, make_root_key(3))
    stage = StageSchedule(options).make_stage(0, 200)
    BatchUpdater(options, values, make_root_key(3)).run_stage(stage, Executor(1))
    # The same alias table and random streams give the same episodes.
    behavior = np.array([[0.8, 0.2], [0.2, 0.8], [0.2, 0.8]])
    log = mc.simulate(env, behavior, episodes=200, horizon=stage.limits.horizon, seed=3)
    sums, window = np.zeros((2, 6)), stage.discount.window
    for start, stop in zip(log.offsets[:-1], log.offsets[1:], strict=True):
        pairs, rewards = log.pairs[start:stop], log.rewards[start:stop]
        for t, pair in enumerate(pairs[: stage.limits.recorded_steps]):
            window_return = sum(
                gamma**k * reward for k, reward in enumerate(rewards[t : t + window])
            )
            ratios = [
                (behavior.flat[next_pair] > 0.5) / 0.8 for next_pair in pairs[t + 1 : t + window]
            ]
            weight = np.prod(ratios) if method == "off_policy" else pair not in pairs[:t]
            sums[:, pair] += weight * window_return, weight
    np.testing.assert_allclose(values.q, sums[0] / sums[1], atol=1e-9)


def test_control_decays_old_returns_on_a_deep_acyclic_mdp():
    solution = mc.control(make_chain_mdp(60), method="exploring_starts", episodes=5000, seed=0)
    np.testing.assert_allclose(solution.v, np.arange(60, 0, -1))


@parametrize_method
def test_sharded_accumulators_do_not_depend_on_the_thread_count(method, monkeypatch):
    monkeypatch.setattr(updaters, "_MIN_SHARDED_PAIRS", 1)
    monkeypatch.setattr(updaters, "_CHUNK_STEPS", 1 << 16)
    calls, accumulate = [], BatchUpdater._accumulate_sharded
    monkeypatch.setattr(
        BatchUpdater, "_accumulate_sharded", lambda *x: calls.append(accumulate(*x))
    )
    lake = load_gymnasium_mdp("FrozenLake-v1")
    one, two = (
        mc.control(lake, method=method, gamma=0.9, episodes=3e5, seed=0, threads=threads)
        for threads in (1, 2)
    )
    assert calls
    np.testing.assert_array_equal(one.q, two.q)
    assert_q_within_stderr(one, mc.exact.predict(lake, one.policy, gamma=0.9).q)
