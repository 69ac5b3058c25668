"""The racetrack MDP: take a right turn in the fewest steps (Sutton and Barto, Exercise 5.12).

A state is (row, column, speed upward, speed to the right), with row 0 at the top of the map.
An action is the pair of changes to those speeds. Every step costs 1.
"""

import os
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from ...core import checks
from ...core.mdp import MDP

WALL, ROAD, START, FINISH = "#.SF"
MAX_SPEED = 4
TRACKS = ("bend", "chicane")

type _Grid = tuple[str, ...]  # The rows of the map.
type _State = tuple[int, int, int, int]
type _Outcome = tuple[float, _State | None, float, bool]

_ACCELERATIONS = list(product((-1, 0, 1), (-1, 0, 1)))
_CELL_CHARACTER = r"[^\s,;]"  # Whitespace, commas and semicolons all separate cells.


class Racetrack(MDP):
    """A racetrack as an MDP.

    Each speed stays from 0 to 4, and an action may not stop the car. A car that leaves the road
    goes back, at rest, to a random cell of the starting line.

    Parameters
    ----------
    track : str or path
        "bend", "chicane", a file, or a map of lines with ``#`` for wall, ``.`` for road, ``S`` for
        the starting line and ``F`` for the finish. It may have spaces or commas between cells, and
        a first line with its size.
    noise : float
        The probability that an action leaves the speeds unchanged.
    time_limit : int, optional
        The environment's conventional episode length limit.
    legend : dict, optional
        Maps the track's own symbols to those four.

    Examples
    --------
    >>> mc.Racetrack("chicane", noise=0.2).name
    "Racetrack('chicane', noise=0.2)"
    """

    def __init__(
        self,
        track: str | PathLike[str] = "bend",
        noise: float = 0.1,
        time_limit: int | None = 1000,
        legend: Mapping[Any, str] | None = None,
    ) -> None:
        if not isinstance(track, str | PathLike):
            raise TypeError(f"track must be a name, a path or the text of a map, got {track!r:.80}")
        noise = checks.check_unit_interval("noise", noise)
        arguments = [repr(track)] * (track in TRACKS) + [f"noise={noise!r}"] * (noise != 0.1)
        name = f"Racetrack({', '.join(arguments)})".removesuffix("()")
        self.grid = _parse_track(_read_track(track), legend or {})
        time_limit = checks.check_horizon(time_limit, "time_limit")
        self._copy_from(_build_mdp(self.grid, noise, time_limit), name)


def _read_track(track: str | PathLike[str]) -> str:
    """Return the text of the map that `track` names, or `track` itself if it is a map."""
    if track in TRACKS:
        track = Path(__file__).with_name("tracks") / f"{track}.txt"
    if isinstance(track, str) and not os.path.isfile(track):  # Path would raise on a long map.
        is_name = any(map(str.islower, track)) and not set(track) >= {START, FINISH}
        if is_name and "\n" not in track:
            raise ValueError(f"track must be one of {TRACKS}, a file or a map, got {track!r:.80}")
        return track
    try:
        return Path(track).read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"the track {track} is not UTF-8 text") from error


def _parse_track(text: str, legend: Mapping[Any, str]) -> _Grid:
    """Return the validated rows of the map `text`, with its symbols translated by `legend`."""
    symbols = {
        str(key): checks.check_choice("a value of legend", symbol, list("#.SF"))
        for key, symbol in legend.items()
    }
    lines = [line for line in text.splitlines() if line.strip()]
    size = None
    size_match = len(lines) > 1 and re.fullmatch(r"\s*(\d+)\s*[,x\s]\s*(\d+)\s*", lines[0])
    # Two numbers may instead be a row of a map that is two cells wide, whose symbols are digits.
    if size_match and (
        len(re.findall(_CELL_CHARACTER, lines[1])) != 2 or {*size_match.groups()} - symbols.keys()
    ):
        size = sorted(map(int, size_match.groups()))
        lines = lines[1:]
    rows = [re.findall(f"{_CELL_CHARACTER}+", line) for line in lines]
    if len(rows) == 1 and max(map(len, rows[0])) > 1 and not symbols:  # All rows are on one line.
        rows = [[row] for row in rows[0]]
    rows = [list(row[0]) if len(row) == 1 and row[0] not in symbols else row for row in rows]
    grid = tuple("".join(symbols.get(cell, cell) for cell in row) for row in rows)
    for row_number, line in enumerate(grid, 1):
        if unknown := set(line) - {WALL, ROAD, START, FINISH}:
            raise ValueError(
                f"row {row_number} of the track has {min(unknown)!r}; "
                "use only # . S F, or pass legend="
            )
        if len(line) != len(grid[0]):
            raise ValueError(
                f"row {row_number} of the track has {len(line)} cells, expected {len(grid[0])}"
            )
    if size and size != sorted([len(grid), len(grid[0])]):
        raise ValueError(
            f"the track has {len(grid)} rows of {len(grid[0])} cells, "
            f"but its first line declares the size {size}"
        )
    for symbol in START, FINISH:
        if symbol not in "".join(grid):
            raise ValueError(f"the track must be a map that contains {symbol!r}")
    return grid


def _trace_path(grid: _Grid, row: int, column: int, up: int, right: int) -> str:
    """Return the first WALL or FINISH on the line of the move (`up`, `right`), or else ROAD."""
    cell_count = max(up, right)
    for distance in range(1, cell_count + 1):
        # The nearest cell, with halves rounded in the direction of travel.
        y = row - (2 * up * distance + cell_count) // (2 * cell_count)
        x = column + (2 * right * distance + cell_count) // (2 * cell_count)
        symbol = grid[y][x] if y >= 0 and x < len(grid[0]) else WALL
        if symbol in (WALL, FINISH):
            return symbol
    return ROAD


@cache
def _list_allowed_actions(up: int, right: int) -> list[tuple[int, int]]:
    """Return the accelerations that keep the speeds `up` and `right` in range, and not both 0."""
    speeds = {action: (up + action[0], right + action[1]) for action in _ACCELERATIONS}
    return [action for action, new in speeds.items() if min(new) >= 0 and 0 < max(new) <= MAX_SPEED]


@lru_cache(8)
def _build_mdp(grid: _Grid, noise: float, time_limit: int | None) -> MDP:
    starts = [
        (y, x, 0, 0) for y, line in enumerate(grid) for x, cell in enumerate(line) if cell == START
    ]

    @cache
    def move_car(row: int, column: int, up: int, right: int, probability: float) -> list[_Outcome]:
        symbol = _trace_path(grid, row, column, up, right)
        if symbol == WALL:
            return [(probability / len(starts), start, -1.0, False) for start in starts]
        next_state = None if symbol == FINISH else (row - up, column + right, up, right)
        return [(probability, next_state, -1.0, next_state is None)]

    def list_outcomes(state: _State, action: tuple[int, int]) -> list[_Outcome]:
        row, column, up, right = state
        accelerated = move_car(row, column, up + action[0], right + action[1], 1 - noise)
        return accelerated + move_car(*state, noise)

    mdp = MDP.from_step(
        list_outcomes,
        start=dict.fromkeys(starts, 1 / len(starts)),
        actions=lambda state: _list_allowed_actions(*state[2:]),
        time_limit=time_limit,
    )
    if mdp.model.successors.min() >= 0:
        raise ValueError("the finish cannot be reached: the car moves only up and to the right")
    return mdp
