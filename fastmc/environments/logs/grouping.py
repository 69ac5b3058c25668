"""Groups the rows of a table into episodes, by their episode ids, steps and end flags.

Two episodes are never merged because the numbering of ids restarts, as in concatenated logs.

In this module, `section_indices` holds each row's section (see `open_table`), and `is_final` is a
mask of the rows that hold only an episode's final observation, or None if there are none.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...io.column_roles import FLAG_ROLES, normalize_name
from ...io.columns import RoleTable, RowIndex, as_list
from .ordering import check_single_stream, find_time_column, parse_date_steps

# If ids rise for this many episodes on average before one recurs, the rows are not interleaved.
_MIN_EPISODES_PER_NUMBERING = 3


class Grouping(NamedTuple):
    """The episodes of a table."""

    order: RowIndex  # Sorts the rows by episode and step.
    is_start: np.ndarray  # (rows,) in that order: whether the row begins an episode.
    ids: np.ndarray  # (episodes,)


def group_rows(
    table: RoleTable, section_indices: np.ndarray, is_final: np.ndarray | None, one_step: bool
) -> Grouping:
    """Return the episodes of `table`. With `one_step`, no ids and no flags, each row is one."""
    streams = None
    if "episode" in table.roles:
        _qualify_ids(table)
        _drop_inconsistent_flags(table, section_indices, is_final)
        grouping = _group_by_ids(table, section_indices, is_final)
    else:
        streams = section_indices if len(section_indices) else np.zeros(len(table), np.int64)
        if "env_id" in table.roles:
            env_codes, env_ids = table.parse_labels("env_id")
            streams = streams * len(env_ids) + env_codes
        grouping = _group_without_ids(table, streams, is_final, one_step)
    if "step" not in table.roles and table.get_unassigned_columns():
        episodes = np.empty(len(table), np.int64)
        episodes[grouping.order] = np.cumsum(grouping.is_start)
        streams = table.parse_labels("episode")[0] if streams is None else streams
        if (time_column := find_time_column(table, streams, episodes)) is not None:
            table.roles["step"] = [time_column]
            grouping = _group_by_ids(table, section_indices, is_final)
    if not ("step" in table.roles and "episode" in table.roles):  # Those would have shown a merge.
        check_single_stream(table, grouping.order, grouping.is_start)
    return grouping


def _parse_steps(table: RoleTable, streams: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """Return the keys that order the rows of each of `streams`, and whether they count steps."""
    if "step" not in table.roles:
        return None, False
    column = table.get_column("step")
    if column.dtype.kind in "mM":
        return parse_date_steps(table, streams), False
    try:
        return table.parse_numbers("step"), normalize_name(column.name) == "step"
    except ValueError as error:
        if (keys := parse_date_steps(table, streams)) is None:
            raise ValueError(f"{error}, nor a date such as 2024-01-31") from None
        return keys, False


def _find_end_rows(
    table: RoleTable, order: RowIndex, is_final: np.ndarray | None
) -> np.ndarray | None:
    """Return a mask of the rows, in `order`, at which a flag ends an episode, or None if no flags.

    A flag on the row before a final observation moves to the row of that observation.
    """
    flags = [table.parse_flags(role)[order] for role in FLAG_ROLES if role in table.roles]
    is_end = np.logical_or.reduce(flags) if flags else None
    if is_end is not None and is_final is not None:
        is_moved = is_end & np.append(is_final[order][1:], False)
        is_end = (is_end & ~is_moved) | np.roll(is_moved, 1)
    return is_end


def _check_steps(
    table: RoleTable, order: RowIndex, steps: np.ndarray, is_start: np.ndarray, is_counter: bool
) -> None:
    """Raise `ValueError` if `steps`, in `order`, repeat a value, or skip one when `is_counter`."""
    increments = np.diff(steps, prepend=0)
    first_step = 1 if steps.min() == 1 else 0
    if is_counter:
        is_invalid = np.where(is_start, steps != first_step, increments != 1)
    else:
        is_invalid = ~is_start & (increments == 0)
    if not is_invalid.any():
        return
    index = int(is_invalid.argmax())
    row, step = np.arange(len(steps))[order][index], steps[index]
    expected = first_step if is_start[index] else steps[index - 1] + 1
    episode = "an episode"
    if "episode" in table.roles:
        codes, labels = table.parse_labels("episode")
        episode = f"episode {as_list(labels)[codes[row]]!r}"
    if is_counter and (step < 0 or step % 1):
        raise table.make_error(
            row, f"the step is {step:g}; steps count from 0 or 1 in each episode"
        )
    if not is_counter or step < expected:
        name = table.get_column("step").name
        value = f"step {step:.0f}" if is_counter else f"this value of {name!r}"
        raise table.make_error(row, f"{episode} has {value} repeated")
    raise table.make_error(row, f"{episode} skips step {expected:.0f}, and has step {step:.0f}")


def _group_without_ids(
    table: RoleTable, streams: np.ndarray, is_final: np.ndarray | None, one_step: bool
) -> Grouping:
    """Split the rows of each of `streams` at flags, and where the step does not increase."""
    order: RowIndex = slice(None)
    if (np.diff(streams) < 0).any():
        order = np.argsort(streams, kind="stable")
    steps, is_counter = _parse_steps(table, streams)
    is_end = _find_end_rows(table, order, is_final)
    if is_end is None and not (one_step or is_counter):
        raise ValueError(
            "there is no column 'episode', nor 'done' flags; map another name with columns=, "
            "or if each row is an episode pass columns={'episode': None}"
        )
    is_start = np.diff(streams[order], prepend=-1) != 0
    is_start |= one_step if is_end is None else np.roll(is_end, 1)
    if is_final is not None:
        is_start |= np.roll(is_final[order], 1)
    if steps is not None and not is_start.all():
        steps = steps[order]
        is_reset = np.diff(steps, prepend=-np.inf) <= 0
        is_new_start = is_reset & ~is_start
        if is_end is None:
            _check_steps(table, order, steps, is_start | is_new_start, is_counter)
        elif is_new_start.any() and (is_disordered := is_reset & (steps != steps.min())).any():
            raise table.make_error(
                np.arange(len(table))[order][is_disordered.argmax()],
                f"the column {table.get_column('step').name!r} neither increases nor restarts; "
                "sort the rows, or add a column 'episode' or 'env_id'",
            )
        is_start |= is_new_start
    return Grouping(order, is_start, np.arange(np.count_nonzero(is_start)))


def _qualify_ids(table: RoleTable) -> None:
    """Prefix the episode ids with the env_id, if two environments use the same episode id."""
    if "env_id" not in table.roles:
        return
    id_codes, labels = table.parse_labels("episode")
    env_codes = table.parse_labels("env_id", optional=True)[0]
    env_by_id = np.full(len(labels), -1)
    np.maximum.at(env_by_id, id_codes, env_codes)
    if ((env_codes >= 0) & (env_codes != env_by_id[id_codes])).any():
        table.roles["episode"] = table.roles["env_id"] + table.roles["episode"]


def _drop_inconsistent_flags(
    table: RoleTable, section_indices: np.ndarray, is_final: np.ndarray | None
) -> None:
    """Unassign each flag whose role was inferred from an alias, if it would split an episode."""
    names = {role: table.get_column(role).name for role in FLAG_ROLES if role in table.roles}
    inferred = {x: table.roles.pop(x) for x in names if table.schema.is_inferred(x, names[x])}
    if not inferred:
        return
    try:
        order, is_start, _ = _group_by_ids(table, section_indices, is_final)
    except ValueError:  # The ids alone do not determine the episodes.
        table.roles |= inferred
        return
    is_last = np.roll(is_start, -1)
    if is_final is not None:
        is_last |= np.roll(is_final[order], -1)
    for role, indices in inferred.items():
        table.roles[role] = indices
        if (table.parse_flags(role)[order] & ~is_last).any():
            del table.roles[role]
            warnings.warn(
                f"the column {names[role]!r} is set within an episode, so it is not used; if it is "
                f"the {role} flag, {table.schema.hint}",
                stacklevel=2,
            )


def _group_by_ids(
    table: RoleTable, section_indices: np.ndarray, is_final: np.ndarray | None
) -> Grouping:
    """Group the rows by episode id, and split an id that several episodes use."""
    id_codes, labels = table.parse_labels("episode")
    steps, is_counter = _parse_steps(table, id_codes)
    labels = labels if isinstance(labels, np.ndarray) else np.fromiter(labels, object, len(labels))
    order: RowIndex = slice(None)
    if not (is_sorted := (id_codes[1:] >= id_codes[:-1]).all()):
        order = np.argsort(id_codes, kind="stable")
    is_start = np.ones(len(id_codes), bool)
    np.not_equal(id_codes[order][1:], id_codes[order][:-1], out=is_start[1:])
    if steps is not None:
        is_reset = np.append(False, steps[order][1:] <= steps[order][:-1]) & ~is_start
        if is_reset.any():
            if table.schema.is_inferred("step", name := table.get_column("step").name):
                warnings.warn(
                    f"the column {name!r} is taken as the step, which reorders the rows; "
                    "if it is not the step, pass columns={'step': None}",
                    stacklevel=2,
                )
            order, is_start = _resolve_step_order(
                table, np.arange(len(id_codes))[order], steps, is_start, is_reset, is_final
            )
        _check_steps(table, order, steps[order], is_start, is_counter)
    is_end = _find_end_rows(table, order, is_final)
    if is_end is not None:
        is_start[1:] |= is_end[:-1]
    if steps is None and not table.roles.keys() & {"done", "terminated"}:
        for numberings in section_indices, None if is_sorted else _find_numberings(table, id_codes):
            if numberings is not None and len(numberings):
                is_start |= np.diff(numberings[order], prepend=0) != 0
    episode_codes = id_codes[order][is_start]
    if len(episode_codes) == len(labels):
        return Grouping(order, is_start, labels)
    return _disambiguate_ids(np.arange(len(id_codes))[order], is_start, episode_codes, labels)


def _find_numberings(table: RoleTable, id_codes: np.ndarray) -> np.ndarray | None:
    """Return how often the numbering of `id_codes` has started by each row, or None if only once.

    Interleaved episodes also return to an earlier id, but they do so after a single row.
    """
    rows = np.arange(len(id_codes))
    if "env_id" in table.roles:
        rows = np.argsort(table.parse_labels("env_id", optional=True)[0], kind="stable")
        id_codes = id_codes[rows]
    run_starts = np.flatnonzero(np.diff(id_codes, prepend=-1))  # Of the runs of equal ids.
    ranks = pd.factorize(id_codes[run_starts])[0]
    run_lengths = np.diff(run_starts, append=len(id_codes))
    recurrences = np.flatnonzero(np.diff(ranks) < 0) + 1
    if not len(recurrences) or run_lengths[: recurrences[0]].max() == 1:
        return None
    is_consecutive = np.diff(ranks, prepend=-1) == 1
    if (is_consecutive | (ranks == 0)).all():
        return np.repeat(np.cumsum(ranks == 0), run_lengths)[np.argsort(rows)]
    if len(ranks) >= _MIN_EPISODES_PER_NUMBERING * (len(recurrences) + 1):
        first_row = run_starts[recurrences[0]]
        episode_id = as_list(table.parse_labels("episode")[1])[id_codes[first_row]]
        raise table.make_error(
            rows[first_row],
            f"episode id {episode_id!r:.40} reappears, and may begin a new episode or continue the "
            "earlier one; add a step or done column to disambiguate",
        )
    return None


def _resolve_step_order(
    table: RoleTable,
    order: np.ndarray,
    steps: np.ndarray,
    is_start: np.ndarray,
    is_reset: np.ndarray,
    is_final: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a new `order` and `is_start`, when `steps` fail to increase within an id.

    If an id's steps are distinct, its rows are shuffled. Otherwise it is reused at `is_reset`.
    """
    step_order = order[np.lexsort((steps[order], np.cumsum(is_start)))]
    if (is_start | (np.diff(steps[step_order], prepend=0) != 0)).all():
        return step_order, is_start
    # A row that directly follows one of the same id, with no end flag, may be a duplicate.
    is_end = _find_end_rows(table, order, is_final)
    is_separated = np.diff(order, prepend=0) > 1
    if (is_separated if is_end is None else is_separated | np.roll(is_end, 1))[is_reset].all():
        return order, is_start | is_reset
    return step_order, is_start


def _disambiguate_ids(
    rows: np.ndarray, is_start: np.ndarray, episode_codes: np.ndarray, labels: np.ndarray
) -> Grouping:
    """Sort the episodes by their first `rows`, and label the second use of the id 7 as "7 (2)".

    `episode_codes` holds each episode's index in `labels`, in ascending order.
    """
    occurrences = np.arange(len(episode_codes)) - np.searchsorted(episode_codes, episode_codes) + 1
    is_reused = occurrences > 1
    ids = labels[episode_codes].astype(object)
    ids[is_reused] = [
        f"{label} ({occurrence})"
        for label, occurrence in zip(ids[is_reused], occurrences[is_reused], strict=True)
    ]
    order = np.argsort(rows[is_start][np.cumsum(is_start) - 1], kind="stable")
    return Grouping(rows[order], is_start[order], ids[np.argsort(rows[is_start])])
