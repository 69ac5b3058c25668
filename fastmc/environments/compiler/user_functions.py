"""Compiles users' estimators and update rules, and checks them against their Python forms."""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial

import numpy as np
from numba import types

from ...kernels.compiler.internals import CompileResult
from ...kernels.user_functions import Episode, Learner, Step, UserFunction
from ..simulator.fingerprints import (
    Fingerprint,
    check_no_external_randomness,
    fingerprint_objects,
    get_stable_name,
)
from ..simulator.references import Function
from ..simulator.simulator import check_function
from .classes import describe_type
from .compiler import CompileAttempt, CompiledCode, compile_with_nrt_fallback, get_or_compile
from .differential_check import InvalidStep, check_case, compare_calls
from .simulator_functions import format_type

_PROBE_RATIO = 1e8
_PROBE_EPISODES = 8
_MAX_CHECKED_STEPS = 64  # Of one episode, for an `on_step` rule.
_INDEX_ARRAY = types.Array(types.int64, 1, "C", readonly=True)
_FLOAT_ARRAY = types.Array(types.float64, 1, "C", readonly=True)


def _make_episode_type(index_type: types.Type) -> types.Type:
    fields = [index_type, index_type, _FLOAT_ARRAY, _FLOAT_ARRAY, index_type, types.float64]
    return types.NamedTuple(fields, Episode)


def _make_learner_type(writes_visits: bool) -> types.Type:
    visits = types.Array(types.int64, 2, "C", readonly=not writes_visits)
    arrays = types.float64[::1], types.float64[:, ::1], visits
    return types.NamedTuple([*arrays, types.float64, types.float64], Learner)


_EPISODE = _make_episode_type(_INDEX_ARRAY)
_EPISODE_WITHOUT_LABELS = _make_episode_type(types.none)
_LEARNER = _make_learner_type(writes_visits=True)
_LEARNER_WITH_READ_ONLY_VISITS = _make_learner_type(writes_visits=False)
_STEP = types.NamedTuple([*[types.int64] * 2, *[types.float64] * 2, *[types.int64] * 2], Step)
_STEP_WITHOUT_NEXT_ACTION = types.NamedTuple([*_STEP.types[:-1], types.Opaque("unread")], Step)


def _split_into_steps(episode: Episode) -> list[Step]:
    """Return the steps of `episode`, except a truncated last one, whose next action is unknown."""
    actions = episode.actions.tolist()
    columns = [array.tolist() for array in episode[:5]]
    steps = [Step(*step) for step in zip(*columns, [*actions[1:], -1], strict=True)]
    return steps if steps[-1].next_state < 0 else steps[:-1]


