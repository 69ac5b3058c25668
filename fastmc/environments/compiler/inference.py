"""Infers the `Classes` of every variable in users' functions, across their helpers.

The analysis is a fixed point over Numba's typed IR, which is in SSA form. It rejects operations
whose compiled form would differ from Python, and finds those that must follow NumPy's rules.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping
from inspect import CO_GENERATOR
from types import CodeType
from typing import NamedTuple

import numpy as np
from numba import types

from ...kernels.compiler.internals import (
    CompileResult,
    Signature,
    empty_inferred,
    fold_arguments,
    ir,
)
from ...kernels.random.draws import RngType
from . import substitutes
from .classes import (
    NO_CLASSES,
    Classes,
    Key,
    Namespace,
    describe_type,
    describe_value,
    get_dict_values,
    get_items,
    get_number_classes,
    get_roots,
    make_array,
    make_classes,
    make_container,
    make_tuple,
    merge_classes,
    nest_classes,
)
from .lowering import ResultClasses
from .numpy_rules import apply_to_samples, has_non_default_dtypes, infer_numpy_call
from .operations import Operation, Site, read_operation
from .unsupported_operations import Operand, find_converted_class, find_unsupported_hint

_NUMBER = types.Number | types.Boolean
_MUTABLE = types.List | types.Set | types.DictType
_NUMPY_ORIGINALS: dict[object, object] = {
    substitutes.clip: np.clip,
    substitutes.dot: np.dot,
    substitutes.flat: np.ravel,
}
_COLLECTORS = {list, sorted, set, reversed, iter, filter}
_NOT_NUMERIC = {operator.not_, operator.contains, operator.is_, operator.is_not, operator.truth}


class TypedFunction(NamedTuple):
    """What the pipeline records of a function once Numba has inferred its types."""

    code: CodeType
    globals_id: int
    statements: list[ir.Stmt]
    typemap: Mapping[str, types.Type]
    signatures: Mapping[ir.Expr, Signature]


class UnsupportedOperation(Exception):
    """Its arguments are the location of an operation that must not be compiled, and a hint."""


class _Allocation(NamedTuple):
    """A pseudo-class that identifies a mutable container by the variable that created it."""

    frame: Hashable
    variable: str


class Inference:
    """The analysis of the functions of one compilation.

    `originals` has the user's own value for each name, by the id of a copied function's globals.
    """

    def __init__(self, originals: Mapping[int, Mapping[str, object]]) -> None:
        self.originals = originals
        self.stored: dict[_Allocation, Classes] = defaultdict(frozenset)
        self.classes_by_site: dict[Site, set[type]] = defaultdict(set)
        self.numpy_sites: set[Site] = set()
        self.version = 0  # Increases whenever the classes of a variable or a container grow.
        self._frames: dict[Hashable, _Frame] = {}

    @property
    def result_classes(self) -> ResultClasses:
        """What `CheckedLower` must know of the operations that have been analyzed."""
        return {site: frozenset(self.classes_by_site[site]) for site in self.numpy_sites}

    def infer_result(
        self, lowered: CompileResult, arguments: list[Classes], caller: Hashable = None
    ) -> Classes:
        """Return the classes of the result of the function `lowered`, given these `arguments`."""
        typed = lowered.metadata["typed_function"]
        if (key := (caller, id(typed))) not in self._frames:
            self._frames[key] = _Frame(self, typed, key)
        return self._frames[key].run(arguments)


class _Frame:
    """The variables of one function, for one chain of calls that `key` identifies."""

    def __init__(self, inference: Inference, typed: TypedFunction, key: Hashable) -> None:
        self.inference = inference
        self.typed = typed
        self.key = key
        self.originals = inference.originals.get(typed.globals_id, {})
        self.variables: dict[Hashable, Classes] = defaultdict(frozenset)
        self.version = -1

    def run(self, arguments: list[Classes]) -> Classes:
        """Add `arguments` to those seen so far, and return the classes of the result."""
        for index, argument in enumerate(arguments):
            self._add_classes(self.variables, index, argument)
        while self.version != self.inference.version:
            self.version = self.inference.version
            for statement in self.typed.statements:
                self.statement = statement
                self._execute(statement)
        return self.variables["return"]

    def _add_classes[K: Hashable](self, table: dict[K, Classes], key: K, classes: Classes) -> None:
        if not classes <= table[key]:
            table[key] |= classes
            self.inference.version += 1

    def _read(self, variable: ir.Var) -> Operand:
        """Return the classes of `variable`, with all that was stored in it, and its type."""
        classes = self.variables[variable.name]
        stored = (
            (path + inner_path, inner)
            for path, cls in classes
            if isinstance(cls, _Allocation)
            for inner_path, inner in self.inference.stored[cls]
        )
        return classes.union(stored), self.typed.typemap[variable.name]

    def _store(self, container: Classes, contents: Classes) -> None:
        for path, cls in container:
            if not path and isinstance(cls, _Allocation):
                self._add_classes(self.inference.stored, cls, contents)

    def _check(self, function: object, operands: list[Operand]) -> None:
        if hint := find_unsupported_hint(function, operands):
            raise UnsupportedOperation(self.statement.loc, hint)

    def _execute(self, statement: ir.Stmt) -> None:
        if isinstance(statement, ir.Return) and not self.typed.code.co_flags & CO_GENERATOR:
            self._add_classes(self.variables, "return", self._read(statement.value)[0])
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem):
            index = getattr(statement, "index_var", None) or statement.index
            operands = [self._read(x) for x in (statement.target, index, statement.value)]
            self._check(operator.setitem, operands)
            (container, numba_type), (key, key_type), (value, _) = operands
            if isinstance(numba_type, types.DictType):
                self._store(container, nest_classes(key) | nest_classes(value, Key()))
            elif np.ndarray in get_roots(container):
                numbers = get_number_classes(value) - {bool, int, float}
                self._store(container, make_array(numbers, numba_type.ndim))
            else:
                is_slice = isinstance(key_type, types.SliceType)
                self._store(container, nest_classes(get_items(value) if is_slice else value))
        elif isinstance(statement, ir.Assign):
            name = statement.target.name
            numba_type = self.typed.typemap[name]
            classes = self._evaluate(statement.value, numba_type)
            is_mutable = isinstance(numba_type, _MUTABLE) or find_converted_class(
                (classes, numba_type)
            )
            if is_mutable and isinstance(statement.value, ir.Expr):
                classes |= make_classes(_Allocation(self.key, name))
            self._add_classes(self.variables, name, classes)

    def _evaluate(self, value: object, numba_type: types.Type) -> Classes:
        match value:
            case ir.Var():
                return self._read(value)[0]
            case ir.Arg():
                if isinstance(self.typed.typemap[f"arg.{value.name}"], types.Omitted):
                    return self._describe_original(f"default {value.name}", None) or describe_type(
                        numba_type
                    )
                return self.variables[value.index]
            case ir.Global() | ir.FreeVar() if not isinstance(numba_type, types.Callable):
                return self._describe_original(value.name, value.value)
            case ir.Const():
                return describe_value(value.value)
            case ir.Yield():
                self._add_classes(
                    self.variables, "return", nest_classes(self._read(value.value)[0])
                )
            case ir.Expr():
                if operation := read_operation(value, self.typed.typemap):
                    return self._evaluate_operation(operation, value)
                return self._evaluate_access(value, numba_type)
        return NO_CLASSES

    def _describe_original(self, name: str, value: object) -> Classes:
        if (key := ("original", name)) not in self.variables:
            self.variables[key] = describe_value(self.originals.get(name, value))
        return self.variables[key]

    def _evaluate_access(self, expression: ir.Expr, numba_type: types.Type) -> Classes:
        """Return the classes of an `expression` that builds a container or reads from one."""
        if expression.op.startswith("build_"):
            if expression.op == "build_map":
                pairs = [[self._read(x)[0] for x in pair] for pair in expression.items]
                return merge_classes(nest_classes(k) | nest_classes(v, Key()) for k, v in pairs)
            items = [self._read(item)[0] for item in expression.items]
            is_tuple = expression.op == "build_tuple"
            return make_tuple(items) if is_tuple else nest_classes(merge_classes(items))
        if not expression.list_vars():
            return NO_CLASSES
        source = classes, source_type = self._read(expression.value)
        match expression.op:
            case "cast" | "pair_first" | "exhaust_iter":
                return classes
            case "getiter":
                return nest_classes(get_items(classes))
            case "iternext":
                return get_items(classes)
            case "getitem":
                return self._index(source, self._read(expression.index), None, numba_type)
            case "static_getitem":
                variable = expression.index_var
                index = self._read(variable) if variable else (NO_CLASSES, types.int64)
                return self._index(source, index, expression.index, numba_type)
            case "getattr" if isinstance(numba_type, types.BoundFunction):
                return classes
            case "getattr" if expression.attr in getattr(source_type, "fields", ()):
                return get_items(classes, source_type.fields.index(expression.attr))
            case "getattr" if isinstance(source_type, types.Module):
                if isinstance(numba_type, types.Callable):
                    return NO_CLASSES
                namespaces = (cls.value for _, cls in classes if isinstance(cls, Namespace))
                return merge_classes(
                    describe_value(getattr(x, expression.attr)) for x in namespaces
                )
            case "getattr":
                self._check(expression.attr, [source])
                if isinstance(numba_type, types.Array):
                    return make_array(get_number_classes(classes), numba_type.ndim)
        return describe_type(numba_type)

    def _index(
        self, source: Operand, index: Operand, constant: object, numba_type: types.Type
    ) -> Classes:
        """Return the classes of ``source[index]``. `constant` is the index, if it is known."""
        self._check(operator.getitem, [source, index])
        classes, source_type = source
        if dict in get_roots(classes) or isinstance(
            source_type, types.DictType | types.LiteralStrKeyDict
        ):
            return get_dict_values(classes, constant if isinstance(constant, str) else None)
        if isinstance(source_type, types.BaseTuple) and not find_converted_class(source):
            if isinstance(constant, slice):
                return make_tuple(get_items(classes, k) for k in range(len(source_type))[constant])
            if isinstance(constant, int):
                return get_items(classes, constant % len(source_type))
        if isinstance(index[1], types.SliceType):
            return classes
        if isinstance(source_type, types.Array) and not find_converted_class(source):
            return make_array(get_number_classes(classes), getattr(numba_type, "ndim", 0))
        return get_items(classes)

    def _evaluate_operation(self, operation: Operation, expression: ir.Expr) -> Classes:
        function = operation.function
        signature = self.typed.signatures[expression]
        numba_type = types.unliteral(signature.return_type)
        operands = [self._read(x) for x in operation.operands]
        keywords = {name: self._read(x) for name, x in operation.keywords.items()}
        if operation.starred:
            classes, parts = self._read(operation.starred)
            operands += [(get_items(classes, index), part) for index, part in enumerate(parts)]
        self._check(function, operands)
        values = [classes for classes, _ in operands]
        keyword_classes = {name: classes for name, (classes, _) in keywords.items()}
        if isinstance(function, types.Dispatcher):
            return self._call_helper(function, signature, values, keyword_classes)
        if isinstance(function, types.NamedTupleClass):
            field_classes = dict(zip(numba_type.fields, values, strict=False)) | keyword_classes
            parts = zip(numba_type.fields, numba_type, strict=True)
            return make_tuple(field_classes.get(name, describe_type(part)) for name, part in parts)
        if isinstance(function, str):
            result = self._call_method(function, operands, keywords, numba_type)
        elif (builtin_result := self._call_builtin(function, operands, numba_type)) is not None:
            return builtin_result
        else:
            result = self._compute(function, operands, keywords, numba_type)
        if isinstance(numba_type, _NUMBER | types.Array):
            self._record_site(operation, expression, result, numba_type)
        return result

    def _record_site(
        self, operation: Operation, expression: ir.Expr, result: Classes, numba_type: types.Type
    ) -> None:
        """Record the classes of the `result` of `operation`, and if its lowering needs them."""
        site = operation.get_site(self.typed.code, expression.loc)
        classes = get_number_classes(result)
        self.inference.classes_by_site[site] |= classes
        compiled = get_number_classes(describe_type(numba_type, from_numpy=True))
        narrow = {cls for cls in classes - {np.int64} if issubclass(cls, np.integer)}
        if operation.function in (operator.add, substitutes.dot):
            narrow |= classes & {np.bool_}
        # Numba's own types suffice for a call. An operator may wrap, or be fused with others.
        if (narrow - compiled if expression.op == "call" else narrow) or (
            operation.function is round and any(issubclass(cls, np.floating) for cls in classes)
        ):
            self.inference.numpy_sites.add(site)

    def _call_helper(
        self,
        helper: types.Dispatcher,
        signature: Signature,
        values: list[Classes],
        keyword_classes: dict[str, Classes],
    ) -> Classes:
        lowered = helper.dispatcher.overloads[tuple(signature.args)]
        if "typed_function" not in (lowered.metadata or {}):  # It is not the user's code.
            return describe_type(signature.return_type)
        arguments = fold_arguments(
            helper.dispatcher._compiler.pysig,
            values,
            keyword_classes,
            lambda index, parameter, value: value,
            lambda index, parameter, default: NO_CLASSES,
            lambda index, parameter, rest: make_tuple(rest),
        )
        return self.inference.infer_result(lowered, list(arguments), (self.key, id(self.statement)))

    def _call_method(
        self,
        name: str,
        operands: list[Operand],
        keywords: dict[str, Operand],
        numba_type: types.Type,
    ) -> Classes:
        (receiver, method_type), *arguments = operands
        last = arguments[-1][0] if arguments else NO_CLASSES
        if isinstance(method_type.this, RngType):
            return _infer_draw(name, arguments[0] if arguments else keywords.get("a"), numba_type)
        if name == "copy":
            return receiver
        if isinstance(method_type.this, types.Array | _NUMBER) and name not in ("item", "tolist"):
            return infer_numpy_call(
                lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs),
                operands,
                keywords,
                numba_type,
            )
        is_dict = dict in get_roots(receiver) or isinstance(method_type.this, types.DictType)
        match name:
            case "append" | "insert" | "add":
                self._store(receiver, nest_classes(last))
            case "extend" | "update":
                self._store(receiver, frozenset(part for part in last if part[0]))
            case "get" | "pop" | "setdefault" if is_dict:
                default = last if len(arguments) > 1 else NO_CLASSES
                if name == "setdefault":
                    self._store(receiver, nest_classes(default, Key()))
                return get_dict_values(receiver) | default
            case "pop":
                return get_items(receiver)
            case "keys":
                return make_container(set, get_items(receiver))
            case "values":
                return make_container(set, get_dict_values(receiver))
            case "items":
                return make_container(
                    set, make_tuple([get_items(receiver), get_dict_values(receiver)])
                )
        return describe_type(numba_type)

    def _call_builtin(
        self, function: object, operands: list[Operand], numba_type: types.Type
    ) -> Classes | None:
        """Return the classes of the result of a `function` that only moves values, or else None."""
        if not operands:
            return None
        values = [classes for classes, _ in operands]
        first, first_type = operands[0]
        if function in (min, max):
            return get_items(first) if len(values) == 1 else merge_classes(values)
        if function in (next, heapq.heappop):
            return get_items(first)
        if function is heapq.heappush:
            self._store(first, nest_classes(values[1]))
        if function in _COLLECTORS:
            return nest_classes(get_items(values[-1]))
        if function is enumerate:
            return nest_classes(make_tuple([make_classes(int), get_items(first)]))
        if function is zip:
            return nest_classes(make_tuple(map(get_items, values)))
        if function is map and isinstance(first_type, types.Dispatcher):
            item_types = [x.iterator_type.yield_type for _, x in operands[1:]]
            signature = first_type.get_call_type(first_type.dispatcher.typingctx, item_types, {})
            arguments = list(map(get_items, values[1:]))
            return nest_classes(self._call_helper(first_type, signature, arguments, {}))
        if function in (substitutes.as_array, substitutes.as_uniform):
            return first
        if function is empty_inferred:  # np.array of a comprehension, whose items set the dtype.
            allocation = _Allocation(self.key, self.statement.target.name)
            return describe_type(numba_type) | make_classes(allocation)
        if function is substitutes.as_tuple:
            return make_tuple(get_items(first, index) for index in range(len(numba_type)))
        if function is substitutes.replace_field:
            parts = [get_items(first, index) for index in range(len(numba_type))]
            parts[numba_type.fields.index(operands[1][1].literal_value)] = values[2]
            return make_tuple(parts)
        if function is operator.add and isinstance(numba_type, types.BaseTuple):
            return make_tuple(get_items(x, k) for x, parts in operands for k in range(len(parts)))
        if function in (operator.add, operator.mul) and isinstance(numba_type, types.List):
            items = nest_classes(merge_classes(map(get_items, values)))
            if self.statement.value.op == "inplace_binop":
                self._store(first, items)
                return first
            return items
        return None

    def _compute(
        self,
        function: object,
        operands: list[Operand],
        keywords: dict[str, Operand],
        numba_type: types.Type,
    ) -> Classes:
        """Return the classes of the result of an operator or a library `function`."""
        function = _NUMPY_ORIGINALS.get(function, function)
        if isinstance(function, types.Type) or not callable(function):  # As for np.int8(x).
            return describe_type(numba_type, from_numpy=True)
        module = getattr(function, "__module__", None) or ""
        if isinstance(function, np.ufunc) or module.partition(".")[0] == "numpy":
            return infer_numpy_call(function, operands, keywords, numba_type)
        is_operator = module == "_operator" and function not in _NOT_NUMERIC
        numba_types = [getattr(x, "type", x) for _, x in operands]
        is_numeric = any(isinstance(x, types.Array) for x in numba_types) or all(
            isinstance(x, _NUMBER | types.IntEnumMember) for x in numba_types
        )
        if not ((is_operator or function in (abs, round, divmod)) and is_numeric):
            return describe_type(numba_type)
        if not all(get_number_classes(classes) for classes, _ in operands):
            return NO_CLASSES  # A later iteration will know the operands.
        if self.statement.value.op == "inplace_binop" and isinstance(numba_types[0], types.Array):
            return operands[0][0]
        try:
            return apply_to_samples(function, operands, keywords)
        except TypeError as error:
            hint = f"In Python this can raise TypeError: {error!s:.60}; wrap operands in int()"
            raise UnsupportedOperation(self.statement.loc, hint) from None
        except ValueError:  # The shapes of the samples do not broadcast.
            return describe_type(numba_type, from_numpy=True)


def _infer_draw(name: str, first: Operand | None, numba_type: types.Type) -> Classes:
    """Return the classes of a draw of NumPy's generator, whose first argument is `first`."""
    if name in ("choice", "permutation") and first and not isinstance(first[1], types.Integer):
        numbers = {np.dtype(cls).type for cls in get_number_classes(first[0])}
        if numbers and not has_non_default_dtypes(first[0]):
            numbers = {np.result_type(*numbers).type}
        return make_array(
            numbers, getattr(numba_type, "ndim", isinstance(numba_type, types.BaseTuple))
        )
    return describe_type(numba_type, from_numpy=name == "integers")
