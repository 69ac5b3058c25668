"""The empirical MDP: the maximum-likelihood model of some counted transitions.

An outcome of a state-action pair has probability count / visits. Truncation censors the next state
of some steps, and censors only steps that did not terminate. Dropping those steps would therefore
overstate the probability of termination, so their count is shared among the pair's other
non-terminal outcomes.
"""

from typing import NamedTuple

import numpy as np

from ..core.mdp_builder import MDPParts
from ..core.space import Space
from ..kernels.reducers.transitions import UNKNOWN
from ..kernels.solvers.graph import UNREACHED, compute_distances
from ..kernels.sources.alias_table import TERMINAL, MDPArrays


class Outcomes(NamedTuple):
    """Distinct transitions, sorted by state-action pair. Each field is an array (outcomes,)."""

    pairs: np.ndarray
    next_states: np.ndarray  # A state index, TERMINAL or UNKNOWN.
    counts: np.ndarray
    rewards: np.ndarray  # The mean.
    squared_deviations: np.ndarray  # Of the rewards from that mean, summed.
    min_rewards: np.ndarray
    max_rewards: np.ndarray


class Deadline(NamedTuple):
    """The states in which a horizon ends episodes.

    Attributes:
        min_times: for each state, a lower bound on the index of a step from it, or UNREACHED.
        is_final: the states that are only entered with one step left, whose step terminates.
        is_observed: whether the state determines if a step is the last.
    """

    horizon: int
    min_times: np.ndarray
    is_final: np.ndarray
    is_observed: bool


def _make_graph(space: Space, pairs: np.ndarray, successors: np.ndarray) -> MDPArrays:
    """Return the graph from `pairs` to `successors`, with no probabilities or rewards."""
    offsets = np.searchsorted(pairs, np.arange(space.allowed.size + 1))
    return MDPArrays(
        len(space.actions), offsets, np.empty(0), successors.astype(np.int32), np.empty(0)
    )


def find_deadline(space: Space, outcomes: Outcomes, times: np.ndarray, horizon: int) -> Deadline:
    """Find the states whose step is always the last of `horizon` steps.

    `times` (states, 2) holds the earliest and latest index of a step from each state, in episodes
    from the start. A state is final if no path from the start reaches it earlier, or if every state
    that was visited at the last step was visited at no other.
    """
    earliest, latest = times.T
    graph = _make_graph(space, outcomes.pairs, outcomes.next_states.clip(TERMINAL))
    min_times = np.where(earliest == 0, 0, UNREACHED)
    queue = np.empty(len(times) + 1, np.int32)
    compute_distances(graph, np.ones(space.allowed.size, bool), min_times, queue)
    is_final = min_times >= horizon - 1
    at_deadline = latest >= horizon - 1
    if at_deadline.any() and (earliest[at_deadline] >= horizon - 1).all():
        return Deadline(horizon, min_times, is_final | at_deadline, True)
    continues = outcomes.next_states >= 0
    states = outcomes.pairs[continues] // len(space.actions)
    is_layered = (min_times[outcomes.next_states[continues]] == min_times[states] + 1).all()
    return Deadline(horizon, min_times, is_final, bool(is_layered))


class EmpiricalMDP:
    """The model of `outcomes`, in which the final states of `deadline` terminate.

    A step into a state with no data leads to `fallback_state`. If that is None, the step counts as
    censored instead.

    Attributes:
        outcomes: the argument, with TERMINAL for a step into a terminal or from a final state.
        is_used: for each of `outcomes`, whether it is an outcome of `model`.
        is_outside_data: for each of `outcomes`, whether the data do not cover what follows it.
        used_outcomes: the `outcomes` of `model`, which has one for each of them.
        visits: the step counts (states, actions) from which `model` is estimated.
        is_visited: a mask of the states that have such steps.
    """

    def __init__(
        self,
        space: Space,
        outcomes: Outcomes,
        deadline: Deadline | None = None,
        fallback_state: int | None = None,
    ) -> None:
        self.space = space
        self.deadline = deadline
        pairs, next_states, counts = outcomes[:3]
        terminates = (next_states == TERMINAL) | (
            space.terminal[next_states.clip(0)] & (next_states >= 0)
        )
        if deadline is not None:
            terminates |= deadline.is_final[pairs // len(space.actions)]
        next_states = np.where(terminates, TERMINAL, next_states)
        is_known = self._find_known_outcomes(pairs, next_states, fallback_state is None)
        is_censored = ~is_known if fallback_state is None else next_states == UNKNOWN
        is_imputed = is_censored.copy()
        weights = counts
        if is_censored.any():
            continuing, censored = (
                np.bincount(pairs, counts * mask)[pairs]
                for mask in (~is_censored & ~terminates, is_censored)
            )
            is_imputed &= continuing > 0
            weights = counts * np.where(
                terminates, 1, 1 + censored * (continuing > 0) / continuing.clip(1)
            )
        self.is_outside_data = ~is_known & ~is_imputed
        self.is_used = is_known | (self.is_outside_data & (fallback_state is not None))
        self.outcomes = self.used_outcomes = outcomes._replace(next_states=next_states)
        if not self.is_used.all():
            self.used_outcomes = Outcomes(*(field[self.is_used] for field in self.used_outcomes))
            weights = weights[self.is_used]
        self.visits = self.sum_by_pair(self.used_outcomes.counts)
        self.is_visited = np.asarray(self.visits.any(axis=1))
        successors = np.where(is_known, next_states, fallback_state or 0)[self.is_used]
        self.model = _make_graph(space, self.used_outcomes.pairs, successors)._replace(
            probabilities=weights / self.sum_by_pair(weights).take(self.used_outcomes.pairs),
            rewards=self.used_outcomes.rewards,
        )

    def _find_known_outcomes(
        self, pairs: np.ndarray, next_states: np.ndarray, cascades: bool
    ) -> np.ndarray:
        """Return a mask of the outcomes that terminate or enter a state with data.

        If `cascades`, a state whose own outcomes are all unknown has no data either.
        """
        states = pairs // len(self.space.actions)
        is_known = np.ones(len(pairs), bool)
        while True:
            # UNKNOWN and TERMINAL are negative, and index the two extra entries.
            has_data = np.zeros(len(self.space.states) + 2, bool)
            has_data[states[is_known]] = has_data[TERMINAL] = True
            is_known, previous = has_data[next_states], is_known
            if not cascades or np.array_equal(is_known, previous):
                return np.asarray(is_known)

    def sum_by_pair(self, by_outcome: np.ndarray) -> np.ndarray:
        """Sum `by_outcome` over the `used_outcomes` of each pair, giving (states, actions)."""
        allowed = self.space.allowed
        return np.bincount(self.used_outcomes.pairs, by_outcome, allowed.size).reshape(
            allowed.shape
        )

    def to_parts(self) -> MDPParts:
        """Return the `MDPParts` of an `MDP` over all of `space`."""
        successors = self.model.successors.astype(np.int64)
        transitions = (
            self.model.probabilities,
            successors,
            self.used_outcomes.rewards,
            successors == TERMINAL,
        )
        return MDPParts(
            self.space.states, self.space.actions, self.used_outcomes.pairs, *transitions
        )
