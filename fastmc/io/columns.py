"""Parses the columns of a table into labels, numbers and flags."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.indexing import factorize_keys
from ..core.labels import parse_label
from ..core.space import argsort_labels, normalize_label
from .column_roles import LABEL_ROLES, ColumnSchema

type Labels = list[Hashable] | np.ndarray
"""Distinct labels. Integers and plain text stay in an array, since there may be millions."""

type RowIndex = np.ndarray | slice
"""Row positions, or `slice(None)` for all rows in their order, which avoids a copy."""

type LabelParser = Callable[[str], Hashable]

MAX_PROBABILITY = 1 + 1e-6  # Allows for float32 rounding.

_FLAG_BY_TEXT = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True)
_FLAG_BY_TEXT |= dict.fromkeys(["0", "0.0", "false", "f", "no", "n", ""], False)
_MINUS_SIGNS = str.maketrans("\u2212\u2013", "--")
_SPREADSHEET_ERRORS = {"#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}


class RawTable(NamedTuple):
    """Unparsed rows from one source.

    Attributes:
        frame: the cells. Its index holds the row numbers, counted from 1 after the header.
        dictionaries: for each dictionary-encoded column, the text of each code. Code -1 is missing.
        canonical_columns: the encoded columns whose texts are sorted and need no label parsing.
    """

    frame: pd.DataFrame
    dictionaries: dict[Hashable, np.ndarray]
    canonical_columns: frozenset[Hashable] = frozenset()

    def decode_frame(self) -> pd.DataFrame:
        """Return `frame` with each code replaced by its text, or by None."""
        frame = self.frame.copy(deep=False)
        for name, texts in self.dictionaries.items():
            cells = np.append(texts, np.array(None))[frame[name].to_numpy()]
            frame[name] = pd.Series(cells, frame.index, dtype=object)
        return frame


class RoleTable:
    """The non-blank rows of `raw`, with columns assigned to the roles of `schema`.

    `parse_text` converts a text cell to a label, and `decimal` is the decimal mark of numbers.

    Attributes:
        roles: the column indices of each role. A reader may reassign them.
        retained_rows: the positions in `raw.frame` of the rows of `frame`.
    """

    def __init__(
        self, raw: RawTable, schema: ColumnSchema, parse_text: LabelParser, decimal: str = "."
    ) -> None:
        self.frame = frame = raw.frame
        self.roles = schema.assign_roles(list(frame.columns))
        self.schema = schema
        self._dictionaries = raw.dictionaries
        self._canonical_columns = raw.canonical_columns
        self._parse_text = parse_text
        self._decimal = decimal
        self._extra_columns = sorted(set(range(frame.shape[1])).difference(*self.roles.values()))
        self.retained_rows: RowIndex = slice(None)
        blank_rows = self._find_blank_rows()
        if blank_rows is not None and len(blank_rows):
            self.retained_rows = np.delete(np.arange(len(frame)), blank_rows)
            self.frame = frame.iloc[self.retained_rows]
        if not len(self.frame):
            raise ValueError("the table has no rows")

    def __len__(self) -> int:
        return len(self.frame)

    def _find_blank_rows(self) -> np.ndarray | None:
        """Return the positions of the rows in which every column that is used is blank."""
        frame, rows = self.frame, None
        ignored = [] if self.schema.reads_all_columns else self.get_unassigned_columns()
        # Object columns are the slowest to test, so they come last, when few rows remain.
        for index in np.argsort([dtype.kind == "O" for dtype in frame.dtypes]):
            if index not in ignored:
                column = frame.iloc[:, index] if rows is None else frame.iloc[rows, index]
                is_blank = self.find_blank_cells(column)
                rows = np.flatnonzero(is_blank) if rows is None else rows[is_blank]
        return rows

    def get_column(self, role: str) -> pd.Series:
        """Return the first column of `role`."""
        return self.frame.iloc[:, self.roles[role][0]]

    def get_unassigned_columns(self) -> list[int]:
        """Return the indices of the columns that have no role, and had none initially."""
        assigned = {index for indices in self.roles.values() for index in indices}
        return [index for index in self._extra_columns if index not in assigned]

    def get_cell(self, column: pd.Series, row: int | np.integer) -> object:
        """Return the cell of `column` at position `row`, decoded if the column holds codes."""
        cell = column.iloc[int(row)]
        if column.name in self._dictionaries:
            return self._dictionaries[column.name][cell] if cell >= 0 else None
        return normalize_label(cell)

    def find_blank_cells(self, column: pd.Series) -> np.ndarray:
        """Return a mask of the cells of `column` that are missing or hold only whitespace."""
        if column.name in self._dictionaries:
            return np.asarray(column.to_numpy() < 0)
        is_blank = column.isna()
        if column.dtype.kind == "O":
            is_blank |= column.astype(str).str.strip() == ""
        return is_blank.to_numpy()

    def format_row_location(self, row: int | np.integer) -> str:
        """Return "row 3" for the position `row`, after the file name if there are several files."""
        label = self.frame.index[int(row)]
        return f"{label[0]}row {label[1]}" if isinstance(label, tuple) else f"row {label}"

    def make_error(self, row: int | np.integer, message: str) -> ValueError:
        """Return an error with `message`, prefixed by the location of the position `row`."""
        return ValueError(f"{self.format_row_location(row)}: {message}")

    def require_values(
        self, role: str, is_missing: np.ndarray, is_exempt: np.ndarray | None = None
    ) -> None:
        """Raise `ValueError` for the first row whose `role` `is_missing`, unless it `is_exempt`."""
        if (is_missing := is_missing if is_exempt is None else is_missing & ~is_exempt).any():
            hint = ""
            if self._parse_text is parse_label and role in LABEL_ROLES:
                hint = "; if a marker such as NA or None is a label, write it as 'NA'"
                hint += ", or pass missing_values=()" * ("episode" in self.schema.optional)
            raise self.make_error(is_missing.argmax(), f"the {role} is missing{hint}")

    def factorize_cells(self, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
        """Return each row's index among the distinct cells of `column`, or -1, and those cells."""
        if column.name in self._dictionaries:
            return column.to_numpy(), self._dictionaries[column.name].tolist()
        try:
            codes, cells = pd.factorize(column)
        except TypeError:  # Lists and dicts are not hashable.
            codes, cells = pd.factorize(column.map(_make_hashable))
        return codes, cells.tolist()

    def parse_number_column(self, column: pd.Series, description: str) -> np.ndarray:
        """Return `column` as a new float64 array, with NaN for a missing cell.

        `description` names the values in errors. If it contains "prob", they may also be written as
        3/4 or 75%.
        """
        if column.dtype.kind in "biuf" and column.name not in self._dictionaries:
            return column.to_numpy(np.float64, copy=True, na_value=np.nan)
        codes, cells = self.factorize_cells(column)
        decimal, is_probability = self._decimal, "prob" in description
        with suppress(ValueError, TypeError):  # Plain decimal text needs no loop over the cells.
            if decimal == "." and "_" not in "".join(cells):
                return np.array([*map(float, cells), np.nan])[codes]
        numbers = []
        for code, cell in enumerate(cells):
            is_text = isinstance(cell, str)
            text = str(self._parse_text(cell) if is_text and "(" in cell else cell).strip()
            text = {"": "nan", "true": "1", "false": "0"}.get(text.lower(), text)
            text = text.translate(_MINUS_SIGNS)
            if is_probability and (fraction := re.fullmatch(r"(\d+)/([1-9]\d*)", text)):
                numbers.append(int(fraction[1]) / int(fraction[2]))
                continue
            scale = 100 if is_probability and text.endswith("%") else 1
            text = text[:-1] if scale > 1 else text
            try:
                # `float` would accept 1_000, and a point where the decimal mark is a comma.
                if "_" in text or ("." in text and decimal != "." and is_text):
                    raise ValueError(text)
                numbers.append(float(text.replace(decimal, ".")) / scale)
            except ValueError:
                has_comma = re.fullmatch(r"[-+\d.]*,\d+(e.*)?", text) and decimal == "."
                hint = "; for a decimal comma, pass decimal=','" if has_comma else ""
                message = f"the {description} {text!r:.40} is not a number{hint}"
                raise self.make_error(np.argmax(codes == code), message) from None
        return np.array([*numbers, np.nan])[codes]

    def parse_numbers(self, role: str, is_exempt: np.ndarray | None = None) -> np.ndarray:
        """Return the column of `role` as float64. A cell may be missing only where `is_exempt`."""
        numbers = self.parse_number_column(self.get_column(role), role)
        if np.isnan(numbers.sum()):
            self.require_values(role, np.isnan(numbers), is_exempt)
        return numbers

    def parse_probabilities(self, role: str, is_exempt: np.ndarray | None = None) -> np.ndarray:
        """Return `parse_numbers`, checked to be in [0, 1], or in (0, 1] for the behavior_prob."""
        values = self.parse_numbers(role, is_exempt)
        is_too_low = values <= 0 if role == "behavior_prob" else values < 0
        is_invalid = is_too_low | (values > MAX_PROBABILITY)
        if (is_invalid := is_invalid if is_exempt is None else is_invalid & ~is_exempt).any():
            row = is_invalid.argmax()
            cause = "above 1" if values[row] > 0 else "zero, yet the action was taken"
            cause = "negative; is it a log-probability?" if values[row] < 0 else cause
            raise self.make_error(row, f"the {role} is {values[row]:g}, which is {cause}")
        return values

    def parse_flags(self, role: str) -> np.ndarray:
        """Return the column of `role` as bool. An empty cell is false."""
        if (column := self.get_column(role)).dtype == bool:
            return column.to_numpy()
        codes, cells = self.factorize_cells(column)
        flags = [_FLAG_BY_TEXT.get(str(cell).strip().lower()) for cell in cells]
        if None in flags:
            code = flags.index(None)
            message = f"the {role} flag {cells[code]!r:.40} is not true, false, 1 or 0"
            raise self.make_error(np.argmax(codes == code), message)
        return np.array([*flags, False])[codes]

    def parse_labels(self, role: str, optional: bool = False) -> tuple[np.ndarray, Labels]:
        """Return each row's index among the sorted labels of `role`, and those labels.

        A role with several columns has tuples as labels. If `optional`, a missing label gives -1.
        """
        factorized = [self.factorize_labels(self.frame.iloc[:, x]) for x in self.roles[role]]
        is_missing = np.logical_or.reduce([codes < 0 for codes, _ in factorized])
        if not optional:
            self.require_values(role, is_missing)
        (codes, labels), *other_columns = factorized
        if not other_columns:
            return codes, labels
        codes = codes[~is_missing]
        tuples: list[tuple[Hashable, ...]] = [(label,) for label in as_list(labels)]
        for column_codes, column_labels in other_columns if len(codes) else ():
            label_count, suffixes = len(column_labels), as_list(column_labels)
            codes, keys = _factorize_integers(
                codes * np.int64(label_count) + column_codes[~is_missing]
            )
            prefix_codes, suffix_codes = np.divmod(keys, label_count)
            tuples = [
                (*tuples[prefix], suffixes[suffix])
                for prefix, suffix in zip(prefix_codes.tolist(), suffix_codes.tolist(), strict=True)
            ]
        row_codes = np.full(len(self), -1)
        row_codes[~is_missing] = codes
        return row_codes, list(tuples)

    def factorize_labels(self, column: pd.Series) -> tuple[np.ndarray, Labels]:
        """Return each cell's index among the sorted labels of `column`, or -1, and those labels."""
        if column.name in self._canonical_columns:
            return column.to_numpy(), self._dictionaries[column.name]
        is_numpy = isinstance(column.dtype, np.dtype) and column.name not in self._dictionaries
        if is_numpy and column.dtype.kind in "if":
            with np.errstate(invalid="ignore"):
                integers = column.to_numpy().astype(np.int64, copy=False)
            if column.dtype.kind == "i" or np.array_equal(integers, column.to_numpy()):
                return _factorize_integers(integers)
        codes, cells = self.factorize_cells(column)
        for code, cell in enumerate(cells):
            if isinstance(cell, str) and cell in _SPREADSHEET_ERRORS:
                message = f"{column.name!r} holds the spreadsheet error {cell}"
                raise self.make_error(np.argmax(codes == code), message)
        # Distinct cells, such as "1" and "1.0", may parse to one label.
        parsed = (_parse_cell(cell, self._parse_text) for cell in cells)
        label_codes, distinct = pd.factorize(np.fromiter(parsed, object, len(cells)))
        labels = distinct.tolist()
        order = argsort_labels(labels)
        ranks = np.full(len(labels) + 1, -1)
        ranks[order] = np.arange(len(labels))
        return ranks[np.append(label_codes, -1)][codes], [labels[index] for index in order]

    def check_spellings(self, role: str, codes: np.ndarray, labels: list[Hashable]) -> None:
        """Warn of two `labels` that differ only in case or in a trailing period.

        Raise `ValueError` if one of them occurs once in `codes`, since that is likely a typo.
        """
        code_by_key: dict[str, int] = {}
        for code, label in enumerate(labels):
            if not isinstance(label, str) or len(label) == 1:  # Case often distinguishes letters.
                continue
            key = unicodedata.normalize("NFKC", label).casefold().rstrip(". ")
            if key and (other := code_by_key.setdefault(key, code)) != code:
                rows = min(np.flatnonzero(codes == code), np.flatnonzero(codes == other), key=len)
                message = f"the {role} is spelled both {labels[other]!r:.40} and {label!r:.40}"
                if len(rows) == 1:
                    raise self.make_error(rows[0], f"{message}; if they are distinct, rename one")
                warnings.warn(f"{message}, which are read as two labels", stacklevel=2)
                return


def as_list(labels: Labels) -> list[Hashable]:
    """Return `labels` as a list of Python objects."""
    return labels.tolist() if isinstance(labels, np.ndarray) else labels


def _make_hashable(cell: object) -> Hashable:
    if isinstance(cell, dict):
        items: list[Any] = [normalize_label(item) for item in cell.items()]
        return tuple(sorted(items))
    return normalize_label(cell)


def _parse_cell(cell: object, parse_text: LabelParser) -> Hashable:
    """Return the label in `cell`, or None if it is blank. An integral float becomes an int."""
    if isinstance(cell, str):
        if not cell.strip():
            return None
        cell = parse_text(cell)
    label = normalize_label(cell)
    return int(label) if type(label) is float and label.is_integer() else label


def _factorize_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each of `values` among the sorted distinct values, and those values."""
    low, high = int(values.min()), int(values.max())
    if high - low >= 2**63:
        return pd.factorize(values, sort=True)
    codes, distinct = factorize_keys(values - low if low else values, high - low + 1)
    return codes, distinct + low
