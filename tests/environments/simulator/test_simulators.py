"""Simulators agree with their equivalent MDPs, in every API function."""

import json
import random
import sys
import threading
import time
import types
from _thread import interrupt_main
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import binom

import fastmc as mc
from examples import perishable, queues
from fastmc.cli import main, reference_simulators, verification
from fastmc.core.policy import make_epsilon_greedy_policy
from fastmc.environments.compiler import compiler
from problems.small_mdps import BLACKJACK, STICK_20, load_gymnasium_mdp
from tests.common import ROOT, assert_within_stderr, assert_within_stderrs, mark_long, run_python

LAKE = load_gymnasium_mdp("FrozenLake-v1")
parametrize_compiled = pytest.mark.parametrize("compiled", [True, False])
SOFT_POLICY = make_epsilon_greedy_policy(LAKE, mc.exact.control(LAKE, gamma=0.9).greedy, 0.3)


def make_simulator(step, reset=lambda rng: 0, actions=1, **options):
    return mc.Simulator(reset, step, actions, **options)


def evaluate_uniform_policy(env, episodes=100):
    return mc.evaluate(env, env.uniform_policy(), episodes=episodes, seed=0).value


@cache
def make_lake(compiled=True, time_limit=None):
    return mc.Simulator(
        **reference_simulators.make_frozen_lake().functions,
        actions=4,
        states=16,
        compiled=compiled,
        time_limit=time_limit,
    )


@pytest.mark.parametrize(
    "only",
    [
        "Blackjack() evaluate, on",
        "Blackjack() evaluate, per_decision",
        "Blackjack() predict, on",
        "Blackjack() control, exploring",
        "FrozenLake evaluate, weighted",
        "FrozenLake predict, weighted, every",
        "FrozenLake replicate",
        "FrozenLake control",
        "Racetrack('bend') evaluate, on",
        "Racetrack('bend') predict, on-policy, first",
    ],
)
@pytest.mark.long
def test_reference_simulators_match_exact_solutions(only):
    verdicts = list(
        verification.verify(
            1e8 if "control" in only else 4e7 if "Blackjack" in only else 1e7,
            only=f"Simulated {only}",
        )
    )
    assert [verdict for verdict in verdicts if not verdict.passed] == []


def test_python_simulator_matches_exact_solution_in_every_function():
    env, expected, options = (
        make_lake(False),
        mc.exact.predict(LAKE, SOFT_POLICY, gamma=0.9),
        {"episodes": 8000, "gamma": 0.9, "seed": 0},
    )
    behavior = 0.9 * SOFT_POLICY + 0.025
    assert_within_stderr(
        mc.evaluate(env, SOFT_POLICY, behavior=behavior, estimator="per_decision", **options),
        expected.v[0],
    )
    values = mc.predict(env, SOFT_POLICY, **options)
    assert_within_stderrs(
        values.v[~LAKE.terminal], values.v_stderr[~LAKE.terminal], expected.v[~LAKE.terminal]
    )
    assert_within_stderr(
        mc.evaluate(mc.simulate(env, SOFT_POLICY, episodes=8000, seed=0), gamma=0.9), expected.v[0]
    )
    runs = mc.replicate(env, SOFT_POLICY, runs=4, **options | {"episodes": 2000})
    assert_within_stderrs(runs.estimates["weighted"], runs.stderr["weighted"], expected.v[0])
    assert (np.isnan(runs.bias["weighted"]).all(), runs.variance["weighted"] > 0) == (True, True)


