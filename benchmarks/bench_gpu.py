"""On a GPU."""

from functools import partial

import numpy as np
import pytest

import fastmc as mc
from problems.casino_strategies import COUNTER, S17, SHOE
from problems.devices import has_gpu
from problems.random_mdps import make_dense_arrays
from problems.simulators import SIMULATORS

from .timing import THREADS, format_threads, time_as_baseline

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

BLACKJACK = mc.Blackjack()
SMALL = mc.MDP.from_arrays(**make_dense_arrays(16))
TARGET_POLICY = np.tile([0.24, 0.26, 0.26, 0.24], (16, 1))
JOBS = {
    "The reference job": (
        partial(mc.evaluate, BLACKJACK, BLACKJACK.stick_on(20), start=(13, 2, True)),
        2e12,
        750e9,
    ),
    "Blackjack's best policy, from the deal": (
        partial(mc.evaluate, BLACKJACK, mc.exact.control(BLACKJACK).policy),
        5e11,
        None,
    ),
    "Blackjack, off-policy": (
        partial(
            mc.evaluate, BLACKJACK, BLACKJACK.stick_on(20), behavior=BLACKJACK.uniform_policy()
        ),
        1e11,
        None,
    ),
    "A casino's six decks": (partial(mc.evaluate, SHOE, S17), 1e11, 42e9),
    "The same, counting": (partial(mc.evaluate, SHOE, COUNTER), 5e10, None),
    "16 states, 20 steps an episode": (partial(mc.evaluate, SMALL, TARGET_POLICY), 1e10, None),
    "The same, off-policy": (
        partial(mc.evaluate, SMALL, TARGET_POLICY, behavior=SMALL.uniform_policy()),
        5e9,
        None,
    ),
}
SIMULATOR_JOBS = {
    f"A simulator: {name}": (partial(mc.evaluate, problem.env, problem.policy), 5e9, None)
    for name, problem in SIMULATORS.items()
    if problem.kind != "loops"
}


@pytest.mark.parametrize("name", JOBS | SIMULATOR_JOBS)
def test_rate(bench, name):
    job, episodes, target = (JOBS | SIMULATOR_JOBS)[name]
    cpu_baseline = time_as_baseline(
        format_threads(THREADS[-1]), partial(job, episodes=episodes / 50), episodes / 50
    )
    bench.time_with_baseline(
        f"{name}, {episodes:.0e} episodes",
        partial(job, episodes=episodes, device="cuda"),
        cpu_baseline,
        episodes,
        "episodes",
        20 if name in SIMULATOR_JOBS else None,
        rounds=3,
    )
    if target:
        bench.record_target(
            f"{target / 1e6:,.0f} M episodes/s", episodes / np.median(bench.times) >= target
        )
