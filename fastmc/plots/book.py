"""The figures of Sutton and Barto's chapter 5, computed by sampling."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from ..api.control import control
from ..api.predict import predict
from ..api.replicate import replicate
from ..environments.builtin.blackjack import Blackjack
from ..environments.builtin.one_state_loop import OneStateLoop
from ..environments.builtin.racetrack import TRACKS, Racetrack
from .blackjack import policy_chart, value_surface
from .curves import error_curves, running_estimates
from .grids import racetrack_paths


def _make_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title)
    return figure


def draw_prediction(seed: int, threads: int | None) -> Figure:
    """Draw Figure 5.1."""
    figure = _make_figure("Blackjack values when sticking on 20 or 21", 9, 7)
    game = Blackjack()
    for column, episodes in enumerate((10_000, 500_000), 1):
        values = predict(game, game.stick_on(20), episodes=episodes, seed=seed, threads=threads)
        for row, usable in enumerate((True, False)):
            ax = value_surface(
                values, usable, figure.add_subplot(2, 2, 2 * row + column, projection="3d")
            )
            ax.set_title(f"{ax.get_title()}, {episodes:,} episodes")
    return figure


def draw_exploring_starts(seed: int, threads: int | None) -> Figure:
    """Draw Figure 5.2."""
    figure = _make_figure("What exploring starts learns in 100 million episodes", 9, 8)
    game = Blackjack()
    solution = control(game, episodes=1e8, initial=game.stick_on(20), seed=seed, threads=threads)
    for row, usable in enumerate((True, False)):
        policy_chart(solution, usable, figure.add_subplot(2, 2, 2 * row + 1))
        value_surface(solution, usable, figure.add_subplot(2, 2, 2 * row + 2, projection="3d"))
    return figure


def draw_importance_sampling(seed: int, threads: int | None) -> Figure:
    """Draw Figure 5.3."""
    figure = _make_figure("One blackjack state, estimated from a uniform behavior policy", 7, 4.5)
    game = Blackjack()
    runs = replicate(
        game,
        game.stick_on(20),
        runs=100,
        episodes=range(1, 10_001),
        start=(13, 2, True),
        behavior=game.uniform_policy(),
        estimator=["ordinary", "weighted"],
        seed=seed,
        threads=threads,
    )
    error_curves(runs, figure.add_subplot())
    return figure


def draw_infinite_variance(seed: int, threads: int | None) -> Figure:
    """Draw Figure 5.4."""
    figure = _make_figure("Ordinary importance sampling with infinite variance", 7, 4.5)
    loop = OneStateLoop()
    counts = np.unique(np.geomspace(1, 1e8, 1000).round())
    runs = replicate(
        loop,
        {0: "left"},
        runs=10,
        episodes=counts,
        behavior=loop.uniform_policy(),
        estimator="ordinary",
        seed=seed,
        threads=threads,
    )
    running_estimates(runs, ax=figure.add_subplot()).set_ylim(0, 3)
    return figure


def draw_racetrack(seed: int, threads: int | None) -> Figure:
    """Draw the trajectories of Exercise 5.12."""
    figure = _make_figure("Racetrack paths learned by exploring starts", 9, 5)
    for ax, name in zip(figure.subplots(1, 2, width_ratios=[3, 4]), TRACKS, strict=True):
        track = Racetrack(name)
        solution = control(
            track, method="exploring_starts", episodes=5e6, seed=seed, threads=threads
        )
        racetrack_paths(track, solution.greedy, ax).set_title(name)
    return figure


FIGURES: dict[str, Callable[[int, int | None], Figure]] = {
    "figure-5.1": draw_prediction,
    "figure-5.2": draw_exploring_starts,
    "figure-5.3": draw_importance_sampling,
    "figure-5.4": draw_infinite_variance,
    "racetrack": draw_racetrack,
}
"""The functions of `seed` and `threads` that draw the figures, by file name."""
