"""`Simulator`: an environment defined by `reset` and `step` functions."""

import inspect
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any

from ...core import checks
from ...core.signatures import get_signature, hide_annotations
from ...kernels.user_functions import ALGORITHM_ROLES
from .fingerprints import (
    Fingerprint,
    check_no_external_randomness,
    fingerprint_functions,
    fingerprint_objects,
    get_stable_name,
)
from .gymnasium_adapter import GymnasiumAdapter
from .parameters import is_dataclass_instance, make_read_only, replace_fields
from .references import Function
from .space import ObservationSpace

_ARGUMENT_NAMES = {
    "reset": ["rng"],
    "step": ["state", "action", "rng"],
    "observe": ["state"],
    "policy": ["state", "rng"],
    "allowed": ["observation", "action"],
    "estimator": ["episode"],
    "update": ["learner", "episode"],
    "on_step": ["learner", "step"],
}


class Simulator(ObservationSpace):
    """An environment that can be sampled, but whose transition probabilities are not listed.

    The functions are plain Python, and also run with ``np.random.default_rng()`` as `rng`. If
    they are compiled, they must draw from nothing else.

    Parameters
    ----------
    reset : callable
        ``reset(rng)`` returns an initial state: a number, or a tuple or NamedTuple of numbers and
        arrays.
    step : callable
        ``step(state, action, rng)`` returns (state, reward, done). `action` is the label if the
        labels are numbers or tuples of numbers, and otherwise the index, which also equals the
        label. The reward may be a NamedTuple of numbers, called measures, of which the first is
        the objective.
    actions : int or sequence
        The number of actions, or their labels.
    observe : callable, optional
        ``observe(state)`` returns the observation: an integer or a tuple of integers, within
        `states`. By default it is the state itself.
    states : int, range, or a tuple of them, optional
        The values of each component of an observation. An integer n means ``range(n)``. Not
        needed for a policy that is a function of (state, rng).
    time_limit : int, optional
        Episodes are truncated after this many steps. No call takes a step after that.
    parameters : tuple, NamedTuple or dataclass, optional
        A read-only last argument for each function. New values need no recompilation.
    compiled : bool
        If False, the functions may be any Python, and run on one thread.
    allowed : callable, optional
        ``allowed(observation, action)`` returns whether the action may be taken. The constructor
        calls it for every pair, in Python, so it must be pure. It may take `parameters` too.

    Examples
    --------
    >>> def step(position, action, rng):
    ...     position += 1 if rng.random() < 0.6 else -1
    ...     return position, float(position == 4), position in (0, 4)
    >>> walk = mc.Simulator(lambda rng: 2, step, actions=1, states=5)
    >>> round(mc.evaluate(walk, walk.uniform_policy(), episodes=1e6, seed=0).value, 2)
    0.69
    """

    @hide_annotations
    def __init__(
        self,
        reset: Function,
        step: Function,
        actions: int | Sequence[Hashable],
        observe: Function | None = None,
        states: int | range | Sequence[int | range] | None = None,
        time_limit: int | None = None,
        parameters: Any = None,
        compiled: bool = True,
        allowed: Function | None = None,
    ) -> None:
        for name, function in ("observe", observe), ("allowed", allowed):
            if function is not None and states is None:
                raise TypeError(
                    f"{name} needs states, the values of each component of an observation"
                )
        if not (
            parameters is None or isinstance(parameters, tuple) or is_dataclass_instance(parameters)
        ):
            raise TypeError(
                f"parameters must be a tuple, a NamedTuple or a dataclass, not {parameters!r:.80}"
            )
        self.compiled = checks.check_boolean("compiled", compiled)
        self.time_limit = checks.check_horizon(time_limit, "time_limit")
        self.is_fully_observed = observe is None and states is not None
        self.parameters = parameters
        self.functions = {"reset": reset, "step": step}
        if states is not None:
            self.functions["observe"] = observe or (_state if parameters is None else _state_given)
        for role, function in self.functions.items():
            check_function(role, function, parameters is not None, self.compiled)
        self._space_arguments = states, actions
        self._is_allowed = allowed
        self._init_space(f"Simulator({getattr(step, '__name__', 'step')})")
        self._gymnasium_fingerprint: Fingerprint | None = None
        if self.compiled:
            self.fingerprint({})  # Raises if a function draws other than from `rng`.

    def _allowed_takes_parameters(self) -> bool:
        if self._is_allowed is None or self.parameters is None:
            return False
        return len(get_signature(self._is_allowed).parameters) > 2

    def _init_space(self, name: str) -> None:
        """Initialize the `ObservationSpace`, which tabulates `allowed` for these parameters."""
        parameters = [make_read_only(self.parameters)] if self._allowed_takes_parameters() else []
        if self._is_allowed is not None:
            check_function("allowed", self._is_allowed, bool(parameters), compiled=False)
        super().__init__(name, *self._space_arguments, self._is_allowed, parameters)

    def with_parameters(self, **changes: object) -> Simulator:
        """Return a copy of the simulator with new values for some fields of `parameters`.

        Parameters
        ----------
        **changes
            The new values, by field name.

        Returns
        -------
        Simulator

        Examples
        --------
        >>> from collections import namedtuple
        >>> Prize = namedtuple("Prize", "size")
        >>> step = lambda state, action, rng, prize: (state, prize.size, True)
        >>> game = mc.Simulator(lambda rng, prize: 0, step, 1, parameters=Prize(1.0))
        >>> mc.evaluate(game.with_parameters(size=5.0), episodes=10).value
        5.0
        """
        simulator = copy(self)
        simulator.parameters = replace_fields(self.parameters, changes)
        if self._allowed_takes_parameters():
            simulator._init_space(self.name)
        return simulator

    @classmethod
    @hide_annotations
    def from_gymnasium(
        cls,
        env: object,
        *,
        observe: Function | None = None,
        states: int | range | Sequence[int | range] | None = None,
        **options: object,
    ) -> Simulator:
        """Wrap a Gymnasium environment with discrete actions, and its wrappers, uncompiled.

        Parameters
        ----------
        env : gymnasium.Env or str
            The environment, or its id.
        observe : callable, optional
            Maps a Gymnasium observation to integers. Discrete observations need none:
            nested ones are flattened to a tuple, with a dict's values in the order of its keys.
        states : int or tuple of int, optional
            The number of values of each of those integers.
        **options
            Passed to ``gymnasium.make``, if `env` is an id.

        Returns
        -------
        Simulator

        Examples
        --------
        >>> mc.Simulator.from_gymnasium("Taxi-v4", fickle_passenger=True)
        <Taxi-v4: 500 states, 6 actions>
        """
        adapter = GymnasiumAdapter(env, options)
        if observe is None and states is None:
            observe, states = adapter.get_observation_space()
        functions = adapter.reset, adapter.step
        simulator = cls(
            *functions, adapter.actions, observe, states, adapter.time_limit, compiled=False
        )
        simulator.name = adapter.name
        simulator._gymnasium_fingerprint = fingerprint_objects(adapter)
        return simulator

    @property
    def takes_a_start(self) -> bool:
        """Whether `start=` can replace `reset`. A Gymnasium environment has internal state."""
        return self._gymnasium_fingerprint is None

    def labels_alone(self) -> ObservationSpace:
        """Return a copy without the functions and parameters, which can always be pickled."""
        space = ObservationSpace.__new__(ObservationSpace)
        excluded = {"functions", "parameters", "_gymnasium_fingerprint", "_is_allowed"}
        vars(space).update({name: x for name, x in vars(self).items() if name not in excluded})
        return space

    def fingerprint(self, extra_functions: dict[str, Function]) -> Fingerprint:
        """Return the current fingerprint of `functions` and `extra_functions`, both by role."""
        if (initial := self._gymnasium_fingerprint) is not None:
            # Stepping mutates a Gymnasium environment, so use its fingerprint at construction.
            observe = self.functions["observe"]
            fingerprint = fingerprint_objects(initial.digest, observe, extra_functions)
            return fingerprint._replace(generators=initial.generators + fingerprint.generators)
        fingerprint = fingerprint_functions(self.functions | extra_functions)
        return check_no_external_randomness(fingerprint) if self.compiled else fingerprint

    def stable_name(self) -> tuple[object, ...]:
        """Return an identifier for sweep seeds, which does not depend on any bytecode."""
        return self.name, *map(get_stable_name, self.functions.values())


# The default `observe`, without and with parameters. Sweep seeds hash the names of these two
# functions, and store keys hash their code, including argument names and any docstring.
def _state(state: object) -> object:
    return state


def _state_given(state: object, parameters: object) -> object:
    return state


def check_function(role: str, function: object, has_parameters: bool, compiled: bool) -> None:
    """Raise TypeError unless `function` accepts the arguments of `role`.

    These end with `parameters` if `has_parameters`. If `compiled`, it must be a plain function.
    """
    names = [*_ARGUMENT_NAMES[role], *["parameters"] * has_parameters]
    function_object = getattr(function, "py_func", function)
    if not callable(function_object) or (compiled and not inspect.isfunction(function_object)):
        hint = "" if role in ALGORITHM_ROLES else "; others need compiled=False"
        raise TypeError(f"{role} must be a plain function, not {function!r:.80}{hint}")
    try:
        get_signature(function_object).bind(*names)
    except TypeError:
        raise TypeError(
            f"{role} must take ({', '.join(names)}), not {get_signature(function_object)}"
        ) from None
    except ValueError:  # A built-in function with no signature.
        return
