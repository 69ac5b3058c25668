"""Plots of errors, regrets and estimates, against episodes or against the exact solution."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, cast

import numpy as np
from matplotlib.axes import Axes
lazy import pandas as pd

from ..api import exact
from ..api.comparison import Comparison
from ..api.exact.curves import Run, Runs, as_runs, get_curve
from ..core.results.distribution import Distribution
from ..core.results.estimate import Estimate
from ..core.results.replication import Replication
from ..core.results.values import Solution, ValueTable
from ..core.standard_errors import Z_95
from ..kernels.stats.moments import compute_mean_and_stderr
from .canvas import escape_label, make_axes

_MAX_BARS, _MAX_COLORS, _MAX_TICKS = 60, 10, 25


def _style_axes(ax: Axes, **properties: object) -> Axes:
    """Set the `properties` of `ax`, and add a grid, and a legend if anything has a label."""
    ax.set(**properties)
    ax.grid(alpha=0.25)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def error_curves(replication: Replication, ax: Axes | None = None) -> Axes:
    """Plot the mean squared error by episode count n. Dashes show the exact variance over n."""
    if np.isnan(replication.exact):
        return running_estimates(replication, ax=ax)
    ax, counts = ax or make_axes(), replication.episodes
    variances = exact.diagnose(**replication.question).variance if replication.question else {}
    for name, mse in replication.mse.items():
        (line,) = ax.plot(counts, mse, marker="o" if len(counts) < 20 else None, label=name)
        if 0 < (variance := variances.get(name, 0)) < np.inf:
            label = f"{variance:.4g} / n, " + ("exact" if name == "ordinary" else "exact limit")
            color = line.get_color()
            ax.plot(counts, variance / counts, "--", color=color, linewidth=1, label=label)
    scale = "log" if any((mse > 0).any() for mse in replication.mse.values()) else "linear"
    ylabel = f"Mean squared error over {replication.runs:,} runs"
    return _style_axes(ax, xscale="log", yscale=scale, xlabel="Episodes", ylabel=ylabel)


def running_estimates(
    replication: Replication, estimator: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each run's estimate by episode count. The default `estimator` is the first."""
    ax, name = ax or make_axes(), estimator or next(iter(replication.estimates))
    ax.plot(replication.episodes, replication.estimates[name].T, linewidth=0.9)
    ax.axhline(replication.exact, color="black", linestyle="--", linewidth=1, label="exact")
    return _style_axes(ax, xscale="log", xlabel="Episodes", ylabel=f"Estimate ({name})")


def expected_errors(diagnosis: exact.Diagnosis, ax: Axes | None = None) -> Axes:
    """Plot the standard error that `diagnosis` predicts, by episode count."""
    ax, counts = ax or make_axes(), np.logspace(2, 9, 8)
    for name, variance in diagnosis.variance.items():
        stderr = (
            np.sqrt(variance / counts) if 0 < variance < np.inf else np.full(len(counts), np.nan)
        )
        ax.plot(counts, stderr, label=f"{name}, variance {variance:.4g}")
    return _style_axes(ax, xscale="log", yscale="log", xlabel="Episodes", ylabel="Standard error")


def _group_runs(results: Runs | Mapping[str, Runs], label: str | None) -> dict[Hashable, Runs]:
    """Return the runs of each curve to draw, by its legend label."""
    if isinstance(results, Mapping):
        return dict(results.items())
    if names := getattr(results, "attrs", {}).get("grid"):
        table = cast("pd.DataFrame", results)
        labels = table[names].map(lambda value: getattr(value, "__name__", str(value)))
        texts = labels.apply(
            lambda row: ", ".join(f"{name} = {text}" for name, text in row.items()), axis=1
        )
        return dict(iter(table.groupby(texts, sort=False)))
    return {label or as_runs(results)[0].parameters.get("method", "predict"): results}


def _get_training_curves(runs: list[Run], name: str) -> np.ndarray:
    """Return the curves' attribute `name`, "returns" or "steps", as (runs, checkpoints)."""
    if any(getattr(run.curve, name, None) is None for run in runs):
        raise ValueError(f"these curves have no {name}; learn with on_step=, update= or step_size=")
    return np.array([getattr(run.curve, name) for run in runs], np.float64)


def _draw_mean_curve(ax: Axes, counts: np.ndarray, rows: np.ndarray, label: Hashable) -> None:
    """Plot the mean of `rows` with a 95% band, or the median and quartiles if any is infinite."""
    if np.isinf(rows).any():
        low, center, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=0, method="nearest")
        label = f"{label} (median)"
    else:
        center, stderr = compute_mean_and_stderr(rows)
        low, high = center - Z_95 * stderr, center + Z_95 * stderr
    (line,) = ax.plot(counts, center, label=label)
    if len(rows) > 1:
        ax.fill_between(counts, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def learning_curve(
    solution: Runs | Mapping[str, Runs],
    ax: Axes | None = None,
    label: str | None = None,
    show: Literal["exact", "returns", "steps"] = "exact",
) -> Axes:
    """Plot `exact.learning_curve` of a result, or the mean of several with a 95% band.

    A dict of lists gives a curve for each key, and a sweep's DataFrame one for each configuration.
    ``show="returns"`` plots the returns during training, and "steps" episodes against steps.
    """
    if show not in ("exact", "returns", "steps"):
        raise ValueError(f"show must be 'exact', 'returns' or 'steps', got {show!r}")
    ax = ax or make_axes()
    for name, results in _group_runs(solution, label).items():
        runs = as_runs(results)
        counts = get_curve(runs[0]).episodes
        rows = exact.learning_curve(runs) if show == "exact" else _get_training_curves(runs, show)
        if show == "steps":
            ax.plot(rows.mean(axis=0), counts, label=name)
        else:
            _draw_mean_curve(ax, counts, rows, name)
    if show == "steps":
        return _style_axes(ax, xlabel="Steps", ylabel="Episodes")
    is_evenly_spaced = len(counts) > 2 and np.ptp(np.diff(counts[1:])) == 0
    ax.set(xscale="linear" if is_evenly_spaced or counts[0] == 0 else "log", xlabel="Episodes")
    if show == "returns":
        return _style_axes(ax, ylabel="Return during training")
    if not isinstance(runs[0], Solution):
        return _style_axes(ax, ylabel="Root mean squared error")
    regrets = np.concatenate([line.get_ydata() for line in ax.lines])
    max_regret = regrets[np.isfinite(regrets)].max(initial=0) or 1.0
    ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(max_regret) - 3), linscale=0.5)
    return _style_axes(ax, ylim=(0, 1.5 * max_regret), ylabel="Regret")


