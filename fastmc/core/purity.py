"""Rejects a tabulated function unless its result depends on its arguments alone.

The function is called again on inputs of the table. It must give the same results, and leave every
random generator that it can reach in the same state. A cache passes, as the first pass fills it.
"""

import gc
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType

import numpy as np

from .seeding import (
    GENERATOR_TYPES,
    is_random_source,
    preserve_generator_states,
    serialize_generator_states,
)

_LIBRARIES = sys.stdlib_module_names | {"fastmc", "gymnasium", "numba", "numpy", "pandas", "scipy"}
_MAX_OBJECTS, _MAX_REFERENTS, _MAX_ARRAY_BYTES = 10_000, 256, 1 << 16
_SAMPLE_SIZE = 1024  # The number of inputs on which every function is called again.
# For a function that could be impure: these calls miss an event of probability 1e-3 once in 1e14.
_EXTRA_CALLS, _EXTRA_SECONDS = 1 << 15, 1.0


def _get_code_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested = (part for part in code.co_consts if isinstance(part, CodeType))
    return [*code.co_names, *(name for part in nested for name in _get_code_names(part))]


def _get_function_referents(function: FunctionType) -> list[object]:
    """Return the closure and defaults of `function`, and the names that it reads from modules."""
    names = _get_code_names(function.__code__)
    referents = gc.get_referents(*function.__closure__ or ())
    referents += map(function.__globals__.get, names)
    modules: set[ModuleType] = set()
    for value in referents:  # The list grows, so `np.random.rand` is followed to its end.
        if isinstance(value, ModuleType) and value not in modules:
            modules.add(value)
            referents += map(vars(value).get, names)
    return [*referents, function.__defaults__, function.__kwdefaults__, vars(function)]


def _get_referents(value: object) -> list[object]:
    """Return the objects that a call could read through `value`, except libraries' globals."""
    if isinstance(value, FunctionType | type):
        if str(value.__module__).partition(".")[0] in _LIBRARIES:
            return []
        if isinstance(value, type):
            return [*vars(value).values(), *value.__bases__]
        return _get_function_referents(value)
    if isinstance(value, ModuleType | GENERATOR_TYPES):
        return []
    if type(value).__module__.startswith("numba."):
        return [getattr(value, "py_func", None)]
    return gc.get_referents(value)


class _Snapshot:
    """The objects that `functions` can reach, breadth first, and the state of each."""

    def __init__(self, functions: Sequence[object]) -> None:
        self.objects: dict[int, object] = {}  # It keeps the ids in `structure` valid.
        self.structure: list[object] = []
        queue = deque(functions)
        while queue and len(self.objects) < _MAX_OBJECTS:
            if id(value := queue.popleft()) not in self.objects:
                self.objects[id(value)] = value
                referents = _get_referents(value)
                queue += referents[:_MAX_REFERENTS]
                self.structure += len(referents), *map(id, referents[:_MAX_REFERENTS])
                if type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES:
                    self.structure.append(value.tobytes())
        self.generators = [x for x in self.objects.values() if isinstance(x, GENERATOR_TYPES)]
        self.generator_states = serialize_generator_states(self.generators)

    def has_hidden_state(self) -> bool:
        """Return whether an object has state that no snapshot shows: an iterator, or entropy."""
        return any(
            isinstance(value, Iterator)
            or value is os.urandom
            or ((callable(value) or isinstance(value, ModuleType)) and is_random_source(value))
            for value in self.objects.values()
        )


def _generate_extra_indices(input_count: int) -> Iterator[int]:
    """Yield every index below `input_count`, and then random ones until the budget is spent."""
    yield from range(input_count)
    deadline = time.perf_counter() + _EXTRA_SECONDS
    for index in np.random.default_rng(0).integers(input_count, size=_EXTRA_CALLS).tolist():
        if time.perf_counter() > deadline:
            return
        yield index


@contextmanager
def require_pure[Input](
    functions: Sequence[object],
    name: str,
    hint: str,
    inputs: Sequence[Input],
    is_unchanged: Callable[[Input], bool],
    describe: Callable[[Input], str],
) -> Iterator[None]:
    """Check `functions` after the block has tabulated them, and restore the generators.

    `is_unchanged` calls them again on one of `inputs`, and compares the result with the table's.
    `inputs` may grow within the block. `describe` names an input, and `name` and `hint` are the
    subject and the advice of the ValueError.
    """

    def make_error(cause: str) -> ValueError:
        return ValueError(f"{name} is not a pure function: {cause}. It is tabulated, so {hint}")

    def repeat_calls(indices: Iterable[int]) -> None:
        for index in indices:
            try:
                unchanged = is_unchanged(inputs[index])
            except Exception as error:
                raise make_error(f"a second call for {describe(inputs[index])} failed") from error
            if not unchanged:
                raise make_error(f"it gave two results for {describe(inputs[index])}")

    initial = _Snapshot(functions)
    with preserve_generator_states(initial.generators):
        yield
        if not (input_count := len(inputs)):
            return
        tabulated = _Snapshot(functions)
        if tabulated.generator_states != initial.generator_states:
            repeat_calls(range(input_count))
            if serialize_generator_states(tabulated.generators) != tabulated.generator_states:
                raise make_error("it draws random numbers")
        # In another order, which no counter's period can match.
        sample_size = min(input_count, _SAMPLE_SIZE)
        repeat_calls(np.linspace(input_count - 1, 0, sample_size).astype(np.int64).tolist())
        if tabulated.has_hidden_state() or _Snapshot(functions).structure != tabulated.structure:
            repeat_calls(_generate_extra_indices(input_count))
