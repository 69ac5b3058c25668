"""Argument validation. A check raises TypeError or ValueError, or returns the normalized value.

`name` is always the argument's name in the error message.
"""

import os
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import TypeGuard, cast

import numpy as np
lazy import pandas as pd

from ..kernels.step_buffer import MAX_REWARD

MAX_EPISODES = 10**15
"""Counts are float64, which is exact up to 9e15."""
MAX_RESULT_BYTES = 1 << 33

_DEFAULT_ARGUMENTS = {"gamma": 1, "estimator": "weighted", "explore": "uniform"}  # Others are None.
_SUM_TOLERANCE = 1e-5  # Allows for float32 rounding.


def check_number(name: str, value: object) -> float:
    """Return `value` as a float. It must be a real number other than a bool."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = MAX_EPISODES) -> int:
    """Return `value` as an int from `minimum` to `maximum`. It may be a float such as 1e8."""
    is_integral = isinstance(value, Integral) and not isinstance(value, bool)
    is_integral = is_integral or check_number(name, value).is_integer()
    number = cast("float", value)
    if not is_integral or not minimum <= number <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value}")
    return int(number)


def check_horizon(value: object, name: str = "horizon") -> int | None:
    """Return `value` as a positive step count, or None for no limit."""
    return None if value is None else check_integer(name, value)


def check_unit_interval(name: str, value: object) -> float:
    """Return `value` as a float in [0, 1]."""
    number = check_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return number


def check_boolean(name: str, value: object) -> bool:
    """Return `value` as a bool. A string is rejected, since "no" would count as true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(name: str, value: object, options: Collection[str]) -> str:
    """Return `value`, which must be one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def list_non_default_arguments(arguments: Mapping[str, object]) -> list[str]:
    """Return the names of those `arguments` of a public function that differ from the defaults."""
    return [
        name
        for name, value in arguments.items()
        if not isinstance(value, str | Real | None) or value != _DEFAULT_ARGUMENTS.get(name)
    ]


def check_default_arguments(context: str, arguments: Mapping[str, object]) -> None:
    """Raise ValueError if any of `arguments`, which do not apply to `context`, is not default."""
    if names := list_non_default_arguments(arguments):
        raise ValueError(f"{names[0]}= does not apply to {context}")


def resolve_seed(seed: object) -> int:
    """Return `seed` as an int, or for None a random 53-bit seed, which JSON can hold exactly."""
    if seed is None:
        return int.from_bytes(os.urandom(7)) >> 3
    return check_integer("seed", seed, 0, 2**128)


def is_pandas(value: object) -> TypeGuard[pd.Series | pd.DataFrame]:
    """Return whether `value` is a Series or a DataFrame, without importing pandas."""
    return hasattr(value, "iloc")


def _sort_by_integer_labels(name: str, table: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    """Return `table` with each axis sorted. Its labels must be a permutation of 0 to n - 1."""
    for axis, labels in enumerate(table.axes):
        if set(labels) != set(range(len(labels))):
            raise ValueError(
                f"the labels of {name} must be the integers 0 to {len(labels) - 1}, not "
                f"{list(labels)!r:.80}; to index by position, pass its .to_numpy()"
            )
        table = table.sort_index(axis=1 if axis else 0)
    return table


def check_numeric_array(name: str, value: object) -> np.ndarray:
    """Return `value` as an array of real numbers, keeping its dtype. pandas is read by label."""
    if is_pandas(value):
        value = _sort_by_integer_labels(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {value!r:.80}")
    return array


def check_distributions(
    probabilities: np.ndarray, rows: np.ndarray, describe: Callable[[int], str]
) -> np.ndarray:
    """Return `probabilities` renormalized. Those of each row must sum to 1, up to rounding.

    `rows` holds the row index of each probability, and `describe` names a row in an error message.
    """
    totals = np.bincount(rows, probabilities)[rows]
    if not probabilities.min(initial=0) >= 0:
        index = np.argmin(probabilities >= 0)
        invalid = probabilities[index]
        invalid_text = "NaN" if np.isnan(invalid) else f"a negative, {invalid:g}"
        raise ValueError(f"{describe(int(rows[index]))} include {invalid_text}")
    has_wrong_sum = np.abs(totals - 1) > _SUM_TOLERANCE
    if has_wrong_sum.any():
        index = np.argmax(has_wrong_sum)
        raise ValueError(f"{describe(int(rows[index]))} sum to {totals[index]:.7g}, not 1")
    # Rows within float64 rounding of 1 are unchanged, which makes this function idempotent.
    return probabilities / np.where(np.abs(totals - 1) > 1e-12, totals, 1)


def check_rewards(values: np.ndarray, describe: Callable[[int], str], hint: str = "") -> None:
    """Raise ValueError if a reward in `values` is NaN or exceeds MAX_REWARD in magnitude.

    `describe` names the reward at an index. `hint` ends the message if that reward is negative.
    """
    if not (values.min(initial=0) >= -MAX_REWARD and values.max(initial=0) <= MAX_REWARD):
        index = int(np.argmin(np.abs(values) <= MAX_REWARD))
        invalid_text = "NaN" if np.isnan(values[index]) else f"{values[index]:g}"
        raise ValueError(
            f"the reward {describe(index)} is {invalid_text}; "
            f"it must be finite, within ±{MAX_REWARD:g}" + (hint if values[index] < 0 else "")
        )


def check_memory_limit(description: str, byte_count: float, hint: str) -> None:
    """Raise ValueError, with `description` and `hint`, if `byte_count` exceeds MAX_RESULT_BYTES."""
    if byte_count > MAX_RESULT_BYTES:
        raise ValueError(
            f"{description} would need {byte_count / 2**30:,.0f} GiB of memory, "
            f"and the limit is {MAX_RESULT_BYTES >> 30} GiB; {hint}"
        )


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`. If it is missing, the error names the `extra` that provides it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module_name}: install it, or install fastmc with its extra [{extra}]"
        ) from error
