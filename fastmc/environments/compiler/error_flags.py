"""Sticky error flags for one compiled function, which cost no branch where they are set.

A branch to an early return would make a vectorized loop mask everything after it. With flags, the
function continues on a wrapped integer or a NaN, and raises the first error when it returns.
"""

from llvmlite import ir

from ...kernels.compiler.internals import BaseContext, callconv, cgutils

_WORD = ir.IntType(64)
_NO_EXCEPTION = callconv.excinfo_ptr_t(None)
_OVERFLOW = "an integer result does not fit in 64 bits; bound the operands, or use floats"


class ErrorFlags:
    """The flags of the function that `builder` is building.

    `raise_pending` must precede anything that an invalid value could keep from terminating.
    """

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder
        self._overflow = cgutils.alloca_once_value(builder, _WORD(0))  # The flag is its sign bit.
        self._exception = cgutils.alloca_once_value(builder, _NO_EXCEPTION)

    def _make_exception(self, error: type[Exception], *arguments: str) -> ir.Value:
        description = self.context.call_conv.build_excinfo_struct(error, arguments, None, None)
        return self.context.get_python_api(self.builder).serialize_object(description)

    def _get_pending(self) -> ir.Value:
        """Return the exception to raise, or a null pointer."""
        builder = self.builder
        overflowed = builder.icmp_signed("<", builder.load(self._overflow), _WORD(0))
        overflow = self._make_exception(OverflowError, _OVERFLOW)
        return builder.select(overflowed, overflow, builder.load(self._exception))

    def _record_exception(self, condition: ir.Value, exception: ir.Value) -> None:
        builder = self.builder
        earlier = builder.load(self._exception)
        is_first = builder.and_(condition, cgutils.is_null(builder, earlier))
        builder.store(builder.select(is_first, exception, earlier), self._exception)

    def record_overflow(self, condition: ir.Value) -> None:
        """Record an integer overflow if `condition` is true, or if it is a negative word."""
        builder = self.builder
        word = condition if condition.type == _WORD else builder.sext(condition, _WORD)
        builder.store(builder.or_(builder.load(self._overflow), word), self._overflow)

    def record_error(self, condition: ir.Value, error: type[Exception], message: str) -> None:
        """Record ``error(message)`` if `condition` is true."""
        self._record_exception(condition, self._make_exception(error, message))

    def record_status(self, status: callconv.Status) -> None:
        """Record the exception of a call that returned `status`, if it raised one."""
        stop = self._make_exception(StopIteration)  # Numba gives it a code, and no pointer.
        exception = self.builder.select(status.is_user_exc, status.excinfoptr, stop)
        self._record_exception(status.is_error, exception)

    def raise_pending(self) -> None:
        """Return from the function with the recorded exception, if there is one."""
        builder = self.builder
        with builder.if_then(cgutils.is_not_null(builder, self._get_pending()), likely=False):
            builder.ret(callconv.RETCODE_USEREXC)  # `amend_return` stores the exception.

    def amend_return(self, block: ir.Block) -> None:
        """Make the return that ends `block` raise the recorded exception, if there is one."""
        builder = self.builder
        code = block.instructions.pop().return_value
        block.terminator = None
        builder.position_at_end(block)
        slot = self.context.call_conv._get_excinfo_argument(builder.function)
        pending = self._get_pending()
        is_pending = cgutils.is_not_null(builder, pending)
        builder.store(builder.select(is_pending, pending, builder.load(slot)), slot)
        builder.ret(builder.select(is_pending, callconv.RETCODE_USEREXC, code))
