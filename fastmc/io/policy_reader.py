"""Reads a policy from a table: long format, wide format, a grid of actions, or a JSON object."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from itertools import takewhile
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.labels import format_label, parse_label
from ..core.signatures import hide_annotations
from .column_roles import ColumnSchema, MissingColumnError, is_unnamed
from .columns import RawTable, RoleTable, as_list
from .files import Dialect, get_format, read_lines
from .sections import make_frame
from .sources import open_table, read_grid

_SCHEMA = ColumnSchema(
    ("state",),
    ("action", "probability"),
    {},
    hint="rename the one that is meant",
    reads_all_columns=True,
)
_MAX_ROUNDING_ERROR = 0.02  # In the sum of a row of probabilities.

type PolicyDict = dict[Hashable, dict[Hashable, float]]


def _parse_long_format(table: RoleTable, states: list[Hashable]) -> PolicyDict:
    """Parse a `table` with one row for each state and action. `states` has each row's state."""
    codes, labels = table.parse_labels("action")
    actions = as_list(labels)
    is_stochastic = "probability" in table.roles
    probabilities = (
        table.parse_probabilities("probability") if is_stochastic else np.ones(len(states))
    )
    policy: PolicyDict = {}
    rows = zip(states, codes, probabilities.tolist(), strict=True)
    for row, (state, code, probability) in enumerate(rows):
        distribution = policy.setdefault(state, {})
        if actions[code] in distribution:
            raise table.make_error(row, f"state {state!r} has action {actions[code]!r} twice")
        if distribution and not is_stochastic:
            raise table.make_error(
                row, f"state {state!r} has a second action, and no column is called probability"
            )
        distribution[actions[code]] = probability
    return policy


def _parse_wide_format(table: RoleTable, states: list[Hashable]) -> PolicyDict:
    """Parse a `table` with one column of probabilities for each action.

    If some columns are named like policy[left], as in a result's `to_frame`, only those are read.
    """
    names = [name for index, name in enumerate(table.frame) if index not in table.roles["state"]]
    matches = {name: re.fullmatch(r"policy\[(.*)\]", str(name)) for name in names}
    actions: dict[Hashable, Hashable] = {name: match[1] for name, match in matches.items() if match}
    actions = actions or {name: name for name in names if not is_unnamed(name)}
    if not actions:
        raise ValueError("the table has no column 'action', nor a column for each action")
    probabilities = np.nan_to_num(
        [table.parse_number_column(table.frame[name], f"probability of {name}") for name in actions]
    ).T
    is_invalid = np.abs(probabilities.sum(axis=1) - 1) > _MAX_ROUNDING_ERROR
    if (is_invalid := is_invalid | (probabilities < 0).any(axis=1)).any():
        raise table.make_error(
            is_invalid.argmax(),
            f"there is no column 'action', "
            f"and {list(actions)!r:.100} are not probabilities that sum to 1",
        )
    if (is_duplicate := pd.Series(states, dtype=object).duplicated()).any():
        duplicate_row = is_duplicate.argmax()
        raise table.make_error(duplicate_row, f"state {states[duplicate_row]!r} is listed twice")
    labels = [parse_label(name) if isinstance(name, str) else name for name in actions.values()]
    return {
        state: {action: value for action, value in zip(labels, row, strict=True) if value}
        for state, row in zip(states, probabilities.tolist(), strict=True)
    }


def _read_indexed(source: str | PathLike[str] | pd.DataFrame, dialect: Dialect) -> RoleTable | None:
    """Return the table in `source` if its states are in pandas' unnamed index, or else None."""
    header, *body = read_grid(source, dialect) or [[]]
    level_count = len(list(takewhile(is_unnamed, header)))
    if not 0 < level_count < len(header):
        return None
    levels = ["state"] if level_count == 1 else [f"state_{level}" for level in range(level_count)]
    frame = make_frame(levels + header[level_count:], body)
    frame = frame.mask(frame.isin(dialect.missing_values), None)
    table = RoleTable(RawTable(frame, {}), _SCHEMA, parse_label, dialect.decimal)
    other_columns = table.get_unassigned_columns()
    if "action" in table.roles and other_columns:  # The index may only number the rows.
        return None
    if len(other_columns) == 1 and _holds_actions(table, other_columns):
        table.roles["action"] = other_columns
    return table


def _holds_actions(table: RoleTable, columns: list[int]) -> bool:
    """Return whether `columns` hold labels, and no number with a fractional part."""
    fraction = r"(?!\d+\.0+(e\+\d+)?$)[-+]?(\d*[.,/]\d+(e.*)?%?|\d+(e-\d+|%))"
    return not any(re.fullmatch(fraction, text) for text in _get_texts(table, columns))


