"""Compile-time objects: the base class of sources, estimators, update rules and programs.

A `Static` is a frozen dataclass whose value is part of its Numba type, like a C++ template
argument. In a kernel its bool and int attributes are literals, its `inline` methods are direct
calls, and the object itself takes no space. So a kernel contains only the code of the objects that
it was specialized for.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from types import MethodType

from llvmlite import ir
from numba import types
from numba.extending import models, register_model, typeof_impl

from .internals import (
    AbstractTemplate,
    AttributeTemplate,
    BaseContext,
    Signature,
    infer_getattr,
    lower_constant,
    lower_getattr_generic,
    signature,
)
from .jit import inline
from .linking import LateBoundFunction


@dataclass(frozen=True)
class Static:
    """A compile-time object. Its ``repr`` is a cache key, so it must determine the behavior."""

    def list_children(self) -> list[Static]:
        """Return the `Static` objects in the fields, including those inside tuples."""
        values = [getattr(self, field.name) for field in fields(self)]
        items = chain(*(value if isinstance(value, tuple) else [value] for value in values))
        return [item for item in items if isinstance(item, Static)]

    def get_type_key(self) -> str:
        """Return the key of the Numba type, for which helpers are lowered.

        It is the ``repr``. A subclass may omit whatever only its late-bound functions depend on.
        """
        key = repr(self)
        for child in self.list_children():
            key = key.replace(repr(child), child.get_type_key())
        return key

    def get_late_functions(self) -> dict[str, LateBoundFunction]:
        """Return the late-bound functions of this object and its children, by symbol.

        After a user edits one of them, the new kernel reuses every helper that is already lowered.
        """
        functions: dict[str, LateBoundFunction] = {}
        for child in self.list_children():
            for symbol, function in child.get_late_functions().items():
                if functions.setdefault(symbol, function).digest != function.digest:
                    raise AssertionError(f"two functions of one kernel have the symbol {symbol}")
        return functions


class _StaticType(types.Dummy):
    def __init__(self, value: Static) -> None:
        self.value = value  # Numba interns types, so this is the first object with this type key.
        digest = hashlib.sha256(value.get_type_key().encode()).hexdigest()[:12]
        super().__init__(f"{type(value).__name__}_{digest}")


register_model(_StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda value, _: _StaticType(value))
lower_constant(_StaticType)(lambda context, *_: context.get_dummy_value())


@infer_getattr
class _StaticAttributeTemplate(AttributeTemplate):
    key = _StaticType

    def generic_resolve(self, static_type: _StaticType, name: str) -> types.Type | None:
        value = getattr(static_type.value, name, None)
        if isinstance(value, int):
            return types.literal(value)
        if not isinstance(value, MethodType):
            return None if value is None else self.context.resolve_value_type(value)
        function = value.__func__
        function_type = self.context.resolve_value_type(function)

        class MethodTemplate(AbstractTemplate):
            key = function

            def generic(
                self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]
            ) -> Signature:
                call = function_type.get_call_type(
                    self.context, (static_type, *arguments), keywords
                )
                return signature(call.return_type, *call.args[1:], recvr=static_type)

        return types.BoundFunction(MethodTemplate, static_type)


@lower_getattr_generic(_StaticType)
def _lower_attribute(
    context: BaseContext, builder: ir.IRBuilder, static_type: _StaticType, _: ir.Value, name: str
) -> ir.Value:
    value = getattr(static_type.value, name)
    value_type = context.typing_context.resolve_value_type(value)
    return context.get_constant_generic(builder, value_type, value)


@dataclass(frozen=True)
class StaticTuple(Static):
    """A linked list of `Static` objects, unrolled at compile time. This class is the empty list."""

    @inline
    def for_each(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        """Call ``function(item, index, *arguments)`` for each item."""


@dataclass(frozen=True)
class _StaticTupleNode(StaticTuple):
    head: Static
    index: int
    tail: StaticTuple

    @inline
    def for_each(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        function(self.head, self.index, *arguments)
        self.tail.for_each(function, arguments)


def make_static_tuple(items: Sequence[Static], first_index: int = 0) -> StaticTuple:
    """Return `items` as a `StaticTuple`, indexed from `first_index`."""
    return (
        _StaticTupleNode(items[0], first_index, make_static_tuple(items[1:], first_index + 1))
        if items
        else StaticTuple()
    )
