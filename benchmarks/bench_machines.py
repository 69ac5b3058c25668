"""Other machines: AVX2, and many cores."""

import platform
import time
from functools import partial

import pytest

import fastmc as mc
from fastmc.backends.threads import ThreadBackend
from problems.casino_strategies import S17, SHOE
from problems.random_mdps import make_sparse_arrays

from . import c_baseline
from .timing import measure_seconds, run_python

BLACKJACK, START = mc.Blackjack(), (13, 2, True)
POLICY = BLACKJACK.stick_on(20)
CLASSIC = {"start": START, "behavior": BLACKJACK.uniform_policy()}


def make_uniform_call(function, name, **options):
    env = mc.MDP.from_gymnasium(name)
    return partial(function, env, env.uniform_policy(), **options)


def replicate_runs(episodes, threads):
    options = {"estimator": ["ordinary", "weighted"], "threads": threads, **CLASSIC}
    return mc.replicate(BLACKJACK, POLICY, runs=10_000, episodes=episodes / 10_000, **options)


# What makes the job, its episodes, its baseline in C, and the ratio that AVX2 should reach.
JOBS = {
    "The reference job": (
        lambda: partial(mc.evaluate, BLACKJACK, POLICY, start=START),
        *(5e8, "reference_tuned", 16),
    ),
    "Off-policy `evaluate`, blackjack": (
        lambda: partial(mc.evaluate, BLACKJACK, POLICY, **CLASSIC),
        *(1e8, "off_policy", 4),
    ),
    "`evaluate`, FrozenLake8x8-v1": (
        lambda: make_uniform_call(mc.evaluate, "FrozenLake8x8-v1"),
        *(1e7, "lake", 2.3),
    ),
    "`evaluate`, Taxi-v4": (
        lambda: make_uniform_call(mc.evaluate, "Taxi-v4", horizon=200),
        *(2e6, "taxi", 2),
    ),
    "`replicate`, blackjack": (lambda: replicate_runs, 1e8, "off_policy", 3),
    "`control`, blackjack, `batch=1`": (
        lambda: partial(mc.control, BLACKJACK, batch=1),
        *(1e7, "exploring_starts", 1),
    ),
    "A casino of six decks": (lambda: partial(mc.evaluate, SHOE, S17), 1e8, "casino", 2.5),
}
LARGE = {name: job[:2] for name, job in JOBS.items() if "batch=1" not in name} | {
    "`predict`, blackjack": (lambda: partial(mc.predict, BLACKJACK, POLICY), 1e8),
    "`predict`, FrozenLake8x8-v1": (lambda: make_uniform_call(mc.predict, "FrozenLake8x8-v1"), 1e7),
    "`control`, blackjack": (lambda: partial(mc.control, BLACKJACK), 1e9),
    "`control`, 100,000 states": (
        lambda: partial(
            mc.control, mc.MDP.from_arrays(**make_sparse_arrays(100_000)), method="exploring_starts"
        ),
        3e6,
    ),
}


def measure_warm_rate(name):
    make, episodes, *_ = JOBS[name]
    job = partial(make(), episodes=episodes, threads=1)
    return episodes / min(measure_seconds(job) for _ in range(2))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is x86's")
@pytest.mark.parametrize("name", JOBS)
def test_avx2(bench, name):
    (*_, baseline, min_ratio), rates, baseline_rates = JOBS[name], [], []
    program = f"from benchmarks.bench_machines import measure_warm_rate as f; print(f({name!r}))"

    def run():
        rates.append(
            float(run_python("-c", program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=""))
        )

    bench.run(run, 3, lambda: baseline_rates.append(c_baseline.measure_job(baseline, 1)[0]))
    title = f"{name}, limited to AVX2, 1 thread"
    bench.record_comparison(title, rates, f"C `{baseline}`", baseline_rates, "episodes", min_ratio)


@pytest.mark.parametrize("name", LARGE)
def test_room_for_64_cores(bench, name, monkeypatch):
    """Times each set of blocks on one thread. Whatever lies outside them is serial."""
    (make, episodes), run_blocks, sets = LARGE[name], ThreadBackend.run_blocks, []

    def time_blocks(self, blocks, first, stop):
        launches, elapsed = run_blocks(self, blocks, first, stop), 0.0
        while True:
            start_time = time.perf_counter()
            launch = next(launches, None)
            elapsed += time.perf_counter() - start_time
            if launch is None:
                sets.append((elapsed, stop - first))
                return
            yield launch

    job = partial(make(), episodes=episodes, threads=1)
    job(episodes=episodes / 100)
    monkeypatch.setattr(ThreadBackend, "run_blocks", time_blocks)
    _, (total,) = bench.run(job, 1)
    parallel = sum(elapsed for elapsed, _ in sets)
    mean_block_count = sum(elapsed * min(blocks, 64) for elapsed, blocks in sets) / parallel
    text = f"blocks for {mean_block_count:.0f} of 64 cores, {1 - parallel / total:.1%} serial"
    bench.row |= {"Job": f"{name}, {episodes:,.0f} episodes", "fastmc": text}
