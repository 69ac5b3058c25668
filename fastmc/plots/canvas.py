"""Creates axes for a plot whose caller passed none."""

from collections.abc import Sequence

lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes


def make_axes(projection: str | None = None) -> Axes:
    """Return the axes of a new figure, with a Matplotlib `projection` such as "3d"."""
    options = {"projection": projection}
    return pyplot.subplots(figsize=(6.4, 4.2), layout="constrained", subplot_kw=options)[1]


def make_axes_row(count: int) -> Sequence[Axes]:
    """Return an array of `count` axes, side by side in a new figure."""
    return pyplot.subplots(1, count, figsize=(4.6 * count, 4.2), layout="constrained")[1]


def escape_label(text: str) -> str:
    """Return `text` with its dollar signs escaped, which Matplotlib would parse as math."""
    return text.replace("$", r"\$")
