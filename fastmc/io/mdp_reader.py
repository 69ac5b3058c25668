"""Reads an MDP from a list of transitions or from a transition matrix."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core import checks
from ..core.labels import parse_label
from ..core.mdp import MDP
from ..core.mdp_builder import MAX_ACTION_GAPS, MDPParts, check_mdp_size
from ..core.signatures import hide_annotations
from ..core.space import Start, as_label_range
from .column_roles import TRANSITION_ABBREVIATIONS, ColumnNames, ColumnSchema, MissingColumnError
from .columns import MAX_PROBABILITY, RawTable, RoleTable, as_list
from .files import Dialect
from .sections import make_frame
from .sources import open_table, read_grid

_REQUIRED_ROLES = ("state", "next_state")
_OPTIONAL_ROLES = (
    "action",
    "probability",
    "reward",
    "terminated",
    "start_probability",
    "time_limit",
)
_FALLBACK_PATTERNS = TRANSITION_ABBREVIATIONS | {
    "state": r"s|(from|source|src|origin)(_?state)?|state_?from",
    "next_state": TRANSITION_ABBREVIATIONS["next_state"]
    + r"|(to|next|target|dest|dst|destination|successor)(_?state)?|state_?to|sp",
    "probability": r"(transition|trans)_?(p|prob|probability)",
    "terminated": r"(is_)?done|ends",
}
_MIN_DIGITS, _MAX_DIGITS = 2, 6  # 0.3 is taken to be exact; `MDP` accepts errors below 1e-5.
_MAX_ROUNDING_ERROR = 0.05


class _Transitions(NamedTuple):
    """Labels, and arrays of indices and values with one entry for each transition."""

    state_labels: list[Hashable]
    action_labels: list[Hashable]
    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray  # -1 where a terminal transition names no next state.
    probabilities: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    start: Mapping[Hashable, float] | None = None
    time_limit: int | None = None


@hide_annotations
def read_mdp(
    source: str | PathLike[str] | pd.DataFrame,
    *,
    columns: ColumnNames | None = None,
    start: Start = None,
    time_limit: int | None = None,
    encoding: str = "utf-8",
    decimal: str = ".",
) -> MDP:
    """Read an MDP from a list of transitions, or a Markov chain from a transition matrix.

    A state with no transitions is terminal. Probabilities that sum to 1 within their rounding are
    normalized.

    Parameters
    ----------
    source : path or DataFrame
        A list has the columns state and next_state, and may have action, probability, reward,
        terminated, start_probability and time_limit. It may be in any format that `read_episodes`
        takes. A matrix has a row for each state and a column for each next state, with or without
        labels, in CSV or Excel. Its MDP has one action, and rewards of 0.
    columns : dict, optional
        Your names for a list's columns, as for `read_episodes`.
    start : label or dict, optional
        The initial state, or a dict of labels to probabilities. The default is the file's
        start_probability, or else uniform over the states that are not terminal.
    time_limit : int, optional
        The environment's conventional episode length limit. The default is the file's.
    encoding, decimal : str
        The text encoding and decimal mark of a CSV file.

    Returns
    -------
    MDP

    Examples
    --------
    >>> rows = {"from": "on", "to": ["on", "off"], "probability": [0.75, 0.25], "reward": 1}
    >>> mc.exact.evaluate(mc.read_mdp(pd.DataFrame(rows)))
    4.0
    """
    if not isinstance(source, str | PathLike | pd.DataFrame):
        raise TypeError(f"source must be a path or a DataFrame, got {source!r:.80}")
    names = dict(columns or {})
    for role in names:
        checks.check_choice("a key of columns", role, _REQUIRED_ROLES + _OPTIONAL_ROLES)
    schema = ColumnSchema(
        _REQUIRED_ROLES,
        _OPTIONAL_ROLES,
        names,
        fallback_patterns=_FALLBACK_PATTERNS,
        guarded=("reward",),
    )
    dialect = Dialect(encoding, decimal)
    try:
        transitions = _parse_list(open_table(source, schema, dialect)[0])
    except MissingColumnError as error:
        if names or (table := _find_matrix(read_grid(source, dialect), decimal)) is None:
            raise MissingColumnError(f"{error}; nor is the table a square matrix") from None
        transitions = _parse_matrix(table)
    return MDP(
        _make_parts(transitions),
        transitions.start if start is None else start,
        transitions.time_limit if time_limit is None else time_limit,
        "MDP",
    )


def _index_by_appearance(table: RoleTable, role: str, indices: dict[Hashable, int]) -> np.ndarray:
    """Return each row's index in `indices`, or -1. New labels are added in order of appearance."""
    codes, labels = table.parse_labels(role, optional=True)
    labels = as_list(labels)
    index_by_code = np.full(len(labels) + 1, -1)
    appearing = pd.unique(codes[codes >= 0])
    index_by_code[appearing] = [
        indices.setdefault(labels[code], len(indices)) for code in appearing.tolist()
    ]
    return np.asarray(index_by_code[codes])


