"""Parses a log from arrays: flat ones as in d3rlpy, or one for each episode as in Minari."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ...core.mdp import MDP
from ...io.files import Dialect
from .parser import EpisodeFields, parse_log

type NamedArrays = dict[tuple[str, str], Any]
"""The unvalidated array arguments of `Episodes.from_arrays`, by (parameter name, role)."""


def parse_arrays(arrays: NamedArrays, env: MDP | None) -> EpisodeFields:
    """Return the fields of the log in `arrays`, of which those that are None are ignored."""
    arrays = {key: array for key, array in arrays.items() if array is not None}
    if len({role for _, role in arrays}) < len(arrays):
        raise TypeError("pass terminations or terminals, and truncations or timeouts, but not both")
    rewards = arrays["rewards", "reward"]
    if not hasattr(rewards, "__len__") or not len(rewards):
        raise ValueError("rewards must be an array, or a list with one array for each episode")
    # The shape (steps, 1) is d3rlpy's flat form, and not a list of one-step episodes.
    is_flat = np.ndim(rewards[0]) == 0 or getattr(rewards, "shape", ())[1:] == (1,)
    make_frame = _make_flat_frame if is_flat else _concatenate_episodes
    return parse_log(make_frame(arrays, len(rewards)), None, env, Dialect())


def _make_flat_frame(arrays: NamedArrays, step_count: int) -> pd.DataFrame:
    """Return the frame of `arrays` that span all episodes. With no flags there is one episode."""
    frame = _make_frame(arrays)
    flags = frame.filter(["terminated", "truncated"])
    if len(frame) > step_count and flags.iloc[:-2].to_numpy().any():
        raise ValueError(
            "there is one more observation than rewards, which is valid only for a single episode"
        )
    return frame if len(flags.columns) else frame.assign(episode=0)


def _concatenate_episodes(arrays: NamedArrays, episode_count: int) -> pd.DataFrame:
    """Return the frame of `arrays` that each hold `episode_count` arrays."""
    for (name, _), array in arrays.items():
        if len(array) != episode_count:
            raise ValueError(f"{name} has {len(array)} episodes, and rewards has {episode_count}")
    frames = []
    first_episode = {key: array[0] for key, array in arrays.items()}
    for index in range(episode_count):
        try:
            episode = {key: _align_keys(x[index], first_episode[key]) for key, x in arrays.items()}
            frames.append(_make_frame(episode).assign(episode=index))
        except ValueError as error:
            raise ValueError(f"in episode {index}, {error}") from None
    return pd.concat(frames)


def _align_keys(value: object, reference: object) -> object:
    """Return `value`, with its keys in the order of `reference` if both are dicts."""
    if not (isinstance(reference, dict) and isinstance(value, dict)):
        return value
    if value.keys() != reference.keys():
        raise ValueError(f"the observations have the keys {list(value)}, not {list(reference)}")
    return {key: value[key] for key in reference}


def _make_frame(arrays: NamedArrays) -> pd.DataFrame:
    """Return `arrays` as columns. An extra observation adds a row that has only a state."""
    rewards = _split_columns("rewards", "reward", arrays["rewards", "reward"], None)["reward"]
    columns: dict[str, np.ndarray] = {}
    for (name, role), array in arrays.items():
        if role == "state" and isinstance(array, tuple | dict):  # Minari's Tuple or Dict space.
            array = np.column_stack(list(array.values()) if isinstance(array, dict) else array)
        columns |= _split_columns(name, role, array, len(rewards))
    return pd.DataFrame({name: pd.Series(column) for name, column in columns.items()})


def _split_columns(
    name: str, role: str, array: ArrayLike, step_count: int | None
) -> dict[str, np.ndarray]:
    """Validate the argument `name`, and return its columns. Only a state may have several."""
    try:
        values = np.asarray(array)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array") from None
    if values.ndim == 0 or (
        step_count is not None and len(values) not in (step_count, step_count + (role == "state"))
    ):
        raise ValueError(f"{name} has shape {values.shape}, and there are {step_count} rewards")
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "f" and role in ("state", "action") and (values % 1 != 0).any():
        raise ValueError(f"{name} must be discrete, got {values[values % 1 != 0][0]:g}; bin them")
    if values.shape[1] != 1 and role != "state":
        raise ValueError(f"{name} must have one number for each step, got shape {values.shape}")
    return {role if values.shape[1] == 1 else f"{role}_{k}": x for k, x in enumerate(values.T)}
