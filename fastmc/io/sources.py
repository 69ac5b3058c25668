"""Loads a DataFrame, a file or a list of files as one table, with one row for each step."""

import json
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.labels import format_label, parse_label, parse_literal
from .column_roles import FLAG_ROLES, LABEL_ROLES, ColumnSchema, is_unnamed
from .columns import LabelParser, RawTable, RoleTable
from .files import Dialect, get_format, read_sheets, read_tables

type TableSource = str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame


def open_table(
    source: TableSource, schema: ColumnSchema, dialect: Dialect
) -> tuple[RoleTable, np.ndarray]:
    """Return the table in `source`, and the index of the section that each row came from.

    A section is a file, or the rows under one of its headers. With one section the array is empty.
    """
    if dialect.decimal not in (".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {dialect.decimal!r}")
    parse_text: LabelParser
    if isinstance(source, pd.DataFrame):
        sections, parse_text = [("", _load_frame(source, schema))], parse_literal
    else:
        sections, parse_text = _load_files(source, schema, dialect), parse_label
    sections = [(prefix, _explode_lists(raw, schema)) for prefix, raw in sections]
    table = RoleTable(_concatenate_sections(sections, schema), schema, parse_text, dialect.decimal)
    row_counts = [len(raw.frame) for _, raw in sections] if len(sections) > 1 else 0
    section_indices = np.repeat(range(len(sections)), row_counts)
    return table, section_indices[table.retained_rows] if len(section_indices) else section_indices


def _load_frame(frame: pd.DataFrame, schema: ColumnSchema) -> RawTable:
    """Return the columns of `frame` that `schema` selects. A named index level is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    schema.check_unused_columns(list(frame.columns))
    first_row = frame.iloc[0].tolist() if len(frame) else ()
    frame = frame.iloc[:, schema.select_columns(list(frame.columns), first_row)]
    return RawTable(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), {})


def _load_files(
    source: object, schema: ColumnSchema, dialect: Dialect
) -> list[tuple[str, RawTable]]:
    """Return each section of the file or files `source`, after its prefix for error messages."""
    paths: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | PathLike) for path in paths):
        raise TypeError(
            f"source must be a path, a list of paths or a DataFrame, got {source!r:.80}"
        )
    sections = []
    for path in paths:
        prefix = f"{Path(path).name}, " * (len(paths) > 1)
        try:
            sections += [(prefix, raw) for raw in read_tables(path, schema, dialect)]
        except ValueError as error:
            message = f"{prefix * (Path(path).name not in str(error))}{error}"
            raise type(error)(message) from error.__cause__
    return sections


def _parse_list_cell(cell: object) -> list[object] | None:
    """Return the items of a sequence, a JSON array or a JSON column by row number, or else None."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError):
            items = json.loads(cell)
            items = items.values() if isinstance(items, dict) else items
            return [format_label(item) if isinstance(item, list) else item for item in items]
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def _explode_lists(raw: RawTable, schema: ColumnSchema) -> RawTable:
    """Return `raw` with one row for each step, if its reward cells hold lists.

    A scalar flag applies to the last step, and any other scalar to every step. A list of states may
    have one more item than the rewards, which adds a row for the final observation.
    """
    roles = schema.assign_roles(list(raw.frame.columns))
    if "reward" not in roles or not len(raw.frame):
        return raw
    first_row = raw._replace(frame=raw.frame.iloc[:1]).decode_frame()
    if _parse_list_cell(first_row.iloc[0, roles["reward"][0]]) is None:
        return raw
    frame, row_numbers = raw.decode_frame(), []
    rows: list[tuple[object, ...]] = []
    for row_number, *cells in frame.itertuples(name=None):
        lists = [_parse_list_cell(cell) for cell in cells]
        step_count = len(lists[roles["reward"][0]] or ())
        row_count = step_count + any(len(lists[x] or ()) == step_count + 1 for x in roles["state"])
        columns = []
        for index, (cell, items) in enumerate(zip(cells, lists, strict=True)):
            final_item = None
            if items is None:
                is_flag = any(index in roles.get(role, ()) for role in FLAG_ROLES)
                items = [None] * (step_count - 1) + [cell] if is_flag else [cell] * step_count
                final_item = cell if index in roles.get("episode", ()) else None
            if len(items) not in (step_count, row_count):
                raise ValueError(
                    f"row {row_number}: {frame.columns[index]!r} lists {len(items)} values "
                    f"for {step_count} rewards"
                )
            columns.append([*items, final_item][:row_count])
        rows += zip(*columns, strict=True)
        row_numbers += [row_number] * row_count
    frame = pd.DataFrame(rows, row_numbers, frame.columns, dtype=object)
    if "episode" not in roles and "episode" not in schema.user_names:
        frame["episode"] = row_numbers
    return RawTable(frame, {})


