"""Plots of blackjack's values and policies, by the player's sum and the dealer's card.

`usable` selects the states with a usable ace, or those without one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from numpy.typing import ArrayLike

from ..api import exact
from ..core import checks
from ..core.policy import Policy, as_probabilities
from ..core.results.values import Optimum, ValueTable
from ..environments.builtin.blackjack import HIT, Blackjack, as_chart
from .canvas import make_axes, make_axes_row

_CARDS, _SUMS = np.arange(1, 11), np.arange(12, 22)
_EXTENT = (0.5, 10.5, 11.5, 21.5)
_CARD_NAMES = ["A", *map(str, _CARDS[1:])]


def _select_panel(by_state: object, usable: bool) -> np.ndarray:
    """Return the entries (sums, cards) of the array `by_state`."""
    return as_chart(checks.check_numeric_array("values", by_state))[:, :, int(usable)]


def _label_axes(ax: Axes, usable: bool) -> Axes:
    ax.set_xticks(_CARDS, _CARD_NAMES)
    ax.set(yticks=_SUMS, xlabel="Dealer shows", ylabel="Player's sum")
    ax.set_title("Usable ace" if usable else "No usable ace")
    return ax


def value_surface(
    values: ValueTable | ArrayLike, usable: bool = False, ax: Axes | None = None
) -> Axes:
    """Plot v as a surface. `values` is a result or an array, and `ax` must be 3-D."""
    ax = ax or make_axes(projection="3d")
    if ax.name != "3d":
        raise ValueError(f"a surface needs axes with projection='3d', got {ax.name!r}")
    ax_3d: Any = ax  # mpl_toolkits has no type annotations.
    heights = _select_panel(getattr(values, "v", values), usable)
    style = {"cmap": "RdBu", "vmin": -1, "vmax": 1, "edgecolor": "0.25", "linewidth": 0.4}
    ax_3d.plot_surface(*np.meshgrid(_CARDS, _SUMS), heights, **style)
    ax_3d.view_init(28, -58)
    ax_3d.set_box_aspect((1, 1, 0.5))
    _label_axes(ax, usable).set(zlim=(-1, 1), zticks=[-1, 0, 1], yticks=_SUMS[::3])
    ax.set_xticks(_CARDS[::3], _CARD_NAMES[::3])
    return ax


def value_heatmap(
    values: ValueTable | ArrayLike, usable: bool = False, ax: Axes | None = None
) -> Axes:
    """Plot v as a heat map. `values` is a result or an array. Unvisited states are gray."""
    ax = ax or make_axes()
    panel = _select_panel(getattr(values, "v", values), usable)
    image = ax.imshow(panel, cmap="RdBu", vmin=-1, vmax=1, origin="lower", extent=_EXTENT)
    ax.set_facecolor("0.6")
    ax.figure.colorbar(image, ax=ax, label="Value", shrink=0.8)
    return _label_axes(ax, usable)


def policy_chart(
    policy: Policy | Optimum,
    usable: bool = False,
    ax: Axes | None = None,
    game: Blackjack | None = None,
) -> Axes:
    """Plot where `policy`, or a result of `control`, hits. Rings mark suboptimal actions."""
    ax = ax or make_axes()
    game = Blackjack.check(game or getattr(policy, "space", None) or Blackjack())
    gamma = getattr(policy, "parameters", {}).get("gamma", 1.0)
    probabilities = as_probabilities(game, policy.policy if hasattr(policy, "policy") else policy)
    hits = _select_panel(probabilities.argmax(axis=1) == HIT, usable)
    is_suboptimal = hits != _select_panel(exact.control(game, gamma=gamma).greedy == HIT, usable)
    colors = ListedColormap(["#c6dbef", "#fdd0a2"])
    ax.imshow(hits, cmap=colors, vmin=0, vmax=1, origin="lower", extent=_EXTENT)
    for (row, column), is_hit in np.ndenumerate(hits):
        text = "H" if is_hit else "S"
        ax.text(
            int(_CARDS[column]), int(_SUMS[row]), text, ha="center", va="center_baseline", size=9
        )
    rows, columns = np.nonzero(is_suboptimal)
    ax.scatter(
        _CARDS[columns], _SUMS[rows], s=230, facecolor="none", edgecolor="crimson", linewidth=1.8
    )
    note = f"{len(rows)} ringed: not optimal" if len(rows) else "all optimal"
    _label_axes(ax, usable).set_title(f"{ax.get_title()} ({note})")
    return ax


def draw_blackjack_panels(
    result: ValueTable, ax: Axes | Sequence[Axes] | None = None
) -> Axes | Sequence[Axes]:
    """Plot the policy of `result`, or else its values, without and then with a usable ace."""
    axes = make_axes_row(2) if ax is None else ax
    panels = [axes] if isinstance(axes, Axes) else axes
    for panel, usable in zip(panels, (False, True), strict=False):
        if isinstance(result, Optimum):
            policy_chart(result, usable, panel)
        else:
            value_heatmap(result, usable, panel)
    return axes
