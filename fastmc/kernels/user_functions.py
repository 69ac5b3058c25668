"""Calls user functions from kernels, and defines the arguments of user estimators and update rules.

No exception propagates through a kernel, since Numba would then leak the kernel's arrays, and could
not vectorize the loop. A failure becomes an *error code* instead. The kernel records it in the
job's *signals* (an int64 array) and stops, and Python raises the exception afterwards.
"""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiler.internals import BaseContext, CompileResult, IntrinsicDefinition, callconv, cgutils
from .compiler.jit import Index, inline, kernel
from .compiler.linking import LateBoundFunction
from .compiler.static import Static
from .stats.updates import Span, Steps

ROLES = "reset", "step", "observe", "policy", "begin", "estimator", "update", "on_step"
"""The roles that a user function can have. Kernels refer to a role by its index."""
RESET, STEP, OBSERVE, POLICY, BEGIN, ESTIMATOR, UPDATE, ON_STEP = range(len(ROLES))
ALGORITHM_ROLES = ROLES[ESTIMATOR:]
"""The roles that are not part of a simulator."""

ERROR_CODE, STOP_FLAG, INVALID_VALUE = range(3)
"""Indices into a job's signals: the first error, a request to stop, and the offending value."""

EXCEPTION_BASE = 1 << 8
"""The error code of an exception is ``EXCEPTION_BASE * exception_address + role_index``.

The address is 1 for StopIteration. Smaller error codes report invalid values.
"""


class StopRequest(Protocol):
    """A cancellation flag, such as a `threading.Event`."""

    def is_set(self) -> bool: ...


STOP_REQUEST: ContextVar[StopRequest | None] = ContextVar("stop_request", default=None)
"""The flag by which the caller cancels this thread's work."""

SHOULD_STOP_SYMBOL = "fastmc_should_stop"
_POLL_INTERVAL = 1 << 14  # Iterations. Polling takes the GIL, so few loops should ever reach this.
_INT64 = ir.IntType(64)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
def _poll_stop_request(iteration_count: int) -> int:
    """Return whether STOP_REQUEST is set. A GPU, which cannot poll, uses `iteration_count`."""
    request = STOP_REQUEST.get()
    return request is not None and request.is_set()


llvm.add_symbol(SHOULD_STOP_SYMBOL, ctypes.cast(_poll_stop_request, ctypes.c_void_p).value)
_is_stop_requested = types.ExternalFunction(SHOULD_STOP_SYMBOL, types.int64(types.int64))


@inline
def count_iteration(iteration_count: int) -> int:
    """Increment the `iteration_count` of a user's ``while`` loop. Raise if the job is canceled."""
    iteration_count += 1
    if iteration_count % _POLL_INTERVAL == 0 and _is_stop_requested(iteration_count):
        raise TimeoutError("a while loop was stopped")
    return iteration_count


def emit_cast(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    source: types.Type,
    target: types.Type,
) -> ir.Value:
    """Cast `value` from `source` to `target`. Unlike Numba's cast, recurse into named tuples."""
    if str(source) == str(target):  # The types may still differ, in a class that was redefined.
        return value
    if not isinstance(source, types.BaseNamedTuple):
        return context.cast(builder, value, source, target)
    items = zip(cgutils.unpack_tuple(builder, value), source, target, strict=True)
    return context.make_tuple(
        builder, target, [emit_cast(context, builder, *item) for item in items]
    )


class LoweredCode(Protocol):
    """User functions that have been compiled to LLVM IR."""

    @property
    def lowered(self) -> Mapping[str, CompileResult]:
        """The result of `lower_to_ir` for each function, by role."""


@dataclass(frozen=True)
class UserCode[Code: LoweredCode](Static):
    """User functions for some of the ROLES. `digest` is a hash of their IR."""

    digest: str
    code: Code = field(compare=False, repr=False)

    def get_symbol(self, role: str) -> str:
        """Return the symbol by which helpers call the function that has this `role`."""
        return f"fastmc_{role}_{hashlib.sha256(self.get_type_key().encode()).hexdigest()[:12]}"

    def get_late_functions(self) -> dict[str, LateBoundFunction]:
        return {
            self.get_symbol(role): LateBoundFunction(self.digest, lowered)
            for role, lowered in self.code.lowered.items()
        }


