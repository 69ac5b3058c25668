"""A naive reference solver in exact rational arithmetic."""

from fractions import Fraction
from itertools import product


def normalize(probabilities):
    fractions = [Fraction(float(probability)) for probability in probabilities]
    return [fraction / sum(fractions) for fraction in fractions]


def build_bellman_system(env, policy, gamma):
    """Return the rows of the augmented matrix [gamma P | r] of `policy`."""
    rows = [[Fraction(0)] * (len(env.states) + 1) for _ in env.states]
    for state, row in enumerate(rows):
        for action, weight in zip(env.actions, normalize(policy[state]), strict=True):
            outcomes = env.outcomes(env.states[state], action) if weight else []
            probabilities = normalize(outcome[0] for outcome in outcomes)
            for probability, outcome in zip(probabilities, outcomes, strict=True):
                _, next_state, reward, terminated = outcome
                row[-1] += weight * probability * Fraction(reward)
                if not terminated:
                    row[env.index(next_state)] += Fraction(gamma) * weight * probability
    return rows


def evaluate_policy(env, policy, gamma, horizon=None):
    """Return v, by `horizon` backups, or else by Gauss-Jordan elimination."""
    rows = build_bellman_system(env, policy, gamma)
    if horizon:
        v = [0] * len(rows)
        for _ in range(horizon):
            v = [sum(a * b for a, b in zip(row, [*v, 1], strict=True)) for row in rows]
        return v
    for k, row in enumerate(rows):
        pivot, row[k] = 1 - row[k], 0
        row[:] = [entry / pivot for entry in row]
        for other in rows:
            factor, other[k] = other[k], 0
            other[:] = [a + factor * b for a, b in zip(other, row, strict=True)]
    return [row[-1] for row in rows]


def compute_optimal_values(env, gamma):
    """Return the maximum of v over all deterministic policies."""
    one_hot_rows = [[int(a == b) for a in env.actions] for b in env.actions]
    policies = product(one_hot_rows, repeat=len(env.states))
    values = [evaluate_policy(env, policy, gamma) for policy in policies]
    return [max(column) for column in zip(*values, strict=True)]
