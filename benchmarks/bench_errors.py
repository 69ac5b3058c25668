"""The rule for errors."""

import numpy as np
import pytest

from problems import distributions

SEEDS, MEMBERS = 1000, range(3, 6)


@pytest.mark.parametrize("family", distributions.FAMILIES)
def test_family(bench, family):
    members = [distributions.make_member(family, number) for number in MEMBERS]

    def score_members():
        return np.array(
            [
                [
                    distributions.score_intervals(x, call_path, SEEDS)
                    for call_path in distributions.CALL_PATHS
                ]
                for x in members
            ]
        )

    result, _ = bench.run(score_members, 1)
    finite, misses, widths = result.reshape(-1, 3).T
    bench.row |= {
        "Family": family,
        "Finite, least": f"{finite.min():.1%}",
        "Misses, median": f"{np.median(misses):.1%}",
        "Misses, most": f"{misses.max():.1%}",
        "Width, most": "" if family in distributions.HARD else f"{widths.max():.2f}",
    }
    if family in distributions.HARD:
        bench.record_target("8% misses", misses.max() <= 0.08)
    else:
        widest = 2 if max(member.episodes for member in members) < 30 else 1.3
        met = finite.min() >= 0.99 and misses.max() <= 0.07 and widths.max() <= widest
        bench.record_target(f"99% finite, 7% misses, {widest} wide", met)
