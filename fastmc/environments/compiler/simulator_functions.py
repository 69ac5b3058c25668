"""Compiles a simulator's functions into the `CompiledFunctions` that its kernels link."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property, partial

import numpy as np
from numba import typeof, types

from ...backends.supervisor import MAX_MEASURES, make_step_error
from ...core.hashing import compute_fingerprint
from ...kernels.compiler.internals import cpu_target, to_fixed_tuple
from ...kernels.random.draws import RNG
from ...kernels.sources.lane_words import iter_leaves
from ...kernels.sources.simulator_config import CompiledFunctions
from ..simulator.actions import make_action_arguments, wrap_for_action_indices
from ..simulator.fingerprints import Fingerprint, fingerprint_objects
from ..simulator.parameters import make_read_only
from ..simulator.references import Function
from ..simulator.space import ObservationSpace
from .classes import NO_CLASSES, Classes, describe_value, get_items
from .compiler import CompileAttempt, CompiledCode, compile_with_nrt_fallback, get_or_compile
from .constants import convert_parameters
from .label_constants import compile_without_labels
from .start_states import get_argument_type, make_state_copier

_INTEGRAL = types.Integer | types.Boolean
_MAX_STATE_WORDS = 128  # Lanes keep them on the stack, which is small on macOS and Windows.
_MAX_WIDENINGS = 4  # Widening one integer of the state to a float may widen another in turn.
_TYPE_NAMES = {
    types.Boolean: "bool",
    types.Integer: "int",
    types.Float: "float",
    types.List: "list",
    types.NoneType: "None",
    types.UnicodeType: "str",
    types.DictType: "dict",
    types.LiteralStrKeyDict: "dict",
}

type _Options = tuple[Sequence[Hashable], bool, int]
"""The last three arguments of `SimulatorCode`."""


def format_type(numba_type: types.Type) -> str:
    """Return the Python name of `numba_type`, for an error message."""
    if isinstance(numba_type, types.BaseTuple):
        return f"({', '.join(map(format_type, numba_type))})"
    if isinstance(numba_type, types.Optional):
        return f"{format_type(numba_type.type)} or None"
    if isinstance(numba_type, types.Array):
        return f"{numba_type.ndim}-d array of {numba_type.dtype}"
    names = (name for base, name in _TYPE_NAMES.items() if isinstance(numba_type, base))
    return next(names, "object")


def _unify_types(first: types.Type, second: types.Type) -> types.Type | None:
    """Return the type that holds both, or None. Numba's rule does not recurse into NamedTuples."""
    tuple_class = getattr(first, "instance_class", None)
    if (
        not isinstance(first, types.BaseNamedTuple)
        or getattr(second, "instance_class", None) != tuple_class
    ):
        return cpu_target.typing_context.unify_pairs(first, second)
    parts = [_unify_types(*map(types.unliteral, pair)) for pair in zip(first, second, strict=True)]
    return None if None in parts else types.BaseTuple.from_types(parts, tuple_class)


def _is_reward(numba_type: types.Type) -> bool:
    parts = list(numba_type) if isinstance(numba_type, types.BaseNamedTuple) else [numba_type]
    return 0 < len(parts) <= MAX_MEASURES and all(
        isinstance(part, _INTEGRAL | types.Float) for part in parts
    )


def _is_sequence(numba_type: types.Type) -> bool:
    return isinstance(numba_type, types.List) or (
        isinstance(numba_type, types.Array) and numba_type.ndim == 1
    )


def _check_step_result(result_type: types.Type) -> None:
    """Raise unless `result_type` is that of a valid (state, reward, done)."""
    parts = list(result_type) if isinstance(result_type, types.BaseTuple) else []
    if len(parts) != 3 or not isinstance(parts[2], _INTEGRAL):
        raise make_step_error(format_type(result_type), len(parts))
    if not _is_reward(parts[1]):
        raise TypeError(
            f"step's reward must be a number, or a NamedTuple of up to {MAX_MEASURES} numbers, "
            f"not {format_type(parts[1])}"
        )


