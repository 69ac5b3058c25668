"""Parses a column of numbers, dates or times into sort keys."""

from contextlib import suppress

import numpy as np
import pandas as pd

from .columns import RoleTable

_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)(.*)"
_MIN_TWO_DIGIT_YEAR = 1969  # As in POSIX strptime.


def parse_sort_keys(table: RoleTable, column: pd.Series) -> list[np.ndarray]:
    """Return the numbers in `column`, or else its `parse_date_keys`."""
    if column.dtype.kind not in "mM":
        with suppress(ValueError):
            return [table.parse_number_column(column, str(column.name))]
    return parse_date_keys(table, column)


def parse_date_keys(table: RoleTable, column: pd.Series) -> list[np.ndarray]:
    """Return the rank of each time in `column`, with NaN for a cell that is not a time.

    There are two arrays if the dates are equally valid as day-first and as month-first.
    """
    if column.dtype.kind in "mM":
        codes = pd.factorize(column, sort=True)[0]
        return [np.where(codes < 0, np.nan, codes)]
    codes, values = table.factorize_cells(column)
    texts = pd.Series(values, dtype=object).astype(str)
    interpretations = [_parse_dates(texts, "ISO8601")]
    if interpretations[0].isna().any():
        stripped = texts.str.strip()
        interpretations = [_parse_non_iso_dates(stripped, day_first) for day_first in (True, False)]
    max_count = max(times.count() for times in interpretations)
    return [
        np.append(times.rank(method="dense"), np.nan)[codes]
        for times in interpretations
        if times.count() == max_count
    ]


def _parse_dates(texts: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)


def _parse_non_iso_dates(texts: pd.Series, day_first: bool) -> pd.Series:
    """Parse `texts` in any notation. pandas' own `dayfirst` would be applied cell by cell."""
    parts = texts.str.extract(_YEAR_LAST).dropna()
    day, month = (parts[0], parts[1]) if day_first else (parts[1], parts[0])
    year = parts[2].astype(int)
    year = year.where(year >= 100, (year - _MIN_TWO_DIGIT_YEAR) % 100 + _MIN_TWO_DIGIT_YEAR)
    year_first = year.astype(str) + "-" + month + "-" + day + parts[3]
    texts = texts.where(texts.str.contains(r"\d"))  # A month's name alone is not a date.
    texts[parts.index] = year_first.where(month.astype(int) <= 12)
    times = _parse_dates(texts, "ISO8601")
    return times if times.count() == texts.count() else _parse_dates(texts, "mixed")
