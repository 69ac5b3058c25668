"""A policy's values on an empirical MDP, their standard errors, and its undecided states.

The values have errors because each pair's mean target is a sample mean. That noise is redrawn with
random signs, and propagated back through the policy. The errors also include the maximization bias
of choosing the best of close actions.
"""

import math
from collections.abc import Callable

import numpy as np

from ...core.policy import make_epsilon_greedy_policy
from ...core.reasons import NOT_MARKOV
from ...core.results.base import Fields
from ...core.standard_errors import Z_95
from ...kernels.random.streams import splitmix
from ...solvers.policy_evaluation import (
    MarkovChain,
    average_over_outcomes,
    compute_mean_rewards,
    find_undefined_states,
    get_next_values,
)
from ...solvers.reachability import compute_distances_to, find_pairs_entering, find_states_reaching
from ..action_gaps import ActionGaps, find_undecided_states
from .model import PlanningModel

type VarianceFunction = Callable[[np.ndarray, np.ndarray], np.ndarray | None]
"""See `ControlProblem.compute_target_variances`."""

_DRAW_COUNT = 16
_STUDENT_FACTOR = 2.1199 / Z_95  # Student's 97.5% quantile at _DRAW_COUNT degrees of freedom.


def _draw_signs(shape: tuple[int, ...], draw: int) -> np.ndarray:
    bits = splitmix(np.full(1, draw << 40, np.uint64), np.arange(math.prod(shape), dtype=np.uint64))
    return np.where(bits >> np.uint64(63), 1.0, -1.0).reshape(shape)


class PolicyReport:
    """The actions `greedy` on `model`. Its arrays cover the visited states, unless noted.

    Attributes:
        is_undefined: the states from which the policy may not terminate or takes an untried action.
        v: for all states and a last 0, the value that follows a return's first step.
    """

    def __init__(
        self, model: PlanningModel, greedy: np.ndarray, gamma: float, horizon: int | None
    ) -> None:
        self.model = model
        self.mdp = mdp = model.mdp
        self.gamma = gamma
        self.horizon = horizon
        states = model.visited_states
        self.greedy_pairs = np.arange(len(states)), greedy[states]
        policy = make_epsilon_greedy_policy(mdp, greedy[states], 0.0) * mdp.allowed
        self.is_undefined = find_states_reaching(mdp, policy > 0, ~mdp.allowed[self.greedy_pairs])
        if horizon is None:
            self.is_undefined |= find_undefined_states(mdp, policy, gamma)
        self.policy = policy * ~self.is_undefined[:, None]
        self._chain = MarkovChain(mdp, self.policy, gamma)
        rewards = compute_mean_rewards(mdp)
        next_values = self._sum_after_first_step(rewards)
        has_no_value = ~mdp.allowed | (self._discount_next(self.is_undefined * 1.0) > 0)
        self.q = np.where(has_no_value, np.nan, rewards + self._discount_next(next_values))
        self.v = np.zeros(len(greedy) + 1)
        self.v[states] = next_values
        self.variances = model.estimate_variances(self.v, gamma)

    def _sum_after_first_step(self, by_pair: np.ndarray) -> np.ndarray:
        """Return each state's discounted total of `by_pair` over the steps after the first."""
        if self.horizon == 1:
            return np.zeros(len(by_pair))
        step_count = self.horizon and self.horizon - 1
        return self._chain.solve(
            by_pair[self.greedy_pairs] * ~self.is_undefined, step_count, approximate=True
        )

    def _discount_next(self, values: np.ndarray) -> np.ndarray:
        """Return each pair's discounted expectation of `values` at the next state."""
        return self.gamma * average_over_outcomes(self.mdp, get_next_values(self.mdp, values))

    def _sum_returns(self, by_pair: np.ndarray) -> np.ndarray:
        """Return the action values of the rewards `by_pair`."""
        return np.asarray(by_pair + self._discount_next(self._sum_after_first_step(by_pair)))

    def _propagate_errors(self, target_errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors of q, and of its gaps below the greedy action's."""
        squares = np.zeros((2, *target_errors.shape))
        for draw in range(_DRAW_COUNT):
            shifts = self._sum_returns(target_errors * _draw_signs(target_errors.shape, draw))
            squares += np.square([shifts, shifts - shifts[self.greedy_pairs][:, None]])
        errors, gap_errors = _STUDENT_FACTOR * np.sqrt(squares / _DRAW_COUNT)
        with np.errstate(all="ignore"):
            z_scores = (self.q[self.greedy_pairs][:, None] - self.q) / gap_errors
            biases = np.nan_to_num(gap_errors * np.exp(-(z_scores**2) / 2) / math.sqrt(2 * math.pi))
        # The fallback state replaces one whose value may be as high as any.
        fallback_biases = np.ptp(self.v) * self.model.average_by_pair(self.model.is_frontier)
        biases = biases.max(axis=1, keepdims=True) + fallback_biases[self.model.visited_states]
        bias = self._sum_returns(biases)
        return np.hypot(errors, bias), gap_errors

    def _find_incomplete_returns(self) -> np.ndarray:
        """Return the pairs whose returns of `horizon` steps pass beyond the reachable states."""
        deadline = self.model.deadline
        if deadline is None or deadline.is_observed or self.horizon in (None, 1):
            return np.zeros(self.q.shape, bool)
        is_final = deadline.is_final[self.model.visited_states]
        distances = compute_distances_to(self.mdp, self.policy > 0, is_final)
        is_near = (distances >= 0) & (distances < deadline.horizon - 2)
        return np.asarray(is_final[:, None] | find_pairs_entering(self.mdp, is_near))

    def make_fields(
        self, is_markov: bool, get_exact_variances: VarianceFunction | None = None
    ) -> Fields:
        """Return "q", "q_stderr", "q_visits", "in_doubt" and "reason", for all states.

        Unless `is_markov`, no error is finite and no state is decided.
        """
        model, space, states = self.model, self.model.space, self.model.visited_states
        fields: Fields = {
            "q": np.full(model.visits.shape, np.nan),
            "q_stderr": np.full(model.visits.shape, np.inf),
            "q_visits": model.visits.astype(np.int64),
            "in_doubt": model.is_discovered & space.is_decision_state,
            "reason": None if is_markov else NOT_MARKOV,
        }
        fields["q"][states] = self.q
        if not is_markov:
            return fields
        variances, unobserved, _ = self.variances
        exact = get_exact_variances and get_exact_variances(self.v[:-1], model.is_visited)
        variances = variances + unobserved if exact is None else np.maximum(variances, exact)
        target_errors = np.sqrt(variances / model.visits.clip(1))[states] * self.mdp.allowed
        errors, gap_errors = self._propagate_errors(target_errors)
        lacks_data = np.isnan(self.q) | (model.visits[states] < 2)
        gap_errors[lacks_data] = errors[lacks_data | self._find_incomplete_returns()] = np.inf
        fields["q_stderr"][states] = errors
        # What follows an untried action, or a state with no data, may have any value.
        has_unknown_successor = (model.is_untried | (model.sum_by_pair(model.is_frontier) > 0))[
            states
        ].any(axis=1)
        gaps = ActionGaps(self.q, gap_errors, self.greedy_pairs[1], space.allowed[states])
        unknown_gains = np.where(has_unknown_successor, np.inf, 0.0)
        fields["in_doubt"][states] &= find_undecided_states(
            gaps, unknown_gains, self._discount_next
        )
        return fields
