"""`control` under default settings, on problems with rare outcomes, deadlines or hidden state."""

import gc
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings

import fastmc as mc
from fastmc.core.policy import make_epsilon_greedy_policy
from fastmc.solvers.policy_evaluation import evaluate_policy
from problems import control_families as families
from problems.small_mdps import load_gymnasium_mdp, make_one_state_mdp, make_random_problem
from tests.common import assert_within_stderr, assert_within_stderrs, seeds


def rebuild_simulator(simulator, **options):
    arguments = {"states": len(simulator.states), "parameters": simulator.parameters}
    return mc.Simulator(actions=len(simulator.actions), **simulator.functions | arguments | options)


@pytest.mark.parametrize("name", ["Taxi-v4", "FrozenLake8x8-v1"])
def test_control_solves_a_long_mdp(name):
    solution = mc.control(load_gymnasium_mdp(name), gamma=0.99, steps=1e6, seed=0)
    assert solution.parameters["method"] == "model"
    best = mc.exact.control(load_gymnasium_mdp(name), gamma=0.99)
    regret = mc.exact.regret(load_gymnasium_mdp(name), solution.greedy, gamma=0.99)
    assert regret <= (0.005 * best.v @ load_gymnasium_mdp(name).start if "Lake" in name else 1e-9)
    exact = mc.exact.predict(load_gymnasium_mdp(name), solution.greedy, gamma=0.99).q
    is_sampled = solution.q_visits >= 100
    errors = solution.q_stderr[is_sampled] + 1e-5
    assert_within_stderrs(solution.q[is_sampled], errors, exact[is_sampled])


@pytest.mark.parametrize(
    ("options", "long_method", "short_method"),
    [
        ({}, "model", "exploring_starts"),
        ({"curve": [10, 100]}, "model", "exploring_starts"),
        ({"initial": lambda state: 0}, "model", "exploring_starts"),
        ({"explore": "focused"}, "exploring_starts", "exploring_starts"),
        ({"batch": 1}, "exploring_starts", "exploring_starts"),
        ({"epsilon": 0.2}, "epsilon_soft", "epsilon_soft"),
    ],
)
def test_control_method_is_selected_only_by_its_own_keywords(options, long_method, short_method):
    for env, method in (
        (load_gymnasium_mdp("FrozenLake-v1"), long_method),
        (mc.Blackjack(), short_method),
    ):
        assert mc.control(env, episodes=100, seed=0, **options).parameters["method"] == method


def test_control_curve_leaves_the_model_method_unchanged():
    member = families.make_river(30, 0.99)
    call = {"steps": 1e6, "gamma": 0.99, "seed": 0}
    unrecorded = mc.control(member.simulator, **call)
    recorded = mc.control(member.simulator, curve=[0, 10, 100, 900_000], **call)
    np.testing.assert_array_equal(recorded.q, unrecorded.q)
    assert member.compute_regret(recorded.greedy) == pytest.approx(0, abs=1e-9)
    # Episodes take 600 steps, so the budget never reaches the last count.
    assert recorded.curve.episodes.tolist() == [0, 10, 100]
    assert recorded.curve.steps[0] == 0
    assert recorded.curve.steps[1] <= 10 * 600 < recorded.curve.steps[2] <= 100 * 600


def test_control_curves_of_an_episode_budget_share_their_counts():
    runs = [
        mc.control(load_gymnasium_mdp("FrozenLake-v1"), episodes=2000, seed=seed)
        for seed in range(2)
    ]
    regrets = mc.exact.learning_curve(runs)
    assert runs[0].curve.episodes[-1] == 2000
    assert regrets[:, -1].tolist() == [
        mc.exact.regret(load_gymnasium_mdp("FrozenLake-v1"), x.greedy) for x in runs
    ]