@pytest.mark.parametrize("method", ["exploring_starts", "epsilon_soft", "off_policy"])
@pytest.mark.parametrize(
    ("name", "gamma"), [("lake", 0.99), ("lake", 1.0), ("blackjack", 1.0), ("racetrack", 1.0)]
)
@pytest.mark.long
def test_control_with_defaults_has_small_regret(name, gamma, method):
    env = {
        "lake": LAKE,
        "blackjack": BLACKJACK,
        "racetrack": mc.Racetrack("#...F\n....F\n..###\n..###\nSS###"),
    }[name]
    simulator = {
        "lake": reference_simulators.make_frozen_lake,
        "blackjack": reference_simulators.make_blackjack,
        "racetrack": lambda: reference_simulators.make_racetrack(env),
    }[name]()
    solution = mc.control(simulator, method=method, gamma=gamma, episodes=3e6, seed=0)
    greedy = np.where(
        env.allowed[range(len(env.states)), solution.greedy],
        solution.greedy,
        env.allowed.argmax(axis=1),
    )
    value_scale = max(abs(env.start @ mc.exact.control(env, gamma=gamma).v), 0.1)
    assert (
        mc.exact.regret(env, greedy, gamma=gamma)
        < (0.25 if (name, method) == ("racetrack", "epsilon_soft") else 0.05) * value_scale
    )
    if name != "racetrack":
        is_reliable, expected = (
            (solution.q_visits > 5000) & np.isfinite(solution.q_stderr),
            mc.exact.predict(env, solution.policy, gamma=gamma).q,
        )
        assert_within_stderrs(
            solution.q[is_reliable], solution.q_stderr[is_reliable], expected[is_reliable]
        )


@parametrize_compiled
@pytest.mark.parametrize(
    "options",
    [{}, mark_long({"method": "off_policy"}), mark_long({"method": "epsilon_soft", "batch": 1})],
    ids=str,
)
def test_control_uses_returns_of_full_horizon(compiled, options):
    env = make_simulator(
        lambda s, a, rng: (s, -1.0 - a, False),
        actions=3,
        states=1,
        compiled=compiled,
    )
    solution = mc.control(
        env,
        episodes=2000 if "batch" in options else 400,
        initial=[2],
        horizon=20,
        seed=0,
        **options,
    )
    exploration_cost = 0.1 * ("batch" in options)  # A uniform action costs 1 more than the best.
    assert (solution.greedy.tolist(), solution.v[0]) == (
        [0],
        pytest.approx(-20 - 20 * exploration_cost, abs=0.5),
    )


@parametrize_compiled
def test_time_limit_truncates_and_counts_episodes(compiled):
    estimate = mc.evaluate(make_lake(compiled, 10), SOFT_POLICY, episodes=20_000, seed=0)
    assert_within_stderr(estimate, mc.exact.evaluate(LAKE, SOFT_POLICY, horizon=10))
    assert 0.3 < estimate.truncated / 20_000 < 0.7
    assert mc.simulate(make_lake(compiled, 10), SOFT_POLICY, episodes=99, seed=0).longest == 10


@pytest.mark.slow
def test_seed_fixes_result_across_threads_dask_and_store(tmp_path):
    from distributed import Client

    def run_calls(**options):
        estimate = mc.evaluate(
            queues.servers, queues.shortest_queue, horizon=9, episodes=1e5, seed=3, **options
        )
        grid = {"env": {"compiled": make_lake(), "python": make_lake(False)}}
        return [
            estimate,
            *mc.sweep(
                mc.evaluate, grid, policy=SOFT_POLICY, episodes=3000, seed=3, **options
            ).result,
        ]

    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        assert run_calls(threads=1) == run_calls(threads=2) == run_calls(client=client)
    stored = [
        mc.sweep(
            mc.predict, {}, env=make_lake(), policy=SOFT_POLICY, episodes=99, store=tmp_path / "s"
        )
        for _ in "ab"
    ]
    assert (stored[0].result[0], len(mc.read_sweep(tmp_path / "s"))) == (stored[1].result[0], 1)


class Tank(NamedTuple):
    level: float
    history: np.ndarray
    clock: tuple[int, bool]


@parametrize_compiled
def test_evaluate_accepts_nested_state_with_state_policy(compiled):
    def append_amount(history, amount, scale=1):
        return np.append(history, scale * amount)

    def step(tank, action, rng):
        history = append_amount(tank.history, rng.random(), scale=2)
        return (
            Tank(tank.level + 0.5, history, (tank.clock[0] + 1, True)),
            action * history[-1],
            len(history) == 4,
        )

    env = make_simulator(step, lambda rng: Tank(0.0, np.zeros(0), (0, False)), 2, compiled=compiled)
    policy = numba.njit(lambda tank, rng: int(tank.level >= 1))
    assert_within_stderr(mc.evaluate(env, policy, episodes=5000, seed=0), 2)
    with pytest.raises(ValueError, match="needs a simulator with states="):
        mc.predict(env, policy, episodes=9)


