"""Validates a policy in any accepted form, and converts it to an array of probabilities.

`name` is always the argument's name in error messages: "policy" or "behavior".
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import checks
from .hashing import compute_fingerprint
from .purity import require_pure
from .space import Space

type LabeledPolicy = Mapping[Any, object] | Callable[[Any], object]
"""A dict or function from a state's label to an action's label or to probabilities."""

type Policy = ArrayLike | LabeledPolicy
"""Probabilities (states, actions), action indices (states,), a pandas table, or a LabeledPolicy."""

_REPEAT_TOLERANCE = 1e-6  # Between two calls of a function, which may sum float32 in any order.


class ResolvedPolicy(NamedTuple):
    """A validated policy and its fingerprint, which a sweep's configurations can share."""

    probabilities: np.ndarray
    digest: str

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray) -> ResolvedPolicy:
        """Wrap `probabilities` (states, actions) without validating them."""
        return cls(probabilities, compute_fingerprint(probabilities))


def resolve_policy(
    space: Space, policy: Policy | ResolvedPolicy, name: str = "policy"
) -> ResolvedPolicy:
    """Validate `policy` for `space` and fingerprint it, unless it is already resolved."""
    if isinstance(policy, ResolvedPolicy):
        return policy
    return ResolvedPolicy.from_probabilities(as_probabilities(space, policy, name))


def as_probabilities(space: Space, policy: Policy, name: str = "policy") -> np.ndarray:
    """Validate `policy` for `space`, and return it as a new float64 array (states, actions).

    States without a decision get the uniform policy's row. If `space` is not complete, a row sums
    to 1 minus the probability of the actions that it lacks.
    """
    policy = space.table_to_dict(policy)
    if isinstance(policy, Mapping) or callable(policy):
        table = _tabulate_policy(space, policy, name)
    else:
        table = _convert_array(space, checks.check_numeric_array(name, policy), name)
    decision_states = np.flatnonzero(space.is_decision_state)
    column_count = table.shape[1]
    normalized = checks.check_distributions(
        table[decision_states].ravel(),
        np.repeat(decision_states, column_count),
        lambda state: f"the {name}'s probabilities in state {space.states[state]!r}",
    )
    probabilities = space.uniform_policy()
    probabilities[decision_states] = normalized.reshape(-1, column_count)[:, : len(space.actions)]
    forbidden = (probabilities > 0) & ~space.allowed
    if forbidden.any():
        state_action = space.describe_state_action(int(np.argmax(forbidden)))
        raise ValueError(f"the {name} takes {state_action}, which is not allowed")
    return probabilities


