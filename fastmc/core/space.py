"""Maps the labels of states and actions to array indices, for MDPs, simulators and logs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import checks

type Start = Hashable | Mapping[Any, float] | ArrayLike | None
"""A state's label, a dict of labels to probabilities, an array (states,), or None for a default."""


def normalize_label(label: object) -> Hashable:
    """Return `label` in built-in types, with lists and arrays as tuples."""
    if isinstance(label, np.ndarray | np.generic):
        label = label.tolist()
    if type(label) is list or type(label) is tuple:
        return tuple(map(normalize_label, label))
    return label


def _get_sort_key(label: object) -> tuple[int, object]:
    """Return a key that orders labels of mixed types."""
    if isinstance(label, Real):
        return 0, label
    if isinstance(label, tuple):
        return 2, [_get_sort_key(part) for part in label]
    return (1, label) if isinstance(label, str) else (3, 0)


def argsort_labels(labels: Sequence[Any]) -> list[int]:
    """Return the indices that sort `labels`: numbers first, then strings, tuples and the rest."""
    try:
        return sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        return sorted(range(len(labels)), key=lambda index: _get_sort_key(labels[index]))


def sort_labels[Label](labels: Iterable[Label]) -> list[Label]:
    """Return `labels` in the order of `argsort_labels`."""
    labels = list(labels)
    return [labels[index] for index in argsort_labels(labels)]


def as_label_range(labels: Sequence[Any], max_gaps: int) -> Sequence[Hashable]:
    """Return ``range(max(labels) + 1)``, in which each label is its own index, or else a tuple.

    The range is used if `labels` are non-negative ints that leave at most `max_gaps` of it unused.
    """
    are_indices = all(type(label) is int and label >= 0 for label in labels)
    if are_indices and labels and max(labels) < len(labels) + max_gaps:
        return range(max(labels) + 1)
    return tuple(labels)


class Space:
    """Finite sets of labeled states and actions.

    Attributes
    ----------
    states, actions : sequence
        The labels, in the order of every array's rows and columns.
    allowed : ndarray of bool, (states, actions)
    terminal : ndarray of bool, (states,)
    is_decision_state : ndarray of bool, (states,)
        The non-terminal states with more than one allowed action. A policy must cover these.
    complete : bool
        False for a log, whose environment may have states and actions that it does not contain.
    """

    complete = True
    state_aliases: Mapping[int, int] = frozendict()
    """Maps the index of a state that is observed as another state to that state's index."""
    default_actions: Mapping[int, int] = frozendict()
    """Maps state indices to the action indices that apply if a policy omits all of these states."""

    def __init__(
        self,
        states: Sequence[Any],
        actions: Sequence[Any],
        allowed: np.ndarray,
        terminal: np.ndarray,
    ) -> None:
        self.states = states
        self.actions = actions
        self.allowed = allowed
        self.terminal = terminal
        self.is_decision_state = (allowed.sum(axis=1) > 1) & ~terminal
        self.allowed.flags.writeable = self.terminal.flags.writeable = False

    @cached_property
    def _index_by_label(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.states)}

    def index(self, label: object) -> int:
        """Return the index of the state `label`, which is its row in every array."""
        label = normalize_label(label)
        if not isinstance(self.states, range):
            if isinstance(label, Hashable) and label in self._index_by_label:
                return self._index_by_label[label]
        elif isinstance(label, Integral) and label in self.states:
            return self.states.index(int(label))
        raise self.make_state_error(label)

    def action_index(self, label: object) -> int:
        """Return the index of the action `label`, which is its column in every array."""
        if label not in self.actions:
            raise ValueError(f"{label!r} is not an action; the actions are {list(self.actions)}")
        return self.actions.index(label)

    def get_state_labels(self, mask: np.ndarray) -> list[Hashable]:
        """Return the labels of the states where `mask` (states,) is true."""
        return [self.states[state] for state in np.flatnonzero(mask).tolist()]

    def uniform_policy(self) -> np.ndarray:
        """Return the policy (states, actions) that is uniform over each state's allowed actions."""
        return self.allowed / self.allowed.sum(axis=1, keepdims=True)

    def table_to_dict[Value](self, table: Value) -> Value | dict[Hashable, Any]:
        """Return a Series or DataFrame `table` as a dict by state label, and other values as is.

        A DataFrame's rows become dicts by column. If no state's label is a number, a RangeIndex
        holds state indices.
        """
        if not checks.is_pandas(table):
            return table
        labels = [normalize_label(label) for label in table.index]
        if type(table.index).__name__ == "RangeIndex" and not any(
            isinstance(state, Real) for state in self.states
        ):
            labels = [
                self.states[row] if 0 <= row < len(self.states) else row for row in table.index
            ]
        for axis in table.axes:
            if axis.has_duplicates:
                raise ValueError(f"the label {axis[axis.duplicated()][0]!r} is in the table twice")
        rows = table.to_numpy().tolist()
        if table.ndim == 2:
            columns = [normalize_label(label) for label in table.columns]
            rows = [dict(zip(columns, row, strict=True)) for row in rows]
        return dict(zip(labels, rows, strict=True))

    def make_start_distribution(self, start: Start) -> np.ndarray:
        """Return `start`, a label, a dict of probabilities or an array, as an array (states,)."""
        probabilities = np.zeros(len(self.states))
        start = self.table_to_dict(start)
        if isinstance(start, Mapping):
            for label, probability in start.items():
                probabilities[self.index(label)] = checks.check_number(
                    f"the probability of {label!r}", probability
                )
        elif isinstance(start, list | np.ndarray) and np.ndim(start) == 1:
            if len(start) != len(probabilities):
                raise ValueError(
                    f"start has {len(start):,} probabilities for {len(probabilities):,} states; "
                    "to name one state, use a tuple"
                )
            probabilities[:] = checks.check_numeric_array("start", start)
        else:
            probabilities[self.index(start)] = 1
            return probabilities
        rows = np.zeros(len(probabilities), np.intp)
        return checks.check_distributions(probabilities, rows, lambda _: "the start probabilities")

    def make_state_error(self, label: object) -> ValueError:
        """Return the error for a `label` that is not among the states."""
        return ValueError(f"{label!r:.80} is not a state; {self._describe_states()}")

    def _describe_states(self) -> str:
        """Return a clause that lists the valid states, for an error message."""
        return f"the states run from {self.states[0]!r} to {self.states[-1]!r}"

    def describe_actions(self) -> str:
        """Return a clause that lists the valid actions, for an error message."""
        text = f"the actions are {list(self.actions)!r:.200}"
        never_allowed = [
            self.actions[action]
            for action in np.flatnonzero(~self.allowed[~self.terminal].any(axis=0)).tolist()
        ]
        if never_allowed and isinstance(self.actions, range):
            text += (
                ": an action that is a small integer is its own column, so "
                f"{never_allowed!r:.40} must have a column too, though it is never allowed. "
                "A dict by label needs none"
            )
        return text

    def describe_state_action(self, pair: int) -> str:
        """Return text that names the index `pair`, which is ``state * len(actions) + action``."""
        state, action = divmod(pair, len(self.actions))
        return f"action {self.actions[action]!r} in state {self.states[state]!r}"
