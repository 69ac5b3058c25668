"""Replications and sweeps."""

from functools import partial
from itertools import count
from statistics import median

import numpy as np
import pytest

import fastmc as mc

from .timing import (
    THREADS,
    format_duration,
    format_threads,
    make_c_baseline,
    measure_seconds,
    time_as_baseline,
)

BLACKJACK, START = mc.Blackjack(), (13, 2, True)
POLICY = BLACKJACK.stick_on(20)
CLASSIC = {"start": START, "behavior": BLACKJACK.uniform_policy()}
replicate = partial(mc.replicate, BLACKJACK, POLICY, estimator=["ordinary", "weighted"], **CLASSIC)
sweep = partial(mc.sweep, env=BLACKJACK, seed=0)


@pytest.mark.parametrize("threads", THREADS)
def test_many_runs(bench, threads):
    job = partial(replicate, runs=10_000, episodes=10_000, threads=threads)
    baseline = make_c_baseline(
        "off_policy", threads, mc.exact.evaluate(BLACKJACK, POLICY, start=START), 4e-3
    )
    title = f"10,000 runs of 10,000, two estimators, {format_threads(threads)}"
    result = bench.time_with_baseline(title, job, baseline, 1e8, "episodes", 3)
    assert abs(result.bias["ordinary"][0]) < 5 * result.bias_stderr["ordinary"][0]


def test_every_count(bench):
    job = partial(replicate, runs=100, episodes=range(1, 10_001))
    bench.time("100 runs, read at every count to 10,000", job)


@pytest.mark.parametrize("row_count", [10_000, 100_000])
def test_small_rows(bench, row_count, tmp_path):
    grid, files = {"gamma": np.linspace(0.5, 0.999, row_count).tolist()}, count()
    alone = partial(mc.evaluate, BLACKJACK, POLICY, gamma=0.9, threads=1, **CLASSIC)
    sampling_time = median(measure_seconds(partial(alone, episodes=1e7)) for _ in range(5)) / 1000

    def job():
        options = {"policy": POLICY, "episodes": 10_000, "store": tmp_path / f"{next(files)}.db"}
        return sweep(mc.evaluate, grid, threads=1, **CLASSIC, **options)

    frame, (duration,) = bench.run(job, 1)
    assert len(frame) == row_count
    added = duration / row_count - sampling_time
    bench.row |= {
        "Job": f"A stored sweep of {row_count:,} cells of 10,000 episodes, 1 thread",
        "fastmc": f"adds {format_duration(added)} a cell",
        "Beside": f"play alone: {format_duration(sampling_time)}",
    }
    bench.record_target("300 µs", added < 300e-6)


def test_sequential_rows(bench):
    job = partial(sweep, mc.control, {"batch": [1]}, runs=200, episodes=1e5)
    title = f"200 cells of `batch=1` control, {format_threads(THREADS[-1])}"
    bench.time_with_baseline(
        title, job, time_as_baseline("1 thread", partial(job, threads=1)), rounds=3
    )


@pytest.mark.parametrize("row_count", [40, 400])
def test_dask(bench, row_count):
    from distributed import Client

    job = partial(sweep, mc.evaluate, {"episodes": [5e7]}, policy=POLICY, runs=row_count, **CLASSIC)
    workers = {"n_workers": THREADS[-1], "threads_per_worker": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", **workers) as client:
        title = f"Dask, {row_count} cells of 50 million episodes"
        distributed_job = partial(job, client=client)
        bench.time_with_baseline(
            title,
            distributed_job,
            time_as_baseline("local", job),
            min_ratio=0.85,
            rounds=max(120 // row_count, 1),
        )
