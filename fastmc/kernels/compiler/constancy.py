"""Lets a helper test whether a float is a compile-time constant of the whole kernel.

LLVM has ``llvm.is.constant``, but Numba optimizes each overload separately, where that intrinsic
would fold to false for every argument. So helpers call a stub that is opaque to the optimizer, and
the kernel replaces the stub when it is linked.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .internals import BaseContext, IntrinsicDefinition, cgutils

_SYMBOL = "fastmc_is_constant"
_INT1 = ir.IntType(1)
IS_CONSTANT_IR = f"""
declare i1 @llvm.is.constant.f64(double)

define i1 @{_SYMBOL}(double %value) alwaysinline {{
  %result = call i1 @llvm.is.constant.f64(double %value)
  ret i1 %result
}}
"""
"""The definition that a kernel links in. Without it, `is_constant` returns False."""


@intrinsic
def is_constant(_: object, value: types.Type) -> IntrinsicDefinition:
    """Return whether LLVM has folded `value` to a constant. Results must not depend on that."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        function_type = ir.FunctionType(_INT1, [ir.DoubleType()])
        function = cgutils.get_or_insert_function(builder.module, function_type, _SYMBOL)
        if function.is_declaration:
            function.linkage = "linkonce"  # It may be replaced, so LLVM assumes nothing about it.
            function.attributes.add("readnone")
            function.attributes.add("nounwind")
            ir.IRBuilder(function.append_basic_block()).ret(_INT1(0))
        return builder.call(function, values)

    return types.boolean(types.float64), lower
