"""Chooses the argument that represents each action in calls of a simulator's functions.

A numeric label is passed unchanged. Any other is passed as a `LabeledIndex`, so that both
``action == "repair"`` and ``costs[action]`` work.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from .label_usage import LabelUsage
from .references import Function

_NUMBER_TYPES = int, float, np.number, np.bool_, np.ndarray


def is_numeric(label: object) -> bool:
    """Return whether `label` is a number or a tuple of numbers."""
    if isinstance(label, tuple):
        return all(isinstance(part, Real) for part in label)
    return isinstance(label, Real)


class LabeledIndex(int):
    """An action's index, which also equals its `label` and has the label's public attributes.

    Its hash is that of `key`, and its ``str`` is `text`. A `key` of None makes it unhashable, for
    code whose sets and dicts may be keyed by either indices or labels.
    """

    def __new__(cls, index: int, label: Hashable, key: Hashable, text: str) -> LabeledIndex:
        action = super().__new__(cls, index)
        vars(action).update(_label=label, _key=key, _text=text)
        return action

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LabeledIndex, (int(self), self._label, self._key, self._text)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, _NUMBER_TYPES):
            return int(self) == other
        return self._label == other

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    def __hash__(self) -> int:
        if self._key is None:
            raise TypeError(
                f"action {self._label!r} is looked up in a set or dict whose keys could be labels "
                "or indices; look up int(action) for its index, or actions[action] for its label"
            )
        return hash(self._key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._label, name)

    def __str__(self) -> str:
        return str(self._text)

    def __repr__(self) -> str:
        return f"{int(self)} ({self._label!r})"


def make_action_arguments(
    labels: Sequence[Hashable], functions: Mapping[str, Function], parameters: Sequence[object]
) -> Sequence[Hashable]:
    """Return the argument to pass for each of `labels` to `functions`, which take `parameters`."""
    if isinstance(labels, range) or all(map(is_numeric, labels)):
        return labels
    usage = LabelUsage(labels, list(functions.values()), parameters)
    if usage.is_label_required(functions.get("step", functions.get("allowed"))):
        return labels
    if usage.references_labels and usage.identity_test:
        raise TypeError(
            f"{usage.identity_test} may test an action with `is`, `isinstance` or a pattern, but "
            f"for the labels {labels!r:.80} it gets an index that only equals the label. Compare "
            f"with ==, or give actions={len(labels)} and look the label up by its index"
        )
    actions = []
    for index, label in enumerate(labels):
        key = index if not usage.has_label_keys else None if usage.has_index_keys else label
        text = str(label if usage.references_labels else index)
        actions.append(LabeledIndex(index, label, key, text))
    return actions


def wrap_for_action_indices(
    functions: dict[str, Function], action_arguments: Sequence[Any]
) -> dict[str, Function]:
    """Return `functions` for kernels: `step` takes an action index, and `policy` returns one.

    The wrapped `policy` returns -1 for a label that is not in `action_arguments`.
    """
    if not all(map(is_numeric, action_arguments)) or all(
        isinstance(action, int) and action == index for index, action in enumerate(action_arguments)
    ):
        return functions
    if len({np.shape(label) for label in action_arguments}) > 1:
        raise TypeError("actions that are tuples must all have one length, or give compiled=False")
    labels = [label.value if isinstance(label, Enum) else label for label in action_arguments]
    functions = functions | {"step": _wrap_step(functions["step"], labels)}
    if "policy" in functions:
        functions["policy"] = _wrap_policy(functions["policy"], labels)
    return functions


def _wrap_step(step: Function, labels: Sequence[Hashable]) -> Function:
    return lambda state, action_index, *rest: step(state, labels[action_index], *rest)


def _wrap_policy(policy: Function, labels: Sequence[Hashable]) -> Callable[..., int]:
    def choose_action_index(*arguments: object) -> int:
        label = policy(*arguments)
        action_index = -1
        for index in range(len(labels)):
            if labels[index] == label:
                action_index = index
        return action_index

    return choose_action_index
