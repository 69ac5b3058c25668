"""The `Episodes` container: a ragged array of steps, indexed by episode offsets."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.labels import format_label
from ...core.mdp import MDP
from ...core.signatures import hide_annotations
from ...core.space import Space
from ...core.version import __version__
from .space import LoggedSpace
lazy from ...io.database import write_table
lazy from .arrays import parse_arrays

_PROBABILITY_FIELDS = ("behavior_prob", "target_prob")
_STEP_FIELDS = ("pairs", "rewards", *_PROBABILITY_FIELDS)
_MAX_REPR_STEPS = 50  # The repr of a longer episode shows only its first and last steps.
_REPR_EDGE_STEPS = 20

type StepData = ArrayLike | Sequence[object] | Mapping[str, ArrayLike]
"""An array with one entry for each step, or a list of such arrays, one for each episode."""


def _check_index_array(name: str, values: object, maximum: int) -> np.ndarray:
    """Return `values` as a contiguous 1-D integer array with entries from 0 to `maximum`."""
    array = np.ascontiguousarray(checks.check_numeric_array(name, values))
    if (
        array.ndim != 1
        or array.dtype.kind not in "iu"
        or array.min(initial=0) < 0
        or array.max(initial=0) > maximum
    ):
        raise ValueError(f"{name} must be a flat array of integers from 0 to {maximum:,}")
    return array


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Logged experience, from `simulate` or `read_episodes`. Index it to select episodes.

    Attributes
    ----------
    space : Space
        The labels of states and actions. It is the environment, where that is known.
    ids : ndarray, (episodes,)
        Each episode's label.
    offsets : ndarray of int64, (episodes + 1,)
        Episode k is steps ``offsets[k]`` to ``offsets[k + 1]``.
    pairs : ndarray of uint32, (steps,)
        Each step's ``state * len(actions) + action``.
    rewards, behavior_prob, target_prob : ndarray, (steps,)
        The last two may be None.
    seed : int or None
        The seed of the `simulate` call that sampled the log.
    truncated : ndarray of bool, (episodes,)
        The episodes that were stopped before they terminated.
    last_states : ndarray of int32, (episodes,)
        The index of the state after each episode's last step, or -1 if it is unknown.
    groups : ndarray, (episodes,), or None
        Each episode's group index. Episodes of one group, such as a user's, may be dependent.
    horizon : int or None
        The common length of the episodes, if no flags end them and a time limit appears to.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> len(mc.simulate(game, game.stick_on(20), episodes=1000, seed=0)[:10])
    10
    """

    space: Space
    ids: np.ndarray
    offsets: np.ndarray
    pairs: np.ndarray
    rewards: np.ndarray
    behavior_prob: np.ndarray | None = None
    target_prob: np.ndarray | None = None
    seed: int | None = None
    version: str = __version__
    # `__post_init__` replaces None by an array in these two.
    truncated: np.ndarray = None  # type: ignore[assignment]
    last_states: np.ndarray = None  # type: ignore[assignment]
    groups: np.ndarray | None = None
    horizon: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.space, Space):
            raise TypeError(f"space must be an MDP, or the space of a log, got {self.space!r:.80}")
        pairs = _check_index_array("pairs", self.pairs, self.space.allowed.size - 1)
        pairs = pairs.astype(np.uint32, copy=False)
        offsets = _check_index_array("offsets", self.offsets, len(pairs))
        offsets = offsets.astype(np.int64, copy=False)
        episode_count = len(offsets) - 1
        if (
            episode_count < 1
            or offsets[0]
            or offsets[-1] != len(pairs)
            or (offsets[1:] <= offsets[:-1]).any()
        ):
            raise ValueError(
                f"offsets must increase strictly from 0 to the number of steps, {len(pairs):,}"
            )
        arrays = {"ids": np.asarray(self.ids), "offsets": offsets, "pairs": pairs}
        if arrays["ids"].shape != (episode_count,):
            raise ValueError(f"ids must hold a label for each of the {episode_count:,} episodes")
        arrays |= self._check_end_fields(episode_count)
        if self.groups is not None:
            if np.shape(self.groups) != (episode_count,):
                raise ValueError("groups must hold a label for each episode")
            arrays["groups"] = np.unique(self.groups, return_inverse=True)[1]
        for name in "rewards", *(x for x in _PROBABILITY_FIELDS if getattr(self, x) is not None):
            array = arrays[name] = np.ascontiguousarray(
                checks.check_numeric_array(name, getattr(self, name)), np.float64
            )
            if array.shape != pairs.shape:
                raise ValueError(f"{name} must have shape {pairs.shape}, got {array.shape}")
            if name == "rewards":
                checks.check_rewards(array, lambda step: f"of step {step}")
            elif not (  # 5e-324 is the smallest positive float.
                array.min() >= (name == "behavior_prob") * 5e-324 and array.max() <= 1 + 1e-6
            ):
                interval = "(0, 1]" if name == "behavior_prob" else "[0, 1]"
                raise ValueError(f"{name} must hold probabilities in {interval}")
        for name, array in arrays.items():
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    @classmethod
    @hide_annotations
    def from_arrays(
        cls,
        observations: StepData,
        actions: StepData,
        rewards: StepData,
        terminations: StepData | None = None,
        truncations: StepData | None = None,
        *,
        terminals: StepData | None = None,
        timeouts: StepData | None = None,
        behavior_prob: StepData | None = None,
        env: MDP | None = None,
    ) -> Episodes:
        """Make a log from flat arrays, as in d3rlpy, or from per-episode arrays, as in Minari.

        Parameters
        ----------
        observations, actions, rewards : array, or list of arrays
            An entry for each step. An episode may have one extra, final observation. An observation
            that is a row of integers becomes a tuple.
        terminations, truncations : array, or list of arrays, optional
            The steps at which an episode terminated, or was truncated.
        terminals, timeouts : array, optional
            d3rlpy's names for those two.
        behavior_prob : array, or list of arrays, optional
        env : MDP, optional
            As for `read_episodes`.

        Returns
        -------
        Episodes

        Examples
        --------
        >>> mc.Episodes.from_arrays([0, 1, 0], [1, 1, 0], [0, 1, 0], terminals=[0, 1, 0])
        <Episodes: 2 episodes, 3 steps, 1 truncated>
        """
        arrays = {
            ("observations", "state"): observations,
            ("actions", "action"): actions,
            ("rewards", "reward"): rewards,
            ("terminations", "terminated"): terminations,
            ("terminals", "terminated"): terminals,
            ("truncations", "truncated"): truncations,
            ("timeouts", "truncated"): timeouts,
            ("behavior_prob", "behavior_prob"): behavior_prob,
        }
        return cls(**parse_arrays(arrays, env))

    @classmethod
    def _from_valid_fields(cls, *values: object, **named_values: object) -> Episodes:
        """Construct a log without validation, from values for any fields other than `version`."""
        log = cls.__new__(cls)
        vars(log).update(
            zip((field.name for field in fields(cls)), values, strict=False),
            version=__version__,
            **named_values,
        )
        for array in vars(log).values():
            if isinstance(array, np.ndarray):
                array.flags.writeable = False
        return log

    def _check_end_fields(self, episode_count: int) -> dict[str, np.ndarray]:
        """Return `truncated` and `last_states` as validated arrays, with defaults for None."""
        arrays = {}
        for name, default in ("truncated", np.False_), ("last_states", np.int32(-1)):
            if (values := getattr(self, name)) is None:
                array = np.full(episode_count, default)
            else:
                array = checks.check_numeric_array(name, values)
            maximum = 1 if name == "truncated" else len(self.states) - 1
            has_shape = array.shape == (episode_count,)
            if not (has_shape and default <= array.min() <= array.max() <= maximum):
                raise ValueError(
                    f"{name} must hold a value from {int(default)} to {maximum} for each episode"
                )
            arrays[name] = np.ascontiguousarray(array, default.dtype)
        return arrays

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        if len(self) == 1:
            return self._format_single_episode()
        suffix = f", {self.truncated.sum():,} truncated" if self.truncated.any() else ""
        return f"<Episodes: {len(self):,} episodes, {self.steps:,} steps{suffix}>"

    def _format_single_episode(self) -> str:
        """Return one line for each step of the only episode."""
        is_elided = self.steps > _MAX_REPR_STEPS
        edge_steps = *range(_REPR_EDGE_STEPS), *range(-_REPR_EDGE_STEPS, 0)
        lines = []
        for step in edge_steps if is_elided else range(self.steps):
            state, action = divmod(int(self.pairs[step]), len(self.actions))
            labels = f"{self.states[state]!r}: action {self.actions[action]!r}"
            lines.append(f"{step % self.steps:4}  {labels}, reward {self.rewards[step]:g}")
        if is_elided:
            lines.insert(_REPR_EDGE_STEPS, "   ...")
        title = f"Episode {self.ids[0]}, with rewards that sum to {self.rewards.sum():g}"
        status = "truncated" if self.truncated[0] else "terminated"
        location = "" if self.last_states[0] < 0 else f" in {self.states[self.last_states[0]]!r}"
        return "\n".join([title, *lines, f"      {status}{location}"])

    @property
    def steps(self) -> int:
        """The total number of steps."""
        return len(self.pairs)

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.diff(self.offsets)

    @property
    def states(self) -> Sequence[Hashable]:
        """The labels of the states, in the order of a policy's rows and of `predict`'s arrays."""
        return self.space.states

    @property
    def actions(self) -> Sequence[Hashable]:
        """The labels of the actions."""
        return self.space.actions

    def index(self, label: object) -> int:
        """Return the index of the state `label`."""
        return self.space.index(label)

    @property
    def first_states(self) -> np.ndarray:
        """The index of each episode's initial state."""
        return np.asarray(self.pairs[self.offsets[:-1]] // len(self.actions))

    @cached_property
    def longest(self) -> int:
        """The maximum episode length."""
        return int(self.lengths.max())

    @cached_property
    def met(self) -> np.ndarray:
        """A mask (states, actions) of the visited state-action pairs."""
        is_visited = np.zeros(self.space.allowed.size, bool)
        is_visited.put(self.pairs, True)
        return is_visited.reshape(self.space.allowed.shape)

    @cached_property
    def findings(self) -> dict[Hashable, Any]:
        """A cache for the values that estimators derive from this log."""
        return {}

    @cached_property
    def digest(self) -> str:
        """A fingerprint of everything that estimates depend on."""
        return compute_fingerprint(
            self.space.allowed.shape,
            self.space.terminal,
            self.offsets,
            *(getattr(self, name) for name in _STEP_FIELDS),
            *((self.truncated, self.last_states) if self.truncated.any() else ()),
            *(value for value in (self.groups, self.horizon) if value is not None),
        )

    def __getitem__(self, selection: int | slice | Sequence[int] | np.ndarray) -> Episodes:
        episodes = np.atleast_1d(np.arange(len(self))[selection])
        if not len(episodes):
            raise ValueError("the selection holds no episode")
        return self._take_prefixes(episodes, self.lengths[episodes])

    def cut(self, horizon: int) -> Episodes:
        """Return the same episodes, truncated after `horizon` steps."""
        lengths = np.minimum(self.lengths, checks.check_integer("horizon", horizon))
        return self._take_prefixes(np.arange(len(self)), lengths)

    def cut_at_its_horizon(self) -> Episodes:
        """Return the log with every episode marked as truncated, if it has a `horizon`."""
        if self.horizon is None:
            return self
        return replace(self, truncated=np.ones(len(self), bool), horizon=None)

    def with_known_cuts(self) -> Episodes:
        """Drop the last step of each truncated episode whose last state is unknown.

        The state of that step becomes the last state. A one-step episode is left as it is.
        """
        if not (is_unknown := self.truncated & (self.last_states < 0)).any():
            return self
        return self._take_prefixes(np.arange(len(self)), np.maximum(self.lengths - is_unknown, 1))

    def _take_prefixes(self, episodes: np.ndarray, lengths: np.ndarray) -> Episodes:
        """Return the first `lengths` steps of `episodes`. A shortened episode is truncated."""
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        steps = np.arange(offsets[-1], dtype=np.int64) + np.repeat(
            self.offsets[episodes] - offsets[:-1], lengths
        )
        step_arrays = {
            name: array[steps]
            for name in _STEP_FIELDS
            if (array := getattr(self, name)) is not None
        }
        is_shortened = lengths < self.lengths[episodes]
        first_dropped_steps = steps[offsets[1:][is_shortened] - 1] + 1
        last_states = self.last_states[episodes]
        last_states[is_shortened] = self.pairs[first_dropped_steps] // len(self.actions)
        return replace(
            self,
            ids=self.ids[episodes],
            offsets=offsets,
            truncated=self.truncated[episodes] | is_shortened,
            last_states=last_states,
            groups=None if self.groups is None else self.groups[episodes],
            **step_arrays,
        )

    def widen(self, states: int, actions: int) -> Episodes:
        """Extend integer labels to at least `states` states and `actions` actions."""
        sizes = zip((self.states, self.actions), (states, actions), strict=True)
        state_labels, action_labels = (
            range(max(len(labels), size)) if isinstance(labels, range) else labels
            for labels, size in sizes
        )
        shape = len(state_labels), len(action_labels)
        if self.space.complete or shape == self.space.allowed.shape:
            return self
        space = LoggedSpace(state_labels, action_labels, self.space.is_decision_state)
        pairs = self.pairs
        if added_count := len(action_labels) - len(self.actions):
            pairs = pairs + pairs // len(self.actions) * added_count
        return replace(self, space=space, pairs=pairs)

    def to_frame(self, text: bool = False) -> pd.DataFrame:
        """Return one row per step, with next_state and truncated if any episode is truncated.

        With `text`, labels other than numbers are formatted as in a file.
        """

        def take_labels(
            labels: Sequence[Hashable] | np.ndarray, indices: np.ndarray
        ) -> pd.api.extensions.ExtensionArray:
            series = pd.Series(labels if isinstance(labels, np.ndarray | range) else list(labels))
            if text and series.dtype.kind not in "iub":
                texts = pd.Categorical([format_label(label) for label in labels])
                return texts.take(indices, allow_fill=True)
            if has_missing := indices.min() < 0:
                series = series.astype("Int64" if series.dtype.kind in "iu" else object)
            return series.array.take(indices, allow_fill=has_missing)

        episodes = np.repeat(np.arange(len(self)), self.lengths)
        states, actions = np.divmod(self.pairs, len(self.actions))
        columns = {
            "episode": take_labels(self.ids, episodes),
            "step": compute_step_indices(self),
            "state": take_labels(self.states, states),
            "action": take_labels(self.actions, actions),
        }
        numeric = {"reward": self.rewards} | {x: getattr(self, x) for x in _PROBABILITY_FIELDS}
        columns |= {name: array.copy() for name, array in numeric.items() if array is not None}
        if self.groups is not None:
            columns["group"] = self.groups[episodes]
        if self.truncated.any():
            last_steps = self.offsets[1:] - 1
            next_states = np.roll(states.astype(np.int64), -1)
            next_states[last_steps] = np.where(self.truncated, self.last_states, -1)
            truncated = np.zeros(self.steps, bool)
            truncated[last_steps] = self.truncated
            columns |= {"next_state": take_labels(self.states, next_states), "truncated": truncated}
        return pd.DataFrame(columns, copy=False)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of `to_frame`, as lists."""
        return {str(name): column.tolist() for name, column in self.to_frame().items()}

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write a CSV file to `path`, which `read_episodes` reads back exactly."""
        write_table(self.to_frame(text=True), path, parquet=False)

    def to_parquet(self, path: str | PathLike[str]) -> None:
        """Write a Parquet file to `path`, which `read_episodes` reads back exactly."""
        write_table(self.to_frame(text=True), path, parquet=True)


def compute_step_indices(log: Episodes) -> np.ndarray:
    """Return the index of each step of `log` within its episode."""
    return np.arange(log.steps) - np.repeat(log.offsets[:-1], log.lengths)