@intrinsic(prefer_literal=True)
def call_user_function(
    _: object, user_code: types.Type, role_index: types.IntegerLiteral, arguments: types.BaseTuple
) -> IntrinsicDefinition:
    """Call the function of `user_code`, a `UserCode`, that has the constant `role_index`.

    Return ``(result, 0)``, or ``(zeros, error_code)`` if it raises, or ``(0, 0)`` if it is absent.
    """
    role = ROLES[role_index.literal_value]
    lowered = user_code.value.code.lowered.get(role)
    value_type = types.int64 if lowered is None else types.unliteral(lowered.signature.return_type)
    return_type = types.Tuple([value_type, types.int64])

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        if lowered is None:
            return context.make_tuple(builder, return_type, [_INT64(0), _INT64(0)])
        argument_values = cgutils.unpack_tuple(builder, values[2])
        casts = zip(argument_values, arguments, lowered.signature.args, strict=True)
        cast_values = [emit_cast(context, builder, *cast) for cast in casts]
        descriptor = copy(lowered.fndesc)
        descriptor.mangled_name = user_code.value.get_symbol(role)
        status, value = context.call_internal_no_propagate(
            builder, descriptor, lowered.signature, cast_values
        )
        value = emit_cast(context, builder, value, lowered.signature.return_type, value_type)
        exception = builder.ptrtoint(status.excinfoptr, _INT64)
        exception = builder.select(status.is_user_exc, exception, _INT64(1))
        error_code = builder.add(
            builder.mul(exception, _INT64(EXCEPTION_BASE)), _INT64(role_index.literal_value)
        )
        error_code = builder.select(status.is_error, error_code, _INT64(0))
        return context.make_tuple(builder, return_type, [value, error_code])

    return return_type(user_code, role_index, arguments), lower


@intrinsic
def _raise_from_address(_: object, address: types.Type) -> IntrinsicDefinition:
    """Raise the exception whose Numba ``excinfo`` structure is at `address`."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> None:
        exception = builder.inttoptr(values[0], callconv.excinfo_ptr_t)
        status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, exception)
        with builder.if_then(status.is_error):
            context.call_conv.return_status_propagate(builder, status)

    return types.void(types.int64), lower


@kernel
def raise_user_exception(error_code: int) -> None:
    """Raise the exception in `error_code`. That frees it, so call this only once for each."""
    if error_code // EXCEPTION_BASE == 1:
        raise StopIteration
    _raise_from_address(error_code // EXCEPTION_BASE)


@inline
def record_error(signals: np.ndarray, error_code: Index) -> None:
    """Store `error_code` in `signals`, unless it is 0 or an error is already stored."""
    if error_code and not signals[ERROR_CODE]:
        signals[ERROR_CODE] = error_code


@inline
def should_stop(signals: np.ndarray) -> bool:
    """Return whether `signals` holds an error code or a request to stop."""
    return bool(signals[ERROR_CODE] | signals[STOP_FLAG])


class Episode(NamedTuple):
    """The episode that a user's estimator or update rule gets. States and actions are indices."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ratios: np.ndarray
    next_states: np.ndarray  # The last is -1 after termination, and a state after truncation.
    gamma: float


class Step(NamedTuple):
    """The transition that a user's `on_step` rule gets."""

    state: Index
    action: Index
    reward: float
    ratio: float
    next_state: Index  # -1 after termination, and then so is `next_action`.
    next_action: Index


class Learner(NamedTuple):
    """The arrays that a user's update rule modifies, and its parameters."""

    v: np.ndarray
    q: np.ndarray
    visits: np.ndarray
    gamma: float
    step_size: float


class CallbackContext(NamedTuple):
    """What a kernel needs to build an `Episode` and to report a user function's errors."""

    action_count: int
    gamma: float
    signals: np.ndarray


class _UserFunctionCode(LoweredCode, Protocol):
    @property
    def reads_labels(self) -> bool: ...


@dataclass(frozen=True)
class UserFunction[Code: _UserFunctionCode](UserCode[Code]):
    """A user's estimator or update rule."""

    @property
    def reads_labels(self) -> bool:
        """Whether it reads `states`, `actions` or `next_states`. If not, they are not filled."""
        return bool(self.code.reads_labels)

    @inline
    def make_episode(
        self, context: CallbackContext, steps: Steps, span: Span, labels: np.ndarray
    ) -> Episode:
        """Return the `span` of `steps` as an `Episode`. `labels` (3, >= length) is scratch."""
        start, stop = np.uint64(span.start), np.uint64(span.stop)
        length = stop - start
        states, actions, next_states = labels[0, :length], labels[1, :length], labels[2, :length]
        if self.reads_labels:
            next_state = span.next_state
            for step in range(span.stop - span.start - 1, -1, -1):
                index = np.uint64(step)
                pair = np.uint32(steps.pairs[start + index])
                states[index] = pair // np.uint32(context.action_count)
                actions[index] = pair - states[index] * context.action_count
                next_states[index] = next_state
                next_state = states[index]
        rewards, ratios = steps.rewards[start:stop], steps.ratios[start:stop]
        return Episode(states, actions, rewards, ratios, next_states, context.gamma)
