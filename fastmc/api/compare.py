"""`compare`: test values or a policy from other code against the exact solution."""

from ..core.mdp import MDP
from ..core.policy import Policy, as_probabilities
from ..core.results.estimate import compute_tail_probability
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..solvers.problem import PredictionProblem
from . import exact
from .argument_types import ValuesArgument
from .comparison import Comparison, compare_policy, compare_values


@hide_annotations
def compare(
    env: MDP,
    policy: Policy | None = None,
    *,
    v: ValuesArgument | None = None,
    q: ValuesArgument | None = None,
    visits: ValuesArgument | None = None,
    stderr: ValuesArgument | None = None,
    start: Start = None,
    gamma: float = 1.0,
    level: float = 0.99,
) -> Comparison:
    """Test your own `v` or `q` against the exact values, or with neither, your policy.

    Parameters
    ----------
    env : MDP
        The environment.
    policy : array, dict or function, optional
        The policy whose values were estimated. The default is the optimal policy.
    v, q : array, dict, Series or DataFrame
        Your values. A q may also be keyed by (state, action).
    visits : number, or shaped like the values
        The number of independent on-policy returns that each value averages.
    stderr : number, or shaped like the values
        Your standard errors instead, which every-visit and off-policy estimates need. With neither
        `visits` nor `stderr`, the values must be exact.
    start : label, dict or array, optional
        The start distribution of your episodes. The default is the environment's.
    gamma : float
        The discount factor.
    level : float
        The probability that correct code has no outlier.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> values = mc.predict(game, game.stick_on(20), episodes=1e5, seed=0)
    >>> mc.compare(game, game.stick_on(20), v=values.v, visits=values.v_visits).passed
    True
    >>> mc.compare(game, game.stick_on(20), v=values.v + 0.05, visits=values.v_visits).passed
    False
    """
    parameters = MDP.check(env).provenance() | {"gamma": gamma, "level": level}
    if (v is not None and q is not None) or (v is None and q is None and policy is None):
        raise TypeError("pass exactly one of v and q, or only a policy")
    if visits is not None and stderr is not None:
        raise TypeError("pass visits or stderr, not both")
    target = (
        exact.control(env, gamma=gamma).policy if policy is None else as_probabilities(env, policy)
    )
    if v is None and q is None:
        fields = compare_policy(env, target, start, gamma)
    else:
        fields = compare_values(
            PredictionProblem(env, target, None, start, gamma),
            "v" if q is None else "q",
            v if q is None else q,
            visits,
            stderr,
            compute_tail_probability(level),
        )
    return Comparison(parameters=parameters, space=env, **fields)
