"""Adapts a Gymnasium environment with discrete actions to a simulator's `reset` and `step`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from ...core import checks
from ..gymnasium_mdp import get_outer_time_limit, list_wrapper_chain, make_gymnasium_env
from .fingerprints import pin_fingerprint
from .python_rollout import TRUNCATED
from .references import Function


class GymnasiumAdapter:
    """Wraps `env`, which is an environment or an id to make with `options`.

    The simulator's state is the last observation. The names and the order of the instance
    attributes are hashed into store keys, as are the names of `reset` and `step`.
    """

    def __init__(self, env: object, options: dict[str, object]) -> None:
        self.env, self.name = make_gymnasium_env(env, options)
        actions = self.env.action_space
        if not isinstance(
            actions, checks.import_optional("gymnasium", "gymnasium").spaces.Discrete
        ):
            raise ValueError(
                f"{self.name} has the action space {actions}, and fastmc needs discrete actions"
            )
        self.actions = range(int(actions.start), int(actions.start + actions.n))
        self.time_limit = get_outer_time_limit(self.env)
        self.rng: np.random.Generator | None = None

    def get_observation_space(self) -> tuple[Function | None, range | list[range]]:
        """Return the `observe` and `states` of a simulator, for discrete observations."""
        spaces = checks.import_optional("gymnasium", "gymnasium").spaces
        space = self.env.observation_space
        parts = list(_get_ranges(space, spaces))
        if None in parts:
            raise ValueError(
                f"{self.name}'s observations are not discrete, so give observe= and states="
            )
        ranges = list(filter(None, parts))
        if isinstance(space, spaces.Discrete):
            return None, ranges[0]
        is_flat = len(space.shape or ()) == 1 or (
            isinstance(space, spaces.Tuple) and all(isinstance(x, spaces.Discrete) for x in space)
        )
        return None if is_flat else flatten_observation, ranges

    def _seed_spaces(self, rng: np.random.Generator) -> None:
        spaces = (
            x
            for env in list_wrapper_chain(self.env)
            for x in (env.action_space, env.observation_space)
        )
        for space in {id(space): space for space in spaces}.values():
            space.seed(int(rng.integers(2**31)))

    def reset(self, rng: np.random.Generator) -> object:
        """Reset the environment, seeded from `rng`, and return the first observation."""
        seed = None
        # Seeding costs more than most steps, so do it once for each stream.
        if rng is not self.rng:
            self._seed_spaces(rng)
            seed = int(rng.integers(2**63))
        self.rng = rng
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(
                f"{self.name}'s reset returns only an observation, as the old Gym's did; "
                "Gymnasium's returns (observation, info)"
            )
        return result[0]

    def step(self, state: object, action: int, rng: object) -> tuple[object, object, object]:
        """Return (observation, reward, done). `done` is `TRUNCATED` after a truncation."""
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated or (truncated and TRUNCATED)


def _get_ranges(space: Any, spaces: ModuleType) -> Iterator[range | None]:
    """Yield the range of each number in a flattened observation, or None if it is not discrete."""
    if isinstance(space, spaces.Discrete):
        yield range(space.start, int(space.start) + int(space.n))
    elif isinstance(space, spaces.MultiDiscrete):
        for start, size in zip(space.start.flat, space.nvec.flat, strict=True):
            yield range(start, int(start) + int(size))
    elif isinstance(space, spaces.MultiBinary):
        yield from [range(2)] * math.prod(space.shape)
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        for part in _get_parts(space.spaces):
            yield from _get_ranges(part, spaces)
    else:
        yield None


def _get_parts(composite: Mapping[str, object] | Iterable[object]) -> Iterable[object]:
    """Return the items of a tuple, or the values of a dict in the order of its sorted keys."""
    return map(composite.get, sorted(composite)) if isinstance(composite, Mapping) else composite


def flatten_observation(observation: Any) -> tuple[int, ...]:
    """Return the numbers of a nested `observation` as one tuple."""
    if isinstance(observation, Mapping | tuple):
        return tuple(x for part in _get_parts(observation) for x in flatten_observation(part))
    return tuple(np.ravel(observation).tolist())


def _pin_fingerprints() -> None:
    """Fix the fingerprint of the adapter, so that it does not depend on fastmc's source.

    The adapter acts as a simulator's user code. Unpinned, its bytecode and that of each helper that
    it calls would be hashed into store keys, and any edit would invalidate users' stored rows.
    The strings and the graph below are hashed instead. Change them only if results change.
    """

    def pin(node: object, code_digest: str, *references: object) -> object:
        # The Nones are a function's defaults, keyword defaults and attributes.
        pin_fingerprint(node, None, None, None, code_digest, *references)
        return node

    wrapper_names = {
        "HumanRendering", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
        "RecordVideo", "RenderCollection", "TimeLimit",
    }  # fmt: skip
    chain, ranges, flatten = object(), object(), flatten_observation  # These are recursive.
    importer = pin(object(), "8fafb8e2fc27cc51ef7ab7593dad4abf", import_module)
    factory = pin(object(), "ad5f7896d905f40feaeed990daebd1b7", importer)
    pin(chain, "9f2282f06aebaa8b7fedeec0ee6d4a5c", chain)
    wrapper_test = pin(object(), "d84e66e06608bb547451c29727515f1d", wrapper_names)
    limit = pin(object(), "7f415f0a048a86ed42d5b98ffb597a64", importer, chain)
    outer_limit = pin(object(), "680777df899899a72ac5962583bfe2b6", chain, wrapper_test, limit)
    parts = pin(object(), "da950060b76450c4ad58407d2d1b6bf5", Mapping)
    pin(ranges, "193769054109b0e88daffc3b2f6d27bb", math.prod, parts, ranges)
    pin(flatten, "92a6d4b7662697f57c1470dbf9b3bcee", Mapping, parts, np.ravel, flatten)
    init = pin(object(), "ad6eea9a253131c622194ff0ef0cbbc1", factory, importer, outer_limit)
    seed_spaces = pin(object(), "775cdad1d6b919780e5657af715f8674", chain)
    get_space = pin(object(), "c9889421543b69a405186ddcc143ca36", importer, ranges, flatten)
    reset = pin(GymnasiumAdapter.reset, "1672676b61daca41b0911599ad837602")
    step = pin(GymnasiumAdapter.step, "40198aabe22e09fdee95605b684cbea3", TRUNCATED)
    pin_fingerprint(TRUNCATED, sentinel, "CUT_HERE")
    pin_fingerprint(
        GymnasiumAdapter, "GymPlayer", object, "__init__", init, "_seed_spaces", seed_spaces,
        "get_observation_space", get_space, "reset", reset, "step", step,
    )  # fmt: skip


_pin_fingerprints()
