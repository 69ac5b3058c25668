"""Validates the arguments of `predict` and `control` that determine how values are updated."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..backends.executor import Executor
from ..core import checks
from ..core.hashing import compute_fingerprint
from ..core.space import Space
lazy from ..environments.compiler.user_functions import (
    UserFunctionCode,
    compile_user_function,
    get_function_name,
)
lazy from ..environments.simulator.fingerprints import (
    Fingerprint,
    VerifiedFunctions,
    fingerprint_objects,
    get_stable_name,
)
lazy from ..kernels.user_functions import UserFunction

Schedule = float | Callable[[Any], Any]
"""A number, or a function of the episode's number, counted from 1."""

type Checkpoints = Sequence[float] | np.ndarray
"""The argument `curve`: increasing episode counts."""

_DEFAULT_STEP_SIZE = 0.1
_CHECKPOINTS_PER_DECADE, _MAX_CURVE_VALUES = 10, 1 << 22  # Of the default curve.


class Rate:
    """The argument `name`, whose `schedule` is a number from 0 to 1 or a function of the episode.

    Attributes:
        key: the constant, or else a digest of the function's name.
    """

    key: float | str

    def __init__(self, name: str, schedule: Schedule) -> None:
        self.name = name
        self.varies = callable(schedule)
        self.fingerprints: list[Fingerprint] = []
        if not callable(schedule):
            self.key = checks.check_unit_interval(name, schedule)
            return
        self._functions = VerifiedFunctions({name: schedule})
        self.key = compute_fingerprint(*get_stable_name(schedule))
        self.fingerprints = [fingerprint_objects(schedule)]
        self.get_value(1)

    def _call_schedule(self, episodes: range) -> object:
        """Return the schedule's unvalidated values for the episode numbers `episodes`.

        Most schedules are arithmetic, so one vectorized call is tried, and is accepted if it
        matches scalar calls at three episodes.
        """
        schedule = self._functions[self.name]
        samples = sorted({episodes[0], episodes[len(episodes) // 2], episodes[-1]})
        expected = [schedule(episode) for episode in samples]
        if not np.array_equal(expected[0], schedule(samples[0])) and expected[0] == expected[0]:
            raise ValueError(
                f"the schedule for {self.name} returned two values for episode {samples[0]}; "
                "it must depend only on the episode's number"
            )
        if len(samples) == len(episodes):
            return expected
        with suppress(Exception), np.errstate(all="ignore"):
            rates = schedule(np.arange(episodes.start, episodes.stop, dtype=np.float64))
            if np.ndim(rates):
                rates = rates + np.zeros(len(episodes))
                if np.allclose(rates[np.subtract(samples, episodes.start)], expected, 1e-9, 0):
                    return rates
        return [schedule(episode) for episode in episodes]

    def get_values(self, first: int, stop: int) -> np.ndarray:
        """Return the values for the episodes numbered `first` + 1 to `stop`."""
        if not self.varies:
            return np.full(stop - first, self.key)
        description = f"the schedule for {self.name}"
        values = self._call_schedule(range(first + 1, stop + 1))
        rates = checks.check_numeric_array(description, values).astype(np.float64)
        if rates.shape != (stop - first,):
            raise TypeError(
                f"{description} must return one number per episode, got shape {rates.shape[1:]}"
            )
        if not (is_valid := (rates >= 0) & (rates <= 1)).all():
            index = is_valid.argmin()
            checks.check_unit_interval(f"{self.name} for episode {first + 1 + index}", rates[index])
        return rates

    def get_value(self, episode: int) -> float:
        """Return the value for the episode numbered `episode`, counted from 1."""
        return float(self.get_values(episode - 1, episode)[0])


class InitialValues(NamedTuple):
    """`v` (states,) and `q` (states, actions) before the first episode."""

    v: np.ndarray
    q: np.ndarray


def _parse_initial_values(space: Space, initial_values: object) -> np.ndarray:
    """Return `initial_values` as a scalar or a table (states, actions), NaN where omitted."""
    shape, initial_values = space.allowed.shape, space.table_to_dict(initial_values)
    if isinstance(initial_values, Mapping):
        table = np.full(shape, np.nan)
        for label, row in initial_values.items():
            for action, value in row.items() if isinstance(row, Mapping) else [(None, row)]:
                column = slice(None) if action is None else space.action_index(action)
                number = checks.check_numeric_array("initial_values", value)
                table[space.index(label), column] = number
        initial_values = table
    values = checks.check_numeric_array(
        "initial_values", 0.0 if initial_values is None else initial_values
    ).astype(np.float64)
    if values.shape not in [(), shape[:1], shape]:
        raise ValueError(
            f"initial_values must be a number, or have shape {shape[:1]} or {shape}, "
            f"not {values.shape}"
        )
    return np.broadcast_to(values[:, None], shape) if values.ndim == 1 else values


def _count_curve_bytes(checkpoints: np.ndarray, space: Space) -> int:
    """Return the size of a curve that holds a float64 for each state at each of `checkpoints`."""
    return 8 * len(checkpoints) * len(space.states)


def parse_checkpoints(curve: Checkpoints, episode_count: int, space: Space) -> np.ndarray:
    """Return `curve` as strictly increasing int64 counts of at most `episode_count`."""
    if np.ndim(curve) != 1:
        raise TypeError(f"curve must be a list of episode counts, not {curve!r:.80}")
    counts = [checks.check_integer("each count in curve", x, 0, episode_count) for x in curve]
    checkpoints = np.array(counts, np.int64)
    if not len(checkpoints) or (np.diff(checkpoints) <= 0).any():
        raise ValueError("curve must be a strictly increasing list of episode counts")
    byte_count = _count_curve_bytes(checkpoints, space)
    checks.check_memory_limit("this curve", byte_count, "pass fewer episode counts")
    return checkpoints


class UpdateOptions:
    """The validated arguments `step_size`, `update`, `on_step`, `initial_values` and `curve`.

    Attributes:
        online: whether values are updated after each episode, by a step size or a user's rule.
        user_rule: the compiled `update` or `on_step`, or None.
        checkpoints: the episode counts at which the curve is recorded, or None.
    """

    def __init__(
        self,
        space: Space,
        episode_count: int,
        step_size: Schedule | None,
        update: Callable[..., None] | None,
        on_step: Callable[..., None] | None,
        initial_values: object,
        curve: Checkpoints | None,
    ) -> None:
        if update is not None and on_step is not None:
            raise ValueError("pass update= or on_step=, not both")
        role, function = ("update", update) if on_step is None else ("on_step", on_step)
        state_count = len(space.states)
        self.online = step_size is not None or function is not None
        self.user_rule: UserFunction[UserFunctionCode] | None = None
        self.step_size = Rate("step_size", _DEFAULT_STEP_SIZE if step_size is None else step_size)
        self.fingerprints = list(self.step_size.fingerprints)
        self.space = space
        self._initial_values = initial_values
        self.has_initial = initial_values is not None
        self.checkpoints = None if curve is None else parse_checkpoints(curve, episode_count, space)
        self.parameters: dict[str, object] = {}
        if self.online:
            self.parameters["step_size"] = self.step_size.key
        if function is not None:
            self.user_rule = compile_user_function(role, function)
            self.parameters[role] = get_function_name(function)
            self.fingerprints.append(self.user_rule.code.fingerprint)
        if self.has_initial:
            self.parameters["initial_values"] = compute_fingerprint(self.make_initial_values().q)
        if self.checkpoints is not None:
            self.parameters["curve"] = compute_fingerprint(self.checkpoints)
        elif self.online:
            max_count = _MAX_CURVE_VALUES // state_count
            count = min(_CHECKPOINTS_PER_DECADE * len(str(episode_count)), max_count)
            spaced = np.rint(10 ** (np.arange(count) / _CHECKPOINTS_PER_DECADE)).astype(np.int64)
            self.checkpoints = np.union1d(spaced[spaced < episode_count], [episode_count])
        self.cache_key: tuple[object, ...] = (repr(self.parameters),) if self.parameters else ()
        if self.user_rule is not None:
            self.cache_key += self.user_rule.code.stable_name
            self.parameters["update_digest"] = self.user_rule.digest

    @property
    def curve_bytes(self) -> int:
        """The size of the result's curve."""
        return 0 if self.checkpoints is None else _count_curve_bytes(self.checkpoints, self.space)

    def check_executor(self, executor: Executor) -> None:
        """Raise if `executor` is remote and the updates are online, and so cannot be parallel."""
        if self.online:
            executor.require_local_cpu(
                "step_size=, update= or on_step=, which learn from one episode at a time"
            )

    def make_initial_values(self) -> InitialValues:
        """Return new arrays, with 0 for terminal states and for actions that are not allowed."""
        space = self.space
        q = _parse_initial_values(space, self._initial_values)
        q = np.where(space.allowed & ~space.terminal[:, None] & ~np.isnan(q), q, 0.0)
        checks.check_rewards(
            q.ravel(), lambda pair: f"in initial_values for {space.describe_state_action(pair)}"
        )
        return InitialValues(q.max(axis=1, initial=-np.inf, where=space.allowed), q)

    def find_tabulated_pairs(self) -> np.ndarray:
        """Return a mask of the pairs that `initial_values` lists. A scalar lists none."""
        table = _parse_initial_values(self.space, self._initial_values)
        return np.asarray(~np.isnan(table) & (table.ndim > 0))
