"""Loads and stores of vectors, and of named tuples of vectors, in C-contiguous arrays."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..compiler.internals import BaseContext, IntrinsicDefinition, Signature, cgutils
from .lanes import LanesType, emit_llvm_call

_INT32 = ir.IntType(32)


def _emit_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    values: Sequence[ir.Value],
    pointee_type: types.Type,
) -> ir.Value:
    """Emit a pointer to a `pointee_type` at ``array.flat[index]``, for ``values[:2]``."""
    array, llvm_type = (
        context.make_array(array_type)(context, builder, values[0]),
        context.get_value_type(pointee_type),
    )
    if context.enable_boundscheck:
        item_count = -(-context.get_abi_sizeof(llvm_type) * 8 // array_type.dtype.bitwidth)
        for index in values[1], builder.add(values[1], values[1].type(item_count - 1)):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [values[1]]), llvm_type.as_pointer())


def _emit_field_pointers(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    values: Sequence[ir.Value],
    record_type: types.BaseTuple,
) -> list[ir.Value]:
    """Emit a pointer to each field of a record. `values` begins with (array, start, stride)."""
    array, start, stride = values[:3]
    indices = (
        builder.add(start, builder.mul(stride, stride.type(k))) for k in range(record_type.count)
    )
    return [
        _emit_pointer(context, builder, array_type, (array, index), record_type.dtype)
        for index in indices
    ]


def _get_itemsize(array_type: types.Array) -> int:
    return int(array_type.dtype.bitwidth // 8)


def _emit_flat_array(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    data: ir.Value,
    size: ir.Value,
) -> ir.Value:
    """Emit a 1-D array of `size` items over the pointer `data`, with no reference count."""
    array, itemsize = (
        context.make_array(array_type)(context, builder),
        size.type(_get_itemsize(array_type)),
    )
    data = builder.bitcast(data, array.data.type)
    context.populate_array(
        array, data=data, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None
    )
    return array._getvalue()


def emit_stack_array(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, size: int
) -> ir.Value:
    """Emit a stack array of `size` items. It is aligned so that no vector spans two cache lines."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(context.get_data_type(array_type.dtype), size))
    memory.align = 64
    return _emit_flat_array(
        context, builder, array_type, memory, context.get_constant(types.intp, size)
    )


@intrinsic(prefer_literal=True)
def stack_array(
    _: object, dtype: types.NumberClass, rows: types.IntegerLiteral, columns: types.IntegerLiteral
) -> IntrinsicDefinition:
    """Return ``np.empty(rows * columns, dtype)`` on the caller's stack. The sizes are constants."""
    array_type, size = dtype.dtype[::1], rows.literal_value * columns.literal_value
    return array_type(dtype, rows, columns), lambda context, builder, *_: emit_stack_array(
        context, builder, array_type, size
    )


@intrinsic
def flat_view(_: object, array: types.Array, dtype: types.NumberClass) -> IntrinsicDefinition:
    """Return ``array.ravel().view(dtype)``, without the checks that make that slow to compile."""
    view_type = dtype.dtype[::1]

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        base = context.make_array(array)(context, builder, values[0])
        byte_count = builder.mul(base.nitems, base.nitems.type(_get_itemsize(array)))
        size = builder.udiv(byte_count, byte_count.type(_get_itemsize(view_type)))
        return _emit_flat_array(context, builder, view_type, base.data, size)

    return view_type(array, dtype), lower


@intrinsic(prefer_literal=True)
def load(
    _: object, array: types.Array, start: types.Integer, count: types.IntegerLiteral
) -> IntrinsicDefinition:
    """Return the vector ``array.flat[start : start + count]``. `count` must be a constant."""
    vector_type = LanesType(array.dtype, count.literal_value)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(
            _emit_pointer(context, builder, array, values, vector_type), align=_get_itemsize(array)
        )

    return vector_type(array, types.intp, count), lower


@intrinsic
def store(
    _: object, array: types.Array, start: types.Integer, lanes: LanesType
) -> IntrinsicDefinition:
    """Write the vector `lanes` to ``array.flat[start:]``."""
    assert array.dtype == lanes.dtype

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> None:
        builder.store(
            values[2],
            _emit_pointer(context, builder, array, values, lanes),
            align=_get_itemsize(array),
        )

    return types.void(array, types.intp, lanes), lower


@intrinsic
def prefetch(_: object, array: types.Array, index: types.Integer) -> IntrinsicDefinition:
    """Prefetch ``array.flat[index]`` into the cache."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> None:
        arguments = [
            _emit_pointer(context, builder, array, values, array.dtype),
            *map(_INT32, (1, 3, 1)),  # For writing, with maximum locality, into the data cache.
        ]
        emit_llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    return types.void(array, types.intp), lower


def _emit_shuffle(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, indices: list[int]
) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(indices))(indices))


def _emit_concatenation(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Concatenate `vectors`, whose number must be a power of two."""
    while len(vectors) > 1:
        indices = list(range(2 * vectors[0].type.count))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_emit_shuffle(builder, *pair, indices) for pair in pairs]
    return vectors[0]


