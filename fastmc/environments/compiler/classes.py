"""Describes the classes that a compiled value may have when its function runs in plain Python.

Numba gives ``int`` and ``np.int64`` one type, and here a global list has the type of an array. A
`Classes` keeps what that loses. It is a set of (path, class), where a path leads from the value to
one of its parts. So the union of two sets describes a variable that may hold either value.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from numbers import Real
from types import ModuleType, SimpleNamespace

import numpy as np
from numba import types

from ..simulator.parameters import is_dataclass_instance

type Classes = frozenset[tuple[tuple[Hashable, ...], object]]

ITEM = "item"
"""The step of a path to any item. Other steps are a tuple's index, and a dict's `Key`."""

NO_CLASSES: Classes = frozenset()
_PYTHON_CLASSES = {types.Boolean: bool, types.Integer: int, types.Float: float}


@dataclass(frozen=True)
class Key:
    """The step of a path to a dict's value. `text` is the key, if that is a string."""

    text: str | None = None


@dataclass(frozen=True)
class Namespace:
    """A pseudo-class for a module, class or namespace, whose attributes are read on demand."""

    identity: int
    value: object = field(compare=False)


def make_classes(*roots: object) -> Classes:
    """Return the classes of a value that has no parts, and is an instance of one of `roots`."""
    return frozenset(((), root) for root in roots)


def merge_classes(values: Iterable[Classes]) -> Classes:
    """Return the union of `values`."""
    return NO_CLASSES.union(*values)


def nest_classes(part: Classes, step: Hashable = ITEM) -> Classes:
    """Return `part` as seen from a container that holds it at `step`."""
    return frozenset(((step, *path), cls) for path, cls in part)


def make_tuple(parts: Iterable[Classes], cls: type = tuple) -> Classes:
    """Return the classes of a tuple of class `cls` that has these `parts`."""
    return make_classes(cls).union(*(nest_classes(x, index) for index, x in enumerate(parts)))


def make_container(cls: type, items: Classes) -> Classes:
    """Return the classes of a container of class `cls` that iterates over `items`."""
    return make_classes(cls) | nest_classes(items)


def get_roots(value: Classes) -> set[type]:
    """Return the classes of `value` itself."""
    return {cls for path, cls in value if not path and isinstance(cls, type)}


def get_items(value: Classes, index: int | None = None) -> Classes:
    """Return the classes of the item of `value` at `index`, or of any of its items."""
    steps = {path[0] for path, _ in value if path and not isinstance(path[0], Key)}
    steps = steps if index is None else {ITEM, index}
    return frozenset((path[1:], cls) for path, cls in value if path and path[0] in steps)


def get_dict_values(value: Classes, text: str | None = None) -> Classes:
    """Return the classes of the dict's value for the string key `text`, or for any key."""
    return frozenset(
        (path[1:], cls)
        for path, cls in value
        if path and isinstance(path[0], Key) and (text is None or path[0].text in (None, text))
    )


def get_number_classes(value: Classes) -> set[type]:
    """Return the classes of the numbers in `value`, at any depth."""
    return {cls for _, cls in value if isinstance(cls, type) and issubclass(cls, Real | np.bool_)}


def describe_value(value: object) -> Classes:
    """Return the classes of the Python object `value`."""
    if isinstance(value, np.ndarray):
        return make_array({value.dtype.type}, value.ndim)
    if isinstance(value, Enum | np.generic | int | float | str):
        bases = (cls for cls in (bool, int, float, str) if isinstance(value, cls))
        return make_classes(type(value) if isinstance(value, np.generic) else next(bases, Enum))
    if isinstance(value, tuple):
        return make_tuple(map(describe_value, value))
    if is_dataclass_instance(value):
        parts = (getattr(value, x.name) for x in fields(value))  # type: ignore[arg-type]
        return make_tuple(map(describe_value, parts), type(value))
    if isinstance(value, range):
        return make_container(range, make_classes(int))
    if isinstance(value, list | set | frozenset):
        # Describe one number of each class, since a table may be large.
        items = {type(x) if isinstance(x, Real) else id(x): x for x in value}.values()
        return make_container(type(value), merge_classes(map(describe_value, items)))
    if isinstance(value, Mapping):
        return make_container(dict, get_items(describe_value(list(value)))).union(
            *(
                nest_classes(describe_value(part), Key(key if isinstance(key, str) else None))
                for key, part in value.items()
            )
        )
    if isinstance(value, ModuleType | SimpleNamespace | type):
        return make_classes(Namespace(id(value), value))
    return NO_CLASSES


def make_array(number_classes: Iterable[type], ndim: int) -> Classes:
    """Return the classes of a NumPy array with `ndim` axes, or of a scalar if that is 0."""
    value = make_classes(*number_classes)
    for _ in range(ndim):
        value = make_container(np.ndarray, value)
    return value


def describe_type(numba_type: types.Type, from_numpy: bool = False) -> Classes:
    """Return the default classes for `numba_type`, with NumPy's scalar classes if `from_numpy`."""
    numba_type = types.unliteral(
        getattr(numba_type, "type", numba_type)
        if isinstance(numba_type, types.Optional)
        else numba_type
    )
    if isinstance(numba_type, types.Array):
        numbers = get_roots(describe_type(numba_type.dtype, from_numpy=True))
        return make_array(numbers, numba_type.ndim)
    if isinstance(numba_type, types.BaseTuple):
        return make_tuple(describe_type(part, from_numpy) for part in numba_type)
    if isinstance(numba_type, types.IterableType) and not isinstance(numba_type, types.UnicodeType):
        return nest_classes(describe_type(numba_type.iterator_type.yield_type, from_numpy))
    for base, cls in _PYTHON_CLASSES.items():
        if isinstance(numba_type, base):
            return make_classes(np.dtype(numba_type.name).type if from_numpy else cls)
    return NO_CLASSES
