"""Analyzes how the bytecode of user functions uses action labels that are not numbers.

A `LabeledIndex` equals both an index and a label, but has only one hash and is not the label
object. This module finds the set and dict keys that the code looks up, and its identity tests.
"""

import builtins
import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, EnumType, IntEnum
from numbers import Real
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

import numpy as np

from .fingerprints import collect_values
from .references import get_closure_variables, is_library

_UNKNOWN = sentinel("_UNKNOWN")
_ACTION = sentinel("_ACTION")
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_NONE_TESTS = {"POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"}
_STRUCTURE_TESTS = {"MATCH_CLASS", "MATCH_SEQUENCE"}
_IGNORED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_SUBSCRIPT = "BINARY_OP[]"


class _Operation(NamedTuple):
    """An instruction, or a chain of loads such as ``Action.REPAIR``, with the value it loads."""

    name: str
    stack_effect: int
    value: object = _UNKNOWN


def _read_operations(
    code: CodeType, scope: Mapping[str, object], arguments: Mapping[str, object]
) -> list[_Operation]:
    """Return the operations of `code`, given the values of its outer names and `arguments`."""
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _IGNORED]
    assigned = {x.argval for x in instructions if x.opname in ("STORE_FAST", "STORE_DEREF")}
    values = {**scope, **dict.fromkeys(code.co_varnames, _UNKNOWN), **arguments}
    values |= dict.fromkeys(assigned, _UNKNOWN)
    operations: list[_Operation] = []
    for instruction in instructions:
        name, operand = instruction.opname, instruction.argval
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name == "LOAD_ATTR" and _is_known(operations[-1].value):
            owner = operations.pop()
            value = inspect.getattr_static(owner.value, operand, _UNKNOWN)
            operations.append(_Operation("LOAD", owner.stack_effect + effect, value))
        elif name in _CONSTANT_LOADS:
            operations.append(_Operation("LOAD", 1, operand))
        elif name == "LOAD_COMMON_CONSTANT":  # Of these, only None is a likely label.
            operations.append(_Operation("LOAD", 1, None if instruction.argrepr == "None" else ...))
        elif name.startswith("LOAD_FAST") and isinstance(operand, tuple):
            operations += (_Operation("LOAD", 1, values[variable]) for variable in operand)
        elif name.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")):
            operations.append(_Operation("LOAD", effect, values.get(operand, _UNKNOWN)))
        else:
            name = _SUBSCRIPT if (name, instruction.argrepr) == ("BINARY_OP", "[]") else name
            operations.append(_Operation(name, effect))
    return operations


def _is_known(value: object) -> bool:
    return value is not _UNKNOWN and value is not _ACTION


def _get_scope(function: FunctionType) -> dict[str, object]:
    """Return the built-in, global and closure variables of `function`."""
    return vars(builtins) | function.__globals__ | get_closure_variables(function)


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _find_first_key(operations: list[_Operation], build_index: int) -> object:
    """Return the first key of the set or dict display that ends at `build_index`."""
    build = operations[build_index]
    remaining_count = 1 - build.stack_effect
    for operation in reversed(operations[:build_index]):
        if (remaining_count := remaining_count - operation.stack_effect) <= 0:
            return operation.value
    return _UNKNOWN


