"""Reads the operations in Numba's typed IR of a user's function."""

import operator
import re
from collections.abc import Hashable, Mapping
from types import CodeType
from typing import NamedTuple

from numba import types

from ...kernels.compiler.internals import ir

type Site = Hashable
"""Identifies an operation in the source, in every compilation of its function."""

_ALIASES = {
    pow: operator.pow,
    operator.abs: abs,
    **{
        getattr(operator, f"i{name}"): getattr(operator, name)
        for name in ("add", "sub", "mul", "pow", "lshift", "rshift", "floordiv")
    },
}
_VERSION_SUFFIXES = re.compile(r"_v\d+(?=_)|([._]\d+)+$")  # From inlining and from SSA.


class Operation(NamedTuple):
    """An operator or a call. A method's `function` is its name, and its first operand is `self`."""

    function: object
    operands: list[ir.Var]
    keywords: dict[str, ir.Var]
    starred: ir.Var | None = None  # A tuple of more operands.

    def get_site(self, code: CodeType, location: ir.Loc) -> Site:
        """Return the `Site` of this operation, which is at `location` in `code`."""
        names = tuple(_VERSION_SUFFIXES.sub("", operand.name) for operand in self.operands)
        return code, location.line, getattr(self.function, "__name__", None), names


def read_operation(expression: ir.Expr, typemap: Mapping[str, types.Type]) -> Operation | None:
    """Return the operation of `expression`, or None if it is neither an operator nor a call."""
    match expression.op:
        case "binop":
            return Operation(expression.fn, [expression.lhs, expression.rhs], {})
        case "inplace_binop":
            return Operation(expression.immutable_fn, [expression.lhs, expression.rhs], {})
        case "unary":
            return Operation(expression.fn, [expression.value], {})
        case "call":
            callee_type, operands = typemap[expression.func.name], list(expression.args)
            if isinstance(callee_type, types.BoundFunction):
                key = callee_type.typing_key
                function = key[-1] if isinstance(key, tuple) else str(key).rpartition(".")[2]
                operands.insert(0, expression.func)
            elif isinstance(callee_type, types.Function):
                function = _ALIASES.get(callee_type.typing_key, callee_type.typing_key)
            else:
                function = callee_type
            return Operation(function, operands, dict(expression.kws), expression.vararg)
    return None
