"""Rewrites Numba's IR of a user's function, so that it calls the `substitutes`."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType

import numpy as np

from ...kernels.compiler.internals import errors, find_callname, get_definition, guard, ir
from . import substitutes

_BUILTINS = {id(any): substitutes.any_of, id(all): substitutes.all_of}
_DTYPES = {id(int): np.int64, id(float): np.float64, id(bool): np.bool_}
_CLASS_CONSUMERS = ("isinstance", "builtins"), ("map", "builtins")
_POWERS = ("pow", "builtins"), ("pow", "_operator"), ("power", "numpy")
_SUBSTITUTES = {
    ("float", "builtins"): substitutes.as_float,
    ("int", "builtins"): substitutes.as_int,
    ("clip", "numpy"): substitutes.clip,
    ("dot", "numpy"): substitutes.dot,
    ("matmul", "numpy"): substitutes.dot,
}
_ARRAY_FUNCTIONS = """all amax amin any argmax argmin argsort bincount clip count_nonzero cumsum
    dot max mean median min prod roll sort std sum unique var where""".split()  # noqa: SIM905
"""With the ufuncs, these are NumPy's functions for which a list or tuple is never a shape."""


class Rewriter:
    """Rewrites the blocks of `func_ir`. `make_helper` compiles a substitute like a user helper."""

    def __init__(self, func_ir: ir.FunctionIR, make_helper: Callable[..., object]) -> None:
        self.func_ir = func_ir
        self.make_helper = make_helper
        self.body: list[ir.Stmt] = []

    def rewrite(self, block: ir.Block) -> None:
        """Apply the substitutions to each assignment in `block`."""
        self.body = []
        for statement in block.body:
            if isinstance(statement, ir.Assign):
                self.scope = block.scope
                self.location = statement.loc
                statement.value = self._substitute(statement.value)
            self.body.append(statement)
        block.body = self.body

    def _emit_value(self, value: object) -> ir.Var:
        """Assign `value` to a new variable before the current statement, and return that."""
        variable = self.scope.make_temp(self.location)
        self.body.append(ir.Assign(value, variable, self.location))
        return variable

    def _make_call(self, function: Callable[..., object], *arguments: ir.Var) -> ir.Expr:
        callee = self._emit_value(ir.Global(function.__name__, function, self.location))
        return ir.Expr.call(callee, list(arguments), (), self.location)

    def _as_arrays(self, *arguments: ir.Var) -> list[ir.Var]:
        return [
            self._emit_value(self._make_call(substitutes.as_array, argument))
            for argument in arguments
        ]

    def _substitute(self, value: ir.AbstractRHS) -> ir.AbstractRHS:
        if isinstance(value, ir.Global) and id(value.value) in _BUILTINS:
            return ir.Global(value.name, _BUILTINS[id(value.value)], value.loc)
        if isinstance(value, ir.Global) and value.value is sum:
            return ir.Global(value.name, self.make_helper(substitutes.add_items), value.loc)
        if _is_attribute(value, "flat"):
            return self._make_call(substitutes.flat, value.value)
        if _is_attribute(value, "_replace"):
            return ir.Const(None, value.loc)  # Its call does not use it.
        operation = value.op if isinstance(value, ir.Expr) else None
        if operation in ("binop", "inplace_binop"):
            return self._substitute_operator(value)
        return self._substitute_call(value) if operation == "call" else value

    def _substitute_operator(self, value: ir.Expr) -> ir.Expr:
        if value.fn is operator.matmul:
            return self._make_call(substitutes.dot, *self._as_arrays(value.lhs, value.rhs))
        if value.fn in (operator.pow, operator.ipow):
            exponent = guard(get_definition, self.func_ir, value.rhs)
            if not (isinstance(exponent, ir.Const) and exponent.value >= 0):
                self._emit_value(self._make_call(substitutes.check_exponent, value.lhs, value.rhs))
        return value

    def _substitute_call(self, call: ir.Expr) -> ir.Expr | ir.Var:
        method = guard(get_definition, self.func_ir, call.func)
        if _is_attribute(method, "_replace") and call.kws:
            record = method.value
            for field, argument in call.kws:
                name = self._emit_value(ir.Const(field, self.location))
                record = self._emit_value(
                    self._make_call(substitutes.replace_field, record, name, argument)
                )
            return record
        name, module = call_name = guard(find_callname, self.func_ir, call) or ("", None)
        if call_name == ("tuple", "builtins") and call.args and self.func_ir.arg_count:
            state = self._emit_value(ir.Arg(self.func_ir.arg_names[0], 0, self.location))
            return self._make_call(substitutes.as_tuple, call.args[0], state)
        if call_name not in _CLASS_CONSUMERS:
            for argument in (*call.args, *dict(call.kws).values()):
                _replace_with_dtype(guard(get_definition, self.func_ir, argument))
        if module == "numpy" and (name in _ARRAY_FUNCTIONS or type(vars(np).get(name)) is np.ufunc):
            call.args = self._as_arrays(*call.args)
        if call_name == ("array", "numpy") and call.args:
            self._make_tuples(call.args[0])
        if "key" in dict(call.kws) and call_name == ("sorted", "builtins"):
            call.func = self._emit_helper(substitutes.sort_stably)
        elif "key" in dict(call.kws) and _is_attribute(method, "sort"):
            call.args = [method.value, self._emit_helper(substitutes.sort_stably)]
            call.func = self._emit_helper(substitutes.sort_in_place)
        if call_name in _POWERS and len(call.args) == 2:
            self._emit_value(self._make_call(substitutes.check_exponent, *call.args))
        if call_name == ("isinstance", "builtins"):
            self._emit_value(self._make_call(substitutes.check_class, call.args[0]))
        if call_name == ("map", "builtins") and len(call.args) == 2:
            call.args = [self._wrap_builtin(call.args[0]), call.args[1]]
        if call_name in _SUBSTITUTES and (call.args or call.kws):
            call.func = self._emit_value(ir.Global(name, _SUBSTITUTES[call_name], self.location))
        return call

    def _wrap_builtin(self, variable: ir.Var) -> ir.Var:
        """Return a helper that calls the builtin in `variable`, since Numba's call is unchecked."""
        function = _get_constant(self.func_ir, variable)
        if not isinstance(function, BuiltinFunctionType | type):
            return variable
        code = (lambda value: builtin(value)).__code__  # type: ignore[name-defined]  # noqa: F821
        return self._emit_helper(FunctionType(code, {"__name__": __name__, "builtin": function}))

    def _emit_helper(self, function: Callable[..., object]) -> ir.Var:
        """Return a new variable that holds `function`, compiled as a user's helper is."""
        return self._emit_value(
            ir.Global(function.__name__, self.make_helper(function), self.location)
        )

    def _make_tuples(self, variable: ir.Var) -> None:
        """Turn a list display in `variable`, and its rows, into tuples, which may mix types."""
        first, *others = self.func_ir._definitions[variable.name] or [None]
        is_list = isinstance(first, ir.Expr) and first.op == "build_list" and first.items
        if is_list and variable.is_temp and not others:
            first.op = "build_tuple"
            for item in first.items:
                self._make_tuples(item)


def _get_constant(func_ir: ir.FunctionIR, variable: ir.Var) -> object:
    """Return the value of `variable` if it is a global or an attribute of one, or else None."""
    try:
        return func_ir.infer_constant(variable)
    except errors.ConstantInferenceError:
        return None


def pass_dtypes_by_keyword(func_ir: ir.FunctionIR) -> None:
    """Pass ``np.array`` dtypes by keyword. Numba drops a positional one for a comprehension."""
    for block in func_ir.blocks.values():
        for call in block.find_exprs("call"):
            if len(call.args) == 2 and guard(find_callname, func_ir, call) == ("array", "numpy"):
                call.args, call.kws = call.args[:1], [("dtype", call.args[1]), *call.kws]


def _is_attribute(value: ir.AbstractRHS, name: str) -> bool:
    return isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == name


def _replace_with_dtype(definition: ir.AbstractRHS | None) -> None:
    """Replace a `definition` that is ``int``, ``float`` or ``bool`` by NumPy's type, in place."""
    if isinstance(definition, ir.Global) and id(definition.value) in _DTYPES:
        definition.value = _DTYPES[id(definition.value)]