def _concatenate_sections(sections: list[tuple[str, RawTable]], schema: ColumnSchema) -> RawTable:
    """Concatenate `sections`, aligning columns by role. The index is (prefix, row number)."""
    if len(sections) == 1:
        return sections[0][1]
    frames = []
    names_by_role: dict[str, list[Hashable]] = {}
    for _, raw in sections:
        frame = raw.decode_frame()
        for role, indices in schema.assign_roles(list(frame.columns)).items():
            names = names_by_role.setdefault(role, list(frame.columns[indices]))
            if len(names) != len(indices):
                raise ValueError(
                    f"the {role} has {len(names)} columns in one table, "
                    f"and {len(indices)} in another"
                )
            frame = frame.rename(columns=dict(zip(frame.columns[indices], names, strict=True)))
        label_names = [x for role in LABEL_ROLES for x in names_by_role.get(role, ()) if x in frame]
        # Without the object dtype, concatenation could convert integer labels to floats.
        frames.append(frame.astype(dict.fromkeys(label_names, object)))
    for role, (name, *_) in names_by_role.items():
        if role in ("done", "terminated") and not all(name in frame for frame in frames):
            raise ValueError(f"only some of the tables have the column {name!r}")
    return RawTable(pd.concat(frames, keys=[prefix for prefix, _ in sections]), {})


def read_grid(source: str | PathLike[str] | pd.DataFrame, dialect: Dialect) -> list[list[str]]:
    """Return the rows of text of a table with no known column names, without titles or margins.

    A DataFrame's rows are those of its CSV file. JSON and Parquet hold records, and give no rows.
    """
    if isinstance(source, pd.DataFrame):
        return _format_frame(source)
    if get_format(source) not in ("CSV", "Excel"):
        return []
    sheets = {
        name: rows for name, rows in read_sheets(source, dialect).items() if any(map(any, rows))
    }
    if len(sheets) > 1:
        raise ValueError(f"{source} has the sheets {list(sheets)}; save the one to read as CSV")
    rows = [row for sheet in sheets.values() for row in sheet if any(row)]
    left = min((next(i for i, cell in enumerate(row) if cell) for row in rows), default=0)
    right = max(
        (len(row) - next(i for i, x in enumerate(row[::-1]) if x) for row in rows), default=0
    )
    rows = [row[left:right] for row in rows]
    return list(dropwhile(lambda row: not any(row[1:]), rows))


def _format_frame(frame: pd.DataFrame) -> list[list[str]]:
    """Return the header and the rows of `frame` as text, with its index in unnamed columns."""

    def format_cell(cell: object) -> str:
        return format_label(parse_literal(cell) if isinstance(cell, str) else cell)

    # `pd.read_csv` leaves a header's numbers as text, and an unnamed index as a column.
    header = [x if isinstance(x, str) and x not in frame.index else format_cell(x) for x in frame]
    if not (header and is_unnamed(header[0])):
        header = [""] * frame.index.nlevels + header
        frame = frame.reset_index(allow_duplicates=True)
    return [header, *frame.astype(object).map(format_cell).mask(frame.isna(), "").values.tolist()]
