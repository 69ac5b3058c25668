"""Simulators that are equivalent to three MDPs, and whose observations are the state indices."""

from typing import Protocol

import numpy as np

from ..environments.builtin.racetrack import FINISH, MAX_SPEED, START, WALL, Racetrack
from ..environments.simulator.simulator import Simulator

type _Hand = tuple[int, int, bool]  # The player's total, the dealer's card, and whether it is soft.
type _Car = tuple[int, int, int, int]  # The row, the column, and the speeds up and to the right.


class _Generator(Protocol):
    """The methods of a simulator's `rng` that this module calls."""

    def integers(self, low: int, high: int = ...) -> int: ...

    def random(self) -> float: ...


def _draw_cards(min_total: int, total: int, soft: bool, rng: _Generator) -> tuple[int, bool]:
    """Draw until `total` reaches `min_total`. Return the total, and whether it is soft."""
    while total < min_total:
        card = min(rng.integers(1, 14), 10)
        total, soft = (total + 11, True) if card == 1 and total < 11 else (total + card, soft)
        if total > 21 and soft:
            total, soft = total - 10, False
    return total, soft


def make_blackjack() -> Simulator:
    """Return ``Blackjack()`` as a simulator that deals each card."""

    def reset(rng: _Generator) -> _Hand:
        total, soft = _draw_cards(12, 0, False, rng)
        return total, min(rng.integers(1, 14), 10), soft

    def step(state: _Hand, hits: int, rng: _Generator) -> tuple[_Hand, float, bool]:
        total, upcard, soft = state
        if hits:
            card = min(rng.integers(1, 14), 10)
            hardens = soft and total + card > 21
            total = total + card - 10 * hardens
            soft = soft and not hardens
            return (total, upcard, soft), -float(total > 21), total > 21
        dealer, _ = _draw_cards(17, 11 if upcard == 1 else upcard, upcard == 1, rng)
        return state, 1.0 if dealer > 21 else float(np.sign(total - dealer)), True

    return Simulator(reset, step, 2, lambda s: ((s[0] - 12) * 10 + s[1] - 1) * 2 + s[2], states=200)


def make_frozen_lake() -> Simulator:
    """Return Gymnasium's FrozenLake-v1. A move slips to each side with probability 1/3."""

    def step(cell: int, action: int, rng: _Generator) -> tuple[int, float, bool]:
        heading = (action + rng.integers(-1, 2)) & 3
        row = min(max((cell >> 2) + (heading == 1) - (heading == 3), 0), 3)
        column = min(max((cell & 3) + (heading == 2) - (heading == 0), 0), 3)
        cell = 4 * row + column
        return (
            cell,
            float(cell == 15),
            (cell == 5) | (cell == 7) | (cell == 11) | (cell == 12) | (cell == 15),
        )

    return Simulator(lambda rng: 0, step, actions=4, states=16)


def make_racetrack(track: Racetrack, noise: float = 0.1) -> Simulator:
    """Return `track` as a simulator, in which an action has no effect with probability `noise`.

    An action that `track` does not allow terminates the episode, with a reward of -1000.
    """
    marks = np.array([list(line) for line in track.grid])
    walls = marks == WALL
    finish = marks == FINISH
    start_cells = np.argwhere(marks == START)
    state_indices = np.zeros((*marks.shape, MAX_SPEED + 1, MAX_SPEED + 1), np.int64)
    state_indices[tuple(np.array(track.states).T)] = np.arange(len(track.states))

    def reset(rng: _Generator) -> _Car:
        index = rng.integers(len(start_cells))
        return start_cells[index, 0], start_cells[index, 1], 0, 0

    def step(state: _Car, action: tuple[int, int], rng: _Generator) -> tuple[_Car, float, bool]:
        row, column, up, right = state
        next_up, next_right = up + action[0], right + action[1]
        if min(next_up, next_right) < 0 or not 0 < max(next_up, next_right) <= MAX_SPEED:
            return state, -1000.0, True
        if rng.random() >= noise:
            up, right = next_up, next_right
        cell_count = max(up, right)
        for cell in range(1, cell_count + 1):
            y = row - (2 * up * cell + cell_count) // (2 * cell_count)
            x = column + (2 * right * cell + cell_count) // (2 * cell_count)
            if y < 0 or x >= walls.shape[1] or walls[y, x]:
                return reset(rng), -1.0, False
            if finish[y, x]:
                return state, -1.0, True
        return (row - up, column + right, up, right), -1.0, False

    return Simulator(
        reset, step, track.actions, lambda state: state_indices[state], states=len(track.states)
    )
