"""Replacements for Python and NumPy functions that Numba lacks or implements differently.

`ir_rewriter` substitutes them in user functions only, so other Numba code is not affected. A
function with no body is implemented by the overload that follows it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from ...kernels.compiler.internals import BaseContext, cgutils, to_fixed_tuple
from ...kernels.compiler.jit import INLINE_OVERLOAD_OPTIONS
from ..simulator.references import Function


def flat(array: Any) -> Any:
    """``array.flat`` as a view, whose bounds are checked like any array's."""


@overload(flat, strict=False)
def _overload_flat(array: types.Type) -> Function | None:
    if isinstance(array, types.Array) and array.layout == "C":
        return lambda array: array.reshape(array.size)
    return None


def as_float(value: Any) -> Any:
    """``float``, which also takes a bool."""


@overload(as_float, **INLINE_OVERLOAD_OPTIONS)
def _overload_as_float(value: types.Type) -> Function | None:
    if isinstance(value, types.Boolean):
        return lambda value: 1.0 if value else 0.0
    return lambda value: float(value)


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """``np.clip``, which also takes a number."""


@overload(clip, **INLINE_OVERLOAD_OPTIONS)
def _overload_clip(a: types.Type, a_min: types.Type, a_max: types.Type) -> Function | None:
    if isinstance(a, types.Array):
        return lambda a, a_min, a_max: np.clip(a, a_min, a_max)
    if isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: max(a, a_min)
    if isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: min(a, a_max)
    return lambda a, a_min, a_max: min(max(a, a_min), a_max)


@register_jitable
def any_of(items: Any) -> bool:
    """``any``, for any iterable."""
    result = False
    for item in items:
        result |= bool(item)
    return result


@register_jitable
def all_of(items: Any) -> bool:
    """``all``, for any iterable."""
    result = True
    for item in items:
        result &= bool(item)
    return result


def as_array(value: Any) -> Any:
    """Convert a list or tuple of numbers to an array, as NumPy does. Other values are unchanged."""


@overload(as_array, **INLINE_OVERLOAD_OPTIONS)
def _overload_as_array(value: types.Type) -> Function | None:
    if isinstance(value, types.List | types.BaseTuple):
        parts = [value.dtype] if isinstance(value, types.List) else list(value)
        if parts and all(isinstance(part, types.Number | types.Boolean) for part in parts):
            return lambda value: np.array(value)
    return lambda value: value


def dot(a: Any, b: Any) -> Any:
    """``np.dot`` and ``@``. Numba's versions call BLAS, which takes only floats."""


@overload(dot, strict=False)
def _overload_dot(a: types.Type, b: types.Type) -> Function | None:
    def multiply_vectors(a: Any, b: Any) -> Any:
        if len(a) != len(b):
            raise ValueError("a product's arrays do not have matching shapes")
        total = 0
        for index in range(len(a)):
            total += a[index] * b[index]
        return total

    def multiply_matrix_vector(a: Any, b: Any) -> Any:
        return np.array([dot(row, b) for row in a])

    def multiply_matrices(a: Any, b: Any) -> Any:
        entries = [dot(row, column) for row in a for column in b.T]
        return np.array(entries).reshape(len(a), b.shape[1])

    implementations = {
        (1, 1): multiply_vectors,
        (2, 1): multiply_matrix_vector,
        (1, 2): lambda a, b: dot(b.T, a),
        (2, 2): multiply_matrices,
    }
    return implementations.get((getattr(a, "ndim", 0), getattr(b, "ndim", 0)))


def check_exponent(base: Any, exponent: Any) -> None:
    """Precedes a power. Numba would round a negative power of an integer to 0."""


@overload(check_exponent, **INLINE_OVERLOAD_OPTIONS)
def _overload_check_exponent(base: types.Type, exponent: types.Type) -> Function | None:
    def check_integer(base: Any, exponent: Any) -> None:
        if np.any(exponent < 0):
            raise ValueError("a compiled negative power needs a float, as in 2.0 ** -k")

    numba_types = (getattr(numba_type, "dtype", numba_type) for numba_type in (base, exponent))
    if all(isinstance(numba_type, types.Integer | types.Boolean) for numba_type in numba_types):
        return check_integer
    return lambda base, exponent: None


