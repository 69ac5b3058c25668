"""Converts the lists, dicts and namespaces that user functions read into Numba constants."""

import operator
from collections import namedtuple
from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from itertools import count
from numbers import Real
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba import typeof, types
from numba.extending import models, overload, overload_method, register_model, typeof_impl

from ...kernels.compiler.internals import lower_constant
from ...kernels.compiler.jit import INLINE_OVERLOAD_OPTIONS
from ..simulator.parameters import make_read_only
from ..simulator.references import Function, is_library
from ..simulator.snapshots import rebuild_tuple

_MAX_RANGE_LENGTH = 1 << 16
_dict_type_ids = count()


def _is_numeric_array(value: object) -> bool:
    """Return whether `value` is a number, or nested lists of numbers that are not ragged."""
    if isinstance(value, list | np.ndarray):
        return all(map(_is_numeric_array, value)) and len({np.shape(part) for part in value}) == 1
    return isinstance(value, Real | np.bool_)


def _unify_tuple_types(items: list[Any]) -> list[Any]:
    """Promote each column of the tuples `items` to one type, so that a variable can hold any."""
    if not all(type(item) is tuple for item in items) or len(set(map(len, items))) != 1:
        return items
    columns = [list(column) for column in zip(*items, strict=True)]
    columns = [
        np.array(column).tolist() if _is_numeric_array(column) and np.ndim(column) == 1 else column
        for column in columns
    ]
    return list(zip(*columns, strict=True))


@cache
def _make_tuple_class(name: str, field_names: tuple[str, ...]) -> type:
    return namedtuple(name, field_names)


def _convert_constant(value: object) -> Any:
    """Return `value` with its lists as arrays or tuples, and its dataclasses as NamedTuples."""
    if isinstance(value, range) and len(value) <= _MAX_RANGE_LENGTH:
        return np.array(value, np.int64)
    if isinstance(value, set | frozenset):
        # Keep Python's iteration order, unless it depends on the process's hash seed.
        value = sorted(value, key=repr) if "'" in repr(value) else list(value)
    if isinstance(value, list):
        if _is_numeric_array(value):
            return np.array(value)
        return tuple(map(_convert_constant, _unify_tuple_types(value)))
    if isinstance(value, tuple):
        return rebuild_tuple(value, [_convert_constant(part) for part in value])
    if is_dataclass(value) and not isinstance(value, type):
        parts = {x.name: _convert_constant(getattr(value, x.name)) for x in fields(value)}
        return _make_tuple_class(type(value).__name__, tuple(parts))(**parts)
    return value


def convert_parameters(parameters: tuple[object, ...]) -> tuple[object, ...]:
    """Return the user's `parameters` in the read-only form that compiled functions take."""
    return tuple(make_read_only(_convert_constant(value)) for value in parameters)


def convert_global(value: object) -> object:
    """Convert the global `value` like a parameter. It may also be a dict, class or namespace."""
    if isinstance(value, Mapping) and value and not hasattr(value, "__missing__"):
        return _ConstantDict(value)
    is_namespace = isinstance(value, SimpleNamespace) or (
        isinstance(value, type)
        and not is_library(value)
        and not issubclass(value, tuple | Enum | BaseException)
    )
    if is_namespace and not hasattr(value, "class_type"):  # A jitclass has this attribute.
        module = ModuleType("settings")  # `compile_errors` matches this name.
        names = (name for name in dir(value) if not name.startswith("__"))
        vars(module).update({name: convert_global(getattr(value, name)) for name in names})
        return module
    return _convert_constant(value)


class _ConstantDict:
    """A read-only dict for compiled code. Its Numba type is unique, and carries the contents."""

    def __init__(self, mapping: Mapping[Hashable, object]) -> None:
        self.mapping = mapping
        self.keys = _convert_constant(list(mapping))
        self.values = _convert_constant(list(mapping.values()))
        self.type = _ConstantDictType(self)


class _ConstantDictType(types.Dummy):
    def __init__(self, constant: _ConstantDict) -> None:
        self.constant = constant
        self.key_type = typeof(next(iter(constant.mapping)))
        super().__init__(f"dict {next(_dict_type_ids)}")

    @property
    def mangling_args(self) -> tuple[str, tuple[str]]:
        return "dict", (self.name,)


register_model(_ConstantDictType)(models.OpaqueModel)
typeof_impl.register(_ConstantDict)(lambda constant, _: constant.type)
lower_constant(_ConstantDictType)(lambda context, *_: context.get_dummy_value())


def _find_key(table: object, key: object) -> int:
    """Return the index of `key` among the keys of `table`, or -1. Compiled code only."""
    raise NotImplementedError


@overload(_find_key, **INLINE_OVERLOAD_OPTIONS)
def _overload_find_key(table: types.Type, key: types.Type) -> Function:
    keys = table.constant.keys
    if isinstance(key, types.Integer) and isinstance(keys, np.ndarray) and keys.dtype.kind == "i":
        min_key, size = int(keys.min()), int(np.ptp(keys)) + 1
        if size <= _MAX_RANGE_LENGTH:
            indices = np.full(size, -1, np.int64)
            indices[keys - min_key] = np.arange(len(keys))
            return lambda table, key: indices[key - min_key] if 0 <= key - min_key < size else -1

    def search_keys(table: object, key: object) -> int:
        for index in range(len(keys)):
            if keys[index] == key:
                return index
        return -1

    return search_keys


@overload(operator.getitem, prefer_literal=True, **INLINE_OVERLOAD_OPTIONS)
def _overload_getitem(table: types.Type, key: types.Type) -> Function | None:
    if not isinstance(table, _ConstantDictType):
        return None
    if isinstance(key, types.StringLiteral) and key.literal_value in table.constant.mapping:
        value = convert_global(table.constant.mapping[key.literal_value])
        return lambda table, key: value
    values = table.constant.values

    def get_item(table: object, key: object) -> object:
        index = _find_key(table, key)
        if index < 0:
            raise KeyError("the dict has no such key")
        return values[index]

    return get_item


@overload(operator.contains, **INLINE_OVERLOAD_OPTIONS)
def _overload_contains(table: types.Type, key: types.Type) -> Function | None:
    if not isinstance(table, _ConstantDictType):
        return None
    return lambda table, key: _find_key(table, key) >= 0


@overload(len, **INLINE_OVERLOAD_OPTIONS)
def _overload_len(table: types.Type) -> Function | None:
    if not isinstance(table, _ConstantDictType):
        return None
    size = len(table.constant.mapping)
    return lambda table: size


@overload_method(_ConstantDictType, "get", **INLINE_OVERLOAD_OPTIONS)
def _overload_get(
    table: types.Type, key: types.Type, default: types.Type | None = None
) -> Function:
    return lambda table, key, default=None: table[key] if key in table else default  # noqa: SIM401


def _register_view_method(name: str) -> None:
    @overload_method(_ConstantDictType, name, **INLINE_OVERLOAD_OPTIONS)
    def overload_view(table: types.Type) -> Function:
        items = _convert_constant(list(getattr(table.constant.mapping, name)()))
        return lambda table: items


for _name in "keys", "values", "items":
    _register_view_method(_name)
