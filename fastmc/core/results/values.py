"""Results with a row for each state: value functions, policies and their learning curves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from ..space import Space
from .base import Fields, Result, result_class, to_jsonable
from .estimate import Estimate, format_estimate


@result_class
class ValueTable(Result):
    """The result of `exact.predict`, and the base of all results with a row for each state.

    Attributes
    ----------
    space : MDP
        The environment, whose `states` and `actions` give the order of the arrays.
    v : ndarray, (states,)
    q : ndarray, (states, actions)
        NaN for an action that is not allowed.
    """

    space: Space = field(compare=False)
    v: np.ndarray
    q: np.ndarray

    def _format_summary(self) -> str:
        return f"exact, for {len(self.v):,} states"

    def _get_arrays(self) -> dict[str, np.ndarray]:
        """Return the exported fields that are arrays, by name."""
        exported = ((f.name, getattr(self, f.name)) for f in fields(self) if f.compare)
        return {name: array for name, array in exported if isinstance(array, np.ndarray)}

    def to_dict(self) -> dict[str, Any]:
        labels = {"states": self.space.states, "actions": self.space.actions}
        return dict(to_jsonable(labels)) | super().to_dict()

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each state. An array by action gives columns such as ``q[0]``."""
        arrays = self._get_arrays()
        columns: dict[str, pd.Series | np.ndarray] = {"state": pd.Series(list(self.space.states))}
        columns |= {name: array for name, array in arrays.items() if array.ndim == 1}
        for name, array in arrays.items():
            for column, action in enumerate(self.space.actions if array.ndim == 2 else ()):
                columns[f"{name}[{action}]"] = array[:, column]
        return pd.DataFrame(columns)


@dataclass(frozen=True)
class ValueCurve:
    """`v` (checkpoints, states) after each count in `episodes`. For the rest, see `Curve`."""

    episodes: np.ndarray
    v: np.ndarray
    steps: np.ndarray | None = None
    returns: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.episodes)


@result_class
class Values(ValueTable):
    """The result of `predict`. An unvisited state or action has the value NaN.

    Attributes
    ----------
    v, v_stderr, v_visits, v_ess : ndarray, (states,)
        Each state's value, standard error, visit count, and effective sample size in episodes.
    q, q_stderr, q_visits, q_ess : ndarray, (states, actions)
        The same for each action.
    episodes : int
    reason : str or None
        Why some standard errors are infinite.
    curve : ValueCurve or None
        `v` at the requested episode counts.
    target : ndarray, (states, actions), or None
        The target policy's probabilities, if they are known.
    """

    v_stderr: np.ndarray
    v_visits: np.ndarray
    v_ess: np.ndarray
    q_stderr: np.ndarray
    q_visits: np.ndarray
    q_ess: np.ndarray
    episodes: int
    reason: str | None = None
    curve: ValueCurve | None = None
    target: np.ndarray | None = field(compare=False, default=None)

    def _format_summary(self) -> str:
        visited = f"{np.count_nonzero(self.v_visits):,} of {len(self.v):,} states visited"
        reason = f" ({self.reason})" if self.reason else ""
        return f"{visited} in {self.episodes:,} episodes{self._format_groups()}{reason}"


