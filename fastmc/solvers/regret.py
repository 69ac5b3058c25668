"""The regrets of many deterministic policies on an acyclic MDP.

A policy's regret is the expected discounted sum of the optimal action gaps v*(s) - q*(s, a) along
its episodes, so each takes one backward pass.
"""

import numpy as np

from ..core.mdp import MDP
from ..kernels.solvers import regrets
from .policy_iteration import solve_optimum
from .reachability import get_reverse_topological_order


def compute_acyclic_regrets(
    env: MDP, policies: np.ndarray, start: np.ndarray, gamma: float
) -> np.ndarray:
    """Return the regret from `start` of each row of action indices in `policies`."""
    gaps = solve_optimum(env, gamma).gaps.flatten()
    order = get_reverse_topological_order(env)
    state_regrets = np.zeros(len(start) + 1)
    out = np.empty(len(policies))
    problem = env.model, gaps, np.array(start), gamma
    regrets.compute_acyclic_regrets(problem, order, policies.astype(np.int32), state_regrets, out)
    return out.clip(0)
