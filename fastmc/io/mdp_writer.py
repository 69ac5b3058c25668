"""Writes an MDP as the list of transitions that `read_mdp` reads."""

from collections.abc import Hashable, Sequence
from os import PathLike

import numpy as np
import pandas as pd

from ..core.labels import format_label, parse_label
from ..core.mdp import MDP
from ..core.mdp_builder import MDPParts
from .database import write_table


def write_mdp(mdp: MDP, path: str | PathLike[str]) -> None:
    """Write the transitions, start distribution and time limit of `mdp` to the CSV file `path`."""
    parts = mdp.parts(~mdp.terminal[mdp.outcome_states])
    write_table(_make_transition_frame(parts, mdp.start, mdp.time_limit), path, parquet=False)


def _make_transition_frame(
    parts: MDPParts, start: np.ndarray, time_limit: int | None
) -> pd.DataFrame:
    """Return one row for each outcome in `parts`, and one for each state that has none.

    `read_mdp` orders labels by first appearance. Where the transitions would not list the actions
    in order, rows with only an action come first.
    """
    states, actions = np.divmod(parts.pairs, len(parts.actions))
    terminal_states = np.flatnonzero(np.bincount(states, minlength=len(parts.states)) == 0)
    declared_actions = np.arange(len(parts.actions))
    if np.array_equal(pd.unique(actions), declared_actions):
        declared_actions = declared_actions[:0]
    positions = np.append(0 * declared_actions, np.searchsorted(states, terminal_states))

    def insert_rows(column: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        return np.insert(column, positions, values)

    states = insert_rows(states, np.append(np.full(len(declared_actions), -1), terminal_states))
    actions = insert_rows(actions, np.append(declared_actions, np.full(len(terminal_states), -1)))
    is_first_row = np.diff(states, prepend=-1) != 0
    state_texts = _format_labels("state", parts.states)
    columns = {
        "state": state_texts.take(states, allow_fill=True),
        "action": _format_labels("action", parts.actions).take(actions, allow_fill=True),
        "next_state": state_texts.take(insert_rows(parts.next_states, -1), allow_fill=True),
        "probability": insert_rows(parts.probabilities, np.nan),
        "reward": insert_rows(parts.rewards, np.nan),
        "terminated": pd.arrays.BooleanArray(insert_rows(parts.terminated, True), states < 0),
        "start_probability": np.where(is_first_row & (start[states] > 0), start[states], np.nan),
    }
    if time_limit is not None:
        columns["time_limit"] = (
            pd.Series([time_limit], dtype="Int64").reindex(range(len(states))).array
        )
    return pd.DataFrame(columns, copy=False)


def _as_builtin_tuple(label: Hashable) -> Hashable:
    """Return `label` with each NamedTuple as a tuple, which is equal to it."""
    return tuple(map(_as_builtin_tuple, label)) if isinstance(label, tuple) else label


def _format_labels(role: str, labels: Sequence[Hashable]) -> pd.api.extensions.ExtensionArray:
    """Return the cell for each of `labels`. Raise `ValueError` if one would not be read back."""
    if isinstance(labels, range):
        return pd.array(np.array(labels), dtype="Int64")
    texts = [format_label(_as_builtin_tuple(label)) for label in labels]
    for label, text in zip(labels, texts, strict=True):
        if parse_label(text) != label:
            raise ValueError(
                f"cannot write the {role} {label!r:.80}: a label in a file must be an int, "
                "a finite float, a bool, a str or a tuple of those"
            )
    return pd.Categorical.from_codes(np.arange(len(texts)), pd.Index(texts))
