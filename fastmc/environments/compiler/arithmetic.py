"""Emits LLVM IR for the arithmetic of users' functions, with Python's values or Python's errors.

Numba alone wraps integers, truncates unrepresentable floats and returns NaN outside a domain. The
checks here use only instructions that vectorize, and that LLVM folds for known ranges.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial, reduce

import numpy as np
from llvmlite import ir
from numba import types

from ...kernels.compiler.internals import cgutils, for_iter
from .error_flags import ErrorFlags

_WORD, _DOUBLE = ir.IntType(64), ir.DoubleType()
_INT64 = np.iinfo(np.int64)
_MAX_UNROLLED_EXPONENT = 3
_EXPONENT_BITS = 6  # Only a base of 0, 1 or -1 has a power of 64 or more that fits.
_POWERS_OF_TEN = [10.0 ** (1 << bit) for bit in range(9)]
_INVALID_ARGUMENTS: dict[object, tuple[str, float, bool]] = {
    math.sqrt: ("<", 0.0, False),
    math.log1p: ("<=", -1.0, False),
    math.acosh: ("<", 1.0, False),
    math.atanh: (">=", 1.0, True),
    **dict.fromkeys((math.log, math.log2, math.log10), ("<=", 0.0, False)),
    **dict.fromkeys((math.asin, math.acos), (">", 1.0, True)),
    **dict.fromkeys((math.sin, math.cos, math.tan), ("==", math.inf, True)),
}
"""For each function, a comparison with a bound, and whether it applies to the magnitude."""

_POLES = {operator.pow: "==", math.pow: "==", math.gamma: "<=", math.lgamma: "<="}
"""An infinite result is a pole, not an overflow, if this comparison of argument 0 with 0 holds."""

CHECKED_FLOAT_FUNCTIONS = {
    *_INVALID_ARGUMENTS, *_POLES, math.exp, math.exp2, math.expm1, math.cosh, math.sinh, math.ldexp,
}  # fmt: skip
"""The functions that raise in Python where C returns NaN or infinity."""

TRUNCATING_FUNCTIONS = {round, math.floor, math.ceil, math.trunc}
"""The functions that convert one float to an integer."""


def _sort_constant_last(*operands: ir.Value) -> list[ir.Value]:
    return sorted(operands, key=lambda operand: isinstance(operand, ir.Constant))


class Arithmetic:
    """The checked operations of one function, which record their errors in its `flags`."""

    def __init__(self, flags: ErrorFlags) -> None:
        self.context = flags.context
        self.builder = flags.builder
        self.flags = flags
        self._wraps = False

    def _record_overflow(self, condition: ir.Value) -> None:
        if not self._wraps:
            self.flags.record_overflow(condition)

    def _call_intrinsic(self, name: str, *values: ir.Value) -> ir.Value:
        value_type = values[0].type
        signature = ir.FunctionType(value_type, [value_type] * len(values))
        full_name = f"llvm.{name}.{value_type.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return self.builder.call(function, values)

    def _is_negative(self, value: ir.Value) -> ir.Value:
        return self.builder.icmp_signed("<", value, value.type(0))

    def _compare_magnitude(self, value: ir.Value, comparison: str, bound: float) -> ir.Value:
        magnitude = self._call_intrinsic("fabs", value)
        return self.builder.fcmp_ordered(comparison, magnitude, value.type(bound))

    def _emit_and(self, conditions: list[ir.Value]) -> ir.Value:
        result = cgutils.true_bit
        for condition in conditions:
            result = self.builder.and_(result, condition)
        return result

    def _to_double(self, value: ir.Value, value_type: types.Type) -> ir.Value:
        return self.context.cast(self.builder, value, value_type, types.float64)

    @contextmanager
    def for_each_number(
        self, value: ir.Value, value_type: types.Type
    ) -> Iterator[tuple[ir.Value, types.Type]]:
        """Emit a loop over the numbers of an array or of nested lists, or take a single number."""
        if isinstance(value_type, types.Array):
            iterator_type = types.NumpyFlatType(value_type)
            value = self.context.get_getattr(value_type, "flat")(
                self.context, self.builder, value_type, value, "flat"
            )
            with for_iter(self.context, self.builder, iterator_type, value) as loop:
                yield loop.value, value_type.dtype
            if self.context.enable_nrt:
                self.context.nrt.decref(self.builder, iterator_type, value)
        elif isinstance(value_type, types.List):
            with for_iter(self.context, self.builder, value_type, value) as loop:
                with self.for_each_number(loop.value, value_type.dtype) as number:
                    yield number
                if self.context.enable_nrt:
                    self.context.nrt.decref(self.builder, value_type.dtype, loop.value)
        else:
            yield value, value_type

    def check_range(self, value: ir.Value, value_type: types.Type, dtype: np.dtype) -> None:
        """Raise unless each number in `value` is within the range of the integer `dtype`.

        A float counts by its integer part. LLVM's cast of one that is out of range is undefined, so
        that raises at once.
        """
        builder = self.builder
        if isinstance(value_type, types.BaseTuple):
            for part, part_type in zip(
                cgutils.unpack_tuple(builder, value), value_type, strict=True
            ):
                self.check_range(part, part_type, dtype)
            return
        error: type[Exception]
        if dtype == np.bool_:
            low, high, error = 0, 1, ValueError
            message = "a sum of NumPy bools is their logical or; wrap each comparison in int()"
        else:
            low, high, error = np.iinfo(dtype).min, np.iinfo(dtype).max, OverflowError
            message = f"a number is out of bounds for {dtype}"
        with self.for_each_number(value, value_type) as (number, number_type):
            number_type = types.unliteral(number_type)
            if isinstance(number_type, types.Float):
                number = self._to_double(number, number_type)
                is_nan = builder.fcmp_unordered("uno", number, number)
                self.flags.record_error(is_nan, ValueError, "cannot convert float NaN to integer")
                lower_bound = min(low - 1.0, math.nextafter(low, -math.inf))
                is_outside = builder.or_(
                    builder.fcmp_ordered("<=", number, _DOUBLE(lower_bound)),
                    builder.fcmp_ordered(">=", number, _DOUBLE(high + 1.0)),
                )
                self.flags.record_error(is_outside, error, message)
                self.flags.raise_pending()
            elif isinstance(number_type, types.Integer):
                compare = builder.icmp_signed if number_type.signed else builder.icmp_unsigned
                if number_type.minval < low:
                    self.flags.record_error(compare("<", number, number.type(low)), error, message)
                if number_type.maxval > high:
                    self.flags.record_error(compare(">", number, number.type(high)), error, message)

    def convert(self, value: ir.Value, source: types.Type, target: types.Integer) -> ir.Value:
        """Cast the number `value` to the integer type `target`, which must be able to hold it."""
        self.check_range(value, source, np.dtype(target.name))
        return self.context.cast(self.builder, value, source, target)

    def add(self, left: ir.Value, right: ir.Value, signed: bool) -> ir.Value:
        """Return ``left + right``."""
        builder = self.builder
        result = builder.add(left, right)
        if signed:
            # The sum overflows if it is below one operand, unless the other is negative.
            left, right = _sort_constant_last(left, right)
            decreased = builder.sext(builder.icmp_signed("<", result, left), _WORD)
            self._record_overflow(builder.xor(decreased, right))
        else:
            self._record_overflow(builder.icmp_unsigned("<", result, left))
        return result

    def subtract(self, left: ir.Value, right: ir.Value, signed: bool) -> ir.Value:
        """Return ``left - right``."""
        builder = self.builder
        result = builder.sub(left, right)
        if signed:
            increased = builder.sext(builder.icmp_signed(">", result, left), _WORD)
            self._record_overflow(builder.xor(increased, right))
        else:
            self._record_overflow(builder.icmp_unsigned("<", left, right))
        return result

    def negate(self, value: ir.Value, signed: bool) -> ir.Value:
        """Return ``-value``."""
        return self.subtract(_WORD(0), value, signed)

    def take_absolute(self, value: ir.Value, signed: bool) -> ir.Value:
        """Return ``abs(value)``."""
        if not signed:
            return value
        return self.builder.select(self._is_negative(value), self.negate(value, signed), value)

    def multiply(self, left: ir.Value, right: ir.Value, signed: bool) -> ir.Value:
        """Return ``left * right``. AVX2 has no wide product, so the check uses 32-bit halves."""
        builder = self.builder
        result = builder.mul(left, right)
        left, right = _sort_constant_last(left, right)
        if signed and isinstance(right, ir.Constant) and right.constant:
            bounds = (int(Fraction(limit, right.constant)) for limit in (_INT64.min, _INT64.max))
            low, high = sorted(min(bound, _INT64.max) for bound in bounds)
            offset = builder.sub(left, _WORD(low))
            self._record_overflow(builder.icmp_unsigned(">", offset, _WORD(high - low)))
            return result
        limit = _WORD(-1)
        # Redundant, but it removes the whole check for a factor that is known to be 0 or 1.
        may_overflow = self._emit_and(
            [builder.icmp_unsigned(">", x, _WORD(1)) for x in (left, right)]
        )
        if signed:
            limit = builder.add(
                _WORD(_INT64.max), builder.lshr(builder.xor(left, right), _WORD(63))
            )
            left, right = (
                builder.select(self._is_negative(x), builder.neg(x), x) for x in (left, right)
            )
        left_high, right_high = (builder.lshr(x, _WORD(32)) for x in (left, right))
        left_low, right_low = (builder.and_(x, _WORD(2**32 - 1)) for x in (left, right))
        middle = builder.add(builder.mul(left_high, right_low), builder.mul(left_low, right_high))
        middle = builder.add(middle, builder.lshr(builder.mul(left_low, right_low), _WORD(32)))
        upper = builder.or_(builder.mul(left_high, right_high), builder.lshr(middle, _WORD(32)))
        is_too_large = builder.or_(
            builder.icmp_unsigned("!=", upper, _WORD(0)),
            builder.icmp_unsigned(">", builder.mul(left, right), limit),
        )
        self._record_overflow(builder.and_(may_overflow, is_too_large))
        return result

    def raise_to_power(self, base: ir.Value, exponent: ir.Value, signed: bool) -> ir.Value:
        """Return ``base ** exponent``, by squaring, for an `exponent` that is not negative."""
        builder = self.builder
        if isinstance(exponent, ir.Constant) and 0 <= exponent.constant <= _MAX_UNROLLED_EXPONENT:
            return reduce(
                partial(self.multiply, signed=signed), [base] * exponent.constant, _WORD(1)
            )
        is_large = builder.icmp_unsigned(">=", exponent, _WORD(1 << _EXPONENT_BITS))
        # A large exponent becomes 64 or 65, which has the same parity and overflows as it does.
        reduced = builder.or_(builder.and_(exponent, _WORD(1)), _WORD(1 << _EXPONENT_BITS))
        exponent = builder.select(is_large, reduced, exponent)
        value_type = types.int64 if signed else types.uint64
        result, estimate, square = _WORD(1), _DOUBLE(1.0), self._to_double(base, value_type)
        for bit in range(_EXPONENT_BITS + 1):
            is_set = builder.trunc(builder.lshr(exponent, _WORD(bit)), cgutils.bool_t)
            result = builder.select(is_set, builder.mul(result, base), result)
            estimate = builder.select(is_set, builder.fmul(estimate, square), estimate)
            base, square = builder.mul(base, base), builder.fmul(square, square)
        # A result that has wrapped is at least 2**64 away from the float estimate.
        error = builder.fsub(estimate, self._to_double(result, value_type))
        self._record_overflow(self._compare_magnitude(error, ">", 2.0**63))
        return result

    def _clip_shift(self, count: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return `count` clipped to 63, beyond which LLVM's shifts are undefined, and if it was."""
        self.flags.record_error(self._is_negative(count), ValueError, "negative shift count")
        count = self.builder.select(self._is_negative(count), _WORD(0), count)
        is_clipped = self.builder.icmp_signed(">", count, _WORD(63))
        return self.builder.select(is_clipped, _WORD(63), count), is_clipped

    def shift_left(self, value: ir.Value, count: ir.Value, signed: bool) -> ir.Value:
        """Return ``value << count``."""
        builder = self.builder
        count, is_clipped = self._clip_shift(count)
        result = builder.select(is_clipped, _WORD(0), builder.shl(value, count))
        restored = (builder.ashr if signed else builder.lshr)(result, count)
        self._record_overflow(builder.icmp_unsigned("!=", restored, value))
        return result

    def shift_right(self, value: ir.Value, count: ir.Value, signed: bool) -> ir.Value:
        """Return ``value >> count``."""
        count, is_clipped = self._clip_shift(count)
        if signed:
            return self.builder.ashr(value, count)
        return self.builder.select(is_clipped, _WORD(0), self.builder.lshr(value, count))

    @contextmanager
    def allow_wraparound(self) -> Iterator[None]:
        """Do not record overflow for the operations emitted in this context."""
        self._wraps = True
        yield
        self._wraps = False

    def check_quotient(self, dividend: ir.Value, divisor: ir.Value) -> None:
        """Record the one signed floor division that overflows."""
        is_minimum = self.builder.icmp_signed("==", dividend, _WORD(types.int64.minval))
        negates = self.builder.icmp_signed("==", divisor, _WORD(-1))
        self._record_overflow(self.builder.and_(is_minimum, negates))

    def check_float_result(
        self, function: object, arguments: list[ir.Value], result: ir.Value
    ) -> None:
        """Raise as CPython does if finite `arguments`, which are doubles, gave NaN or infinity.

        `function` is one of `CHECKED_FLOAT_FUNCTIONS`.
        """
        builder, first = self.builder, arguments[0]
        name = "**" if function is operator.pow else f"math.{getattr(function, '__name__', '')}"
        domain_error = ValueError, f"math domain error in {name}"
        record_error = self.flags.record_error
        if function in _INVALID_ARGUMENTS:
            comparison, bound, by_magnitude = _INVALID_ARGUMENTS[function]
            value = self._call_intrinsic("fabs", first) if by_magnitude else first
            record_error(builder.fcmp_ordered(comparison, value, _DOUBLE(bound)), *domain_error)
            return
        are_numbers = [builder.fcmp_ordered("ord", x, x) for x in arguments]
        is_nan = builder.fcmp_unordered("uno", result, result)
        record_error(self._emit_and([is_nan, *are_numbers]), *domain_error)
        are_finite = [self._compare_magnitude(x, "<", math.inf) for x in arguments]
        is_infinite = self._emit_and([self._compare_magnitude(result, "==", math.inf), *are_finite])
        if function in _POLES:
            is_pole = builder.and_(
                is_infinite, builder.fcmp_ordered(_POLES[function], first, _DOUBLE(0))
            )
            division_error = ZeroDivisionError, "zero to a negative power"
            record_error(is_pole, *(division_error if function is operator.pow else domain_error))
        record_error(is_infinite, OverflowError, f"math range error in {name}")

    def round_to_digits(self, value: ir.Value, digits: ir.Value) -> ir.Value:
        """Return Python's ``round(value, digits)`` of a double.

        Python rounds the exact value, so 2.675 gives 2.67. Scaling by a power of ten can round to
        a false tie, which the scaling's exact error, from a fused multiply-add, resolves.
        """
        builder = self.builder
        is_coarse = self._is_negative(digits)
        count = builder.select(is_coarse, builder.neg(digits), digits)
        scale = _DOUBLE(1.0)
        for bit, power in enumerate(_POWERS_OF_TEN):
            is_set = builder.trunc(builder.lshr(count, _WORD(bit)), cgutils.bool_t)
            scale = builder.select(is_set, builder.fmul(scale, _DOUBLE(power)), scale)
        is_huge = builder.icmp_unsigned(">", count, _WORD(308))
        scale = builder.select(is_huge, _DOUBLE(math.inf), scale)
        scaled = builder.select(is_coarse, builder.fdiv(value, scale), builder.fmul(value, scale))
        error = builder.select(
            is_coarse,
            self._call_intrinsic("fma", builder.fneg(scaled), scale, value),
            self._call_intrinsic("fma", value, scale, builder.fneg(scaled)),
        )
        nearest = self._call_intrinsic("rint", scaled)
        is_false_tie = builder.and_(
            self._compare_magnitude(builder.fsub(scaled, nearest), "==", 0.5),
            builder.fcmp_ordered("!=", error, _DOUBLE(0)),
        )
        correction = self._call_intrinsic("copysign", _DOUBLE(0.5), error)
        nearest = builder.select(is_false_tie, builder.fadd(scaled, correction), nearest)
        result = builder.select(
            is_coarse, builder.fmul(nearest, scale), builder.fdiv(nearest, scale)
        )
        result = builder.select(builder.fcmp_ordered("==", nearest, _DOUBLE(0)), nearest, result)
        return builder.select(self._compare_magnitude(scaled, "<", 2.0**53), result, value)


INTEGER_OPERATIONS: dict[object, Callable[..., ir.Value]] = {
    operator.add: Arithmetic.add,
    operator.sub: Arithmetic.subtract,
    operator.mul: Arithmetic.multiply,
    operator.pow: Arithmetic.raise_to_power,
    operator.lshift: Arithmetic.shift_left,
    operator.rshift: Arithmetic.shift_right,
    operator.neg: Arithmetic.negate,
    abs: Arithmetic.take_absolute,
}
"""Each takes 64-bit operands, and whether they are signed."""
