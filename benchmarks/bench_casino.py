"""Casino blackjack."""

from functools import partial

import numpy as np
import pytest

import fastmc as mc
from fastmc.casino.analyzer import get_analysis
from fastmc.kernels.compiler.jit import VECTOR_WORDS
from problems.casino_strategies import COUNTER, S17, SHOE, SHOE_VALUE, count_matching_indices

from .timing import THREADS, check_estimate, format_duration, format_threads, make_c_baseline

MIN_RATIO = 5 if VECTOR_WORDS == 8 else 2.5
JOBS = {
    "Six decks, cut card 234": (SHOE, S17, MIN_RATIO),
    "The same, counting with a ramp and 18 indices": (SHOE, COUNTER, MIN_RATIO / 2),
    "One deck, cut card 30": (mc.Casino(1, 30), S17, MIN_RATIO * 2 / 3),
    "Eight decks, cut card 330": (mc.Casino(8, 330), S17, MIN_RATIO * 2 / 3),
    "Six decks, fresh shoes": (mc.Casino(), S17, MIN_RATIO * 2 / 3),
}


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("name", JOBS)
def test_rate(bench, name, threads):
    (casino, policy, min_ratio), rounds = JOBS[name], 1e8 * threads
    job = partial(mc.evaluate, casino, policy, episodes=rounds, seed=0, threads=threads)
    baseline = make_c_baseline("casino", threads, SHOE_VALUE, 0.002)
    result = bench.time_with_baseline(
        f"{name}, {format_threads(threads)}", job, baseline, rounds, "rounds", min_ratio, rounds=5
    )
    if (casino, policy) == (SHOE, S17):
        check_estimate(result, SHOE_VALUE)


def test_exact_edge(bench):
    def job():
        get_analysis.cache_clear()
        return mc.exact.evaluate(mc.Casino(), S17)

    assert bench.time("The exact edge of six decks", job, limit=0.15) == pytest.approx(-0.004059224)


def test_basic_strategy(bench):
    def job():
        get_analysis.cache_clear()
        return mc.Casino().basic_strategy()

    assert bench.time("`basic_strategy()`", job, limit=1)["hard 16", 10] == "H"


def test_control(bench):
    casino = mc.Casino()
    result, times = bench.run(partial(mc.control, casino, episodes=1e9, seed=0), 1)
    loss = 100 * (mc.exact.evaluate(casino, S17) - mc.exact.evaluate(casino, result.policy))
    text = f"{format_duration(times[0])}, {max(loss, 0):.5f} points from basic strategy"
    bench.row |= {"Job": "`control`, 1e9 rounds", "fastmc": text}
    bench.record_target("120 s, 0.002 points", times[0] < 120 and loss < 0.002)


def test_indices(bench):
    result, times = bench.run(partial(mc.control, SHOE, count="hi-lo", episodes=1e9, seed=0), 1)
    match_count = count_matching_indices(result.policy)
    text = f"{format_duration(times[0])}, {match_count} of 18 indices within 1"
    bench.row |= {"Job": "`control` with Hi-Lo, 1e9 rounds", "fastmc": text}
    bench.record_target("120 s, 16 indices", times[0] < 120 and match_count >= 16)


def test_coverage(bench):
    job = partial(mc.evaluate, SHOE, COUNTER)
    exact_value = job(episodes=4e9, seed=0).value
    intervals, _ = bench.run(
        lambda: [job(episodes=1e6, seed=k + 1).interval() for k in range(5000)], 1
    )
    fraction = np.mean([low < exact_value < high for low, high in intervals])
    title = "95% intervals with a cut card and a ramp, 5,000 runs of 1e6 rounds"
    bench.row |= {"Job": title, "fastmc": f"{fraction:.1%} cover the value from 4e9"}
    bench.record_target("94% to 96%", 0.94 <= fraction <= 0.96)