def _parse_optional_numbers(table: RoleTable, role: str) -> np.ndarray:
    """Return the column of `role`, with NaN for an empty cell or if there is no such column."""
    if role not in table.roles:
        return np.full(len(table), np.nan)
    return table.parse_number_column(table.get_column(role), role)


def _parse_list(table: RoleTable) -> _Transitions:
    """Parse one transition from each row. A row with only a state or an action declares that."""
    state_indices: dict[Hashable, int] = {}
    action_indices: dict[Hashable, int] = {} if "action" in table.roles else {0: 0}
    states = _index_by_appearance(table, "state", state_indices)
    declared_count = len(state_indices)
    next_states = _index_by_appearance(table, "next_state", state_indices)
    has_action = "action" in table.roles
    actions = _index_by_appearance(table, "action", action_indices) if has_action else 0 * states
    probabilities, rewards = (
        _parse_optional_numbers(table, "probability"),
        _parse_optional_numbers(table, "reward"),
    )
    terminated = np.zeros(len(table), bool)
    if "terminated" in table.roles:
        terminated = table.parse_flags("terminated")
    is_declaration = (next_states < 0) & np.isnan(probabilities) & np.isnan(rewards)
    is_declaration &= (states < 0) | (actions < 0) | (not has_action)
    # A footnote also has one cell, so a declared state must be reached or be flagged.
    is_reached = np.bincount(next_states + 1, minlength=len(state_indices) + 1)[1:] > 0
    is_declaration &= (states < 0) | is_reached[states] | terminated
    table.require_values("state", states < 0, is_declaration)
    table.require_values("action", actions < 0, is_declaration)
    table.require_values("next_state", next_states < 0, is_declaration | terminated)
    for role, values, default in ("probability", probabilities, 1), ("reward", rewards, 0):
        if role in table.roles:
            table.require_values(role, np.isnan(values), is_declaration)
        else:
            values[:] = default
    if (is_invalid := (probabilities < 0) | (probabilities > MAX_PROBABILITY)).any():
        row = is_invalid.argmax()
        raise table.make_error(
            row, f"the probability must be from 0 to 1, got {probabilities[row]:g}"
        )
    checks.check_rewards(
        np.where(is_declaration, 0, rewards), lambda row: f"in {table.format_row_location(row)}"
    )
    labels = list(state_indices)
    _check_spellings(table, labels, declared_count, next_states)
    rows = np.flatnonzero(~is_declaration)
    return _Transitions(
        state_labels=labels,
        action_labels=list(action_indices),
        states=states[rows],
        actions=actions[rows],
        next_states=next_states[rows],
        probabilities=probabilities[rows],
        rewards=rewards[rows],
        terminated=terminated[rows],
        start=_parse_start(table, labels, states),
        time_limit=_parse_time_limit(table),
    )


