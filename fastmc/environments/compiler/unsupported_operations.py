"""Detects operations that Numba compiles with semantics that differ from Python's."""

import operator

import numpy as np
from numba import types

from . import substitutes
from .classes import Classes, get_number_classes, get_roots

type Operand = tuple[Classes, types.Type]

_CONVERTED_CLASSES = list, range, set, frozenset
_NUMBER = types.Number | types.Boolean
_TEXT = types.UnicodeType | types.StringLiteral
_SEARCHES = {operator.contains, "count", "index", "remove", "discard", "get"}
_STORES = {operator.setitem, "add", "setdefault"}
_CONSTANT_HINT = (
    "This uses a {} from globals or parameters as a whole, which is compiled only for reading "
    "items; write list(...) or np.array(...) around it"
)


def find_converted_class(operand: Operand) -> type | None:
    """Return the class of `operand` if it is one of the user's containers, compiled as an array."""
    classes, numba_type = operand
    if isinstance(getattr(numba_type, "this", numba_type), types.Array | types.BaseTuple):
        converted = (cls for cls in get_roots(classes) if issubclass(cls, _CONVERTED_CLASSES))
        return next(converted, None)
    return None


def _get_item_types(numba_type: types.Type) -> list[types.Type]:
    """Return the types that ``in`` compares with, for a container of type `numba_type`."""
    if isinstance(numba_type, types.BaseTuple):
        return list(numba_type)
    return [x for name in ("key_type", "dtype") if (x := getattr(numba_type, name, None))][:1]


def _compares_number_with_label(function: object, numba_types: list[types.Type]) -> bool:
    container = getattr(numba_types[0], "this", numba_types[0])
    is_lookup = function in (operator.getitem, "get") and hasattr(container, "key_type")
    if function in (operator.eq, operator.ne, operator.is_, operator.is_not):
        value, others = numba_types[0], numba_types[1:]
    elif function is operator.contains or is_lookup:
        value, others = numba_types[1], _get_item_types(container)
    else:
        return False
    if isinstance(value, _NUMBER):
        return bool(others) and all(_is_label(other, function) for other in others)
    return (
        bool(others) and _is_label(value, function) and all(isinstance(x, _NUMBER) for x in others)
    )


def _is_label(numba_type: types.Type, function: object) -> bool:
    """Whether the comparison `function` of a number with a `numba_type` is always False."""
    if isinstance(numba_type, types.IntEnumMember):
        return function in (operator.is_, operator.is_not)
    return isinstance(numba_type, _TEXT | types.EnumMember)


def _is_narrowing(source: types.Type, target: types.Type) -> bool:
    """Whether a cast from `source` to `target` makes a float an integer, or a number a bool."""
    if isinstance(source, types.BaseTuple) and isinstance(target, types.BaseTuple):
        return any(map(_is_narrowing, source, target, strict=False))
    if isinstance(target, types.Boolean):
        return isinstance(source, types.Number)
    return isinstance(source, types.Float) and isinstance(target, types.Integer)


def _find_cast_hint(function: object, operands: list[Operand]) -> str | None:
    """Numba casts what is stored in a container, or looked up in one, to the type of its items."""
    container, *numba_types = (numba_type for _, numba_type in operands)
    container = getattr(container, "this", container)
    if isinstance(container, types.DictType):
        targets = [container.key_type, container.value_type]
    elif isinstance(container, types.List | types.Set):
        targets = [types.none] * (function is operator.setitem) + [container.dtype]
    elif function is operator.setitem and find_converted_class(operands[0]):
        targets = [types.none, container.dtype]
    else:
        return None
    if any(map(_is_narrowing, numba_types, targets, strict=False)):
        return (
            "A compiled list, set or dict keeps the type of its first items, which cannot hold "
            "this value; create it with the wider type, as in [0.0] * n"
        )
    return None


def _find_container_hint(function: object, operands: list[Operand]) -> str | None:
    """A converted list is an array, whose operators, slices and methods are not a list's."""
    converted = [find_converted_class(operand) for operand in operands]
    if not (cls := next(filter(None, converted), None)):
        return None
    container, *others = (getattr(numba_type, "this", numba_type) for _, numba_type in operands)
    is_flat = getattr(container, "ndim", 1) == 1
    if function in (operator.getitem, operator.setitem):
        is_view = isinstance(others[0], types.SliceType) and getattr(container, "mutable", False)
        is_index = isinstance(others[0], types.Integer | types.IntEnumMember | types.SliceType)
        is_valid = not converted[0] or (hasattr(cls, "__getitem__") and is_index and not is_view)
    elif function is operator.contains:
        is_valid = is_flat and not converted[1]
    elif isinstance(function, str):
        is_valid = not converted[0] or (hasattr(cls, function) and is_flat)
    elif function is bool or getattr(function, "__module__", None) == "_operator":
        # Beside a real array, NumPy converts a list too.
        arrays = [get_roots(classes) == {np.ndarray} for classes, _ in operands]
        is_valid = any(arrays) and issubclass(cls, list | range)
    else:
        is_valid = True
    return None if is_valid else _CONSTANT_HINT.format(cls.__name__)


def _find_scalar_hint(function: object, operands: list[Operand]) -> str | None:
    """Python's numbers and NumPy's have one compiled type, but differ in a few operations."""
    roots = set().union(*(get_roots(classes) for classes, _ in operands))
    numba_types = [numba_type for _, numba_type in operands]
    if function is operator.invert and bool in roots:
        return "In Python, ~ of a bool is -1 or -2; write not"
    if function is operator.invert and np.bool_ in roots and numba_types != [types.boolean]:
        return "This applies ~ to what may be a NumPy bool or an integer; write not"
    # Two ints may represent the members of an Enum of actions.
    is_equality = (
        roots <= {bool} or roots <= {int} or not all(isinstance(x, _NUMBER) for x in numba_types)
    )
    if function in (operator.is_, operator.is_not) and not is_equality:
        return "In Python, equal numbers need not be the same object; write == for is"
    if function is substitutes.check_class:
        numba_type = types.unliteral(numba_types[0])
        expected = {types.boolean: bool, types.int64: int, types.float64: float}.get(numba_type)
        classes = get_roots(operands[0][0])
        is_number = get_number_classes(operands[0][0]) & classes
        if find_converted_class(operands[0]) or (
            is_number and not all(expected and issubclass(cls, expected) for cls in classes)
        ):
            return "isinstance cannot tell this value's class when compiled; keep a flag instead"
    return None


def find_unsupported_hint(function: object, operands: list[Operand]) -> str | None:
    """Return a hint if applying `function` to `operands` must not be compiled, or else None."""
    if not operands:
        return None
    if _compares_number_with_label(function, [numba_type for _, numba_type in operands]):
        return (
            "This compares a number with text or an Enum member, which is always False; compare "
            "the action itself with its label, and in an update rule with its index"
        )
    is_cast = function in _SEARCHES or function in _STORES or function is operator.getitem
    return (
        (_find_cast_hint(function, operands) if is_cast else None)
        or _find_container_hint(function, operands)
        or _find_scalar_hint(function, operands)
    )
