"""Dynamic-programming sweeps that update one state at a time, and the order for them.

A value array has the shape (states + 1,). Its last item, which TERMINAL indexes, is 0.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel
from ..sources.alias_table import TERMINAL, MDPArrays

_MIN_PROPAGATED_MASS = 1e-12  # A state with less probability mass does not propagate it.
_MIN_REMAINING_MASS = 0.05  # With less than this in all, another sweep is not worth its cost.


class PolicySearch(NamedTuple):
    """The state of a search for the optimal epsilon-greedy policy."""

    gamma: float
    epsilon: float
    allowed: np.ndarray  # (pairs,) bool
    exploration_probabilities: np.ndarray  # (pairs,): epsilon times the exploring policy.
    greedy: np.ndarray  # (states,) int64: an action, or -1 to stop with a value of 0.
    tie_tolerance: float  # An action changes only for a relative gain above this.


@kernel
def compute_postorder(
    model: MDPArrays, order: np.ndarray, stack: np.ndarray, visited: np.ndarray
) -> None:
    """Fill `order` (states,) with a depth-first postorder. Without cycles, successors come first.

    `stack` (2, states) is scratch, and `visited` (states,) must be all False.
    """
    finished_count = 0
    for root in range(len(order)):
        depth = 0 if visited[root] else 1
        stack[0, 0], stack[1, 0], visited[root] = (
            root,
            model.offsets[root * model.action_count],
            True,
        )
        while depth:
            state, outcome = stack[0, depth - 1], stack[1, depth - 1]
            if outcome == model.offsets[(state + 1) * model.action_count]:
                order[finished_count] = state
                finished_count, depth = finished_count + 1, depth - 1
                continue
            stack[1, depth - 1] += 1
            successor = model.successors[outcome]
            if successor != TERMINAL and not visited[successor]:
                stack[0, depth], stack[1, depth] = (
                    successor,
                    model.offsets[successor * model.action_count],
                )
                visited[successor] = True
                depth += 1


@inline
def _sweep_states(
    model: MDPArrays, search: PolicySearch, order: np.ndarray, v: np.ndarray, new_v: np.ndarray
) -> int:
    change_count = 0
    for state in order:
        first_pair = state * model.action_count
        action = search.greedy[state]
        best_q, best_action, best_magnitude, greedy_q, exploration_value = (
            -np.inf, action, 0.0, 0.0, 0.0,
        )  # fmt: skip
        for pair in range(first_pair, first_pair + model.action_count):
            if search.allowed[pair]:
                q = magnitude = 0.0
                for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
                    reward = model.rewards[outcome]
                    next_value = search.gamma * v[model.successors[outcome]]
                    q += model.probabilities[outcome] * (reward + next_value)
                    magnitude += model.probabilities[outcome] * (abs(reward) + abs(next_value))
                exploration_value += search.exploration_probabilities[pair] * q
                greedy_q = q if pair == first_pair + action else greedy_q
                if q > best_q:
                    best_q = q
                    best_action = pair - first_pair
                    best_magnitude = magnitude
        if best_q > greedy_q + search.tie_tolerance * (best_magnitude + abs(greedy_q)):
            search.greedy[state], greedy_q, change_count = best_action, best_q, change_count + 1
        new_v[state] = (1.0 - search.epsilon) * greedy_q + exploration_value
    return change_count


@kernel
def improve_policy(
    model: MDPArrays, search: PolicySearch, order: np.ndarray, v: np.ndarray, new_v: np.ndarray
) -> int:
    """Make `search.greedy` greedy in `v`, and back up `v` into `new_v`. Count the changed actions.

        new_v(s) = (1 - epsilon) max_a q(s, a) + sum_a exploration_probabilities(s, a) q(s, a)

    If `v` and `new_v` are one array, this is a Gauss-Seidel sweep of the states in `order`.
    """
    return _sweep_states(model, search, order, v, new_v)


@kernel
def iterate_values(
    model: MDPArrays, search: PolicySearch, order: np.ndarray, values: np.ndarray, sweep_count: int
) -> None:
    """Run value iteration on `values` (2, states + 1): the latest values, and the previous ones."""
    for _ in range(sweep_count):
        for state in order:
            values[1, state] = values[0, state]
        _sweep_states(model, search, order, values[1], values[0])


@kernel
def propagate_occupancy(
    chain: MDPArrays, order: np.ndarray, pending: np.ndarray, occupancy: np.ndarray, max_sweeps: int
) -> None:
    """Propagate the probability mass `pending` (states + 1,), and add it to `occupancy` (states,).

    The probabilities of `chain` include the policy's. The last item of `pending` is for TERMINAL.
    """
    for _ in range(max_sweeps):
        for state in order:
            mass, pending[state] = pending[state], 0.0
            occupancy[state] += mass
            if mass > _MIN_PROPAGATED_MASS:
                first_pair = state * chain.action_count
                for outcome in range(
                    chain.offsets[first_pair], chain.offsets[first_pair + chain.action_count]
                ):
                    pending[chain.successors[outcome]] += mass * chain.probabilities[outcome]
        remaining_mass = 0.0
        for state in order:
            remaining_mass += pending[state]
        if remaining_mass < _MIN_REMAINING_MASS:
            break
