"""Chooses what to sample next: actions that are greedy, nearly greedy, or seldom tried.

No value depends on these choices, only the steps that it takes to find one. Their constants were
tuned on small members of some families in the benchmarks, and scored on the others.
"""

import numpy as np

from ...core.policy import make_epsilon_greedy_policy
from ...core.space import Space
from ...kernels.solvers.backups import propagate_occupancy
from .model import ActionValues, PlanningModel

_EPSILON = 0.1
_UNTRIED_BONUS = 1000.0  # That of a pair with n visits is 1 / sqrt(n).
_BONUS_GAMMA, _BONUS_STEPS = 0.97, 200
_OCCUPANCY_SWEEPS = 30
_MIN_OCCUPANCY = 0.02  # Shared among the states, since the model may be wrong about where it goes.
_CLOSE_GAP = 2.0  # An action that is this many standard errors behind gets half as many steps.
_UNIFORM_FRACTION = 0.25  # Of the single steps. They find the rare outcomes of poor actions.
_MAX_SEARCH_FRACTION = 0.7  # Of a stage, for one way of finding new states.
_WALKS_PER_PAIR = 32  # At the frontier, in multiples of a stage's mean per tried pair.
_RESETS_PER_SINGLETON = 8  # For each first state that has occurred once,
_MIN_SINGLETON_FRACTION = 1e-4  # unless they are less than this fraction of the starts.


def _prefer_untried(model: PlanningModel, policy: np.ndarray) -> np.ndarray:
    """Return `policy`, but uniform over the untried actions of each state that has any."""
    count = model.is_untried.sum(axis=1, keepdims=True)
    return np.where(count > 0, model.is_untried / count.clip(1), policy)


def make_first_policy(space: Space, baseline: np.ndarray | None) -> np.ndarray:
    """Return the policy of the first stage: epsilon-greedy for `baseline`, or else uniform."""
    if baseline is None:
        return space.uniform_policy()
    return make_epsilon_greedy_policy(space, baseline, _EPSILON)


def make_exploiting_policy(model: PlanningModel, greedy: np.ndarray) -> np.ndarray:
    """Return a policy that mostly takes `greedy`, and is uniform in states with no data."""
    policy = make_epsilon_greedy_policy(model.space, greedy, _EPSILON)
    return np.where(model.is_visited[:, None], policy, model.space.uniform_policy())


def make_untried_first_policy(model: PlanningModel) -> np.ndarray:
    """Return a policy that is uniform over the untried actions, or else over all."""
    return _prefer_untried(model, model.space.uniform_policy())


def make_count_bonus_policy(model: PlanningModel, mean_length: float) -> np.ndarray:
    """Return a policy that heads for the pairs with the fewest visits.

    It explores about once in an episode of `mean_length` steps, so that it can follow a long path.
    """
    pairs, next_states = model.used_outcomes.pairs, model.used_outcomes.next_states
    has_untried = model.is_untried.any(axis=1)
    leads_to_untried = np.take(has_untried, next_states.clip(0)) & (next_states >= 0)
    bonuses = 1 / np.sqrt(model.visits.take(pairs)) + _UNTRIED_BONUS * leads_to_untried
    greedy = model.iterate_values(_BONUS_GAMMA, _BONUS_STEPS, bonuses).greedy
    return _prefer_untried(
        model, make_epsilon_greedy_policy(model.space, greedy, min(_EPSILON, 1 / mean_length))
    )


def _estimate_occupancy(
    model: PlanningModel, values: ActionValues, start_counts: np.ndarray
) -> np.ndarray:
    """Return the approximate discounted occupancy of the epsilon-greedy policy, normalized."""
    policy = make_exploiting_policy(model, values.greedy)
    probabilities = (
        values.gamma * policy.take(model.used_outcomes.pairs) * model.model.probabilities
    )
    chain = model.model._replace(probabilities=probabilities)
    visits = np.zeros(len(start_counts))
    pending = np.append(start_counts / start_counts.sum(), 0.0)
    propagate_occupancy(chain, model.visited_states, pending, visits, _OCCUPANCY_SWEEPS)
    return np.asarray(visits / visits.sum())


def _compute_allocation(
    model: PlanningModel, values: ActionValues, start_counts: np.ndarray
) -> np.ndarray:
    """Return the fraction (states, actions) of all steps that each pair should have.

    A state's expected regret is about its occupancy times the variance of a close action's value.
    Their sum is minimized by steps in proportion to the square root of occupancy times variance.
    """
    uniform = model.is_tried / model.is_tried.sum()
    variances = model.estimate_variances(values.v, values.gamma).total
    if not variances.any():
        return np.asarray(uniform)
    variances /= (scale := variances.max())
    squared_errors = variances / model.visits.clip(1)
    best_q, best_errors = (
        np.take_along_axis(x, values.greedy[:, None], axis=1) for x in (values.q, squared_errors)
    )
    gaps = np.subtract(best_q, values.q, np.full(variances.shape, np.inf), where=model.is_tried)
    closeness = 1 / (1 + gaps * gaps / scale / (_CLOSE_GAP**2 * (squared_errors + best_errors)))
    occupancy = _estimate_occupancy(model, values, start_counts)
    occupancy += _MIN_OCCUPANCY / len(model.visited_states)
    weights = np.sqrt(variances * occupancy[:, None]) * closeness
    return np.asarray(
        (1 - _UNIFORM_FRACTION) * weights / weights.sum() + _UNIFORM_FRACTION * uniform
    )


def _apportion(weights: np.ndarray, total: int) -> np.ndarray:
    """Return integers that sum to `total`, each within 1 of its proportion of `weights`."""
    if not total:
        return np.zeros(len(weights), np.int64)
    sums = np.cumsum(weights)
    return np.diff(np.rint(sums * (total / sums[-1])), prepend=0).astype(np.int64)


def allocate_single_steps(
    model: PlanningModel, values: ActionValues, start_counts: np.ndarray, step_count: int
) -> np.ndarray:
    """Divide `step_count` more steps among the pairs that fall short of their allocation."""
    targets = _compute_allocation(model, values, start_counts) * (model.visits.sum() + step_count)
    return _apportion((targets - model.visits).clip(0).ravel(), step_count)


def count_resets(start_counts: np.ndarray, max_steps: int) -> int:
    """Return how many of `max_steps` go to first steps alone, given each state's `start_counts`.

    By Good and Turing, the fraction of starts that were the only one from their state is about the
    probability of a new state.
    """
    singleton_count = int(np.count_nonzero(start_counts == 1))
    if singleton_count <= _MIN_SINGLETON_FRACTION * start_counts.sum():
        return 0
    return int(min(_RESETS_PER_SINGLETON * singleton_count, _MAX_SEARCH_FRACTION * max_steps))


def allocate_walks(model: PlanningModel, max_count: int) -> np.ndarray:
    """Divide up to `max_count` walks among the untried actions of the discovered states."""
    is_frontier = (model.is_untried & model.is_discovered[:, None]).ravel()
    count = _WALKS_PER_PAIR * int(is_frontier.sum()) * max(max_count / int(model.is_tried.sum()), 1)
    return _apportion(is_frontier, int(min(count, _MAX_SEARCH_FRACTION * max_count)))
