"""Builds an MDP's list of outcomes from a transition function, from arrays or from another MDP."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from . import checks
from .purity import require_pure
from .space import Start, as_label_range, normalize_label, sort_labels

Layout = Literal["states_first", "actions_first"]

type TransitionFunction = Callable[[Any, Any], Iterable[tuple[float, Any, float, bool]]]
"""Maps a state and an action to each (probability, next state, reward, terminated)."""
type ActionSpec = int | Sequence[Hashable] | Callable[[Any], Iterable[Hashable]]
"""The number of actions, their labels, or a function from a state to its actions."""
type DenseOrSparse = Any
"""An array-like, a SciPy sparse array or matrix, or a list of sparse ones. It is duck-typed."""
type _MergedOutcomes = dict[tuple[Hashable, float, bool], float]
"""Maps (next state, reward, terminated) to its probability."""

FORBID_ACTION_HINT = "; to forbid an action, leave it out with allowed= or actions="

MAX_PAIRS = 1 << 28
MAX_OUTCOMES = 1 << 26
MAX_ACTION_GAPS = 16
"""The most unused columns that are added so that integer actions can be their own indices."""

_OUTCOME_DTYPE = np.dtype(
    [
        ("state", "i8"),
        ("action", "i8"),
        ("probability", "f8"),
        ("next_state", "i8"),
        ("reward", "f8"),
        ("terminated", "?"),
    ]
)


class MDPParts(NamedTuple):
    """An MDP's labels, and arrays with an entry for each outcome. The values are not validated."""

    states: Sequence[Hashable]
    actions: Sequence[Hashable]
    pairs: np.ndarray  # state * len(actions) + action, in non-decreasing order.
    probabilities: np.ndarray
    next_states: np.ndarray  # May be -1 where the outcome terminates.
    rewards: np.ndarray
    terminated: np.ndarray


def check_mdp_size(pair_count: int, outcome_count: int) -> None:
    """Raise ValueError if `pair_count` or `outcome_count` exceeds its limit."""
    if pair_count > MAX_PAIRS or outcome_count > MAX_OUTCOMES:
        raise ValueError(
            f"an MDP may have {MAX_PAIRS:,} state-action pairs and {MAX_OUTCOMES:,} outcomes"
        )


