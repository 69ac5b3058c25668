"""Indices: the counts at which a counter's plays change.

A cell may have two. One says when to surrender, and the other chooses among the other plays.
"""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from ..core import checks
from ..core.signatures import hide_annotations
from .chart import (
    CODES,
    FIRST_PAIR_ROW,
    FIRST_SPLIT_CODE,
    PAIR_TOTAL_ROWS,
    ROWS,
    Chart,
    format_cell,
    normalize_code,
    parse_cell,
    parse_code,
    resolve_codes,
)
from .chart_reader import add_source_context, read_rows
from .rules import Rules

MAX_COUNT = 1000

Index = tuple[int, str, str]
"""A count, the code at or above it, and the code below it."""
Cell = tuple[str, int]
"""A row's name, and the dealer's up card."""
type IndicesByCell = dict[Cell, Index | list[Index]]
"""A cell with two indices has a list, with that for surrender last."""


def check_count(name: str, value: object) -> int:
    """Return `value`, the argument `name`, as an integer within ±MAX_COUNT."""
    return checks.check_integer(name, value, -MAX_COUNT, MAX_COUNT)


class Entry(NamedTuple):
    """A line of a list of indices. With no play `below`, the chart decides that."""

    hand: str
    dealer: int | str
    at: int
    above: str
    below: str | None = None


class Indices(NamedTuple):
    """A list of indices, as `read_indices` gives it, for the `indices` of a `Counting`.

    Attributes
    ----------
    entries : tuple
        Each has a hand, the dealer's card, a count and its plays.
    insurance : int or None
        The count from which to insure.
    """

    entries: tuple[Entry, ...]
    insurance: int | None = None


def _make_entries(play: str, counts: dict[tuple[int | str, int], int]) -> tuple[Entry, ...]:
    return tuple(Entry(str(hand), card, count, play) for (hand, card), count in counts.items())


# Don Schlesinger's, from Blackjack Attack: for Hi-Lo, in a shoe whose dealer stands on soft 17.
NAMED_INDICES = {
    "illustrious-18": Indices(
        _make_entries("S", {(16, 10): 0, (15, 10): 4, (16, 9): 5, (13, 2): -1, (13, 3): -2})
        + _make_entries("S", {(12, 2): 3, (12, 3): 2, (12, 4): 0, (12, 5): -2, (12, 6): -1})
        + _make_entries("D", {(11, 1): 1, (10, 10): 4, (10, 1): 4, (9, 2): 1, (9, 7): 3})
        + _make_entries("P", {("pair 10", 5): 5, ("pair 10", 6): 4}),
        insurance=3,
    ),
    "fab-4": Indices(_make_entries("R", {(14, 10): 3, (15, 10): 0, (15, 9): 2, (15, 1): 1})),
}


def get_named_indices(names: str) -> Indices:
    """Return the union of the lists in `names`, which are joined by +."""
    lists = [
        NAMED_INDICES[checks.check_choice("indices", x.strip().lower(), NAMED_INDICES)]
        for x in names.split("+")
    ]
    insurance = next((x.insurance for x in lists if x.insurance is not None), None)
    return Indices(tuple(entry for each in lists for entry in each.entries), insurance)


def _get_fallback_code(code: str) -> str:
    """Return the play of `code` where its double or its surrender is not allowed."""
    return code[1].upper() if code[0] in "DR" else code


def _complete_entry(entry: Entry, chart: Chart) -> Index:
    """Return the index of `entry`. By default `chart`'s play holds below its count.

    Where that is the entry's play too, the chart's second choice holds.
    """
    row, column = parse_cell((entry.hand, entry.dealer))
    chart_code = CODES[chart.codes[row, column]]
    above = normalize_code(entry.above)
    below = entry.below
    if below is None:
        below = _get_fallback_code(chart_code) if chart_code[0] == "R" else chart_code
        if above in ("D", "R"):
            second = _get_fallback_code(below)[0].lower()
            above = (above + second).replace("Dp", "Dh")
        if below[0] == above[:1] == "P":
            below = CODES[chart.codes[PAIR_TOTAL_ROWS[row - FIRST_PAIR_ROW], column]]
        elif below[0] == above[:1]:
            below = {"S": "H", "H": "S"}.get(below) or _get_fallback_code(below)
    return entry.at, above if above in CODES else entry.above, below


