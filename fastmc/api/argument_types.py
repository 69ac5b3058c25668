"""The types of arguments that several public functions accept."""

from collections.abc import Iterable, Mapping
from typing import Any

lazy import pandas as pd
lazy from numpy.typing import ArrayLike

lazy from ..casino.casino import Casino
lazy from ..casino.chart import Chart
lazy from ..casino.counting import Counting
lazy from ..core.mdp import MDP
lazy from ..core.policy import Policy
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.simulator import Simulator

type Environment = MDP | Simulator | Episodes | Casino

type AnyPolicy = Policy | Chart | Counting
"""A policy for any `Environment`."""

type ValuesArgument = ArrayLike | Mapping[Any, object] | pd.Series | pd.DataFrame
"""One number, or numbers by state or by state and action, indexed by position or by label."""

type GridArgument = Mapping[str, Iterable[object]]
"""For each axis of a grid, a list of values or a dict from labels to values."""