def test_evaluate_frees_arrays_in_states():
    code = (
        "import fastmc as mc; from examples.queues import *; from numba.core.runtime import rtsys\n"
        "mc.evaluate(servers, shortest_queue, horizon=5, episodes=1000)\n"
        "s = rtsys.get_allocation_stats()\n"
        "print(s.alloc > 2000, s.alloc - s.free)"
    )
    assert run_python("-c", code, cwd=ROOT, NUMBA_NRT_STATS=1).stdout == "True 0\n"


def test_sweep_does_not_recompile_for_new_parameters(monkeypatch):
    def make_product_simulator(*parameters):
        return make_simulator(
            lambda s, a, rng, p: (s, p[0] * p[1][1], True),
            lambda rng, p: 0,
            states=1,
            parameters=parameters,
        )

    assert evaluate_uniform_policy(make_product_simulator(2.0, np.arange(2))) == 2
    monkeypatch.setattr(compiler, "lower_to_ir", None)
    table = mc.sweep(
        mc.evaluate,
        {"env": {k: make_product_simulator(k, np.arange(5, 9)) for k in (1.0, 3.0)}},
        policy=[0],
        episodes=9,
    )
    assert table.value.tolist() == [6, 18]


@parametrize_compiled
@pytest.mark.long
def test_sweep_never_uses_stale_code_or_stored_result(compiled, tmp_path):
    namespace, module = (
        {"BONUS": 1, "TABLE": np.ones(2), "numba": numba},
        types.ModuleType("user_module"),
    )
    module.SCALE, namespace["user_module"] = 1, module
    exec(
        "def helper(x=0): return BONUS + TABLE[1] + x\n"
        "def step(s, a, rng): return s, user_module.SCALE * helper(), True",
        namespace,
    )
    env = make_simulator(namespace["step"], compiled=compiled)

    def run_sweep():
        return mc.sweep(
            mc.evaluate, {}, env=env, policy=[0], episodes=9, store=tmp_path / "s"
        ).value.item()

    values = [run_sweep()]
    for change in (
        "BONUS = 2",
        "TABLE[1] = 5",
        "user_module.SCALE = 10",
        "helper.__defaults__ = (1,)",
        "helper = numba.njit(lambda: BONUS)",
        "BONUS = 3",
    ):
        exec(change, namespace)
        values.append(run_sweep())
    # Run by Python, a user's own @njit function keeps the globals that Numba froze into it.
    assert values == [2, 3, 7, 70, 80, 20, 30 if compiled else 20]


def raise_key_error(state, action, rng):
    if state == 0:
        raise KeyError("no such thing")
    return state, 0.0, True


