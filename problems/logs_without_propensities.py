"""Logs with no probabilities, for measuring the intervals of the estimators that need none."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import fastmc as mc
from fastmc.core.policy import make_epsilon_greedy_policy

from . import coverage_problems
from .small_mdps import make_inventory_mdp

METHODS = {
    "model": {"estimator": "model"},
    "counted, weighted": {"behavior": "estimate"},
    "counted, doubly robust": {"behavior": "estimate", "estimator": "doubly_robust"},
}


class LogProblem(NamedTuple):
    env: mc.MDP
    target: Any
    behavior: Any
    gamma: float = 1.0
    truncation: int | None = None
    horizon: int | None = None


@cache
def get_problems() -> dict[str, LogProblem]:
    shop = make_inventory_mdp()
    best = mc.exact.control(shop, gamma=0.95).greedy
    stock = shop, best, make_epsilon_greedy_policy(shop, best, 0.3)
    known = {
        name: LogProblem(problem.env, problem.target, problem.behavior, problem.gamma)
        for name, problem in coverage_problems.get_problems().items()
        if name
        in (
            "blackjack, from coin flips",
            "lake, from 0.1-greedy play",
            "lake, from uniform play",
            "machine",
        )
    }
    return known | {
        "inventory, 52 weeks": LogProblem(*stock, truncation=52, horizon=52),
        "inventory, for ever at 0.95": LogProblem(*stock, gamma=0.95, truncation=52),
    }


def measure_intervals(
    problem: LogProblem, episodes: int, seeds: range, methods: Any = METHODS
) -> np.ndarray:
    """Return for each of `methods` the fractions of intervals that are finite, and that miss."""
    arguments, rows = {"gamma": problem.gamma, "horizon": problem.horizon}, []
    exact_value = mc.exact.evaluate(problem.env, problem.target, **arguments)
    for seed in seeds:
        log = mc.simulate(
            problem.env, problem.behavior, episodes=episodes, horizon=problem.truncation, seed=seed
        )
        for method in methods:
            result = mc.evaluate(
                replace(log, behavior_prob=None), problem.target, **arguments, **METHODS[method]
            )
            low, high = result.interval()
            rows.append((result.stderr < np.inf, not low <= exact_value <= high))
    return np.reshape(rows, (len(seeds), -1, 2)).mean(axis=0)
