"""The observation and action spaces of a simulator."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product, starmap
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...core import checks
from ...core.mdp_builder import MAX_PAIRS
from ...core.purity import require_pure
from ...core.space import Space, normalize_label
from .actions import is_numeric, make_action_arguments

MAX_OBSERVATIONS = MAX_ACTIONS = 1 << 24


class ObservationGrid(Sequence[tuple[int, ...]]):
    """The Cartesian product of the ranges `parts`, in row-major order, computed on demand."""

    def __init__(self, parts: tuple[range, ...]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return math.prod(map(len, self.parts))

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return product(*self.parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index := range(len(self))[index], range):  # It was a slice.
            return tuple(self[item_index] for item_index in index)
        label = []
        for part in reversed(self.parts):
            index, part_index = divmod(index, len(part))
            label.append(part[part_index])
        return tuple(reversed(label))


def _parse_range(size: object) -> range:
    """Return one element of `states`, which is a count or a range, as a range."""
    if not isinstance(size, range):
        return range(checks.check_integer("each of states", size))
    if not size:
        raise ValueError(f"a range in states must not be empty, got {size}")
    return size


def _parse_actions(actions: Any) -> Sequence[Hashable]:
    """Return the action labels for `actions`, which is a count or an iterable of labels."""
    if isinstance(actions, Integral):
        return range(checks.check_integer("actions", actions, 1, MAX_ACTIONS))
    if isinstance(actions, range):
        checks.check_integer("the number of actions", len(actions), 1, MAX_ACTIONS)
        return actions
    labels = tuple(map(normalize_label, actions))
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(
            f"actions must be a number, or labels that all differ, not {actions!r:.80}"
        )
    numbers = [(index, label) for index, label in enumerate(labels) if isinstance(label, Real)]
    if not all(map(is_numeric, labels)) and any(index != label for index, label in numbers):
        raise ValueError(
            f"actions={list(labels)!r:.80} mixes numbers with other labels, so a number in step "
            "could be a label or an index; write every label as text, or every one as a number"
        )
    return labels


def _tabulate_allowed(
    observations: Sequence[Hashable],
    labels: Sequence[Hashable],
    is_allowed: Callable[..., object],
    parameters: Sequence[object],
) -> np.ndarray:
    """Return the mask (observations, actions) of `is_allowed`, which takes `parameters` last."""
    actions = make_action_arguments(labels, {"allowed": is_allowed}, parameters)
    mask = np.empty(len(observations) * len(actions), bool)

    def is_unchanged(pair: int) -> bool:
        state, action = divmod(pair, len(actions))
        result = is_allowed(observations[state], actions[action], *parameters)
        return bool(result) == mask.item(pair)

    def describe_pair(pair: int) -> str:
        state, action = divmod(pair, len(actions))
        return f"action {labels[action]!r} in state {observations[state]!r}"

    hint = "it must depend on the observation and the action alone; draw in step instead"
    functions = is_allowed, parameters
    with require_pure(functions, "allowed", hint, range(len(mask)), is_unchanged, describe_pair):
        results = starmap(is_allowed, product(observations, actions, *zip(parameters)))
        mask[:] = np.fromiter(map(bool, results), bool, len(mask))
    return mask.reshape(len(observations), -1)


class ObservationSpace(Space):
    """A simulator's labels without its functions, which is all that a result keeps of it.

    Attributes:
        parts: the range of each component of an observation.
        shape: the lengths of `parts`.
        has_observations: whether `states` was given. If not, there is one placeholder state.
        has_action_mask: whether `is_allowed` was given.
    """

    compiled: bool
    time_limit: int | None
    not_an_mdp = "a simulator lists no probabilities, so nothing about it is known exactly"

    def __init__(
        self,
        name: str,
        states: Any,
        actions: object,
        is_allowed: Callable[..., object] | None = None,
        allowed_parameters: Sequence[object] = (),
    ) -> None:
        self.name = name
        self.has_observations = states is not None
        is_scalar = states is None or isinstance(states, Integral | float | range)
        sizes = [1 if states is None else states] if is_scalar else states
        self.parts = tuple(map(_parse_range, sizes))
        self.shape = tuple(map(len, self.parts))
        self.grid_shape = self.shape if len(self.shape) == 2 else None
        labels = _parse_actions(actions)
        observation_count = math.prod(self.shape)
        if observation_count > MAX_OBSERVATIONS or observation_count * len(labels) > MAX_PAIRS:
            raise ValueError(
                f"states={states!r:.80} gives {observation_count:,} observations (limit "
                f"{MAX_OBSERVATIONS:,}) and {observation_count * len(labels):,} observation-action "
                f"pairs (limit {MAX_PAIRS:,}); reduce states="
            )
        observations = self.parts[0] if is_scalar else ObservationGrid(self.parts)
        allowed = np.ones((observation_count, len(labels)), bool)
        self.has_action_mask = is_allowed is not None
        if is_allowed is not None:
            allowed = _tabulate_allowed(observations, labels, is_allowed, allowed_parameters)
        # As in an MDP, a state with no action is terminal, and its row then allows them all.
        terminal = np.asarray(~allowed.any(axis=1))
        super().__init__(observations, labels, allowed | terminal[:, None], terminal)

    def __repr__(self) -> str:
        states = f"{len(self.states):,} states, " * self.has_observations
        return f"<{self.name}: {states}{len(self.actions):,} actions>"

    def index(self, label: object) -> int:
        label = normalize_label(label)
        values = label if isinstance(self.states, ObservationGrid) else (label,)
        if isinstance(values, tuple) and len(values) == len(self.parts):
            state_index = 0
            for value, part in zip(values, self.parts, strict=True):
                if not (isinstance(value, Integral | float) and value in part):
                    break
                state_index = state_index * len(part) + part.index(int(value))
            else:
                return state_index
        raise self.make_state_error(label)
