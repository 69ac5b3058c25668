"""Reads function signatures, and shortens those that ``help`` shows."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from types import FunctionType


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function`, with annotations as strings: they may not evaluate."""
    return inspect.signature(function, annotation_format=Format.STRING)


def hide_annotations[Function: Callable[..., object]](function: Function) -> Function:
    """Make ``help`` show `function` without annotations, since its docstring gives the types.

    Type checkers and ``typing.get_type_hints`` still see the annotations.
    """
    # A copy has no annotations. Evaluating the original's would import every module they name.
    original = inspect.unwrap(function)
    unannotated = FunctionType(
        original.__code__,
        {},
        None,
        original.__defaults__,
        original.__closure__,
        original.__kwdefaults__,
    )
    vars(function)["__signature__"] = inspect.signature(unannotated)
    return function