def _is_surrender_index(index: Index) -> bool:
    return index[1][0] == "R" or index[2][0] == "R"


def parse_indices(indices: Any, chart: Chart) -> IndicesByCell:
    """Validate `indices`, which is `Indices`, a dict, a pandas Series or None, against `chart`."""
    if isinstance(indices, Indices):
        items: list[tuple[object, object]] = [
            ((x.hand, x.dealer), _complete_entry(x, chart)) for x in indices.entries
        ]
    elif indices is None or isinstance(indices, Mapping) or checks.is_pandas(indices):
        items = []
        for cell, value in ({} if indices is None else dict(indices)).items():
            is_list = isinstance(value, Sequence) and all(
                isinstance(x, tuple | list) for x in value
            )
            items += [(cell, index) for index in (value if is_list else [value])]
    else:
        raise TypeError(f"indices must be a name, a dict or read_indices(), not {indices!r:.80}")
    by_cell: dict[tuple[int, int], dict[bool, Index]] = {}
    for cell, index in items:
        row, column = parse_cell(cell)
        name = f"the index for {format_cell(row, column)}"
        if not isinstance(index, Sequence) or isinstance(index, str) or len(index) != 3:
            raise ValueError(f"{name} must be (count, play at or above, play below), not {index!r}")
        above, below = (CODES[parse_code(code, row, column)] for code in index[1:])
        index = check_count(name, index[0]), above, below
        if _is_surrender_index(index) in (kinds := by_cell.setdefault((row, column), {})):
            raise ValueError(
                f"{name} is given twice; a cell may have one for surrender, and one more"
            )
        kinds[_is_surrender_index(index)] = index
    return {
        (ROWS[row], column + 1): [kinds[False], kinds[True]]
        if len(kinds) > 1
        else next(iter(kinds.values()))
        for (row, column), kinds in sorted(by_cell.items())
    }


def as_index_list(value: Index | list[Index]) -> list[Index]:
    """Return `value`, a cell's entry in `IndicesByCell`, as a list."""
    return value if isinstance(value, list) else [value]


def inherit_pair_indices(indices: IndicesByCell, codes: np.ndarray) -> IndicesByCell:
    """Return `indices`, in which a pair that `codes` does not split defaults to its total's."""
    inherited: IndicesByCell = {}
    for pair, total in enumerate(PAIR_TOTAL_ROWS, FIRST_PAIR_ROW):
        for card in range(1, 11):
            if codes[pair, card - 1] < FIRST_SPLIT_CODE and (ROWS[total], card) in indices:
                inherited[ROWS[pair], card] = indices[ROWS[total], card]
    return inherited | indices


def _get_code_at(index: Index, count: int) -> str:
    return index[1] if count >= index[0] else index[2]


def _merge_indices(cell: Cell, surrender: Index, other: Index) -> Index:
    """Return the one index for `cell` that combines `surrender` and `other`, on a first play."""
    counts = sorted({min(surrender[0], other[0]) - 1, surrender[0], other[0]})
    codes = [_get_code_at(surrender, count) for count in counts]
    codes = [
        "Rh" if x[0] == "R" else _get_code_at(other, k) for x, k in zip(codes, counts, strict=True)
    ]
    changes = [count for count, a, b in zip(counts[1:], codes, codes[1:], strict=False) if a != b]
    if len(changes) > 1:
        raise ValueError(
            f"the indices for {format_cell(*parse_cell(cell))} change its first play at both "
            f"{changes[0]} and {changes[1]}, but only one is supported; use one count for both"
        )
    return (changes or counts)[0], codes[-1], codes[0]


class PlayTable(NamedTuple):
    """The code at or `above` each cell's index, and the one `below` it.

    Each is (2, rows, 10): for hands that may not surrender, and for those that may.
    """

    indices: np.ndarray
    above: np.ndarray
    below: np.ndarray