def _check_spellings(
    table: RoleTable, labels: list[Hashable], declared_count: int, next_states: np.ndarray
) -> None:
    """Warn of `labels` that differ only in case. Raise if that would make one of them terminal.

    The labels after the first `declared_count` occur only in `next_states`.
    """
    spellings: dict[str, str] = {}
    for index, label in enumerate(labels):
        if not isinstance(label, str) or len(label) == 1:  # Case often distinguishes letters.
            continue
        if (other := spellings.setdefault(label.casefold().rstrip(". "), label)) == label:
            continue
        message = f"the state is spelled both {other!r:.40} and {label!r:.40}"
        if index >= declared_count:
            raise table.make_error(
                np.argmax(next_states == index),
                f"{message}; if the second is a terminal state, add a row with only that state",
            )
        warnings.warn(f"{message}, which are read as two states", stacklevel=2)


def _parse_start(
    table: RoleTable, labels: list[Hashable], states: np.ndarray
) -> dict[Hashable, float] | None:
    """Return the start distribution. A state's probability may be on one of its rows or on all."""
    values = _parse_optional_numbers(table, "start_probability")
    if not len(rows := np.flatnonzero(~np.isnan(values))):
        return None
    table.require_values("state", (states < 0) & ~np.isnan(values))
    start = np.zeros(len(labels))
    start[states[rows]] = values[rows]
    if (differs := start[states[rows]] != values[rows]).any():
        row = rows[differs.argmax()]
        raise table.make_error(row, f"state {labels[states[row]]!r} has two start probabilities")
    start = _normalize_rounded(start, np.zeros(len(start), np.intp))
    return {labels[index]: start[index] for index in np.flatnonzero(start).tolist()}


def _parse_time_limit(table: RoleTable) -> int | None:
    """Return the single value in the time_limit column of `table`, or None."""
    values = _parse_optional_numbers(table, "time_limit")
    limits = np.unique(values[~np.isnan(values)]).tolist()
    if len(limits) > 1:
        raise ValueError(f"the column time_limit must hold one value, got {limits!r:.80}")
    return checks.check_integer("time_limit", limits[0]) if limits else None


def _find_matrix(rows: list[list[str]], decimal: str) -> RoleTable | None:
    """Return `rows` as a state column and one column for each next state, if they are a matrix."""
    if not rows or (width := len(rows[-1])) < len(rows) - 1:
        return None
    header, *body = rows
    if len(body) == width:  # Column labels only.
        body = [[label, *row] for label, row in zip(header, body, strict=False)]
    elif len(header) == width and _is_number(header[0], decimal) and len(rows) == width:
        header = [str(index) for index in range(width)]
        body = [[label, *row] for label, row in zip(header, rows, strict=True)]
    elif len(header) == width:  # Both labels, and a corner cell, which R omits.
        header = header[1:]
    if not body or len(header) != len(body[-1]) - 1 or len(body) > len(header):
        return None
    sample = [cell for row in body[:3] for cell in row[1:] if cell]
    if 2 * sum(_is_number(cell, decimal) for cell in sample) <= len(sample):
        return None
    frame = make_frame(["state", *(f"to {label}" for label in header)], body)
    schema = ColumnSchema(("state",), (), {}, reads_all_columns=True)
    return RoleTable(RawTable(frame, {}), schema, parse_label, decimal)


def _is_number(text: str, decimal: str) -> bool:
    return text[:1].isdigit() or text.startswith((decimal, "-", "+"))