def _wrap_observe(observe: Function, observation_size: int) -> Function:
    """Convert the list or array from `observe` to a tuple, whose length a kernel can know."""

    def observe_tuple(state: object, *parameters: object) -> object:
        observation = np.asarray(observe(state, *parameters))
        if observation.shape != (observation_size,):
            raise ValueError("an observation must have one number for each part of states=")
        return to_fixed_tuple(observation, observation_size)

    return observe_tuple


class SimulatorCode(CompiledCode):
    """A simulator's `functions`, compiled for the types of its `parameters`.

    Attributes:
        action_arguments: the argument of the Python `step` for each action index.
        has_start: whether there is a function "begin", which copies a call's `start` to a state.
        observation_size: the number of components of an observation.
        state_type: the Numba type of a state, which has `state_words` scalars and may be one that
            `holds_arrays`.
        allocates: whether the functions need Numba's runtime.
        measure_names: the fields of the reward, if it is a NamedTuple.
        pilot_lengths: a cache of the mean episode lengths of pilot runs, by case.
    """

    def __init__(
        self,
        functions: dict[str, Function],
        parameters: tuple[object, ...],
        action_arguments: Sequence[Hashable],
        has_start: bool,
        observation_size: int,
    ) -> None:
        super().__init__(functions)
        self.parameters = parameters
        self.action_arguments = action_arguments
        self.has_start = has_start
        self.observation_size = observation_size
        self.pilot_lengths: dict[Hashable, float] = {}
        compile_without_labels(
            self.functions,
            action_arguments,
            lambda copies: compile_with_nrt_fallback(partial(self._compile, copies)),
        )
        llvm_type = cpu_target.target_context.get_value_type(self.state_type)
        self.state_words = len(list(iter_leaves(llvm_type)))
        if self.state_words > _MAX_STATE_WORDS:
            raise TypeError(
                f"a state may hold {_MAX_STATE_WORDS} numbers in tuples; keep more in an array"
            )

    @cached_property
    def interface_digest(self) -> str:
        """A digest of the properties of the functions that a kernel's helpers depend on."""
        return compute_fingerprint(self.signatures, self.allocates, self.may_hang)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        options = self.action_arguments, self.has_start, self.observation_size
        return _restore_after_unpickling, (self.functions, self.parameters, options)

    def _compile(self, functions: dict[str, Function], attempt: CompileAttempt) -> None:
        """Lower `functions`, widening the type that `reset` returns until `step` preserves it."""
        functions = dict(wrap_for_action_indices(functions, self.action_arguments))
        parameter_types = tuple(map(typeof, convert_parameters(self.parameters)))
        self.lowered = {}
        self.allocates = attempt.allocates

        def lower_role(role: str, *argument_types: types.Type) -> types.Type:
            lowered = attempt.lower(role, functions[role], argument_types + parameter_types)
            self.lowered[role] = lowered
            return types.unliteral(lowered.signature.return_type)

        state_type = initial_type = lower_role("reset", RNG)
        if "dict" in format_type(state_type):
            raise TypeError(
                "a dict cannot be part of a state; use a NamedTuple, or give compiled=False"
            )
        data_model = cpu_target.target_context.data_model_manager[state_type]
        self.holds_arrays: bool = data_model.contains_nrt_meminfo()
        if self.holds_arrays and not attempt.allocates:
            raise RuntimeError("a state that holds arrays needs the runtime")
        for _ in range(_MAX_WIDENINGS):
            _check_step_result(result_type := lower_role("step", state_type, types.int64, RNG))
            previous_type = state_type
            state_type = _unify_types(state_type, types.unliteral(result_type[0]))
            if state_type in (None, previous_type) or isinstance(state_type, types.Optional):
                break
        if state_type != previous_type:
            raise TypeError(
                f"the state changes type: reset gives {format_type(initial_type)}, "
                f"and step gives {format_type(result_type[0])}"
            )
        self.state_type: types.Type = state_type
        self.measure_names: tuple[str, ...] = getattr(result_type[1], "fields", ())
        if self.has_start:
            self.lowered["begin"] = attempt.lower(
                "begin", make_state_copier(state_type), (get_argument_type(state_type),)
            )
        if "observe" in functions and _is_sequence(lower_role("observe", state_type)):
            functions["observe"] = _wrap_observe(functions["observe"], self.observation_size)
            lower_role("observe", state_type)
        if "policy" in functions:
            action_type = lower_role("policy", state_type, RNG)
            if not isinstance(action_type, _INTEGRAL):
                raise TypeError(f"the policy must give an action, not {format_type(action_type)}")
        self._infer_classes(attempt)

    def _infer_classes(self, attempt: CompileAttempt) -> None:
        """Run the inference on every function, iterating `step` to a fixed point of the state."""
        parameter_classes = list(map(describe_value, self.parameters))

        def infer_role(role: str, *arguments: Classes) -> Classes:
            return attempt.infer(role, self.lowered[role], [*arguments, *parameter_classes])

        state, previous = infer_role("reset", NO_CLASSES), None
        while state != previous:
            previous = state
            state |= get_items(infer_role("step", state, describe_value(0), NO_CLASSES), 0)
        for role, arguments in ("observe", [state]), ("policy", [state, NO_CLASSES]):
            if role in self.lowered:
                infer_role(role, *arguments)

    def check_observation(self, shape: tuple[int, ...]) -> None:
        """Raise TypeError unless `observe` returns one integer for each dimension of `shape`."""
        if "observe" in self.lowered:
            result_type = self.lowered["observe"].signature.return_type
            parts = list(result_type) if isinstance(result_type, types.BaseTuple) else [result_type]
            if len(parts) != len(shape) or not all(isinstance(part, _INTEGRAL) for part in parts):
                noun = "integer" if len(shape) == 1 else "integers"
                raise TypeError(
                    f"observe must give {len(shape)} {noun}, one for each of "
                    f"states={shape}, not {format_type(result_type)}"
                )