class UserFunctionCode(CompiledCode):
    """One compiled `function`, whose `role` is "estimator", "update" or "on_step".

    The function does not use a field of its arguments if it still compiles with that field given
    an unusable type. Kernels skip the work of filling such fields.

    Attributes:
        reads_labels: whether it reads an episode's states or actions.
        scales_with_ratios: whether an estimator's terms grow with the importance ratios. It is
            True until `check_against_python` shows that they are bounded.
    """

    def __init__(self, role: str, function: Function, fingerprint: Fingerprint) -> None:
        super().__init__({role: function})
        self.role = role
        self.fingerprint = fingerprint
        self.scales_with_ratios = True
        self.stable_name = get_stable_name(function)
        self.lowered = {role: self._lower()}
        self._check_result(self.lowered[role].signature.return_type)
        self.reads_labels = (
            role == "on_step"
            or bool(self.referenced_names & {"states", "actions", "next_states"})
            or not self._can_compile(episode=_EPISODE_WITHOUT_LABELS)
        )

    def __reduce__(self) -> tuple[Function, tuple[str, Function]]:
        return _get_code, (self.role, self.functions[self.role])

    def _lower(
        self,
        episode: types.Type = _EPISODE,
        learner: types.Type = _LEARNER,
        step: types.Type = _STEP,
    ) -> CompileResult:
        argument_types = {
            "estimator": (episode,),
            "update": (learner, episode),
            "on_step": (learner, step),
        }[self.role]

        def compile_function(attempt: CompileAttempt) -> CompileResult:
            lowered = attempt.lower(self.role, self.functions[self.role], argument_types)
            attempt.infer(self.role, lowered, list(map(describe_type, argument_types)))
            return lowered

        return compile_with_nrt_fallback(compile_function)

    def _can_compile(self, **argument_types: types.Type) -> bool:
        try:
            return bool(self._lower(**argument_types))
        except TypeError:
            return False

    def _check_result(self, result_type: types.Type) -> None:
        parts = list(result_type) if isinstance(result_type, types.BaseTuple) else []
        number_types = types.Integer | types.Float | types.Boolean
        if self.role == "estimator":
            if len(parts) != 2 or not all(isinstance(part, number_types) for part in parts):
                raise TypeError(
                    "the estimator must return (value, weight) on every path, "
                    f"not {format_type(result_type)}"
                )
        elif result_type != types.none:
            raise TypeError(
                f"the {self.role} must change learner.v or learner.q in place, "
                f"and not return {format_type(result_type)}"
            )

    @cached_property
    def writes_visits(self) -> bool:
        """Whether an update rule maintains `learner.visits` itself."""
        return "visits" in self.referenced_names and not self._can_compile(
            learner=_LEARNER_WITH_READ_ONLY_VISITS
        )

    @cached_property
    def reads_next_action(self) -> bool:
        """Whether an `on_step` rule uses `step.next_action`: by name, by index or by unpacking."""
        return "next_action" in self.referenced_names or not self._can_compile(
            step=_STEP_WITHOUT_NEXT_ACTION
        )

    def check_against_python(
        self, episodes: list[Episode], learner: Learner | None, case: Hashable
    ) -> None:
        """Raise if the compiled function differs from Python on `episodes`, taken in order.

        `learner` is the initial state of an update rule, or None for an estimator.
        """
        forms = self.functions[self.role], self.executables[self.role]
        with check_case(self, case) as has_timed_out, suppress(InvalidStep):
            for episode in episodes:
                if learner is None:
                    call_python, call_compiled = (partial(form, episode) for form in forms)
                    compare_calls(self.role, call_python, call_compiled, episode)
                else:
                    learner = self._check_update(forms, learner, episode)
                if has_timed_out():
                    break
            if learner is None:
                self.scales_with_ratios = any(map(self._probe_ratio, episodes[:_PROBE_EPISODES]))

    def _probe_ratio(self, episode: Episode) -> bool:
        """Return whether the term of `episode` grows with its first ratio, i.e. is not clipped."""
        magnitudes = []
        for ratio in _PROBE_RATIO, _PROBE_RATIO * _PROBE_RATIO:
            ones = np.ones(len(episode.rewards))
            probe = episode._replace(rewards=ones, ratios=np.append(ratio, ones[1:]))
            with suppress(Exception):
                value, weight = self.executables[self.role](probe)
                magnitudes.append(max(abs(value), 1) * weight)
        return len(magnitudes) < 2 or magnitudes[1] > _PROBE_RATIO**0.5 * magnitudes[0]

    def _check_update(
        self, forms: tuple[Function, Function], learner: Learner, episode: Episode
    ) -> Learner:
        """Compare the Python and compiled `forms` on `episode`, and return the updated learner."""
        if not self.writes_visits:
            np.add.at(learner.visits, (episode.states, episode.actions), 1)

        def update_copy(form: Function, argument: Step | Episode) -> Learner:
            form(copy := deepcopy(learner), argument)
            return copy

        arguments: Sequence[Step | Episode] = [episode]
        if self.role == "on_step":
            arguments = _split_into_steps(episode)[:_MAX_CHECKED_STEPS]
        for argument in arguments:
            call_python, call_compiled = (partial(update_copy, form, argument) for form in forms)
            learner = compare_calls(self.role, call_python, call_compiled, argument)[1]
        return learner


def _get_code(role: str, function: Function) -> UserFunctionCode:
    fingerprint = check_no_external_randomness(fingerprint_objects(function))
    return get_or_compile(fingerprint, role, lambda: UserFunctionCode(role, function, fingerprint))


def compile_user_function(role: str, function: Function) -> UserFunction[UserFunctionCode]:
    """Compile `function` with its current globals. `role` is "estimator", "update" or "on_step"."""
    check_function(role, function, has_parameters=False, compiled=True)
    code = _get_code(role, function)
    return UserFunction(code.digest, code)


def get_function_name(function: Function) -> str:
    """Return the name under which results list the user's `function`."""
    return str(inspect.unwrap(function).__name__).strip("<>")
