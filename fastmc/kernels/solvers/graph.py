"""Breadth-first searches of an MDP's transition graph, forward and backward, in linear time."""

import numpy as np

from ..compiler.jit import kernel
from ..sources.alias_table import TERMINAL, MDPArrays

UNREACHED = -1


@kernel
def compute_attractor(
    model: MDPArrays,
    thresholds: tuple[np.ndarray, np.ndarray],
    levels: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """Mark states backward from those whose `levels` are 0, and store the level of each.

    `thresholds` is (pair_thresholds, state_thresholds), and both are overwritten. A pair is marked
    once ``pair_thresholds[pair]`` of its outcomes lead to marked states, and a state once
    ``state_thresholds[state]`` of its pairs are marked. A threshold of 0 is never met.

    `levels` (states + 1,) is UNREACHED for unmarked states, and its last item is for TERMINAL.
    `workspace` holds ``3 * len(levels) + outcomes`` integer zeros.
    """
    (pair_thresholds, state_thresholds), node_count = thresholds, len(levels)
    starts, stops = workspace[:node_count], workspace[node_count : 2 * node_count]
    queue, incoming_pairs = workspace[2 * node_count : 3 * node_count], workspace[3 * node_count :]
    # A counting sort of the outcomes by successor. TERMINAL is -1, which indexes the last node.
    for successor in model.successors:
        stops[successor] += 1
    for node in range(node_count):
        stops[node] += stops[node - 1] if node else 0
        starts[node] = stops[node]
    for pair in range(len(pair_thresholds)):
        for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
            starts[model.successors[outcome]] -= 1
            incoming_pairs[starts[model.successors[outcome]]] = pair

    head = tail = 0
    for node in range(node_count):
        queue[tail] = node
        tail += levels[node] == 0
    while head < tail:
        node = queue[head]
        head += 1
        for index in range(starts[node], stops[node]):
            pair = incoming_pairs[index]
            pair_thresholds[pair] -= 1
            if pair_thresholds[pair] == 0:
                state = pair // model.action_count
                state_thresholds[state] -= 1
                if state_thresholds[state] == 0 and levels[state] == UNREACHED:
                    levels[state] = levels[node] + 1
                    queue[tail] = state
                    tail += 1


@kernel
def compute_distances(
    model: MDPArrays, action_mask: np.ndarray, distances: np.ndarray, queue: np.ndarray
) -> None:
    """Replace UNREACHED in `distances` (states,) by the fewest steps from a state where it is 0.

    Paths use only the pairs in `action_mask` (pairs,). `queue` (states,) is scratch.
    """
    head = tail = 0
    for state in range(len(distances)):
        queue[tail] = state
        tail += distances[state] == 0
    while head < tail:
        state = queue[head]
        head += 1
        for pair in range(state * model.action_count, (state + 1) * model.action_count):
            for outcome in range(model.offsets[pair], model.offsets[pair + action_mask[pair]]):
                successor = model.successors[outcome]
                if successor != TERMINAL and distances[successor] == UNREACHED:
                    distances[successor] = distances[state] + 1
                    queue[tail] = successor
                    tail += 1
