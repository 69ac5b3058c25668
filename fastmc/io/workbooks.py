"""Reads the sheets of an Excel workbook as rows of text."""

from pathlib import Path
from typing import Protocol

from ..core import checks
from ..core.labels import format_label
from .column_roles import ColumnSchema
from .sections import Formula, find_header


class _WorkbookCell(Protocol):
    """The attributes of an openpyxl cell that are read."""

    value: object
    data_type: str


def read_workbook(path: Path) -> dict[str, list[list[str]]]:
    """Return each sheet's rows. A formula with no saved value is a `Formula`."""
    sheets = _load_cells(path, data_only=True)
    if any(None in row for rows in sheets.values() for row in rows):
        for name, formula_rows in _load_cells(path, data_only=False).items():
            for row, formula_row in zip(sheets[name], formula_rows, strict=True):
                for index, cell in enumerate(formula_row):
                    if row[index] is None and cell is not None:
                        row[index] = Formula(getattr(cell, "text", cell))
    return {name: [list(map(_format_cell, row)) for row in rows] for name, rows in sheets.items()}


def select_sheet(path: Path, schema: ColumnSchema) -> list[list[str]]:
    """Return the rows of the only sheet whose header matches `schema`."""
    sheets = read_workbook(path)
    role_counts = {name: find_header(rows, schema)[1] for name, rows in sheets.items()}
    max_count = max(role_counts.values())
    names = [name for name, count in role_counts.items() if count == max_count]
    if len(names) > 1 and max_count >= len(schema.required) - bool(schema.omissible):
        raise ValueError(
            f"{path} has a table on each of the sheets {names}; save the one to read as CSV"
        )
    return sheets[names[0]]


def _load_cells(path: Path, data_only: bool) -> dict[str, list[list[object]]]:
    """Return each sheet's saved values if `data_only`, and otherwise its formulas."""
    openpyxl = checks.import_optional("openpyxl", "logs")
    sheets = {}
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
                sheets[sheet.title] = [list(map(_get_saved_value, row)) for row in sheet.rows]
        except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and XML.
            raise ValueError(
                f"cannot read {path} as an Excel workbook: {type(error).__name__}: {error}"
            ) from error
    return sheets


def _get_saved_value(cell: _WorkbookCell) -> object:
    """Return the value of `cell`. Only its type distinguishes a saved "" from no saved value."""
    return "" if cell.value is None and cell.data_type == "str" else cell.value


def _format_cell(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return format_label(value) if isinstance(value, int | float) else str(value)
