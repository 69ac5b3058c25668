"""The memory layout of a compiled simulator's lanes, and intrinsics that access user values in it.

`lane_words` is a flat (rows, lanes) int64 array. From row STATE on it holds the user's state, with
one row for each scalar or pointer in the state's LLVM type.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..compiler.internals import cgutils
from ..user_functions import emit_cast

RNG_FIRST, RNG_SECOND = 0, 1  # The two words of the lane's generator.
TIME = 2  # Steps up to time 0 are warm-up, and the step at time 1 is the episode's first.
EPISODES_LEFT = 3  # After the current one. Negative once the lane has finished.
TRUNCATION_COUNT = 4
OBSERVATION = 5  # The index of the current observation.
ACTION = 6
END_REASON = 7  # Nonzero if the last step ended the episode.
CURSOR = 8  # All lanes share this row, for their position in the `StartPlan`.
STEPS_LEFT = 9  # Until the time limit, counted from the last reset.
STATE = 10

_INT64 = ir.IntType(64)


def iter_leaves(
    llvm_type: ir.Type, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], ir.Type]]:
    """Yield the index path and the type of each scalar or pointer in `llvm_type`."""
    if isinstance(llvm_type, ir.Aggregate):
        for index, element in enumerate(llvm_type.elements):
            yield from iter_leaves(element, (*path, index))
    else:
        yield path, llvm_type


def _get_storage_type(leaf: ir.Type) -> ir.Type:
    """Widen an integer `leaf` to a full word, so that a vector of lanes is one load."""
    return _INT64 if isinstance(leaf, ir.IntType) else leaf


def _make_state_lowering(source: types.Type, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lowering that calls ``emit(context, builder, state_type, fields, *new_state)``.

    `fields` has the (path, type, address) of each leaf of the lane's state.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[1])(context, builder, values[1]).data
        fields = []
        state_type = source.value.functions.code.state_type
        for row, (path, leaf) in enumerate(iter_leaves(context.get_value_type(state_type)), STATE):
            index = builder.add(values[2], _INT64(row * source.value.width.lanes))
            word = builder.gep(data, [index])
            address = builder.bitcast(word, _get_storage_type(leaf).as_pointer())
            fields.append((list(path), leaf, address))
        new_state = [
            emit_cast(context, builder, value, signature.args[3], state_type)
            for value in values[3:]
        ]
        return emit(context, builder, state_type, fields, *new_state)

    return lower


@intrinsic
def take_state(_: Any, source: types.Type, lane_words: types.Array, lane: types.Integer) -> Any:
    """Move the state out of `lane`. Its arrays are replaced by null pointers in `lane_words`."""

    def emit(context: Any, builder: ir.IRBuilder, state_type: types.Type, fields: Any) -> ir.Value:
        state = context.get_value_type(state_type)(ir.Undefined)
        for path, leaf, address in fields:
            value = builder.load(address)
            if isinstance(leaf, ir.PointerType):
                builder.store(leaf(None), address)
            value = value if value.type == leaf else builder.trunc(value, leaf)
            state = builder.insert_value(state, value, path) if path else value
        return state

    signature = source.value.functions.code.state_type(source, lane_words, types.intp)
    return signature, _make_state_lowering(source, emit)


@intrinsic
def put_state(
    _: Any, source: types.Type, lane_words: types.Array, lane: types.Integer, state: types.Type
) -> Any:
    """Write `state` to `lane`, which owns a reference to it until `take_state`."""

    def emit(
        context: Any, builder: ir.IRBuilder, state_type: types.Type, fields: Any, value: ir.Value
    ) -> None:
        if source.value.functions.allocates:
            context.nrt.incref(builder, state_type, value)
        for path, leaf, address in fields:
            element = builder.extract_value(value, path) if path else value
            is_word = leaf == _get_storage_type(leaf)
            builder.store(element if is_word else builder.zext(element, _INT64), address)

    return types.void(source, lane_words, types.intp, state), _make_state_lowering(source, emit)


def _emit_element_casts(
    context: Any, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, dtype: types.Type
) -> list[ir.Value]:
    """Return the elements of `value`, a tuple or a scalar, each cast to `dtype`."""
    if not isinstance(value_type, types.BaseTuple):
        return [context.cast(builder, value, value_type, dtype)]
    elements = zip(cgutils.unpack_tuple(builder, value), value_type, strict=True)
    return [context.cast(builder, item, item_type, dtype) for item, item_type in elements]


def _make_tuple_converter(dtype: types.Type) -> Callable[..., Any]:
    """Return an intrinsic that converts a tuple or a scalar to a tuple of `dtype`."""

    @intrinsic
    def convert(_: Any, value: types.Type) -> Any:
        result = types.UniTuple(dtype, len(value) if isinstance(value, types.BaseTuple) else 1)
        return result(value), lambda context, builder, _, values: context.make_tuple(
            builder, result, _emit_element_casts(context, builder, values[0], value, dtype)
        )

    return convert


as_floats, as_integers = _make_tuple_converter(types.float64), _make_tuple_converter(types.int64)


@intrinsic
def encode_observation(_: Any, functions: types.Type, observation: types.Type) -> Any:
    """Return the row-major index of `observation` in the ranges of `functions`, or -1."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        index, is_valid = _INT64(0), cgutils.true_bit
        components = _emit_element_casts(context, builder, values[1], observation, types.int64)
        space = functions.value
        ranges = space.range_starts, space.range_steps, space.observation_shape
        for component, start, step, size in zip(components, *ranges, strict=True):
            offset = builder.sub(*(component, _INT64(start))[:: 1 if step > 0 else -1])
            if abs(step) > 1:
                remainder = builder.urem(offset, _INT64(abs(step)))
                is_valid = builder.and_(is_valid, builder.icmp_unsigned("==", remainder, _INT64(0)))
                offset = builder.udiv(offset, _INT64(abs(step)))
            index = builder.add(builder.mul(index, _INT64(size)), offset)
            is_valid = builder.and_(is_valid, builder.icmp_unsigned("<", offset, _INT64(size)))
        return builder.select(is_valid, index, _INT64(-1))

    return types.int64(functions, observation), lower
