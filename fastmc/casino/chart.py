"""Strategy charts: a code for each hand against each of the dealer's up cards."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from ..core.atomic_files import write_atomically
from .rules import (
    ACE,
    CARDS,
    DOUBLE,
    HIT,
    LATER_PLAYS,
    SPLIT,
    STAND,
    SURRENDER,
    TEN,
    Hand,
    Rules,
    make_hand,
)
lazy from .. import plots

COLUMNS = [*map(str, range(2, 11)), "A"]
"""The dealer's cards as a chart shows them. Arrays have the ace first instead."""
ROWS = [
    *(f"hard {total}" for total in range(4, 22)),
    *(f"soft {total}" for total in range(12, 22)),
    *(f"pair {card}" for card in COLUMNS),
]
FIRST_PAIR_ROW = ROWS.index("pair 2")

# Each code's plays in order of preference. If none is allowed, the player stands.
_PREFERENCES = {
    "S": (),
    "H": (HIT,),
    "Ds": (DOUBLE,),
    "Dh": (DOUBLE, HIT),
    "Rs": (SURRENDER,),
    "Rh": (SURRENDER, HIT),
    "P": (SPLIT,),
    "Rp": (SURRENDER, SPLIT),
    "Ph": (SPLIT,),
}
CODES = list(_PREFERENCES)
PLAY_BY_CODE = np.array(
    [
        [next((play for play in plays if allowed >> play & 1), STAND) for allowed in range(32)]
        for plays in _PREFERENCES.values()
    ]
)
"""The play (codes, 32) of each code, for each mask of allowed plays."""
FIRST_SPLIT_CODE = CODES.index("P")

_SYNONYMS = {
    "H": ("h", "hit"),
    "S": ("s", "st", "stand", "stay", "stick"),
    "D": ("d", "dd", "db", "dbl", "double"),
    "P": ("p", "sp", "split", "y", "yes"),
    "R": ("r", "u", "su", "sr", "sur", "surr", "surrender"),
}
_CODE_BY_WORD = {word: letter for letter, words in _SYNONYMS.items() for word in words}
_CODE_BY_WORD |= {code.lower(): code for code in CODES}
_CODE_BY_WORD |= {f"u{code[1]}": code for code in CODES if code.startswith("R")}
_IGNORED_WORDS = {"or", "else", "otherwise", "if", "not", "allowed", "possible", "down", "then"}
_CARD_PATTERN = r"(10|[1-9atjqk]|ace|ten)"


def get_row(hand: Hand, pair: int = 0) -> int:
    """Return the row index of `hand`. `pair` is its card, if it may be split."""
    if pair:
        return FIRST_PAIR_ROW + (pair - 2) % 10
    return ROWS.index(f"{'soft' if hand.soft else 'hard'} {hand.total}")


PAIR_TOTAL_ROWS = [get_row(make_hand(card, card)) for card in (*CARDS[1:], ACE)]
"""For each pair's row, the row of its total."""


def parse_card(card: object) -> int:
    """Return `card`, such as 7, "A" or "T", as 1 to 10. The ace may be written 1 or 11."""
    text = str(card).strip().lower().removesuffix(".0")
    if text != "11" and not re.fullmatch(_CARD_PATTERN, text):
        raise ValueError(f"{card!r} is not a card: write 2 to 10, and A or 1 for the ace")
    return ACE if text in ("a", "ace", "11") else int(text) if text.isdigit() else TEN


def _normalize_range(text: str) -> str:
    """Return the label `text` with a range in words, such as "17 or more", written with - or +."""
    lower = r"or (?:less|lower|below|under|fewer)|and (?:below|under)|-$"
    text = re.sub(rf"(\d+) ?(?:{lower})", r"<=\1", text)
    text = re.sub(r"(?:<=|\N{LESS-THAN OR EQUAL TO}) ?(\d+)", r"4-\1", text)
    text = re.sub(r"(?:>=|\N{GREATER-THAN OR EQUAL TO}) ?(\d+)", r"\1+", text)
    text = re.sub(r" ?(?:or (?:more|higher|above|over)|and (?:up|above|over))$", "+", text)
    return text.replace(" to ", "-")