def enumerate_transitions(
    outcomes: TransitionFunction, start: Start, actions: Any, max_states: int
) -> MDPParts:
    """Tabulate `outcomes` by breadth-first search from `start`, over at most `max_states` states.

    `actions` is an `ActionSpec`. The next state of a terminating outcome is not expanded.
    """
    if isinstance(actions, Integral):
        actions = range(checks.check_integer("actions", actions))
    fixed_actions = None if callable(actions) else list(actions)
    # States and actions are indexed in order of discovery here, and sorted after the search.
    labels = [normalize_label(x) for x in (start if isinstance(start, Mapping) else [start])]
    state_indices = {label: index for index, label in enumerate(labels)}
    action_indices: dict[Hashable, int] = {}
    rows: list[tuple[int, int, float, int, float, bool]] = []
    unexpanded_by_row: dict[int, Hashable] = {}  # Next states that may be discovered later.

    def list_outcomes(label: Hashable) -> dict[Hashable, _MergedOutcomes]:
        available = dict.fromkeys(actions(label) if fixed_actions is None else fixed_actions)
        return {
            action: _merge_outcomes(outcomes(label, action), label, action) for action in available
        }

    def is_repeatable(label: Hashable) -> bool:
        first, second = list_outcomes(label), list_outcomes(label)
        return first == second or repr(first) == repr(second)  # The MDP reports a NaN.

    name = "outcomes" if fixed_actions is not None else "outcomes or actions"
    hint = (
        "list every outcome with its probability, or use a Simulator; "
        "to generate a random MDP, return a list and apply functools.cache"
    )
    with require_pure((outcomes, actions), name, hint, labels, is_repeatable, "state {!r}".format):
        for state, label in enumerate(labels):
            for action, merged in list_outcomes(label).items():
                action_index = action_indices.setdefault(
                    normalize_label(action), len(action_indices)
                )
                for (next_label, reward, terminated), probability in merged.items():
                    if terminated or not probability:
                        unexpanded_by_row[len(rows)] = next_label
                    elif next_label not in state_indices:
                        state_indices[next_label] = len(labels)
                        labels.append(normalize_label(next_label))
                        if len(labels) > max_states:
                            raise ValueError(
                                f"more than max_states={max_states:,} states can be reached, "
                                f"such as {next_label!r}; is the state space infinite?"
                            )
                    next_state = state_indices.get(next_label, -1)
                    rows.append((state, action_index, probability, next_state, reward, terminated))
            check_mdp_size(len(labels) * len(action_indices), len(rows))
    if not rows:
        raise ValueError("no start state has an action")
    table = np.array(rows, _OUTCOME_DTYPE)
    table["next_state"][list(unexpanded_by_row)] = [
        state_indices.get(label, -1) for label in unexpanded_by_row.values()
    ]

    state_labels = tuple(sort_labels(labels))
    action_labels = as_label_range(
        list(action_indices) if fixed_actions else sort_labels(action_indices), MAX_ACTION_GAPS
    )
    sorted_states = np.full(len(state_labels) + 1, -1)  # The extra entry maps -1 to itself.
    sorted_states[[state_indices[label] for label in state_labels]] = np.arange(len(state_labels))
    sorted_actions = np.array([action_labels.index(label) for label in action_indices])
    pairs = sorted_states[table["state"]] * len(action_labels) + sorted_actions[table["action"]]
    order = np.argsort(pairs, kind="stable")
    table = table[order]
    return MDPParts(
        state_labels,
        action_labels,
        pairs[order],
        table["probability"],
        sorted_states[table["next_state"]],
        table["reward"],
        table["terminated"],
    )


def _merge_outcomes(
    outcomes: Iterable[tuple[float, Hashable, float, bool]] | None,
    state: Hashable,
    action: Hashable,
) -> _MergedOutcomes:
    """Sum the probabilities of otherwise equal `outcomes` of `action` in `state`."""
    merged: _MergedOutcomes = {}
    outcome_list = [] if outcomes is None else list(outcomes)
    try:
        for probability, next_state, reward, terminated in outcome_list:
            if not probability >= 0:  # A sum could hide it, so return it for the MDP to reject.
                return {(None, 0.0, True): float(probability)}
            if terminated not in (False, True):
                raise TypeError
            key = next_state, float(reward), bool(terminated)
            merged[key] = merged.get(key, 0.0) + float(probability)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"the outcomes of action {action!r} in state {state!r} must each be (probability, "
            f"hashable next state, reward, terminated), not {outcome_list!r:.120}"
        ) from error
    return merged or {(None, 0.0, True): 0.0}