@result_class
class Optimum(ValueTable):
    """The result of `exact.control`.

    Attributes
    ----------
    v, q : ndarray
        The values of `policy`.
    policy : ndarray, (states, actions)
        The optimal policy's probabilities.
    greedy : ndarray, (states,)
        The index of each state's best action. For labels, use `greedy_by_label`.
    """

    policy: np.ndarray
    greedy: np.ndarray

    @property
    def greedy_by_label(self) -> dict[Hashable, Hashable]:
        """The best actions, as a dict from each state's label to an action's label."""
        space = self.space
        return {
            state: space.actions[action]
            for state, action in zip(space.states, self.greedy.tolist(), strict=True)
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each state. The column ``greedy`` holds action labels."""
        return super().to_frame().assign(greedy=pd.Series(list(self.greedy_by_label.values())))


@dataclass(frozen=True)
class Curve:
    """The `greedy` actions (checkpoints, states) after each count in `episodes` (checkpoints,).

    If they are known, `steps` holds the cumulative step counts, and `returns` the mean return of
    the episodes since the previous checkpoint.
    """

    episodes: np.ndarray
    greedy: np.ndarray
    steps: np.ndarray | None = None
    returns: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.episodes)


@result_class
class Solution(Optimum):
    """The result of `control`.

    Attributes
    ----------
    policy : ndarray, (states, actions)
        The learned policy: epsilon-soft for the method "epsilon_soft", and otherwise greedy.
    greedy : ndarray, (states,)
        The index of each state's best action. For labels, use `greedy_by_label`.
    q, q_stderr, q_visits : ndarray, (states, actions)
        The action values of `policy`, their standard errors, and the number of samples of each.
        A value with no samples is NaN.
    v : ndarray, (states,)
        The mean of `q` under `policy`.
    in_doubt : ndarray of bool, (states,)
        The mask of the `undecided` states.
    episodes, truncated : int
        The numbers of sampled and of truncated episodes, including those of a resumed result.
    steps : int
        The steps that this call took from its budget, excluding an `estimate` that a kernel
        samples. None for a result that an earlier release stored.
    reason : str or None
        A warning that the greedy policy may never terminate, or that observations are not Markov.
    curve : Curve
        The greedy actions at log-spaced episode counts, or at the requested ones.
    start, tallies : ndarray
        The start distribution, and the accumulators from which ``initial=`` resumes.
    """

    q_stderr: np.ndarray
    q_visits: np.ndarray
    in_doubt: np.ndarray
    episodes: int
    truncated: int
    curve: Curve
    start: np.ndarray = field(compare=False)
    tallies: np.ndarray = field(compare=False)
    steps: int | None = None
    reason: str | None = None
    # The value of `estimate`, or a function that samples it on first use.
    estimate_source: Estimate | Callable[[], Estimate] | None = field(compare=False, default=None)

    @cached_property
    def estimate(self) -> Estimate | None:
        """The value of `policy` from the start, on independent episodes. None for a log."""
        return self.estimate_source() if callable(self.estimate_source) else self.estimate_source

    @property
    def undecided(self) -> list[Hashable]:
        """The reachable states in which another action could still be significantly better."""
        return self.space.get_state_labels(self.in_doubt)

    @property
    def unvisited(self) -> list[Hashable]:
        """The non-terminal states that have no samples."""
        return self.space.get_state_labels((self.q_visits.sum(axis=1) == 0) & ~self.space.terminal)

    def scalars(self) -> Fields:
        excluded = "estimate_source", "estimate"
        scalars = {name: x for name, x in super().scalars().items() if name not in excluded}
        if isinstance(estimate := self.estimate_source, Estimate):
            scalars |= {"value": estimate.value, "stderr": estimate.stderr}
        return scalars

    def to_dict(self) -> dict[str, Any]:
        derived: dict[str, object] = {"undecided": self.undecided, "unvisited": self.unvisited}
        if isinstance(self.estimate_source, Estimate):
            derived["estimate"] = self.estimate_source
        return super().to_dict() | to_jsonable(derived)

    def _format_summary(self) -> str:
        sample_size = f"{self.episodes:,} episodes ({self.truncated:,} truncated)"
        if self.parameters["method"] == "model":
            sample_size = f"{self.steps:,} steps"
        value = ""
        if isinstance(estimate := self.estimate_source, Estimate):
            value = f", value {format_estimate(estimate.value, estimate.stderr)}"
        return (
            f"{self.parameters['method']} after {sample_size}{value}; of {len(self.v):,} states, "
            f"{len(self.undecided):,} undecided and {len(self.unvisited):,} unvisited"
            + (f" ({self.reason})" if self.reason else "")
        )