def _emit_transpose(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose each n-by-n tile of the n `vectors`, by interleaving them log2(n) times."""
    n, count = len(vectors), vectors[0].type.count
    shuffles = [
        [k - k % n + half + k % n // 2 + k % 2 * count for k in range(count)]
        for half in (0, n // 2)
    ]
    for _ in range(n.bit_length() - 1):
        pairs = zip(vectors[: n // 2], vectors[n // 2 :], strict=True)
        vectors = [_emit_shuffle(builder, *pair, indices) for pair in pairs for indices in shuffles]
    return vectors


@intrinsic(prefer_literal=True)
def transpose(
    _: object,
    source: types.Array,
    target: types.Array,
    layout: types.BaseTuple,
    count: types.IntegerLiteral,
) -> IntrinsicDefinition:
    """Copy a `count`-by-`count` tile from `source` to `target`, transposed. `count` is a constant.

    `layout` is (source start, source row stride, target start, target row stride), in items.
    """
    row_type = LanesType(source.dtype, count.literal_value)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> None:
        layout_values, tile_type = (
            cgutils.unpack_tuple(builder, values[2]),
            types.UniTuple(row_type, row_type.count),
        )
        source_pointers = _emit_field_pointers(
            context, builder, source, (values[0], *layout_values[:2]), tile_type
        )
        target_pointers = _emit_field_pointers(
            context, builder, target, (values[1], *layout_values[2:]), tile_type
        )
        columns = _emit_transpose(
            builder,
            [builder.load(pointer, align=_get_itemsize(source)) for pointer in source_pointers],
        )
        for column, pointer in zip(columns, target_pointers, strict=True):
            builder.store(column, pointer, align=_get_itemsize(target))

    return types.void(source, target, types.UniTuple(types.intp, 4), count), lower


def _make_gather_emitter(
    row_type: LanesType, count: int, alignment: int
) -> Callable[..., list[ir.Value]]:
    """Return a function that loads `count` rows of `row_type`, and returns their columns."""

    def emit(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> list[ir.Value]:
        array_type, offsets_type = signature.args[:2]
        offsets, rows = context.make_array(offsets_type)(context, builder, values[1]).data, []
        for lane in range(count):
            index = builder.add(values[2], values[2].type(lane))
            offset = builder.zext(builder.load(builder.gep(offsets, [index])), index.type)
            pointer = _emit_pointer(context, builder, array_type, (values[0], offset), row_type)
            rows.append(builder.load(pointer, align=alignment))
        if count < row_type.count:  # Too few rows for a square tile.
            flat, indices = _emit_concatenation(builder, rows), list(range(count * row_type.count))
            return [
                _emit_shuffle(builder, flat, flat, indices[k :: row_type.count])
                for k in range(row_type.count)
            ]
        return _emit_transpose(
            builder,
            [
                _emit_concatenation(builder, rows[k :: row_type.count])
                for k in range(row_type.count)
            ],
        )

    return emit


@intrinsic(prefer_literal=True)
def gather(
    _: object,
    array: types.Array,
    offsets: types.Array,
    start: types.Integer,
    count: types.IntegerLiteral,
) -> IntrinsicDefinition:
    """Return the vector ``array.flat[offsets.flat[start : start + count]]``.

    It uses scalar loads, since microcode updates have made gather instructions slow on many CPUs.
    """
    emit = _make_gather_emitter(
        LanesType(array.dtype, 1), count.literal_value, _get_itemsize(array)
    )
    vector_type = LanesType(array.dtype, count.literal_value)
    return vector_type(array, offsets, types.intp, count), lambda *arguments: emit(*arguments)[0]


@intrinsic(prefer_literal=True)
def gather_fields(
    _: object,
    array: types.Array,
    offsets: types.Array,
    start: types.Integer,
    width: types.Type,
    dtype: types.NumberClass,
) -> IntrinsicDefinition:
    """Gather a 16-byte record for each lane in a group of `width`, a `Width`, as `gather` does.

    Return a tuple with one vector for each `dtype` field of the record. With 16 bytes, no shuffle
    has to cross between the 128-bit halves of a register, which is slow.
    """
    row_type = LanesType(dtype.dtype, 128 // dtype.dtype.bitwidth)
    return_type = types.UniTuple(LanesType(row_type.dtype, width.value.group_lanes), row_type.count)
    emit = _make_gather_emitter(row_type, width.value.group_lanes, width.value.row_alignment)
    return (
        return_type(array, offsets, types.intp, width, dtype),
        lambda context, builder, signature, values: context.make_tuple(
            builder, return_type, emit(context, builder, signature, values)
        ),
    )


@intrinsic(prefer_literal=True)
def load_record(
    _: object,
    array: types.Array,
    start: types.Integer,
    stride: types.Integer,
    like: types.BaseNamedTuple,
    count: types.IntegerLiteral,
) -> IntrinsicDefinition:
    """Return a named tuple of the class of `like`, with field k from ``start + k * stride``.

    Each field is a scalar if the constant `count` is 1, and a vector of `count` lanes otherwise.
    """
    field_type = (
        array.dtype if count.literal_value == 1 else LanesType(array.dtype, count.literal_value)
    )
    record_type = types.NamedUniTuple(field_type, like.count, like.instance_class)

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        pointers = _emit_field_pointers(context, builder, array, values, record_type)
        return context.make_tuple(
            builder,
            record_type,
            [builder.load(pointer, align=_get_itemsize(array)) for pointer in pointers],
        )

    return record_type(array, types.intp, types.intp, like, count), lower


@intrinsic
def store_record(
    _: object,
    array: types.Array,
    start: types.Integer,
    stride: types.Integer,
    record: types.BaseTuple,
) -> IntrinsicDefinition:
    """Write field k of the tuple `record` to ``array.flat[start + k * stride:]``."""

    def lower(
        context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> None:
        for k, pointer in enumerate(_emit_field_pointers(context, builder, array, values, record)):
            builder.store(builder.extract_value(values[3], k), pointer, align=_get_itemsize(array))

    return types.void(array, types.intp, types.intp, record), lower
