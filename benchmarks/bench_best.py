"""Choosing the best."""

from statistics import median

import numpy as np
import pytest

import fastmc as mc
from problems import selection_problems
from problems.selection_problems import INVENTORY, LEVELS

from .timing import format_duration

ARM_GRIDS = selection_problems.ARM_GRIDS | selection_problems.BORROWED_OUTCOMES


def measure_decisions(bench, title, choose, seed_count, max_error_rate=0.05, should_decide=True):
    """Fill the row from `choose(seed)`, which returns a choice and whether it is right."""
    choose(seed_count)
    seeds, outcomes = iter(range(seed_count)), []
    _, times = bench.run(lambda: outcomes.append(choose(next(seeds))), seed_count)
    decided = np.array([outcome[0].decided for outcome in outcomes])
    error_rate = np.mean(decided & [not outcome[1] for outcome in outcomes])
    bench.row |= {
        "Grid": f"{title}, {seed_count} seeds",
        "Time": format_duration(median(times)),
        "Result": f"{decided.mean():.1%} decided, {error_rate:.1%} decided wrongly",
    }
    bench.record_target(
        "all decided, " * should_decide + f"{max_error_rate:.0%} wrongly",
        error_rate <= max_error_rate and (decided.all() or not should_decide),
    )
    return outcomes


@pytest.mark.parametrize("name", [*ARM_GRIDS, "generated grids with rare outcomes"])
def test_guarantee(bench, name):
    def choose(seed):
        return selection_problems.choose_arm(
            ARM_GRIDS.get(name) or selection_problems.generate_arms(seed), seed
        )

    outcomes = measure_decisions(bench, name, choose, 200)
    bench.row["Result"] += f", {np.mean([covers for *_, covers in outcomes]):.1%} covered"


@pytest.mark.parametrize("name", selection_problems.RARE_GRIDS)
def test_rare_outcomes(bench, name):
    grid = selection_problems.RARE_GRIDS[name]
    max_error_rate = 1 - grid.keywords.get("confidence", 0.95)
    should_decide = grid.env.parameters.kind != selection_problems.LOTTERY
    measure_decisions(bench, name, grid.choose, 40, max_error_rate, should_decide)


@pytest.mark.parametrize("within", [1.0, 0.0])
def test_time(bench, within):
    def choose():
        return mc.best(LEVELS, within=within, seed=0, **INVENTORY)

    choose()
    choice, times = bench.run(choose, 3)
    assert choice.decided
    bench.row |= {
        "Grid": f"1,000 reorder levels, within {within:g}",
        "Time": format_duration(median(times)),
        "Result": f"decided in {choice.episodes:,} episodes",
    }
    bench.record_target("2 s", median(times) <= 2)