def _get_texts(table: RoleTable, columns: list[int]) -> set[str]:
    return {cell.strip() for cell in table.frame.iloc[:, columns].to_numpy().flat if cell}


def _parse_grid(table: RoleTable, row_labels: list[Hashable]) -> PolicyDict | None:
    """Return the policy keyed by (row, column), if `table` is a grid of actions."""
    columns = table.get_unassigned_columns()
    labels = [parse_label(name) for name in table.frame.columns[columns]]
    integer_count = sum(type(label) is int for label in labels)
    if 2 * integer_count <= len(labels) or not _holds_actions(table, columns):
        return None
    if len(set(row_labels)) < len(row_labels) or len(set(labels)) < len(labels):
        raise ValueError("the grid of actions repeats a row label or a column label")
    policy: PolicyDict = {}
    one_counts: Counter[Hashable] = Counter()
    for index, label in zip(columns, labels, strict=True):
        codes, actions = table.factorize_labels(table.frame.iloc[:, index])
        for row_label, code in zip(row_labels, codes.tolist(), strict=True):
            if code >= 0:  # An empty cell is not a state, such as a wall.
                action = as_list(actions)[code]
                policy[row_label, label] = {action: 1.0}
                one_counts[row_label] += action == 1
    if set().union(*policy.values()) <= {0, 1} and all(one_counts[row] == 1 for row in row_labels):
        if any("." in text for text in _get_texts(table, columns)):  # Floats are probabilities.
            return None
        raise ValueError(
            f"each row has a single 1, so the table under {labels!r:.80} may hold probabilities or "
            "a grid of actions; name the first column state, or list the columns state and action"
        )
    return policy


def _read_json_object(path: str | PathLike[str]) -> pd.DataFrame | None:
    """Return the policy table in `path`, or None if the file is not a single JSON object.

    The object maps column names to columns, or states to actions or to action probabilities.
    """
    text = "".join(read_lines(Path(path).expanduser()))
    try:
        document = json.loads(text)
    except ValueError:  # It may be JSON Lines.
        return None
    if not isinstance(document, dict):
        return None
    if _SCHEMA.count_required_roles(list(document)):
        has_columns = isinstance(next(iter(document.values())), dict | list)
        return pd.DataFrame(document, dtype=object) if has_columns else None
    rows = []
    for state, entry in document.items():
        if isinstance(entry, list):
            entry = dict(enumerate(entry))
        distribution = entry if isinstance(entry, dict) else {format_label(entry): 1}
        for action, probability in distribution.items():
            rows.append((parse_label(state), parse_label(str(action)), probability))
    return pd.DataFrame(rows, columns=["state", "action", "probability"], dtype=object)


@hide_annotations
def read_policy(
    source: str | PathLike[str] | pd.DataFrame, *, encoding: str = "utf-8", decimal: str = "."
) -> PolicyDict:
    """Read a policy from a table, in any format that `read_episodes` takes.

    Parameters
    ----------
    source : path or DataFrame
        It has the columns state, action and, unless the policy is deterministic, probability. Or
        it has state and a column of probabilities for each action, as a solution's `to_frame` does.
        With no column state, the states are those of pandas' unnamed index. A grid of actions,
        with such an index and numbered columns, gives the states (row, column).
    encoding, decimal : str
        The text encoding and decimal mark of a CSV file.

    Returns
    -------
    dict
        For each state's label, a dict of actions to probabilities.

    Examples
    --------
    >>> mc.read_policy(pd.DataFrame({"state": ["new", "worn"], "action": ["run", "repair"]}))
    {'new': {'run': 1.0}, 'worn': {'repair': 1.0}}
    """
    if isinstance(source, str | PathLike) and get_format(source) == "JSON":
        source = source if (frame := _read_json_object(source)) is None else frame
    dialect, indexed_table = Dialect(encoding, decimal), None
    try:
        table = open_table(source, _SCHEMA, dialect)[0]
    except MissingColumnError:
        if isinstance(source, list | tuple):
            raise
        if (indexed_table := _read_indexed(source, dialect)) is None:
            raise
        table = indexed_table
    codes, labels = table.parse_labels("state")
    labels = as_list(labels)
    states = [labels[code] for code in codes]
    if "action" in table.roles:
        return _parse_long_format(table, states)
    return (indexed_table and _parse_grid(table, states)) or _parse_wide_format(table, states)
