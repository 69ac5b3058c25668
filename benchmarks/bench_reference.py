"""The reference job."""

import math
from functools import partial

import numba
import pytest

import fastmc as mc

from . import baselines
from .timing import (
    THREADS,
    check_estimate,
    format_threads,
    make_c_baseline,
    run_python,
    time_as_baseline,
)

BLACKJACK, START = mc.Blackjack(), (13, 2, True)
POLICY = BLACKJACK.stick_on(20)
EXACT = mc.exact.evaluate(BLACKJACK, POLICY, start=START)
COMMAND = ("-m", "fastmc", "reference", "--json")
TRIVIAL = """
import numba

@numba.njit(cache=True)
def double(x):
    return 2 * x

double(1)
"""


def run_reference(episodes, threads=None):
    return mc.evaluate(BLACKJACK, POLICY, start=START, episodes=episodes, threads=threads)


def make_tuned_baseline(threads):
    return make_c_baseline("reference_tuned", threads, EXACT, 1e-3)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize(("job", "min_ratio"), [("reference_tuned", 10), ("reference", None)])
def test_against_c(bench, job, min_ratio, threads):
    baseline, title = (
        make_c_baseline(job, threads, EXACT, 2e-3),
        f"100 million episodes, {format_threads(threads)}",
    )
    check_estimate(
        bench.time_with_baseline(
            title, partial(run_reference, 1e8, threads), baseline, 1e8, "episodes", min_ratio
        ),
        EXACT,
    )


@pytest.mark.parametrize(
    ("title", "optimal", "start"),
    [("A policy table", True, START), ("From the deal", False, None), ("Both", True, None)],
)
def test_any_policy_and_start(bench, title, optimal, start):
    policy = mc.exact.control(BLACKJACK).policy if optimal else POLICY
    job = partial(mc.evaluate, BLACKJACK, policy, start=start, episodes=1e8, threads=1)
    result = bench.time_with_baseline(
        f"{title}, 1 thread", job, make_tuned_baseline(1), 1e8, "episodes", 4
    )
    check_estimate(result, mc.exact.evaluate(BLACKJACK, policy, start=start))


@pytest.mark.parametrize(
    ("name", "evaluate", "episodes"),
    [
        ("Numba `prange`", baselines.evaluate_with_prange, 5_000_000),
        ("NumPy", baselines.evaluate_with_numpy, 1_000_000),
        ("pure Python", baselines.evaluate_in_python, 200_000),
        ("Gymnasium", baselines.evaluate_with_gymnasium, 20_000),
    ],
)
def test_against_what_users_write(bench, name, evaluate, episodes):
    def run_checked():
        assert evaluate(episodes) == pytest.approx(EXACT, abs=5 / math.sqrt(episodes))

    numba.set_num_threads(1)
    job, baseline = partial(run_reference, 1e8, 1), time_as_baseline(name, run_checked, episodes)
    check_estimate(
        bench.time_with_baseline("100 million episodes, 1 thread", job, baseline, 1e8, "episodes"),
        EXACT,
    )


@pytest.mark.skipif(len(THREADS) < 2, reason="needs two cores")
def test_scaling(bench):
    alone = time_as_baseline("1 thread", partial(run_reference, 1e9, 1), 1e9)
    bench.time_with_baseline(
        "1e9 episodes, 2 threads", partial(run_reference, 1e9, 2), alone, 1e9, "episodes", 1.8
    )


def test_1e11_episodes(bench):
    def run(episodes):
        code = (
            "import fastmc as mc, resource; game = mc.Blackjack(); "
            f"found = mc.evaluate(game, game.stick_on(20), start={START}, episodes={episodes}, "
            "seed=0); print(found.value, found.stderr, resource.getrusage(0).ru_maxrss / 1024)"
        )
        return [float(word) for word in run_python("-c", code).split()]

    run(1e8)
    (value, stderr, peak), (duration,) = bench.run(partial(run, 1e11), 1)
    assert abs(value - EXACT) < 4 * stderr
    bench.row |= {
        "Job": "1e11 episodes, seed 0, in a new process",
        "fastmc": f"{duration:.1f} s, {peak:.0f} MiB, {(value - EXACT) / stderr:+.2f} errors out",
        "Beside": f"1e8 episodes: {run(1e8)[2]:.0f} MiB",
    }


def test_small_call(bench):
    bench.time("1,000 episodes", partial(run_reference, 1000), limit=300e-6, rounds=1000)


def test_building_again(bench):
    bench.time("`Blackjack()` again", mc.Blackjack, rounds=1000)


def test_warm_command(bench, tmp_path):
    (script := tmp_path / "trivial.py").write_text(TRIVIAL)
    baseline = time_as_baseline("a trivial cached kernel", partial(run_python, str(script)))
    bench.time_with_baseline(
        "`fastmc reference`, warm", partial(run_python, *COMMAND), baseline, min_ratio=1 / 1.3
    )


def test_first_command(bench, tmp_path_factory):
    def run():
        run_python(*COMMAND, NUMBA_CACHE_DIR=str(tmp_path_factory.mktemp("cache")))

    bench.time("`fastmc reference`, compiling", run, limit=10, rounds=1)
