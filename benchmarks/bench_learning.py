"""What control learns."""

from functools import partial

import numpy as np
import pytest

import fastmc as mc

SEEDS = range(10)
LIMITS = {"exploring_starts": 0.02, "epsilon_soft": 0.02, "off_policy": 0.05}
PROBLEMS = {
    "blackjack": (mc.Blackjack, 1.0),
    "racetrack `bend`": (partial(mc.Racetrack, "bend"), 1.0),
    "racetrack `chicane`": (partial(mc.Racetrack, "chicane"), 1.0),
} | {
    f"{name}, gamma {gamma:g}": (partial(mc.MDP.from_gymnasium, name), gamma)
    for name in ("FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1")
    for gamma in (0.99, 1.0)
}


def fill_row(bench, title, env, gamma, seeds, **options):
    """Learn once from each seed, and return the policies' exact regrets."""
    remaining_seeds, policies = iter(seeds), []
    options = {"method": "exploring_starts"} | options

    def learn():
        policies.append(mc.control(env, gamma=gamma, seed=next(remaining_seeds), **options).policy)

    bench.run(learn, len(seeds))
    soft, starts = 0.1 * (options.get("method") == "epsilon_soft"), env.start > 0
    best = env.start[starts] @ mc.exact.control(env, gamma=gamma, epsilon=soft).v[starts]
    values = [env.start[starts] @ mc.exact.predict(env, p, gamma=gamma).v[starts] for p in policies]
    fractions = np.nan_to_num(np.abs((best - values) / best), nan=np.inf)
    bench.row |= {
        "Job": title,
        "Episodes": f"{options['episodes']:,.0f}",
        "Mean regret": f"{fractions.mean():.2%}",
        "Worst": f"{fractions.max():.2%}",
        "Optimal": f"{np.sum(fractions < 1e-9)} of {len(seeds)}",
        "Target": "",
    }
    return fractions


@pytest.mark.parametrize("method", LIMITS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_methods(bench, problem, method):
    build, gamma = PROBLEMS[problem]
    fractions = fill_row(
        bench,
        f"{problem}, `{method}`",
        build(),
        gamma,
        SEEDS if "gamma" in problem else SEEDS[:3],
        episodes=5e6,
        method=method,
    )
    if "gamma" in problem or method == "exploring_starts":
        bench.record_target(f"{LIMITS[method]:.0%} at worst", fractions.max() <= LIMITS[method])


@pytest.mark.parametrize("batch", [None, 1])
def test_batches(bench, batch):
    title = f"blackjack, `batch={batch}`"
    fill_row(bench, title, mc.Blackjack(), 1.0, range(100), episodes=5e5, batch=batch)


@pytest.mark.parametrize("explore", ["uniform", "focused"])
def test_focus(bench, explore):
    title = f"blackjack, `explore={explore!r}`"
    fractions = fill_row(
        bench, title, mc.Blackjack(), 1.0, range(100), episodes=1e7, explore=explore
    )
    if explore == "focused":
        bench.record_target("95 optimal", np.sum(fractions < 1e-9) >= 95)
