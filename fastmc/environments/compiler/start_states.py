"""Converts a call's `start` to a kernel argument, and copies it into each episode's state.

Each episode needs a copy, since `step` may mutate the arrays of a state.
"""

from numbers import Real
from typing import Any

import numpy as np
from numba import types

from ...kernels.compiler.internals import as_dtype
from ..simulator.references import Function


def get_argument_type(state_type: types.Type) -> types.Type:
    """Return the type in which Python passes a state of `state_type`. Lists become arrays."""
    if isinstance(state_type, types.BaseTuple):
        return types.Tuple.from_types([get_argument_type(part) for part in state_type])
    if isinstance(state_type, types.List):
        item_type = get_argument_type(state_type.dtype)
        if isinstance(item_type, types.Array):
            return types.Array(item_type.dtype, 1 + item_type.ndim, "C")
        return types.Array(item_type, 1, "C")
    if isinstance(state_type, types.Array):
        return state_type.copy(layout="C", readonly=False)
    return state_type


def convert_start(start: Any, argument_type: types.Type) -> object:
    """Return `start` as a value of `argument_type`, which is from `get_argument_type`."""
    if isinstance(argument_type, types.BaseTuple):
        if isinstance(start, tuple | list) and len(start) == len(argument_type):
            return tuple(map(convert_start, start, argument_type, strict=False))
        expected = f"{len(argument_type)} parts"
    else:
        ndim = getattr(argument_type, "ndim", 0)
        dtype = as_dtype(getattr(argument_type, "dtype", argument_type))
        is_numeric = isinstance(start, Real | np.bool_ | np.ndarray | list | tuple)
        if is_numeric and np.ndim(start) == ndim:
            array = np.array(start, dtype, order="C")
            if dtype.kind == "f" or np.array_equal(array, start):
                return array[()]
        expected = f"a {ndim}-d array of {dtype}" if ndim else f"one {dtype}"
    raise ValueError(f"start must be a complete state: it has {start!r:.80} for {expected}")


def make_state_copier(state_type: types.Type) -> Function:
    """Return a compilable function that makes a new `state_type` from `convert_start`'s result."""
    if isinstance(state_type, types.Array):
        return lambda start: start.copy()
    if isinstance(state_type, types.List):
        copy_item = make_state_copier(state_type.dtype)
        return lambda start: [copy_item(item) for item in start]
    if isinstance(state_type, types.BaseNamedTuple):
        tuple_class = state_type.instance_class
        copy_parts = make_state_copier(types.Tuple(list(state_type)))
        return lambda start: tuple_class(*copy_parts(start))
    if not isinstance(state_type, types.BaseTuple) or not len(state_type):
        return lambda start: start
    # Numba cannot loop over a heterogeneous tuple, so recurse on its tail.
    copy_first = make_state_copier(state_type[0])
    copy_rest = make_state_copier(types.Tuple(list(state_type)[1:]))
    return lambda start: (copy_first(start[0]), *copy_rest(start[1:]))
