"""Plots of values and trajectories on a grid world's map."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from numpy.typing import ArrayLike

from ..api.simulate import simulate
from ..core.policy import Policy
from ..core.results.values import Optimum, ValueTable
from ..environments.builtin.racetrack import FINISH, ROAD, START, WALL, Racetrack
from .canvas import make_axes

_CELL_COLORS = {WALL: "0.55", ROAD: "white", START: "#fdae6b", FINISH: "#74c476"}
_MAX_LABELED_CELLS = 100
_MAX_PATH_STEPS = 200


def _reshape_to_grid(values: ValueTable | ArrayLike, shape: tuple[int, int] | None) -> np.ndarray:
    """Return the v of `values` as (rows, columns). See `grid_values`."""
    v = np.asarray(getattr(values, "v", values), float)
    env = getattr(values, "space", None)
    if isinstance(env, Racetrack):
        grid = np.full((len(env.grid), len(env.grid[0])), np.nan)
        rows, columns = np.array(env.states).T[:2]
        np.fmax.at(grid, (rows, columns), v)
        return grid
    side = round(v.size**0.5)
    rows, columns = (
        shape or getattr(env, "grid_shape", None) or ((4, 12) if v.size == 48 else (side, side))
    )
    if rows * columns != v.size:
        raise ValueError(f"{v.size:,} values do not fill {rows} rows of {columns}; pass shape=")
    return v.reshape(rows, columns)


def grid_values(
    values: ValueTable | ArrayLike, shape: tuple[int, int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot v on a grid of states in row-major order. On a racetrack, plot its maximum over speeds.

    `values` is a result or an array. The `shape` is by default the environment's, or else
    square or CliffWalking's. A small grid also shows the greedy actions, if there are any.
    """
    ax, grid = ax or make_axes(), _reshape_to_grid(values, shape)
    image = ax.imshow(grid, cmap="viridis")
    actions = {}  # By the index of each non-terminal state.
    has_actions = False
    if isinstance(values, Optimum) and len(values.v) == grid.size:
        has_actions, terminal = True, values.space.terminal
        greedy = enumerate(values.greedy_by_label.values())
        actions = {state: action for state, action in greedy if not terminal[state]}
    ax.figure.colorbar(image, ax=ax, label="Value", shrink=0.8)
    for (row, column), value in np.ndenumerate(grid) if grid.size <= _MAX_LABELED_CELLS else ():
        if not np.isnan(value):
            text = f"{value:.{2 if abs(value) < 100 else 0}f}"
            if (state := row * grid.shape[1] + column) in actions:
                text += f"\naction {actions[state]}"
            color = "black" if np.asarray(image.norm(value)) > 0.6 else "white"
            ax.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                size=min((50 if has_actions else 70) / grid.shape[1], 10),
                color=color,
            )
    ax.set(xticks=[], yticks=[], facecolor="0.85")
    return ax


def racetrack_paths(
    track: Racetrack, policy: Policy, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot one episode from each start state. A cross marks the last state before a crash."""
    ax, marks = ax or make_axes(), list(_CELL_COLORS)
    cells = [[marks.index(mark) for mark in line] for line in Racetrack.check(track).grid]
    ax.imshow(cells, cmap=ListedColormap(list(_CELL_COLORS.values())), vmin=0, vmax=len(marks) - 1)
    for index, start in enumerate(track.get_state_labels(track.start > 0)):
        log = simulate(
            track, policy, episodes=1, start=start, horizon=_MAX_PATH_STEPS, seed=seed + index
        )
        states, actions = np.divmod(log.pairs, len(track.actions))
        path = np.array([track.states[state] for state in states], float)
        if log.steps < _MAX_PATH_STEPS:  # The last move crosses the line, which is not a state.
            speed = path[-1, 2:] + track.actions[actions[-1]]
            path = np.vstack([path, [*(path[-1, :2] + speed * [-1, 1]), *speed]])
        crashes = np.flatnonzero(~path[1:, 2:].any(axis=1) & path[:-1, 2:].any(axis=1))
        ax.plot(path[crashes, 1], path[crashes, 0], "x", color=f"C{index}", markersize=9)
        path = np.insert(path, crashes + 1, np.nan, axis=0)
        ax.plot(path[:, 1], path[:, 0], ".-", color=f"C{index}", alpha=0.8)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, len(cells[0]) - 0.5), ylim=(len(cells) - 0.5, -0.5))
    return ax
