"""Computes digests of user functions and of every value that they reference.

The digests are keys of the compile cache and of sweep stores. Any change to the tokens that
`_Traversal` emits, including their order, therefore invalidates users' stored results.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...core.hashing import compute_fingerprint
from ...core.seeding import GENERATOR_TYPES, RandomGenerator, is_random_source
from .references import (
    UNRESOLVED,
    Function,
    find_references,
    get_module_variables,
    is_installed,
    is_library,
)

_ATOMIC_TYPES = int | float | complex | str | bytes | range | np.generic | None
_BUILTIN_TYPES = {int, float, bool, str, tuple, list, dict, set, frozenset, np.ndarray, NoneType}
_pinned_objects: list[object] = []  # Kept alive, so that their ids are not reused.
_pinned_parts: dict[int, tuple[object, ...]] = {}  # By id.


class Fingerprint(NamedTuple):
    """The digest of some functions and values, and their sources of randomness."""

    digest: str
    is_opaque: bool  # Whether they reference an object that the digest does not cover.
    generators: list[RandomGenerator]  # Those that they hold. Their states are not hashed.
    external_randomness: str | None  # A draw that bypasses `rng`: "step uses np.random.rand".


def pin_fingerprint(value: object, *parts: object) -> None:
    """Hash `parts` instead of the contents of `value`, in every later fingerprint."""
    _pinned_objects.append(value)
    _pinned_parts[id(value)] = parts


@lru_cache(4096)
def _compute_code_digest(code: CodeType) -> str:
    """Hash the instructions, names and constants of `code`. Line numbers have no effect."""
    constants: list[object] = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant = _compute_code_digest(constant)
        is_unordered = isinstance(constant, frozenset)
        constants.append(sorted(map(repr, constant)) if is_unordered else constant)
    names = code.co_names, code.co_varnames, code.co_freevars
    return compute_fingerprint(code.co_code, code.co_exceptiontable, names, constants)


def _get_class_parts(cls: type) -> list[object]:
    """Return the name, bases, members and metaclass of the user-defined class `cls`."""
    parts: list[object] = [cls.__name__, *cls.__bases__]
    for name, member in sorted(vars(cls).items()):
        # The interpreter's metadata, such as the line number, differs between Python versions.
        is_metadata = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        # A NamedTuple's __new__ is generated, but other static and class methods are the user's.
        is_metadata &= issubclass(cls, tuple) or not _is_user_method(
            getattr(member, "__func__", None)
        )
        is_slot = (
            hasattr(member, "__set__") and not hasattr(member, "fget") and is_library(type(member))
        )
        if not (is_metadata or is_slot or name.startswith("__annotate")):
            parts += name, member
    return parts if is_library(type(cls)) else [*parts, type(cls)]


@lru_cache(256)
def _get_user_classes(cls: type) -> tuple[type, ...]:
    """Return the classes in the MRO of `cls` that neither fastmc nor a library defines."""
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("fastmc."))
    return tuple(base for base in bases if not is_library(base))


def _get_subclass_parts(value: object) -> list[object]:
    """Return what a subclass of a built-in type adds to `value`'s items, such as a dict's default.

    The list is empty if it adds nothing, so that the digest is that of the items alone.
    """
    if type(value) in _BUILTIN_TYPES:
        return []
    parts: list[object] = [value.default_factory] if isinstance(value, defaultdict) else []
    if isinstance(value, np.ma.MaskedArray):
        parts += np.ma.getmaskarray(value), value.fill_value
    cls: type = type(value)
    user_classes = _get_user_classes(cls)
    attributes = getattr(value, "__dict__", {}) if user_classes else {}
    if isinstance(value, Enum):  # The class holds the members and the interpreter's metadata.
        attributes = {name: x for name, x in attributes.items() if not name.startswith("_")}
        members = (x for base in user_classes for x in vars(base).values())
        if not any(_is_user_method(member) for member in members):
            user_classes = ()
    if not hasattr(value, "_fields"):  # A NamedTuple's class is among its parts already.
        parts += user_classes[:1]
    return [*parts, attributes] if attributes else parts


def _is_user_method(member: object) -> bool:
    function = getattr(member, "fget", member)
    return isinstance(function, FunctionType) and not is_library(function)


class _Traversal:
    """A depth-first traversal of an object graph, which serializes it as a list of `tokens`."""

    def __init__(self) -> None:
        self.tokens: list[object] = []
        self.generators: list[RandomGenerator] = []
        self.is_opaque = False
        self.external_randomness: str | None = None
        # By id: the visit order, and the object itself, so that its id is not reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def run(self, roots: tuple[object, ...]) -> Fingerprint:
        """Traverse `roots` and hash the tokens."""
        try:
            self.visit(roots)
        except RecursionError:
            self.is_opaque = True
        digest = compute_fingerprint(*self.tokens)
        return Fingerprint(digest, self.is_opaque, self.generators, self.external_randomness)

    def visit(self, value: object) -> None:
        """Append the tokens of `value` and of everything that it references."""
        if isinstance(value, _ATOMIC_TYPES):
            self.tokens.append((type(value).__name__, value))
            self._visit_subclass(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._visit_array(value)
        elif id(value) in self._visited:
            self.tokens.append(("again", self._visited[id(value)][0]))
        else:
            if not isinstance(value, tuple):  # Sharing of equal tuples is an interpreter detail.
                self._visited[id(value)] = len(self._visited), value
            for part in _pinned_parts.get(id(value)) or self._get_parts(value):
                self.visit(part)
            self.tokens.append("end")

    def _visit_subclass(self, value: object) -> None:
        """Visit the subclass state of a `value` whose items have been recorded."""
        if (parts := _get_subclass_parts(value)) and id(value) not in self._visited:
            self._visited[id(value)] = len(self._visited), value
            self.visit(parts)

    def _visit_array(self, array: np.ndarray) -> None:
        if array.dtype.names or array.dtype.kind in "mM":  # The bytes alone omit fields and units.
            self.tokens += str(array.dtype), array.shape, array.tobytes()
        else:
            self.tokens.append(array)
        self._visit_subclass(array)

    def _get_function_parts(self, function: FunctionType) -> Iterator[object]:
        if is_library(function):
            yield from (function.__module__, function.__qualname__)
            if function.__closure__ is None:
                return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function) or None)
        if is_library(function):  # A decorator's wrapper, whose closure holds the user's function.
            yield from (cell.cell_contents for cell in function.__closure__ or ())
            return
        yield _compute_code_digest(function.__code__)
        for dotted_name, values in find_references(function):
            if is_random_source(values[-1]) and not self.external_randomness:
                self.external_randomness = f"{function.__name__} uses {'.'.join(dotted_name)}"
            yield values[-1]

    def _get_parts(self, value: object) -> Iterable[object]:
        """Return the children of `value` in the object graph."""
        if isinstance(value, tuple | list | np.ndarray):
            cls = type(value) if hasattr(value, "_fields") else type(value).__name__
            items = np.atleast_1d(value) if isinstance(value, np.ndarray) else value
            return [cls, getattr(value, "_fields", None), *items, *_get_subclass_parts(value)]
        if isinstance(value, FunctionType):
            return self._get_function_parts(value)
        if isinstance(value, type):
            if is_library(value):
                return [value.__module__, value.__name__]
            return _get_class_parts(value)
        if isinstance(value, ModuleType):
            if is_library(value):
                return [value.__name__]
            self.is_opaque |= is_installed(value)  # An installed package is too large to traverse.
            return [value.__name__] if is_installed(value) else [get_module_variables(value)]
        if isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
            return ["generator"]
        if isinstance(value, WeakKeyDictionary):  # A library's cache.
            return []
        if isinstance(value, Mapping):
            return [part for item in value.items() for part in item] + _get_subclass_parts(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr) + _get_subclass_parts(value)
        return self._get_object_parts(value)

    def _get_object_parts(self, value: object) -> list[object]:
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial | cached_property):
            return [value.func, getattr(value, "args", ()), getattr(value, "keywords", None)]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if is_library(type(value)) and hasattr(value, "__wrapped__"):  # Such as @njit or @cache.
            return [value.__wrapped__]
        try:  # Use the state that pickle would save.
            reduced = value.__reduce_ex__(4)
        except Exception:
            reduced = None
        if reduced is None or value is UNRESOLVED:
            self.is_opaque = True
            return [type(value).__name__]
        parts = [reduced] if isinstance(reduced, str) else reduced[1:]
        return [type(value), *(list(x) if isinstance(x, Iterator) else x for x in parts)]


class _ParameterTraversal(_Traversal):
    """Hashes classes with `fingerprint_functions`, since a grid has many instances of one class."""

    def _get_parts(self, value: object) -> Iterable[object]:
        if not isinstance(value, type):
            return super()._get_parts(value)
        fingerprint = fingerprint_functions({"class": value})
        self.is_opaque |= fingerprint.is_opaque
        self.generators += fingerprint.generators
        return [fingerprint.digest]


class _CollectingTraversal(_Traversal):
    """Records every visited object in `values`, by id."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, object] = {}

    def visit(self, value: object) -> None:
        self.values[id(value)] = value
        super().visit(value)


