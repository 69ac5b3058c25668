"""`exact.distribution`: the exact distributions of the return and of the episode length."""

from ...core.mdp import MDP
from ...core.policy import Policy
from ...core.results.distribution import Distribution
from ...core.signatures import hide_annotations
from ...core.space import Start
from ...solvers.problem import PredictionProblem
from ...solvers.return_distribution import compute_return_distribution


@hide_annotations
def distribution(
    env: MDP,
    policy: Policy | None = None,
    *,
    start: Start = None,
    gamma: float = 1.0,
    horizon: int | None = None,
) -> Distribution:
    """Compute the distribution of the return, and that of the episode length.

    The return must take few enough values to enumerate, as it does if rewards lie on a grid and
    gamma is 1. Enumeration stops when an episode has terminated with probability 1 - 1e-14.

    Parameters
    ----------
    env : MDP
        The environment.
    policy, start, gamma, horizon
        As for `evaluate`.

    Returns
    -------
    Distribution

    Examples
    --------
    >>> walk = mc.exact.distribution(mc.RandomWalk())
    >>> round(walk.cdf(0), 9), round(walk.lengths.mean, 9)
    (0.5, 9.0)
    """
    return compute_return_distribution(PredictionProblem(env, policy, None, start, gamma, horizon))
