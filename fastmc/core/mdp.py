"""The finite Markov decision process, stored as a sparse list of outcomes."""

from collections.abc import Callable, Hashable
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..kernels.sources.alias_table import TERMINAL, MDPArrays
from . import checks
from .hashing import compute_fingerprint
from .mdp_builder import (
    FORBID_ACTION_HINT,
    ActionSpec,
    DenseOrSparse,
    Layout,
    MDPParts,
    TransitionFunction,
    add_time_to_states,
    enumerate_transitions,
    read_arrays,
)
from .signatures import hide_annotations
from .space import Space, Start
lazy from ..environments.gymnasium_mdp import import_gymnasium
lazy from ..environments.logs.counts import fit_mdp
lazy from ..io.mdp_writer import write_mdp

_MAX_CACHE_ENTRIES = 64
_MAX_CACHED_OUTCOMES = 1 << 23  # Cached arrays times the MDP's outcomes, which bounds their size.


class MDP(Space):
    """An immutable finite Markov decision process.

    Build one with `from_step`, `from_arrays`, `from_gymnasium` or `read_mdp`.

    Attributes
    ----------
    states, actions : sequence
        The labels, in the order of every array's rows and columns.
    allowed : ndarray of bool, (states, actions)
    terminal : ndarray of bool, (states,)
    start : ndarray, (states,)
        The probability that an episode starts in each state.
    time_limit : int or None
        The environment's conventional step limit. It has no effect unless passed as `horizon`.
    grid_shape : tuple or None
        The numbers of rows and columns, if the states are the cells of a grid.

    Examples
    --------
    >>> mc.MDP.from_gymnasium("FrozenLake-v1")
    <FrozenLake-v1: 16 states, 4 actions>
    """

    def __init__(
        self,
        parts: MDPParts,
        start: Start,
        time_limit: int | None,
        name: str,
        grid_shape: tuple[int, int] | None = None,
    ) -> None:
        self.name = name
        self.time_limit = checks.check_horizon(time_limit, "time_limit")
        self.grid_shape = grid_shape
        state_count, action_count = len(parts.states), len(parts.actions)
        pair_count = state_count * action_count
        terminal = np.bincount(parts.pairs // action_count, minlength=state_count) == 0
        pairs, probabilities, next_states, rewards, terminated = _add_terminal_outcomes(
            parts, terminal
        )
        allowed = np.bincount(pairs, minlength=pair_count).reshape(state_count, action_count) > 0
        super().__init__(parts.states, parts.actions, allowed, terminal)

        describe = self.describe_state_action
        probabilities = checks.check_distributions(
            probabilities, pairs, lambda pair: f"the probabilities for {describe(pair)}"
        )
        checks.check_rewards(
            rewards, lambda outcome: f"for {describe(int(pairs[outcome]))}", FORBID_ACTION_HINT
        )
        # These arrays, like those of `model`, have an entry for each possible outcome.
        is_possible = probabilities > 0
        self.outcome_pairs = pairs[is_possible]
        self.next_states = next_states[is_possible]
        self.outcome_states = self.outcome_pairs // action_count
        outcome_counts = np.bincount(self.outcome_pairs, minlength=pair_count)
        self.model = MDPArrays(
            action_count,
            np.concatenate([[0], np.cumsum(outcome_counts)]),
            probabilities[is_possible],
            np.where(terminated, TERMINAL, next_states)[is_possible].astype(np.int32),
            rewards[is_possible],
        )
        if start is None and not terminal.all():
            start = ~terminal / np.sum(~terminal)
        self.start = self.make_start_distribution(start)
        self._freeze()

    def _freeze(self) -> None:
        """Make the arrays read-only, as alias tables and digests are cached, and add the cache."""
        for array in (*vars(self).values(), *self.model):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        self._cache: tuple[dict[Hashable, Any], ...] = {}, {}

    def __setattr__(self, name: str, value: object) -> None:
        self._check_mutable(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_mutable(name)
        super().__delattr__(name)

    def _check_mutable(self, name: str) -> None:
        """Raise AttributeError if the MDP is frozen and already has the attribute `name`."""
        if "_cache" in vars(self) and hasattr(self, name):
            raise AttributeError(
                f"an MDP is immutable, so its {name} cannot be changed; build another, "
                "or pass start= or horizon= to the call"
            )

    def __getstate__(self) -> dict[str, object]:
        cache_names = "_cache", "_index_by_label"
        return {name: value for name, value in vars(self).items() if name not in cache_names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._freeze()

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self.states):,} states, {len(self.actions):,} actions>"

    def _copy_from(self, built: MDP, name: str) -> None:
        """Initialize as a shallow copy of `built` called `name`, sharing its arrays and cache."""
        vars(self).update(vars(built), name=name)

    @classmethod
    @hide_annotations
    def from_step(
        cls,
        outcomes: TransitionFunction,
        *,
        start: Start,
        actions: ActionSpec,
        time_limit: int | None = None,
        max_states: int = 2_000_000,
    ) -> MDP:
        """Build an MDP from a transition function, by enumerating the reachable states.

        Parameters
        ----------
        outcomes : callable
            Maps a state and an action to each (probability, next state, reward, terminated).
            Labels may be any hashable values, and are sorted.
        start : label or dict
            The initial state, or a dict of labels to probabilities.
        actions : int, sequence or callable
            Their number, their labels, or a function from a state to its actions. A state with no
            actions is terminal. Small non-negative integers are their own column indices.
        time_limit : int, optional
            The environment's conventional step limit.
        max_states : int
            The limit on reachable states, which guards against an infinite state space.

        Returns
        -------
        MDP

        Examples
        --------
        >>> def flip(heads, _):
        ...     return [(0.5, heads + 1, 1.0, heads == 2), (0.5, heads, 0.0, True)]
        >>> mc.MDP.from_step(flip, start=0, actions=1)
        <MDP: 3 states, 1 actions>
        """
        start = start.to_dict() if checks.is_pandas(start) else start
        max_states = checks.check_integer("max_states", max_states)
        parts = enumerate_transitions(outcomes, start, actions, max_states)
        return MDP(parts, start, time_limit, "MDP")

    @classmethod
    @hide_annotations
    def from_arrays(
        cls,
        P: DenseOrSparse,
        R: DenseOrSparse,
        *,
        start: Start = None,
        terminal: ArrayLike | set[int] | frozenset[int] | None = (),
        allowed: ArrayLike | None = None,
        time_limit: int | None = None,
        layout: Layout | None = None,
    ) -> MDP:
        """Build an MDP whose states and actions are array indices.

        Parameters
        ----------
        P : array or sparse array
            The transition probabilities, as (states, actions, states). A sparse one may also be
            (states * actions, states), or a list with one (states, states) for each action.
        R : array or sparse array
            The rewards, shaped like `P` or as (states, actions).
        start : int or array, optional
            A state or a distribution. The default is uniform over the non-terminal states.
        terminal : sequence of int, or array of bool
            The states whose entry terminates an episode. Their rows are ignored.
        allowed : array of bool, (states, actions), optional
            The rows of other actions are ignored.
        time_limit : int, optional
            The environment's conventional step limit.
        layout : {"states_first", "actions_first"}, optional
            The second is (actions, states, states), as in pymdptoolbox. The default is the first,
            with a warning if the shape fits both.

        Returns
        -------
        MDP

        Examples
        --------
        >>> P = [[[0.5, 0.5]], [[0.0, 1.0]]]
        >>> mc.exact.evaluate(mc.MDP.from_arrays(P, [[1.0], [0.0]], terminal=[1]), [0, 0])
        2.0
        """
        return MDP(read_arrays(P, R, terminal, allowed, layout), start, time_limit, "MDP")

    @classmethod
    @hide_annotations
    def from_gymnasium(cls, env: object, *, start: Start = None, **options: object) -> MDP:
        """Import a Gymnasium environment that has a ``P`` table, or Gymnasium's blackjack.

        Parameters
        ----------
        env : gymnasium.Env, str or dict
            The environment, its id, or only its ``P``.
        start : int or array, optional
            Required if `env` has no ``initial_state_distrib``. For a bare ``P``, the default is
            uniform.
        **options
            Passed to ``gymnasium.make``, if `env` is an id.

        Returns
        -------
        MDP

        Examples
        --------
        >>> mc.MDP.from_gymnasium("FrozenLake-v1", map_name="8x8")
        <FrozenLake-v1: 64 states, 4 actions>
        """
        return import_gymnasium(env, start, options)

    @classmethod
    @hide_annotations
    def from_episodes(cls, log: object) -> MDP:
        """Fit an empirical MDP to a log: each outcome's probability is its observed frequency.

        Only the actions that were taken in a state are allowed there, and a state in which none
        was taken is terminal. A truncation is not treated as a termination.

        Parameters
        ----------
        log : Episodes

        Returns
        -------
        MDP
            It has the log's states and actions, and `visits` (states, actions), the number of
            steps from which each action's outcomes are estimated.

        Examples
        --------
        >>> fitted = mc.MDP.from_episodes(mc.simulate(mc.RandomWalk(), episodes=1e5, seed=0))
        >>> mc.exact.predict(fitted).v.round(1)
        array([0.2, 0.3, 0.5, 0.7, 0.8])
        """
        return fit_mdp(log)

    def limited(self, steps: int) -> MDP:
        """Return the finite-horizon MDP, in which a policy can depend on the steps left.

        Parameters
        ----------
        steps : int
            The maximum episode length.

        Returns
        -------
        MDP
            Its states are (label, steps left).

        Examples
        --------
        >>> lake = mc.MDP.from_gymnasium("FrozenLake-v1").limited(100)
        >>> round(float(mc.exact.control(lake).v[lake.index((0, 100))]), 7)
        0.7441903
        """
        steps = checks.check_integer("steps", steps)
        parts = add_time_to_states(self.parts(~self.terminal[self.outcome_states]), steps)
        start = np.zeros((len(self.states), steps))
        start[:, -1] = self.start
        return MDP(parts, start.ravel(), None, f"{self.name}.limited({steps})")

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the transitions to `path`, in the format that `read_mdp` reads.

        The file keeps the labels and their order, every outcome, the terminal states, `start` and
        `time_limit`. It does not keep `name`, `grid_shape` or a subclass's attributes. A label must
        be a number, a bool, a str or a tuple of those.

        Parameters
        ----------
        path : path
            The CSV file. One that exists is replaced.

        Returns
        -------
        None

        Examples
        --------
        >>> mc.RandomWalk().to_csv("walk.csv")
        >>> mc.read_mdp("walk.csv")
        <MDP: 5 states, 1 actions>
        """
        write_mdp(self, path)

    def outcomes(self, state: object, action: object) -> list[tuple[float, Hashable, float, bool]]:
        """Return each (probability, next state, reward, terminated) of `action` in `state`.

        The next state of a terminating outcome may be None.
        """
        pair = self.index(state) * len(self.actions) + self.action_index(action)
        model = self.model
        return [
            (
                float(model.probabilities[outcome]),
                self.states[self.next_states[outcome]] if self.next_states[outcome] >= 0 else None,
                float(model.rewards[outcome]),
                bool(model.successors[outcome] == TERMINAL),
            )
            for outcome in range(model.offsets[pair], model.offsets[pair + 1])
        ]

    def parts(self, outcomes: np.ndarray) -> MDPParts:
        """Return the labels, and the outcomes where the mask `outcomes` is true."""
        model = self.model
        is_last = model.successors == TERMINAL
        arrays = self.outcome_pairs, model.probabilities, self.next_states, model.rewards, is_last
        return MDPParts(self.states, self.actions, *(array[outcomes] for array in arrays))

    def provenance(self) -> dict[str, Any]:
        """Return the entries of a result's `parameters` that identify this environment."""
        return {"env": self.name, "env_digest": self.digest}

    def start_from(self, start: Start) -> np.ndarray:
        """Return the distribution (states,) for `start`, which defaults to the MDP's."""
        return self.start if start is None else self.make_start_distribution(start)

    @cached_property
    def digest(self) -> str:
        """A fingerprint of everything that sampling depends on."""
        return compute_fingerprint(*self.model, self.start, self.terminal, self.time_limit)

    def cached[Value](self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the value of `key` from this MDP's LRU cache, calling `build` on a miss.

        There is no lock, so concurrent threads may each call `build`.
        """
        scalar_cache, object_cache = self._cache  # Scalars do not evict large objects.
        value = scalar_cache.pop(key, object_cache.pop(key, self))  # `self` marks a miss.
        value = build() if value is self else value
        cache = object_cache
        capacity = max(min(_MAX_CACHE_ENTRIES, _MAX_CACHED_OUTCOMES // len(self.outcome_pairs)), 6)
        if isinstance(value, int | float | str | None):
            cache, capacity = scalar_cache, _MAX_CACHE_ENTRIES
        cache[key] = value
        for evicted_key in list(cache)[:-capacity]:
            cache.pop(evicted_key, None)
        return value

    @classmethod
    def check(cls, env: object) -> Self:
        """Return `env`, or raise TypeError if it is not an instance of this class."""
        if not isinstance(env, cls):
            hint = "see MDP.from_gymnasium, MDP.from_arrays, MDP.from_step and Simulator"
            raise TypeError(
                f"env must be a fastmc {cls.__name__}, not {env!r:.80}; "
                + getattr(env, "not_an_mdp", hint)
            )
        return env


def _add_terminal_outcomes(parts: MDPParts, terminal: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the five arrays of `parts`, with an outcome for each action of a `terminal` state.

    Those outcomes terminate with no reward. Outcomes that enter such a state terminate too.
    """
    action_count = len(parts.actions)
    added_pairs = np.flatnonzero(np.repeat(terminal, action_count))
    indices = np.searchsorted(parts.pairs, added_pairs)
    return (
        np.insert(parts.pairs, indices, added_pairs),
        np.insert(parts.probabilities, indices, 1.0),
        np.insert(parts.next_states, indices, added_pairs // action_count),
        np.insert(parts.rewards, indices, 0.0),
        np.insert(parts.terminated | terminal[parts.next_states], indices, True),
    )