def collect_values(*roots: object) -> tuple[list[object], bool]:
    """Return every object that `roots` reference, and whether any could not be inspected."""
    traversal = _CollectingTraversal()
    is_opaque = traversal.run(roots).is_opaque
    return list(traversal.values.values()), is_opaque


def fingerprint_objects(*values: object) -> Fingerprint:
    """Return the fingerprint of the current contents of `values`, which may be functions."""
    return _Traversal().run(values)


def fingerprint_parameters(*values: object) -> Fingerprint:
    """Return a fingerprint of `values` that reuses the cached fingerprints of their classes."""
    return _ParameterTraversal().run(values)


type _FingerprintCache = dict[Hashable, tuple[Fingerprint, Mapping[str, Function]]]

_FINGERPRINT_CACHE: ContextVar[_FingerprintCache | None] = ContextVar(
    "fingerprint_cache", default=None
)


@contextmanager
def cache_function_fingerprints() -> Iterator[None]:
    """Memoize `fingerprint_functions` in this context, in which no function may be modified."""
    token = _FINGERPRINT_CACHE.set({})
    try:
        yield
    finally:
        _FINGERPRINT_CACHE.reset(token)


def fingerprint_functions(functions: Mapping[str, Function]) -> Fingerprint:
    """Return the fingerprint of `functions`, by role. See `cache_function_fingerprints`."""
    if (cache := _FINGERPRINT_CACHE.get()) is None:
        return fingerprint_objects(functions)
    if (key := (*functions, *map(id, functions.values()))) not in cache:
        cache[key] = fingerprint_objects(functions), functions  # This prevents reuse of their ids.
    return cache[key][0]


