"""The regrets of many deterministic policies in an acyclic MDP.

With the action gap v*(s) - q*(s, a), a policy's regret satisfies its own Bellman equation,

    regret(s) = gap(s, policy(s)) + gamma E regret(s').
"""

import numpy as np

from ..compiler.jit import kernel
from ..sources.alias_table import MDPArrays


@kernel
def compute_acyclic_regrets(
    problem: tuple[MDPArrays, np.ndarray, np.ndarray, float],
    order: np.ndarray,
    policies: np.ndarray,
    regrets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write to `out` (n,) the expected regret of each of `policies` (n, states) from the start.

    `problem` is (model, action gaps (pairs,), start probabilities (states,), gamma). `order` is a
    reverse topological order. `regrets` (states + 1,) is scratch, whose last item must be 0.
    """
    model, gaps, start, gamma = problem
    for policy_index in range(len(policies)):
        total = 0.0
        for state in order:
            pair = state * model.action_count + policies[policy_index, state]
            next_regret = 0.0
            for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
                next_regret += model.probabilities[outcome] * regrets[model.successors[outcome]]
            regrets[state] = gaps[pair] + gamma * next_regret
            total += start[state] * regrets[state]
        out[policy_index] = total