def _parse_matrix(table: RoleTable) -> _Transitions:
    """Parse a Markov chain from the `table` of `_find_matrix`. An empty cell counts as 0."""
    indices: dict[Hashable, int] = {}
    row_states = _index_by_appearance(table, "state", indices)
    table.require_values("state", row_states < 0)
    labels = [parse_label(name.removeprefix("to ")) for name in table.frame.columns[1:]]
    if len(indices) < len(table) or len(set(labels)) < len(labels):
        raise ValueError(f"the matrix repeats a label: rows {list(indices)!r:.80}, {labels!r:.80}")
    if len(labels) == len(indices) and indices.keys().isdisjoint(labels):  # As in R's V1, V2.
        if list(indices) == list(range(len(indices))):  # pandas' default index.
            indices = {label: index for index, label in enumerate(labels)}
        labels = list(indices)
    if unknown := indices.keys() - labels:
        raise ValueError(f"the matrix has a row but no column for {unknown.pop()!r:.80}")
    column_states = np.array([indices.setdefault(label, len(indices)) for label in labels])
    columns = [table.frame.iloc[:, index + 1] for index in range(len(labels))]
    matrix = np.column_stack(
        [table.parse_number_column(column, "probability") for column in columns]
    )
    matrix[np.isnan(matrix)] = 0
    row_error, column_error = (np.abs(matrix.sum(axis) - 1).max() for axis in (1, 0))
    if column_error < _MAX_ROUNDING_ERROR < row_error:
        raise ValueError("the matrix's columns sum to 1, but its rows must; transpose it")
    if not (has_entries := matrix.any(axis=1)).all():
        raise table.make_error(has_entries.argmin(), "the probabilities sum to 0, not 1")
    rows, targets = matrix.nonzero()
    return _Transitions(
        state_labels=list(indices),
        action_labels=[0],
        states=row_states[rows],
        actions=np.zeros(len(rows), np.intp),
        next_states=column_states[targets],
        probabilities=matrix[rows, targets],
        rewards=np.zeros(len(rows)),
        terminated=np.zeros(len(rows), bool),
    )


def _normalize_rounded(probabilities: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Normalize each of `groups` whose sum differs from 1 by less than rounding can explain."""
    totals = np.bincount(groups, probabilities)
    errors = np.abs(totals - 1)
    if errors.max() <= 1e-12:
        return probabilities
    digits = np.full(len(totals), _MIN_DIGITS)  # Of the longest probability in each group.
    for digit_count in range(_MIN_DIGITS, _MAX_DIGITS):
        is_longer = np.abs(probabilities.round(digit_count) - probabilities) > 1e-12
        digits += np.bincount(groups, is_longer) > 0
    tolerances = np.bincount(groups, probabilities > 0) * 0.5 * 10.0**-digits
    is_rounded = (errors > 1e-12) & (errors < np.minimum(tolerances, _MAX_ROUNDING_ERROR) - 1e-12)
    return np.asarray(probabilities / np.where(is_rounded, totals, 1)[groups])


def _index_labels(labels: list[Hashable], max_gaps: int) -> tuple[Sequence[Hashable], np.ndarray]:
    """Return the labels in their final order, and each one's index there, followed by -1."""
    ordered = as_label_range(labels, max_gaps)
    indices = labels if isinstance(ordered, range) else range(len(labels))
    return ordered, np.array([*indices, -1])


def _make_parts(transitions: _Transitions) -> MDPParts:
    """Return `transitions` sorted by state-action pair, with rounded probabilities normalized."""
    if not len(transitions.states):
        raise ValueError("the table has no transitions")
    states, state_indices = _index_labels(transitions.state_labels, 0)
    actions, action_indices = _index_labels(transitions.action_labels, MAX_ACTION_GAPS)
    check_mdp_size(len(states) * len(actions), len(transitions.states))
    pairs = state_indices[transitions.states] * len(actions) + action_indices[transitions.actions]
    order = np.argsort(pairs, kind="stable")
    return MDPParts(
        states,
        actions,
        pairs[order],
        _normalize_rounded(transitions.probabilities[order], pairs[order]),
        state_indices[transitions.next_states[order]],
        transitions.rewards[order],
        transitions.terminated[order],
    )
