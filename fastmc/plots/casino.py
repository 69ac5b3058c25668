"""Plots of casino blackjack: strategy charts, and the edge by count."""

import numpy as np
from matplotlib.axes import Axes
lazy from matplotlib import colors, pyplot

from ..casino.casino import Casino
from ..casino.chart import (
    CODES,
    COLUMNS,
    FIRST_PAIR_ROW,
    PLAY_BY_CODE,
    ROWS,
    Chart,
    parse_cell,
    resolve_codes,
)
from ..casino.counting import Counting, as_counter
from ..casino.graph import INSURANCE_CELL, get_round_graph
from ..casino.indices import as_index_list, inherit_pair_indices
from ..casino.results import CasinoEstimate
from ..core.standard_errors import Z_95
from .canvas import make_axes

_PLAY_COLORS = {"S": "#f5d76e", "H": "#ffffff", "D": "#8fd19e", "P": "#8ec5f0", "R": "#f1948a"}
_MIN_FREQUENCY = 1e-3  # Rarer counts have error bars that would dominate the plot.


def _find_deviations(chart: Chart, casino: Casino) -> np.ndarray:
    """Return a mask (rows, 10) of where `chart` and basic strategy play differently in `casino`."""
    graph = get_round_graph(casino.rules)
    is_chart_cell = graph.cells < INSURANCE_CELL
    cells, allowed = graph.cells[is_chart_cell], graph.allowed[is_chart_cell]
    plays, basic_plays = (
        PLAY_BY_CODE[resolve_codes(casino.rules, codes).ravel()[cells], allowed]
        for codes in (chart.codes, casino.basic_strategy().codes)
    )
    return np.bincount(cells, plays != basic_plays, INSURANCE_CELL).reshape(len(ROWS), -1) > 0


def strategy_card(
    policy: Chart | Counting, table: Casino | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the chart of `policy`. Rings mark where it differs from the basic strategy of `table`.

    A cell with an index shows that count, and the play at or above it.
    """
    counter, table = as_counter(policy), table or Casino()
    ax = ax or pyplot.subplots(figsize=(5.5, 9.5), layout="constrained")[1]
    texts = np.array(CODES, object)[counter.chart.codes]
    cell_colors = [[colors.to_rgb(_PLAY_COLORS[code[0]]) for code in row] for row in texts]
    for cell, value in inherit_pair_indices(counter.indices, counter.chart.codes).items():
        texts[parse_cell(cell)] = "\n".join(
            f"{above} {index:+}" for index, above, _ in as_index_list(value)
        )
    ax.imshow(np.roll(cell_colors, -1, axis=1), aspect="auto")
    for (row, column), text in np.ndenumerate(np.roll(texts, -1, axis=1)):
        ax.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            size=8 - (len(text) > 2) - 2 * ("\n" in text),
        )
    rows, columns = np.nonzero(np.roll(_find_deviations(counter.chart, table), -1, axis=1))
    ax.scatter(columns, rows, s=230, facecolors="none", edgecolors="crimson", linewidths=1.5)
    for row in ROWS.index("soft 12"), FIRST_PAIR_ROW:
        ax.axhline(row - 0.5, color="black")
    ax.set_xticks(range(len(COLUMNS)), COLUMNS)
    ax.set_yticks(range(len(ROWS)), ROWS, size=8)
    ax.set_xticks(np.arange(len(COLUMNS)) - 0.5, minor=True)
    ax.set_yticks(np.arange(len(ROWS)) - 0.5, minor=True)
    ax.grid(which="minor", color="grey", linewidth=0.4)
    ax.tick_params(which="both", length=0, labeltop=True, labelbottom=False)
    insurance = "" if counter.insurance is None else f" (insurance from {counter.insurance:+})"
    ax.set_title(f"Dealer's card{insurance}", size=10)
    ax.set_xlabel(f"Rings differ from basic strategy for\n{table!r}", size=8, wrap=True)
    return ax


def edge_by_count(estimate: CasinoEstimate, ax: Axes | None = None) -> Axes:
    """Plot the value of a unit bet by count, with 95% intervals and the counts' frequencies."""
    ax, table = ax or make_axes(), estimate.by_count
    table = 100 * table[table.frequency >= _MIN_FREQUENCY]
    ax.errorbar(table.index, table.value, Z_95 * table.stderr, fmt="o-", markersize=3)
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.set(xlabel="Count before the deal", ylabel="Player's edge, %")
    ax.locator_params(axis="x", integer=True)
    frequency_ax = ax.twinx()
    frequency_ax.bar(table.index, table.frequency, color="grey", alpha=0.2)
    frequency_ax.set_ylabel("Rounds, % (bars)")
    return ax
