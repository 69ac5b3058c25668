"""Control."""

from functools import partial

import pytest

import fastmc as mc

from .timing import THREADS, format_threads, make_c_baseline, time_as_baseline

BLACKJACK = mc.Blackjack()
BEST = mc.exact.control(BLACKJACK)


@pytest.mark.parametrize(
    ("batch", "threads", "episodes", "min_ratio"),
    [*((None, t, 5e7, 4) for t in THREADS), (1, 1, 1e7, 1)],
)
def test_exploring_starts(bench, batch, threads, episodes, min_ratio):
    job = partial(mc.control, BLACKJACK, episodes=episodes, batch=batch, threads=threads)
    title = f"Exploring starts, blackjack, `batch={batch}`, {format_threads(threads)}"
    baseline = make_c_baseline("exploring_starts", threads, BEST.v.mean(), 3e-3)
    result = bench.time_with_baseline(title, job, baseline, episodes, "episodes", min_ratio)
    assert result.v.mean() == pytest.approx(BEST.v.mean(), abs=3e-3)


def measure_mean_length(solution):
    """Return the mean episode length under the final behavior policy of `solution`."""
    epsilon = solution.parameters["epsilon"]
    policy = epsilon * BLACKJACK.uniform_policy() + (1 - epsilon) * BEST.policy
    return mc.simulate(BLACKJACK, policy, episodes=1e5, seed=0).steps / 1e5


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize("method", ["epsilon_soft", "off_policy"])
def test_other_methods(bench, method, batch):
    episodes = 1e7 if batch else 3e7
    exploring = partial(mc.control, BLACKJACK, episodes=episodes, batch=batch, threads=1)
    job = partial(exploring, method=method)
    # No state recurs in blackjack, so exploring starts counts a visit for every step.
    baseline = time_as_baseline("exploring starts", exploring, exploring().q_visits.sum())
    steps = episodes * measure_mean_length(job())
    bench.time_with_baseline(
        f"`{method}`, `batch={batch}`, 1 thread", job, baseline, steps, "steps", 0.5, rounds=5
    )
