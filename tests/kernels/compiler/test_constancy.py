"""Compile-time constants are detected across Numba's overloads."""

from numba.extending import register_jitable

from fastmc.kernels.compiler.constancy import is_constant
from fastmc.kernels.compiler.jit import kernel


@register_jitable(forceinline=True)
def is_double_constant(value):
    return is_constant(2 * value)


@kernel
def check_literal_and_argument(value):
    return is_double_constant(4.0), is_double_constant(value)


def test_is_constant_distinguishes_literal_from_argument_inside_overload():
    assert check_literal_and_argument(4.0) == (True, False)