def make_epsilon_greedy_policy(space: Space, greedy: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the policy that takes `greedy` (states,), or with probability `epsilon` is uniform."""
    policy = epsilon * space.uniform_policy()
    policy[np.arange(len(greedy)), greedy] += 1 - epsilon
    return policy


def _convert_array(space: Space, array: np.ndarray, name: str) -> np.ndarray:
    """Return `array`, of probabilities or of action indices, as float64 (rows, actions)."""
    state_count, action_count = space.allowed.shape
    decision_states = np.flatnonzero(space.is_decision_state)
    # Rows after the last decision state may be omitted, so 200 rows fit every blackjack variant.
    min_rows = decision_states[-1] + 1 if len(decision_states) else 0
    row_shapes = [(), (action_count,)]
    if array.ndim in (1, 2) and array.shape[1:] in row_shapes and len(array) < min_rows:
        array = _append_default_rows(space, array)
    if (
        array.ndim == 0
        or array.shape[1:] not in row_shapes
        or not min_rows <= len(array) <= state_count
    ):
        hint = ", so it looks transposed" if array.shape == (action_count, state_count) else ""
        if space.complete and array.ndim == 2 and array.shape[1] != action_count:
            hint += f"; {space.describe_actions()}"
        if not space.complete and array.ndim and len(array) < min_rows:
            hint += f", so it does not cover state {space.states[min_rows - 1]!r}"
        elif not space.complete:
            hint += "; use a dict or a function, or read the log with env="
        raise ValueError(
            f"the {name} must have shape ({state_count}, {action_count}) for probabilities or "
            f"({state_count},) for actions, but it has shape {array.shape}{hint}"
        )
    if array.ndim == 2:
        return array.astype(np.float64, copy=False)
    actions = array[decision_states].astype(np.float64)
    is_valid = (actions >= 0) & (actions == np.floor(actions)) & (actions < action_count)
    if not is_valid.all():
        state = decision_states[np.argmin(is_valid)]
        raise ValueError(
            f"the {name} gives {array[state].item()!r} in state {space.states[state]!r}, "
            "which is not an action's column: "
            f"an array holds indices from 0 to {action_count - 1}, and a dict holds labels"
        )
    table = np.zeros((state_count, action_count))
    table[decision_states, actions.astype(np.intp)] = 1
    return table


def _append_default_rows(space: Space, array: np.ndarray) -> np.ndarray:
    """Return `array` with its missing rows, if each has an alias or default action in `space`."""
    rows = []
    for state in range(len(array), len(space.states)):
        if (alias := space.state_aliases.get(state, state)) < len(array):
            rows.append(array[alias])
        elif (action := space.default_actions.get(state)) is not None:
            rows.append(action if array.ndim == 1 else np.eye(len(space.actions))[action])
        else:
            return array
    return np.concatenate([array, rows])


def _tabulate_policy(space: Space, policy: LabeledPolicy, name: str) -> np.ndarray:
    """Evaluate `policy` in each decision state, and return a table (states, actions + 1).

    The last column holds the probability of actions that `space` lacks.
    """
    action_count = len(space.actions)
    column_by_action = {label: column for column, label in enumerate(space.actions)}
    has_numeric_actions = all(isinstance(label, Real) for label in space.actions)
    if space.complete and not any(isinstance(label, Real) for label in space.actions):
        # Named actions may be given by index too.
        column_by_action = {column: column for column in range(action_count)} | column_by_action
    table = np.zeros((len(space.states), action_count + 1))
    mapping = policy if isinstance(policy, Mapping) else None
    default_actions = space.default_actions
    if (
        mapping is None
        or hasattr(mapping, "__missing__")
        or any(space.states[state] in mapping for state in default_actions)
    ):
        default_actions = {}

    def get_row(state: int) -> dict[int, float]:
        """Return the policy's probabilities in `state`, by column."""
        label = space.states[state]
        if state in space.state_aliases and (mapping is None or label not in mapping):
            label = space.states[space.state_aliases[state]]
        try:
            if state in default_actions:
                output = space.actions[default_actions[state]]
            else:
                output = policy[label] if isinstance(policy, Mapping) else policy(label)
        except (KeyError, IndexError) as error:
            raise ValueError(f"the {name} does not cover state {label!r}") from error
        if isinstance(output, np.ndarray | np.generic):
            output = output.tolist()
        if isinstance(output, int | str) and output in column_by_action:
            return {column_by_action[output]: 1.0}
        if checks.is_pandas(output):
            output = output.to_dict()
        if isinstance(output, list) or (
            isinstance(output, tuple) and output not in column_by_action
        ):
            output = _label_probabilities(space, output, f"the {name}'s output in state {label!r}")
        row: dict[int, float] = {}
        entries = output.items() if isinstance(output, Mapping) else [(output, 1.0)]
        for action, probability in entries:
            if action not in column_by_action and not _is_plausible_unlogged_action(
                space, action, has_numeric_actions
            ):
                raise ValueError(
                    f"the {name} gives {action!r:.80} in state {label!r}, which is not an action; "
                    + space.describe_actions()
                )
            if type(probability) is not float:
                probability = checks.check_number(
                    f"a probability of the {name} in state {label!r}", probability
                )
            column = column_by_action.get(action, action_count)
            row[column] = row.get(column, 0.0) + probability
        return row

    def is_unchanged(state: int) -> bool:
        # A NaN compares as unchanged, so that the check of the probabilities reports it.
        row = get_row(state)
        return not any(
            abs(table.item(state, column) - row[column]) > _REPEAT_TOLERANCE for column in row
        )

    decision_states = np.flatnonzero(space.is_decision_state).tolist()
    hint = "return the probabilities of the actions, as a list or a dict"
    hint += "; on a simulator it may instead take (state, rng)" * (name == "policy")
    purity_check = require_pure(
        [policy],
        f"the {name}",
        hint,
        decision_states,
        is_unchanged,
        lambda state: f"state {space.states[state]!r}",
    )
    with nullcontext() if type(policy) in (dict, frozendict) else purity_check:
        for state in decision_states:
            for column, probability in get_row(state).items():
                table[state, column] = probability
    return table


def _normalize_spelling(label: object) -> str:
    """Return `label` as text, without case or whitespace."""
    return "".join(str(label).casefold().split())


def _is_plausible_unlogged_action(space: Space, action: object, has_numeric_actions: bool) -> bool:
    """Return whether `action`, which a log's `space` lacks, has the type of the logged actions."""
    if space.complete or action is None:
        return False
    if _normalize_spelling(action) in map(_normalize_spelling, space.actions):
        return False  # It is a misspelling of a logged action.
    if has_numeric_actions:
        return isinstance(action, Real) and float(action).is_integer()
    return type(action) is str


def _label_probabilities(space: Space, row: Sequence[object], name: str) -> dict[Hashable, float]:
    """Return the probabilities in `row`, which are in column order, as a dict by action label."""
    probabilities = checks.check_numeric_array(name, row).astype(np.float64)
    if not space.complete and not isinstance(space.actions, range):
        raise ValueError(f"{name} must be a dict by action, since the log's actions are names")
    has_wrong_length = len(row) < len(space.actions) or (
        space.complete and len(row) > len(space.actions)
    )
    if probabilities.ndim != 1 or has_wrong_length:
        raise ValueError(
            f"{name} must hold {len(space.actions)} probabilities, not {row!r:.80}; "
            + space.describe_actions()
        )
    labels = space.actions if space.complete else range(len(row))
    return dict(zip(labels, probabilities.tolist(), strict=True))