def reorder_states(parts: MDPParts, states: np.ndarray) -> MDPParts:
    """Return `parts` permuted so that its state k is the original's state ``states[k]``."""
    new_indices = np.append(np.argsort(states), -1)
    action_count = len(parts.actions)
    pairs = new_indices[parts.pairs // action_count] * action_count + parts.pairs % action_count
    order = np.argsort(pairs, kind="stable")
    next_states = new_indices[parts.next_states]
    arrays = pairs, parts.probabilities, next_states, parts.rewards, parts.terminated
    labels = tuple(parts.states[state] for state in states)
    return MDPParts(labels, parts.actions, *(array[order] for array in arrays))


def add_time_to_states(parts: MDPParts, step_count: int) -> MDPParts:
    """Return `parts` with the states (label, steps left), for 1 to `step_count` steps in order.

    With one step left, every outcome terminates.
    """
    action_count = len(parts.actions)
    check_mdp_size(len(parts.states) * action_count * step_count, len(parts.pairs) * step_count)
    state, action = np.divmod(parts.pairs[:, None], action_count)
    pairs = ((state * step_count + np.arange(step_count)) * action_count + action).ravel()
    order = np.argsort(pairs, kind="stable")
    outcomes, later_steps = np.divmod(order, step_count)  # The steps left after the outcome.
    next_states = parts.next_states[outcomes]
    continues = (later_steps > 0) & (next_states >= 0)
    return MDPParts(
        tuple((label, left) for label in parts.states for left in range(1, step_count + 1)),
        parts.actions,
        pairs[order],
        parts.probabilities[outcomes],
        np.where(continues, next_states * step_count + later_steps - 1, -1),
        parts.rewards[outcomes],
        parts.terminated[outcomes] | (later_steps == 0),
    )


def read_arrays(
    P: DenseOrSparse, R: DenseOrSparse, terminal: object, allowed: object, layout: str | None
) -> MDPParts:
    """Return an outcome for each nonzero of `P`, except in terminal states and disallowed actions.

    The arguments are those of `MDP.from_arrays`.
    """
    layout = layout and checks.check_choice("layout", layout, get_args(Layout))
    P = _reshape_by_pair("P", _transpose_to_states_first("P", P, layout))
    R = _transpose_to_states_first("R", R, layout)
    state_count = P.shape[1]
    action_count = P.shape[0] // state_count
    is_allowed = (
        np.ones((state_count, action_count), bool)
        if allowed is None
        else checks.check_numeric_array("allowed", allowed) != 0
    )
    if is_allowed.shape != (state_count, action_count):
        raise ValueError(
            f"allowed must have shape ({state_count}, {action_count}), not {is_allowed.shape}"
        )
    is_terminal = _make_terminal_mask(terminal, state_count)
    has_no_action = ~is_allowed.any(axis=1) & ~is_terminal
    if has_no_action.any():
        raise ValueError(
            f"state {np.argmax(has_no_action)} is not terminal, but it allows no action"
        )
    is_used = (is_allowed & ~is_terminal[:, None]).ravel()

    check_mdp_size(len(is_used), P.count_nonzero() if _is_sparse(P) else int(np.count_nonzero(P)))
    pairs, next_states = P.nonzero()
    pairs, next_states = pairs[is_used[pairs]].astype(np.int64), next_states[is_used[pairs]]
    is_empty = is_used & (np.bincount(pairs, minlength=len(is_used)) == 0)
    if is_empty.any() or not is_used.any():
        state, action = divmod(int(np.argmax(is_empty)), action_count)
        raise ValueError(
            f"the probabilities for action {action} in state {state} sum to 0, not 1; P's axes are "
            "(state, action, next state), and only terminal= and allowed= exclude a row"
        )
    R = _reshape_rewards(R, state_count, action_count)
    if not _is_sparse(R):  # A NaN is an error even where its probability is 0.
        extremes = np.take_along_axis(R, np.abs(R).argmax(axis=1)[:, None], 1)[:, 0]
        checks.check_rewards(
            np.where(is_used, extremes, 0).astype(np.float64),
            lambda pair: f"for action {pair % action_count} in state {pair // action_count}",
            FORBID_ACTION_HINT,
        )
    return MDPParts(
        range(state_count),
        range(action_count),
        pairs,
        P[pairs, next_states].astype(np.float64),
        next_states.astype(np.int64),
        R[pairs, next_states if R.shape[1] > 1 else 0].astype(np.float64),
        np.zeros(len(pairs), bool),
    )


def _is_sparse(array: object) -> bool:
    return hasattr(array, "tocoo")


def _is_sparse_list(array: object) -> bool:
    return isinstance(array, list | tuple) and len(array) > 0 and all(map(_is_sparse, array))


def _transpose_to_states_first(
    name: str, array: DenseOrSparse, layout: str | None
) -> DenseOrSparse:
    """Return a three-dimensional `array` in `layout` with the axes (state, action, next state)."""
    if _is_sparse_list(array):
        return array
    array = array if _is_sparse(array) else checks.check_numeric_array(name, array)
    if array.ndim != 3 or layout == "states_first":
        return array
    swapped = array.transpose((1, 0, 2))
    if layout is None and name == "P" and len(set(array.shape)) == 1 and (array != swapped).sum():
        warnings.warn(
            "P has as many actions as states, so it can be read in two ways. It is read as "
            "P[state, action, next state]: confirm that with layout='states_first', or pass "
            "layout='actions_first' for pymdptoolbox's P[action, state, next state]",
            stacklevel=4,
        )
    return array if layout is None else swapped


def _reshape_by_pair(name: str, array: DenseOrSparse) -> DenseOrSparse:
    """Return `array` with shape (states * actions, states), dense or in sorted CSR format."""
    if _is_sparse_list(array):
        if len({matrix.shape for matrix in array} | {array[0].shape[::-1]}) > 1:
            raise ValueError(f"each action's matrix in {name} must have shape (states, states)")
        array = hstack(array, format="coo").reshape((-1, array[0].shape[0]))
    elif not _is_sparse(array):
        array = checks.check_numeric_array(name, array)
    shape = array.shape
    is_stacked = _is_sparse(array) and len(shape) == 2 and shape[0] % max(shape[1], 1) == 0
    if 0 in shape or not (is_stacked or (len(shape) == 3 and shape[0] == shape[2])):
        hint = ""
        if len(shape) == 3 and shape[1] in (shape[0], shape[2]):
            axes = (1, 0, 2) if shape[1] == shape[2] else (0, 2, 1)
            hint = f"; if actions are on axis {axes[1]}, pass {name}.transpose{axes}"
            hint += " or layout='actions_first'" * (axes[1] == 0)
        raise ValueError(
            f"{name} must have the axes (states, actions, states), but its shape is {shape}{hint}"
        )
    array = array.reshape(-1, shape[-1])
    if _is_sparse(array):
        array = csr_array(array, copy=True)
        array.sum_duplicates()
    return array


def _reshape_rewards(R: DenseOrSparse, state_count: int, action_count: int) -> DenseOrSparse:
    """Return `R` as `_reshape_by_pair` does, or as (states * actions, 1) if it has two axes."""
    pair_count = state_count * action_count
    if not _is_sparse_list(R):
        R = R if _is_sparse(R) else checks.check_numeric_array("R", R)
        if R.shape == (state_count, action_count):
            return (R.toarray() if _is_sparse(R) else R).reshape(-1, 1)
        if R.shape not in [(state_count, action_count, state_count), (pair_count, state_count)]:
            raise ValueError(
                "R must have the axes (states, actions) or (states, actions, states), here "
                f"({state_count}, {action_count}) or "
                f"({state_count}, {action_count}, {state_count}), not shape {R.shape}"
            )
    R = _reshape_by_pair("R", R)
    if R.shape != (pair_count, state_count):
        raise ValueError("R must have as many states and actions as P")
    return R


def _make_terminal_mask(terminal: object, state_count: int) -> np.ndarray:
    """Return `terminal`, a mask or a collection of state indices, as bool (state_count,)."""
    if isinstance(terminal, set | frozenset) or (
        checks.is_pandas(terminal) and terminal.dtype != bool
    ):
        terminal = list(terminal)
    array = checks.check_numeric_array("terminal", () if terminal is None else terminal)
    array = np.atleast_1d(array)
    if array.dtype == bool and array.shape == (state_count,):
        return array
    indices = [
        checks.check_integer("a terminal state", state, 0, state_count - 1)
        for state in array.tolist()
    ]
    if len(set(indices)) < len(indices):
        raise ValueError(
            f"terminal lists states by index, and {indices!r:.80} repeats one; "
            "if it is a mask, pass it as bool, such as terminal.astype(bool)"
        )
    return np.isin(np.arange(state_count), indices)