@pytest.mark.parametrize(("step_count", "initial_action"), [(300, 1), (3000, 1), (1e6, 0)])
def test_control_returns_the_better_of_initial_and_learned(step_count, initial_action):
    member = families.make_river(30, 0.99)
    initial = [initial_action] * 30
    solution = mc.control(member.simulator, steps=step_count, gamma=0.99, initial=initial, seed=0)
    assert solution.parameters["method"] == "model"
    assert member.compute_regret(solution.greedy) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("horizon", [None, 100])
@pytest.mark.parametrize("is_trap", [False, True])
def test_planning_is_unaffected_by_a_large_penalty(horizon, is_trap):
    def list_outcomes(state, action):
        if state == 6:
            return [(1, 6, -1e5, True)]
        if action == 2:
            return [(1, 6, 0, False)] if is_trap else [(1, state, -1e5, False)]
        if action == 0:
            return [(1, max(state - 1, 0), 0.005 * (state == 0), False)]
        moves = (0.35, 1), (0.6, 0), (0.05, -1)
        return [(p, min(max(state + move, 0), 5), state == 5, False) for p, move in moves]

    member = families.FamilyMember(7, 3, list_outcomes, 0.9)
    solution = mc.control(member.simulator, gamma=0.9, horizon=horizon, steps=1e6, seed=0)
    assert (solution.greedy[:6].tolist(), solution.undecided) == ([1] * 6, [])
    assert member.compute_value(lambda state: 1) == pytest.approx(2.02, abs=0.005)
    assert_within_stderr(solution.estimate, member.compute_value(lambda state: 1))


def test_planning_looks_ahead_a_long_horizon():
    def list_outcomes(stage, advances):
        if stage == 50 or not advances:
            return [(1, stage, 1 + (stage == 50), False)]
        return [(0.01, stage + 1, 0, False), (0.99, stage, 0, False)]

    member = families.FamilyMember(51, 2, list_outcomes, 1.0)
    solution = mc.control(member.simulator, horizon=50_000, steps=1e6, seed=0)
    assert solution.greedy[:50].all()
    assert_within_stderr(solution.estimate, 2 * (50_000 - 50 * 100))


@given(seeds)
@settings(max_examples=10)
def test_control_of_a_log_is_the_optimum_of_its_empirical_mdp(seed):
    env, _, behavior = make_random_problem(seed)
    log = mc.simulate(env, behavior, episodes=2000, horizon=4, seed=seed)
    fitted = mc.MDP.from_episodes(log)
    solution = mc.control(log, gamma=0.9)
    is_visited = fitted.visits > 0
    np.testing.assert_array_equal(solution.q_visits, fitted.visits)
    exact = mc.exact.control(fitted, gamma=0.9).q
    np.testing.assert_allclose(solution.q[is_visited], exact[is_visited], atol=1e-5)


def test_control_of_a_log_keeps_truncated_steps():
    env = make_one_state_mdp([(0.9, 1, False), (0.1, 1, True)], [(1, 8.5, True)])
    log = mc.simulate(env, [[0.5, 0.5]], episodes=50_000, horizon=2, seed=0)
    log = mc.read_episodes(log.to_frame().drop(columns="next_state"))
    solution = mc.control(log)
    assert solution.greedy.tolist() == [0]
    assert solution.v[0] == pytest.approx(mc.exact.control(mc.MDP.from_episodes(log)).v[0])
    assert_within_stderrs(solution.v[0], solution.q_stderr[0, 0], 10)


def test_control_of_a_log_has_no_finite_error_if_truncated_episodes_differ():
    rng = np.random.default_rng(0)
    lifetimes = rng.geometric(np.where(rng.random(20_000) < 0.04, 0.005, 0.5))
    lengths = lifetimes.clip(max=24)
    frame = pd.DataFrame({"episode": np.arange(20_000).repeat(lengths), "state": 0, "action": 0})
    is_last, is_truncated = frame.episode.diff(-1) != 0, (lifetimes > 24).repeat(lengths)
    frame = frame.assign(
        reward=10, truncated=is_last & is_truncated, terminated=is_last & ~is_truncated
    )
    solution = mc.control(mc.read_episodes(frame))
    assert ("not Markov" in solution.reason, solution.q_stderr.item()) == (True, np.inf)