def return_distribution(distribution: Distribution, ax: Axes | None = None) -> Axes:
    """Plot the probability of each return, or a histogram if there are many, and the mean."""
    ax = ax or make_axes()
    values, probabilities = distribution.values, distribution.probabilities
    if np.sort(probabilities)[-_MAX_BARS:].sum() > 0.99:  # A histogram would merge adjacent values.
        ax.vlines(values, 0, probabilities, linewidth=4 if len(values) <= _MAX_BARS else 1)
    else:
        low, high = np.asarray(distribution.quantile([1e-4, 1 - 1e-4]))
        spacing = np.diff(values).min()  # A bin width that is a multiple of this avoids aliasing.
        width = spacing * max(np.ceil((high - low) / spacing / _MAX_BARS), 1)
        edges = np.arange(low - spacing / 2, high + width, width)
        ax.hist(values, edges.tolist(), weights=probabilities)
    ax.axvline(distribution.mean, color="black", linestyle="--", linewidth=1, label="mean")
    return _style_axes(ax, xlabel="Return", ylabel="Probability", ylim=(0, None))


def intervals(
    estimates: Mapping[str, Estimate], exact: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot named `estimates` with their 95% intervals. An infinite interval spans the axes."""
    ax = ax or make_axes()
    for row, estimate in enumerate(estimates.values()):
        if estimate.stderr < np.inf:
            ax.plot(estimate.interval(), [row, row], color="C0")
        else:
            ax.axhline(row, color="C0", linestyle=":")
        ax.plot(estimate.value, row, "o", color="C0")
    if exact is not None:
        ax.axvline(exact, color="black", linestyle="--", linewidth=1, label="exact")
    ax.set_yticks(range(len(estimates)), list(estimates))
    ax.locator_params(axis="x", nbins=6)
    return _style_axes(ax, xlabel="Value, with its 95% interval", ylim=(len(estimates) - 0.5, -0.5))


def state_values(values: ValueTable, ax: Axes | None = None) -> Axes:
    """Plot v by state, with bars of two standard errors. Colors show the greedy actions, if any."""
    ax = ax or make_axes()
    space = values.space
    stderr = getattr(values, "v_stderr", 0 * values.v)
    bars = np.where(np.isfinite(stderr), 2 * stderr, np.nan)
    greedy = getattr(values, "greedy", None)
    actions = np.full(len(bars), -1) if greedy is None else np.where(space.terminal, -1, greedy)
    has_many_actions = len(np.unique(actions)) > _MAX_COLORS
    for action in [-1] if has_many_actions else np.unique(actions):
        states = np.flatnonzero((actions == action) | has_many_actions)
        ax.errorbar(
            states,
            values.v[states],
            bars[states],
            fmt="o" if len(bars) < 100 else ".",
            linewidth=0.8,
            label=None if action < 0 else f"action {space.actions[action]}",
        )
    if has_many_actions:
        action_ax = ax.twinx()
        action_ax.step(np.arange(len(actions)), actions, "C1", where="mid")
        action_ax.set_ylabel("Greedy action's index")
    _label_states(ax, space.states)
    return _style_axes(ax, xlabel="State", ylabel="Value")


def _label_states(ax: Axes, labels: Sequence[object]) -> None:
    """Put evenly spaced `labels` on the x axis."""
    indices = range(0, len(labels), -(-len(labels) // _MAX_TICKS))
    texts = [escape_label(f"{labels[index]}")[:24] for index in indices]
    ax.set_xticks(indices, texts, rotation=90 * (sum(map(len, texts)) > 60))


def differences(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Plot the given values minus the exact ones, over the band that sampling error explains."""
    ax = ax or make_axes()
    errors = (comparison.given - comparison.exact).ravel()
    margin = comparison.margin.ravel()
    table = comparison.to_frame()
    indices = np.arange(len(errors))
    is_outlier = table.outlier.to_numpy()
    is_compared = (~np.isnan(errors)).tolist()
    ax.fill_between(
        indices, -margin, margin, where=is_compared, step="mid", color="0.85", label="margin"
    )
    ax.plot(indices[~is_outlier], errors[~is_outlier], ".", markersize=4)
    label = f"{is_outlier.sum()} outliers"
    ax.plot(indices[is_outlier], errors[is_outlier], "o", color="crimson", label=label)
    _label_states(ax, list(table.get("state", indices)))
    return _style_axes(ax, xlabel="State", ylabel="Given minus exact")