def make_play_table(chart: Chart, indices: IndicesByCell, rules: Rules) -> PlayTable:
    """Return the plays of `chart` and `indices` under `rules`."""
    codes = resolve_codes(rules, chart.codes)
    plays = np.stack([np.zeros(codes.shape, np.int64), codes, codes])[:, None].repeat(2, axis=1)
    for cell, value in inherit_pair_indices(indices, codes).items():
        row, column = parse_cell(cell)
        later = first = as_index_list(value)[0]
        if rules.surrender and isinstance(value, list):
            first = _merge_indices(cell, value[1], later)
        elif (
            rules.surrender
            and not _is_surrender_index(later)
            and CODES[codes[row, column]][0] == "R"
        ):
            first = 0, "Rh", "Rh"
        for layer, (count, *index_codes) in enumerate([later, first]):
            plays[:, layer, row, column] = (
                count,
                *resolve_codes(rules, np.array(list(map(CODES.index, index_codes)))),
            )
    return PlayTable(*plays)


_HEADING_PATTERNS = {
    "dealer": "dealer|up",
    "hand": "hand|player",
    "count": r"index|count|\btc\b",
    "below": "below|else",
    "above": "above|action|play|decision|deviation",
}


def _find_columns(header: list[str]) -> dict[str, int]:
    """Return the index in `header` of the first column of each role."""
    columns: dict[str, int] = {}
    for position, heading in enumerate(header):
        names = (
            name
            for name, pattern in _HEADING_PATTERNS.items()
            if re.search(pattern, heading.lower())
        )
        columns.setdefault(next(names, ""), position)
    return columns


def _parse_count(text: str) -> int:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(r"[-+]?\d+([.,]0*)?", text):
        raise ValueError(f"{text!r} is not an integer count")
    return check_count("an index", int(re.split("[.,]", text)[0]))


@hide_annotations
def read_indices(
    source: str | PathLike[str] | pd.DataFrame, *, encoding: str = "utf-8-sig"
) -> Indices:
    """Read a list of indices, for `Counting`.

    Parameters
    ----------
    source : path or DataFrame
        A table with the columns "hand", "dealer", "index" and "play", which holds from that count
        upward. Below it the chart's play holds, or its second choice if that is the same play,
        unless there is a column "below". The hand "insurance" gives that index.
    encoding : str
        The encoding of a CSV file.

    Returns
    -------
    Indices

    Examples
    --------
    >>> chart = mc.Casino().basic_strategy()
    >>> mc.Counting(chart, indices="illustrious-18").to_csv("indices.csv")
    >>> mc.Counting(chart, indices=mc.read_indices("indices.csv"))
    <Counting: hi-lo, bets 1, 17 indices, insurance from 3>
    """
    with add_source_context(source, "a list of indices"):
        lines = read_rows(source, encoding, "a list of indices")
        required = _HEADING_PATTERNS.keys() - {"below"}
        first = next(
            (k for k, line in enumerate(lines) if required <= _find_columns(line).keys()), None
        )
        if first is None:
            raise ValueError("it has no header with the columns hand, dealer, index and play")
        header, columns = lines[first], _find_columns(lines[first])
        entries, insurance = [], None
        for line in lines[first + 1 :]:
            if len(line) == 1 or line == header:
                continue
            cells = {
                name: [*line, *[""] * len(header)][position] for name, position in columns.items()
            }
            try:
                if len(line) > len(header):
                    raise ValueError(
                        "it has more cells than the header; put a hand such as 8,8 in quotes"
                    )
                count = _parse_count(cells["count"])
                if cells["hand"].lower().startswith("ins"):
                    insurance = count
                    continue
                row, column = parse_cell((cells["hand"], cells["dealer"]))
                for code in cells["above"], cells.get("below") or "H":
                    parse_code(code, row, column)
            except ValueError as error:
                raise ValueError(f"in the row {','.join(line)!r:.60}: {error}") from None
            entries.append(
                Entry(ROWS[row], column + 1, count, cells["above"], cells.get("below") or None)
            )
        return Indices(tuple(entries), insurance)