def compute_offer_value(day_count):
    value = 0.0
    for _ in range(day_count):
        value = np.maximum(np.arange(21), value).mean()
    return value


def reset_offer(rng):
    return 0, rng.integers(21)


def step_offer(state, accepts, rng):
    day, offer = state
    price = (1, 1, 1, 1, 1, 1, 1, 1, 1, 1)[day]  # Raises after the time limit.
    return (day + 1, rng.integers(21)), 1.0 * price * offer * accepts, accepts == 1


@pytest.mark.parametrize(
    ("options", "step_count"),
    [
        ({"states": (10, 21)}, 1e6),
        ({"states": (11, 21)}, 1e6),
        ({"states": (10, 21), "compiled": False}, 2e5),
    ],
)
def test_control_honors_an_observed_deadline(options, step_count):
    env = mc.Simulator(reset_offer, step_offer, 2, time_limit=10, **options)
    solution = mc.control(env, steps=step_count, seed=0)
    assert compute_offer_value(10) == pytest.approx(17.57, abs=0.005)
    value = 0.0
    for accepts in solution.greedy.reshape(-1, 21)[9::-1]:
        value = np.where(accepts, np.arange(21), value).mean()
    assert value == pytest.approx(compute_offer_value(10), rel=0.005)
    assert_within_stderrs(solution.q[0, 0], solution.q_stderr[0, 0], compute_offer_value(9))


def test_control_honors_a_deadline_that_is_observed_only_on_the_last_day():
    def observe(state):
        return int(state[0] == 2), state[1]

    env = mc.Simulator(
        reset_offer, step_offer, 2, observe, states=(2, 21), time_limit=3, compiled=False
    )
    assert mc.control(env, steps=3e4, seed=0).greedy.reshape(2, 21)[1, 1:].all()


def test_log_estimates_honor_an_observed_deadline():
    env = mc.Simulator(reset_offer, step_offer, 2, states=(10, 21), time_limit=10)
    log = mc.simulate(env, np.tile([0.8, 0.2], (210, 1)), episodes=50_000, seed=0)
    solution = mc.control(log, horizon=10)
    assert solution.greedy.reshape(10, 21)[9, 1:].all()
    estimate = mc.evaluate(log, lambda state: int(state[0] == 9), estimator="model", horizon=10)
    assert_within_stderr(estimate, 10)


def test_control_has_no_finite_error_for_a_return_that_passes_the_reachable_states():
    env = mc.MDP.from_step(
        lambda s, a: [(1, min(max(s + 2 * a - 1, 0), 19), a, False)], start=0, actions=2
    )
    solution = mc.control(env, horizon=5, steps=1e4, seed=0)
    exact = mc.exact.predict(env, solution.greedy, horizon=5).q
    is_finite = np.isfinite(solution.q_stderr)
    assert is_finite[0].all()
    np.testing.assert_allclose(solution.q[is_finite], exact[is_finite])


def test_control_rejects_a_resumed_step_that_leaves_the_states():
    simulator = families.make_river(30, 0.99).simulator
    with pytest.raises(ValueError, match="outside states="):
        mc.control(rebuild_simulator(simulator, states=25), gamma=0.9, steps=1e6, seed=0)


def step_lottery(state, action, rng):
    rng.random()
    return 0, 1.0 if action == 0 else 2e4 * (rng.random() < 1e-4), True


def test_control_keeps_sampling_an_action_that_has_paid_nothing():
    env = mc.Simulator(lambda rng: 0, step_lottery, 2, states=1)
    for seed in range(20):
        solution = mc.control(env, steps=1e6, seed=seed)
        assert solution.greedy[0] == 1 or solution.undecided == [0]


