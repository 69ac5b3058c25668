"""What users choose by."""

from functools import partial

import numpy as np
from numba import njit

import fastmc as mc
from problems import control_families
from problems.selection_problems import INVENTORY, LEVELS, Levels, choose_order, step_inventory
from problems.simulators import SIMULATORS

from . import q_learning_baseline
from .bench_first import PLAIN_LOOP, run_cold
from .bench_simulators import make_numba_loop
from .timing import Baseline, check_estimate, make_c_baseline, time_as_baseline


def test_the_reference_value(bench):
    game, start = mc.Blackjack(), (13, 2, True)
    exact = mc.exact.evaluate(game, game.stick_on(20), start=start)
    in_episodes = make_c_baseline("reference_tuned", 1, exact, 0.002)
    job = partial(mc.evaluate, game, game.stick_on(20), start=start, episodes=1e8, threads=1)
    baseline = Baseline("tuned C", lambda: in_episodes.measure_rate() / 1e8)
    check_estimate(
        bench.time_with_baseline("The reference value, 100 million episodes", job, baseline), exact
    )


def test_a_simulator(bench):
    env, policy, *_ = SIMULATORS["stock, Poisson draws"]
    job = partial(mc.evaluate, env, policy, episodes=1e6, seed=0, threads=1)
    baseline = time_as_baseline("an `@njit` loop", partial(make_numba_loop(env, policy), 1_000_000))
    bench.time_with_baseline("An inventory's value, a million episodes", job, baseline, rounds=3)


compiled_day, compiled_reorder = njit(step_inventory), njit(choose_order)


@njit
def evaluate_levels(low, high, count, rng):
    levels, total = Levels(low, high), 0.0
    for _ in range(count):
        stock = 0
        for _ in range(365):
            stock, reward, _ = compiled_day(
                stock, compiled_reorder(stock, rng, levels), rng, levels
            )
            total += reward
    return total / count


def run_successive_halving():
    """Successive halving on common random numbers. It has no guarantee."""
    candidates, count = [(low, high) for low in LEVELS["low"] for high in LEVELS["high"]], 40
    while len(candidates) > 1:
        candidates.sort(
            key=lambda pair: -evaluate_levels(*pair, count, np.random.default_rng(count))
        )
        candidates, count = candidates[: len(candidates) // 2], 2 * count
    return candidates[0]


def test_the_best_of_many(bench):
    job = partial(mc.best, LEVELS, within=1.0, seed=0, threads=1, **INVENTORY)
    baseline = time_as_baseline(
        "successive halving in Numba, with as many episodes", run_successive_halving
    )
    assert bench.time_with_baseline(
        "The best of 1,000 reorder levels", job, baseline, rounds=1
    ).decided


def test_a_good_policy(bench):
    problem = control_families.make_pig(50)
    (duration, reached), _ = bench.run(partial(q_learning_baseline.time_model_method, problem), 1)
    baseline_duration, arrived = q_learning_baseline.time_q_learning(problem)
    assert reached
    name = "tuned Q-learning in Numba" + ", not yet there" * (not arrived)
    title = "A policy within 1% for the dice game pig"
    bench.record_comparison(title, [1 / duration], name, [1 / baseline_duration], None, None)


def test_the_first_call(bench, tmp_path_factory):
    job = partial(run_cold, "reference --episodes 5e5", tmp_path_factory)
    bench.time_with_baseline(
        "The first call, with compiling: the reference job", job, PLAIN_LOOP, rounds=3
    )
