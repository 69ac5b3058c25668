"""Times a job, alone or alternating with a baseline, and fills in its row of the table."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import pytest

import fastmc as mc

from . import c_baseline

THREADS = sorted({1, os.cpu_count() or 1})


class Baseline(NamedTuple):
    """`measure_rate` runs the job once, and returns its work per second."""

    name: str
    measure_rate: Callable[[], float]


def time_as_baseline(name: str, job: Callable[[], Any], work: float = 1) -> Baseline:
    """Return `job`, which does `work` units a call, as a baseline."""
    return Baseline(name, lambda: work / measure_seconds(job))


def make_c_baseline(job: str, threads: int, exact: float, tolerance: float) -> Baseline:
    """Return the C baseline `job`. Each run must be within `tolerance` of `exact`."""

    def measure_rate() -> float:
        episodes_per_second, estimate = c_baseline.measure_job(job, threads)
        assert estimate == pytest.approx(exact, abs=tolerance)
        return episodes_per_second

    return Baseline(f"C `{job}`", measure_rate)


def measure_seconds(job: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def run_python(*arguments: str, **variables: str) -> str:
    """Run a new Python process with these environment variables, and return what it prints."""
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def check_estimate(estimate: mc.Estimate, exact: float) -> None:
    assert abs(estimate.value - exact) < 5 * estimate.stderr < float("inf")


def format_duration(duration: float) -> str:
    scale, unit = (1, "s") if duration >= 1 else (1e3, "ms") if duration >= 1e-3 else (1e6, "µs")
    return f"{float(f'{duration * scale:.3g}'):g} {unit}"


def format_rate(rate: float, unit: str | None) -> str:
    if unit is None:
        return format_duration(1 / rate)
    return f"{float(f'{rate / 1e6:.3g}'):,g} M {unit}/s"


def format_threads(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


class Bench:
    """One row. `work` is what one call does, in `unit`s; with no unit, the row shows a time."""

    def __init__(self, benchmark: Any) -> None:
        self._benchmark, self.row = benchmark, benchmark.extra_info

    def run(
        self, job: Callable[[], Any], rounds: int, before: Any = None
    ) -> tuple[Any, list[float]]:
        """Return the last result of `job`, and the seconds of each round."""
        result = self._benchmark.pedantic(job, setup=before, rounds=rounds)
        self.times = self._benchmark.stats.stats.data
        return result, self.times

    def record_target(self, target: str, is_met: bool) -> None:
        self.row["Target"] = target if is_met else f"**{target}: missed**"

    def time(
        self,
        title: str,
        job: Callable[[], Any],
        work: float = 1,
        unit: str | None = None,
        limit: float | None = None,
        rounds: int = 5,
    ) -> Any:
        """Time a warm job, which should take under `limit` seconds."""
        job()
        result, times = self.run(job, rounds)
        self.row |= {"Job": title, "fastmc": format_rate(work / median(times), unit)}
        if limit:
            self.record_target(format_rate(work / limit, unit), median(times) <= limit)
        return result

    def time_with_baseline(
        self,
        title: str,
        job: Callable[[], Any],
        baseline: Baseline,
        work: float = 1,
        unit: str | None = None,
        min_ratio: float | None = None,
        rounds: int = 7,
    ) -> Any:
        """Alternate `baseline` and `job`. The median ratio of rates should reach `min_ratio`."""
        job(), baseline.measure_rate()
        baseline_rates: list[float] = []
        result, times = self.run(
            job, rounds, lambda: baseline_rates.append(baseline.measure_rate())
        )
        self.record_comparison(
            title,
            [work / duration for duration in times],
            baseline.name,
            baseline_rates,
            unit,
            min_ratio,
        )
        return result

    def record_comparison(
        self,
        title: str,
        rates: list[float],
        name: str,
        baseline_rates: list[float],
        unit: str | None,
        min_ratio: float | None,
    ) -> None:
        """Fill in the row from paired rates."""
        ratio = median(a / b for a, b in zip(rates, baseline_rates, strict=True))
        self.row |= {
            "Job": title,
            "fastmc": format_rate(median(rates), unit),
            "Beside": f"{name}: {format_rate(median(baseline_rates), unit)}",
            "Speed ratio": f"{float(f'{ratio:.3g}'):,g}",
            "Target": "",
        }
        if min_ratio:
            self.record_target(f"{min_ratio:.2g}", ratio >= min_ratio)
