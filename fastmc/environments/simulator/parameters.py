"""Copies, modifies and flattens a simulator's `parameters`: a tuple, NamedTuple or dataclass."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from ...core.space import normalize_label
from .snapshots import rebuild_tuple


def is_dataclass_instance(value: object) -> bool:
    """Return whether `value` is an instance of a dataclass, and not the class itself."""
    return is_dataclass(value) and not isinstance(value, type)


def get_field_names(value: object) -> tuple[str, ...]:
    """Return the field names of a NamedTuple or dataclass instance, or () for any other `value`."""
    if is_dataclass(value) and not isinstance(value, type):
        return tuple(field.name for field in fields(value))
    return getattr(value, "_fields", ())


def replace_fields(parameters: Any, changes: Mapping[str, object]) -> object:
    """Return a copy of `parameters` with `changes`. An int for a float field becomes a float."""
    names, new_values = get_field_names(parameters), {}
    for name, value in changes.items():
        if name not in names:
            raise TypeError(f"{name!r} is not a field of the parameters, which has {list(names)}")
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is int and isinstance(getattr(parameters, name), float):
            value = float(value)
        new_values[name] = value
    if is_dataclass_instance(parameters):
        return replace(parameters, **new_values)
    return parameters._replace(**new_values)


def make_read_only(value: object) -> object:
    """Return `value` with read-only views of its arrays and copies of its other containers."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    elif isinstance(value, tuple):
        return rebuild_tuple(value, [make_read_only(part) for part in value])
    elif is_dataclass_instance(value):
        value = copy(value)
        for name in get_field_names(value):
            object.__setattr__(value, name, make_read_only(getattr(value, name)))
    elif type(value) is list:
        return [make_read_only(part) for part in value]
    elif type(value) is dict or type(value) is frozendict:
        return type(value)({key: make_read_only(part) for key, part in value.items()})
    return value


def iterate_stable_values(value: object) -> Iterator[object]:
    """Yield the numbers, strings and arrays in `value`, which hash alike in any Python version."""
    if is_dataclass_instance(value):
        value = [getattr(value, name) for name in get_field_names(value)]
    if isinstance(value, tuple | list | Mapping):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from iterate_stable_values(part)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value
    elif isinstance(value, int | float | str | np.generic):
        yield normalize_label(value)
