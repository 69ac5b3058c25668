"""A SIMD vector type for Numba, with one value in each lane.

Operators are elementwise. A scalar operand is cast to the vector's element type, so bytes stay
bytes and unsigned words stay unsigned. Everything lowers to LLVM's portable vector instructions,
which give the same bits on any processor, with or without SIMD hardware.

`where`, `minimum`, `full_like` and `view` accept scalars too, so that one function can implement a
rule both for a single episode and for a vector of episodes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..compiler.internals import BaseContext, IntrinsicDefinition, Signature, TypingContext, cgutils
from ..compiler.jit import inline

type Lanes = Any
"""A vector or a scalar whose type Numba infers. The protocols below are its checked forms."""


class _NumericLanes(Protocol):
    def __add__(self, other: Lanes, /) -> Lanes: ...
    def __radd__(self, other: Lanes, /) -> Lanes: ...
    def __sub__(self, other: Lanes, /) -> Lanes: ...
    def __rsub__(self, other: Lanes, /) -> Lanes: ...
    def __mul__(self, other: Lanes, /) -> Lanes: ...
    def __rmul__(self, other: Lanes, /) -> Lanes: ...
    def __lt__(self, other: Lanes, /) -> Lanes: ...
    def __le__(self, other: Lanes, /) -> Lanes: ...
    def __gt__(self, other: Lanes, /) -> Lanes: ...
    def __ge__(self, other: Lanes, /) -> Lanes: ...


class Mask(Protocol):
    """A bool, or a vector of bool."""

    def __and__(self, other: Lanes, /) -> Lanes: ...
    def __or__(self, other: Lanes, /) -> Lanes: ...
    def __xor__(self, other: Lanes, /) -> Lanes: ...
    def __invert__(self) -> Lanes: ...


class FloatLanes(_NumericLanes, Protocol):
    """A float64, or a vector of float64."""

    def __truediv__(self, other: Lanes, /) -> Lanes: ...
    def __rtruediv__(self, other: Lanes, /) -> Lanes: ...


class IntegerLanes(_NumericLanes, Mask, Protocol):
    """An integer, or a vector of integers. On a vector, ``>>`` is a logical shift."""

    def __lshift__(self, other: Lanes, /) -> Lanes: ...
    def __rshift__(self, other: Lanes, /) -> Lanes: ...


type _OperatorEmitter = Callable[[ir.IRBuilder, types.Type, ir.Value, ir.Value], ir.Value]

_INT32 = ir.IntType(32)


class LanesType(types.Type):
    """The Numba type of a vector of `count` values of `dtype`."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = types.unliteral(dtype), count
        super().__init__(f"Lanes({self.dtype}, {count})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: LanesType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.count))


def _find_vector_type(*operand_types: types.Type) -> types.Type:
    """Return the first `LanesType` among `operand_types`, or None."""
    return next((operand for operand in operand_types if isinstance(operand, LanesType)), None)


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """Emit a vector of `count` copies of the scalar `value`."""
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, count)(None))


def _emit_cast(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    source: types.Type,
    target: types.Type,
) -> ir.Value:
    """Cast `value` from `source` to `target`, broadcasting a scalar if `target` is a vector."""
    if isinstance(target, LanesType) and source != target:
        return emit_broadcast(
            builder, context.cast(builder, value, source, target.dtype), target.count
        )
    return context.cast(builder, value, source, target)


def _define_operator(
    functions: list[Callable[..., object]], emit: _OperatorEmitter, is_comparison: bool = False
) -> None:
    """Overload the binary `functions` for two vectors of one type, or a vector and a scalar."""

    def typer(left, right):  # type: ignore[no-untyped-def]  # Numba matches bare signatures.
        vector_type = _find_vector_type(left, right)
        scalar_types = (types.Number, types.Boolean)
        if vector_type is None or not all(
            x == vector_type or isinstance(x, scalar_types) for x in (left, right)
        ):
            return None
        return LanesType(types.boolean, vector_type.count) if is_comparison else vector_type

    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        vector_type = _find_vector_type(*signature.args)
        operands = zip(values, signature.args, strict=True)
        return emit(
            builder,
            vector_type.dtype,
            *(_emit_cast(context, builder, *operand, vector_type) for operand in operands),
        )

    for function in functions:
        type_callable(function)(lambda _: typer)
        lower_builtin(function, LanesType, LanesType)(lower)
        for scalar_type in (types.Number, types.Boolean):
            lower_builtin(function, LanesType, scalar_type)(lower)
            lower_builtin(function, scalar_type, LanesType)(lower)