def make_ring(loss):
    def list_outcomes(state, is_risky):
        rewards = [(1e-4, -loss), (1 - 1e-4, 1.5)] if is_risky else [(1, 1)]
        return [(p, (state + 1) % 20, reward, False) for p, reward in rewards]

    return families.FamilyMember(20, 2, list_outcomes, 0.95)


def step_ring(state, is_risky, rng):
    rng.random()
    reward = (-2e4 if rng.random() < 1e-4 else 1.5) if is_risky else 1.0
    return (state + 1) % 20, reward, False


@pytest.mark.parametrize("kind", ["mdp", "simulator"])
def test_control_allows_for_a_loss_that_only_other_states_have_shown(kind):
    member = make_ring(2e4)
    env = member.mdp if kind == "mdp" else mc.Simulator(lambda rng: 0, step_ring, 2, states=20)
    for seed in range(10):
        solution = mc.control(env, gamma=0.95, steps=1e6, seed=seed)
        assert solution.in_doubt[solution.greedy == 1].all()
        expected = member.compute_value(solution.greedy)
        assert abs(solution.estimate.value - expected) <= 4 * solution.estimate.stderr + 1e-9


def test_control_decides_once_the_data_bound_a_rare_loss():
    # The gap is 0.45. With 25,000 visits, the margin is 3 * 500 * sqrt(3.5) / 25,000 = 0.11.
    solution = mc.control(make_ring(500).simulator, gamma=0.95, steps=1e6, seed=0)
    assert (solution.greedy.tolist(), solution.undecided) == ([1] * 20, [])


def test_control_allows_for_an_outcome_of_an_mdp_that_no_state_has_shown():
    env = make_one_state_mdp(
        [(0.5, 1, True), (0.5, 1, False)], [(1e-8, 1e9, True), (1 - 1e-8, 0, True)]
    )
    assert mc.control(env, steps=1e4, seed=0).undecided == [0]


def step_machine(state, repair, rng):
    wear, age = state
    wear = 0.0 if repair else wear + 0.2 * rng.random()
    return (wear, age + 1), 1 - wear - 2 * repair, age == 49


def test_control_has_no_finite_errors_if_observations_hide_state():
    def observe(state):
        return min(int(10 * state[0]), 19)

    env = mc.Simulator(lambda rng: (0.0, 0), step_machine, 2, observe, states=20, compiled=False)
    solution = mc.control(env, steps=3e4, seed=0)
    assert "not Markov" in solution.reason
    assert np.isinf(solution.q_stderr).all()
    assert np.isfinite(solution.estimate.stderr)


def test_control_detects_a_hidden_cue():
    def step(state, action, rng):
        stage, cue = state
        return (1, action), 1.0 * (stage == 1 and rng.random() < 0.3 + 0.4 * cue), stage == 1

    env = mc.Simulator(lambda rng: (0, 0), step, 2, lambda s: s[0], states=2, compiled=False)
    assert "not Markov" in mc.control(env, steps=1e4, seed=0).reason


@pytest.mark.parametrize("family", [families.make_river, families.make_pig, families.make_forest])
def test_control_keeps_finite_errors_if_observations_are_markov(family):
    member = family(10)
    env = rebuild_simulator(member.simulator, observe=lambda state, table: state, compiled=False)
    for seed in range(5):
        solution = mc.control(env, gamma=member.gamma, steps=1e4, seed=seed)
        assert solution.reason is None
        assert np.isfinite(solution.q_stderr[0, solution.greedy[0]])