@intrinsic
def check_class(_: object, value: types.Type) -> Any:
    """Precedes ``isinstance``, which Numba evaluates before `inference` could see it."""
    return types.none(value), lambda context, *_: context.get_dummy_value()


@intrinsic
def check_assigned(_: object, is_assigned: types.Type) -> Any:
    """Precedes a read of a variable that some path leaves unassigned. Numba would read 0."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
    ) -> ir.Value:
        with builder.if_then(builder.not_(values[0]), likely=False):
            message = "a local variable was read before it was assigned"
            context.call_conv.return_user_exc(builder, UnboundLocalError, (message,))
        return context.get_dummy_value()

    return types.none(types.boolean), lower


@intrinsic
def as_int(_: object, value: types.Type) -> Any:
    """``int``, whose result is int64 for any number. `CheckedLower` emits it with a range check."""
    value = value.type if isinstance(value, types.Optional) else value
    if isinstance(value, types.Integer | types.Boolean | types.Float | types.IntEnumMember):
        return types.int64(value), lambda *_: None
    return None


def add_items(iterable: Any, start: Any = 0) -> Any:
    """``sum``. It is compiled as a user's helper is, so its additions are checked."""
    for item in as_uniform(iterable):
        start = start + item
    return start


def sort_stably(iterable: Any, key: Any, reverse: bool = False) -> Any:
    """``sorted`` with a `key`. Numba's sort is not stable."""
    items, sign = list(iterable), -1 if reverse else 1
    keys = sorted([(key(item), sign * index) for index, item in enumerate(items)], reverse=reverse)
    return [items[sign * index] for _, index in keys]


def sort_in_place(items: Any, sort: Any, key: Any, reverse: bool = False) -> None:
    """``items.sort`` with a `key`. `sort` is the compiled `sort_stably`."""
    items[:] = sort(items, key, reverse)


@intrinsic
def as_uniform(typing_context: Any, items: types.Type) -> Any:
    """Casts a tuple of mixed numbers to one type, so that a loop can iterate over it."""
    numba_type = items
    if isinstance(items, types.BaseTuple) and (
        dtype := typing_context.unify_types(*items or [types.int64])
    ):
        numba_type = types.UniTuple(types.unliteral(dtype), len(items))

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
    ) -> ir.Value:
        if isinstance(items, types.BaseTuple):
            parts = zip(cgutils.unpack_tuple(builder, values[0]), items, strict=True)
            values = [
                context.make_tuple(
                    builder,
                    numba_type,
                    [context.cast(builder, *x, numba_type.dtype) for x in parts],
                )
            ]
        if context.enable_nrt:
            context.nrt.incref(builder, numba_type, values[0])
        return values[0]

    return numba_type(items), lower


def as_tuple(items: Any, state: Any) -> Any:
    """``tuple(items)``. A compiled tuple has a fixed length, which is taken from the `state`."""


@overload(as_tuple, **INLINE_OVERLOAD_OPTIONS)
def _overload_as_tuple(items: types.Type, state: types.Type) -> Function | None:
    if isinstance(items, types.BaseTuple):
        return lambda items, state: items[:]
    if not isinstance(state, types.BaseTuple):
        return None
    length = len(state)

    def convert(items: Any, state: Any) -> Any:
        if len(items) != length:
            raise ValueError(
                "a compiled tuple() must be as long as the state; write (x[0], x[1]) instead"
            )
        return to_fixed_tuple(np.asarray(items), length)

    return convert


@intrinsic(prefer_literal=True)
def replace_field(_: object, record: types.Type, name: types.Type, value: types.Type) -> Any:
    """A NamedTuple's ``_replace``, for one field."""
    if getattr(name, "literal_value", None) not in getattr(record, "fields", ()):
        return None
    index = record.fields.index(name.literal_value)
    numba_types = list(record)
    numba_types[index] = types.unliteral(value)
    result = types.BaseTuple.from_types(numba_types, record.instance_class)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
    ) -> ir.Value:
        parts = [builder.extract_value(values[0], k) for k in range(len(numba_types))]
        parts[index] = values[2]
        new_record = context.make_tuple(builder, result, parts)
        if context.enable_nrt:
            context.nrt.incref(builder, result, new_record)
        return new_record

    return result(record, name, numba_types[index]), lower
