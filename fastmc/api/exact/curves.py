"""`exact.learning_curve`: the exact regret or RMSE of a result at each checkpoint of its curve."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pandas as pd

from ...core.mdp import MDP
from ...core.results.values import Curve, Solution, ValueCurve, Values
from ...core.signatures import hide_annotations
from ...core.space import Start
from ...solvers.policy_evaluation import evaluate_policy
from ...solvers.reachability import get_max_depth
from ...solvers.regret import compute_acyclic_regrets
from .policies import regret

type Run = Solution | Values
type Runs = Run | Sequence[Run] | pd.DataFrame | pd.Series
"""One result of `control` or `predict`, several, or the table of a sweep of them."""


def compute_regrets(solution: Solution, policies: np.ndarray, start: Start = None) -> np.ndarray:
    """Return the regret of each of the greedy `policies` (policies, states).

    The MDP, discount and horizon are those of `solution`, as is the default `start`.
    """
    env = MDP.check(solution.space)
    gamma, horizon = solution.parameters["gamma"], solution.parameters["horizon"]
    start = solution.start if start is None else env.make_start_distribution(start)
    if not horizon and get_max_depth(env):
        return compute_acyclic_regrets(env, policies, start, gamma)
    distinct, indices = np.unique(policies, axis=0, return_inverse=True)
    regrets = np.array(
        [regret(env, policy, start=start, gamma=gamma, horizon=horizon) for policy in distinct]
    )
    return np.asarray(regrets[indices.ravel()])


def compute_rmse(values: Values, v: np.ndarray) -> np.ndarray:
    """Return the root mean squared error of each `v` (..., states), over non-terminal states.

    The MDP, policy, discount and horizon are those of `values`.
    """
    env = MDP.check(values.space)
    gamma = values.parameters["gamma"]
    if values.target is None:
        raise ValueError("these values have no target policy, so their exact values are unknown")
    target = values.target
    horizon = values.parameters.get("horizon")
    key = "values", values.parameters["policy"], gamma, horizon
    exact_v = env.cached(key, lambda: evaluate_policy(env, target, gamma, horizon))
    is_counted = ~env.terminal & ~np.isnan(exact_v)
    return np.asarray(np.sqrt(np.square(np.nan_to_num(v) - exact_v)[..., is_counted].mean(axis=-1)))


def get_curve(run: Run) -> Curve | ValueCurve:
    """Return the curve of `run`. Raise ValueError if it has none."""
    if run.curve is None:
        raise ValueError("these values have no curve; pass curve= to predict")
    return run.curve


def _truncate_curve(run: Run, point_count: int) -> Run:
    """Return `run` with only the first `point_count` points of its curve."""
    curve = get_curve(run)
    if len(curve) == point_count:
        return run
    arrays = {name: array[:point_count] for name, array in vars(curve).items() if array is not None}
    changes: dict[str, Any] = {"curve": replace(curve, **arrays)}
    return replace(run, **changes)


def as_runs(results: Runs) -> list[Run]:
    """Return `results` as a list of runs whose curves have the same checkpoints.

    Runs with a budget of steps reach different episode counts, so only the common ones are kept.
    """
    items: Any = results  # Tested by attribute, so that pandas is not imported.
    items = items["result"] if hasattr(items, "columns") else items
    runs = list(items) if isinstance(items, list | tuple) or hasattr(items, "iloc") else [items]
    if not runs or not all(isinstance(run, Solution | Values) for run in runs):
        raise TypeError(
            f"a learning curve needs results of control or predict, got {results!r:.80}"
        )
    point_count = min(len(get_curve(run)) for run in runs)
    runs = [_truncate_curve(run, point_count) for run in runs]
    checkpoints = get_curve(runs[0]).episodes
    if not all(np.array_equal(get_curve(run).episodes, checkpoints) for run in runs):
        raise ValueError(
            "these curves were recorded at different counts; pass the same curve= to each run"
        )
    return runs


@hide_annotations
def learning_curve(solution: Runs, *, start: Start = None) -> np.ndarray:
    """Compute a result's exact error at each episode count of its curve.

    For `fastmc.control` that is the `regret` of the greedy policy. For `fastmc.predict` it is the
    root mean squared error of v, over the non-terminal states.

    Parameters
    ----------
    solution : Solution, Values, a list of them, or a sweep's DataFrame
        Its discount factor and horizon apply.
    start : label, dict or array, optional
        The start distribution of a regret. The default is the solution's.

    Returns
    -------
    ndarray
        A number for each of ``solution.curve.episodes``. Several results give a row each, over
        the counts that all of them reached.

    Examples
    --------
    >>> regrets = mc.exact.learning_curve(mc.control(mc.Blackjack(), episodes=1e6, seed=0))
    >>> bool(regrets[-1] < 0.001 < regrets[0])
    True
    """
    rows = []
    for run in as_runs(solution):
        if isinstance(run, Solution):
            rows.append(compute_regrets(run, run.curve.greedy, start))
        else:
            assert run.curve is not None
            rows.append(compute_rmse(run, run.curve.v))
    return rows[0] if isinstance(solution, Solution | Values) else np.array(rows)
