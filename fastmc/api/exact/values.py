"""`exact.evaluate`, `exact.difference` and `exact.predict`: a policy's exact values."""

from collections.abc import Hashable
from typing import cast

from ...core import checks
from ...core.mdp import MDP
from ...core.policy import Policy
from ...core.results.values import ValueTable
from ...core.signatures import hide_annotations
from ...core.space import Start
from ...solvers.policy_evaluation import compute_action_values, evaluate_policy
from ...solvers.problem import PredictionProblem
from ..adapters import is_casino
from ..argument_types import AnyPolicy
lazy from ...casino.analyzer import compute_exact_value
lazy from ...casino.casino import Casino


@hide_annotations
def evaluate(
    env: MDP | Casino,
    policy: AnyPolicy | None = None,
    *,
    start: Start = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    action: Hashable = None,
) -> float:
    """Compute a policy's expected return.

    Parameters
    ----------
    env : MDP or Casino
        The environment. A casino must have no cut card.
    policy : array, dict, function or Chart
        The policy to evaluate.
    start : label, dict or array, optional
        The start distribution. The default is the environment's.
    gamma : float
        The discount factor.
    horizon : int, optional
        The maximum number of steps in an episode.
    action : label, optional
        The first action, after which the policy acts.

    Returns
    -------
    float

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> round(mc.exact.evaluate(game, game.stick_on(20), start=(13, 2, True)), 8)
    -0.27720419
    """
    if is_casino(env):
        checks.check_default_arguments(
            "a Casino", {"start": start, "gamma": gamma, "horizon": horizon, "action": action}
        )
        return compute_exact_value(env, policy)
    target = cast("Policy | None", policy)  # PredictionProblem rejects a casino's policies.
    problem = PredictionProblem(env, target, None, start, gamma, horizon, action)
    if problem.gamma == 1 and problem.horizon is None:
        problem.check_termination()
    return problem.compute_exact_value()


@hide_annotations
def difference(
    env: MDP | Casino,
    a: AnyPolicy | None,
    b: AnyPolicy | None,
    *,
    start: Start = None,
    gamma: float = 1.0,
    horizon: int | None = None,
) -> float:
    """Compute the value of policy `a` minus that of `b`.

    Parameters
    ----------
    env, start, gamma, horizon
        As for `evaluate`.
    a, b : policy

    Returns
    -------
    float

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> round(mc.exact.difference(game, game.stick_on(17), game.stick_on(20)), 6)
    0.274259
    """
    value_a, value_b = (
        evaluate(env, policy, start=start, gamma=gamma, horizon=horizon) for policy in (a, b)
    )
    return value_a - value_b


@hide_annotations
def predict(
    env: MDP, policy: Policy | None = None, *, gamma: float = 1.0, horizon: int | None = None
) -> ValueTable:
    """Compute a policy's v and q in every state.

    Parameters
    ----------
    env : MDP
        The environment.
    policy : array, dict or function
        The policy to evaluate.
    gamma : float
        The discount factor. At 1, values are NaN where the episode may never terminate.
    horizon : int, optional
        The maximum number of steps in a return.

    Returns
    -------
    ValueTable

    Examples
    --------
    >>> mc.exact.predict(mc.OneStateLoop(), {0: "left"}).q.round(9)
    array([[1., 0.]])
    """
    problem = PredictionProblem(env, policy, gamma=gamma, horizon=horizon)
    gamma, horizon = problem.gamma, problem.horizon
    v = next_v = evaluate_policy(env, problem.target, gamma, horizon)
    if horizon:
        next_v = evaluate_policy(env, problem.target, gamma, horizon - 1) if horizon > 1 else 0 * v
    names = ("env", "env_digest", "policy", "gamma", *["horizon"] * bool(horizon))
    parameters = {name: problem.parameters[name] for name in names}
    q = compute_action_values(env, next_v, gamma)
    return ValueTable(parameters=parameters, space=env, v=v, q=q)
