"""Coverage of 95% intervals."""

import pytest

from problems import coverage_problems, logs_without_propensities

SEEDS = range(200)


@pytest.mark.parametrize("logged", [False, True], ids=["model", "log"])
@pytest.mark.parametrize("name", coverage_problems.get_problems())
def test_panel(bench, name, logged):
    problem = coverage_problems.get_problems()[name]
    (finite, misses), _ = bench.run(
        lambda: coverage_problems.measure_intervals(problem, logged, SEEDS), 1
    )
    min_finite, max_finite, worst = (
        finite.mean(axis=1).min(),
        finite.mean(axis=1).max(),
        misses.mean(axis=1).max(),
    )
    bench.row |= {
        "Task": name,
        "From": f"{'a log' if logged else 'the model'}, {problem.episodes:,} episodes",
        "Finite": f"{min_finite:.0%}"
        + f" to {max_finite:.0%}" * (f"{max_finite:.0%}" != f"{min_finite:.0%}"),
        "Misses": f"{worst:.1%}",
    }
    bench.record_target(
        *(("8% misses", worst <= 0.08) if problem.is_hard else ("99% finite", min_finite >= 0.99))
    )


@pytest.mark.parametrize("episodes", [300, 3000, 50_000])
@pytest.mark.parametrize("name", logs_without_propensities.get_problems())
def test_without_probabilities(bench, name, episodes):
    seeds = SEEDS if episodes < 50_000 else range(100)
    fractions, _ = bench.run(
        lambda: logs_without_propensities.measure_intervals(
            logs_without_propensities.get_problems()[name], episodes, seeds
        ),
        1,
    )
    bench.row |= {"Task": name, "From": f"a log with no probabilities, {episodes:,} episodes"}
    for column, title in enumerate(["Finite", "Misses"]):
        model, *counted = fractions[:, column]
        bench.row[title] = f"model {model:.1%}, counted {max(counted):.1%}"
    bench.record_target("8% misses", fractions[:, 1].max() <= 0.08)