ITEMS = np.zeros(2)
INVALID_FUNCTIONS = {
    "step raised IndexError": {"step": lambda s, a, rng: (s, ITEMS[s + 2], True)},
    "step raised KeyError.*no such thing": {"step": lambda s, a, rng: raise_key_error(s, a, rng)},
    "reset raised ZeroDivisionError": {"reset": lambda rng: 1 // len(ITEMS[2:])},
    r"observe gave an observation outside states=\(3,\)": {
        "step": lambda s, a, rng: (s - 1, 0.0, False),
        "states": 3,
    },
    "step gave a reward that is NaN": {"step": lambda s, a, rng: (s, np.nan, True)},
    r"step must return \(state, reward, done\)": {"step": lambda s, a, rng: (s, 0.0)},
    r"step must take \(state, action, rng\)": {"step": lambda s, a: (s, 0.0, True)},
    r"uses np\.random.*draw from the argument rng": {
        "step": lambda s, a, rng: (s, np.random.random(), True)
    },
    "uses random.gauss": {"reset": lambda rng: random.gauss()},
}


@parametrize_compiled
@pytest.mark.parametrize("message", INVALID_FUNCTIONS)
def test_invalid_function_raises_short_error(message, compiled):
    if message.startswith("uses") and not compiled:
        pytest.skip("Python may draw from any generator")
    functions = {"step": lambda s, a, rng: (s, 0.0, True)} | INVALID_FUNCTIONS[message]
    with pytest.raises((ValueError, TypeError), match=message) as error_info:
        evaluate_uniform_policy(make_simulator(compiled=compiled, **functions))
    assert len(str(error_info.value)) < 300


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (
            lambda s, a, rng: (s, float(json.dumps(s)), True),
            {},
            r"cannot compile step at line \d+ of test_simulators.py: .*dumps.*\n.*compiled=False",
        ),
        (lambda s, a, rng: ((s, s), 0.0, True), {}, "the state changes type: reset gives int,"),
        (lambda s, a, rng: (s + 0.5, 0.0, True), {"states": 2}, "observe must give 1 integer"),
        (lambda s, a, rng: (s, 0.0, False), {}, "an episode passed the limit of 10,000,000 steps"),
    ],
)
def test_invalid_compiled_function_raises_short_error(step, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as error_info:
        evaluate_uniform_policy(make_simulator(step, **options))
    assert len(str(error_info.value)) < 400


@parametrize_compiled
def test_evaluate_requires_policy_only_in_reached_states(compiled):
    env = make_simulator(
        lambda s, a, rng: (s + 1, a, s == 1), actions=2, states=5, compiled=compiled
    )
    assert mc.evaluate(env, {0: 1, 1: 1}, episodes=9).value == 2
    for policy in {0: 1}, {0: [0.5, 0.5]}:
        with pytest.raises(ValueError, match="does not cover a state"):
            mc.evaluate(env, policy, episodes=9)
    with pytest.raises(ValueError, match="an action that is not one of range"):
        mc.evaluate(env, numba.njit(lambda s, rng: 2), episodes=9)
    with pytest.raises(TypeError, match="a simulator lists no probabilities"):
        mc.exact.evaluate(env, {0: 1})


@parametrize_compiled
def test_interrupt_stops_non_terminating_episode(compiled):
    env = make_simulator(
        lambda s, a, rng: (s, sum([rng.normal() for _ in range(300)]), False), compiled=compiled
    )
    mc.evaluate(env, [0], episodes=9, horizon=1)
    threading.Timer(0.5, interrupt_main).start()
    start_time = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        evaluate_uniform_policy(env)
    assert (
        time.perf_counter() - start_time < 20
    )  # Reaching the step limit would take ten times that.


def step_by_distribution(state, action, rng, parameters):
    """Sample the reward distribution that `parameters` selects. All cases compile it once."""
    (distribution_index,) = parameters
    if distribution_index == 0:
        return state, rng.normal(1.0), True
    if distribution_index == 1:
        return state, rng.exponential(), rng.random() < 0.2
    if distribution_index == 2:
        return state, rng.pareto(1.3), True
    if distribution_index == 3:
        return state, rng.lognormal(0.0, 2.5), True
    if distribution_index == 4:
        return state, 1e8 * (rng.random() < 1e-7), True
    if distribution_index == 5:
        return state, 1e3 * (rng.random() < 3e-4), True
    return state, float(action), rng.random() < 0.05


@pytest.mark.parametrize(
    ("distribution_index", "target", "expected", "has_light_tail"),
    [
        pytest.param(0, [0], 1, True, id="normal"),
        pytest.param(1, [[0.55, 0.45]], 5, True, id="mild ratios"),
        pytest.param(2, [0], 1 / 0.3, False, id="power tail"),
        pytest.param(3, [0], np.exp(3.125), False, id="lognormal"),
        pytest.param(4, [0], 10, False, id="unseen"),
        pytest.param(5, [0], 0.3, False, id="rare"),
        pytest.param(6, [[0.2, 0.8]], 16, False, id="long ratios"),
    ],
)
@pytest.mark.long
def test_intervals_have_nominal_coverage(distribution_index, target, expected, has_light_tail):
    env = make_simulator(
        step_by_distribution,
        lambda rng, _: 0,
        actions=2,
        states=1,
        parameters=(distribution_index,),
    )
    options = {"behavior": [[0.5, 0.5]] if np.ndim(target) == 2 else None, "episodes": 10_000}
    results = []
    for seed in range(200):
        estimate = mc.evaluate(env, target, seed=seed, **options)
        prediction = mc.predict(env, target, seed=seed, **options)
        results.append(
            [(estimate.value, estimate.stderr), (prediction.v[0], prediction.v_stderr[0])]
        )
    values, stderrs = np.array(results).T
    assert (np.abs(values - expected) > 1.96 * stderrs).sum(axis=1).max() <= binom.isf(
        1e-4, 200, 0.08
    )
    assert not has_light_tail or np.isinf(stderrs).sum(axis=1).max() <= binom.isf(1e-4, 200, 0.01)


def test_from_gymnasium_applies_wrappers_and_time_limit():
    import gymnasium

    doubled = gymnasium.wrappers.TransformReward(
        gymnasium.make("FrozenLake-v1", max_episode_steps=20), lambda r: 2 * r
    )
    env = mc.Simulator.from_gymnasium(doubled)
    estimate = mc.evaluate(env, SOFT_POLICY, episodes=10_000, seed=0)
    assert_within_stderr(estimate, 2 * mc.exact.evaluate(LAKE, SOFT_POLICY, horizon=20))
    assert estimate == mc.evaluate(env, SOFT_POLICY, episodes=10_000, seed=0)
    values = mc.predict(env, SOFT_POLICY, episodes=10_000, seed=0)
    assert_within_stderrs(
        values.v[0], values.v_stderr[0], 2 * mc.exact.evaluate(LAKE, SOFT_POLICY, horizon=20)
    )
    blackjack = mc.Simulator.from_gymnasium("Blackjack-v1")
    assert_within_stderr(
        mc.evaluate(blackjack, lambda s: int(s[0] < 20), episodes=5000, seed=0),
        mc.exact.evaluate(mc.Blackjack("book"), STICK_20),
    )


def test_from_gymnasium_requires_observe_for_continuous_observations():
    with pytest.raises(ValueError, match="give observe= and states="):
        mc.Simulator.from_gymnasium("CartPole-v1")
    with pytest.raises(ValueError, match=r"Simulator\.from_gymnasium"):
        mc.MDP.from_gymnasium("CartPole-v1")
    pole = mc.Simulator.from_gymnasium(
        "CartPole-v1", observe=lambda x: (x[2] > 0, x[3] > 0), states=(2, 2)
    )
    learned = mc.control(pole, method="epsilon_soft", gamma=0.95, episodes=1000, seed=0)
    assert mc.evaluate(pole, learned.greedy, episodes=50, seed=0).value > 100  # At random, 22.


@pytest.mark.parametrize("example", [perishable, queues], ids=lambda example: example.__name__)
@pytest.mark.long
def test_examples_outperform_their_heuristics(example):
    heuristic, learned = example.compare_policies()
    assert learned.value - heuristic.value > 4 * np.hypot(heuristic.stderr, learned.stderr)


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --horizon 9 --policy {0}:shortest_queue",
        mark_long("predict --gamma 0.5"),
        mark_long("control --gamma 0.5 --method exploring_starts"),
    ],
)
def test_cli_loads_simulator_from_file(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    path = ROOT / "examples" / "queues.py"
    arguments = [
        *command.format(path).split(),
        f"{path}:servers",
        "--episodes=999",
        "--out",
        tmp_path / "a.csv",
        "--plot",
        tmp_path / "a.png",
    ]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert (result.exit_code, "999" in result.stdout, "exact" in result.stdout) == (
        0,
        True,
        False,
    ), result.output
    assert (
        "has no 'nothing' that is an MDP"
        in CliRunner().invoke(main, ["evaluate", f"{path}:nothing"]).stderr
    )