class LabelUsage:
    """How `functions`, with all that they and `parameters` refer to, use `labels`.

    Attributes:
        references_labels: whether a label, or a part or the class of one, occurs in them.
        has_label_keys, has_index_keys: whether a set or dict may have such keys.
        identity_test: the name of a function that may test a label's identity or type, or None.
    """

    def __init__(
        self, labels: Sequence[object], functions: Sequence[object], parameters: Sequence[object]
    ) -> None:
        self._labels = [label for label in labels if not isinstance(label, Real)]
        self._action_count = len(labels)
        self._has_structure = not all(isinstance(label, str | Enum) for label in labels)
        self._classes = {type(label) for label in self._labels if not is_library(type(label))}
        self._label_parts = {x for label in labels if isinstance(label, tuple) for x in label}
        values, is_opaque = collect_values(*functions, *parameters)
        self.references_labels = is_opaque
        self.has_label_keys = self.has_index_keys = self._has_unknown_keys = False
        self.identity_test: str | None = None
        enums = (value for value in values if isinstance(value, EnumType))
        enum_tables = {id(table) for x in enums for table in vars(x).values()}
        for value in values:
            if isinstance(value, FunctionType) and not is_library(value):
                scope = _get_scope(value)
                for code in _iterate_code(value.__code__):
                    self._record_code(code, _read_operations(code, scope, {}))
            elif id(value) not in enum_tables:
                self._record_value(value)
        # Keys that appear only at run time could be labels or indices.
        if self._has_unknown_keys or not (self.has_label_keys or self.has_index_keys):
            self.has_label_keys, self.has_index_keys = self.references_labels, True

    def _is_label(self, value: object) -> bool:
        if value is None or isinstance(value, str | Enum) or type(value) in self._classes:
            return value in self._labels
        return type(value) is tuple and all(map(np.isscalar, value)) and value in self._labels

    def _contains_labels(self, value: object) -> bool:
        return isinstance(value, Mapping | set | frozenset) and any(map(self._is_label, value))

    def _record_key(self, key: object) -> None:
        self.has_label_keys |= self._is_label(key)
        # An action that an earlier call left as a key is neither a label nor an index.
        if type(key) in (int, bool) or isinstance(key, np.integer | IntEnum):
            self.has_index_keys |= key in range(self._action_count)

    def _record_value(self, value: object) -> None:
        if isinstance(value, Mapping | set | frozenset):
            for key in value:
                self._record_key(key)
        parts = value if isinstance(value, tuple | frozenset) else ()
        self.references_labels |= any(
            (x is not None and self._is_label(x))
            or (isinstance(x, str) and x in self._label_parts)
            or (isinstance(x, type) and x in self._classes)
            for x in (value, *parts)
        )

    def _record_code(self, code: CodeType, operations: list[_Operation]) -> None:
        for index, operation in enumerate(operations):
            name, value = operation.name, operation.value
            self._record_value(value)
            if self._is_identity_test(operation, operations[index - 1].value):
                self.identity_test = code.co_qualname
                self.references_labels |= None in self._labels
            if isinstance(value, EnumType) and value in self._classes:
                self.has_index_keys = True  # `Action(action)` looks up a member's value.
            has_unknown_keys = name in ("SET_ADD", "MAP_ADD") or any(
                value is constructor for constructor in (set, frozenset, dict)
            )
            if name in ("BUILD_SET", "BUILD_MAP") and operation.stack_effect < 1:
                self._record_key(key := _find_first_key(operations, index))
                has_unknown_keys = key is _UNKNOWN or inspect.isdatadescriptor(key)
            if has_unknown_keys and not code.co_name.endswith("init__"):
                self._has_unknown_keys = True

    def _is_identity_test(self, operation: _Operation, operand: object) -> bool:
        """Return whether `operation`, after `operand`, could tell a label from an equal object."""
        if operation.name in _NONE_TESTS:
            return None in self._labels
        if operation.name == "IS_OP":
            return self._is_label(operand) or (not _is_known(operand) and bool(self._classes))
        return self._has_structure and (
            operation.name in _STRUCTURE_TESTS or operation.value is isinstance
        )

    def is_label_required(self, function: object) -> bool:
        """Return whether `function` needs the label object itself as its second argument."""
        has_ambiguous_keys = self.has_label_keys and self.has_index_keys
        owner = [function.__self__] if isinstance(function, MethodType) else []
        function = getattr(function, "__func__", getattr(function, "py_func", function))
        if not isinstance(function, FunctionType):
            return False
        code = function.__code__
        arguments = dict(zip(code.co_varnames, [*owner, _UNKNOWN, _ACTION], strict=False))
        operations = _read_operations(code, _get_scope(function), arguments)
        operations = [operation for operation in operations if operation.name != "COPY"]
        for previous, operation, following, second_following in zip(
            *(operations[offset:] for offset in range(4)), strict=False
        ):
            if operation.value is not _ACTION:
                continue
            uses_structure = (
                following.name in ("UNPACK_SEQUENCE", "MATCH_SEQUENCE")
                or previous.value is isinstance
                or (isinstance(following.value, type) and following.value in self._classes)
                or (isinstance(following.value, int) and second_following.name == _SUBSCRIPT)
            )
            is_lookup = (
                second_following.name == "CONTAINS_OP" and self._contains_labels(following.value)
            ) or (following.name == _SUBSCRIPT and self._contains_labels(previous.value))
            if (
                (self._has_structure and uses_structure)
                or (following.name in _NONE_TESTS and None in self._labels)
                or (following.name == "IS_OP" and self._is_label(previous.value))
                or (second_following.name == "IS_OP" and self._is_label(following.value))
                or (has_ambiguous_keys and is_lookup)
            ):
                return True
        return False
