"""Prediction on MDPs."""

from functools import cache, partial

import numpy as np
import pytest

import fastmc as mc
from fastmc.core.policy import make_epsilon_greedy_policy
from fastmc.estimators.sampling.registry import ESTIMATORS
from problems.random_mdps import make_dense_arrays, make_sparse_arrays, measure_mean_length

from .timing import THREADS, check_estimate, format_threads, make_c_baseline

BLACKJACK, START = mc.Blackjack(), (13, 2, True)
POLICY = BLACKJACK.stick_on(20)
load_mdp = cache(mc.MDP.from_gymnasium)


@pytest.mark.parametrize("threads", THREADS)
def test_predict(bench, threads):
    job = partial(mc.predict, BLACKJACK, POLICY, episodes=3e7, threads=threads)
    exact = np.average(mc.exact.predict(BLACKJACK, POLICY).v, weights=job().v_visits)
    title, baseline = (
        f"`predict`, blackjack, {format_threads(threads)}",
        make_c_baseline("predict", threads, exact, 2e-3),
    )
    result = bench.time_with_baseline(title, job, baseline, 3e7, "episodes", 5)
    assert np.average(result.v, weights=result.v_visits) == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("threads", THREADS)
def test_off_policy(bench, threads):
    options = {"start": START, "behavior": BLACKJACK.uniform_policy(), "threads": threads}
    exact = mc.exact.evaluate(BLACKJACK, POLICY, start=START)
    job = partial(mc.evaluate, BLACKJACK, POLICY, episodes=5e7, **options)
    title = f"Off-policy `evaluate`, blackjack, {format_threads(threads)}"
    check_estimate(
        bench.time_with_baseline(
            title, job, make_c_baseline("off_policy", threads, exact, 4e-3), 5e7, "episodes", 4
        ),
        exact,
    )


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize(
    ("name", "horizon", "episodes", "baseline", "tolerance", "min_ratio"),
    [
        ("FrozenLake8x8-v1", None, 5e6, "lake", 2e-4, 2),
        ("FrozenLake8x8-v1", None, 5e6, "lake_tuned", 2e-4, 1),
        ("Taxi-v4", 200, 1e6, "taxi", 1, 2),
    ],
)
def test_uniform_policy(bench, name, horizon, episodes, baseline, tolerance, min_ratio, threads):
    env = load_mdp(name)
    exact = mc.exact.evaluate(env, env.uniform_policy(), horizon=horizon)
    options = {"episodes": episodes, "horizon": horizon, "threads": threads}
    job = partial(mc.evaluate, env, env.uniform_policy(), **options)
    title, baseline = (
        f"`evaluate`, {name}, {format_threads(threads)}",
        make_c_baseline(baseline, threads, exact, tolerance),
    )
    check_estimate(
        bench.time_with_baseline(title, job, baseline, episodes, "episodes", min_ratio), exact
    )


@pytest.mark.parametrize(("function", "min_ratio"), [(mc.predict, 0.6), (mc.simulate, None)])
def test_recurring_states(bench, function, min_ratio):
    env = load_mdp("FrozenLake8x8-v1")
    baseline = make_c_baseline("lake", 1, mc.exact.evaluate(env, env.uniform_policy()), 2e-4)
    job = partial(function, env, env.uniform_policy(), episodes=1e6, threads=1)
    bench.time_with_baseline(
        f"`{function.__name__}`, {env.name}, 1 thread", job, baseline, 1e6, "episodes", min_ratio
    )


@pytest.mark.parametrize(
    ("function", "estimator", "visits"),
    [(mc.evaluate, name, None) for name in (None, *ESTIMATORS)]
    + [(mc.predict, name, "first") for name in (None, *ESTIMATORS)]
    + [(mc.predict, name, "every") for name in (None, "weighted")],
)
def test_estimators(bench, function, estimator, visits):
    env = load_mdp("FrozenLake8x8-v1")
    policy, behavior = (
        make_epsilon_greedy_policy(env, mc.exact.control(env, gamma=0.99).greedy, x)
        for x in (0.2, 0.25)
    )
    options = {"visits": visits} if visits else {}
    options |= {"behavior": behavior, "estimator": estimator} if estimator else {}
    job = partial(function, env, policy, episodes=3e5, gamma=0.99, threads=1, **options)
    steps = 3e5 * measure_mean_length(env, behavior if estimator else policy)
    kind = (estimator or "on-policy") + ", every visit" * (visits == "every")
    bench.time(
        f"`{function.__name__}`, {env.name}, {kind}, 1 thread", job, steps, "steps", rounds=3
    )


@cache
def make_large_mdp(name):
    kind, _, states = name.partition(" MDP of ")
    if not states:
        return load_mdp("CliffWalking-v1")
    arrays = make_dense_arrays if kind == "dense" else make_sparse_arrays
    return mc.MDP.from_arrays(**arrays(int(states.split()[0].replace(",", ""))))


@pytest.mark.parametrize("function", [mc.evaluate, mc.predict])
@pytest.mark.parametrize(
    "name",
    [
        "6,000-step episodes",
        "dense MDP of 500 states, a million outcomes",
        "sparse MDP of 100,000 states",
        "sparse MDP of 1,000,000 states",
    ],
)
def test_large_mdps(bench, name, function):
    env = make_large_mdp(name)
    steps = measure_mean_length(env, env.uniform_policy(), 2000)
    job = partial(function, env, env.uniform_policy(), episodes=round(4e7 / steps), threads=1)
    bench.time(f"`{function.__name__}`, {name}, 1 thread", job, 4e7, "steps", rounds=3)


@pytest.mark.parametrize("function", [mc.evaluate, mc.predict])
def test_small_call(bench, function):
    job = partial(function, BLACKJACK, POLICY, behavior=BLACKJACK.uniform_policy(), episodes=1000)
    bench.time(f"Off-policy `{function.__name__}`, 1,000 episodes", job, limit=1e-3, rounds=500)
