"""Bit-sliced five-bit integers, with 64 lanes in each word.

*Bit plane* k holds bit k of every lane's integer. So addition, comparison and `where` become small
logic circuits, in which one instruction evaluates one gate for every lane. A comparison returns a
*mask*: a vector of uint64 with one bit for each lane. An ordinary integer may be an operand, and
LLVM removes the gates that a constant makes redundant.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..compiler.internals import BaseContext, IntrinsicDefinition, Signature
from .lanes import LanesType, emit_broadcast, where

BITS = 5

type _Circuit = Callable[[ir.IRBuilder, list[ir.Value], list[ir.Value]], ir.Value]

_INT64 = ir.IntType(64)


class _PlanesType(types.Type):
    """The Numba type of BITS planes, each of `word_count` words."""

    def __init__(self, word_count: int) -> None:
        self.word_count, self.mask_type = word_count, LanesType(types.uint64, word_count)
        super().__init__(f"Planes({word_count})")


@register_model(_PlanesType)
class _PlanesModel(models.PrimitiveModel):
    def __init__(self, manager: object, planes_type: _PlanesType) -> None:
        super().__init__(
            manager, planes_type, ir.ArrayType(ir.VectorType(_INT64, planes_type.word_count), BITS)
        )


def _unpack_planes(builder: ir.IRBuilder, value: ir.Value, word_count: int) -> list[ir.Value]:
    """Return the planes of `value`, which is bit-sliced or else one integer for all lanes."""
    if isinstance(value.type, ir.ArrayType):
        return [builder.extract_value(value, bit) for bit in range(BITS)]
    bits = (builder.lshr(value, value.type(bit)) for bit in range(BITS))
    words = (builder.sext(builder.trunc(bit, ir.IntType(1)), _INT64) for bit in bits)
    return [emit_broadcast(builder, word, word_count) for word in words]


def _pack_planes(builder: ir.IRBuilder, planes: list[ir.Value]) -> ir.Value:
    """Return the bit-sliced value of `planes`, lowest first. Any missing planes are 0."""
    packed = ir.ArrayType(planes[0].type, BITS)(None)
    for bit, plane in enumerate(planes):
        packed = builder.insert_value(packed, plane, bit)
    return packed


def _emit_select(
    builder: ir.IRBuilder, mask: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    return builder.or_(builder.and_(mask, if_true), builder.and_(builder.not_(mask), if_false))


def _emit_add(builder: ir.IRBuilder, left: list[ir.Value], right: list[ir.Value]) -> ir.Value:
    """Emit a ripple-carry adder."""
    carry, sum_planes = left[0].type(None), []
    for a, b in zip(left, right, strict=True):
        half_sum = builder.xor(a, b)
        sum_planes.append(builder.xor(half_sum, carry))
        carry = builder.or_(builder.and_(a, b), builder.and_(half_sum, carry))
    return _pack_planes(builder, sum_planes)


def _emit_less(builder: ir.IRBuilder, left: list[ir.Value], right: list[ir.Value]) -> ir.Value:
    """Emit the mask ``left < right``, which is the final borrow of ``left - right``."""
    borrow = left[0].type(None)
    for a, b in zip(map(builder.not_, left), right, strict=True):
        borrow = builder.or_(builder.and_(a, b), builder.and_(builder.or_(a, b), borrow))
    return borrow


def _emit_not_equal(builder: ir.IRBuilder, left: list[ir.Value], right: list[ir.Value]) -> ir.Value:
    mask = left[0].type(None)
    for a, b in zip(left, right, strict=True):
        mask = builder.or_(mask, builder.xor(a, b))
    return mask


def _define_operator(
    function: Callable[..., object], circuit: _Circuit, is_comparison: bool = True
) -> None:
    """Overload the binary `function` for a bit-sliced left operand, as `circuit`."""

    def typer(left, right):  # type: ignore[no-untyped-def]  # Numba matches bare signatures.
        return (
            (left.mask_type if is_comparison else left) if isinstance(left, _PlanesType) else None
        )

    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        word_count = signature.args[0].word_count
        return circuit(builder, *(_unpack_planes(builder, value, word_count) for value in values))

    type_callable(function)(lambda _: typer)
    lower_builtin(function, _PlanesType, _PlanesType)(lower)
    lower_builtin(function, _PlanesType, types.Integer)(lower)


_define_operator(operator.add, _emit_add, is_comparison=False)
_define_operator(operator.lt, _emit_less)
_define_operator(operator.gt, lambda builder, a, b: _emit_less(builder, b, a))
_define_operator(operator.ge, lambda builder, a, b: builder.not_(_emit_less(builder, a, b)))
_define_operator(operator.le, lambda builder, a, b: builder.not_(_emit_less(builder, b, a)))
_define_operator(operator.ne, _emit_not_equal)
_define_operator(operator.eq, lambda builder, a, b: builder.not_(_emit_not_equal(builder, a, b)))


@type_callable(where)
def _type_where(_: object) -> Callable[..., types.Type | None]:
    def typer(mask, if_true, if_false):  # type: ignore[no-untyped-def]
        is_mask = isinstance(mask, LanesType) and mask.dtype == types.uint64
        return _PlanesType(mask.count) if is_mask else None

    return typer


def _lower_where(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    if_true, if_false = (
        _unpack_planes(builder, value, signature.args[0].count) for value in values[1:]
    )
    pairs = zip(if_true, if_false, strict=True)
    return _pack_planes(builder, [_emit_select(builder, values[0], *pair) for pair in pairs])


for _word_count in 1, 2, 4, 8:
    lower_builtin(where, LanesType(types.uint64, _word_count), types.Any, types.Any)(_lower_where)


@intrinsic
def from_bits(_: object, masks: types.UniTuple) -> IntrinsicDefinition:
    """Return the bit-sliced integers whose planes, lowest first, are the tuple `masks`."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        return _pack_planes(
            builder, [builder.extract_value(values[0], k) for k in range(masks.count)]
        )

    return _PlanesType(masks.dtype.count)(masks), lower


