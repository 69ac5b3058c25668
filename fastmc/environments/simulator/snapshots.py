"""Copies user functions together with the current values of the helpers and globals they use."""

import builtins
from collections.abc import Callable
from copy import deepcopy
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .references import (
    DottedName,
    find_references,
    get_module_variables,
    is_installed,
    is_library,
)


def rebuild_tuple(template: tuple[object, ...], parts: list[Any]) -> tuple[object, ...]:
    """Return `parts` as a NamedTuple of the class of `template`, or else as a plain tuple."""
    return type(template)(*parts) if hasattr(template, "_fields") else tuple(parts)


class FunctionCopier:
    """Makes deep copies of functions. A helper that several of them use is copied once.

    `decorate` is applied to each copied function, `rewrite` to its code, and `convert` to each
    value that is not a user function or module.

    Attributes:
        functions: the copies so far, before `decorate`.
        originals: by the id of a copy's globals, the user's value of each name and default.
        recursive_function: a function that calls itself, directly or indirectly, or None.
    """

    def __init__(
        self,
        decorate: Callable[[FunctionType], object] = lambda function: function,
        convert: Callable[[object], object] = lambda value: value,
        rewrite: Callable[[CodeType], CodeType] = lambda code: code,
    ) -> None:
        self.functions: list[FunctionType] = []
        self.originals: dict[int, dict[str, object]] = {}
        self.recursive_function: FunctionType | None = None
        self._caller_ids: set[int] = set()  # Of the functions whose copying is in progress.
        self._decorate = decorate
        self._convert = convert
        self._rewrite = rewrite
        # Keyed by the original and not by its id, which could be reused once it is freed.
        self._copies: dict[FunctionType | ModuleType, object] = {}

    def copy(self, value: Any) -> Any:
        """Return a copy of `value`, which is a function or any object that a function reads."""
        value = getattr(value, "py_func", value)
        if id(value) in self._caller_ids:
            self.recursive_function = value
        if isinstance(value, FunctionType | ModuleType) and value in self._copies:
            return self._copies[value]
        if isinstance(value, FunctionType) and not is_library(value):
            return self._copy_function(value)
        if isinstance(value, ModuleType) and not is_installed(value):
            return self._copy_module(value)
        if isinstance(value, tuple):
            value = rebuild_tuple(value, [self.copy(part) for part in value])
        elif isinstance(value, np.ndarray | list | dict | frozendict | set):
            value = deepcopy(value)
        return self._convert(value)

    def _copy_module(self, module: ModuleType) -> ModuleType:
        # A module that contains a caller does not imply recursion.
        caller_ids, self._caller_ids = self._caller_ids, set()
        self._copies[module] = copy = _make_module_stub(module.__name__)
        vars(copy).update({name: self.copy(x) for name, x in get_module_variables(module).items()})
        self._caller_ids = caller_ids
        return copy

    def _copy_function(self, function: FunctionType) -> object:
        # Numba's cache needs the name of a module that exists.
        namespace: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}
        code = function.__code__
        cells = {name: CellType() for name in code.co_freevars}
        copy = FunctionType(
            self._rewrite(code), namespace, function.__name__, None, tuple(cells.values())
        )
        copy.__defaults__ = function.__defaults__ and self.copy(function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        self.functions.append(copy)
        parameter_names = code.co_varnames[: code.co_argcount]
        defaults = zip(
            reversed(parameter_names), reversed(function.__defaults__ or ()), strict=False
        )
        self.originals[id(namespace)] = originals = {f"default {name}": x for name, x in defaults}
        self._copies[function] = decorated = self._decorate(copy)
        self._caller_ids.add(id(function))
        # Longer names first, so that a module that is also used as a whole replaces its stub.
        for dotted_name, values in sorted(find_references(function), key=lambda x: -len(x[1])):
            if dotted_name[0] in cells or dotted_name[0] in function.__globals__:
                self._bind_name(namespace, dotted_name, values)
                originals[dotted_name[0]] = values[0]
        for name, cell in cells.items():
            cell.cell_contents = namespace.get(name)
        self._caller_ids.remove(id(function))
        return decorated

    def _bind_name(
        self, namespace: dict[str, Any], dotted_name: DottedName, values: list[Any]
    ) -> None:
        """Bind `dotted_name` in `namespace`. A user's module gets a stub with only what is read."""
        for name, value in zip(dotted_name, values, strict=False):
            if value is values[-1] or is_library(value):
                namespace[name] = self.copy(value)
                return
            namespace = vars(namespace.setdefault(name, _make_module_stub(name)))


def _make_module_stub(name: str) -> ModuleType:
    """Return an empty module. Its name is not importable, so it is pickled by value."""
    return ModuleType(f"copy of {name}")
