"""Differential testing of user functions: raises if the compiled and Python results differ.

Each step starts both forms from the same state and random stream, so rounding does not accumulate.
"""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np

from ...backends.supervisor import describe_role, wrap_user_exception
from ...kernels.random.rng import Rng
from ..simulator.python_rollout import PythonFunctions
from ..simulator.references import Function
from .compiler import CompiledCode
from .constants import convert_parameters
from .label_constants import replace_labels_by_indices
from .simulator_functions import SimulatorCode

CHECK_STEP_COUNT = 300
"""The number of steps that are compared when functions are first used."""

_TIMEOUT_SECONDS = 1.0  # Slow functions get fewer steps.
_RTOL = 1e-5  # Single precision needs this much.


class InvalidStep(Exception):
    """Both forms fail alike. The real run reports the error, if it reaches that step."""


def get_check_step_count(code: CompiledCode, case: Hashable) -> int:
    """Return how many steps to compare for `case`, a key of the parameters and the policy.

    The nth distinct case gets ``CHECK_STEP_COUNT // n``, and one that has been checked gets 0.
    """
    if case in code.checked_cases or len(code.checked_cases) >= CHECK_STEP_COUNT:
        return 0
    return CHECK_STEP_COUNT // (len(code.checked_cases) + 1)


@contextmanager
def check_case(code: CompiledCode, case: Hashable) -> Iterator[Callable[[], bool]]:
    """Yield a timeout test, and add `case` to `code.checked_cases` unless the body raises."""
    deadline = time.perf_counter() + _TIMEOUT_SECONDS
    # Numba-only helpers, such as intrinsics, have no Python form to compare with.
    with warnings.catch_warnings(), np.errstate(all="ignore"), suppress(NotImplementedError):
        warnings.simplefilter("ignore")
        yield lambda: time.perf_counter() > deadline
    code.checked_cases.add(case)


def _flatten(value: object) -> list[np.ndarray]:
    """Return the leaves of the nested tuples and lists in `value`, as arrays."""
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in _flatten(part)]
    return [np.asarray(value)]


def _compute_max_magnitude(leaves: list[np.ndarray]) -> float:
    """Return the largest absolute value among the finite floats in `leaves`."""
    magnitudes = (np.abs(leaf) for leaf in leaves if leaf.dtype.kind == "f")
    return max((x.max(initial=0, where=x < np.inf) for x in magnitudes), default=0.0)


def _are_equal(python_result: object, compiled_result: object, arguments: object = None) -> bool:
    """Compare two results: exactly, or within rounding if the call's `arguments` are given."""
    if isinstance(compiled_result, tuple) and isinstance(python_result, np.ndarray):
        python_result = tuple(python_result.flat)  # A compiled `observe` returns a tuple.
    python_leaves, compiled_leaves = _flatten(python_result), _flatten(compiled_result)
    if [leaf.shape for leaf in python_leaves] != [leaf.shape for leaf in compiled_leaves]:
        return False
    for expected, actual in zip(python_leaves, compiled_leaves, strict=True):
        if (expected == actual).all():
            continue
        if arguments is None or actual.dtype.kind != "f" or expected.dtype.kind not in "biuf":
            return False
        # After cancellation, a small result has the absolute error of its large operands.
        atol = 1e-12 * _compute_max_magnitude(_flatten(arguments) + python_leaves)
        if not np.allclose(expected, actual, _RTOL, atol, equal_nan=True):
            return False
    return True


def _get_outcome(call: Callable[[], object]) -> object:
    """Return the result of `call`, or its exception."""
    try:
        return call()
    except NotImplementedError:
        raise
    except Exception as error:
        return error


def _format_outcome(outcome: object) -> str:
    if isinstance(outcome, Exception):
        return f"raised {type(outcome).__name__}: {outcome!s:.150}"
    return f"returned {_format_value(outcome)}"


def _format_value(value: object) -> str:
    with np.printoptions(legacy="1.21", threshold=20):
        return f"{' '.join(repr(value).split()):.100}"


def compare_calls(
    role: str,
    call_python: Callable[[], object],
    call_compiled: Callable[[], object],
    arguments: object,
) -> tuple[Any, Any]:
    """Return the results of `call_python` and `call_compiled`, which both apply `arguments`.

    Raises ValueError if they differ, and `InvalidStep` if both raise.
    """
    expected, actual = _get_outcome(call_python), _get_outcome(call_compiled)
    has_raised = isinstance(expected, Exception), isinstance(actual, Exception)
    if all(has_raised):
        raise InvalidStep
    if isinstance(actual, OverflowError):  # Python's integers are unbounded.
        raise wrap_user_exception(role, actual)
    if any(has_raised) or not _are_equal(expected, actual, arguments):
        context = f" from {_format_value(arguments)}" if arguments else ""
        raise ValueError(
            f"{describe_role(role)} differs when compiled: in Python it "
            f"{_format_outcome(expected)}, but compiled it {_format_outcome(actual)}{context}"
        )
    return expected, actual


