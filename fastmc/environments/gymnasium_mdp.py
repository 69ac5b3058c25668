"""Converts a tabular Gymnasium environment to an MDP with the same state and action indices."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
lazy from gymnasium import Env, Wrapper

from ..core import checks
from ..core.mdp import MDP
from ..core.mdp_builder import MDPParts
from ..core.space import Start
lazy from .builtin.blackjack import GymBlackjack

type TransitionTable = Mapping[int, Mapping[int, Iterable[tuple[float, int, float, bool]]]]
"""Gymnasium's ``P[state][action]``: each (probability, next state, reward, terminated)."""

_SIMULATOR_HINT = ", or sample it with Simulator.from_gymnasium"
# These change neither the transitions nor the rewards.
_TRANSPARENT_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}


def make_gymnasium_env(env: object, options: Mapping[str, object]) -> tuple[Env, str]:
    """Return the environment `env`, or the one that its id and `options` make, and its name."""
    gymnasium = checks.import_optional("gymnasium", "gymnasium")
    if isinstance(env, str):
        try:
            env = gymnasium.make(env, **options)
        except Exception as error:  # A constructor may raise anything for an invalid option.
            suffix = f" with {options}" * bool(options)
            raise ValueError(f"Gymnasium cannot make {env!r}{suffix}: {error!r}") from error
    elif not isinstance(env, gymnasium.Env):
        raise TypeError(f"env must be a Gymnasium environment or its id, got {env!r:.80}")
    elif options:
        raise TypeError(f"{', '.join(options)} can be passed only with an id")
    env = cast("Env", env)
    return env, env.spec.id if env.spec else type(env.unwrapped).__name__


def list_wrapper_chain(env: Env) -> list[Env]:
    """Return the wrappers of `env`, outermost first, followed by the unwrapped environment."""
    return [env] if env is env.unwrapped else [env, *list_wrapper_chain(cast("Wrapper", env).env)]


def get_time_limit(env: Env) -> int | None:
    """Return the smallest limit of the `TimeLimit` wrappers of `env`, or else that of its spec."""
    time_limit_class = checks.import_optional("gymnasium", "gymnasium").wrappers.TimeLimit
    limits = [
        wrapper._max_episode_steps
        for wrapper in list_wrapper_chain(env)
        if isinstance(wrapper, time_limit_class)
    ]
    return min(limits, default=env.spec.max_episode_steps if env.spec else None)


def get_outer_time_limit(env: Env) -> int | None:
    """Return `get_time_limit`, or None if a wrapper outside the limit may skip or repeat steps."""
    for wrapper in list_wrapper_chain(env)[:-1]:
        if type(wrapper).__name__ == "TimeLimit":
            break
        # The `step` of a wrapper base class calls the inner `step` exactly once.
        if not (_is_transparent(wrapper) or type(wrapper).step.__module__ == "gymnasium.core"):
            return None
    return get_time_limit(env)


def _is_transparent(wrapper: Env) -> bool:
    cls = type(wrapper)
    return cls.__name__ in _TRANSPARENT_WRAPPERS and cls.__module__.startswith("gymnasium.")


def import_gymnasium(env: object, start: Start, options: Mapping[str, object]) -> MDP:
    """Return the MDP of `env`. The arguments are those of `MDP.from_gymnasium`."""
    if isinstance(env, Mapping) and env and not options:
        return MDP(_parse_transition_table(env, max(map(len, env.values()))), start, None, "MDP")
    wrapped, name = make_gymnasium_env(env, options)
    time_limit = get_time_limit(wrapped)
    for wrapper in list_wrapper_chain(wrapped)[:-1]:
        if not _is_transparent(wrapper):
            raise ValueError(
                f"the wrapper {type(wrapper).__name__} may change the dynamics or rewards of the "
                f"P table; pass env.unwrapped to omit the wrapper{_SIMULATOR_HINT}"
            )
    base: Any = wrapped.unwrapped  # Its attributes are conventions that no class declares.
    if _overrides_method(base, "step") or (start is None and _overrides_method(base, "reset")):
        raise ValueError(
            f"{name} overrides step or reset, so it may not follow its P table and "
            f"initial_state_distrib; for reset pass start={_SIMULATOR_HINT}"
        )
    if type(base).__module__ == "gymnasium.envs.toy_text.blackjack":  # It has no P table.
        if start is not None:
            raise ValueError("blackjack starts from the deal; pass start= to evaluate or predict")
        return GymBlackjack(base.sab, base.natural)
    if getattr(base, "fickle_passenger", False):
        raise ValueError(f"Taxi's fickle_passenger is not in its P table; omit it{_SIMULATOR_HINT}")
    if not hasattr(base, "P"):
        raise ValueError(
            f"{name} has no P table of transitions; use MDP.from_step{_SIMULATOR_HINT}"
        )
    if start is None and (start := getattr(base, "initial_state_distrib", None)) is None:
        raise ValueError(f"{name} has no initial_state_distrib; pass start=")
    has_grid = hasattr(base, "nrow") and hasattr(base, "ncol")
    shape: Any = (base.nrow, base.ncol) if has_grid else getattr(base, "shape", ())
    is_grid = np.shape(shape) == (2,) and np.prod(shape) == len(base.P)
    grid_shape = (int(shape[0]), int(shape[1])) if is_grid else None
    parts = _parse_transition_table(base.P, int(base.action_space.n))
    return MDP(parts, start, time_limit, name, grid_shape)


def _overrides_method(env: Env, method: str) -> bool:
    """Return whether `env` replaces the `method` of a concrete environment class."""
    defining_classes = [cls for cls in type(env).__mro__ if method in vars(cls)]
    return method in vars(env) or len(defining_classes) > 2  # One is gymnasium.Env.


def _parse_transition_table(table: TransitionTable, action_count: int) -> MDPParts:
    """Validate `table`, and return the outcomes of its non-terminal states."""
    state_count = len(table)
    try:
        rows = [
            (state * action_count + action, *outcome)
            for state in range(state_count)
            for action in range(action_count)
            for outcome in table[state][action]
        ]
        pairs, probabilities, next_states, rewards, terminated = np.array(rows, np.float64).T
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            "P[state][action] must list (probability, next state, reward, terminated) for every "
            f"state from 0 to {state_count - 1} and action from 0 to {action_count - 1}"
        ) from error
    is_valid = np.isin(next_states, np.arange(state_count))
    if not is_valid.all():
        state, action = divmod(int(pairs[np.argmin(is_valid)]), action_count)
        raise ValueError(f"P[{state}][{action}] leads to a state that is not in P")
    # A state is terminal if each of its outcomes is a terminating self-loop with reward 0.
    states = pairs.astype(np.int64) // action_count
    non_terminal_states = states[(terminated == 0) | (rewards != 0) | (next_states != states)]
    is_retained = np.isin(states, non_terminal_states)
    return MDPParts(
        range(state_count),
        range(action_count),
        pairs[is_retained].astype(np.int64),
        probabilities[is_retained],
        next_states[is_retained].astype(np.int64),
        rewards[is_retained],
        terminated[is_retained] != 0,
    )
