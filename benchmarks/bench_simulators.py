"""Simulators."""

import gymnasium
import numpy as np
import pytest
from numba import njit

import fastmc as mc
from fastmc.kernels.compiler.jit import VECTOR_WORDS
from problems.simulators import SIMULATORS, TARGETS

from .timing import (
    THREADS,
    Baseline,
    format_duration,
    measure_seconds,
    run_python,
    time_as_baseline,
)

FIRST_CALL = """
import time, fastmc as mc
from problems.simulators import SIMULATORS
env, policy, *_ = SIMULATORS[{name!r}]
began = time.perf_counter()
mc.evaluate(env, policy, episodes=1000)
print(time.perf_counter() - began)
"""


def make_numba_loop(env, policy):
    """The loop that a user would write around the same functions. It gives the mean return."""
    reset, step = (njit(env.functions[role]) for role in ("reset", "step"))
    extra, limit = () if env.parameters is None else (env.parameters,), env.time_limit or 1 << 60

    @njit
    def loop(episodes, rng, extra):
        total = 0.0
        for _ in range(episodes):
            state = reset(rng, *extra)
            for _ in range(limit):
                action = policy(state, rng, *extra)
                state, reward, done = step(state, action, rng, *extra)
                total += reward
                if done:
                    break
        return total / episodes

    return lambda episodes: loop(episodes, np.random.default_rng(0), extra)


@pytest.mark.parametrize("name", SIMULATORS)
def test_one_thread(bench, name):
    env, policy, episodes, kind = SIMULATORS[name]
    loop = make_numba_loop(env, policy)
    estimate = bench.time_with_baseline(
        f"{name}, 1 thread",
        lambda: mc.evaluate(env, policy, episodes=episodes, seed=0, threads=1),
        time_as_baseline("`@njit` loop", lambda: loop(episodes), episodes),
        episodes,
        "episodes",
        TARGETS[kind][VECTOR_WORDS == 8],
        rounds=5,
    )
    assert abs(estimate.value - loop(episodes)) < 5 * 2**0.5 * estimate.stderr < np.inf


@pytest.mark.parametrize("name", ["random walk", "queues, an array"])
def test_all_threads(bench, name):
    env, policy, episodes, _ = SIMULATORS[name]

    def run_evaluate(threads):
        return mc.evaluate(env, policy, episodes=4 * episodes, seed=0, threads=threads)

    bench.time_with_baseline(
        f"{name}, {THREADS[-1]} threads",
        lambda: run_evaluate(THREADS[-1]),
        time_as_baseline("1 thread", lambda: run_evaluate(1), 4 * episodes),
        4 * episodes,
        "episodes",
        0.9 * THREADS[-1],
        rounds=5,
    )


@pytest.mark.parametrize("name", ["random walk", "queues, an array"])
def test_first_call(bench, name):
    times = []
    bench.run(lambda: times.append(float(run_python("-c", FIRST_CALL.format(name=name)))), 3)
    bench.row |= {"Job": f"{name}, first call", "fastmc": format_duration(np.median(times))}
    bench.record_target("3 s", np.median(times) < 3)


@pytest.mark.parametrize(("name", "episodes"), [("FrozenLake-v1", 8000), ("Taxi-v4", 300)])
def test_gymnasium(bench, name, episodes):
    bare, env = gymnasium.make(name), mc.Simulator.from_gymnasium(name)
    actions = np.random.default_rng(0).integers(len(env.actions), size=len(env.states)).tolist()

    def loop():
        bare.reset(seed=0)
        for _ in range(episodes):
            (observation, _), is_over, total = bare.reset(), False, 0.0
            while not is_over:
                observation, reward, done, truncated, _ = bare.step(actions[observation])
                is_over, total = done or truncated, total + reward

    bench.time_with_baseline(
        f"`from_gymnasium`, {name}",
        lambda: mc.evaluate(env, actions, episodes=episodes, seed=0),
        Baseline("Gymnasium loop", lambda: 1 / measure_seconds(loop)),
        min_ratio=0.85,
        rounds=5,
    )
