"""Extends a scalar draw to NumPy's semantics: a `size`, and broadcasting over array arguments.

Each helper runs as plain Python, and has a compiled implementation for each type of argument.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ..compiler.jit import INLINE_OVERLOAD_OPTIONS

type ScalarOrArray = Any
"""A scalar, a sequence or an array. Which one depends on the types in the user's call."""

type Shape = int | tuple[int, ...]
type Draw = Callable[..., object]
"""A function that returns one random scalar."""


def overload_by_type[Function: Callable[..., object]](
    select_implementation: Callable[..., Callable[..., object]],
) -> Callable[[Function], Function]:
    """Overload the decorated function with ``select_implementation(*argument_types)``.

    An ``if`` would not work: Numba types both of its branches, and here their types differ.
    """

    def register(function: Function) -> Function:
        overload(function, **INLINE_OVERLOAD_OPTIONS)(select_implementation)
        return function

    return register


def is_none(numba_type: types.Type) -> bool:
    """Return whether `numba_type` is the type of None, or of an omitted argument."""
    return isinstance(numba_type, types.NoneType | types.Omitted)


def _is_array_like(numba_type: types.Type) -> bool:
    return isinstance(numba_type, types.Array | types.List | types.BaseTuple)


@overload_by_type(
    lambda x: (
        (lambda x: np.asarray(x).astype(np.float64)) if _is_array_like(x) else (lambda x: float(x))
    )
)
def as_float(x: ScalarOrArray) -> ScalarOrArray:
    """Return `x` as a float, or as an array of float64."""
    return np.asarray(x, np.float64) if np.ndim(x) else float(x)


@overload_by_type(
    lambda x: (
        (lambda x: np.asarray(x).astype(np.int64)) if _is_array_like(x) else (lambda x: int(x))
    )
)
def as_integer(x: ScalarOrArray) -> ScalarOrArray:
    """Return `x` as an int, or as an array of int64."""
    return np.asarray(x, np.int64) if np.ndim(x) else int(x)


def _overload_get_shape(arguments: types.BaseTuple, size: types.Type) -> Callable[..., object]:
    if not is_none(size):
        return lambda arguments, size: size
    if not arguments:
        return lambda arguments, size: ()
    if not _is_array_like(arguments[0]):
        return lambda arguments, size: _get_shape(arguments[1:], None)
    return lambda arguments, size: np.broadcast_shapes(
        arguments[0].shape, _get_shape(arguments[1:], None)
    )


@overload_by_type(_overload_get_shape)
def _get_shape(arguments: tuple[ScalarOrArray, ...], size: Shape | None) -> Shape:
    """Return `size`, or if it is None, the broadcast shape of `arguments`."""
    return np.broadcast_shapes(*map(np.shape, arguments)) if size is None else size


def _overload_get_elements(
    arguments: types.BaseTuple, shape: types.Type, index: types.Type
) -> Callable[..., object]:
    if not any(map(_is_array_like, arguments)):
        return lambda arguments, shape, index: arguments
    if not _is_array_like(arguments[0]):
        return lambda arguments, shape, index: (
            arguments[:1] + _get_elements(arguments[1:], shape, index)
        )
    return lambda arguments, shape, index: (
        (np.broadcast_to(arguments[0], shape)[index],) + _get_elements(arguments[1:], shape, index)  # noqa: RUF005
    )


@overload_by_type(_overload_get_elements)
def _get_elements(
    arguments: tuple[ScalarOrArray, ...], shape: tuple[int, ...], index: tuple[int, ...]
) -> tuple[object, ...]:
    """Return the element at `index` of each of `arguments`, once broadcast to `shape`."""
    return tuple(np.broadcast_to(x, shape)[index] if np.ndim(x) else x for x in arguments)


def _draw_scalar(
    draw: Draw, arguments: tuple[ScalarOrArray, ...], dtype: type, size: None
) -> object:
    return draw(*arguments)


def _draw_array(
    draw: Draw, arguments: tuple[ScalarOrArray, ...], dtype: type, size: Shape | None
) -> np.ndarray:
    samples: np.ndarray = np.empty(_get_shape(arguments, size), dtype)
    for index in np.ndindex(samples.shape):
        samples[index] = draw(*_get_elements(arguments, samples.shape, index))
    return samples


@overload_by_type(
    lambda draw, arguments, dtype, size: (
        _draw_scalar if is_none(size) and not any(map(_is_array_like, arguments)) else _draw_array
    )
)
def broadcast_draw(
    draw: Draw, arguments: tuple[ScalarOrArray, ...], dtype: type, size: Shape | None
) -> ScalarOrArray:
    """Return ``draw(*arguments)``, or an array of `dtype` for a `size` or any array argument."""
    is_scalar = size is None and not any(isinstance(x, np.ndarray) for x in arguments)
    return draw(*arguments) if is_scalar else _draw_array(draw, arguments, dtype, size)
