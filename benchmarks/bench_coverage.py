"""Coverage of 95% intervals on logs."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import fastmc as mc
from examples.machine import LOGGING_POLICY, machine
from fastmc.estimators.sampling.registry import IMPORTANCE_SAMPLING_ESTIMATORS as ESTIMATORS
from problems.random_mdps import EXAMPLES

LOGS = 1000
BLACKJACK = mc.Blackjack()


class Problem(NamedTuple):
    env: mc.MDP
    target: Any
    behavior: Any
    episode_options: dict  # Where episodes start and stop.
    gamma: float
    bound: float  # The largest product of ratios, times the largest sum of rewards.


PROBLEMS = {
    "machine": Problem(
        machine,
        mc.read_policy(EXAMPLES / "policy.csv"),
        LOGGING_POLICY,
        {"horizon": 4},
        0.9,
        (1 / 0.6) ** 4 * 12,
    ),
    "blackjack": Problem(
        BLACKJACK,
        BLACKJACK.stick_on(20),
        BLACKJACK.uniform_policy(),
        {"start": (16, 10, False)},
        1.0,
        2**5,
    ),
}


@pytest.mark.parametrize(
    ("name", "episodes", "estimator"),
    [("machine", 200, estimator) for estimator in ESTIMATORS]
    + [
        ("blackjack", episodes, estimator)
        for episodes in (150, 5000)
        for estimator in ("ordinary", "weighted", "weighted_per_decision", "doubly_robust")
    ],
)
def test_intervals(bench, name, episodes, estimator):
    env, target, behavior, episode_options, gamma, bound = PROBLEMS[name]
    exact = mc.exact.evaluate(env, target, gamma=gamma, **episode_options)
    methods = {"normal": None, "bootstrap": None}
    if estimator != "doubly_robust":  # Its terms' bound would depend on the fitted q.
        methods["bernstein"] = bound

    def intervals(seed):
        log = mc.simulate(env, behavior, episodes=episodes, seed=seed, **episode_options)
        result = mc.evaluate(
            log, target, estimator=estimator, gamma=gamma, horizon=episode_options.get("horizon")
        )
        return [result.interval(method=method, bound=bound) for method, bound in methods.items()]

    bounds, _ = bench.run(lambda: np.array([intervals(seed) for seed in range(LOGS)]), 1)
    bench.row |= {
        "Log": f"{name}, {episodes:,} episodes",
        "Estimator": estimator,
        "Infinite": f"{np.isinf(bounds[:, 0, 0]).mean():.1%}",
    }
    for method, (low, high) in zip(methods, bounds.transpose(1, 2, 0), strict=True):
        covers, finite = (low <= exact) & (exact <= high), np.isfinite(low)
        width = np.median((high - low)[finite])
        bench.row[method.capitalize()] = f"{covers[finite].mean():.1%}, {width:.2g} wide"
