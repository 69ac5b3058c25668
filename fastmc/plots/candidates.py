"""Plots a column of a `Choice` or a sweep against one or two axes of its grid."""

from collections.abc import Iterable
from numbers import Real

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
lazy import pandas as pd

from ..core.results.choice import Choice
from ..core.standard_errors import Z_95
from .canvas import escape_label, make_axes

_MAX_TICKS = 12


def _factorize_labels(labels: Iterable[object]) -> tuple[np.ndarray, list[str]]:
    """Return each label's index along an axis, and the tick text at each index."""
    texts = [escape_label(str(getattr(label, "__name__", label))[:24]) for label in labels]
    index_by_text = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    return np.array([index_by_text[text] for text in texts]), list(index_by_text)


def _set_ticks(axis: Axis, texts: list[str]) -> None:
    indices = range(0, len(texts), -(-len(texts) // _MAX_TICKS))
    axis.set_ticks(indices, [texts[index] for index in indices])


def _draw_means(
    ax: Axes, labels: list[object], values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Plot the mean of `values` for each of the `labels`. Return each row's coordinates."""
    indices, texts = _factorize_labels(labels)
    means = np.bincount(indices, values) / np.bincount(indices)
    if all(isinstance(label, Real) for label in labels):
        x = np.bincount(indices, np.array(labels, float)) / np.bincount(indices)
        ax.plot(np.sort(x), means[x.argsort()], ".-")
    else:
        x = np.arange(float(len(texts)))
        ax.plot(x, means, "o")
        _set_ticks(ax.xaxis, texts)
    ax.grid(alpha=0.25)
    return x[indices], means[indices]


def _draw_heatmap(
    ax: Axes, labels: pd.DataFrame, values: np.ndarray, column: str
) -> tuple[np.ndarray, np.ndarray]:
    """Plot the mean of `values` over the two columns of `labels`. Return each row's coordinates."""
    (x, x_texts), (y, y_texts) = (_factorize_labels(labels[name]) for name in labels)
    totals, counts = np.zeros((2, len(y_texts), len(x_texts)))
    np.add.at(totals, (y, x), values)
    np.add.at(counts, (y, x), 1)
    means = totals / np.where(counts, counts, np.nan)
    color_floor = np.nanquantile(means, 0.1)  # The worst values would use most of the color range.
    image = ax.imshow(means, origin="lower", aspect="auto", vmin=color_floor)
    ax.figure.colorbar(image, ax=ax, label=column, extend="min")
    _set_ticks(ax.xaxis, x_texts)
    _set_ticks(ax.yaxis, y_texts)
    return x, y


def candidates(
    result: Choice | pd.DataFrame, column: str = "value", ax: Axes | None = None
) -> Axes:
    """Plot `column` of a `Choice` or a sweep's table against one axis, or as a heat map over two.

    A sweep shows the mean of its runs. A choice with more axes shows the first two, with the others
    fixed at the chosen labels. It marks the chosen candidate, and those that may be as good.
    """
    choice = result if isinstance(result, Choice) else None
    table = full_table = result.to_frame() if isinstance(result, Choice) else result
    names = [
        name for name in table.attrs.get("grid", ()) if len(_factorize_labels(table[name])[1]) > 1
    ]
    if choice is not None:
        for name in names[2:]:
            indices = _factorize_labels(full_table[name])[0]
            table = table[(indices == indices[choice.chosen])[table.index]]
        names = names[:2] or list(choice.labels)[:1]
    if len(names) not in (1, 2) or column not in table:
        raise ValueError(f"result must have a column {column!r}, and vary over one or two axes")
    ax, values = ax or make_axes(), table[column].to_numpy(float)
    if len(names) == 1:
        x, y = _draw_means(ax, list(table[names[0]]), values)
    else:
        x, y = _draw_heatmap(ax, table[names], values, column)
    ax.set(xlabel=names[0], ylabel=[*names, column][1])
    if choice is not None:
        is_chosen = table.index == choice.chosen
        max_gap = choice.parameters["within"] + Z_95 * table.gap_stderr
        is_close = (table.gap <= max_gap).to_numpy() & ~is_chosen
        ax.plot(x[is_close], y[is_close], "o", color="black", fillstyle="none", label="contenders")
        ax.plot(x[is_chosen], y[is_chosen], "*", color="crimson", markersize=14, label="choice")
        ax.legend()
    return ax
