"""Supervises kernels that call compiled user functions, and turns error codes into exceptions."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..kernels import user_functions
from ..kernels.random.draws import ARGUMENT_REQUIREMENTS
from ..kernels.reducers.user_estimators import INVALID_TERM
from ..kernels.sources import simulator_config
from ..kernels.step_buffer import MAX_REWARD
from .blocks import Host
from .threads import run_interruptibly

MAX_MEASURES = 8
"""The limit on a reward's components. Each has a part of the step buffer, which is on the stack."""

_ERROR_LOCK = threading.Lock()


class SimulatorSpace(Protocol):
    """The attributes of a simulator's space that error messages use."""

    @property
    def parts(self) -> Sequence[range]:
        """The range of each component of an observation."""

    @property
    def actions(self) -> Sequence[object]:
        """The action labels."""

    @property
    def terminal(self) -> np.ndarray:
        """The mask of the observations in which no action is allowed."""


class FunctionOverflowError(OverflowError, ValueError):
    """An OverflowError in a user's function. Like any other failure there, it is a ValueError."""


def describe_role(role: str) -> str:
    """Return how messages name the user's function that has this `role`."""
    return f"the {role}" if role in user_functions.ALGORITHM_ROLES else f"the simulator's {role}"


def wrap_user_exception(role: str, error: Exception) -> ValueError:
    """Return the ValueError that reports `error`, raised by the user's function with `role`."""
    error_class = FunctionOverflowError if isinstance(error, OverflowError) else ValueError
    return error_class(f"{describe_role(role)} raised {type(error).__name__}: {error}")


def make_step_error(description: str, value_count: int) -> TypeError:
    """Return the error for a `step` that returned `description`, which has `value_count` values."""
    hint = {
        4: "; four values are the old Gym's, whose info must be left out",
        5: "; five values are Gymnasium's, for which there is Simulator.from_gymnasium",
    }.get(value_count, "")
    return TypeError(
        f"step must return (state, reward, done) on every path, not {description}{hint}"
    )


def make_kernel_error(
    space: SimulatorSpace | None, error_code: int, invalid_value: str = ""
) -> ValueError:
    """Return the error for an `error_code` that is not an exception, naming any `invalid_value`.

    `space` is None if the job has no simulator.
    """
    if error_code == INVALID_TERM:
        return ValueError(
            "the estimator gave a value that is NaN, or a weight that is negative, infinite or NaN"
        )
    if error_code <= len(ARGUMENT_REQUIREMENTS):
        method, requirement = list(ARGUMENT_REQUIREMENTS.items())[error_code - 1]
        return ValueError(
            f"rng.{method} needs {requirement}, and the simulator gave it something else"
        )
    assert space is not None
    sizes = tuple(len(part) if part == range(len(part)) else part for part in space.parts)
    messages = {
        simulator_config.INVALID_OBSERVATION: f"observe gave an observation outside states={sizes}",
        simulator_config.INVALID_REWARD: (
            f"step gave a reward that is NaN, or beyond ±{MAX_REWARD:g}"
        ),
        simulator_config.INVALID_ACTION: (
            f"the policy gave an action that is not one of {space.actions!r:.80}"
        ),
        simulator_config.FORBIDDEN_ACTION: "an action was taken where allowed= forbids it",
        simulator_config.UNDEFINED_POLICY: (
            "the policy does not cover a state that the simulator reached"
            + ", or no action is allowed there" * bool(space.terminal.any())
        ),
    }
    return ValueError(messages[error_code] + (invalid_value and f": {invalid_value}"))


class Supervisor:
    """The `Host` of a job whose kernel reports errors in `signals`. It may wrap an `inner` host.

    If `is_slow` is true a launch could delay Ctrl-C, so it runs on another thread.
    """

    def __init__(
        self, space: SimulatorSpace | None, is_slow: bool, inner: Host | None = None
    ) -> None:
        self.space = space
        self.is_slow = is_slow
        self.inner = inner
        self.serial = bool(inner and inner.serial)
        # After the error code and the stop flag: whether an invalid value is known, and that value.
        observation_size = 0 if space is None else len(space.parts)
        self.signals = np.zeros(user_functions.INVALID_VALUE + 1 + observation_size, np.int64)
        self._error: Exception | None = None

    def wrap(self, inner: Host | None) -> None:
        """Run launches through the host `inner`, and propagate stop requests to it."""
        self.inner = inner

    def run[Output](self, launch: Callable[[], Output]) -> Output:
        """See `Host`."""

        def run_inner() -> Output:
            return self.inner.run(launch) if self.inner else launch()

        output = run_interruptibly(run_inner, self._request_stop) if self.is_slow else run_inner()
        if error_code := int(self.signals[user_functions.ERROR_CODE]):
            with _ERROR_LOCK:
                self._error = self._error or self._decode_error(error_code)
            raise self._error
        return output

    def _request_stop(self) -> None:
        self.signals[user_functions.STOP_FLAG] = 1
        if isinstance(self.inner, Supervisor):
            self.inner._request_stop()

    def _decode_error(self, error_code: int) -> Exception:
        """Return the exception for a kernel's nonzero `error_code`."""
        if error_code >= user_functions.EXCEPTION_BASE:
            try:
                user_functions.raise_user_exception(error_code)
            except Exception as error:
                role = user_functions.ROLES[error_code % user_functions.EXCEPTION_BASE]
                return wrap_user_exception(role, error)
        is_known, *values = self.signals[user_functions.INVALID_VALUE :].tolist()
        invalid_value = repr(values[0] if len(values) == 1 else tuple(values)) if is_known else ""
        return make_kernel_error(self.space, error_code, invalid_value)
