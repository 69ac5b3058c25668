"""Parses strategy charts from CSV files, Excel workbooks and DataFrames."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile, zip_longest
from os import PathLike
from pathlib import Path

import numpy as np
lazy import pandas as pd

from ..core import checks
from ..core.signatures import hide_annotations
from .chart import (
    CODES,
    COLUMNS,
    FIRST_PAIR_ROW,
    PAIR_TOTAL_ROWS,
    PLAY_BY_CODE,
    ROWS,
    Chart,
    format_cell,
    normalize_code,
    parse_card,
    parse_code,
    parse_rows,
)
from .rules import CARDS, LATER_PLAYS, STAND
lazy from ..io.files import Dialect, read_sheets

type TableSource = str | PathLike[str] | pd.DataFrame

_MAX_FILE_BYTES = 1 << 20
_KIND_PATTERN = re.compile(r"hard|soft|pair|split", re.IGNORECASE)
_NO_SPLIT = -2  # In a pair's row that says only whether to split.
_DEFAULT_CODES = {f"hard {total}": "H" for total in range(4, 9)}
_DEFAULT_CODES |= {f"hard {total}": "S" for total in range(17, 22)}
_DEFAULT_CODES |= {"soft 12": "H", "soft 20": "S", "soft 21": "S"}
_NEVER_SPLIT = "pair 5", "pair 10"


def read_rows(source: TableSource, encoding: str, description: str) -> list[list[str]]:
    """Return the text of `source` by row, with no empty column. A sheet's name is a row."""
    if isinstance(source, str | PathLike):
        if Path(source).expanduser().stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is too large for {description}")
        sheets = read_sheets(source, Dialect(encoding))
    else:
        frame = source.reset_index() if len(source.columns) in (10, 13) else source
        cells = frame.astype(object).fillna("").map(str).to_numpy().tolist()
        sheets = {"": [list(map(str, frame.columns)), *cells]}
    lines = []
    for name, sheet in sheets.items():
        columns = zip_longest(*([cell.strip() for cell in line] for line in sheet), fillvalue="")
        lines += [[name], *map(list, zip(*filter(any, columns), strict=True))]
    return [line for line in map(_strip_empty_cells, lines) if line]


def _strip_empty_cells(cells: list[str]) -> list[str]:
    filled = [index for index, cell in enumerate(cells) if cell]
    return cells[filled[0] : filled[-1] + 1] if filled else []


@contextmanager
def add_source_context(source: object, description: str) -> Iterator[None]:
    """Check that `source` is a path or a DataFrame, and name it in any ValueError."""
    is_frame = checks.is_pandas(source) and hasattr(source, "columns")
    if not is_frame and not isinstance(source, str | PathLike):
        raise TypeError(f"{description} comes from a path or a DataFrame, not {source!r:.80}")
    try:
        yield
    except ValueError as error:
        name = "this DataFrame" if is_frame else source
        raise ValueError(f"cannot read {name} as {description}: {error}") from error


