"""Replaces action labels in users' functions by the numbers that represent them in a kernel."""

import dis
import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, EnumType
from itertools import pairwise
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from ..simulator.actions import LabeledIndex, is_numeric
from ..simulator.parameters import is_dataclass_instance
from ..simulator.references import Function, is_library
from ..simulator.snapshots import FunctionCopier, rebuild_tuple


def _get_attributes(value: object) -> Mapping[str, object]:
    """Return the members of an Enum, or the attributes of a class, namespace or dataclass."""
    if isinstance(value, EnumType):
        return value.__members__
    is_class = isinstance(value, type) and not is_library(value) and not issubclass(value, tuple)
    if is_class or is_dataclass_instance(value) or isinstance(value, SimpleNamespace):
        return {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {}


class _LabelReplacer:
    """Replaces each key of `numbers` by its value. `has_replaced` says whether any was found."""

    def __init__(self, numbers: Mapping[Any, object]) -> None:
        self.numbers = numbers
        self.has_replaced = False

    def replace_in_value(self, value: Any) -> Any:
        """Return `value` with its labels replaced, or `value` itself if it holds none."""
        is_flat_tuple = isinstance(value, tuple) and all(map(np.isscalar, value))
        # A tuple may hold an action that cannot be hashed.
        if (is_flat_tuple or isinstance(value, str | Enum)) and value in list(self.numbers):
            self.has_replaced = True
            return self.numbers[value]
        if isinstance(value, Mapping) and not hasattr(value, "__missing__"):
            items = list(value.items())
            return value if (replaced := self.replace_in_value(items)) is items else dict(replaced)
        if isinstance(value, tuple) or type(value) in (list, set, frozenset):
            parts = [self.replace_in_value(part) for part in value]
            if all(map(operator.is_, parts, value, strict=True)):
                return value
            return rebuild_tuple(value, parts) if isinstance(value, tuple) else type(value)(parts)
        if attributes := _get_attributes(value):
            parts = list(attributes.values())
            if (replaced := self.replace_in_value(parts)) is not parts:
                return SimpleNamespace(zip(attributes, replaced, strict=True))
        return value

    def replace_in_code(self, code: CodeType) -> CodeType:
        """Return `code` with the labels among its constants replaced, but not keywords' names.

        Where labels are tested with ``in``, other text is dropped, since no action equals it.
        """
        pairs = pairwise(dis.get_instructions(code))
        uses = {(load.arg, use.opname) for load, use in pairs if load.opname == "LOAD_CONST"}
        constants = list(code.co_consts)
        for index, constant in enumerate(constants):
            if isinstance(constant, CodeType):
                constants[index] = self.replace_in_code(constant)
            elif (index, "CALL_KW") not in uses:
                constants[index] = replaced = self.replace_in_value(constant)
                if (
                    (index, "CONTAINS_OP") in uses
                    and replaced is not constant
                    and np.iterable(replaced)
                ):
                    constants[index] = tuple(x for x in replaced if not isinstance(x, str))
        return code.replace(co_consts=tuple(constants))


def replace_labels_by_indices(value: Any, action_arguments: Sequence[Any]) -> Any:
    """Return `value` with each label replaced by its item of `action_arguments`."""
    if not isinstance(action_arguments[0], LabeledIndex):
        return value
    replacer = _LabelReplacer({action._label: action for action in action_arguments})
    return replacer.replace_in_value(value)


def compile_without_labels(
    functions: dict[str, Function],
    action_arguments: Sequence[Any],
    compile_functions: Callable[[dict[str, Function]], None],
) -> None:
    """Call `compile_functions` on copies of `functions` without the labels of `action_arguments`.

    If they fail, the originals are compiled, since they may use a label as ordinary text.
    """
    if isinstance(action_arguments, range):
        return compile_functions(functions)
    labels = [
        action._label if isinstance(action, LabeledIndex) else action for action in action_arguments
    ]
    if all(map(is_numeric, labels)):
        numbers = {label: label.value for label in labels if isinstance(label, Enum)}
    else:
        numbers = {label: index for index, label in enumerate(labels) if not is_numeric(label)}
        if labels[0] is action_arguments[0] and not all(isinstance(x, str | Enum) for x in labels):
            raise TypeError(
                f"step inspects the labels {labels!r:.80}, which cannot be compiled; compare them "
                "with ==, or give compiled=False"
            )
    replacer = _LabelReplacer(numbers)
    copier = FunctionCopier(convert=replacer.replace_in_value, rewrite=replacer.replace_in_code)
    copies = {role: copier.copy(function) for role, function in functions.items() if numbers}
    if not replacer.has_replaced:
        return compile_functions(functions)
    try:
        compile_functions(copies)
    except TypeError as error:
        try:
            compile_functions(functions)
        except TypeError:
            raise error from None
