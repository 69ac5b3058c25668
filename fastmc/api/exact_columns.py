"""The column that ``sweep(..., exact=True)`` adds from each configuration's exact solution."""

from collections.abc import Callable
from typing import Any

from ..core.mdp import MDP
from . import exact
from .adapters import is_casino
from .exact.curves import compute_regrets, compute_rmse
from .grid import Arguments

type ExactColumn = Callable[[Any], dict[str, float]]
"""Maps a result, of the type that the swept function returns, to a column's name and value."""


def make_exact_column(function_name: str, arguments: Arguments) -> ExactColumn:
    """Return the column for one configuration. Raise now if it has no exact solution."""
    env = arguments["env"]
    if function_name == "control" and is_casino(env):
        optimal_value = exact.evaluate(env)
        return lambda solution: {"regret": optimal_value - exact.evaluate(env, solution.chart)}
    if function_name == "control":
        MDP.check(env)
        return lambda solution: {"regret": compute_regrets(solution, solution.greedy[None]).item()}
    if function_name == "predict":
        MDP.check(env)
        return lambda values: {"rmse": compute_rmse(values, values.v).item()}
    spec = {name: arguments[name] for name in ("start", "gamma", "horizon")}
    if function_name == "difference":
        value = exact.difference(env, arguments["a"], arguments["b"], **spec)
    else:
        value = exact.evaluate(env, arguments["policy"], action=arguments.get("action"), **spec)
    return lambda _: {"exact": value}