def _can_parse(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def _is_play(text: str) -> bool:
    return normalize_code(text) in (*CODES, "D", "R") or text.lower() in ("n", "no", "y/n")


class _ChartParser:
    """Fills in a chart line by line. A header or a title applies to the rows below it."""

    def __init__(self) -> None:
        self.codes = np.full((len(ROWS), len(CARDS)), -1)
        self.columns: list[int] | None = None
        self.kind = "hard"
        self.lacks_header = False

    def _update_kind(self, cells: list[str]) -> None:
        kinds = {
            match.lower().replace("split", "pair")
            for match in _KIND_PATTERN.findall(" ".join(cells))
        }
        self.kind = kinds.pop() if len(kinds) == 1 else self.kind

    def _parse_header(self, cells: list[str]) -> None:
        cards = list(takewhile(lambda cell: _can_parse(parse_card, cell), reversed(cells)))[::-1]
        self._update_kind(cells[: -len(cards)])
        self.columns = [parse_card(card) - 1 for card in cards]
        for column, name in enumerate(np.roll(COLUMNS, 1)):
            count = self.columns.count(column)
            if count != 1 and not (name == "10" and count == 4):
                raise ValueError(f"it has {count or 'no'} columns for the dealer's {name}")

    def _parse_label(self, label: str) -> list[int]:
        """Return the rows of `label`. A bare number or card has the kind of the last title."""
        qualified = f"{self.kind} {label}"
        if (
            self.kind == "pair"
            and not _can_parse(parse_rows, qualified)
            and not re.search(r"\D", label)
        ):
            return parse_rows(label if label[: len(label) // 2] * 2 == label else qualified)
        return parse_rows(qualified if _can_parse(parse_rows, qualified) else label)

    def _parse_row(self, label: str, cells: list[str]) -> None:
        self.lacks_header |= self.columns is None
        columns = self.columns or [*range(1, len(CARDS)), 0]
        if len(cells) > len(columns):
            raise ValueError(f"the row {label!r} has more cells than the header")
        for row in self._parse_label(label):
            if (self.codes[row] != -1).any():
                raise ValueError(f"it has the row {ROWS[row]} twice")
            for column, cell in zip_longest(columns, cells):
                code = self._parse_entry(cell, row, column)
                if self.codes[row, column] not in (-1, code):
                    raise ValueError(f"{ROWS[row]} has different plays against 10, J, Q and K")
                self.codes[row, column] = code

    @staticmethod
    def _parse_entry(cell: str | None, row: int, column: int) -> int:
        if not cell:
            raise ValueError(f"it has no play for {format_cell(row, column)}")
        if row >= FIRST_PAIR_ROW and cell.lower() in ("n", "no"):
            return _NO_SPLIT
        return parse_code("Ph" if cell.lower() == "y/n" else cell, row, column)

    def parse_line(self, cells: list[str]) -> None:
        """Parse `cells` as a header, a row of plays, or a title. Any other line is a comment."""
        if len(cells) >= len(CARDS) and all(
            _can_parse(parse_card, x) for x in cells[-len(CARDS) + 1 :]
        ):
            self._parse_header(cells)
            return
        # A comma or a space inside a label, as in 8,8, splits it over two cells.
        label_size = 1 + (
            len(cells) > 1 and bool(re.fullmatch(r"\d+\+?|[ATJQK]", cells[1].upper()))
        )
        label = " ".join(cells[:label_size])
        play_count = sum(map(_is_play, cells[label_size:]))
        if play_count > len(CARDS) // 2 or (play_count and _can_parse(self._parse_label, label)):
            self._parse_row(label, cells[label_size:])
        elif not _is_play(re.split(r"\W", cells[0])[0]) or len(cells) == 1 == len(cells[0].split()):
            self._update_kind(cells)

    def make_chart(self) -> Chart:
        """Return the chart, with the default code in each omitted row that has one."""
        codes = self.codes
        for row, name in enumerate(ROWS):
            if codes[row, 0] == -1 and name in (*_DEFAULT_CODES, *_NEVER_SPLIT):
                codes[row] = (
                    CODES.index(_DEFAULT_CODES[name]) if name in _DEFAULT_CODES else _NO_SPLIT
                )
        if missing := [name for name, row in zip(ROWS, codes, strict=True) if row[0] == -1]:
            raise ValueError(f"it has no row for {', '.join(missing)}")
        pairs = codes[FIRST_PAIR_ROW:]
        pairs[:] = np.where(pairs == _NO_SPLIT, codes[PAIR_TOTAL_ROWS], pairs)
        if self.lacks_header:
            _check_column_order(codes)
        return Chart(codes)


def _check_column_order(codes: np.ndarray) -> None:
    """Raise unless `codes`, read with no header, is plausible with columns from 2 to the ace."""
    stands = (
        PLAY_BY_CODE[codes[ROWS.index("hard 14") : ROWS.index("hard 17")], LATER_PLAYS] == STAND
    )
    if stands[:, 1].sum() < 2 or stands[:, 6].sum() > 1:
        raise ValueError(
            "it has no header, and with columns from 2 to ace it would hit 14 to 16 against a 2, "
            "or stand on them against a 7; add a header row"
        )


@hide_annotations
def read_chart(source: str | PathLike[str] | pd.DataFrame, *, encoding: str = "utf-8-sig") -> Chart:
    """Read a strategy chart.

    Parameters
    ----------
    source : path or DataFrame
        A CSV file or an Excel workbook, with a column of hands and one for each up card. Hands are
        such as "hard 16", "5-8", "17 or more", "A,7" or "8,8". Hard totals, soft totals and
        pairs may be blocks or sheets of their own. Plays are `Chart`'s codes, or words.
    encoding : str
        The encoding of a CSV file.

    Returns
    -------
    Chart

    Examples
    --------
    >>> mc.Casino(decks=1).basic_strategy().to_csv("chart.csv")
    >>> mc.read_chart("chart.csv")["hard 11", "A"]
    'Dh'
    """
    with add_source_context(source, "a chart"):
        parser = _ChartParser()
        for line in read_rows(source, encoding, "a chart"):
            parser.parse_line(line)
        if (parser.codes == -1).all():
            raise ValueError("it has no row of plays")
        return parser.make_chart()