def _get_code(
    functions: dict[str, Function],
    fingerprint: Fingerprint,
    parameters: tuple[object, ...],
    options: _Options,
) -> SimulatorCode:
    """Return the code of `functions`, cached by the types of `parameters` and not their values."""
    converted = convert_parameters(parameters)
    try:
        type_names = [re.sub(r"0x\w+", "", str(typeof(value))) for value in converted]
    except ValueError:
        raise TypeError(
            f"parameters must hold only numbers and NumPy arrays, not {parameters[0]!r:.80}"
        ) from None
    field_names = [getattr(value, "_fields", None) for value in converted]
    classes = sorted(map(repr, describe_value(parameters)))
    variant = repr((type_names, field_names, classes, options))
    return get_or_compile(
        fingerprint, variant, lambda: SimulatorCode(functions, parameters, *options)
    )


def _restore_after_unpickling(
    functions: dict[str, Function], parameters: tuple[object, ...], options: _Options
) -> SimulatorCode:
    """Compile now: while it compiles a kernel, Numba would not let the functions allocate."""
    parameters = tuple(map(make_read_only, parameters))
    return _get_code(functions, fingerprint_objects(functions), parameters, options)


def compile_simulator(
    functions: dict[str, Function],
    fingerprint: Fingerprint,
    parameters: tuple[object, ...],
    space: ObservationSpace,
    has_start: bool,
) -> CompiledFunctions:
    """Compile `functions`, by role, or reuse the code that has the same `fingerprint`.

    `parameters` is empty or holds their last argument. `has_start` says whether episodes begin at
    a given state instead of calling `reset`.
    """
    action_arguments = make_action_arguments(space.actions, functions, parameters)
    options = action_arguments, has_start, len(space.parts)
    code = _get_code(functions, fingerprint, parameters, options)
    code.check_observation(space.shape)
    range_starts = tuple(part.start for part in space.parts)
    range_steps = tuple(part.step for part in space.parts)
    return CompiledFunctions(
        code.digest,
        code,
        len(space.actions),
        space.shape,
        range_starts,
        range_steps,
        space.has_action_mask,
    )