class _LockstepRollout:
    """Steps both forms of a simulator. `states` is (Python, compiled), or () between episodes."""

    def __init__(self, code: SimulatorCode, simulator: PythonFunctions) -> None:
        self.code = code
        self.space = simulator.space
        self.parameters = simulator.parameters
        self.compiled_parameters = convert_parameters(simulator.parameters)
        self.start = simulator.start
        self.generator = np.random.default_rng(0)
        self.states: tuple[object, ...] = ()

    def _call_both(
        self,
        role: str,
        python_arguments: tuple[object, ...],
        compiled_arguments: tuple[object, ...],
    ) -> tuple[Any, Any]:
        """Call both forms of the function `role` on one random stream, and compare the results."""
        seed_words = self.generator.integers(1, 2**63, 2)
        actions = self.code.action_arguments
        returns_label = role == "policy" and actions != range(len(actions))

        def call(
            function: Function, arguments: tuple[object, ...], parameters: tuple[object, ...]
        ) -> Any:
            rng = Rng(seed_words)
            rng_arguments = () if role == "observe" else (rng,)
            result = function(*deepcopy(arguments), *rng_arguments, *parameters)
            if rng.words[2]:  # The generator's error code.
                raise ValueError("a draw had invalid arguments")
            return result

        def call_python() -> object:
            result = call(self.code.functions[role], python_arguments, self.parameters)
            result = replace_labels_by_indices(result, actions)
            if returns_label:
                return actions.index(result) if result in actions else -1
            return (result[0], result[1], bool(result[2])) if role == "step" else result

        def call_compiled() -> object:
            result = call(self.code.executables[role], compiled_arguments, self.compiled_parameters)
            if returns_label:
                return result if 0 <= result < len(actions) else -1
            return (result[0], result[1], bool(result[2])) if role == "step" else result

        return compare_calls(role, call_python, call_compiled, python_arguments)

    def _store_states(self, python_state: object, compiled_state: object) -> None:
        """Keep `python_state`, with its Python types, unless rounding has made the two differ."""
        is_equal = _are_equal(python_state, compiled_state)
        self.states = python_state if is_equal else compiled_state, compiled_state

    def _sample_action(self, action_probabilities: np.ndarray) -> int:
        python_arguments, compiled_arguments = ((state,) for state in self.states)
        state_index = 0
        if "observe" in self.code.functions:
            observation = self._call_both("observe", python_arguments, compiled_arguments)[1]
            try:
                state_index = self.space.index(observation)
            except ValueError:
                raise InvalidStep from None
        probabilities = action_probabilities[state_index]
        if "policy" in self.code.functions:
            action = self._call_both("policy", python_arguments, compiled_arguments)[1]
        else:
            action = np.searchsorted(np.cumsum(probabilities), self.generator.random())
        if not 0 <= action < len(self.code.action_arguments) or np.isnan(probabilities[0]):
            raise InvalidStep
        return int(action)

    def step(self, action_probabilities: np.ndarray) -> bool:
        """Take one step under `action_probabilities`, and return whether the episode terminated."""
        if not self.states:
            self._store_states(*(2 * self.start or self._call_both("reset", (), ())))
        action = self._sample_action(action_probabilities)
        python_state, compiled_state = self.states
        python_result, compiled_result = self._call_both(
            "step", (python_state, self.code.action_arguments[action]), (compiled_state, action)
        )
        self._store_states(python_result[0], compiled_result[0])
        return bool(compiled_result[2])


def check_simulator(
    code: SimulatorCode,
    simulator: PythonFunctions,
    action_probabilities: np.ndarray,
    horizon: int,
    case: Hashable,
) -> None:
    """Raise if `code` differs from the Python `simulator` in episodes of up to `horizon` steps.

    Actions come from the "policy" function if there is one, and otherwise from
    `action_probabilities` (states, actions). Each `case` is checked only once.
    """
    if not (step_count := get_check_step_count(code, case)):
        return
    rollout, episode_length = _LockstepRollout(code, simulator), 0
    with check_case(code, case) as has_timed_out:
        for _ in range(step_count):
            try:
                done = rollout.step(action_probabilities)
            except InvalidStep:
                done = True
            episode_length += 1
            if done or episode_length == horizon:
                rollout.states = ()
                episode_length = 0
            if has_timed_out():
                break
