"""A seed determines the results, whatever the threads, the process or the vector width."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import fastmc as mc
from fastmc.backends import threads
from fastmc.kernels.compiler.jit import VECTOR_WORDS
from fastmc.kernels.random.streams import STREAM_VERSION
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20, UNIFORM_POLICY, load_gymnasium_mdp
from tests.common import ROOT, run_python

RELEASED_VALUES = [
    -0.2768159,
    -0.3535911,
    -0.3448726340956314,
    -0.6294887571316702,
    0.5406129143056438,
]


def run_kernels(thread_count=None):
    """Run each kernel once, with several blocks, and return the results as dicts."""
    lake, options = load_gymnasium_mdp("FrozenLake-v1"), {"seed": 5, "threads": thread_count}
    results = [
        mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, episodes=1e7, **options),
        mc.evaluate(BLACKJACK, STICK_20, episodes=1e7, **options),
        mc.evaluate(
            BLACKJACK, STICK_20, behavior=UNIFORM_POLICY, gamma=0.9, episodes=1e6, **options
        ),
        mc.predict(BLACKJACK, STICK_20, episodes=1e6, **options),
        mc.control(lake, method="exploring_starts", gamma=0.99, episodes=1e6, **options),
    ]
    return [result.to_dict() for result in results]


def run_kernels_in_subprocess(thread_count, prelude="", **environment):
    code = (
        "from tests.kernels.test_reproducibility import run_kernels; "
        f"print(run_kernels({thread_count}))"
    )
    return run_python("-c", prelude + code, cwd=ROOT, **environment).stdout.strip()


def get_values(results):
    return [result["value"] for result in results[:3]] + [result["v"][0] for result in results[3:]]


@pytest.fixture(scope="module")
def expected():
    return run_kernels(1)


def test_seed_reproduces_released_values(expected):
    """If these change, say so in the changelog, and change the keys of stored results."""
    assert (STREAM_VERSION, get_values(expected)) == (1, RELEASED_VALUES)


@pytest.mark.parametrize("min_parallel_seconds", [-1, np.inf], ids=["prange", "thread pool"])
def test_results_are_identical_on_two_threads(expected, min_parallel_seconds, monkeypatch):
    if threads.count_available_threads() < 2:
        pytest.skip("needs two threads")
    driver_calls, original = [], threads.get_parallel_driver
    monkeypatch.setattr(threads, "_MIN_PARALLEL_SECONDS", min_parallel_seconds)
    monkeypatch.setattr(
        threads, "get_parallel_driver", lambda: driver_calls.append(1) or original()
    )
    assert run_kernels(2) == expected
    assert bool(driver_calls) == (min_parallel_seconds < 0)


def test_results_are_identical_for_concurrent_callers(expected):
    with ThreadPoolExecutor(3) as pool:
        pool_results = pool.map(run_kernels, [2, 2, 1])
        assert [run_kernels(2), *pool_results] == [expected] * 4


def test_results_are_identical_in_forked_workers(expected):
    # Start the parallel runtime, since a fork breaks it only once it is running.
    threads.get_parallel_driver()
    mc.evaluate(BLACKJACK, STICK_20, episodes=2e9)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(run_kernels, [2, 2], timeout=120)) == [expected] * 2


@pytest.mark.slow
def test_results_are_identical_without_simd_and_at_another_vector_width(expected):
    other_width = 4 if VECTOR_WORDS == 8 else 8
    prelude = f"from fastmc.kernels.compiler import jit; jit.VECTOR_WORDS = {other_width}; "
    no_simd = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_LOOP_VECTORIZE": 0}
    assert run_kernels_in_subprocess(1, prelude, **no_simd) == str(expected)


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_results_are_identical_on_seven_threads(expected, layer):
    prelude = (
        "from fastmc.backends import executor, threads; threads._MIN_PARALLEL_SECONDS = -1; "
        "assert executor.Executor(7).threads == 7; "
    )
    output = run_kernels_in_subprocess(7, prelude, NUMBA_NUM_THREADS=7, NUMBA_THREADING_LAYER=layer)
    assert output == str(expected)


def test_generated_seed_is_recorded_and_reproduces_the_result():
    first, second = (mc.evaluate(BLACKJACK, STICK_20, episodes=1000) for _ in range(2))
    assert first.seed != second.seed
    assert 0 <= first.seed < 2**53
    assert mc.evaluate(BLACKJACK, STICK_20, episodes=1000, seed=first.seed) == first