def parse_rows(label: object) -> list[int]:
    """Return the row indices in `label`, such as "hard 16", "5-8", "17+", "A,7" or "8,8"."""
    text = re.sub(r"[\s_]+", " ", str(label).lower()).strip().replace("\N{EN DASH}", "-")
    text, rows = _normalize_range(text), []
    if soft_range := re.fullmatch(r"a[ ,]?([2-9]) ?- ?a[ ,]?([2-9]|10)", text):
        text = f"soft {int(soft_range[1]) + 11}-{int(soft_range[2]) + 11}"
    if totals := re.fullmatch(r"(hard|soft|h|s|) ?(2[01]|1\d|[4-9])(?:(\+)| ?- ?(\d+))?", text):
        kind = "soft" if totals[1].startswith("s") else "hard"
        low = int(totals[2])
        high = 21 if totals[3] else int(totals[4] or low)
        if not totals[4] or low < high <= 21:  # Otherwise it may be two cards, such as 8-8.
            rows = [f"{kind} {total}" for total in range(low, high + 1)]
    if pair := re.fullmatch(rf"p(?:air)? ?(?:of )?{_CARD_PATTERN}s?", text):
        return [get_row(Hand(), parse_card(pair[1]))]
    if not rows and (cards := re.fullmatch(rf"{_CARD_PATTERN} ?[-,/]? ?{_CARD_PATTERN}", text)):
        first, second = parse_card(cards[1]), parse_card(cards[2])
        if first == second or ACE in (first, second):
            return [get_row(make_hand(first, second), first * (first == second))]
    if not rows or not set(rows) <= set(ROWS):
        raise ValueError(
            f"{label!r} is not a row of a chart: "
            "those are hard 4 to hard 21, soft 12 to soft 21, and pair 2 to pair A"
        )
    return [ROWS.index(row) for row in rows]


def parse_cell(cell: object) -> tuple[int, int]:
    """Return the index into a chart's array of `cell`, such as ``("hard 16", 10)``."""
    if not isinstance(cell, tuple) or len(cell) != 2 or len(rows := parse_rows(cell[0])) != 1:
        raise ValueError(f"a cell is a row and the dealer's card, as ('hard 16', 10), not {cell!r}")
    return rows[0], parse_card(cell[1]) - 1


def format_cell(row: int, column: int) -> str:
    """Return the name of the cell at `row` and `column`, such as "hard 16 against 10"."""
    return f"{ROWS[row]} against {COLUMNS[column - 1]}"


def normalize_code(text: object) -> str:
    """Return the letters of the plays in `text`, such as "Dh" or "D". Other words get a "?"."""
    words = [x for x in re.findall(r"[^\s/,()-]+", str(text).lower()) if x not in _IGNORED_WORDS]
    return "".join(_CODE_BY_WORD.get(word, f"?{word}") for word in words).capitalize()


def _get_fallback_letter(row: int) -> str:
    """Return the conventional play in `row` where doubling or surrender is not allowed."""
    kind, size = ROWS[row].split()
    if kind == "pair":
        return "p" if size in ("8", "A") else "s" if size in ("9", "10") else "h"
    return "s" if int(size) >= (18 if kind == "soft" else 17) else "h"


def parse_code(code: object, row: int, column: int) -> int:
    """Return the index in CODES of `code`, which is written in the cell at `row` and `column`."""
    letters = normalize_code(code)
    if letters in ("D", "R"):
        letters = (letters + _get_fallback_letter(row)).replace("Dp", "Dh")
    if letters not in CODES:
        raise ValueError(
            f"{format_cell(row, column)} has {code!r}, which is not one of {', '.join(CODES)}"
        )
    if CODES.index(letters) >= FIRST_SPLIT_CODE and row < FIRST_PAIR_ROW:
        raise ValueError(f"{format_cell(row, column)} has {code!r}, but only a pair can be split")
    return CODES.index(letters)


def resolve_codes(rules: Rules, codes: np.ndarray) -> np.ndarray:
    """Return `codes` with "Ph" replaced by "P" or "H", as `rules` determine."""
    meaning = CODES.index("P" if rules.double_after_split else "H")
    return np.where(codes == CODES.index("Ph"), meaning, codes)


