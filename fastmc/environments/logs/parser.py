"""Parses and validates a table with one row for each step, giving the fields of an `Episodes`."""

import warnings
from collections.abc import Hashable
from typing import TypedDict

import numpy as np

from ...core import checks
from ...core.mdp import MDP
from ...core.space import Space, as_label_range
from ...io.column_roles import (
    FLAG_ROLES,
    TRANSITION_ABBREVIATIONS,
    ColumnNames,
    ColumnSchema,
    is_flag_name,
    normalize_name,
)
from ...io.columns import RoleTable, RowIndex, as_list
from ...io.files import Dialect
from ...io.sources import TableSource, open_table
from .grouping import Grouping, group_rows
from .space import LoggedSpace

_PROBABILITY_ROLES = ("behavior_prob", "target_prob")
_REQUIRED_ROLES = ("state", "action", "reward")
_OPTIONAL_ROLES = (
    "episode",
    "step",
    "next_state",
    *FLAG_ROLES,
    *_PROBABILITY_ROLES,
    "group",
    "env_id",
)
# Integer labels are their own indices, if that leaves at most this many indices unused.
_MAX_STATE_GAPS, _MAX_ACTION_GAPS = 100_000, 64


class EpisodeFields(TypedDict):
    """The arguments of `Episodes` that a table determines."""

    space: Space
    ids: np.ndarray
    offsets: np.ndarray
    pairs: np.ndarray
    rewards: np.ndarray
    behavior_prob: np.ndarray | None
    target_prob: np.ndarray | None
    truncated: np.ndarray
    last_states: np.ndarray
    groups: np.ndarray | None
    horizon: int | None


def parse_log(
    source: TableSource, columns: ColumnNames | None, env: MDP | None, dialect: Dialect
) -> EpisodeFields:
    """Return the fields of the log in `source`. The arguments are those of `read_episodes`."""
    user_names = dict(columns or {})
    for role in user_names:
        checks.check_choice("a key of columns", role, _REQUIRED_ROLES + _OPTIONAL_ROLES)
    id_name = user_names.get("episode")
    if is_flag_name(id_name[0] if isinstance(id_name, list | tuple) and id_name else id_name):
        del user_names["episode"]  # A flag marks the ends of episodes, and is not an id.
    env = None if env is None else MDP.check(env)
    schema = ColumnSchema(
        _REQUIRED_ROLES,
        _OPTIONAL_ROLES,
        user_names,
        omissible=("state", "action"),
        fallback_patterns=TRANSITION_ABBREVIATIONS,
        guarded=("state",),
    )
    table, section_indices = open_table(source, schema, dialect)
    if "next_state" in table.roles and "state" not in table.roles:
        raise ValueError(f"there is a column 'next_state' but no column 'state'; {schema.hint}")
    # With no state and no step, only ids or flags could link one row to the next.
    is_stateless = not table.roles.keys() & {"state", "step"}
    one_step = user_names.get("episode", "") is None or is_stateless
    return _LogParser(table, env).parse_fields(section_indices, one_step)


class _LogParser:
    """The parsed columns of `table`, in row order. `env`, if not None, supplies the labels.

    A *code* is an index into `state_labels` or `action_labels`, or -1 for a missing label.

    Attributes:
        is_final: a mask of the rows that hold only an episode's final observation, or None.
    """

    def __init__(self, table: RoleTable, env: MDP | None) -> None:
        self.table = table
        self.env = env
        self.state_codes, self.state_labels = self._parse_labels("state")
        self.action_codes, action_labels = self._parse_labels("action")
        self.action_labels = [int(x) if isinstance(x, bool) else x for x in action_labels]
        self.is_final = self.action_codes < 0 if self.action_codes.min() < 0 else None
        self.rewards = table.parse_numbers("reward", self.is_final)
        if self.is_final is not None:
            self.rewards = np.where(np.isnan(self.rewards), 0, self.rewards)
            table.require_values("action", self.is_final & (self.rewards != 0))
        checks.check_rewards(self.rewards, lambda row: f"in {table.format_row_location(row)}")
        self.probabilities = {
            role: table.parse_probabilities(role, self.is_final)
            for role in _PROBABILITY_ROLES
            if role in table.roles
        }

    def parse_fields(self, section_indices: np.ndarray, one_step: bool) -> EpisodeFields:
        """Group the rows into episodes, and index their labels. See `group_rows`."""
        table, is_final = self.table, self.is_final
        next_codes = self._parse_next_states()
        if is_transition_table := self._is_transition_table(next_codes):
            grouping = Grouping(slice(None), np.ones(len(table), bool), np.arange(len(table)))
        else:
            grouping = group_rows(table, section_indices, is_final, one_step)
        if next_codes is not None:
            grouping = self._check_continuity(grouping, next_codes, may_split=one_step)
        order, is_start, ids = grouping
        offsets = np.append(np.flatnonzero(is_start), len(is_start))
        last_rows = offsets[1:] - 1 if isinstance(order, slice) else order[offsets[1:] - 1]
        last_step_rows = last_rows
        last_codes = None if next_codes is None else next_codes[last_rows]
        if is_final is not None:  # Those rows are not steps, and give only the last states.
            rows = np.arange(len(is_start))[order]
            is_misplaced = np.zeros(len(rows), bool)
            is_misplaced[rows] = is_final[rows] & (is_start | ~np.append(is_start[1:], True))
            table.require_values("action", is_misplaced)
            order = rows[~is_final[rows]]
            offsets = np.append(np.flatnonzero(is_start[~is_final[rows]]), len(order))
            last_step_rows = order[offsets[1:] - 1]
            last_codes = np.where(
                is_final[last_rows],
                self.state_codes[last_rows],
                -1 if last_codes is None else last_codes,
            )
        truncated = self._find_truncated_episodes(last_step_rows, last_rows)
        if is_transition_table and not table.roles.keys() & {"done", "terminated"}:
            assert next_codes is not None
            truncated |= self._find_non_terminal_transitions(next_codes)
        horizon = self._infer_horizon(self.state_codes[order], offsets)
        space, index_by_code = self._make_space(
            order, None if last_codes is None else last_codes[truncated | bool(horizon)]
        )
        pairs = self._encode_pairs(space, index_by_code, order)
        _resolve_start_aliases(space, pairs, offsets[:-1])
        probabilities = {role: values[order] for role, values in self.probabilities.items()}
        return EpisodeFields(
            space=space,
            ids=ids,
            offsets=offsets,
            pairs=pairs,
            rewards=self.rewards[order],
            behavior_prob=probabilities.get("behavior_prob"),
            target_prob=probabilities.get("target_prob"),
            truncated=truncated,
            last_states=np.full(len(ids), -1) if last_codes is None else index_by_code[last_codes],
            groups=self._parse_groups(order, offsets),
            horizon=horizon,
        )

    def _parse_labels(self, role: str) -> tuple[np.ndarray, list[Hashable]]:
        """Return each row's code for `role`, and the labels. With no column there is one label."""
        if role not in self.table.roles:
            env_labels = () if self.env is None else getattr(self.env, f"{role}s")
            if len(env_labels) > 1:
                raise ValueError(f"there is no column {role!r}, and {self.env} has several {role}s")
            return np.zeros(len(self.table), np.int64), [env_labels[0] if env_labels else 0]
        codes, labels = self.table.parse_labels(role, optional=role == "action")
        labels = as_list(labels)
        if self.env is None:
            self.table.check_spellings(role, codes, labels)
        return codes, labels

    def _parse_next_states(self) -> np.ndarray | None:
        """Return the code of each row's next state, appending new labels to `state_labels`."""
        if "next_state" not in self.table.roles:
            return None
        column_codes, labels = self.table.parse_labels("next_state", optional=True)
        code_by_label = {label: code for code, label in enumerate(self.state_labels)}
        codes = [code_by_label.setdefault(label, len(code_by_label)) for label in as_list(labels)]
        self.state_labels = list(code_by_label)
        return np.asarray(np.array([*codes, -1])[column_codes])

    def _parse_groups(self, order: RowIndex, offsets: np.ndarray) -> np.ndarray | None:
        """Return each episode's group, or None if no two share one. A missing group is unique."""
        table = self.table
        if "group" not in table.roles:
            return None
        codes = table.parse_labels("group", optional=True)[0][order]
        groups = np.maximum.reduceat(codes, offsets[:-1]).astype(np.int64)
        differs = (codes >= 0) & (codes != np.repeat(groups, np.diff(offsets)))
        if differs.any():
            name = table.get_column("group").name
            message = f"the column {name!r} changes within an episode"
            if not table.schema.is_inferred("group", name):
                raise table.make_error(np.arange(len(table))[order][differs.argmax()], message)
            warnings.warn(f"{message}, so it is not used as the group", stacklevel=2)
            return None
        groups = np.where(groups < 0, -np.arange(1, len(groups) + 1), groups)
        return groups if len(np.unique(groups)) < len(groups) else None

    def _infer_horizon(self, state_codes: np.ndarray, offsets: np.ndarray) -> int | None:
        """Return the common length of the episodes, if a time limit appears to have ended them.

        It has if there are no flags, and some last step's state also occurs at an earlier step.
        """
        length = int(offsets[1])
        if self.table.roles.keys() & FLAG_ROLES or (np.diff(offsets) != length).any():
            return None
        by_episode = state_codes.reshape(-1, length)
        return length if np.isin(by_episode[:, -1], by_episode[:, :-1]).any() else None

    def _find_truncated_episodes(
        self, last_step_rows: np.ndarray, last_rows: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the episodes that the flags on either of those rows mark as truncated.

        An episode that lacks the done or terminated flag is unfinished, and so is truncated.
        """
        flags = {}
        for role in self.table.roles.keys() & FLAG_ROLES:
            column = self.table.parse_flags(role)
            flags[role] = column[last_step_rows] | column[last_rows]
        if "terminated" in flags and "done" in flags and "truncated" not in flags:
            return np.asarray(~flags["terminated"])
        if "terminated" in flags:
            return np.asarray(
                ~flags["terminated"]
                & (flags.get("truncated", False) | ~flags.get("done", np.False_))
            )
        return np.asarray(
            flags.get("truncated", np.zeros(len(last_rows), bool)) | ~flags.get("done", np.True_)
        )

    def _check_continuity(
        self, grouping: Grouping, next_codes: np.ndarray, may_split: bool
    ) -> Grouping:
        """Check that each of `next_codes` is the state of its episode's next row.

        Where it is not, start a new episode if `may_split`, and otherwise raise `ValueError`.
        """
        rows = np.arange(len(self.state_codes))[grouping.order]
        expected = next_codes[rows[:-1]]
        is_mismatch = (expected != self.state_codes[rows[1:]]) & (expected >= 0)
        if not (is_mismatch := np.append(False, is_mismatch) & ~grouping.is_start).any():
            return grouping
        if not may_split:
            raise self.table.make_error(
                rows[is_mismatch.argmax() - 1],
                "the next_state is not the state of the episode's next row; "
                "to ignore it, pass columns={'next_state': None}"
                + "; to end an episode there, pass columns={'episode': None}"
                * ("episode" not in self.table.roles),
            )
        is_start = grouping.is_start | is_mismatch
        return Grouping(grouping.order, is_start, np.arange(np.count_nonzero(is_start)))

    def _is_transition_table(self, next_codes: np.ndarray | None) -> bool:
        """Return whether the rows are separate transitions, with the next states `next_codes`.

        Flags do not delimit episodes if most rows lead elsewhere than to the next row's state, as
        in a shuffled replay buffer.
        """
        table = self.table
        if next_codes is None or "episode" in table.roles or self.is_final is not None:
            return False
        if not (flag_roles := table.roles.keys() & FLAG_ROLES):
            has_counter = (
                "step" in table.roles and normalize_name(table.get_column("step").name) == "step"
            )
            return not has_counter or "episode" in table.schema.user_names
        if "env_id" in table.roles or table.get_unassigned_columns():  # They may explain the order.
            return False
        continues = ~np.logical_or.reduce([table.parse_flags(role) for role in flag_roles])
        is_linked = (next_codes[:-1] == self.state_codes[1:]) | (next_codes[:-1] < 0)
        return bool(2 * np.sum(is_linked & continues[:-1]) < np.sum(continues[:-1]))

    def _find_non_terminal_transitions(self, next_codes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose next state in `next_codes` is known and not terminal."""
        labels = self.state_labels
        is_non_terminal = np.zeros(len(labels) + 1, bool)
        is_non_terminal[self.state_codes] = True
        sinks = np.flatnonzero(~is_non_terminal[:-1]).tolist()
        if self.env is not None:
            non_terminal = set(self.env.get_state_labels(~self.env.terminal))
            is_non_terminal[:-1] = [label in non_terminal for label in labels]
        elif sinks:
            warnings.warn(
                f"the next states {[labels[code] for code in sinks[:10]]!r:.100} have no "
                "rows, so they are read as terminal; if they are not, add a column 'done'",
                stacklevel=2,
            )
        return np.asarray(is_non_terminal[next_codes])

    def _make_space(
        self, order: RowIndex, truncation_codes: np.ndarray | None
    ) -> tuple[Space, np.ndarray]:
        """Return the log's space, and the state index of each code, followed by -1.

        `truncation_codes` are the last states of the truncated episodes. A state that occurs only
        after a termination may have the index -1.
        """
        code_count = len(self.state_labels) + 1  # The last entry is for the code -1.
        has_step = np.zeros(code_count, bool)
        all_have_steps = self.is_final is None and truncation_codes is None
        has_step[slice(-1) if all_have_steps else self.state_codes[order]] = True
        index_by_code = np.full(code_count, -1)
        space: Space | None = self.env
        if space is None:
            is_last_state = np.zeros(code_count, bool)
            is_last_state[[] if truncation_codes is None else truncation_codes] = True
            visited_codes = np.flatnonzero(has_step)
            codes = np.append(visited_codes, np.flatnonzero((is_last_state & ~has_step)[:-1]))
            labels = [self.state_labels[code] for code in codes]
            states = as_label_range(labels, _MAX_STATE_GAPS)
            indices = np.array(labels) if isinstance(states, range) else np.arange(len(states))
            is_visited = np.bincount(indices[: len(visited_codes)], minlength=len(states)) > 0
            actions = as_label_range(self.action_labels, _MAX_ACTION_GAPS)
            space = LoggedSpace(states, actions, is_visited)
            index_by_code[codes] = indices
        for code in np.flatnonzero(index_by_code[:-1] < 0):
            try:
                index_by_code[code] = space.index(self.state_labels[code])
            except ValueError as error:
                if has_step[code]:
                    row = np.argmax(self.state_codes == code)
                    raise self.table.make_error(row, str(error)) from None
        return space, index_by_code

    def _encode_pairs(self, space: Space, index_by_code: np.ndarray, order: RowIndex) -> np.ndarray:
        """Return ``state * len(space.actions) + action`` as uint32, for the rows in `order`."""
        index_by_action = {label: index for index, label in enumerate(space.actions)}
        for code, label in enumerate(self.action_labels):
            if label not in index_by_action:
                raise self.table.make_error(
                    np.argmax(self.action_codes == code), f"{label!r} is not an action of {space}"
                )
        state_offsets = (index_by_code * len(index_by_action)).astype(np.uint32)
        action_indices = np.array([index_by_action[x] for x in self.action_labels], np.uint32)
        pairs = state_offsets.take(self.state_codes[order])
        pairs += action_indices.take(self.action_codes[order])
        if self.env is not None and not (is_allowed := space.allowed.ravel()[pairs]).all():
            step = is_allowed.argmin()
            row = np.arange(len(self.state_codes))[order][step]
            message = f"{space.describe_state_action(pairs[step])} is not allowed"
            raise self.table.make_error(row, message)
        return np.asarray(pairs)


def _resolve_start_aliases(space: Space, pairs: np.ndarray, first_steps: np.ndarray) -> None:
    """Replace each alias at `first_steps` of `pairs` by the state that it stands for, in place.

    A start state in `space.state_aliases` is logged as its alias, in which no episode starts.
    """
    action_count = len(space.actions)
    for state, alias in space.state_aliases.items():
        aliased_steps = first_steps[pairs[first_steps] // action_count == alias]
        pairs[aliased_steps] += (state - alias) * action_count
