"""Finds the classes of an operation's result, by applying it in Python to sample operands."""

import warnings
from collections.abc import Callable
from itertools import product

import numpy as np
from numba import types

from .classes import (
    Classes,
    describe_type,
    describe_value,
    get_number_classes,
    make_array,
    merge_classes,
)
from .unsupported_operations import Operand

_DEFAULT_CLASSES = {bool, int, float, np.int64, np.float64}


def has_non_default_dtypes(value: Classes) -> bool:
    """Whether `value` may hold NumPy scalars that do not compute as int64 and float64 do."""
    return not get_number_classes(value) <= _DEFAULT_CLASSES


def _make_samples(operand: Operand) -> list[object]:
    """Return a value of each class that `operand` may have, in which every number is 1."""
    classes, numba_type = operand
    numba_type = getattr(numba_type, "this", numba_type)
    if isinstance(numba_type, types.NumberClass | types.DType):
        return [np.dtype(numba_type.dtype.name)]
    numbers = [cls(1) for cls in sorted(get_number_classes(classes), key=str)]
    if isinstance(numba_type, types.Array):
        arrays = [np.full((2,) * numba_type.ndim, number) for number in numbers]
        return list(arrays)
    if isinstance(numba_type, types.List | types.BaseTuple):
        return [[number] * 2 for number in numbers]
    return numbers if classes else [None]


def apply_to_samples(
    function: Callable[..., object], operands: list[Operand], keywords: dict[str, Operand]
) -> Classes:
    """Return the classes of what `function` returns. An exception for any sample propagates."""
    results = []
    with warnings.catch_warnings(action="ignore"):
        for sample in product(*map(_make_samples, [*operands, *keywords.values()])):
            keyword_values = dict(zip(keywords, sample[len(operands) :], strict=True))
            results.append(describe_value(function(*sample[: len(operands)], **keyword_values)))
    return merge_classes(results)


def infer_numpy_call(
    function: Callable[..., object],
    operands: list[Operand],
    keywords: dict[str, Operand],
    numba_type: types.Type,
) -> Classes:
    """Return the classes of the result of NumPy's `function`, which Numba types as `numba_type`."""
    is_non_default = any(has_non_default_dtypes(x) for x, _ in (*operands, *keywords.values()))
    if is_non_default and isinstance(numba_type, types.Array | types.Number | types.Boolean):
        try:
            result = apply_to_samples(function, operands, keywords)
        except Exception:  # The samples are not valid arguments, as a shape or an axis may not be.
            return describe_type(numba_type, from_numpy=True)
        return make_array(get_number_classes(result), getattr(numba_type, "ndim", 0))
    return describe_type(numba_type, from_numpy=True)
