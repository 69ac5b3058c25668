"""Finds the globals and closure variables that a function reads, and identifies library code."""

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

type Function = Callable[..., Any]
"""A user function. Its argument and result types are the user's choice."""

type DottedName = tuple[str, ...]
"""A variable and the attributes read from it in turn, such as ``("np", "linalg", "norm")``."""

UNRESOLVED = sentinel("UNRESOLVED")
"""The value of a reference that cannot be resolved statically, such as one made by ``eval``."""

_SCIENTIFIC_PACKAGES = {"numpy", "numba", "scipy", "pandas", "gymnasium"}
_LIBRARY_PACKAGES = _SCIENTIFIC_PACKAGES | sys.stdlib_module_names
_DYNAMIC_LOOKUP_BUILTINS = {"globals", "eval", "exec", "open", "__import__"}
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")


def is_installed(module: ModuleType) -> bool:
    """Return whether `module` is in the standard library or an installed package."""
    # `pip --target` can install these in any directory.
    if module.__name__.partition(".")[0] in _SCIENTIFIC_PACKAGES:
        return True
    path = getattr(module, "__file__", None)
    if path is None:
        return module.__spec__ is not None and module.__spec__.origin in ("built-in", "frozen")
    return path.startswith(_STDLIB_DIRECTORY) or "site-packages" in path or "dist-packages" in path


def is_library(value: ModuleType | FunctionType | type) -> bool:
    """Return whether `value` is defined in the standard library or a scientific package."""
    if isinstance(value, FunctionType):  # Its __module__ may be that of a function that it wraps.
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    package = str(name).partition(".")[0]
    # The name is not sufficient: a user's sched.py shadows the standard module.
    module = (
        value if isinstance(value, ModuleType) and name == package else sys.modules.get(package)
    )
    return package in _LIBRARY_PACKAGES and module is not None and is_installed(module)


@lru_cache(4096)
def _find_dotted_names(code: CodeType) -> tuple[DottedName, ...]:
    """Return the non-local names that `code` reads. An import gives ``("import", module)``."""
    dotted_names: list[list[str]] = []
    is_in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            dotted_names.append([instruction.argval])
            is_in_chain = True
        elif is_in_chain and instruction.opname == "LOAD_ATTR":
            dotted_names[-1].append(instruction.argval)
        else:
            is_in_chain &= instruction.opname == "EXTENDED_ARG"
            if instruction.opname == "IMPORT_NAME":
                dotted_names.append(["import", instruction.argval])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            dotted_names += map(list, _find_dotted_names(constant))
    return tuple(dict.fromkeys(map(tuple, dotted_names)))


def _import_with_package(name: str) -> Iterator[object]:
    """Yield the module `name` and its top-level package, since an import may bind either."""
    try:
        yield import_module(name)
        yield import_module(name.partition(".")[0])
    except ImportError, ValueError:  # A relative import.
        yield UNRESOLVED


def _resolve_global(namespace: dict[str, Any], name: str) -> object:
    """Return ``namespace[name]``, after resolving it in place if it is a lazy import."""
    if isinstance(namespace[name], LazyImportType):
        try:
            namespace[name] = namespace[name].resolve()
        except ImportError:  # The code that needs it may never run.
            return UNRESOLVED
    return namespace[name]


def get_closure_variables(function: FunctionType) -> dict[str, object]:
    """Return the values of the closure variables of `function` that have been assigned."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            variables[name] = cell.cell_contents
    return variables


def find_references(function: FunctionType) -> Iterator[tuple[DottedName, list[object]]]:
    """Yield each global or closure name that `function` reads, with the value of each prefix.

    Only attributes of modules are resolved, so ``np.linalg.norm`` has three values and
    ``TABLE.shape`` has one.
    """
    closure = get_closure_variables(function)
    for dotted_name in _find_dotted_names(function.__code__):
        root, *attributes = dotted_name
        if root == "import":
            yield from ((dotted_name, [module]) for module in _import_with_package(attributes[0]))
        elif root in closure or root in function.__globals__:
            values = [
                closure[root] if root in closure else _resolve_global(function.__globals__, root)
            ]
            for attribute in attributes:
                if not (isinstance(values[-1], ModuleType) and hasattr(values[-1], attribute)):
                    break
                values.append(getattr(values[-1], attribute))
            yield dotted_name, values
        elif root in _DYNAMIC_LOOKUP_BUILTINS:
            yield dotted_name, [UNRESOLVED]


def get_module_variables(module: ModuleType) -> dict[str, object]:
    """Return the globals of `module`, except those whose names begin with two underscores."""
    namespace = vars(module)
    names = [name for name in namespace if not name.startswith("__")]
    return {name: _resolve_global(namespace, name) for name in names}
