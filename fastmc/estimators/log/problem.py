"""Validates an `EvaluationSpec` against a log, and selects the episodes that it refers to."""

from collections.abc import Callable, Hashable, Mapping
from copy import copy
from typing import cast

import numpy as np

from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.policy import Policy, as_probabilities
from ...core.space import normalize_label
from ...environments.logs.episodes import Episodes
from ..base import EvaluationSpec


def _infer_shape(table: object) -> tuple[int, int]:
    """Return the (states, actions) that a policy or q `table` implies, or zeros if not an array."""
    if (
        table is None
        or isinstance(table, Mapping | str)
        or callable(table)
        or checks.is_pandas(table)
    ):
        return 0, 0
    array = checks.check_numeric_array("a policy or q", table)
    if array.ndim == 1:
        return len(array), int(array.max(initial=0, where=array < 2**16)) + 1
    return (array.shape[0], array.shape[1]) if array.ndim == 2 else (0, 0)


class LogProblem:
    """The validated arguments that every API function shares on a log.

    Attributes:
        full_log: every episode, at its full length.
        selection: the index, in `full_log`, of the episodes that have the requested start.
        log: those episodes, truncated at the horizon if only the start's value is requested.
        recorded_steps: the number of each episode's steps that count as visits.
        target, behavior: action probabilities (states, actions), or None to use the log's columns.
    """

    def __init__(self, log: Episodes, spec: EvaluationSpec, q: object = None) -> None:
        self.gamma = checks.check_unit_interval("gamma", spec.gamma)
        self.horizon = checks.check_horizon(spec.horizon)
        checks.check_default_arguments("a log; predict gives its q", {"action": spec.action})
        self._cache = log.findings
        if self.horizon and self.horizon > (log.horizon or self.horizon):
            log = log.cut_at_its_horizon()
        shapes = [_infer_shape(table) for table in (spec.policy, spec.behavior, q)]
        self.full_log = log.widen(*np.max(shapes, axis=0).tolist())
        self._select_episodes(spec.start, spec.by_state)
        self._set_policies(spec.policy, spec.behavior)
        self.parameters: dict[str, object] = {
            "env": "log",
            "policy": None if self.target is None else compute_fingerprint(self.target),
            "behavior": None if self.behavior is None else compute_fingerprint(self.behavior),
            "start": normalize_label(spec.start),
            "gamma": self.gamma,
            "horizon": self.horizon,
        }
        if self.log.groups is not None:
            self.parameters["groups"] = int(np.count_nonzero(np.bincount(self.log.groups)))

    def _select_episodes(self, start: Hashable, by_state: bool) -> None:
        log, horizon = self.full_log, self.horizon
        self.selection: np.ndarray | slice = slice(None)
        if start is not None:
            self.selection = has_start = log.first_states == log.index(start)
            if not has_start.any():
                raise ValueError(f"no logged episode starts in {start!r}")
            log = log[has_start]
        self.recorded_steps = 1 << 62
        if horizon and not by_state and horizon < log.longest:
            log = log.cut(horizon)
        elif horizon and by_state and log.truncated.any():
            self.recorded_steps = max(int(log.lengths[log.truncated].max()) - horizon + 1, 1)
        self._required_length = horizon and horizon + (self.recorded_steps - 1) * by_state
        self.log = log

    def _set_policies(self, policy: Policy | None, behavior: Policy | str | None) -> None:
        log = self.log
        self.target = None if policy is None else as_probabilities(log.space, policy)
        self.behavior: np.ndarray | None = None
        if isinstance(behavior, str):
            checks.check_choice("a behavior that is a string", behavior, ["estimate"])
            self.behavior = self.estimate_behavior()
        elif behavior is not None:
            self.behavior = as_probabilities(log.space, behavior, "behavior")
        self.off_policy = self.target is not None or log.target_prob is not None
        if self.behavior is not None and not (propensities := self.get_propensities()).all():
            pair = log.space.describe_state_action(int(log.pairs[propensities.argmin()]))
            raise ValueError(f"the log has {pair}, which the behavior never takes")

    def check_ratios(self) -> None:
        """Raise if importance ratios are needed, and the behavior's probabilities are unknown."""
        if self.off_policy and self.behavior is None and self.log.behavior_prob is None:
            raise ValueError(
                "this log has no behavior_prob, which a target policy needs; "
                "pass behavior='estimate' or the logging policy, or use estimator='model'"
            )

    def with_log(self, log: Episodes) -> LogProblem:
        """Return a copy for `log`, which holds some of these episodes or prefixes of them."""
        problem = copy(self)
        problem.log = log
        return problem

    def find_incomplete_episodes(self) -> np.ndarray:
        """Return a mask of the episodes that were truncated before a requested return's end."""
        log = self.log
        if self._required_length and log.truncated.any():
            return np.asarray(log.truncated & (log.lengths < self._required_length))
        return np.asarray(log.truncated)

    def get_cached[Value](self, name: Hashable, build: Callable[[], Value]) -> Value:
        """Return `build()`, a small value that the log caches under `name` and `parameters`."""
        key = (name, repr(self.parameters))
        if key not in self._cache:
            self._cache[key] = build()
        return cast(Value, self._cache[key])

    def estimate_behavior(self) -> np.ndarray:
        """Return the logged action frequencies (states, actions), uniform in unvisited states."""
        space = self.log.space
        counts_by_pair = np.bincount(self.log.pairs, minlength=space.allowed.size)
        counts = counts_by_pair.reshape(len(space.states), -1)
        totals = counts.sum(axis=1, keepdims=True)
        return np.where(totals, counts / totals.clip(1), space.uniform_policy())

    def get_propensities(self) -> np.ndarray:
        """Return the behavior's probability of each logged action, which must be known."""
        if self.behavior is None:
            return cast(np.ndarray, self.log.behavior_prob)
        return self.behavior.take(self.log.pairs)
