"""Programs: the kernels that backends run, one call for each part of each block of a job.

A job is divided into *blocks*, whose results depend only on the job and the block's index. A CPU
runs a block in one call. A GPU divides it into *parts*, and runs each on one thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from .compiler.internals import BaseContext, IntrinsicDefinition, TypingContext, cgutils
from .compiler.jit import VECTOR_WORDS, compile_cached, inline
from .compiler.static import Static
from .random.streams import BLOCK_WORDS
from .simd.lanes import IntegerLanes, sum_lanes

LANES = 64
"""The number of episodes that a block samples concurrently: the columns of its step buffer."""

FAILED = -2
"""Replaces the truncation count of a part that recorded an error code or raised an exception."""

BLOCK_SUM_SYMBOL = "fastmc_block_sum"
_sum_over_threads = types.ExternalFunction(BLOCK_SUM_SYMBOL, types.uint64(types.uint64))


@dataclass(frozen=True)
class Width(Static):
    """The number of lanes that one call runs, and its vector sizes. Results do not depend on it."""

    lanes: int = LANES  # The columns of the step buffer.
    group_lanes: int = 2 * VECTOR_WORDS  # Lanes that step in one vector, with 32 random bits each.
    reducer_lanes: int = 16 if VECTOR_WORDS == 8 else 4  # Lanes whose sums fit in the registers.
    buffer_rows: int = 32  # Of a forward reducer's step buffer, which must fit in the L1 cache.
    plane_words: int = BLOCK_WORDS  # The 64-bit words in a bit plane.
    row_alignment: int = 1  # The guaranteed alignment of the rows of a table, in bytes.

    @property
    def group_generators(self) -> int:
        """The number of random generators in a group. Two lanes share each."""
        return self.group_lanes // 2

    def as_single_group(self) -> Width:
        """Return a copy in which all the lanes form one group."""
        return replace(self, group_lanes=self.lanes)

    @inline
    def sum_over_block(self, words: IntegerLanes) -> np.uint64:
        """Return the sum of the uint64 vector `words` over all the parts of the block."""
        return sum_lanes(words)


@dataclass(frozen=True)
class _ThreadWidth(Width):
    @inline
    def sum_over_block(self, words: IntegerLanes) -> np.uint64:
        # The GPU backend defines this function. It sums over BLOCK_WORDS threads.
        return _sum_over_threads(sum_lanes(words))


CPU_WIDTH = Width()
GPU_WIDTH = _ThreadWidth(
    lanes=2, group_lanes=2, reducer_lanes=2, buffer_rows=1, plane_words=1, row_alignment=16
)
"""A GPU runs one thread for each random generator of a block."""


@dataclass(frozen=True)
class Program(Static):
    """A block kernel. Its output depends only on the job and the index of the part."""

    part_count: ClassVar[int] = 1
    """The number of calls for each block. They divide the first axis of its output equally."""

    def run(self, job: Any, part: int, out: np.ndarray) -> int:
        """Run one `part` of `job` into `out` (float64, zeroed). Return the truncation count.

        `job` is a tuple of arrays and scalars, whose class the subclass defines.
        """
        raise NotImplementedError


_INT64 = ir.IntType(64)
_C_FUNCTION_TYPE = ir.FunctionType(_INT64, [_INT64] * 3)


@intrinsic
def _call_address(
    _: object, address: types.Type, first: types.Type, second: types.Type, third: types.Type
) -> IntrinsicDefinition:
    """Call the C function ``int64 f(int64, int64, int64)`` at `address`."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.call(builder.inttoptr(values[0], _C_FUNCTION_TYPE.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 4), lower


@intrinsic
def _make_c_callback(
    typing_context: TypingContext, function: types.Callable, arguments: types.BaseTuple
) -> IntrinsicDefinition:
    """Wrap ``function(*arguments, index)`` as the C function ``f(closure_pointer, index, 0)``.

    Return the address of f, and `closure_pointer`, which points to `arguments` on the caller's
    stack. f returns 0, or 1 after an exception.
    """
    signature = typing_context.resolve_function_type(function, (*arguments, types.int64), {})
    return_type = types.UniTuple(types.int64, 2)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        closure = cgutils.alloca_once_value(builder, values[1])
        argument_types = types.voidptr, types.int64
        # `inner` has Numba's calling convention, which can raise, and `outer` has C's.
        inner_type = context.call_conv.get_function_type(types.none, argument_types)
        inner, outer = (
            ir.Function(builder.module, function_type, builder.module.get_unique_name("callback"))
            for function_type in (inner_type, _C_FUNCTION_TYPE)
        )
        inner.linkage = outer.linkage = "internal"
        body = ir.IRBuilder(inner.append_basic_block())
        address, index = context.call_conv.get_arguments(inner)
        context.get_function(function, signature)(
            body,
            [*cgutils.unpack_tuple(body, body.load(body.bitcast(address, closure.type))), index],
        )
        context.call_conv.return_native_none(body)
        body = ir.IRBuilder(outer.append_basic_block())
        inner_values = body.inttoptr(outer.args[0], cgutils.voidptr_t), outer.args[1]
        status, _ = context.call_conv.call_function(
            body, inner, types.none, argument_types, inner_values
        )
        body.ret(body.zext(status.is_error, _INT64))
        addresses = [builder.ptrtoint(pointer, _INT64) for pointer in (outer, closure)]
        return context.make_tuple(builder, return_type, addresses)

    return return_type(function, arguments), lower


@inline
def run_part(
    program: Program,
    job: object,
    first_part: int,
    out: np.ndarray,
    truncation_counts: np.ndarray,
    index: int,
) -> None:
    """Run part ``first_part + index`` into ``out[index]`` and ``truncation_counts[index]``."""
    truncation_counts[index] = FAILED  # This remains if `run` raises.
    truncation_counts[index] = program.run(job, first_part + index, out[index])


@inline
def run_parts(
    program: Program,
    job: object,
    first_part: int,
    out: np.ndarray,
    truncation_counts: np.ndarray,
    driver_address: int,
) -> None:
    """Run one part for each item of `truncation_counts` (int64), starting at `first_part`.

    `driver_address` is the address of `run_parallel`, or 0 to run serially. Calling it by address
    lets one parallel driver serve every program, so that each program is compiled only once.
    """
    if driver_address:
        callback_address, closure_pointer = _make_c_callback(
            run_part, (program, job, first_part, out, truncation_counts)
        )
        _call_address(driver_address, callback_address, closure_pointer, len(truncation_counts))
    else:
        for index in range(len(truncation_counts)):
            run_part(program, job, first_part, out, truncation_counts, index)


@partial(compile_cached, parallel=True, no_cfunc_wrapper=False, _nrt=True)
def run_parallel(callback_address: int, closure_pointer: int, count: int) -> int:
    """Call a `_make_c_callback` function for each index below `count`, on Numba's threads.

    Numba's runtime allows only the main thread to call this.
    """
    for index in prange(count):
        _call_address(callback_address, closure_pointer, np.int64(index), 0)
    return 0
