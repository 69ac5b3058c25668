"""Converts the values that `compare` accepts, by position or by label, to dense arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core import checks
from ..core.mdp import MDP


def _iterate_entries(
    env: MDP, name: str, values: Mapping[object, Any], is_q: bool
) -> Iterator[tuple[int | tuple[int, int], object]]:
    """Yield the array index and the number of each entry of `values`, which are by label."""
    for key, value in values.items():
        if not is_q:
            yield env.index(key), checks.check_number(f"{name}[{key!r}]", value)
        elif not np.isscalar(value):
            row = value.items() if hasattr(value, "items") else zip(env.actions, value, strict=True)
            for action, number in row:
                yield (env.index(key), env.action_index(action)), number
        elif isinstance(key, tuple) and len(key) == 2:
            yield (env.index(key[0]), env.action_index(key[1])), value
        else:
            raise ValueError(
                f"{name} needs a row for each state, or keys (state, action), got {key!r}"
            )


def parse_values(
    env: MDP, name: str, values: object, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the argument `name` as an array of `shape`, and a mask of the supplied entries.

    The other entries are NaN. An array may omit the trailing states that need no decision.
    """
    table = np.full(shape, np.nan)
    is_supplied = np.zeros(shape, bool)
    values = env.table_to_dict(values)
    if isinstance(values, Mapping):
        for index, number in _iterate_entries(env, name, values, len(shape) > 1):
            table[index], is_supplied[index] = number, True
        return table, is_supplied
    array = checks.check_numeric_array(name, values)
    optional_states = env.state_aliases.keys() | env.default_actions.keys()
    min_rows = min(
        optional_states, default=np.flatnonzero(env.is_decision_state).max(initial=0) + 1
    )
    if (
        array.ndim != len(shape)
        or array.shape[1:] != shape[1:]
        or not min_rows <= len(array) <= shape[0]
    ):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    table[: len(array)], is_supplied[: len(array)] = array, True
    return table, is_supplied


def parse_non_negative_values(env: MDP, name: str, values: object, given: np.ndarray) -> np.ndarray:
    """Return a scalar or table `values` in the shape of `given`, valid wherever that is not NaN."""
    values = np.full(given.shape, values) if np.isscalar(values) else values
    table, _ = parse_values(env, name, values, given.shape)
    if not ((table >= 0) | np.isnan(given)).all():
        raise ValueError(f"{name} must be 0 or more wherever a value is given")
    return table
