"""Finds the tables in rows of text, which may include titles and repeated headers."""

from collections.abc import Collection

import pandas as pd

from .column_roles import ColumnSchema
from .columns import RawTable

MAX_TITLE_ROWS = 30


class Formula(str):
    """A workbook's formula that was saved without its value."""


def find_header(rows: list[list[str]], schema: ColumnSchema) -> tuple[int, int]:
    """Return the index of the row that names the most required roles, and that role count."""
    # Unlike a title, a header has two names, or one beside an unnamed index.
    scores = [
        (schema.count_required_roles(row), sum(map(bool, row)) > (len(row) != 2))
        for row in rows[:MAX_TITLE_ROWS]
    ]
    return (scores.index(max(scores)), max(scores)[0]) if scores else (0, 0)


def split_sections(
    rows: list[list[str]], schema: ColumnSchema, missing_values: Collection[str]
) -> list[RawTable]:
    """Return one table for each header in `rows`, with `missing_values` replaced by None."""
    first = find_header(rows, schema)[0]
    header = rows[first] if rows else []
    roles, name_count = schema.assign_roles(header), sum(map(bool, header))
    if any(sum(bool(cell.strip()) for cell in row) >= name_count > 2 for row in rows[:first]):
        raise ValueError(f"it has a row of data above the header {header!r:.100}")
    key_name = header[roles[schema.required[-1]][0]]
    min_role_count = max(schema.count_required_roles(header), 2)
    starts = [first] + [
        index
        for index in range(first + 1, len(rows))
        if key_name in rows[index]
        and (rows[index] == header or schema.count_required_roles(rows[index]) >= min_role_count)
    ]
    tables = []
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        names = [name.removeprefix("\ufeff") for name in rows[start]]
        schema.check_unused_columns(names)
        cells = make_frame(names, rows[start + 1 : stop], start + 1 - first)
        indices = schema.select_columns(names, cells.iloc[0].tolist() if len(cells) else ())
        cells = cells.iloc[:, indices]
        check_formulas(cells)
        tables.append(RawTable(cells.mask(cells.isin(missing_values), None), {}))
    return tables


def make_frame(names: list[str], rows: list[list[str]], first_row_number: int = 1) -> pd.DataFrame:
    """Return `rows` under the column `names`. A short row is padded, and a long one is an error."""
    width = max(map(len, [names, *rows]))
    index = pd.RangeIndex(first_row_number, first_row_number + len(rows))
    padded = [row + [""] * (width - len(row)) for row in rows]
    cells = pd.DataFrame(padded, index, range(width), dtype=object)
    named_count = max(column for column, name in enumerate(names) if name.strip()) + 1
    if (has_surplus := (cells.iloc[:, named_count:] != "").any(axis=1)).any():
        raise ValueError(
            f"row {has_surplus.idxmax()} has more cells than the header has names; "
            "look for a decimal comma, or a label that needs quotes"
        )
    return cells.iloc[:, :named_count].set_axis(names[:named_count], axis=1)


def check_formulas(cells: pd.DataFrame) -> None:
    """Raise `ValueError` if `cells` holds a `Formula`."""
    values = cells.to_numpy().ravel().tolist()
    if Formula in (types := list(map(type, values))):
        index = types.index(Formula)
        raise ValueError(
            f"row {cells.index[index // cells.shape[1]]}: the formula {values[index]:.40} has no "
            "saved value; open the workbook in Excel and save it"
        )
