"""Graph searches on an MDP's transitions: distances, reachability, termination and depth.

`action_mask` is always bool (states, actions), and selects the actions that a search may follow.
Sets of states are bool (states,), and sets of state-action pairs are bool (states, actions).
"""

import numpy as np

from ..core.mdp import MDP
from ..kernels.solvers.graph import UNREACHED, compute_attractor, compute_distances


def _compute_attractor_rounds(
    env: MDP,
    pair_thresholds: np.ndarray,
    state_thresholds: np.ndarray,
    goals: np.ndarray | None,
    include_termination: bool,
) -> np.ndarray:
    """Return the round in which each state joins the attractor of `goals`, or UNREACHED.

    A pair joins once `pair_thresholds` of its outcomes have, and a state once `state_thresholds` of
    its pairs have. Termination is a goal too if `include_termination` is true.
    """
    goals = np.zeros(len(env.states), bool) if goals is None else goals
    rounds = np.where(np.append(goals, include_termination), 0, UNREACHED)
    thresholds = pair_thresholds.astype(np.int64).ravel(), state_thresholds.astype(np.int64)
    workspace = np.zeros(3 * len(rounds) + len(env.outcome_pairs), np.int32)
    compute_attractor(env.model, thresholds, rounds, workspace)
    return rounds[:-1]


def compute_distances_from(env: MDP, action_mask: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the minimum steps from the distribution `start` to each state, or UNREACHED."""
    distances = np.where(start > 0, 0, UNREACHED)
    queue = np.empty(len(distances) + 1, np.int32)
    compute_distances(env.model, action_mask.flatten(), distances, queue)
    return distances


def compute_distances_to(
    env: MDP, action_mask: np.ndarray, goals: np.ndarray | None, include_termination: bool = False
) -> np.ndarray:
    """Return the minimum steps from each state to one of `goals`, or UNREACHED.

    Termination is a goal too if `include_termination` is true.
    """
    state_thresholds = np.ones(len(action_mask))
    return _compute_attractor_rounds(env, action_mask, state_thresholds, goals, include_termination)


def is_within_horizon(distances: np.ndarray, horizon: int | None) -> np.ndarray:
    """Return where `distances` from the start allow a step before `horizon`."""
    return (distances != UNREACHED) & (distances < (horizon or np.inf))


def find_reachable_states(
    env: MDP, action_mask: np.ndarray, start: np.ndarray, horizon: int | None = None
) -> np.ndarray:
    """Return the states in which an episode from `start` can take a step within `horizon`."""
    return is_within_horizon(compute_distances_from(env, action_mask, start), horizon)


def find_states_reaching(env: MDP, action_mask: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Return `goals` and the states from which one of them can be reached."""
    is_trivial = not goals.any() or (goals | env.terminal).all()
    return goals if is_trivial else compute_distances_to(env, action_mask, goals) != UNREACHED


def find_non_terminating_states(env: MDP, action_mask: np.ndarray) -> np.ndarray:
    """Return the states from which no episode terminates."""
    return compute_distances_to(env, action_mask, None, include_termination=True) == UNREACHED


def find_states_avoiding_termination(env: MDP) -> np.ndarray:
    """Return the states from which some policy never terminates."""
    rounds = _compute_attractor_rounds(env, env.allowed, env.allowed.sum(axis=1), None, True)
    return rounds == UNREACHED


def find_pairs_entering(env: MDP, states: np.ndarray) -> np.ndarray:
    """Return the state-action pairs that may continue in one of `states`."""
    return find_pairs_with_outcome(env, np.append(states, False)[env.model.successors])


def find_pairs_with_outcome(env: MDP, outcomes: np.ndarray) -> np.ndarray:
    """Return the state-action pairs that have an outcome where the mask `outcomes` is true."""
    pairs = np.zeros(env.allowed.size, bool)
    pairs[env.outcome_pairs[outcomes]] = True
    return pairs.reshape(env.allowed.shape)


def compute_depths(env: MDP, action_mask: np.ndarray) -> np.ndarray:
    """Return the maximum episode length from each state, or UNREACHED if it can reach a cycle."""
    outcome_counts = np.diff(env.model.offsets).reshape(action_mask.shape)
    action_counts = action_mask.sum(axis=1)
    return _compute_attractor_rounds(env, outcome_counts * action_mask, action_counts, None, True)


def compute_max_episode_length(
    env: MDP, action_mask: np.ndarray, start: np.ndarray | None = None
) -> int | None:
    """Return the maximum episode length from `start` or else any state, or None for a cycle."""
    depths = compute_depths(env, action_mask)
    depths = depths if start is None else depths[start > 0]
    return None if UNREACHED in depths else int(depths.max())


def get_max_depth(env: MDP) -> int | None:
    """Return the maximum episode length under any policy, or None if `env` has a cycle."""
    return env.cached("depth", lambda: compute_max_episode_length(env, env.allowed))


def get_reverse_topological_order(env: MDP) -> np.ndarray:
    """Return the state indices of the acyclic `env`, each after all of its successors."""
    return env.cached(
        "reverse topological order",
        lambda: np.argsort(compute_depths(env, env.allowed), kind="stable"),
    )


def make_absorbing_state_hint(env: MDP) -> str:
    """Return a clause for a non-termination error if `env` has a zero-reward absorbing state."""
    has_effect = (env.model.successors != env.outcome_states) | (env.model.rewards != 0)
    is_absorbing = ~find_pairs_with_outcome(env, has_effect).any(axis=1)
    if not is_absorbing.any():
        return ""
    state = env.get_state_labels(is_absorbing)[0]
    return f", or if state {state!r} is terminal, list it in from_arrays' terminal="
