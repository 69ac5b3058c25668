"""The `rng` argument of a simulator's functions, with the methods of `numpy.random.Generator`.

Each method is written once, as a function ``_name`` with `_rng_method`. Numba compiles it for
kernels, and it also runs as plain Python on an `Rng`, where it gives the same draws.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numba import types
from numba.extending import NativeValue, overload, overload_method, typeof_impl, unbox

from ..compiler.internals import as_dtype
from ..compiler.jit import INLINE_OVERLOAD_OPTIONS, Index
from . import draws
from .broadcasting import (
    ScalarOrArray,
    Shape,
    as_float,
    as_integer,
    broadcast_draw,
    is_none,
    overload_by_type,
)
from .draws import RNG, RngState, RngType


class Rng:
    """An `rng` for plain Python. `words` (3,) holds the generator's state and the error code."""

    def __init__(self, words: Sequence[Index] | np.ndarray) -> None:
        self.words = np.array([words[0], words[1], 0], np.uint64)
        self.address = self.words.ctypes.data


typeof_impl.register(Rng)(lambda *_: RNG)


@unbox(RngType)
def _unbox_rng(rng_type: RngType, rng: object, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(rng, "address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(c.builder.bitcast(pointer, c.context.get_value_type(rng_type)))


def _make_identity_overload(function: Callable[..., object]) -> Callable[..., object]:
    """Return an overload whose implementation is `function` itself, for all argument types."""
    return wraps(function)(lambda *_, **__: function)


def _rng_method[Function: Callable[..., object]](function: Function) -> Function:
    """Add `function`, without its leading underscore, as a method of `Rng` and of `RngType`."""
    name = function.__name__.lstrip("_")
    setattr(Rng, name, function)
    overload_method(RngType, name, **INLINE_OVERLOAD_OPTIONS)(_make_identity_overload(function))
    return function


def _jitable[Function: Callable[..., object]](function: Function) -> Function:
    """Let the compiled methods call `function`."""
    overload(function, **INLINE_OVERLOAD_OPTIONS)(_make_identity_overload(function))
    return function


@_rng_method
def _random(rng: RngState, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.random, (rng,), np.float64, size)


@_jitable
def _draw_int64(rng: RngState, low: int, stop: int) -> np.int64:
    """Return an `np.int64`, as NumPy does. Unlike an int's, its comparisons add as a logical or."""
    return np.int64(draws.integer_between(rng, low, stop))


@overload_by_type(
    lambda dtype: (lambda dtype: np.int64) if is_none(dtype) else (lambda dtype: dtype)
)
def _resolve_dtype(dtype: type | None) -> type:
    return np.int64 if dtype is None else dtype


@overload_by_type(
    lambda low, high: (
        (lambda low, high: (0, low)) if is_none(high) else (lambda low, high: (low, high))
    )
)
def _resolve_bounds(
    low: ScalarOrArray, high: ScalarOrArray | None
) -> tuple[ScalarOrArray, ScalarOrArray]:
    return (0, low) if high is None else (low, high)


def _get_integer_limits(dtype: type) -> tuple[int, int]:
    """Return the minimum and maximum of an integer or bool `dtype`, clipped to int64."""
    if np.dtype(dtype) == np.bool_:
        return 0, 1
    return np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(np.int64).max)


def _make_bounds_check(dtype: type) -> Callable[..., None]:
    """Return a function that raises NumPy's errors for bounds that `dtype` cannot represent."""
    minimum, maximum = _get_integer_limits(dtype)
    low_message, high_message = (
        f"{name} is out of bounds for {np.dtype(dtype)}" for name in ("low", "high")
    )

    def check_bounds(low: ScalarOrArray, stop: ScalarOrArray, dtype: type) -> None:
        if np.any(low < minimum):
            raise ValueError(low_message)
        if np.any(stop - 1 > maximum):
            raise ValueError(high_message)

    return check_bounds


@overload_by_type(
    lambda low, stop, dtype: (
        (lambda low, stop, dtype: None)
        if is_none(dtype)
        else _make_bounds_check(as_dtype(dtype.dtype))
    )
)
def _check_bounds(low: ScalarOrArray, stop: ScalarOrArray, dtype: type | None) -> None:
    if dtype is not None:
        _make_bounds_check(dtype)(low, stop, dtype)


@overload_by_type(
    lambda values, dtype: (
        (lambda values, dtype: values)
        if is_none(dtype) or isinstance(values, types.Array)
        else (lambda values, dtype: dtype(values))
    )
)
def _cast_scalar(values: ScalarOrArray, dtype: type | None) -> ScalarOrArray:
    """Return a single draw as `dtype`. An array of draws already has that type."""
    if dtype is None or np.ndim(values):
        return values
    return dtype(values) if dtype in (int, bool) else np.dtype(dtype).type(values)


@_rng_method
def _integers(
    rng: RngState,
    low: ScalarOrArray,
    high: ScalarOrArray | None = None,
    size: Shape | None = None,
    dtype: type | None = None,
    endpoint: bool = False,
) -> ScalarOrArray:
    lower, upper = _resolve_bounds(low, high)
    arguments = rng, as_integer(lower), as_integer(upper) + endpoint
    _check_bounds(arguments[1], arguments[2], dtype)
    return _cast_scalar(broadcast_draw(_draw_int64, arguments, _resolve_dtype(dtype), size), dtype)


@_rng_method
def _uniform(
    rng: RngState, low: ScalarOrArray = 0.0, high: ScalarOrArray = 1.0, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.uniform, (rng, as_float(low), as_float(high)), np.float64, size)


@_rng_method
def _triangular(
    rng: RngState,
    left: ScalarOrArray,
    mode: ScalarOrArray,
    right: ScalarOrArray,
    size: Shape | None = None,
) -> ScalarOrArray:
    arguments = rng, as_float(left), as_float(mode), as_float(right)
    return broadcast_draw(draws.triangular, arguments, np.float64, size)


@_rng_method
def _standard_normal(rng: RngState, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.normal, (rng, 0.0, 1.0), np.float64, size)


@_rng_method
def _normal(
    rng: RngState, loc: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.normal, (rng, as_float(loc), as_float(scale)), np.float64, size)


@_rng_method
def _lognormal(
    rng: RngState, mean: ScalarOrArray = 0.0, sigma: ScalarOrArray = 1.0, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.lognormal, (rng, as_float(mean), as_float(sigma)), np.float64, size)


@_rng_method
def _exponential(
    rng: RngState, scale: ScalarOrArray = 1.0, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.exponential, (rng, as_float(scale)), np.float64, size)


@_rng_method
def _gamma(
    rng: RngState, shape: ScalarOrArray, scale: ScalarOrArray = 1.0, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.gamma, (rng, as_float(shape), as_float(scale)), np.float64, size)


@_rng_method
def _beta(
    rng: RngState, a: ScalarOrArray, b: ScalarOrArray, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.beta, (rng, as_float(a), as_float(b)), np.float64, size)


@_rng_method
def _weibull(rng: RngState, a: ScalarOrArray, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.weibull, (rng, as_float(a)), np.float64, size)


@_rng_method
def _pareto(rng: RngState, a: ScalarOrArray, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.pareto, (rng, as_float(a)), np.float64, size)


@_rng_method
def _geometric(rng: RngState, p: ScalarOrArray, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.geometric, (rng, as_float(p)), np.int64, size)


@_rng_method
def _poisson(rng: RngState, lam: ScalarOrArray = 1.0, size: Shape | None = None) -> ScalarOrArray:
    return broadcast_draw(draws.poisson, (rng, as_float(lam)), np.int64, size)


@_rng_method
def _binomial(
    rng: RngState, n: ScalarOrArray, p: ScalarOrArray, size: Shape | None = None
) -> ScalarOrArray:
    return broadcast_draw(draws.binomial, (rng, as_integer(n), as_float(p)), np.int64, size)


# Below, as in NumPy, the population `a` is a sequence, or an integer that means ``arange(a)``.


def _is_integer(numba_type: types.Type) -> bool:
    return isinstance(numba_type, types.Integer)


@overload_by_type(lambda a: (lambda a: a) if _is_integer(a) else (lambda a: len(a)))
def _get_population_size(a: ScalarOrArray) -> int:
    return int(a) if np.ndim(a) == 0 else len(a)


@overload_by_type(
    lambda a, index: (lambda a, index: index) if _is_integer(a) else (lambda a, index: a[index])
)
def _get_item(a: ScalarOrArray, index: Index) -> ScalarOrArray:
    """Return item `index` of `a`. As in NumPy, a number in a list becomes a NumPy scalar."""
    if np.ndim(a) == 0:
        return index
    return np.asarray(a)[index] if np.ndim(a) == 1 else a[index]


def _overload_as_array(a: types.Type) -> Callable[..., object]:
    if _is_integer(a):
        return lambda a: np.arange(a)
    return (lambda a: a) if isinstance(a, types.Array) else (lambda a: np.array(list(a)))


@overload_by_type(_overload_as_array)
def _as_array(a: ScalarOrArray) -> np.ndarray:
    return np.arange(a, dtype=np.int64) if np.ndim(a) == 0 else np.asarray(a)


@overload_by_type(lambda p: (lambda p: np.array(p)) if isinstance(p, types.List) else (lambda p: p))
def _as_probabilities(p: ScalarOrArray) -> np.ndarray:
    return np.array(p, np.float64)


@_jitable
def _sample_index(rng: RngState, count: int, p: ScalarOrArray | None) -> Index:
    """Return an index below `count`, with the probabilities `p`, or uniformly if `p` is None."""
    if p is None:
        return draws.uniform_index(rng, count)
    else:
        return draws.weighted_index(rng, count, _as_probabilities(p))


@_jitable
def _sample_without_replacement(
    rng: RngState, count: int, p: ScalarOrArray | None, indices: np.ndarray
) -> None:
    """Fill `indices` with distinct draws of `_sample_index`."""
    if p is None:
        remaining = np.arange(count)
        for position in range(len(indices)):
            selected = draws.uniform_index(rng, count - position)
            if position < count:
                indices[position] = remaining[selected]
                remaining[selected] = remaining[count - position - 1]
    else:
        probabilities = _as_array(p) * 1.0
        for position in range(len(indices)):
            indices[position] = draws.weighted_index(rng, count, probabilities)
            probabilities[indices[position]] = 0
            probabilities /= max(probabilities.sum(), 1e-300)


def _choose_item(
    rng: RngState, a: ScalarOrArray, replace: bool, p: ScalarOrArray | None, size: Shape | None
) -> ScalarOrArray:
    return _get_item(a, _sample_index(rng, _get_population_size(a), p))


def _choose_array(
    rng: RngState, a: ScalarOrArray, replace: bool, p: ScalarOrArray | None, size: Shape
) -> np.ndarray:
    count = _get_population_size(a)
    shape = np.empty(size, np.bool_).shape
    indices = np.zeros(np.empty(size, np.bool_).size, np.int64)
    if replace:
        for position in range(len(indices)):
            indices[position] = _sample_index(rng, count, p)
    else:
        _sample_without_replacement(rng, count, p, indices)
    items = _as_array(a)
    return items[indices].reshape(shape + items.shape[1:])


@overload_by_type(lambda rng, a, replace, p, size: _choose_item if is_none(size) else _choose_array)
def _choose(
    rng: RngState, a: ScalarOrArray, replace: bool, p: ScalarOrArray | None, size: Shape | None
) -> ScalarOrArray:
    if size is None:
        return _choose_item(rng, a, replace, p, size)
    return _choose_array(rng, a, replace, p, size)


@_rng_method
def _choice(
    rng: RngState,
    a: ScalarOrArray,
    size: Shape | None = None,
    replace: bool = True,
    p: ScalarOrArray | None = None,
) -> ScalarOrArray:
    return _choose(rng, a, replace, p, size)


def _overload_copy_item(item: types.Type) -> Callable[..., object]:
    return (lambda item: item.copy()) if isinstance(item, types.Array) else (lambda item: item)


@overload_by_type(_overload_copy_item)
def _copy_item(item: ScalarOrArray) -> ScalarOrArray:
    """Return `item`, copied if it is an array: a row is a view, which a swap would overwrite."""
    return item.copy() if isinstance(item, np.ndarray) else item


@_rng_method
def _shuffle(rng: RngState, x: ScalarOrArray) -> None:
    """Shuffle `x` in place along its first axis, by the Fisher-Yates algorithm."""
    for last in range(len(x) - 1, 0, -1):
        other = draws.uniform_index(rng, last + 1)
        item = _copy_item(x[last])
        x[last] = x[other]
        x[other] = item


@_rng_method
def _permutation(rng: RngState, x: ScalarOrArray) -> np.ndarray:
    shuffled = _as_array(x).copy()
    rng.shuffle(shuffled)  # type: ignore[attr-defined]  # `_rng_method` adds it.
    return shuffled
