"""Logs."""

from dataclasses import replace
from functools import lru_cache, partial

import duckdb
import numpy as np
import pytest

import fastmc as mc
from fastmc.estimators.sampling.registry import IMPORTANCE_SAMPLING_ESTIMATORS as ESTIMATORS

from .timing import THREADS, check_estimate, format_threads, time_as_baseline

BLACKJACK = mc.Blackjack()
POLICY = BLACKJACK.stick_on(20)
EXACT = mc.exact.evaluate(BLACKJACK, POLICY)


@lru_cache(1)
def make_log(steps):
    """Coin-flip blackjack, whose episodes of 1.3 steps are the worst case for a cost by episode."""
    return mc.simulate(BLACKJACK, BLACKJACK.uniform_policy(), episodes=round(steps / 1.29), seed=0)


@pytest.mark.parametrize(
    ("steps", "estimator"),
    [*((5e6, name) for name in ESTIMATORS), (1e6, "weighted"), (5e7, "weighted")],
)
def test_evaluate(bench, steps, estimator):
    log = make_log(steps)
    job = partial(mc.evaluate, log, POLICY, estimator=estimator)
    title = f"`evaluate`, {estimator}, {steps / 1e6:.0f} million steps"
    check_estimate(bench.time(title, job, log.steps, "steps", limit=log.steps / 50e6), EXACT)


def test_predict(bench):
    log = make_log(5e6)
    job = partial(mc.predict, log, POLICY)
    bench.time("`predict`, 5 million steps", job, log.steps, "steps", limit=log.steps / 50e6)


def test_threads(bench):
    log, threads = make_log(5e6), THREADS[-1]
    job = partial(mc.evaluate, log, POLICY, estimator="per_decision")
    baseline = time_as_baseline(format_threads(1), partial(job, threads=1), log.steps)
    title = f"`evaluate`, per_decision, {format_threads(threads)}"
    bench.time_with_baseline(title, partial(job, threads=threads), baseline, log.steps, "steps")


@pytest.mark.parametrize("steps", [5e6, 5e7])
def test_fitting(bench, steps):
    log = make_log(steps)
    title, job = f"`MDP.from_episodes`, {steps / 1e6:.0f} million steps", mc.MDP.from_episodes
    assert bench.time(title, partial(job, log), log.steps, "steps", rounds=1).allowed.all()


def test_bootstrap(bench):
    estimate = mc.evaluate(make_log(5e6)[:100_000], POLICY)
    job = partial(estimate.interval, method="bootstrap")
    low, high = bench.time("1,000 resamples of 100,000 episodes", job, limit=0.5)
    assert low < estimate.value < high


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("steps", "named"), [(1e6, False), (1e6, True), (5e7, False)])
def test_reading(bench, kind, steps, named, tmp_path):
    log, path = make_log(steps), tmp_path / f"log.{kind}"
    if named:
        log = replace(log, ids=np.array([f"game-{number}" for number in log.ids], object))
    getattr(log, f"to_{kind}")(path)
    baseline = time_as_baseline(
        "DuckDB into a DataFrame", lambda: duckdb.sql(f"FROM '{path}'").df(), log.steps
    )
    title = f"`read_episodes`, {kind}, {steps / 1e6:.0f} million rows" + ", text ids" * named
    job, rounds = partial(mc.read_episodes, path), 5 if steps < 1e7 else 1
    assert (
        bench.time_with_baseline(title, job, baseline, log.steps, "rows", 1 / 1.5, rounds).steps
        == log.steps
    )
    path.unlink()