def _define_arithmetic(name: str, integer_instruction: str, float_instruction: str = "") -> None:
    """Overload the operator `name`, and its in-place form, with these LLVM instructions."""

    def emit(builder: ir.IRBuilder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        instruction = float_instruction if isinstance(dtype, types.Float) else integer_instruction
        return getattr(builder, instruction)(left, right)

    _define_operator([getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")], emit)


def _define_comparison(name: str, symbol: str) -> None:
    def emit(builder: ir.IRBuilder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(dtype, types.Float):
            return builder.fcmp_ordered(symbol, left, right)
        compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return compare(symbol, left, right)

    _define_operator([getattr(operator, name)], emit, is_comparison=True)


_define_arithmetic("add", "add", "fadd")
_define_arithmetic("sub", "sub", "fsub")
_define_arithmetic("mul", "mul", "fmul")
_define_arithmetic("truediv", "", "fdiv")
_define_arithmetic("and", "and_")
_define_arithmetic("or", "or_")
_define_arithmetic("xor", "xor")
_define_arithmetic("lshift", "shl")
_define_arithmetic("rshift", "lshr")
_define_comparison("lt", "<")
_define_comparison("le", "<=")
_define_comparison("gt", ">")
_define_comparison("ge", ">=")
_define_comparison("eq", "==")
_define_comparison("ne", "!=")

type_callable(operator.invert)(lambda _: lambda lanes: _find_vector_type(lanes))
lower_builtin(operator.invert, LanesType)(
    lambda context, builder, signature, values: builder.not_(values[0])
)


@inline
def minimum(first: _NumericLanes, second: _NumericLanes) -> Lanes:
    """Return the elementwise minimum of `first` and `second`."""
    return where(first < second, first, second)


def where(condition: Mask, if_true: Lanes, if_false: Lanes) -> Lanes:
    """Select elementwise by `condition`, without a branch."""
    return if_true if condition else if_false


@type_callable(where)
def _type_where(context: TypingContext) -> Callable[..., types.Type | None]:
    def typer(condition, if_true, if_false):  # type: ignore[no-untyped-def]
        if getattr(condition, "dtype", condition) != types.boolean:
            return None
        if (vector_type := _find_vector_type(if_true, if_false)) is not None:
            return vector_type
        dtype = context.unify_types(types.unliteral(if_true), types.unliteral(if_false))
        return LanesType(dtype, condition.count) if isinstance(condition, LanesType) else dtype

    return typer


@lower_builtin(where, types.Boolean, types.Any, types.Any)
@lower_builtin(where, LanesType, types.Any, types.Any)
def _lower_where(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    operands = zip(values[1:], signature.args[1:], strict=True)
    choices = (
        _emit_cast(context, builder, *operand, signature.return_type) for operand in operands
    )
    selected = builder.select(values[0], *choices)
    # Without this metadata, the x86 backend may turn the select into a branch.
    selected.set_metadata("unpredictable", builder.module.add_metadata([]))
    return selected


@intrinsic
def full_like(_: object, value: types.Type, like: types.Type) -> IntrinsicDefinition:
    """Return a vector or scalar of the same type as `like`, with `value` in every lane."""
    return like(value, like), lambda context, builder, signature, values: _emit_cast(
        context, builder, values[0], signature.args[0], like
    )


@intrinsic(prefer_literal=True)
def lane_indices(_: object, count: types.IntegerLiteral) -> IntrinsicDefinition:
    """Return the uint64 vector 0, 1, ..., `count` - 1. `count` must be a constant."""
    return_type = LanesType(types.uint64, count.literal_value)
    return return_type(count), lambda context, *_: context.get_value_type(return_type)(
        list(range(return_type.count))
    )


@intrinsic
def view(_: object, lanes: types.Type, dtype: types.NumberClass) -> IntrinsicDefinition:
    """Reinterpret the bits of `lanes` as `dtype`. A vector's number of lanes changes to fit."""
    return_type = dtype.dtype
    if isinstance(lanes, LanesType):
        return_type = LanesType(
            return_type, lanes.count * lanes.dtype.bitwidth // return_type.bitwidth
        )
    return return_type(lanes, dtype), lambda context, builder, signature, values: builder.bitcast(
        values[0], context.get_value_type(return_type)
    )


@intrinsic
def convert(_: object, lanes: LanesType, dtype: types.NumberClass) -> IntrinsicDefinition:
    """Convert the vector `lanes` to `dtype`. A mask becomes 0 or 1, and a float is floored."""
    source, return_type = lanes.dtype, LanesType(dtype.dtype, lanes.count)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        value, llvm_type = values[0], context.get_value_type(return_type)
        if isinstance(source, types.Float):
            name = f"llvm.floor.v{lanes.count}f{source.bitwidth}"
            return builder.fptosi(emit_llvm_call(builder, name, value.type, value), llvm_type)
        if isinstance(return_type.dtype, types.Float):
            return builder.sitofp(value, llvm_type)
        if llvm_type.element.width < value.type.element.width:
            return builder.trunc(value, llvm_type)
        return (builder.sext if getattr(source, "signed", False) else builder.zext)(
            value, llvm_type
        )

    return return_type(lanes, dtype), lower


@intrinsic
def any_lane(_: object, mask: types.Type) -> IntrinsicDefinition:
    """Return whether `mask`, a vector or a bool, is true in any lane."""
    bits_type = ir.IntType(getattr(mask, "count", 1))
    return types.boolean(mask), lambda context, builder, signature, values: builder.icmp_unsigned(
        "!=", builder.bitcast(values[0], bits_type), bits_type(0)
    )


@intrinsic
def is_scalar(_: object, value: types.Type) -> IntrinsicDefinition:
    """Return whether `value` is a scalar, as a constant that can guard a scalar-only fast path."""
    return types.boolean(value), lambda *_: ir.IntType(1)(not isinstance(value, LanesType))


@intrinsic
def count_bits(_: object, lanes: LanesType) -> IntrinsicDefinition:
    """Return the number of set bits in each lane of `lanes`."""
    name = f"llvm.ctpop.v{lanes.count}i{lanes.dtype.bitwidth}"
    return lanes(lanes), lambda context, builder, signature, values: emit_llvm_call(
        builder, name, values[0].type, values[0]
    )


@intrinsic
def sum_lanes(_: object, lanes: LanesType) -> IntrinsicDefinition:
    """Return the sum of the integer vector `lanes`."""
    name = f"llvm.vector.reduce.add.v{lanes.count}i{lanes.dtype.bitwidth}"
    return lanes.dtype(lanes), lambda context, builder, signature, values: emit_llvm_call(
        builder, name, values[0].type.element, values[0]
    )


def emit_llvm_call(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Emit a call to the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )
