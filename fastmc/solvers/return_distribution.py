"""The exact distributions of a policy's return and episode length, by forward enumeration.

After t steps the distribution is a list of *atoms* (state, discounted return so far, probability).
Each step expands every atom over its outcomes, and merges the atoms that become equal.
"""

import numpy as np

from ..core.results.base import Fields
from ..core.results.distribution import Distribution, make_distribution_fields
from ..kernels.sources.alias_table import TERMINAL
from ..kernels.step_buffer import NO_HORIZON
from .discounting import compute_effective_horizon
from .problem import PredictionProblem

_MIN_ATOM_PROBABILITY, _MAX_REMAINING_PROBABILITY = 1e-22, 1e-14
_MAX_ATOMS_PER_STEP, _MAX_WORK, _STEP_OVERHEAD = 4 * 10**6, 10**8, 1000  # In atoms.


def _merge_atoms(
    states: np.ndarray, returns: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the atoms that have the same state and, up to rounding, the same return."""
    order = np.lexsort((returns, states))
    states, returns = states[order], returns[order]
    tolerance = 1e-13 * np.abs(returns).max(initial=0)
    is_first = (np.diff(states, prepend=-2) != 0) | (np.diff(returns, prepend=0) > tolerance)
    firsts = np.flatnonzero(is_first)
    return states[firsts], returns[firsts], np.add.reduceat(probabilities[order], firsts)


def compute_return_distribution(problem: PredictionProblem) -> Distribution:
    """Return the distribution of the return under `problem.target`, with that of the length."""
    env = problem.env
    max_steps = min(problem.horizon or NO_HORIZON, compute_effective_horizon(problem.gamma))
    if max_steps == NO_HORIZON:
        problem.check_termination()
    weights = problem.target.ravel()[env.outcome_pairs] * env.model.probabilities
    possible_outcomes = np.flatnonzero(weights)
    offsets = np.searchsorted(env.outcome_states[possible_outcomes], np.arange(len(env.states) + 1))
    states = np.flatnonzero(problem.start)
    returns = np.zeros(len(states))
    probabilities = problem.start[states]
    work = 0
    finished: list[tuple[np.ndarray, np.ndarray]] = []  # (returns, probabilities), by length.
    for step in range(max_steps):
        counts = offsets[states + 1] - offsets[states]
        work += counts.sum() + _STEP_OVERHEAD
        if counts.sum() > _MAX_ATOMS_PER_STEP or work > _MAX_WORK:
            raise ValueError(
                "the return takes too many values to enumerate: rewards must lie on a grid, "
                "with gamma=1 and short episodes; mc.distribution can sample it"
            )
        outcomes = possible_outcomes[
            np.arange(counts.sum()) + np.repeat(offsets[states + 1] - np.cumsum(counts), counts)
        ]
        returns = np.repeat(returns, counts) + problem.gamma**step * env.model.rewards[outcomes]
        probabilities = np.repeat(probabilities, counts) * weights[outcomes]
        next_states = env.model.successors[outcomes]
        if step + 1 == max_steps:
            next_states = np.full_like(next_states, TERMINAL)
        states, returns, probabilities = _merge_atoms(next_states, returns, probabilities)
        is_done = states == TERMINAL
        active = ~is_done & (probabilities > _MIN_ATOM_PROBABILITY)
        finished.append((returns[is_done], probabilities[is_done]))
        states, returns, probabilities = states[active], returns[active], probabilities[active]
        if probabilities.sum() < _MAX_REMAINING_PROBABILITY:
            break
    by_length = np.array([mass.sum() for _, mass in finished])
    shared: Fields = {"parameters": problem.parameters, "resolution": 0.0}
    lengths = make_distribution_fields(np.flatnonzero(by_length) + 1.0, by_length[by_length > 0])
    returns, probabilities = map(np.concatenate, zip(*finished, strict=True))
    fields = make_distribution_fields(returns, probabilities)
    return Distribution(**shared, **fields, lengths=Distribution(**shared, **lengths))
