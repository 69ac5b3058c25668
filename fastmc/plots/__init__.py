"""Matplotlib plots of results. Each function takes an optional `ax`, and returns the axes."""

from collections.abc import Sequence
from functools import singledispatch

from matplotlib.axes import Axes

from ..api.comparison import Comparison
from ..api.exact import Diagnosis
from ..casino.results import CasinoEstimate, CasinoSolution
from ..core.results.choice import Choice
from ..core.results.distribution import Distribution
from ..core.results.estimate import Estimate
from ..core.results.replication import Replication
from ..core.results.values import Optimum, ValueTable
from ..environments.builtin.blackjack import Blackjack
from ..environments.builtin.racetrack import Racetrack
from .blackjack import draw_blackjack_panels, policy_chart, value_heatmap, value_surface
from .candidates import candidates
from .casino import edge_by_count, strategy_card
from .curves import (
    differences,
    error_curves,
    expected_errors,
    intervals,
    learning_curve,
    return_distribution,
    running_estimates,
    state_values,
)
from .grids import grid_values, racetrack_paths

__all__ = [
    "candidates",
    "differences",
    "draw",
    "edge_by_count",
    "error_curves",
    "expected_errors",
    "grid_values",
    "intervals",
    "learning_curve",
    "policy_chart",
    "racetrack_paths",
    "return_distribution",
    "running_estimates",
    "state_values",
    "strategy_card",
    "value_heatmap",
    "value_surface",
]


@singledispatch
def draw(result: object, ax: Axes | None = None) -> Axes | Sequence[Axes]:
    """Draw the default plot for the type of `result`. Blackjack has two panels, or one on `ax`."""
    raise TypeError(f"there is no default plot for {result!r:.80}")


draw.register(
    Estimate,
    lambda estimate, ax=None: intervals({estimate.parameters["estimator"]: estimate}, ax=ax),
)
draw.register(CasinoEstimate, edge_by_count)
draw.register(
    CasinoSolution, lambda solution, ax=None: strategy_card(solution.policy, solution.table, ax)
)
draw.register(Choice, lambda choice, ax=None: candidates(choice, ax=ax))
draw.register(Distribution, return_distribution)
draw.register(Replication, error_curves)
draw.register(Comparison, differences)
draw.register(Diagnosis, expected_errors)


@draw.register
def _draw_value_table(result: ValueTable, ax: Axes | None = None) -> Axes | Sequence[Axes]:
    space = result.space
    if isinstance(space, Blackjack):
        return draw_blackjack_panels(result, ax)
    if isinstance(space, Racetrack) and isinstance(result, Optimum):
        return racetrack_paths(space, result.greedy, ax)
    if isinstance(space, Racetrack) or getattr(space, "grid_shape", None):
        return grid_values(result, ax=ax)
    return state_values(result, ax)
