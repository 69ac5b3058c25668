"""Statistical assertions, and helpers that many tests use."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import strategies

ROOT = Path(__file__).parents[1]
ESTIMATORS = [
    "ordinary",
    "weighted",
    "per_decision",
    "discounting_aware",
    "weighted_discounting_aware",
]
LOG_ESTIMATORS = [*ESTIMATORS, "weighted_per_decision", "doubly_robust"]

seeds = strategies.integers(0, 2**32)


def assert_within_stderrs(values, stderrs, expected):
    """Assert that `values` are within 4 `stderrs` of `expected`, with Bonferroni's correction.

    Correct code fails about once in 16,000 calls.
    """
    values, stderrs, expected = np.broadcast_arrays(values, stderrs, expected)
    assert values.size
    assert np.isfinite(stderrs).all()
    max_z_score = -NormalDist().inv_cdf(NormalDist().cdf(-4) / values.size)
    np.testing.assert_array_less(np.abs(values - expected), max_z_score * stderrs + 1e-9)


def assert_within_stderr(estimate, expected):
    """Apply `assert_within_stderrs` to the `Estimate` `estimate`."""
    assert_within_stderrs(estimate.value, estimate.stderr, expected)


def assert_sample_mean(samples, expected):
    """Apply `assert_within_stderrs` to the mean of `samples`."""
    samples = np.asarray(samples, float)
    assert_within_stderrs(samples.mean(), samples.std(ddof=1) / np.sqrt(len(samples)), expected)


def run_python(*arguments, cwd=None, check=True, **variables):
    """Run Python in a subprocess with the environment `variables`. None unsets a variable."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400
    )
    assert process.returncode == 0 or not check, process.stderr
    return process


def mark_long(*values, id=None):
    """Return a case that runs only before a release: it compiles kernels for covered behavior."""
    return pytest.param(*values, id=id, marks=pytest.mark.long)