def compute_code_values(values: np.ndarray) -> np.ndarray:
    """Return each code's value (rows, 10, codes, ...), from `values` (rows, 10, 32, 5, ...).

    Those are the wins of each play, summed over a cell's visits with each mask of allowed plays.
    """
    # Some parts of a chart are never used, such as hard 4 where twos are always split, or the
    # "h" of "Dh" where no third card makes that total. Similar hands decide those.
    values, masks = values.copy(), np.arange(32)
    for allowed in masks:
        for pair, total in enumerate(PAIR_TOTAL_ROWS, FIRST_PAIR_ROW):
            weight = 1 if ROWS[total] in ("hard 4", "soft 12") else 1e-6  # Only a pair makes these.
            values[total, :, allowed & ~(1 << SPLIT)] += weight * values[pair, :, allowed]
    for allowed in masks[masks >> HIT & 1 == 1]:
        values[:, :, allowed & (LATER_PLAYS | 1 << SPLIT)] += 1e-6 * values[:, :, allowed]
    code_values = values[:, :, masks, PLAY_BY_CODE[:-1]].sum(axis=3)
    code_values[:FIRST_PAIR_ROW, :, FIRST_SPLIT_CODE:] = -np.inf
    return np.asarray(code_values)


def find_best_codes(values: np.ndarray) -> np.ndarray:
    """Return the best code for each cell, from the `values` that `compute_code_values` takes."""
    codes = compute_code_values(values).argmax(axis=2)
    is_unvisited = ~values[FIRST_PAIR_ROW:].any(axis=(2, 3))
    codes[FIRST_PAIR_ROW:] = np.where(is_unvisited, codes[PAIR_TOTAL_ROWS], codes[FIRST_PAIR_ROW:])
    return np.asarray(codes)


class Chart:
    """A strategy for casino blackjack. `Casino.basic_strategy` and `read_chart` make one.

    The codes are H (hit), S (stand) and P (split); Dh and Ds (double, or else hit or stand); Rh, Rs
    and Rp (surrender, or else hit, stand or split); and Ph (split if doubling after that is
    allowed, or else hit). A pair that may not be split plays by the row of its total.

    Examples
    --------
    >>> chart = mc.Casino().basic_strategy()
    >>> chart["hard 11", 6], chart["pair 8", "A"]
    ('Dh', 'P')
    >>> chart.replace({("hard 16", 10): "S"})["hard 16", 10]
    'S'
    """

    def __init__(self, codes: np.ndarray) -> None:
        self.codes = np.array(codes, np.uint8)
        self.codes.flags.writeable = False

    def __getitem__(self, cell: tuple[str, int | str]) -> str:
        return CODES[int(self.codes[parse_cell(cell)])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chart) and np.array_equal(self.codes, other.codes)

    def __hash__(self) -> int:
        return hash(self.codes.tobytes())

    def _to_rows(self) -> list[list[str]]:
        codes = np.roll(np.array(CODES)[self.codes], -1, axis=1).tolist()
        return [["hand", *COLUMNS], *([row, *line] for row, line in zip(ROWS, codes, strict=True))]

    def __repr__(self) -> str:
        return "\n".join(
            f"{row:9}{' '.join(f'{code:2}' for code in line)}".rstrip()
            for row, *line in self._to_rows()
        )

    def replace(self, cells: Mapping[tuple[str, int | str], str]) -> Chart:
        """Return a copy with the codes of `cells` replaced."""
        codes = self.codes.copy()
        for cell, code in cells.items():
            codes[parse_cell(cell)] = parse_code(code, *parse_cell(cell))
        return Chart(codes)

    def to_frame(self) -> pd.DataFrame:
        """Return the codes, indexed by hand, with a column for each of the dealer's up cards."""
        header, *lines = self._to_rows()
        return pd.DataFrame(lines, columns=header).set_index("hand")

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the chart to `path`, in a format that `read_chart` reads."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(
                "".join(",".join(line) + "\n" for line in self._to_rows()), "utf-8"
            )

    def plot(self, ax: Axes | None = None, *, table: Any = None) -> Axes:
        """Draw the chart on `ax`. Rings mark where it differs from the basic strategy of `table`.

        By default that is ``Casino()``.
        """
        return plots.strategy_card(self, table, ax)
