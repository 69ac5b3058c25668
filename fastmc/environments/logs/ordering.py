"""Checks a log's episodes against columns that have no role but look like times or streams."""

import re

import numpy as np
import pandas as pd

from ...io.column_roles import ENV_ID_NAME, FLAG_ROLES, is_date, normalize_name
from ...io.columns import RoleTable, RowIndex
from ...io.times import parse_date_keys, parse_sort_keys

# Any other date column, such as due_date, may describe the step without ordering it.
_EVENT_TIME_NAME = re.compile(
    r"(event_|log_)?(date|time|date_?time|time_?stamp|ts)|(created|logged|recorded)_at"
)


def parse_date_steps(table: RoleTable, streams: np.ndarray) -> np.ndarray | None:
    """Return sort keys for a step column of dates, or None if it holds no date.

    Only the keys of rows with equal `streams` are ever compared.
    """
    column = table.get_column("step")
    table.require_values("step", table.find_blank_cells(column))
    keys, *alternative_keys = parse_date_keys(table, column)
    if np.isnan(keys).all():
        return None
    if np.isnan(keys).any():
        row = np.isnan(keys).argmax()
        value = table.get_cell(column, row)
        raise table.make_error(
            row, f"the step {value!r:.40} is not a date like the column's other values"
        )
    for other_keys in alternative_keys:
        differs = np.lexsort((keys, streams)) != np.lexsort((other_keys, streams))
        if differs.any():
            row = np.lexsort((keys, streams))[differs.argmax()]
            raise table.make_error(
                row,
                f"every date in the column {column.name!r}, such as "
                f"{table.get_cell(column, row)!r:.40}, is valid both day-first and month-first, "
                "and the two give different step orders; write dates as 2024-01-31, or if the "
                "rows are already in order pass columns={'step': None}",
            )
    return keys


def find_time_column(table: RoleTable, streams: np.ndarray, episodes: np.ndarray) -> int | None:
    """Return the index of a timestamp column that contradicts the row order and must replace it.

    `streams` and `episodes` hold each row's id code and episode index. Raise `ValueError` if a
    contradicting column is not certain to be the time of the step.
    """
    candidates = [] if "step" in table.roles else table.get_unassigned_columns()
    candidates = [
        x for x in candidates if not ENV_ID_NAME.fullmatch(normalize_name(table.frame.columns[x]))
    ]
    if not candidates or "step" in table.schema.user_names:
        return None
    order = np.argsort(streams, kind="stable")
    has_ids = "episode" in table.roles
    is_same_episode = np.diff(episodes[order]) == 0
    is_compared = np.diff(streams[order]) == 0 if has_ids else is_same_episode
    if has_ids and _do_flags_confirm_order(table, order, is_compared):
        return None
    conflicts = {}
    for index in candidates:
        for keys in parse_sort_keys(table, table.frame.iloc[:, index]):
            if (is_reversal := _find_reversals(keys[order], is_compared, is_same_episode)).any():
                conflicts[index] = order[is_reversal.argmax() + 1]
    if not conflicts:
        return None
    (index, row), *others = conflicts.items()
    column = table.frame.iloc[:, index]
    is_timestamp = _EVENT_TIME_NAME.fullmatch(normalize_name(column.name))
    if has_ids and is_timestamp and is_date(table.get_cell(column, row)) and not others:
        return index
    hint = f"pass columns={{'step': {column.name!r}}}" if has_ids else "sort the rows by it"
    raise table.make_error(
        row,
        f"the column {column.name!r} looks like a time, and decreases within an episode; if it "
        f"orders the steps, {hint}; otherwise pass columns={{'step': None}}",
    )


def _do_flags_confirm_order(table: RoleTable, order: np.ndarray, has_successor: np.ndarray) -> bool:
    """Return whether end flags are set only on each id's last row, and on some multi-row id's."""
    flags = [table.parse_flags(role)[order] for role in FLAG_ROLES if role in table.roles]
    if not flags:
        return False
    is_end = np.logical_or.reduce(flags)
    return bool((is_end[1:] & has_successor).any() and not (is_end[:-1] & has_successor).any())


def _find_reversals(
    keys: np.ndarray, is_compared: np.ndarray, is_same_episode: np.ndarray
) -> np.ndarray:
    """Return a mask of the consecutive pairs of `keys` that are out of order."""
    changes = np.diff(keys)
    decreases = (changes < 0) & is_compared
    if not decreases.any() or not ((changes > 0) & is_compared).any():
        return np.asarray(decreases)
    # A clock may restart with an episode, and a calendar field such as the month wraps around.
    low, high = np.nanmin(keys), np.nanmax(keys)
    wraps = (changes == low - high) & ((low < keys) & (keys < high)).any()
    return np.asarray(decreases & is_same_episode & ~wraps)


def check_single_stream(table: RoleTable, order: RowIndex, is_start: np.ndarray) -> None:
    """Raise `ValueError` if an id such as `worker` changes within an episode of rows `order`."""
    if "env_id" in table.schema.user_names:
        return
    candidates = [
        index
        for index in table.get_unassigned_columns()
        if ENV_ID_NAME.fullmatch(normalize_name(table.frame.columns[index]))
    ]
    if "episode" not in table.roles and "group" in table.roles:
        candidates += table.roles["group"]
    for index in candidates:
        column: pd.Series = table.frame.iloc[:, index]
        codes, values = table.factorize_cells(column)
        codes = codes[order]
        changes = (
            (codes[1:] != codes[:-1]) & (np.minimum(codes[1:], codes[:-1]) >= 0) & ~is_start[1:]
        )
        if changes.any() and len(values) < len(table):  # Otherwise it identifies rows.
            raise table.make_error(
                np.arange(len(table))[order][changes.argmax() + 1],
                f"the column {column.name!r} changes within an episode; if it identifies parallel "
                f"environments, pass columns={{'env_id': {column.name!r}}}; otherwise pass "
                "columns={'env_id': None}",
            )