@intrinsic
def to_bits(_: object, integers: _PlanesType) -> IntrinsicDefinition:
    """Return the planes of the bit-sliced `integers` as a tuple of masks, lowest first."""
    return_type = types.UniTuple(integers.mask_type, BITS)
    return return_type(integers), lambda context, builder, signature, values: context.make_tuple(
        builder, return_type, _unpack_planes(builder, values[0], integers.word_count)
    )


def to_coefficients(table: np.ndarray) -> np.ndarray:
    """Return the algebraic normal form of a truth `table`, along its first axis.

    ``table[k]`` is the xor of the coefficients at every index whose set bits are all set in k.
    """
    indices = np.arange(len(table))
    return (indices[:, None] & indices == indices) @ table.astype(np.int64) % 2


@intrinsic(prefer_literal=True)
def evaluate_table(
    _: object, coefficients: types.Array, index: _PlanesType, count: types.IntegerLiteral
) -> IntrinsicDefinition:
    """Return a mask of each lane's truth table at its `index`, which is below the constant `count`.

    `coefficients` (uint64) holds `count` masks from `to_coefficients`. Horner's rule takes two
    gates for each coefficient, where a multiplexer over the table's entries would take three.
    """

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        data = context.make_array(coefficients)(context, builder, values[0]).data
        planes = _unpack_planes(builder, values[1], index.word_count)
        masks = builder.bitcast(data, planes[0].type.as_pointer())

        def emit_horner(first: int, bit: int) -> ir.Value:
            if bit < 0:
                return builder.load(builder.gep(masks, [_INT64(first)]), align=8)
            low, middle = emit_horner(first, bit - 1), first + (1 << bit)
            if middle >= count.literal_value:
                return low
            return builder.xor(low, builder.and_(planes[bit], emit_horner(middle, bit - 1)))

        return emit_horner(0, BITS - 1)

    return index.mask_type(coefficients, index, count), lower
