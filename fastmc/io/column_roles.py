"""Matches the column names of a table to roles, such as state, action and reward."""

import datetime
import difflib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

type ColumnNames = Mapping[str, object]
"""A user's `columns=`: for each role, a column name, a list of names, or None to omit the role."""

LABEL_ROLES = ("episode", "state", "action", "next_state", "group", "env_id")
FLAG_ROLES = ("done", "terminated", "truncated")

_STATE = r"(state|obs|observation)s?"
_PROBABILITY = r"(p|prob|probs|probability|probabilities)"
_ACTION_PREFIX = r"(policy_)?(action_)?"
_ID = r"_?(id|idx|index|no|num|number)"
_ALIAS_PATTERNS = {
    "env_id": rf"(vec_?|vector_|sub_?)?(env|environment){_ID}",
    "episode": r"(ep|eps|episodes?|traj|trajectory|rollout)_?(id|idx|index|no|num|number|)",
    "group": r"(group|user|subject|patient|customer)_?(id)?",
    "state": rf"(current_)?{_STATE}",
    "action": r"actions?|act",
    "reward": r"rewards?|rew",
    "step": r"t|time_?step|step_?(id|idx|index|no|num|number)",
    "next_state": rf"(next|new)_?{_STATE}|{_STATE}_?(next|prime)",
    "done": r"(is_)?(dones?|last)|episode_(end|done)",
    "terminated": r"(is_)?(terminals?|terminateds?|terminations?)",
    "truncated": r"(is_|time_?limit[._])?(truncateds?|truncations?|time_?outs?)",
    "behavior_prob": (
        rf"(behavior|behavioral|logging|logged|b|mu|pi_?b)_?{_ACTION_PREFIX}{_PROBABILITY}"
        rf"|action_?{_PROBABILITY}|propensity(_?score)?|pscore"
    ),
    "target_prob": rf"(target|eval|evaluation|pi_?e)_?{_ACTION_PREFIX}{_PROBABILITY}",
    "probability": rf"{_ACTION_PREFIX}{_PROBABILITY}|pi|chance",
    "start_probability": rf"(start|initial)(_{_PROBABILITY}|_distribution)?",
    "time_limit": r"max_episode_steps",
}
_MIN_TYPO_SIMILARITY = 0.85  # The `difflib` ratio at which a name may be a misspelled role.

TRANSITION_ABBREVIATIONS = frozendict(
    state="s", action="a", reward="r", next_state=r"(s|state)['\u2019]|s_?(next|prime)|next_?s"
)
ENV_ID_NAME = re.compile(
    rf"(env|environment|worker|process|thread|run|seed)({_ID})?"
    rf"|(actor|agent|instance|lane|sim|simulator|vec_?env|vector_env|sub_?env){_ID}"
)
"""Names of columns that may identify parallel environments."""
_TIME_NAME = re.compile(
    r"((event|log|unix|epoch|wall|clock|sim|elapsed|game)_?)?(date|time|date_?time|time_?stamp|ts)"
    r"(_(s|sec|seconds|ms|us|ns|utc))?|\w+_timestamp|\w+_at"
    rf"|(day|week|month|year|period|turn|round|tick|ply|seq|sequence|iteration)({_ID})?"
    rf"|(frame|move|stage|trial|visit|event|time){_ID}|((global|total|env|episode)_?)?(time_?)?steps?"
)
_DATE = re.compile(
    r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[ -][a-z]{3,9}[ ,-]+\d{2,4}|[a-z]{3,9}\.? \d\d?,? \d{4})([ T,].*)?",
    re.IGNORECASE,
)


class MissingColumnError(ValueError):
    """A table lacks a required column."""


def normalize_name(name: object) -> str:
    """Return the column `name` in snake case and American spelling, without NumPy's "# "."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name).strip().removeprefix("# "))
    return re.sub(r"[\s_-]+", "_", words.lower()).replace("behaviour", "behavior")


def is_date(cell: object) -> bool:
    """Return whether `cell` is a calendar date, with or without a time of day."""
    if isinstance(cell, str):
        return bool(_DATE.fullmatch(cell))
    return isinstance(cell, datetime.date)


def is_unnamed(name: object) -> bool:
    """Return whether `name` is the header of pandas' unnamed index, as written or as read back."""
    return bool(re.fullmatch(r"|unnamed:_\d+", normalize_name(name)))


def is_flag_name(name: object) -> bool:
    """Return whether `name` is a conventional name for one of `FLAG_ROLES`."""
    return any(re.fullmatch(_ALIAS_PATTERNS[role], normalize_name(name)) for role in FLAG_ROLES)


class ColumnSchema(NamedTuple):
    """The roles that a reader looks for among a table's columns.

    Attributes:
        user_names: the columns that the user assigned to roles. These override name matching.
        hint: how to resolve a missing or ambiguous column, for error messages.
        reads_all_columns: whether columns with no role are read too.
        omissible: required roles, of which a table may lack one.
        fallback_patterns: name patterns for roles that nothing else matches.
        guarded: roles that may be absent only if no unused column could hold them.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...]
    user_names: ColumnNames
    hint: str = "map other names with columns="
    reads_all_columns: bool = False
    omissible: tuple[str, ...] = ()
    fallback_patterns: Mapping[str, str] = frozendict()
    guarded: tuple[str, ...] = ()

    def _get_user_keys(self, role: str) -> list[str]:
        """Return the normalized names of the columns that the user assigned to `role`."""
        names = self.user_names[role]
        return [normalize_name(x) for x in (names if isinstance(names, list | tuple) else [names])]

    def _match_columns(self, role: str, keys: list[str]) -> list[list[int]]:
        """Return the matching indices in the normalized header `keys`, for each column of `role`.

        A state may span several columns, such as obs_0 and obs_1.
        """
        if role in self.user_names:
            requested = [] if self.user_names[role] is None else self._get_user_keys(role)
            return [[index for index, key in enumerate(keys) if key == name] for name in requested]
        # One column may be both the group and the env_id.
        other_roles = self.user_names.keys() - ({"env_id"} if role == "group" else set())
        reserved = {key for other in other_roles for key in self._get_user_keys(other)}

        def find_matches(pattern: str) -> list[int]:
            return [
                index
                for index, key in enumerate(keys)
                if key not in reserved and re.fullmatch(pattern, key)
            ]

        for pattern in role, _ALIAS_PATTERNS[role]:
            if matches := find_matches(pattern):
                return [matches]
            if role.endswith("state") and (components := find_matches(rf"({pattern})_?\d+")):
                components.sort(key=lambda index: (len(keys[index]), keys[index]))
                return [[index] for index in components]
        if role in self.fallback_patterns:
            matches = find_matches(self.fallback_patterns[role])
        return [matches] if matches else []

    def count_required_roles(self, header: Sequence[object]) -> int:
        """Return the number of required roles that `header` has columns for."""
        keys = [normalize_name(name) for name in header]
        matches_by_role = (self._match_columns(role, keys) for role in self.required)
        return sum(bool(matches) and all(matches) for matches in matches_by_role)

    def _is_required(self, role: str, assigned: Mapping[str, list[int]]) -> bool:
        """Return whether `role` must have a column, given the roles `assigned` before it."""
        names = self.user_names
        if role in names and (names[role] is not None or role in self.omissible):
            return names[role] is not None
        earlier = self.omissible[: self.omissible.index(role)] if role in self.omissible else None
        return role in self.required and (earlier is None or not assigned.keys() >= set(earlier))

    def is_inferred(self, role: str, name: object) -> bool:
        """Return whether the column `name` has `role` only because it matches an alias."""
        return role not in self.user_names and normalize_name(name) != role

    def assign_roles(self, header: Sequence[object]) -> dict[str, list[int]]:
        """Return the indices in `header` of each role's columns."""
        keys = [normalize_name(name) for name in header]
        roles: dict[str, list[int]] = {}
        for role in self.required + self.optional:
            matches = self._match_columns(role, keys)
            if duplicates := next((indices for indices in matches if len(indices) > 1), None):
                raise ValueError(
                    f"the {role} could be in any of the columns "
                    f"{[header[index] for index in duplicates]}; rename one, or {self.hint}"
                )
            if matches and all(matches):
                roles[role] = [indices[0] for indices in matches]
            elif self._is_required(role, roles):
                raise MissingColumnError(
                    f"there is no column {self.user_names.get(role) or role!r} "
                    f"among {list(header)!r:.200}; {self.hint}"
                )
            if len(roles.get(role, ())) > 1 and role not in LABEL_ROLES:
                raise ValueError(f"the {role} must be in one column")
        return roles

    def select_columns(
        self, header: Sequence[object], first_row: Sequence[object] = ()
    ) -> list[int]:
        """Return the indices of the columns to read. `first_row` shows which ones hold dates.

        A log's columns that look like times or environment ids are read, to check its episodes.
        """
        if self.reads_all_columns:
            return list(range(len(header)))
        roles = self.assign_roles(header)
        selected = {index for indices in roles.values() for index in indices}
        checks_time = "step" in self.optional and "step" not in {*roles, *self.user_names}
        checks_env_id = "env_id" in self.optional and "env_id" not in self.user_names
        for index, name in enumerate(header):
            key = normalize_name(name)
            is_time = _TIME_NAME.fullmatch(key) or any(map(is_date, first_row[index:][:1]))
            is_checked = (checks_time and is_time) or (checks_env_id and ENV_ID_NAME.fullmatch(key))
            if is_checked and list(header).count(name) == 1:
                selected.add(index)
        return sorted(selected)

    def find_numeric_columns(self, header: Sequence[object]) -> list[int]:
        """Return the indices in `header` of the columns that can hold only numbers."""
        roles = self.assign_roles(header)
        return [roles[role][0] for role in roles if role == "reward" or "prob" in role]

    def check_unused_columns(self, header: Sequence[object]) -> None:
        """Raise or warn if an unused column of `header` may hold a role that has no column."""
        roles = self.assign_roles(header)
        selected = self.select_columns(header)
        assigned = {index for indices in roles.values() for index in indices}
        absent = [x for x in self.required + self.optional if x not in {*roles, *self.user_names}]
        named = {index: name for index, name in enumerate(header) if not is_unnamed(name)}
        unused = [name for index, name in named.items() if index not in selected]
        unassigned = [name for index, name in named.items() if index not in assigned]
        for role in absent:
            if role in self.guarded and unused:
                raise ValueError(
                    f"there is no column {role!r}; if it is one of {unassigned!r:.100}, pass "
                    f"columns={{{role!r}: {unused[0]!r}}}; "
                    f"otherwise pass columns={{{role!r}: None}}"
                )
            if role in self.omissible and unassigned:
                warnings.warn(
                    f"there is no column {role!r}, so the log has one {role}; "
                    f"if it is one of {unassigned!r:.100}, {self.hint}",
                    stacklevel=2,
                )
        absent = [role for role in absent if role in self.optional]
        for name in unused:
            key = normalize_name(name)
            similar = difflib.get_close_matches(key, absent, 1, _MIN_TYPO_SIMILARITY)
            if re.search(r"prob(a|s|_|$)|logp", key):
                similar = similar or [x for x in absent if "prob" in x and x[0] == key[0]]
                similar = similar or ["behavior_prob"] * ("behavior_prob" in absent)
            if similar:
                message = f"the column {name!r} is not used; if it is the {similar[0]}, {self.hint}"
                warnings.warn(message, stacklevel=2)
