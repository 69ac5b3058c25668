"""Lowers a user's function to LLVM IR, with checked arithmetic and no leak when it raises."""

import math
import operator
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
from llvmlite import ir as llvm_ir
from numba import types

from ...kernels.compiler.internals import Signature, compute_cfg_from_blocks, ir, lowering
from . import substitutes
from .arithmetic import (
    CHECKED_FLOAT_FUNCTIONS,
    INTEGER_OPERATIONS,
    TRUNCATING_FUNCTIONS,
    Arithmetic,
)
from .error_flags import ErrorFlags
from .operations import Operation, Site, read_operation

type ResultClasses = Mapping[Site, frozenset[type]]
"""For each operation where NumPy's rules matter, the classes that its result may have in Python."""

_REAL = types.Integer | types.Boolean | types.Float
_ARRAY_CONSTRUCTORS = {np.array: 0, np.asarray: 0, np.full: 1, np.full_like: 1, "fill": 1}
"""Functions and methods that store numbers in an array, with the index of that operand."""

type TypedValue = tuple[llvm_ir.Value, types.Type]


def _is_numeric(numba_type: types.Type) -> bool:
    """Whether `numba_type` is a real number or tuples of them, for which any bits are valid."""
    return (
        all(map(_is_numeric, numba_type))
        if isinstance(numba_type, types.BaseTuple)
        else isinstance(numba_type, _REAL)
    )