def check_no_external_randomness(fingerprint: Fingerprint) -> Fingerprint:
    """Return `fingerprint`, or raise ValueError if its functions draw other than from `rng`."""
    if fingerprint.external_randomness:
        raise ValueError(
            f"{fingerprint.external_randomness}, which fastmc's seeds do not govern; "
            "draw from the argument rng instead"
        )
    return fingerprint


def get_stable_name(function: object) -> tuple[str | float, ...]:
    """Return the name of `function`, then its numeric defaults and closure variables.

    Sweep seeds hash this instead of the bytecode, which differs between Python versions.
    """
    function = getattr(function, "py_func", function)
    if not isinstance(function, FunctionType):
        return (getattr(function, "__name__", type(function).__name__),)
    closure_values = [
        value
        for dotted_name, (value, *_) in sorted(find_references(function), key=lambda x: x[0])
        if dotted_name[0] in function.__code__.co_freevars
    ]
    bound_values = [*(function.__defaults__ or ()), *closure_values]
    return function.__name__, *(float(x) for x in bound_values if isinstance(x, int | float))


class VerifiedFunctions(dict[str, Function]):
    """Uncompiled functions by role, whose fingerprint is verified when a worker unpickles them."""

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _restore_after_unpickling, (dict(self), fingerprint_objects(dict(self)).digest)


def _restore_after_unpickling(
    functions: dict[str, Function], expected_digest: str
) -> VerifiedFunctions:
    if fingerprint_objects(functions).digest != expected_digest:
        raise ValueError(
            f"a Dask worker would not run {' and '.join(functions)} as this process does: a module "
            "or class that they use differs there. Save the change in its file, and restart the "
            "workers; or pass the value in parameters"
        )
    return VerifiedFunctions(functions)