@pytest.mark.parametrize("method", ["model", "exploring_starts"])
@pytest.mark.parametrize(("gamma", "step_count"), [(0.999, 10_000), (1.0, 50_000)])
def test_control_stays_within_its_steps(method, gamma, step_count):
    calls = iter(range(10**9))

    def step(state, action, rng):
        next(calls)
        return int(rng.random() < 0.5), 1.0 * (action == state), False

    env = mc.Simulator(lambda rng: 0, step, 2, states=2, compiled=False)
    if method != "model":
        with pytest.raises(
            ValueError, match="at least steps=" if gamma < 1 else "may never terminate"
        ):
            mc.control(env, method=method, gamma=gamma, steps=step_count / 2, seed=0)
        return
    solution = mc.control(env, gamma=gamma, steps=step_count, seed=0)
    assert 0.7 * step_count < solution.steps <= step_count
    assert next(calls) <= step_count + 2000  # The check of repeatability takes steps too.
    assert (solution.greedy.tolist(), solution.estimate.stderr) == ([0, 1], np.inf)
    assert ("steps=" if gamma < 1 else "never terminate") in solution.estimate.reason


@pytest.mark.parametrize(("gamma", "step_count"), [(0.999, 1e4), (1.0, 1e6)])
def test_control_of_a_compiled_simulator_learns_within_its_steps(gamma, step_count):
    solution = mc.control(families.make_forest().simulator, gamma=gamma, steps=step_count, seed=0)
    assert 0.95 * step_count < solution.steps <= step_count
    assert solution.estimate.episodes >= 256 if gamma < 1 else "never terminate" in solution.reason


def test_control_rejects_an_episode_budget_if_no_episode_terminates():
    with pytest.raises(ValueError, match="no episode terminated"):
        mc.control(families.make_forest().simulator, episodes=1000, seed=0)


@pytest.mark.parametrize(
    "env", [mc.Blackjack(), load_gymnasium_mdp("FrozenLake-v1")], ids=["short", "long"]
)
def test_control_with_steps_counts_real_episodes_for_curve_and_epsilon(env):
    def compute_epsilon(episode):
        return 0.5 - episode / 190_000  # Negative at episode 100,000, which is never reached.

    call = {"epsilon": compute_epsilon, "curve": [100, 99_000], "gamma": 0.9, "seed": 0}
    solution = mc.control(env, steps=1e5, **call)
    assert solution.curve.episodes.tolist() == [100]
    expected = compute_epsilon(solution.episodes) / len(env.actions)
    assert solution.policy[0].min() == pytest.approx(expected)


def measure_resident_bytes():
    with open("/proc/self/statm", encoding="ascii") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's memory counts")
def test_sparse_factors_are_freed_without_the_garbage_collector():
    env = mc.RandomWalk(1000)
    policy = make_epsilon_greedy_policy(env, np.zeros(1000, int), 0.0)
    gc.disable()
    try:
        sizes = []
        for _ in range(2):
            for _ in range(100):
                evaluate_policy(env, policy, 0.99)
            sizes.append(measure_resident_bytes())
    finally:
        gc.enable()
    assert sizes[1] - sizes[0] < 10 * 2**20  # A leak of the factors is 40 MiB.


@pytest.mark.slow
def test_control_of_a_large_log_stops_soon_after_an_interrupt():
    def make_log(state_count):
        states = np.arange(state_count).repeat(4)
        actions = np.tile([0, 0, 1, 1], state_count)
        moves = np.tile([1, -1, 1, 2], state_count)
        columns = {"state": states, "action": actions, "reward": np.sin(states * (1 + actions))}
        columns |= {"next_state": (states + moves) % state_count, "truncated": True}
        return mc.read_episodes(pd.DataFrame(columns | {"episode": range(len(states))}))

    call = {"gamma": 0.99999, "horizon": 10**6}
    mc.control(make_log(10), **call)
    log, interrupt_times = make_log(100_000), []

    def send_interrupt():
        interrupt_times.append(time.process_time())
        signal.raise_signal(signal.SIGINT)

    threading.Timer(1.0, send_interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        mc.control(log, **call)
    assert time.process_time() - interrupt_times[0] < 2