class CheckedLower(lowering.Lower):
    """Numba's lowering, with `Arithmetic` for numbers. Its metadata has the `ResultClasses`."""

    @property
    def _disable_sroa_like_opt(self) -> bool:
        # Then each variable has a slot on the stack, which is null while it is unassigned.
        return bool(self.context.enable_nrt)

    def pre_lower(self) -> None:
        super().pre_lower()
        self.error_flags = ErrorFlags(self.context, self.builder)
        self.arithmetic = Arithmetic(self.error_flags)
        headers = (self.blocks[label] for label in compute_cfg_from_blocks(self.blocks).loops())
        self._unbounded_loop_headers = [
            header for header in headers if self._is_unbounded_loop(header)
        ]
        self.metadata["has_unbounded_loop"] = bool(self._unbounded_loop_headers)

    def _is_unbounded_loop(self, header: ir.Block) -> bool:
        """Whether an invalid number could prolong the loop that begins with `header`."""
        iterators = (self.typeof(x.value.name) for x in header.find_exprs("iternext"))
        return not any(isinstance(x, types.UniTupleIter | types.ArrayIterator) for x in iterators)

    def pre_block(self, block: ir.Block) -> None:
        super().pre_block(block)
        if any(block is header for header in self._unbounded_loop_headers):
            self.error_flags.raise_pending()

    def lower_function_body(self) -> llvm_ir.Block:
        entry = super().lower_function_body()
        for block in list(self.function.blocks):
            terminator = block.terminator
            if not isinstance(terminator, llvm_ir.Ret):
                continue
            is_success = getattr(terminator.return_value, "constant", None) in (0, -2)
            if self.context.enable_nrt and not (is_success or self.func_ir.is_generator):
                self.builder.position_before(terminator)
                for name, slot in self.varmap.items():
                    self.decref(self.typeof(name), self.builder.load(slot))
            if not (self.context.enable_nrt and is_success):
                self.error_flags.amend_return(block)
        return entry

    def lower_yield(self, numba_type: types.Type, statement: ir.Yield) -> llvm_ir.Value:
        self.error_flags.raise_pending()
        return super().lower_yield(numba_type, statement)

    def _lower_call_normal(
        self, function_type: types.Type, call: ir.Expr, signature: Signature
    ) -> llvm_ir.Value:
        """Without the runtime, record a helper's exception and continue, as no array can leak."""
        if self.context.enable_nrt:  # An invalid number could be the size of an allocation.
            self.error_flags.raise_pending()
        elif isinstance(function_type, types.Dispatcher):
            helper = function_type.dispatcher.overloads[signature.args]
            if (helper.metadata or {}).get("has_unbounded_loop", True):
                self.metadata["has_unbounded_loop"] = True
                self.error_flags.raise_pending()
            elif _is_numeric(signature.return_type):
                arguments = self.fold_call_args(
                    function_type, signature, call.args, call.vararg, call.kws
                )
                self.context.add_linking_libs([helper.library])
                status, result = self.context.call_internal_no_propagate(
                    self.builder, helper.fndesc, helper.signature, arguments
                )
                self.error_flags.record_status(status)
                return result
        return super()._lower_call_normal(function_type, call, signature)

    def lower_inst(self, statement: ir.Stmt) -> None:
        if isinstance(statement, ir.Return) and self.context.enable_nrt:
            self.error_flags.raise_pending()  # While the result is in a variable, to be released.
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self._check_stored(statement.value, self.typeof(statement.target.name))
        super().lower_inst(statement)

    def _check_stored(self, variable: ir.Var, array_type: types.Type) -> None:
        """Check that an array of `array_type` can hold `variable`. NumPy casts arrays unchecked."""
        numba_type = self.typeof(variable.name)
        dtype = array_type.dtype if isinstance(array_type, types.Array) else None
        is_cast = (
            not isinstance(numba_type, types.Array)
            and getattr(numba_type, "dtype", numba_type) != dtype
        )
        if isinstance(dtype, types.Integer) and is_cast:
            self.arithmetic.check_range(
                self.loadvar(variable.name), numba_type, np.dtype(dtype.name)
            )

    def lower_expr(self, numba_type: types.Type, expression: ir.Expr) -> llvm_ir.Value:
        operation = read_operation(expression, self.fndesc.typemap)
        if operation is None:
            return super().lower_expr(numba_type, expression)
        site = operation.get_site(self.func_ir.func_id.code, expression.loc)
        classes = self.metadata["result_classes"].get(site, frozenset())
        signature = self.fndesc.calltypes[expression]
        result_type = types.unliteral(signature.return_type)
        operands = self._load_numbers(operation, expression)
        result = None
        if operands:
            result = self._lower_on_numbers(operation.function, operands, result_type, classes)
        if result is None:
            self._check_operands(operation, operands, result_type)
            result = super().lower_expr(numba_type, expression)
            self._check_float_result(
                operation.function, operands, (result, numba_type), result_type
            )
        else:
            result = self.context.cast(self.builder, result, result_type, numba_type)
        for dtype in sorted(map(np.dtype, classes - {bool, int, float}), key=str):
            if dtype.kind in "biu":
                self.arithmetic.check_range(result, numba_type, dtype)
        return result

    def _load_numbers(self, operation: Operation, expression: ir.Expr) -> list[TypedValue]:
        """Return the operands of `operation` if all are real numbers, and otherwise none."""
        signature = self.fndesc.calltypes[expression]
        variables = [*operation.operands, *operation.keywords.values()]
        if starred := operation.starred:
            count = len(self.typeof(starred.name))
            variables += [lowering._VarArgItem(starred, index) for index in range(count)]
        numba_types = [
            types.unliteral(getattr(numba_type, "type", numba_type))
            for numba_type in signature.args
        ]
        if operation.function is round and len(variables) == 1:  # Its signature has only floats.
            numba_types = [types.unliteral(self.typeof(x.name)) for x in operation.operands]
        numba_types = [
            numba_type.dtype if isinstance(numba_type, types.IntEnumMember) else numba_type
            for numba_type in numba_types
        ]
        if len(numba_types) != len(variables) or not all(
            isinstance(numba_type, _REAL) for numba_type in numba_types
        ):
            return []
        return [
            (self._cast_var(x, numba_type), numba_type)
            for x, numba_type in zip(variables, numba_types, strict=True)
        ]

    def _lower_on_numbers(
        self,
        function: object,
        operands: list[TypedValue],
        result_type: types.Type,
        classes: frozenset[type],
    ) -> llvm_ir.Value | None:
        """Return the result of `function`, or None where Numba's lowering is to be used."""
        arithmetic, cast = self.arithmetic, partial(self.context.cast, self.builder)
        is_integer = not isinstance(operands[0][1], types.Float)
        if function is substitutes.as_int or (
            is_integer and len(operands) == 1 and function in TRUNCATING_FUNCTIONS
        ):
            return arithmetic.convert(*operands[0], result_type)
        if function is round and len(operands) == 2 and classes <= {float, int, bool}:
            value = arithmetic.round_to_digits(
                cast(*operands[0], types.float64), cast(*operands[1], types.int64)
            )
            return cast(value, types.float64, result_type)
        if function not in INTEGER_OPERATIONS or not isinstance(result_type, types.Integer):
            return None
        if function is operator.add and classes == {np.bool_}:
            is_either = self.builder.or_(*(cast(*x, types.boolean) for x in operands))
            return cast(is_either, types.boolean, result_type)
        word = types.int64 if result_type.signed else types.uint64
        values = [arithmetic.convert(*operand, word) for operand in operands]
        # Hash functions rely on the wraparound of np.uint64.
        wraps = classes == {np.uint64} and not word.signed
        with arithmetic.allow_wraparound() if wraps else nullcontext():
            result = INTEGER_OPERATIONS[function](arithmetic, *values, word.signed)
        return arithmetic.convert(result, word, result_type)

    def _check_operands(
        self, operation: Operation, operands: list[TypedValue], result_type: types.Type
    ) -> None:
        """Emit the checks that must precede Numba's lowering of `operation`."""
        function = operation.function
        if function in _ARRAY_CONSTRUCTORS:
            array_type = self.typeof(operation.operands[0].name) if operation.operands else None
            for stored in operation.operands[_ARRAY_CONSTRUCTORS[function] :][:1]:
                self._check_stored(stored, getattr(array_type, "this", result_type))
        elif operands:
            self._check_integer_result(
                function, operands, getattr(result_type, "dtype", result_type)
            )

    def _check_integer_result(
        self, function: object, operands: list[TypedValue], numba_type: types.Type
    ) -> None:
        """Check that the result of `function` for `operands` fits an integer `numba_type`."""
        if not isinstance(numba_type, types.Integer):
            return
        arithmetic = self.arithmetic
        is_constructor = isinstance(function, types.NumberClass | types.Integer)
        # NumPy reinterprets the bits of an np.uint64, which hash functions rely on.
        if function in TRUNCATING_FUNCTIONS or (is_constructor and operands[0][1] != types.uint64):
            arithmetic.check_range(*operands[0], np.dtype(numba_type.name))
        elif numba_type.signed and function in (operator.floordiv, operator.mod, divmod, math.gcd):
            values = [arithmetic.convert(*operand, types.int64) for operand in operands]
            if function is math.gcd:
                for value in values:
                    arithmetic.negate(value, signed=True)
            elif function is not operator.mod:
                arithmetic.check_quotient(*values)

    def _check_float_result(
        self,
        function: object,
        operands: list[TypedValue],
        result: TypedValue,
        result_type: types.Type,
    ) -> None:
        """Emit the checks that must follow Numba's lowering of `function`."""
        if (
            function in CHECKED_FLOAT_FUNCTIONS
            and operands
            and isinstance(result_type, types.Float)
        ):
            *arguments, value = (
                self.context.cast(self.builder, *x, types.float64) for x in (*operands, result)
            )
            self.arithmetic.check_float_result(function, arguments, value)
