"""The base class of results, and their conversion to JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from html import escape
from typing import Any, dataclass_transform

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from ..version import __version__
lazy from ... import plots

type Fields = dict[str, Any]
"""A result's numbers, strings and arrays by name, as a store holds them and a worker sends them."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def result_class[ResultType](cls: type[ResultType]) -> type[ResultType]:
    """Make `cls` a frozen, keyword-only dataclass that inherits its equality and repr."""
    return dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


def to_jsonable(value: object) -> Any:
    """Return `value` in JSON types, with non-finite numbers as None."""
    if isinstance(value, np.ndarray):
        is_finite = np.isfinite(value) if value.dtype.kind == "f" else True
        return np.where(is_finite, value, np.array(None)).tolist()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if is_dataclass(value):  # A field with compare=False holds context, and is not exported.
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.compare}
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_jsonable(item) for item in value]
    return value if value is None or isinstance(value, int | str) else repr(value)


def _freeze_arrays(value: object) -> None:
    """Make `value` read-only if it is an array, and recurse into it if it is a dict."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, dict):
        for item in value.values():
            _freeze_arrays(item)


@result_class
class Result:
    """A result, with the `parameters`, `seed` and `version` that reproduce it.

    An exact result has no seed.
    """

    parameters: dict[str, Any]
    seed: int | None = None
    version: str = __version__

    def __post_init__(self) -> None:
        _freeze_arrays(vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        seed = "" if self.seed is None else f", seed {self.seed}"
        return f"<{type(self).__name__}: {self._format_summary()}{seed}>"

    def _format_summary(self) -> str:
        """Return the part of the repr between the class name and the seed."""
        raise NotImplementedError

    def _format_groups(self) -> str:
        """Return the repr's clause for standard errors that are clustered by group, or ""."""
        group_count = self.parameters.get("groups")
        return f", with errors over {group_count:,} groups" if group_count else ""

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(max_rows=10, max_cols=14, index=False, border=0)
        return f"<p><b>{escape(repr(self)[1:-1])}</b></p>{table}"

    def scalars(self) -> Fields:
        """Return the fields that are single numbers, strings or None."""
        scalar_types = int | float | str | None
        return {name: x for name, x in vars(self).items() if isinstance(x, scalar_types)}

    def to_dict(self) -> dict[str, Any]:
        """Return every field in JSON types, with NaN and infinity as None."""
        return dict(to_jsonable(self))

    def to_frame(self) -> pd.DataFrame:
        """Return the result as a DataFrame."""
        return pd.DataFrame([self.scalars()])

    def plot(self, ax: Axes | None = None) -> Any:
        """Draw the default plot of this result on `ax` or a new figure, and return the axes."""
        return plots.draw(self, ax)
