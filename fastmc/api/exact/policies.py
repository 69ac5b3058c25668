"""`exact.control` and `exact.regret`: the optimal policy, and a policy's loss relative to it."""

from functools import partial

import numpy as np

from ...core import checks
from ...core.mdp import MDP
from ...core.policy import Policy, make_epsilon_greedy_policy
from ...core.results.values import Optimum
from ...core.signatures import hide_annotations
from ...core.space import Start
from ...solvers.policy_evaluation import compute_action_values, evaluate_policy, evaluate_rewards
from ...solvers.policy_iteration import solve_finite_horizon, solve_optimum
from ...solvers.problem import PredictionProblem


@hide_annotations
def control(env: MDP, *, gamma: float = 1.0, epsilon: float = 0.0) -> Optimum:
    """Compute the optimal policy and its values.

    Parameters
    ----------
    env : MDP
        The environment. For a finite horizon, pass ``env.limited(steps)``.
    gamma : float
        The discount factor. At 1, the result is the best policy that terminates, and v is NaN in
        the states from which no policy terminates with probability 1.
    epsilon : float
        The probability with which the policy must take a uniformly random action.

    Returns
    -------
    Optimum

    Examples
    --------
    >>> mc.exact.control(mc.Blackjack()).greedy_by_label[16, 10, False]
    1
    """
    MDP.check(env)
    gamma = checks.check_unit_interval("gamma", gamma)
    epsilon = checks.check_unit_interval("epsilon", epsilon)
    greedy, v, _ = solve_optimum(env, gamma, epsilon)
    return Optimum(
        parameters=env.provenance() | {"gamma": gamma, "epsilon": epsilon},
        space=env,
        v=v,
        q=compute_action_values(env, v, gamma),
        policy=make_epsilon_greedy_policy(env, greedy, epsilon),
        greedy=greedy,
    )


@hide_annotations
def regret(
    env: MDP, policy: Policy, *, start: Start = None, gamma: float = 1.0, horizon: int | None = None
) -> float:
    """Compute the optimal value minus a policy's value.

    Parameters
    ----------
    env : MDP
        The environment.
    policy : array, dict or function
        The policy to evaluate.
    start : label, dict or array, optional
        The start distribution. The default is the environment's.
    gamma : float
        The discount factor.
    horizon : int, optional
        The maximum number of steps. The optimum is then that of a time-dependent policy.

    Returns
    -------
    float
        At gamma 1 with no horizon, a policy that may never terminate is evaluated up to the
        environment's `time_limit`. If there is none, its regret is infinite.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> round(mc.exact.regret(game, game.stick_on(20)), 6)
    0.306998
    """
    problem = PredictionProblem(env, policy, None, start, gamma, horizon)
    is_start = problem.start > 0
    gamma, horizon = problem.gamma, problem.horizon
    if horizon:
        solve = partial(solve_finite_horizon, env, gamma, horizon)
        optimal_v = env.cached(("within", gamma, horizon), solve)
    else:
        _, optimal_v, gaps = solve_optimum(env, gamma)
        # The regret is the expected discounted sum of the action gaps. That sum stays accurate
        # where subtracting the two values would cancel.
        losses = evaluate_rewards(env, problem.target, np.where(gaps < np.inf, gaps, 0.0), gamma)
        if not np.isnan(losses[is_start]).any():
            return max(float(problem.start[is_start] @ losses[is_start]), 0.0)
        if not (horizon := env.time_limit):
            return np.inf
    losses = optimal_v - evaluate_policy(env, problem.target, gamma, horizon)
    return max(float(problem.start[is_start] @ losses[is_start]), 0.0)
